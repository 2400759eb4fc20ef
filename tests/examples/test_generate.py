"""The example's command, and its engine on real weights."""

import runpy
import sys

import pytest
import torch

from support import ROOT, python

transformers = pytest.importorskip("transformers")
from checkpoints import IMAGE, VOCABULARY, greedy, random_model  # noqa: E402

# isort: split
from engine import Engine, Request, load, model_of  # noqa: E402
from engine.prompts import encode  # noqa: E402

SCRIPT = ROOT / "examples" / "generate.py"
TEMPLATE = """{% set content = messages[0].content %}{% if content is string %}{{ content }}{% else %}
{% for part in content %}{{ part.text or 'w3' }} {% endfor %}{% endif %}"""


def saved(family, folder):
    """A random model in `folder`, with a tokenizer for which token 7 is the word w7."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE)
    model = random_model(family)
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return model, tokenizer


@pytest.fixture
def generate(scratch_registry, monkeypatch, capsys):
    """Runs the script in this process. Returns what it printed, or its error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *map(str, arguments)])
        verbosity = transformers.logging.get_verbosity()
        with pytest.raises(SystemExit) as end:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        transformers.logging.set_verbosity(verbosity)
        return end.value.code or capsys.readouterr().out

    return run


def test_smollm2_answers_a_short_and_a_long_prompt_as_in_transformers(smollm2, device):
    source, tokenizer = load(smollm2, torch.float32).to(device), transformers.AutoTokenizer.from_pretrained(smollm2)
    texts = ["What is the capital of France?", "Repeat this. " + "The river runs past the mill and on to the sea. " * 9]
    prompts = [encode(tokenizer, text) for text in texts]
    engine = Engine(model_of(source), 16, max_batch=2, max_step_tokens=64, speculate=4)
    answers = engine.generate([Request(prompt, 16, [source.generation_config.eos_token_id]) for prompt in prompts])
    assert answers == [greedy(source, prompt, 16)[0] for prompt in prompts]
    assert engine.scheduler.counts["guessed tokens"]


def test_the_script_prints_the_answers_the_backends_and_the_speed(generate, device, tmp_path):
    model, tokenizer = saved("llama", tmp_path)
    flags = ["--max-new-tokens", "20", "--dtype", "FLOAT32", "--no-graphs", "--blocks", "2", "--speculate", "2"]
    out = generate("--model", tmp_path, "--prompt", "w7 w8", "--prompt", "w9", "--device", device, *flags)
    for prompt in ([7, 8], [9]):
        assert f"> {tokenizer.decode(prompt)}\n{tokenizer.decode(greedy(model, prompt, 20)[0])}\n" in out
    for words in ("rope_kv_write: ", "preemptions: ", "40 tokens in ", "tokens/s"):
        assert words in out


def test_the_script_prints_each_sample_and_a_seed_repeats_them(generate, tmp_path):
    saved("llama", tmp_path)
    flags = ["--model", tmp_path, "--device", "cpu", "--prompt", "w7 " * 40, "--max-new-tokens", 9, "--samples", 3]
    first, again, other = (generate(*flags, "--seed", seed).split("\n\n") for seed in (1, 1, 2))
    assert len(set(first[:3])) == 3
    assert first[:3] == again[:3] != other[:3]
    assert "shared tokens: 78" in first[3]
    assert "preemptions" not in first[3]


def test_the_script_answers_about_an_image(generate, tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    model, tokenizer = saved("qwen2_vl", tmp_path)
    processor = transformers.Qwen2VLImageProcessorPil()
    processor.save_pretrained(tmp_path)
    image = pillow.fromarray(torch.randint(256, (56, 84, 3), dtype=torch.uint8).numpy())
    image.save(tmp_path / "noise.png")
    flags = ["--prompt", "w7", "--max-new-tokens", "8", "--device", "cpu"]
    answer, _ = greedy(model, [*[IMAGE] * 6, 7], 8, **processor(images=[image], return_tensors="pt"))
    assert tokenizer.decode(answer) in generate("--model", tmp_path, "--image", tmp_path / "noise.png", *flags)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-new-tokens", 10**12], "but the model has 512"),
        (["--blocks", 1], "but the cache has 16"),
        (["--image", SCRIPT], "takes no images"),
        (["--prompt", ""], "a prompt has no tokens"),
    ],
)
def test_a_request_that_cannot_be_served_gets_its_reason(flags, words, generate, tmp_path):
    saved("llama", tmp_path)
    assert words in generate("--model", tmp_path, "--device", "cpu", *flags)


def test_a_model_that_it_cannot_run_gets_one_line(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    run = python(SCRIPT, "--model", tmp_path)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert "model_type is gpt2" in run.stderr
