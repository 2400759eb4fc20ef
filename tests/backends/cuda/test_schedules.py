"""The attention kernels that take any batch, on batches that exercise their schedules.

Without a GPU they run in the emulator.
"""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import invariance
from backends.cuda import emulated
from opreg import Inputs, PagedBatch, registry
from opreg.core import machine
from opreg.ops.attention.cases import dense, paged
from opreg.runtime.dispatch.state import state
from opreg_cuda.variants import persistent
from support import DEVICES

SMALL = {"general": (32, 16), "hopper": (32, 16), "latent": (288, 256)}  # head sizes
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Kernel:
    def __init__(self, variant, device):
        self.variant, self.device = variant, device

    def batch(self, *lengths, dtype=torch.float16, shares_values=True, **options):
        options = {"sizes": SMALL[self.variant], "return_lse": True} | options
        options.setdefault("scale", options["sizes"][0] ** -0.5)
        arguments = paged.call(Inputs(self.device, dtype), *lengths, **options)
        if self.variant == "latent" and shares_values:
            arguments["value_cache"] = arguments["key_cache"][..., : options["sizes"][1]]
        return arguments

    def error(self, arguments, op="paged_attention"):
        if self.device == "cpu":
            return emulated.check(op, state.catalog.spec(op).bind(**arguments), self.variant)
        return registry.get(op, backend="cuda", variant=self.variant).check(**arguments)

    def run(self, arguments, op="paged_attention"):
        if self.device != "cpu":
            return registry.get(op, backend="cuda", variant=self.variant)(**arguments)
        arguments = state.catalog.spec(op).bind(**arguments)
        function = emulated.bind(op, arguments, self.variant)
        with machine.imagining(emulated.GPUS[self.variant]):
            return function(**arguments)

    def repeats(self, on_cpu):
        return range(on_cpu if self.device == "cpu" else 12 * on_cpu)


@pytest.fixture(params=DEVICES)
def kernel(request, variant):
    if request.param != "cpu" and variant != "general" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    return Kernel(variant, request.param)


each_variant = pytest.mark.parametrize("variant", SMALL)


