"""Registration and selection."""

import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opreg_reference as reference
from opreg import ConfigError, InvalidInputError, NoBackendError, ParityError, UnknownOpError, registry
from opreg.runtime.dispatch.state import state
from support import case_arguments, python

pytestmark = pytest.mark.usefixtures("plugins_first")
QKV = torch.ones(3, 6, 1, 4).unbind()


def add(backend, mark=7.0, **claims):
    """A backend whose every result is `mark`."""

    @registry.implement("attention", backend=backend, **claims)
    def marked(query, key, value, *, causal=False, scale=None):
        return torch.full_like(query, mark)


def served(*qkv, **options):
    """1 from a true backend."""
    return registry.get("attention")(*(qkv or QKV), **options).mean().item()


def test_importing_opreg_and_finding_its_backends_loads_nothing_heavy():
    script = "import sys, torch, opreg; opreg.registry.get('rope', device='cpu')"
    script += "; print({'triton', 'fla', 'flashinfer', 'transformers', 'tvm_ffi'} & set(sys.modules))"
    script += "; print(torch.cuda.is_initialized())"
    assert python("-c", script).stdout.split() == ["set()", "False"]


def test_a_plugin_comes_after_the_fast_backends_and_before_torch():
    add("mine")
    assert list(state.catalog.backends()) == ["cuda", "triton", "fla", "flashinfer", "cpp", "mine", "sdpa", "torch"]


def test_an_option_that_a_function_lacks_never_reaches_it():
    add("mine")
    assert (served(), served(soft_cap=1.0), served(soft_cap=None)) == (7, pytest.approx(1), 7)
    assert "no option soft_cap" in registry.get("attention").explain(*QKV, soft_cap=1.0).rejected["mine"]


def test_the_core_supplies_out():
    add("mine")
    out = torch.zeros(6, 1, 4)
    assert registry.get("attention")(*QKV, out=out) is out
    assert (out == 7).all()


def test_strided_input_is_opt_in_even_after_a_contiguous_call():
    add("mine")
    assert (served(), served(*torch.ones(3, 6, 1, 8)[..., ::2])) == (7, pytest.approx(1))


def test_declines_sees_metadata_and_is_asked_again_for_another_shape():
    add("mine", declines=lambda call: "too long" if call.query.shape[0] > 6 or torch.is_tensor(call.query) else None)
    assert (served(), served(*torch.ones(3, 7, 1, 4))) == (7, pytest.approx(1))


def test_a_named_backend_is_never_replaced():
    add("mine")
    with pytest.raises(NoBackendError, match="mine: has no option window"):
        registry.get("attention", backend="mine")(*QKV, causal=True, window=1)
    with registry.use(disable=["mine"]):
        assert registry.get("attention", backend="mine")(*QKV).mean() == 7


def test_a_demand_that_nothing_meets_fails_at_once():
    with pytest.raises(NoBackendError, match="runs on cuda, not on cpu"):
        registry.get("rope", backend="cuda", device="cpu")
    with pytest.raises(NoBackendError, match="unknown dtype"):
        registry.get("rope", dtype=torch.float64)


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(UnknownOpError, match="did you mean 'attention'"):
        registry.get("atention")
    with pytest.raises(NoBackendError, match="did you mean 'triton'"):
        registry.get("rope", backend="trition")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda query, key, value, **options: None, "name each option"),
        (lambda query, key, value, *, causal=True: None, "causal defaults to True"),
        (lambda query, key, value: None, "it must take causal"),
        (lambda query, key, value, *, causal=False, softcap=None: None, "did you mean 'soft_cap'"),
    ],
)
def test_a_signature_that_could_drop_an_option_is_refused(function, cause):
    with pytest.raises(ConfigError, match=cause):
        registry.implement("attention", backend="mine")(function)


def test_a_backend_that_fails_to_build_is_reported_once_and_skipped(caplog):
    @registry.implement("attention", backend="mine", prepare=lambda call: 1 / 0)
    def unbuilt(plan, query, key, value, *, causal=False): ...

    assert served() == served(causal=True) == pytest.approx(1)
    assert caplog.text.count("skipping backend 'mine'") == 1
    assert "ZeroDivisionError" in registry.get("attention").explain(*QKV).rejected["mine"]


