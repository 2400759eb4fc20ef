"""The example engine gives the logits and the tokens of transformers' eager attention, however it is scheduled."""

import random
from collections import defaultdict

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from opreg import registry
from opreg.kit import kernel
from opreg.runtime.dispatch.state import state
from opreg_reference.formats import FORMATS

pytest.importorskip("transformers")
from transformers import DynamicCache, Qwen3_5Config, Qwen3_5ForConditionalGeneration

from checkpoints import FAMILIES, IMAGE, STRETCHED, VOCABULARY, greedy, random_model, random_tokens

# isort: split
from engine import Engine, Request, load, model_of, runner
from engine.loop import with_noise
from engine.scheduler import look_up_draft


class Watched(Engine):
    """An engine that keeps the logits which it computes. Whatever it has not written to its cache is NaN."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        with torch.inference_mode():
            for cache in self.runner.caches:
                cache.view(torch.uint8).fill_(255)
        self.seen, self.steps, run = defaultdict(dict), [], self.runner.run

        def recording(chunks):
            logits = run(chunks)
            self.steps.append([chunk.q_len for chunk in chunks])
            for chunk, own in zip(chunks, logits.split([1 + len(chunk.draft) for chunk in chunks]), strict=True):
                rows = enumerate(own.clone(), start=chunk.kv_len - len(chunk.draft))
                self.seen[chunk.request].update(rows)  # by the index of the token that they predict
            return logits

        self.runner.run = recording

    def logits(self, request):
        return torch.stack([self.seen[request][i] for i in range(request.prompt_length, len(request.tokens))])

    def assert_equals(self, source, request, **images):
        prompt = request.tokens[: request.prompt_length]
        answer, logits = greedy(source, prompt, request.max_length - len(prompt), **images)
        torch.testing.assert_close(self.logits(request), logits, rtol=0, atol=5e-4)
        assert request.answer == answer


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def llama(device):
    return random_model("llama").to(device)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_gives_transformers_logits_and_tokens(family, device, tmp_path):
    source = random_model(family)
    source.save_pretrained(tmp_path)
    engine = Watched(model_of(load(str(tmp_path), torch.float32).to(device)), 32, max_batch=4, max_step_tokens=24)
    requests = [Request(random_tokens(length), count) for length, count in ((5, 14), (70, 8), (1, 12))]
    engine.generate(requests)
    for request in requests:
        engine.assert_equals(source.to(device), request)
    assert [1, 23] in engine.steps  # a decode beside a chunk of a prompt
    assert [1, 1, 1] in engine.steps  # three decodes, padded to four


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "qwen2_vl", "deepseek_v3", "qwen3_5"])
def test_warmup_leaves_nothing_to_compile_for_a_model(family, device, opreg_command, tmp_path, monkeypatch):
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    random_model(family).save_pretrained(tmp_path)
    builds, real_module = [], kernel._module
    monkeypatch.setattr(kernel, "_module", lambda *build: builds.append(build[1:4:2]) or real_module(*build))
    options = "--model-config", tmp_path, "--device", device, "--dtype", dtype, "--tokens", "1,300"
    assert opreg_command("warmup", *options).status == 0
    warmed = set(builds)
    builds.clear()
    state.forget()
    engine = Engine(model_of(load(str(tmp_path), getattr(torch, dtype)).to(device)), 64, max_batch=4, speculate=3)
    engine.generate([Request(random_tokens(length) * 2, 6) for length in (2, 150, 9)])
    assert builds and set(builds) <= warmed, set(builds) - warmed


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3", "qwen3_5"])
def test_sharing_preemption_and_speculation_together_change_nothing(family, device):
    source, common = random_model(family).to(device), random_tokens(7) * 3
    engine = Watched(model_of(source), 5, max_batch=4, max_step_tokens=20, speculate=3)
    requests = [Request(common + random_tokens(length), 24) for length in (0, 2, 9, 0)]
    engine.generate(requests)
    for request in requests:
        engine.assert_equals(source, request)
    assert engine.scheduler.counts["preemptions"]
    assert bool(engine.scheduler.counts["shared tokens"]) != engine.model.has_states


def test_a_prefix_is_computed_once_and_its_partial_block_is_copied(llama):
    engine, common = Watched(model_of(llama), 16, max_batch=2), random_tokens(37)
    first, second = Request([*common, 10, 11], 12), Request([*common, 12, 13], 12)
    engine.add(first)
    engine.step()
    engine.add(second)
    engine.step()
    assert engine.steps == [[39], [1, 2]]
    assert first.blocks[:2] == second.blocks[:2] and first.blocks[2] != second.blocks[2]
    engine.generate([])
    engine.assert_equals(llama, first)
    engine.assert_equals(llama, second)


def test_samples_that_arrive_together_hold_their_prompt_once_and_differ(llama):
    engine, prompt = Watched(model_of(llama), 64, max_step_tokens=40), random_tokens(100)
    requests = [Request(prompt, 6, temperature=2.0) for _ in range(5)]
    for request in requests:
        engine.add(request)
    while not all(request.answer for request in requests):
        engine.step()
    assert len({tuple(request.blocks[:6]) for request in requests}) == 1
    assert len(set(map(tuple, engine.generate([]) + [request.answer for request in requests]))) == 5
    for request in requests:
        expected = llama(torch.tensor([request.tokens], device=llama.device)).logits[0, 99:-1]
        torch.testing.assert_close(engine.logits(request), expected, rtol=0, atol=5e-4)


def test_a_sample_follows_the_softmax_at_its_temperature_and_0_is_greedy():
    logits = torch.tensor([0.0, 1.0, 2.5, -torch.inf])
    drawn = with_noise(logits.repeat(40_000, 1), [2.0, 0] * 20_000).argmax(dim=1)
    torch.testing.assert_close(drawn[::2].bincount(minlength=4) / 20_000, (logits / 2).softmax(0), rtol=0, atol=0.015)
    assert (drawn[1::2] == 2).all()


@pytest.mark.parametrize("family", ["qwen3_5", "llama"])
def test_right_guesses_save_steps_and_wrong_ones_change_nothing(family, device, monkeypatch):
    source, prompt = random_model(family).to(device), random_tokens(10)
    truth = prompt + greedy(source, prompt, 20)[0]

    def two_right_then_wrong(tokens, most):
        ahead = truth[len(tokens) : len(tokens) + most]
        return ahead[:2] + [(token + 1) % VOCABULARY for token in ahead[2:]]

    monkeypatch.setattr("engine.scheduler.look_up_draft", two_right_then_wrong)
    engine, request = Watched(model_of(source), 2, max_batch=1, speculate=4), Request(prompt, 20)
    engine.generate([request])
    engine.assert_equals(source, request)
    assert len(engine.steps) == 7


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], [4, 9]), ([2, 3, 4, 2, 3, 5, 2, 3], [5, 2]), ([1, 2, 3, 2], []), ([1], [])],
)
def test_a_draft_continues_the_longest_and_latest_match(tokens, draft):
    assert look_up_draft(tokens, 2) == draft


def test_images_give_transformers_logits_and_other_pixels_share_nothing(device):
    source = random_model("qwen2_vl").to(device)
    model, grids = model_of(source), torch.tensor([[1, 8, 12], [1, 6, 2]])
    prompt = [*random_tokens(3), *[IMAGE] * 24, *random_tokens(2), *[IMAGE] * 3, *random_tokens(4)]
    first, other = ({"pixel_values": torch.randn(108, 1176), "image_grid_thw": grids} for _ in range(2))
    cases = [(Request(prompt, 16, images=model.see(prompt, **each)), each) for each in (first, other, first)]
    cases.insert(1, (Request(random_tokens(6), 16), {}))
    engine = Watched(model, 8, max_batch=4, max_step_tokens=16, speculate=2)
    engine.generate([request for request, _ in cases])
    for request, images in cases:
        engine.assert_equals(source, request, **images)
    assert engine.scheduler.counts["preemptions"] and engine.scheduler.counts["shared tokens"]


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "deepseek_v3"])
@pytest.mark.parametrize(
    ("cache_dtype", "bound"), [(torch.bfloat16, 0.05), (torch.float8_e4m3fn, 0.2)], ids=["bfloat16", "float8"]
)
def test_narrow_types_stay_near_transformers_float32_logits(family, cache_dtype, bound, device, tmp_path):
    source = random_model(family).to(device)
    source.save_pretrained(tmp_path)
    engine = Watched(model_of(load(str(tmp_path), torch.bfloat16).to(device)), 8, max_batch=2, cache_dtype=cache_dtype)
    prompt = random_tokens(40)
    for request in (Request(prompt, 16), Request(prompt, 16)):  # the second copies a block
        engine.generate([request])
        expected = source(torch.tensor([request.tokens[:-1]], device=device)).logits[0, 39:]
        errors = (engine.logits(request) - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.isfinite().all() and errors.median() < bound  # a token may go to another expert
    assert {cache.dtype for cache in engine.runner.caches} == {cache_dtype}


@pytest.mark.parametrize("kv_format", FORMATS)
def test_a_small_cache_gives_transformers_logits_on_rounded_keys_and_values(kv_format, device, monkeypatch):
    def rounded(cache, key, value, *_, **__):
        return [own.decode(*own.encode(rows)) for own, rows in zip(FORMATS[kv_format], (key, value), strict=True)]

    monkeypatch.setattr(DynamicCache, "update", rounded)
    source = random_model("qwen3").to(device)
    engine = Watched(model_of(source), 8, max_batch=2, max_step_tokens=24, kv_format=kv_format)
    prompt = random_tokens(40)
    for request in (Request(prompt, 16), Request(prompt, 16)):  # the second copies a block
        engine.generate([request])
        tokens = torch.tensor([request.tokens[:-1]], device=device)
        expected = source(tokens, use_cache=True).logits[0, 39:]
        assert (engine.logits(request) - expected).norm() < 0.01 * expected.norm()  # a last bit may tip a code
    assert {cache.dtype for cache in engine.runner.caches} == {torch.uint8}


def test_qwen3_5_is_loaded_without_its_tower_and_stays_near_in_bfloat16(device, tmp_path):
    text = random_model("qwen3_5")
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 128}
    whole = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text.config.to_dict(), vision_config=tower))
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path)
    engine = Watched(model_of(load(str(tmp_path), torch.bfloat16).to(device)), 16, max_step_tokens=100, speculate=2)
    engine.generate([request := Request(random_tokens(75) * 2, 16)])
    expected = text.to(device)(torch.tensor([request.tokens[:-1]], device=device)).logits[0, 149:]
    assert ((engine.logits(request) - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05


def test_mla_refuses_a_cache_format():
    with pytest.raises(ValueError, match="MLA"):
        Engine(model_of(random_model("deepseek_v3")), 8, kv_format="int8")


@pytest.mark.parametrize("family", ["gemma2", "qwen2_vl", "deepseek_v3", "qwen3_5"])
def test_a_decode_step_that_is_recorded_once_serves_every_later_step(family):
    """As under a CUDA graph, no Python runs again, and reading a tensor's value while recording is an error."""
    source = random_model(family)
    engine = Watched(model_of(source), 8, max_batch=3)
    with torch.inference_mode():
        engine.runner.decoders = engine.runner.decoders[-1:]
        (decoder,) = engine.runner.decoders
        decoder.launch = make_fx(lambda: decoder.forward())()
    requests = [Request(random_tokens(length), count) for length, count in ((12, 3), (14, 9))]
    engine.generate(requests)
    for request in requests:
        engine.assert_equals(source, request)