def random_batch(draw, kernel, masks=(), **fixed):
    q_lens = draw.choices([0, 1, 2, 7, 70], k=draw.randint(1, 4))
    if draw.random() < 0.25:
        q_lens = [draw.choice([5, 16])] * len(q_lens)
    longest = 1500 if kernel.device != "cpu" or fixed.get("sizes", SMALL[kernel.variant]) == (32, 16) else 300
    kv_lens = [draw.choice([draw.randint(0, 130), draw.randint(0, longest)]) for _ in q_lens]
    options = draw.choice([{"causal": False}, {}, {"window": draw.randint(1, longest // 2)}]) | {
        "heads": draw.choice([(1, 1), (4, 2), (7, 1), (20, 1)]),
        "block_size": draw.choice([1, 5, 16, 48, 256]),
        "padding": draw.choice([0, 0, 2]),
        "sinks": draw.random() < 0.5,
        "index": draw.choice([torch.int32, torch.int64]),
        "batch_invariant": draw.random() < 0.2,
        "shares_values": draw.random() < 0.7,
    }
    arguments = kernel.batch(kv_lens, q_lens, **options | fixed)
    tokens, inputs = len(arguments["query"]), Inputs(kernel.device, torch.float16)
    made = {
        "key_range": inputs.integers(max(kv_lens) + 50, tokens, 2).sort().values - 25,
        "tree_mask": inputs.integers(2, tokens, 70).bool(),
    }
    return arguments | {name: made[name] for name in masks if draw.random() < 0.3}


@pytest.mark.sweep
@each_variant
def test_random_ragged_batches(kernel):
    draw = random.Random(0)
    for _ in kernel.repeats(12):
        assert kernel.error(random_batch(draw, kernel, ["key_range", "tree_mask"])) < 0.01


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("variant", "sizes", "cache_dtype"),
    [
        ("general", (80, 48), E4M3),
        ("hopper", (72, 88), None),
        ("hopper", (80, 48), E4M3),
        ("hopper", (256, 256), E5M2),
        ("latent", (576, 512), E4M3),
    ],
)
def test_random_batches_of_other_sizes_and_caches(kernel, sizes, cache_dtype):
    draw = random.Random(1)
    scales = {"k_scale": 0.7, "v_scale": 1.3} if cache_dtype else {}
    for _ in kernel.repeats(3):
        arguments = random_batch(draw, kernel, sizes=sizes, cache_dtype=cache_dtype, dtype=torch.bfloat16, **scales)
        assert kernel.error(arguments) < 0.05


@pytest.mark.sweep
@each_variant
def test_random_packed_batches(kernel):
    draw = random.Random(2)
    for _ in kernel.repeats(4):
        q_lens = draw.choices([0, 1, 9, 150], k=draw.randint(1, 3))
        kv_lens = [draw.randint(0, 400) for _ in q_lens]
        options = {"padding": draw.choice([0, 3]), "causal": draw.random() < 0.5, "sizes": SMALL[kernel.variant]}
        arguments = dense.packed(
            Inputs(kernel.device, torch.float16), q_lens, kv_lens, heads=(2, 1), scale=0.1, **options
        )
        assert kernel.error(arguments, "attention") < 0.01


@pytest.mark.parametrize("variant", ["general", "hopper"])
@pytest.mark.parametrize("sequences", [31, 32, 33, 383, 384, 511, 512, 1100])
def test_long_sequences_among_more_short_ones_than_a_warp_or_a_block_has_threads(sequences, kernel):
    q_lens = [int(at % 31 == 0) + 70 * (at % 300 == 7) for at in range(sequences - 1)] + [2]
    kv_lens = [at % 7 + 600 * (at % 300 == 7) for at in range(sequences - 1)] + [2000]
    assert kernel.error(kernel.batch(kv_lens, q_lens, heads=(2, 1))) < 0.01


@pytest.mark.parametrize("variant", ["hopper", "latent"])
@pytest.mark.parametrize("kv_lens", [[900], [700, 650], [1000, 0, 950], [130] * 3, [600] * 4, [100] * 20])
def test_decodes_that_are_nearly_alike_are_split_tile_by_tile(kv_lens, kernel):
    assert kernel.error(kernel.batch(kv_lens, heads=(4, 2), block_size=5)) < 0.01


@pytest.mark.parametrize("variant", ["hopper"])
@pytest.mark.parametrize("prompts_per_sm", [5, 13])
def test_so_many_short_prompts_that_a_block_draws_several_at_once(prompts_per_sm, kernel):
    sms = (
        emulated.GPUS["hopper"].processors
        if kernel.device == "cpu"
        else machine.gpu_of(torch.device("cuda")).processors
    )
    q_lens = [17 + at % 3 for at in range(prompts_per_sm * sms + 1)] + [1, 1]
    assert kernel.error(kernel.batch([*q_lens[:-1], 900], q_lens, heads=(8, 1))) < 0.01


@pytest.mark.parametrize(("variant", "sizes"), [("hopper", (80, 48)), ("latent", (576, 512))])
def test_on_a_float8_cache_each_row_of_a_bfloat16_query_keeps_its_own_range(kernel, sizes):
    options = {"heads": (4, 1), "sizes": sizes, "cache_dtype": E4M3, "dtype": torch.bfloat16, "return_lse": False}
    arguments = kernel.batch([100], [3], **options)
    expected = kernel.run(arguments)
    arguments["query"][0] *= 2.0**-40
    arguments["query"][1, 0] *= 2.0**40
    arguments["query"][1, 1] = torch.nan
    assert torch.equal(kernel.run(arguments)[2], expected[2])
    assert torch.equal(kernel.run(arguments | {"scale": sizes[0] ** -0.5 * 2.0**-40})[1, 0], expected[1, 0])


@pytest.mark.parametrize(("variant", "sizes"), [("general", (80, 48)), ("hopper", (80, 48)), ("latent", (576, 512))])
def test_a_float8_query_is_widened_in_the_kernel(kernel, sizes):
    arguments = kernel.batch([300, 70, 9], [1, 70, 3], heads=(2, 1), sizes=sizes, cache_dtype=E4M3)
    assert kernel.error(arguments | {"query": arguments["query"].to(E4M3), "q_scale": 0.8}) < 0.02


@each_variant
@pytest.mark.parametrize("soft_cap", [None, 5.0])
def test_a_nan_key_spoils_just_the_draft_tokens_that_see_it(soft_cap, kernel):
    tree = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], dtype=torch.bool, device=kernel.device)
    arguments = kernel.batch([19], [3], heads=(2, 1), shares_values=False, soft_cap=soft_cap, tree_mask=tree)
    arguments["key_cache"][arguments["batch"].block_table[0, 1], 1] = torch.nan  # the second draft token's
    assert kernel.run(arguments)[0].isnan().flatten(1).all(dim=1).tolist() == [False, True, False]