def test_an_error_from_a_running_kernel_is_not_retried_elsewhere():
    registry.implement("attention", backend="mine")(lambda query, key, value, *, causal=False: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            served()


def test_bad_input_is_named_even_if_a_kernel_would_trip_over_it():
    @registry.implement("merge_attention", backend="mine")
    def merge(out_a, lse_a, out_b, lse_b):
        return out_a + out_b.cpu(), lse_a

    arguments = case_arguments("merge_attention")
    registry.get("merge_attention")(**arguments)
    with pytest.raises(InvalidInputError, match="out_b is on meta"):
        registry.get("merge_attention")(**arguments | {"out_b": arguments["out_b"].to("meta")})


def test_overrides_nest_and_reach_an_operator_fetched_earlier():
    add("a", 2)
    add("b", 3)
    attention, seen = registry.get("attention"), []
    with registry.use(prefer=["b"]):
        with registry.use(disable=["cpp", "b"]):
            seen.append(attention(*QKV).mean())
        seen.append(attention(*QKV).mean())
    assert [*seen, attention(*QKV).mean()] == [2, 3, 2]


def test_strict_allows_only_the_preferred():
    add("mine")
    with registry.use(prefer=["mine"], strict=True), pytest.raises(NoBackendError, match="sets strict"):
        served(soft_cap=1.0)


def test_threads_keep_their_own_overrides_while_the_config_is_reloaded():
    for mark in range(8):
        add(f"b{mark}", mark)
    start = threading.Barrier(8)

    def work(mark):
        start.wait()
        marks = set()
        for turn in range(200):
            with registry.use(prefer=[f"b{mark}"]):
                marks.add(served())
            if turn % 50 == mark:
                registry.configure()
        return marks

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{mark} for mark in range(8)]


def test_tasks_keep_their_own_overrides():
    async def work(mark):
        add(f"b{mark}", mark)
        with registry.use(prefer=[f"b{mark}"]):
            return {(await asyncio.sleep(0), served())[1] for _ in range(20)}

    async def together():
        return await asyncio.gather(*map(work, range(4)))

    assert asyncio.run(together()) == [{mark} for mark in range(4)]


def test_verify_catches_a_wrong_backend_on_every_call_and_names_the_element():
    add("mine")
    for _ in range(2):
        with (
            registry.use(verify=True),
            pytest.raises(ParityError, match=r"(?s)'mine'.*out\[0, 0, 0\] is 7.*\[6, 1, 4\]"),
        ):
            served()


def test_verify_checks_each_kind_of_call_once():
    calls = []

    @registry.implement("attention", backend="mine")
    def counted(query, key, value, *, causal=False):
        calls.append(len(query))
        return reference.attention(query, key, value, causal=causal)

    with registry.use(verify=True):
        for tokens in (6, 6, 7, 6):
            served(*torch.ones(3, tokens, 1, 4))
    assert calls == [6, 6, 6, 7, 7, 6]


def test_check_works_on_copies_and_copies_no_huge_cache(monkeypatch):
    monkeypatch.setattr("opreg.runtime.dispatch.verification.LARGEST_COPY", 2**16)
    sizes = []

    @registry.implement("kv_cache_write", backend="mine")
    def measured(key, value, key_cache, value_cache, slot_mapping):
        sizes.append(len(key_cache))
        reference.kv_cache_write(key, value, key_cache, value_cache, slot_mapping)

    rows, caches = torch.ones(2, 1, 8), torch.zeros(2, 1000, 16, 1, 8)
    assert registry.get("kv_cache_write").check(rows, rows, *caches, torch.tensor([77, 15000]), backend="mine") == 0
    assert sizes == [3]
    assert not caches.any()


def test_the_report_names_who_served_and_who_was_passed_over():
    add("mine")
    served(soft_cap=1.0)
    (entry,) = registry.report()
    assert (entry.op, entry.device, entry.dtype, entry.backend) == ("attention", "cpu", "float32", "torch")
    assert "mine: has no option soft_cap" in str(registry.report())


def test_warmup_leaves_its_examples_alone():
    arguments = case_arguments("rope", "in place")
    before = arguments["query"].clone()
    assert registry.warmup([("rope", arguments)])[0].op == "rope"
    assert torch.equal(arguments["query"], before)


def test_an_operator_survives_pickling():
    assert pickle.loads(pickle.dumps(registry.get("rope", backend="torch"))) is registry.get("rope", backend="torch")
