"""One row: everyone is checked against the reference, then timed on the same inputs."""

import sys
import time
from collections.abc import Collection, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import Peer, in_turn
from benchmarks.rows import LLAMA, Row
from opreg import Tolerance, registry
from opreg.runtime.comparison import largest_error
from opreg.runtime.state import state
from opreg.tuning.timing import Thunk, device_time, sets_needed

DEFAULT = "opreg"  # the registry's own choice
COPY = "copy"
REST = 0.3  # seconds. Without it, an entrant's power draw slows the next one by up to a tenth
TOLERANCE = Tolerance(rtol=2**-6)  # the peers' tables are rounded to 16 bits


def ours(backend: str | None, op: str, a: SimpleNamespace) -> Thunk | None:
    """`backend` may name a variant, as in "cuda/general"."""
    name, _, variant = (backend or "").partition("/")
    operator, arguments = registry.get(op, backend=name or None, variant=variant or None), vars(a)
    if operator.explain(**arguments).backend is None:
        return None
    if backend == "flashinfer":  # it declines a capture, which is safe here since no length changes
        implementation = state.catalog.variants(state.catalog.spec(op), backend)[0]
        return partial(implementation.bind(implementation.spec.describe(arguments)), **arguments)
    return partial(operator, **arguments)


def measure(row: Row, backends: Collection[str], missing: dict[str, str]) -> dict[str, Any]:
    """Times in microseconds. A peer that is not installed is added to `missing`."""
    sets = [_arguments(row, seed) for seed in range(sets_needed(row.moved_bytes))]
    expected = _outputs(row, partial(ours, "reference"))
    assert expected
    entrants: dict[str, Sequence[Peer]] = {
        name: [partial(ours, None if name == DEFAULT else name)] for name in backends
    }
    entrants |= {name: kernels for name, kernels in row.peers.items() if name not in missing}
    times, errors, faults = dict[str, float](), {}, {}
    for name, kernels in entrants.items():
        for kernel in kernels:
            try:
                if not (outputs := _outputs(row, kernel)):
                    continue
                for output, wanted in zip(outputs, expected, strict=True):
                    largest_error(row.name, output, wanted, TOLERANCE)
                calls = [call for arguments in sets if (call := kernel(row.op, arguments))]
                time.sleep(REST if row.moved_bytes > 1e8 else 0)
                if (taken := _time(row, calls)) < times.get(name, torch.inf):
                    times[name] = taken
                    errors[name] = (
                        (outputs[0].float() - expected[0].float()).norm() / expected[0].float().norm()
                    ).item()
            except ImportError as error:
                missing[name] = str(error)
            except Exception as error:  # a wrong or crashing kernel gets no time
                faults[name] = f"{type(error).__name__}: {str(error)[:300]}"
                print(f"{row.name}: {name}: {faults[name]}", file=sys.stderr)
    if "attention" not in row.op:
        buffers = [torch.empty(2, row.moved_bytes // 8, device="cuda").normal_() for _ in sets]
        times[COPY] = _time(row, [partial(buffer[0].copy_, buffer[1]) for buffer in buffers])
    served_by = registry.get(row.op).explain(**vars(sets[0])).backend
    facts = {"row": row.name, "bytes": row.moved_bytes, "served_by": served_by, "peers": list(row.peers)}
    return facts | {"times": times, "errors": errors, "faults": faults}


def _arguments(row: Row, seed: int) -> SimpleNamespace:
    torch.manual_seed(seed)
    return SimpleNamespace(**state.catalog.spec(row.op).bind(**row.make()))


def _outputs(row: Row, kernel: Peer) -> list[Tensor]:
    """What one call on fresh inputs produces; nothing if the kernel does not take it."""
    a = _arguments(row, seed=0)
    call = kernel(row.op, a)
    return row.outputs(a, call) if call else []


def _time(row: Row, calls: list[Thunk]) -> float:
    """After a product, it is what the calls add to the product's time."""
    if not row.follows_a_product:
        return device_time(calls, "cuda").median
    product = partial(torch.mm, LLAMA.normal(64, 4096), LLAMA.normal(4096, 4096), out=LLAMA.normal(64, 4096))
    both = device_time([in_turn(product, call) for call in calls], "cuda").median
    return both - device_time([product] * len(calls), "cuda").median
