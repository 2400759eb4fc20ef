"""Prefills whose keys are first copied to where the TMA can load them. Without a GPU they run in the emulator."""

import random
from dataclasses import replace

import pytest
import torch

import opreg_reference
from backends.cuda.test_schedules import E4M3, E5M2, Kernel
from opreg import Inputs, PagedBatch
from opreg.ops.attention.cases import forests, paged
from opreg.ops.attention.cases.forests import Branch, fan
from opreg.ops.kv_cache.cases.write import head_scales
from opreg.runtime.dispatch.state import state
from opreg_cuda.variants import prefixes, staging
from support import DEVICES


class Stager(Kernel):
    def staged(self, arguments):
        """Which sequences were staged. The result is held to the reference's."""
        self.lengths.clear()
        result, expected = self.run(arguments), opreg_reference.paged_attention(**arguments)
        torch.testing.assert_close(result, expected, rtol=2e-3, atol=4e-3, equal_nan=True)
        return [i for lengths in self.lengths for i, length in enumerate(lengths.tolist()) if length >= 0]


@pytest.fixture(params=DEVICES)
def kernel(request, monkeypatch):
    """It stages in a call of any size."""
    if request.param != "cpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    stager, around = Stager("hopper", request.param), staging.around
    stager.lengths = []

    def watched(on_cache, on_scratch, *others):
        def noting(*masks):
            return lambda *arguments: stager.lengths.append(arguments[7]) or on_scratch(*masks)(*arguments)

        return around(on_cache, noting, *others)

    for name, value in {"FEWEST_ROWS": 0, "FEWEST_FLOPS": 0, "around": watched}.items():
        monkeypatch.setattr(staging, name, value)
    state.forget()
    yield stager
    state.forget()


def test_prompts_are_staged_and_decodes_stay_in_the_cache(kernel):
    arguments = kernel.batch((230, 500, 0, 40, 600), (230, 1, 20, 30, 20), block_size=5, padding=3, sinks=True)
    assert kernel.staged(arguments) == [0, 3]


@pytest.mark.parametrize("options", [{"cache_dtype": E4M3}, {"cache_dtype": E5M2, "soft_cap": 3.0, "layout": "HND"}])
def test_a_staged_float8_cache_keeps_each_heads_scales(options, kernel):
    arguments = kernel.batch((300, 90), (200, 2), **options) | head_scales(Inputs(kernel.device, torch.float16), 2)
    assert kernel.staged(arguments) == [0]


@pytest.mark.parametrize("kv_format", ["k8v4", "int4"])
@pytest.mark.parametrize("variant", ["hopper", "general"])
def test_a_packed_prompt_is_staged_beside_a_decode(variant, kv_format, kernel):
    kernel.variant = variant
    arguments = kernel.batch((300, 90, 50), (200, 2, 30), sizes=(96, 64), block_size=5, padding=3, kv_format=kv_format)
    assert kernel.staged(arguments) == [0, 2]


def test_a_window_stages_only_what_it_shows(kernel):
    assert kernel.staged(kernel.batch((2000, 900), (150, 300), block_size=1, window=70)) == [0, 1]


def test_what_the_scratch_has_no_room_for_stays_in_the_cache(kernel, monkeypatch):
    monkeypatch.setattr(staging, "MOST_SCRATCH_BYTES", 3 * 192 * 2 * 48 * 2)  # three blocks
    lengths = (700, 200, 100, 100)
    assert kernel.staged(kernel.batch(lengths, lengths, block_size=5)) == [1, 2]


def test_wrong_hints_and_a_wide_batch_change_nothing(kernel):
    q_lens = [1] * 33 + [40, 0, 25]
    arguments = kernel.batch([40] * 36, q_lens, block_size=5, index=torch.int64, heads=(1, 1))
    arguments["batch"] = replace(arguments["batch"], max_q_len=17, max_kv_len=1)
    assert kernel.staged(arguments) == [33, 35]


@pytest.mark.parametrize(
    ("name", "at", "value"), [("block_table", (0, 79), -1), ("kv_lens", 0, -2), ("kv_lens", 0, 999)]
)
def test_a_bad_block_or_length_spoils_its_sequence_and_no_other(name, at, value, kernel):
    arguments = kernel.batch((400, 50), (300, 50), block_size=5)
    before = kernel.run(arguments)[0]
    getattr(arguments["batch"], name)[at] = value
    after = kernel.run(arguments)[0]
    assert after[:300].isnan().all()
    torch.testing.assert_close(after[300:], before[300:], rtol=2e-3, atol=2e-3)


def test_bounds_that_fall_spoil_every_row(kernel):
    arguments = kernel.batch((400, 50), (300, 50), block_size=5)
    arguments["batch"].cu_seqlens_q[1] = 351
    assert kernel.run(arguments)[0].isnan().all()


def test_a_staged_prompt_runs_beside_decodes_that_share_a_prefix(kernel, monkeypatch):
    monkeypatch.setattr(prefixes, "LEAST_BYTES_PER_SM", 0)
    branches = [*fan((1, 1600 if kernel.device == "cpu" else 20_000), (10, 1)), Branch(90, 90)]
    arguments = forests.call(Inputs(kernel.device, torch.float16), branches, sizes=(32, 16), block_size=5)
    assert len(kernel.staged(arguments)) == 1
    assert any(plan.prefixes[0] for plan in arguments["batch"].unchecked_plans.values())


@pytest.mark.sweep
def test_random_batches(kernel):
    draw, staged = random.Random(0), 0
    for _ in kernel.repeats(8):
        q_lens = draw.choices([0, 1, 16, 17, 70, 300], k=draw.randint(1, 4))
        kv_lens = [draw.choice([queries, draw.randint(0, 700)]) for queries in q_lens]
        options = draw.choice([{"causal": False}, {}, {"window": draw.randint(1, 400)}])
        options |= draw.choice([{"block_size": 1}, {"block_size": 24}, {"cache_dtype": E4M3, "k_scale": 0.7}])
        heads = draw.choice([(1, 1), (6, 3), (7, 1)])
        staged += len(kernel.staged(kernel.batch(kv_lens, q_lens, heads=heads, padding=2, **options)))
    assert staged >= 4


@pytest.mark.gpu
def test_one_graph_serves_prompts_and_decodes_in_any_place():
    """With the default costs."""
    kernel, graph = Kernel("hopper", "cuda"), torch.cuda.CUDAGraph()
    arguments = paged.call(
        Inputs("cuda", torch.bfloat16), [5000] * 3, [1000] * 3, (32, 8), cache_dtype=E4M3, v_scale=0.7
    )
    arguments["batch"] = batch = PagedBatch(*list(arguments["batch"].members().values())[:3])
    kernel.run(arguments)
    with torch.cuda.graph(graph):
        result = kernel.run(arguments)
    for bounds, lengths in (([0, 1, 2, 3000], [5000, 9, 3000]), ([0, 2500, 2501, 2900], [4000, 5000, 700])):
        batch.cu_seqlens_q.copy_(torch.tensor(bounds))
        batch.kv_lens.copy_(torch.tensor(lengths))
        graph.replay()
        torch.testing.assert_close(result, kernel.run(arguments | {"batch_invariant": True}), rtol=2e-2, atol=2e-2)
