"""A direct launch is the one that Triton itself would make, and new lengths neither compile nor leave that path."""

import random
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
import torch

from opreg import Inputs, PagedBatch, kit
from opreg.runtime.dispatch.state import state
from opreg_triton import launch, target
from support import case_arguments, implementations

OPS = [op for op in state.catalog.specs() if "triton" in implementations(op)]
either_vendor = pytest.mark.parametrize("name", ["h100", "mi300x"])


@pytest.fixture
def audited_gpu(mock_gpu, monkeypatch):
    """A mock GPU on which each launch is made twice, then again through Triton, and the three must agree."""

    def install(name):
        gpu = mock_gpu(name)
        unaudited = launch.Kernel.launch

        def audited(kernel, programs, arguments, counts):
            if programs == 0:
                return False
            is_first = unaudited(kernel, programs, arguments, counts)
            unaudited(kernel, programs, arguments, counts)
            kernel._function[(programs,)](*arguments, *counts, kernel._traits, **kernel._options)
            first, again, tritons = gpu.launches[-3:]
            assert (again.is_tritons, tritons.is_tritons) == (False, True)
            for ours in (first, again):
                assert ours.kernel is tritons.kernel
                assert (ours.grid, ours.stream, ours.handles) == (tritons.grid, tritons.stream, tritons.handles)
                assert list(map(id, ours.arguments)) == list(map(id, tritons.arguments))
            return is_first

        monkeypatch.setattr(launch.Kernel, "launch", audited)
        return gpu

    return install


def step(chance, prefill=False):
    """A server's step: a new batch size, table width and hints, with the indices at any offset in their buffers."""

    def indices(*shape):
        offset = chance.randrange(4)
        return torch.zeros(offset + torch.Size(shape).numel(), dtype=torch.int32)[offset:].view(shape)

    sequences = chance.choice([1, 2, 16, chance.randint(1, 70)])
    width = chance.choice([1, 16, chance.randint(1, 3000)])
    longest = chance.choice([1, 2, chance.randint(1, 200)]) if prefill else 1
    batch = PagedBatch(
        indices(sequences, width),
        indices(sequences),
        indices(sequences + 1) if prefill else None,
        max_q_len=chance.choice([None, longest]),
        max_kv_len=chance.choice([None, 1, chance.randint(1, 16 * width)]),
    )
    query = torch.empty(sequences - 1 + longest, 8, 64, dtype=torch.float16)
    cache = torch.empty(chance.randint(1, 40), 16, 2, 64, dtype=torch.float16)
    spec = implementations("paged_attention")["triton"].spec
    return spec.bind(query=query, key_cache=cache, value_cache=cache, batch=batch)


@either_vendor
@pytest.mark.parametrize("op", OPS)
def test_every_parity_case_launches_what_triton_would(op, name, audited_gpu):
    gpu = audited_gpu(name)
    implementation = implementations(op)["triton"]
    spec = implementation.spec
    dtypes = [*kit.FLOATS, *spec.opt_in_dtypes]
    cases = [(case, dtype) for case in spec.cases if not case.large for dtype in dtypes if dtype in case.dtypes]
    for case, dtype in cases:
        arguments = spec.bind(**case.make(Inputs("cpu", dtype)))
        if not implementation.declines_call(spec.describe(arguments)):
            gpu.call(op, arguments)
    assert len(gpu.launches) > 2 * len(cases)


@either_vendor
def test_whatever_triton_compiles_for_gets_a_kernel_of_its_own(name, audited_gpu):
    gpu = audited_gpu(name)
    arguments = case_arguments("rope", dtype=torch.float16)
    heads = arguments["query"][0].numel()
    arguments |= {"positions": arguments["positions"][:1], "key": None, "inplace": True}
    memory = torch.empty(4 * heads, dtype=torch.float16)
    queries = [
        memory.as_strided((1, heads), (heads, 1)),
        memory.as_strided((1, heads), (heads, 1), 1),  # misaligned
        memory.as_strided((1, heads), (heads + 1, 1)),  # a stride that is no multiple of 16
        memory.as_strided((1, heads), (1, 1)),
        memory.as_strided((1, heads), (2**31, 1)),
        memory.as_strided((1, heads), (heads, 2)),
    ]
    if name == "mi300x":  # which addresses buffers under 2 GB in 32 bits
        queries.append(torch.empty(2**30 + 16, dtype=torch.float16)[:heads].view(1, heads))
    rope = gpu.bind("rope", arguments | {"query": queries[0]})
    for query in queries * 2:
        rope(**arguments | {"query": query})
    assert len(gpu.compiled) == len(queries)


def test_a_count_beyond_32_bits_gets_a_kernel_of_its_own(audited_gpu):
    gpu = audited_gpu("h100")
    arguments = case_arguments("paged_attention", dtype=torch.float16)
    batch = arguments["batch"]
    for stride in (7, 2**31, 2**31 - 1):
        table = batch.block_table.as_strided((1, 2), (stride, 1))
        changes = {"query": arguments["query"][:1], "batch": PagedBatch(table, batch.kv_lens[:1])}
        gpu.call("paged_attention", arguments | changes)
    assert [kernel.name for kernel in gpu.compiled] == ["attention", "merge_parts", "attention"]


