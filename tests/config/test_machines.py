"""Choosing by architecture, phase and variant, on GPUs that need not be here."""

import logging
from dataclasses import replace
from itertools import product

import pytest
import torch

from opreg import ConfigError, Inputs, NoBackendError, kit, registry
from opreg.core import machine
from opreg.core.spec import metadata_of
from opreg.ops.attention.cases import dense, paged
from opreg.ops.workload import Recurrence, Workload
from opreg.runtime.backends import selection
from opreg.runtime.dispatch.state import state
from opreg.tuning import tuner
from opreg.tuning.measure import Contest, Entry, Outcome
from opreg.tuning.timing import Timing
from opreg_cuda import nvcc

GPU = torch.device("cuda", 0)
INPUTS = Inputs("meta", torch.bfloat16)
DECODES = "paged_attention", paged.call(INPUTS, [4096] * 256)
DRAFTS = "paged_attention", paged.call(INPUTS, [4096] * 16, [16] * 16, hints=True)
CHUNK = "paged_attention", paged.call(INPUTS, [4096], [256])
PROMPT = "attention", dense.call(INPUTS, 1000, 1000, causal=True)


@pytest.fixture(autouse=True)
def _everything_is_installed(scratch_registry, monkeypatch):
    backends = state.editor.tables.backends
    backends |= {name: replace(backends[name], unavailable=None) for name in ("cuda", "triton", "sdpa")}
    backends["flashinfer"] = replace(backends["flashinfer"], unavailable=lambda device: "absent")
    monkeypatch.setattr(nvcc, "toolchain", lambda architecture: kit.Toolchain(("nvcc",), ""))


def call_of(op, arguments):
    spec = state.catalog.spec(op)
    return metadata_of(spec, spec.bind(**arguments), GPU)


def why(gpu, op, arguments, **config):
    with machine.imagining(machine.KNOWN_GPUS[gpu]), registry.use(**config):
        selector, policy, call = state.selector(state.catalog.spec(op)), state.policy().on(GPU), call_of(op, arguments)
        explanation, chosen = selector.explain(policy, call), selector.choose(policy, call)
    assert (explanation.backend, explanation.variant) == ((chosen.backend, chosen.variant) if chosen else (None, None))
    return explanation


def served(*arguments, **config):
    explanation = why(*arguments, **config)
    return "/".join(filter(None, [explanation.backend, explanation.variant]))


@pytest.mark.parametrize(
    ("gpu", "with_nvcc", "without"),
    [
        ("a100", "cuda/general", "sdpa/flash"),
        ("h100", "cuda/hopper", "sdpa/cudnn"),
        ("b200", "sdpa/cudnn", "sdpa/cudnn"),
        ("rtx5090", "cuda/general", "sdpa/flash"),
    ],
)
def test_each_architecture_has_its_own_order_for_a_prompt(gpu, with_nvcc, without):
    assert [served(gpu, *PROMPT), served(gpu, *PROMPT, disable=["cuda"])] == [with_nvcc, without]
    assert served(gpu, *DECODES) == "cuda/decode"


def test_an_explanation_says_that_a_default_is_not_measured():
    assert "built-in order (not measured" in why("b200", *PROMPT).rejected["cuda"]


def test_the_built_in_rules_yield_to_the_config_and_to_a_plugin_that_ranks_first():
    assert served("b200", *PROMPT, prefer=["triton"]) == "triton"
    assert served("b200", *PROMPT, prefer=["cpp"], strict=True) == ""
    registry.add_backend("mine", rank=5)
    registry.implement("attention", backend="mine")(lambda query, key, value, *, causal=False: query)
    assert served("b200", *PROMPT) == served("h100", *PROMPT) == "mine"


def test_the_built_in_rules_skip_a_backend_that_is_absent():
    tables = state.editor.tables
    del tables.backends["sdpa"], tables.variants[state.catalog.spec("attention"), "sdpa"]
    assert served("b200", *PROMPT) == "cuda/general"


def test_both_bounds_of_sm_are_inclusive_and_match_only_nvidias_gpus():
    rules = [{"min_sm": 86, "max_sm": 90, "prefer": ["triton"]}, {"max_sm": 80, "prefer": ["torch"]}]
    choices = [why(gpu, *DECODES, rules=rules).backend for gpu in ("a100", "a10", "h100", "b200")]
    assert choices == ["torch", "triton", "triton", "cuda"]
    assert served("mi300x", *DECODES, rules=rules, disable=["cuda"]) == "triton"
    with registry.use(rules=rules):
        assert not state.policy().preferred("rope", torch.device("cpu"), torch.float32, 1)


def test_256_decodes_are_no_prompt_of_256():
    rules = [{"phase": "Prefill", "prefer": ["triton"]}]
    assert [why("h100", *call, rules=rules).backend for call in (DECODES, DRAFTS, CHUNK)] == ["cuda", "cuda", "triton"]


