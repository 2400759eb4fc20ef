"""The `torch` backend on a real XLA device, where tensors have no strides and nothing runs until it must."""

import pytest
import torch

from opreg import registry, reshape_and_cache
from opreg.core.call import as_tuple, map_tensors
from opreg.runtime.dispatch.comparison import largest_error
from opreg.runtime.dispatch.state import state
from support import case_arguments

pytestmark = pytest.mark.xla
SPECS = state.catalog.specs()
CASES = [
    (op, case.name)
    for op, spec in SPECS.items()
    for case in spec.cases
    if torch.float32 in case.dtypes and not case.large
]


@pytest.mark.parametrize(("op", "case"), CASES)
def test_a_small_case_agrees_with_the_reference(op, case):
    spec, arguments = SPECS[op], case_arguments(op, case)
    call = spec.describe(arguments)
    moved = map_tensors(lambda tensor: tensor.contiguous().to("xla"), arguments)
    pairs = [(moved[name], arguments[name], name) for name in spec.written(call)]
    actual, expected = as_tuple(registry.get(op)(**moved)), as_tuple(spec.reference(**arguments))
    for got, wanted, name in [*pairs, *zip(actual, expected, spec.results, strict=False)]:
        if wanted is not None:
            tolerance = spec.tolerance(call, name)  # XLA fuses multiply-adds, and flushes subnormals
            assert largest_error(name, got.cpu(), wanted, tolerance) < torch.inf


def test_a_warm_cache_write_reads_nothing_back_and_does_not_recompile():
    import torch_xla
    from torch_xla.debug import metrics

    cache = torch.zeros(2, 4, 2, 16, 8, device="xla")
    for turn, slots in enumerate([[0, 1, 2], [3, 4, 5], [63, -1, 7], [-1, -1, -1], [9, 30, 8]]):
        if turn == 2:
            metrics.clear_all()
        rows = torch.ones(3, 2, 8).to("xla")
        reshape_and_cache(rows, rows, cache, torch.tensor(slots).to("xla"))
        torch_xla.sync(wait=True)
    assert not {"CompileTime", "TransferFromDeviceTime"} & set(metrics.metric_names())
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")]
    assert cache.cpu().sum() == 11 * 2 * 2 * 8
