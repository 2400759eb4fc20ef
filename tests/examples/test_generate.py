"""The example writes the tokens that transformers writes."""

import runpy

import pytest
import torch

from opreg import registry
from support import ROOT, python

transformers = pytest.importorskip("transformers")
SCRIPT = ROOT / "examples" / "generate.py"
example = runpy.run_path(str(SCRIPT))

SMOLLM2 = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rope_theta": 1e5,
}
SMALL = SMOLLM2 | {"num_hidden_layers": 2, "vocab_size": 500, "initializer_range": 0.05, "eos_token_id": None}


def greedy(model, prompt, count):
    tokens = torch.tensor([prompt], device=model.device)
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False)[
        0, len(prompt) :
    ].tolist()


def test_smollm2_answers_a_short_and_a_long_prompt_as_in_transformers(smollm2):
    model, tokenizer = example["load"](smollm2, torch.float32)
    texts = [
        "What is the capital of France?",
        "Summarise this. " + "The river runs past the mill and on to the sea. " * 20,
    ]
    prompts = [example["encode"](tokenizer, text) for text in texts]
    answers = example["Decoder"](model).generate(prompts, 16, [model.generation_config.eos_token_id])
    assert answers == [greedy(model, prompt, 16) for prompt in prompts]


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [("llama", {}), ("qwen2", {}), ("qwen3", {"head_dim": 128}), ("mistral", {"sliding_window": 9})],
)
def test_random_weights_give_transformers_tokens(model_type, keys, device, scratch_registry):
    config = transformers.AutoConfig.for_model(
        model_type,
        **SMALL | keys | ({"num_hidden_layers": 30} if (model_type, device.type) == ("llama", "cuda") else {}),
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    prompts = [torch.randint(3, 500, (length,)).tolist() for length in (5, 150)]
    assert example["Decoder"](model).generate(prompts, 20) == [greedy(model, prompt, 20) for prompt in prompts]
    if device.type == "cuda":
        assert {why.op: why.backend for why in registry.report()} == {
            "rope_kv_write": "cuda",
            "paged_attention": "triton",
        }


def test_the_script_prints_the_answer_the_backends_and_the_speed(smollm2):
    out = python(
        SCRIPT,
        "--model",
        smollm2,
        "--prompt",
        "What is the capital of France?",
        "--max-new-tokens",
        12,
        "--device",
        "cpu",
    ).stdout
    for words in ("Paris", "rope_kv_write: cpp", "tokens/s"):
        assert words in out


def test_a_model_that_it_cannot_run_gets_one_line(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    run = python(SCRIPT, "--model", tmp_path)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert "model_type is gpt2" in run.stderr