@either_vendor
@pytest.mark.parametrize(("prefill", "attention_kernels"), [(False, 1), (True, 3)], ids=["decode", "mixed"])
def test_new_lengths_compile_nothing_more(prefill, attention_kernels, name, audited_gpu):
    """A mixed batch may take the tile of a decode, of a short prefill or of a long one."""
    gpu = audited_gpu(name)
    chance = random.Random(0)
    attend = gpu.bind("paged_attention", step(chance, prefill))
    for _ in range(200):
        attend(**step(chance, prefill))
    names = [kernel.name for kernel in gpu.compiled]
    assert 1 <= names.count("attention") <= attention_kernels
    assert names.count("merge_parts") == 1


def test_new_token_counts_compile_one_preamble(audited_gpu):
    gpu = audited_gpu("h100")
    arguments = case_arguments("rope_kv_write", dtype=torch.float16)
    write = gpu.bind("rope_kv_write", arguments)
    for first in range(len(arguments["query"])):
        write(
            **arguments
            | {name: arguments[name][first:] for name in ("positions", "query", "key", "value")}
            | {"slot_mapping": arguments["slot_mapping"][first:]}
        )
    assert len({each.grid for each in gpu.launches}) == len(arguments["query"]) > 2
    assert len(gpu.compiled) == 1


def test_a_prepared_function_launches_the_same_for_other_lengths_as_one_prepared_for_them(mock_gpu):
    def without_addresses(value):
        if isinstance(value, torch.Tensor):
            return value.shape, value.stride(), value.dtype
        return tuple(map(without_addresses, value)) if isinstance(value, tuple) else value

    def launched(function, arguments):
        gpu.launches.clear()
        function(**arguments)
        return [(each.kernel, each.grid, without_addresses(each.arguments)) for each in gpu.launches]

    gpu = mock_gpu("h100")
    chance = random.Random(1)
    kept = gpu.bind("paged_attention", step(chance, prefill=True))
    for _ in range(50):
        arguments = step(chance, prefill=True)
        assert launched(kept, arguments) == launched(gpu.bind("paged_attention", arguments), arguments) != []


@pytest.mark.parametrize("prefill", [False, True], ids=["decode", "mixed"])
def test_the_registry_prepares_once_for_all_lengths_and_anew_for_another_option(prefill, mock_gpu, scratch_registry):
    def prepare(call):
        prepared.append(call.soft_cap)
        return ours.prepare(call)

    gpu = mock_gpu("h100")
    ours = implementations("paged_attention")["triton"]
    prepared = []
    claims = {"features": ours.features, "declines": ours.declines, "symbolic": ours.symbolic}
    scratch_registry.implement("paged_attention", backend="mock", prepare=prepare, **claims)(ours.function)
    attend = scratch_registry.get("paged_attention", backend="mock")
    chance = random.Random(2)
    for soft_cap in [30.0, 50.0] * 50:
        gpu.launches.clear()
        attend(**step(chance, prefill) | {"soft_cap": soft_cap})
        assert [value for value in gpu.launches[0].arguments if isinstance(value, float)] == [64**-0.5, soft_cap]
    assert len(prepared) <= 2 * 4  # each cap, with each hint given or not


def test_each_launch_is_on_its_tensors_device_and_its_threads_stream(mock_gpu):
    gpu = mock_gpu("h100")
    arguments = case_arguments("rope", dtype=torch.float16)
    ropes = []
    for gpu.index in (0, 1):
        ropes.append(gpu.bind("rope", arguments))

    def work(number):
        gpu.thread.device = number % 3
        for turn in range(20):
            gpu.thread.stream = (number, turn)
            ropes[turn % 2](**arguments)
            assert gpu.current_device() == number % 3

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    expected = [(turn % 2, (number, turn)) for number in range(4) for turn in range(20)]
    assert sorted(each.stream for each in gpu.launches) == sorted(expected)
    assert all(each.device == each.kernel.device == each.stream[0] for each in gpu.launches)
    assert sum(each.is_tritons for each in gpu.launches) <= 2 * 4


def test_a_profilers_hook_sees_every_launch(mock_gpu):
    gpu = mock_gpu("h100")
    arguments = case_arguments("rope", dtype=torch.float16)
    gpu.call("rope", arguments)
    hooks = import_module("triton").knobs.runtime.launch_enter_hook
    seen = []
    hooks.add(seen.append)
    try:
        gpu.call("rope", arguments)
    finally:
        hooks.remove(seen.append)
    gpu.call("rope", arguments)
    assert len(seen) == 1
    assert [each.is_tritons for each in gpu.launches] == [True, True, False]


def test_an_old_triton_is_named_as_the_reason(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.5.1")
    monkeypatch.setattr(target, "DEVICES", ("cpu",))
    assert "needs Triton 3.6 or later" in target.unavailable(torch.device("cpu"))
