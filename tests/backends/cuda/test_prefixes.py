"""The kernels that read a shared prefix once. Without a GPU they run in the emulator."""

import copy

import pytest
import torch

import opreg_reference
from backends.cuda.test_schedules import E4M3, Kernel
from forests import random_call
from opreg import Inputs, PagedBatch, registry
from opreg.ops.attention.cases import forests
from opreg.ops.attention.cases.forests import Branch, fan
from opreg.runtime.dispatch.state import state
from opreg_cuda.variants import prefixes
from support import DEVICES

SIZES = {"decode": (64, 64), "general": (32, 16), "hopper": (32, 16), "latent": (288, 256)}
SPEC = state.catalog.spec("paged_attention")
each_variant = pytest.mark.parametrize("variant", SIZES)
two_variants = pytest.mark.parametrize("variant", ["general", "hopper"])


class Sharer(Kernel):
    def __init__(self, variant, device):
        super().__init__(variant, device)
        self.scale = 1 if device == "cpu" else 12  # of the keys, so that sharing pays on as many SMs
        self.sizes = SIZES[variant]

    def suited(self, arguments):
        if self.variant == "latent":
            arguments["value_cache"] = arguments["key_cache"][..., : arguments["value_cache"].shape[-1]]
        return arguments | {"scale": 0.1}

    def forest(self, branches, heads=(4, 2), **options):
        inputs = Inputs(self.device, torch.float16)
        return self.suited(forests.call(inputs, branches, heads, self.sizes, **options))

    def fan(self, *levels, queries=1, **options):
        return self.forest(fan(*((count, keys * self.scale) for count, keys in levels), queries=queries), **options)

    def shares(self, arguments):
        """Whether the call used a plan. Its result is held to the reference's."""
        result = self.run(arguments)
        expected = opreg_reference.paged_attention(**arguments)
        torch.testing.assert_close(result, expected, rtol=2e-3, atol=4e-3, equal_nan=True)
        plans = arguments["batch"].unchecked_plans.values()
        return any(plan.prefixes is not None and plan.prefixes[0] for plan in plans)


@pytest.fixture(params=DEVICES)
def kernel(request, variant, monkeypatch):
    """It looks for shared prefixes in a call of any size."""
    if request.param != "cpu" and variant != "general" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setattr(prefixes, "LEAST_BYTES_PER_SM", 0)
    state.forget()
    yield Sharer(variant, request.param)
    state.forget()


def with_other_caches(arguments):
    """The next layer."""
    return arguments | {name: arguments[name].clone() for name in ("key_cache", "value_cache")}