@pytest.mark.parametrize("op", ["causal_conv1d", "gated_delta_rule"])
def test_the_recurrent_operators_have_phases(op):
    spec, layer = state.catalog.spec(op), Workload(recurrence=Recurrence())
    calls = (spec.workload(INPUTS, replace(layer, tokens=t, queries=q)) for t, q in [(256, 1), (16, 16), (1, 256)])
    assert [spec.phase(call_of(op, call)) for call in calls] == ["decode", "decode", "prefill"]


def test_a_new_phase_is_noticed_where_only_sizes_have_changed():
    attention = registry.get("attention")
    with registry.use(rules=[{"phase": "prefill", "prefer": ["sdpa"]}, {"prefer": ["torch"]}]):
        for tokens, backends in [(16, ["torch"]), (8, ["torch"]), (17, ["torch", "sdpa"])]:
            attention(*torch.ones(3, tokens, 1, 8))
            assert [each.backend for each in registry.report()] == backends


def test_a_variant_can_be_preferred_disabled_and_insisted_on():
    assert served("h100", *DECODES, prefer=["CUDA/General"]) == "cuda/general"
    assert served("h100", *DECODES, disable=["cuda/decode"]) == "cuda/hopper"
    assert "disabled by" in why("h100", *DECODES, disable=["cuda/decode"]).rejected_variants["decode"]
    assert served("a100", *DECODES, prefer=["cuda/hopper", "triton"]) == "triton"
    assert served("a100", *DECODES, prefer=["cuda/hopper"]) == "cuda/decode"
    assert served("a100", *DECODES, prefer=["cuda/hopper"], strict=True) == ""


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"prefer": ["cuda/generl"]}, "did you mean 'cuda/general'"),
        ({"phase": "prefil"}, "did you mean 'prefill'"),
        ({"phase": "decode", "op": "rope"}, "rope has no phases"),
        ({"min_sm": 100, "max_sm": 90}, r"min_sm \(100\) is above max_sm"),
        ({"min_sm": 9}, "min_sm: .* 10"),
        ({"max_sm": 9.0}, "max_sm: .* integer"),
    ],
)
def test_a_rule_that_cannot_be_meant_is_refused(rule, cause):
    with pytest.raises(ConfigError, match=cause), registry.use(rules=[{"prefer": ["torch"]} | rule]):
        pass


@pytest.mark.parametrize("gpu", machine.KNOWN_GPUS)
def test_without_nvcc_every_cache_is_served_in_a_graph(gpu):
    storages = [
        {},
        *({"cache_dtype": each} for each in kit.FLOAT8),
        *({"kv_format": each} for each in kit.KvFormat.__args__),
    ]
    layers = [Workload(**storage) for storage in storages]
    layers += [Workload(latent_size=512, rotary_dim=64, **storage) for storage in storages[:3]]
    for spec, layer, tokens in product(state.catalog.specs().values(), layers, (8, 512)):
        if spec.workload and (arguments := spec.workload(INPUTS, replace(layer, tokens=tokens))):
            explanation = why(gpu, spec.name, arguments, disable=["cuda"], graph_safe=True)
            assert explanation.backend in ("triton", "sdpa"), str(explanation)


def test_a_missing_tool_is_named_once_where_it_costs_speed(caplog):
    missing = kit.MissingTool("no nvcc: run this")
    state.editor.add_backend(replace(state.catalog.backend("cuda"), unavailable=lambda device: missing))
    selection._warn_once.cache_clear()
    caplog.set_level(logging.WARNING)

    def run(op, arguments, **config):
        with machine.imagining(machine.KNOWN_GPUS["h100"]), registry.use(**config):
            state.selector(state.catalog.spec(op)).demand(state.policy(), call_of(op, arguments))

    why("h100", *DECODES), run(*DECODES, prefer=["triton"]), run(*DECODES, disable=["cuda"])
    with pytest.raises(NoBackendError, match="no nvcc: run this"):
        run(*DECODES, prefer=["cuda"], strict=True)
    assert not caplog.text
    run(*DECODES), run(*PROMPT)
    assert caplog.text.count("no nvcc: run this") == 1


def contest(phase, tokens, **times):
    """A time of None is a wrong result."""
    entries = {
        name.replace("_", "/"): Entry(Outcome("passed"), Timing(time, 0, True)) if time else Entry(Outcome("failed"))
        for name, time in times.items()
    }
    return Contest("paged_attention", torch.bfloat16, tokens, entries, phase)


def test_tuning_tells_phases_and_variants_apart():
    contests = [
        contest("decode", 128, cuda=10, cuda_general=20, triton=30),
        contest("prefill", 128, cuda=20, cuda_general=10, triton=30),
    ]
    rules = [rule.model_dump(exclude_defaults=True) for rule in tuner.decide(contests, lambda *_: None)[0]]
    assert [served("h100", *call, rules=rules) for call in (DECODES, CHUNK)] == ["cuda/decode", "cuda/general"]


def test_tuning_trusts_no_variant_of_a_backend_that_was_wrong():
    (rule,), (rejection,) = tuner.decide([contest("decode", 8, cuda=10, cuda_general=None, triton=30)], lambda *_: None)
    assert (rule.prefer, rejection.backend) == (("triton",), "cuda")
