"""A compiled layer that is given one layer of a pool, and cuts its caches out of that, writes only that layer."""

import pytest
import torch

import opreg

FLOAT8 = torch.float8_e4m3fn
# The shape and dtype of one layer, and how its two caches [5, 4, 2, 8] lie in it.
CUTS = {
    "stacked": ((2, 5, 4, 2, 8), torch.float32, lambda layer: (layer[0], layer[1])),
    "interleaved": ((5, 2, 4, 2, 8), torch.float32, lambda layer: layer.unbind(1)),
    "halves": ((10, 4, 2, 8), torch.float32, lambda layer: (layer[:5], layer[5:])),
    "flat": ((640,), torch.float32, lambda layer: layer.view(2, -1, 4, 2, 8).unbind()),
    "bytes": ((2, 5, 4, 2, 8), torch.uint8, lambda layer: layer.view(FLOAT8).unbind()),
    "bytes, cut first": ((5, 2, 4, 2, 8), torch.uint8, lambda layer: [x.view(FLOAT8) for x in layer.unbind(1)]),
}


def assert_writes_as_eager(step, shape, dtype, device, **compiler):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, **compiler)
    ours = torch.randint(50, (4, *shape), device=device).to(dtype)
    theirs, slots = ours.clone(), torch.tensor([1, 7, 13], device=device)
    for layer in (2, 1, 0, 3):
        rows = torch.randn(3, 2, 8, device=device)
        compiled(rows, ours[layer], slots)
        step(rows, theirs[layer], slots)
        assert torch.equal(ours, theirs), f"layer {layer}"


@pytest.mark.parametrize(
    ("cut", "backend", "dynamic"),
    [
        *((cut, "aot_eager", False) for cut in CUTS),
        ("flat", "aot_eager", True),
        ("stacked", "inductor", True),
        ("bytes, cut first", "inductor", False),
    ],
)
def test_both_caches_are_written_in_their_own_layer(cut, backend, dynamic, device):
    shape, dtype, caches_of = CUTS[cut]

    def step(rows, layer, slots):
        opreg.kv_cache_write(rows, rows * 2, *caches_of(layer), slots)

    assert_writes_as_eager(step, shape, dtype, device, backend=backend, dynamic=dynamic)


def test_blocks_are_copied_in_their_own_layer(device):
    def step(rows, layer, slots):
        opreg.copy_blocks(layer[0], layer[1], (slots[:2] % 5).view(1, 2))

    assert_writes_as_eager(step, (2, 5, 4, 2, 8), torch.float32, device, backend="aot_eager")


def test_an_exported_program_writes_the_layer_that_it_is_given():
    class Step(torch.nn.Module):
        def forward(self, rows, layer, slots):
            opreg.kv_cache_write(rows, rows * 2, layer[0], layer[1], slots)
            return rows + 1

    ours, rows, slots = torch.zeros(3, 2, 5, 4, 2, 8), torch.randn(3, 2, 8), torch.tensor([1, 7, 13])
    theirs = ours.clone()
    program = torch.export.export(Step(), (rows, ours[1], slots)).run_decompositions()
    program.module()(rows, ours[2], slots)
    Step()(rows, theirs[2], slots)
    assert torch.equal(ours, theirs)