@each_variant
def test_nested_prefixes_are_read_once(kernel):
    assert kernel.shares(kernel.fan((1, 800), (3, 320), (5, 10), sinks=True, padding=2))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("decode", {"heads": (4, 4), "q": None}),
        *((variant, {}) for variant in ("general", "hopper", "latent")),
        *((variant, {"has_tree": True}) for variant in ("general", "hopper")),
        ("hopper", {"cache_dtype": E4M3, "k_scale": 0.7, "v_scale": 1.3, "soft_cap": 3.0}),
        ("latent", {"cache_dtype": E4M3, "k_scale": 0.7, "v_scale": 0.7}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else value,
)
def test_random_forests(kernel, options):
    options, shared = {name: value for name, value in options.items() if value}, 0
    for seed in (seeds := range(8 if kernel.device == "cpu" else 30)):
        sizes = {"sizes": kernel.sizes, "longest": 900 * kernel.scale // (1 if kernel.device == "cpu" else 2)}
        count = 14 if kernel.device == "cpu" else 48
        arguments = kernel.suited(random_call(seed, kernel.device, torch.float16, count, **sizes, **options))
        if kernel.variant == "decode":  # whose hint may be wrong
            arguments["batch"] = PagedBatch(*list(arguments["batch"].members().values())[:3], max_q_len=1)
        shared += kernel.shares(arguments)
    assert shared >= len(seeds) // 4


@two_variants
def test_a_prompt_among_the_sharers_is_left_to_the_usual_kernel(kernel):
    branches = fan((2, 900 * kernel.scale), (6, 10), queries=2)
    assert kernel.shares(kernel.forest([*branches, Branch(branches[0].keys + 90, 70, 0, 640), Branch(0), Branch(9, 0)]))


@two_variants
def test_a_window_shares_what_all_see_and_hides_the_rest(kernel):
    shared = 1600 * kernel.scale
    branches = [*fan((1, shared), (12, 10)), Branch(3 * shared, 1, 0, shared), Branch(shared + 200, 1, 0, shared)]
    assert kernel.shares(kernel.forest(branches, window=shared - 300))


@pytest.mark.parametrize("variant", ["hopper"])
def test_a_key_that_only_one_window_holds_spoils_no_other_sequence(kernel):
    shared = 1600 * kernel.scale
    branches = [Branch(shared + 1), *[Branch(shared + 40, 1, 0, shared)] * 12]
    arguments = kernel.forest(branches, window=shared - 300)
    arguments["value_cache"][arguments["batch"].block_table[0, 20], 3] = torch.nan
    assert kernel.shares(arguments)
    assert kernel.run(arguments)[0].isnan().flatten(1).any(dim=1).sum() == 1


@two_variants
def test_a_missing_block_spoils_just_the_sequences_that_have_it(kernel):
    arguments = kernel.fan((2, 1000), (8, 10))
    table = arguments["batch"].block_table
    table[table == table[0, 30]] = -1
    assert kernel.shares(arguments)
    assert kernel.run(arguments)[0].isnan().flatten(1).all(dim=1).sum() == 8


CHANGES = {
    "a shared block": lambda batch: batch.block_table[3, 40].copy_(batch.block_table[3, 41]),
    "the last shared block": lambda batch: batch.block_table[5, int(batch.kv_lens.min()) // 16 - 3].fill_(-1),
    "a length": lambda batch: batch.kv_lens[7].sub_(20),
    "the bounds": lambda batch: batch.cu_seqlens_q[2].sub_(1),
    "the padding": lambda batch: batch.cu_seqlens_q[-1].add_(1),
}


@pytest.mark.parametrize("variant", ["decode", "general", "hopper"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_batch_that_changes_between_two_layers_gets_the_right_result(change, kernel):
    arguments = kernel.fan((1, 1600), (10, 1), queries=2, padding=1)
    assert kernel.shares(arguments)
    assert kernel.shares(later := with_other_caches(arguments))
    CHANGES[change](arguments["batch"])
    assert not kernel.shares(later)


@pytest.mark.parametrize("variant", ["hopper"])
def test_the_first_layer_plans_anew_when_it_comes_again(kernel):
    arguments = kernel.fan((1, 1600), (10, 1))
    assert kernel.shares(arguments)
    arguments["batch"].kv_lens.sub_(1)
    assert not kernel.shares(with_other_caches(arguments))
    assert kernel.shares(arguments)


@pytest.mark.parametrize("variant", ["hopper"])
def test_a_batch_keeps_one_plan_whatever_its_token_counts(kernel):
    arguments = kernel.fan((1, 1600), (10, 1), queries=2, padding=3)
    for tokens in (23, 22, 20):
        assert kernel.shares(arguments | {"query": arguments["query"][:tokens]})
    assert len(arguments["batch"].unchecked_plans) == 1


@pytest.mark.parametrize("variant", ["decode"])
def test_huge_scores_are_right_when_shared(kernel):
    arguments = kernel.fan((1, 1600), (10, 1))
    for name in ("query", "key_cache"):
        arguments[name] *= 6000
    assert kernel.shares(arguments | {"return_lse": False})


@pytest.mark.parametrize("variant", ["hopper"])
def test_a_window_shares_behind_freed_blocks(kernel):
    arguments = kernel.fan((1, 2000), (12, 1), window=1600 * kernel.scale)
    arguments["batch"].block_table[:, :20] = -1
    assert kernel.shares(arguments)


@pytest.mark.parametrize("variant", ["hopper"])
def test_rows_that_part_and_meet_again_are_right(kernel):
    arguments = kernel.fan((1, 1600), (10, 1))
    arguments["batch"].block_table[4, 3] = arguments["batch"].block_table[4, 5]
    kernel.shares(arguments)
    assert not torch.equal(
        *kernel.run(arguments | {"query": arguments["query"][:1].expand(10, -1, -1).contiguous()})[0][3:5]
    )


@pytest.mark.parametrize("variant", ["hopper"])
@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}], ids=["nothing shared", "batch-invariant"])
def test_the_usual_kernel_serves_alone(options, kernel):
    assert not kernel.shares(kernel.fan(*([(1, 1000), (8, 10)] if options else [(8, 1000)]), **options))


@pytest.mark.sweep
@pytest.mark.parametrize("variant", ["hopper"])
@pytest.mark.parametrize("samples", [33, 350])
def test_more_sequences_than_a_warp_or_the_planners_shared_memory_has_room_for(samples, kernel):
    assert kernel.shares(kernel.fan((1, 400), (3, 160), (samples, 0), heads=(1, 1)))


@pytest.mark.sweep
@pytest.mark.parametrize("variant", ["hopper"])
def test_a_chain_of_more_levels_than_are_shared(kernel):
    step = 320 * kernel.scale
    branches = [Branch(9 * step), *(Branch(depth * step + 9, 1, 0, depth * step) for depth in range(1, 9))]
    assert kernel.shares(kernel.forest(branches, heads=(1, 1)))


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "sizes"), [((32, 8), (128, 128)), ((64, 4), (128, 128)), ((16, 1), (576, 512))])
def test_one_graph_serves_any_table(heads, sizes):
    """Three layers with the default costs, on tables that share much, little and nothing."""
    inputs = Inputs("cuda", torch.bfloat16)
    shapes = [((1, 6000), (48, 9)), ((48, 900),), ((1, 2048), (6, 3008), (8, 100)), ((24, 144), (2, 300))]
    calls = [forests.call(inputs, fan(*levels), heads, sizes)["batch"] for levels in shapes]
    blocks, width = 1 + max(int(x.block_table.remainder(2**30).max()) for x in calls), 400
    keys = [inputs.normal(blocks, 16, heads[1], sizes[0]) for _ in range(3)]
    layers = [(x, x[..., : sizes[1]] if sizes[1] < sizes[0] else inputs.normal(*x.shape)) for x in keys]
    query, graph = inputs.normal(48, heads[0], sizes[0]), torch.cuda.CUDAGraph()
    batch = PagedBatch(inputs.indices([[0] * width] * 48, torch.int32), inputs.indices([1] * 48, torch.int32))

    def step(backend="cuda"):
        return [registry.get("paged_attention", backend=backend)(query, *x, batch, scale=0.1) for x in layers]

    step()
    with torch.cuda.graph(graph):
        results = step()
    kept = [plan.prefixes for plan in batch.unchecked_plans.values() if plan.made_for[-1]]
    for new, shares in zip([*calls, calls[0]], [True, False, True, False, True], strict=True):
        batch.block_table[:, : new.block_table.shape[1]] = new.block_table
        batch.kv_lens.copy_(new.kv_lens)
        graph.replay()
        first = copy.deepcopy(results)
        torch.testing.assert_close(results, step("torch"), rtol=2e-2, atol=1e-2)
        assert [bool(memory[0]) for memory in kept] == [shares]
        graph.replay()
        assert all(map(torch.equal, first, results))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_step_shares_too(mode):
    arguments = forests.call(Inputs("cuda", torch.bfloat16), fan((2, 6000), (16, 9)), (32, 8))
    attend = registry.get("paged_attention")
    compiled = torch.compile(lambda given: attend(**given)[0] * 2, fullgraph=True, mode=mode)
    for _ in range(4):
        assert torch.equal(compiled(arguments), attend(**arguments)[0] * 2)
    assert any(plan.prefixes[0] for plan in arguments["batch"].unchecked_plans.values())


@pytest.mark.gpu
@pytest.mark.parametrize(("samples", "keys"), [(2000, 30_000), (40, 2**20)])
def test_many_sequences_and_a_long_context(samples, keys):
    arguments = forests.call(Inputs("cuda", torch.bfloat16), fan((1, keys), (samples, 20)), (8, 2))
    attend = registry.get("paged_attention", backend="cuda")
    torch.testing.assert_close(attend(**arguments), attend(**arguments, batch_invariant=True), rtol=2e-2, atol=2e-3)
    assert any(plan.prefixes[0] for plan in arguments["batch"].unchecked_plans.values())


@pytest.mark.parametrize("kv_format", ["int8", "int4"])
@pytest.mark.parametrize("variant", ["decode", "general", "hopper"])
def test_a_packed_prefix_is_read_once(kv_format, kernel):
    kernel.sizes = 64, 64
    assert kernel.shares(kernel.fan((1, 1600), (10, 9), kv_format=kv_format, sinks=True))