@pytest.mark.sweep
@each_variant
def test_a_window_in_a_tree_counts_depth_in_every_tile_and_split(kernel):
    """The drafts span several tiles, and their windows begin in different steps."""
    q_lens = (150, 7, 70)
    tree = paged.binary_trees(Inputs(kernel.device, torch.float16), q_lens)
    for window, heads in ((1, (2, 1)), (4, (4, 2)), (129, (1, 1)), (700, (3, 1))):
        arguments = kernel.batch((900, 1200, 70), q_lens, heads=heads, window=window, tree_mask=tree)
        assert kernel.error(arguments) < 0.01


@each_variant
def test_an_invariant_sequence_has_the_same_bits_alone(kernel):
    arguments = kernel.batch((1500, 40, 200), (1, 40, 3), batch_invariant=True)
    batch, together = arguments["batch"], kernel.run(arguments)
    for i, (start, stop) in enumerate(pairwise(batch.cu_seqlens_q.tolist())):
        own = PagedBatch(batch.block_table[i, None], batch.kv_lens[i, None], batch.cu_seqlens_q[i : i + 2] - start)
        alone = kernel.run(arguments | {"query": arguments["query"][start:stop], "batch": own})
        torch.testing.assert_close(alone, tuple(x[start:stop] for x in together), rtol=0, atol=0)


@each_variant
@pytest.mark.parametrize(
    ("options", "block_size"), [("plain", 5), ("cap and sinks", 16), ("window", 16), ("window", 5)]
)
def test_an_invariant_token_has_the_same_bits_decoded_chunked_and_prefilled(options, block_size, kernel, monkeypatch):
    if kernel.device == "cpu":
        monkeypatch.setattr(persistent, "STRIP_KEYS", 128)
    shape = {"heads": (2, 1), "sizes": SMALL[kernel.variant], "block_size": block_size}
    length = 400 if kernel.device == "cpu" else 7000
    invariance.assert_same_bits(
        kernel.run, kernel.device, torch.float16, length, **shape, **invariance.OPTIONS[options]
    )


@pytest.mark.sweep
@pytest.mark.parametrize("variant", ["hopper", "latent"])
@pytest.mark.parametrize(("strips", "window"), [(5, None), (35, None), (21, 9), (35, 20)])
def test_an_invariant_token_has_the_same_bits_however_its_strips_are_split(strips, window, kernel, monkeypatch):
    """Alone, the token's keys are split among many blocks. With more and more neighbours, among ever fewer."""
    if kernel.device == "cpu":
        monkeypatch.setattr(persistent, "STRIP_KEYS", 128)
        monkeypatch.setitem(emulated.GPUS, kernel.variant, replace(emulated.GPUS[kernel.variant], processors=36))
    keys, window = strips * persistent.STRIP_KEYS - 9, window and window * persistent.STRIP_KEYS + 30
    arguments = kernel.batch([keys], heads=(2, 1), window=window, sinks=True, batch_invariant=True)
    assert kernel.error(arguments) < 0.01
    batch, alone = arguments["batch"], kernel.run(arguments)
    for copies in (3, 19) if kernel.device == "cpu" else (3, 10, 40, 132, 140):
        crowd = PagedBatch(batch.block_table.expand(copies, -1), batch.kv_lens.expand(copies))
        together = kernel.run(arguments | {"query": arguments["query"].expand(copies, -1, -1), "batch": crowd})
        torch.testing.assert_close(together, tuple(x.expand(copies, *x.shape[1:]) for x in alone), rtol=0, atol=0)


@each_variant
@pytest.mark.parametrize("queries", [2, 100])
def test_a_block_that_one_split_misses_spoils_its_whole_sequence_and_no_other(queries, kernel):
    arguments = kernel.batch((1000, 300), (queries, 1), heads=(2, 1))
    before = kernel.run(arguments)[0]
    arguments["batch"].block_table[0, 62] = -1
    after = kernel.run(arguments)[0]
    assert after[:queries].isnan().all()
    assert torch.equal(after[queries:], before[queries:])
