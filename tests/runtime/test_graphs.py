"""CUDA graphs and streams."""

import pytest
import torch

from opreg import Inputs, PagedBatch, RotaryEmbedding, registry
from opreg.ops.attention.cases import paged as paged

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_decode_step_replays_after_every_index_has_changed(backend):
    table = RotaryEmbedding(128, 128, 512, 10000).cuda().cos_sin_cache
    qkv, cache = torch.randn(3, 12, 128).cuda().half(), torch.randn(2, 96, 16, 2, 128).cuda().half()
    positions, slots, lengths, blocks = (torch.zeros(shape, dtype=torch.long).cuda() for shape in (3, 3, 3, (3, 32)))

    def step(cache):
        query, key, value = qkv.clone().split([8, 2, 2], dim=1)
        registry.get("rope_kv_write")(positions, query, key, value, 128, table, *cache, slots)
        return registry.get("paged_attention")(query, *cache, PagedBatch(blocks, lengths))

    graph = torch.cuda.CUDAGraph()
    with registry.use(prefer=[backend], strict=True):
        step(cache)
        with torch.cuda.graph(graph):
            out = step(cache)
    for _ in range(5):
        blocks.copy_(torch.randperm(96).view(3, 32))
        lengths.copy_(positions.random_(512) + 1)
        slots.copy_(blocks[torch.arange(3), positions // 16] * 16 + positions % 16)
        with registry.use(prefer=["torch"]):
            expected = step(expected_cache := cache.clone())
        graph.replay()
        torch.testing.assert_close(out, expected, rtol=2e-3, atol=2e-3)
        assert torch.equal(cache, expected_cache)


def test_a_backend_that_is_not_safe_in_a_graph_is_passed_over_during_capture():
    attend, arguments = registry.get("paged_attention"), paged.call(Inputs("cuda", torch.float16))
    with registry.use(prefer=["torch"]):
        assert attend.explain(**arguments).backend == "torch"
        expected = attend(**arguments)
        with registry.use(graph_safe=True):
            attend(**arguments)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            why, out = attend.explain(**arguments), attend(**arguments)
    graph.replay()
    assert "CUDA graph" in why.rejected["torch"]
    torch.testing.assert_close(out, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("q_lens", [None, (1, 3000, 1, 2)], ids=["decode", "mixed"])
def test_two_streams_at_once_give_the_same_bits_on_every_run(backend, q_lens):
    attend = registry.get("paged_attention", backend=backend)
    calls = [
        paged.call(Inputs("cuda", torch.bfloat16, seed), (9000, 3000, 77, 20000), q_lens, (8, 2)) for seed in (0, 1)
    ]
    expected = [attend(**arguments) for arguments in calls]
    streams, results = [torch.cuda.Stream() for _ in calls], []
    torch.cuda.synchronize()
    for turn in range(60):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(attend(**calls[turn % 2]))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected[turn % 2]) for turn, result in enumerate(results))


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_indices_that_the_kernel_just_before_writes_are_seen(backend):
    """Kernels start early on Hopper, and guess. Here a cache write, which lets them, spoils their guesses."""
    rope, write, attend = (registry.get(op, backend=backend) for op in ("rope", "kv_cache_write", "paged_attention"))
    arguments = paged.call(Inputs("cuda", torch.float16), [500] * 4)
    lengths, table = arguments["batch"].kv_lens, RotaryEmbedding(128, 128, 512, 10000).cuda().cos_sin_cache
    as_cache, slot = lengths.view(torch.float32).view(1, 1, 1, 4), torch.zeros(1, dtype=torch.long).cuda()
    news = torch.randint(1, 500, (20, 4), dtype=torch.int32).cuda()

    def run(after_write=lambda: None):
        results = []
        for new in news.view(torch.float32):
            for use in (lambda: rope(lengths, arguments["query"], None, 128, table)[0], lambda: attend(**arguments)):
                for rows in (news[0].view(torch.float32), new):
                    write(rows[None, None], rows[None, None], as_cache, as_cache, slot)
                after_write()
                results.append(use())
        return results

    expected = run(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = run()
    graph.replay()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
