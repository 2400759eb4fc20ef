"""Later calls of a kind play back the first one's launches, on their own tensors."""

import pytest
import torch

from opreg import Inputs, registry
from opreg.call import as_tuple, map_tensors
from support import marks_for

DEVICES = [pytest.param(device, marks=marks_for("triton", device)) for device in ("cpu", "cuda")]
CALLS = [
    ("rope", "plain"),
    ("mrope", "interleaved"),
    ("kv_cache_write", "HND"),
    ("rope_kv_write", "norms"),
    ("attention", "packed"),
    ("paged_attention", "decode, sinks"),
]


def shifted(tensor, elements):
    """The same shape, strides and values, further into a buffer."""
    return tensor.new_empty(tensor.numel() + elements)[elements:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("op", "case"), CALLS)
def test_each_call_reads_its_own_tensors_however_they_are_aligned(op, case, device):
    spec = registry._catalog.spec(op)
    make = next(each.make for each in spec.cases if each.name == case)
    kept = []
    for seed, shift in enumerate([0, 0, 1, 1, 0]):
        for backend in ("triton", "reference"):
            arguments = spec.bind(**make(Inputs(device, torch.float16, seed)))
            arguments = map_tensors(lambda tensor, shift=shift: shifted(tensor, shift), arguments)
            result = registry.get(op, backend=backend)(**arguments)
            kept.append([*as_tuple(result), *(arguments[name] for name in spec.writes)])
    torch.testing.assert_close(kept[::2], kept[1::2], rtol=2e-3, atol=2e-3, equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
def test_one_tensor_passed_twice_in_the_first_call_ties_nothing(device, scratch_registry):
    query, key, value = torch.randn(3, 5, 2, 16, device=device)
    registry.get("attention", backend="triton")(query, key, key)
    actual, expected = (registry.get("attention", backend=name)(query, key, value) for name in ("triton", "reference"))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