@pytest.mark.gpu
def test_on_a_gpu_decode_replays_graphs_of_native_kernels(scratch_registry, monkeypatch):
    engine = Engine(model_of(random_model("qwen3").to("cuda", torch.bfloat16)), 8, max_batch=2)
    calls = []
    monkeypatch.setattr(runner, "Step", lambda *parts, step=runner.Step: calls.append(parts) or step(*parts))
    engine.generate([Request(random_tokens(20), 10)])
    assert len(calls) == 1  # the prefill
    assert {"rope_kv_write", "paged_attention"} <= {why.op for why in registry.report() if why.backend == "cuda"}


@pytest.mark.parametrize("seed", range(40))
def test_under_any_pressure_a_request_finds_its_own_tokens_in_its_blocks(seed):
    """The model is replaced by one that caches each token's whole prefix, and reads all of them back."""
    draw = random.Random(seed)
    options = {"max_batch": draw.randint(1, 6), "max_step_tokens": draw.randint(1, 70), "speculate": draw.randint(0, 4)}
    engine, slots = Engine(model_of(random_model("llama")), blocks := draw.randint(5, 14), **options), {}

    def following(tokens):
        return int(sum(tokens[-5:]) % 3 == 0)

    def copy(source, target):
        slots.update({(target, row): slots.get((source, row)) for row in range(16)})

    def run(chunks):
        known = [chunk.request.tokens[: chunk.request.cached] + chunk.tokens + chunk.draft for chunk in chunks]
        assert sum(chunk.q_len for chunk in chunks) <= options["max_step_tokens"]
        for chunk, tokens in zip(chunks, known, strict=True):
            for i in range(chunk.request.cached, len(tokens)):
                slots[chunk.request.blocks[i // 16], i % 16] = tokens[: i + 1]
        chosen = []
        for chunk, tokens in zip(chunks, known, strict=True):
            assert all(slots[chunk.request.blocks[i // 16], i % 16] == tokens[: i + 1] for i in range(len(tokens)))
            chosen += [following(tokens[:end]) for end in range(len(tokens) - len(chunk.draft), len(tokens) + 1)]
        return torch.eye(2)[chosen]

    engine.runner.run, engine.pool.copy = run, copy
    stems, requests = [draw.choices([0, 1], k=45) for _ in range(2)], []
    for _ in range(25):
        prompt = draw.choice(stems)[: draw.randint(1, 45)] + draw.choices([0, 1], k=draw.randint(0, 5))
        requests.append(Request(prompt, draw.randint(1, 30)))
        engine.add(requests[-1])
        for _ in range(draw.randint(0, 4)):
            engine.step()
    engine.generate([])
    for request in requests:
        assert request.answer == [
            following(request.tokens[:i]) for i in range(request.prompt_length, request.max_length)
        ]
    assert len(engine.pool.free) == blocks


def test_an_answer_ends_with_its_first_stop_token_even_within_a_draft(monkeypatch):
    source, prompt = random_model("llama"), random_tokens(8)
    answer = greedy(source, prompt, 8)[0]
    monkeypatch.setattr("engine.scheduler.look_up_draft", lambda tokens, most: answer[:most])
    engine = Engine(model_of(source), 2, speculate=6)
    assert engine.generate([Request(prompt, 8, stop={answer[3]})]) == [answer[: answer.index(answer[3]) + 1]]


@pytest.mark.parametrize(
    ("prompt", "count", "words"),
    [
        ([], 1, "no tokens"),
        ([VOCABULARY], 1, "outside the model's vocabulary"),
        ([5], 32, "33 positions, but the cache has 32"),
        ([5], 512, "513 positions, but the model has 512"),
    ],
)
def test_a_request_that_can_never_be_served_is_refused(prompt, count, words):
    engine = Engine(model_of(random_model("llama")), 2)
    with pytest.raises(ValueError, match=words):
        engine.add(Request(prompt, count))
    assert not engine.step()


def test_a_request_is_added_only_once():
    engine, request = Engine(model_of(random_model("llama")), 2), Request([5], 4)
    engine.add(request)
    for _ in ("waiting", "running"):
        with pytest.raises(ValueError, match="added already"):
            engine.add(request)
        engine.step()


def test_logits_that_overflow_give_an_error_and_no_answer():
    source = random_model("llama")
    source.model.norm.weight.data.fill_(torch.inf)
    with pytest.raises(RuntimeError, match="logits are not finite"):
        Engine(model_of(source), 2).generate([Request([5], 4)])


@pytest.mark.parametrize(
    ("family", "key"), [("llama", "is_causal"), ("qwen2_vl", "is_causal"), ("gemma2", "use_bidirectional_attention")]
)
def test_a_bidirectional_model_is_refused(family, key):
    source = random_model(family)
    setattr(source.config.get_text_config(), key, key != "is_causal")
    with pytest.raises(ValueError, match="bidirectional"):
        model_of(source)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"sliding_window": 4}),
        ("llama", {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}),
        ("deepseek_v3", {"sliding_window": 4}),
        ("llama", {"attention_chunk_size": 4}),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
    ],
)
def test_a_key_that_would_be_dropped_is_refused_by_name(family, keys):
    source = random_model(family)
    source.config.update(keys)
    with pytest.raises(ValueError, match=f"its {next(iter(keys))} "):
        model_of(source)


@pytest.mark.parametrize(
    "keys",
    [
        {"sliding_window": 512},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 8.0}},
        {"rope_scaling": STRETCHED | {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [6.0] * 16}},
    ],
    ids=["a window beyond the last position", "dynamic NTK", "LongRoPE"],
)
def test_what_only_longer_sequences_get_leaves_a_short_one_alone(keys, monkeypatch):
    monkeypatch.setitem(FAMILIES, "edited", ("llama", keys))
    source, request = random_model("edited"), Request(random_tokens(20), 4)
    engine = Watched(model_of(source), 2, max_batch=1)
    engine.generate([request])
    engine.assert_equals(source, request)


def test_a_checkpoint_with_weights_that_would_be_dropped_is_refused(tmp_path):
    source = random_model("llama")
    source.model.layers[1].self_attn.q_proj.bias = torch.nn.Parameter(torch.ones(128))
    source.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"its weights have model\.layers\.1\.self_attn\.q_proj\.bias"):
        load(str(tmp_path), torch.float32)
    with pytest.raises(ValueError, match="not a folder"):
        load(str(tmp_path / "config.json"), torch.float32)
