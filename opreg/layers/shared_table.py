"""Computing a cos-sin table, and sharing it between equal layers until one of them hands it out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from opreg.core.errors import ConfigError
from opreg.layers.table import RopeSpec

ENTRIES_AT_ONCE = 2**20  # bounds the memory that computing a table takes beside the table

_tables: WeakValueDictionary[object, "SharedTable"] = WeakValueDictionary()


@dataclass(eq=False)
class SharedTable:
    """A table that only operators read. Nothing tells of a write through NumPy or `.data`, so users get a copy."""

    values: Tensor  # [rows, rotary_dim]
    key: object = None
    version: int = 0  # of `values` when they were computed
    layers: int = 0  # that have taken it, living or not

    @classmethod
    def of(cls, spec: RopeSpec, rows: int, dtype: torch.dtype, device: torch.device) -> "SharedTable":
        """Computed unless a living layer already has it."""
        if _is_traced(torch.empty(0, device="cpu")):  # its table is of no use outside the trace, nor a real one inside
            return cls(_computed(spec, rows, dtype, device))
        key = (spec.rates(), rows, dtype, device)
        table = _tables.get(key)
        if table is None or table.values._version != table.version:  # compiled code can reach it
            values = _computed(spec, rows, dtype, device)
            table = _tables[key] = cls(values, key, values._version)
        table.layers += 1
        return table

    def private(self) -> Tensor | None:
        """The values in memory that no other layer reads. None where a copy would only be recorded, and not made."""
        values = self.values
        if values.is_meta or _is_traced(values):
            return None
        if self.layers <= 1:
            if _tables.get(self.key) is self:
                del _tables[self.key]
            return values
        if values.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        rows, width = values.shape
        with _disable_current_modes(), temporarily_clear_interpreter_stack(), _allocating(rows, width, values.dtype):
            return values.clone()


def _is_traced(tensor: Tensor) -> bool:
    """Whether it is a fake tensor, or another stand-in of a tracer or a torch.func transform."""
    return type(tensor) is not Tensor or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


@contextmanager
def _allocating(rows: int, width: int, dtype: torch.dtype) -> Iterator[None]:
    try:
        with torch.inference_mode(False):  # a later call may need the table for a backward pass
            yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "memory" not in str(error):  # the CPU has no such class
            raise
        raise ConfigError(
            f"there is no memory for a RoPE table of {rows:,} positions, which takes "
            f"{rows * width * dtype.itemsize / 1e9:.3g} GB. Pass a smaller table_length"
        ) from error


def _computed(spec: RopeSpec, rows: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with _allocating(rows, spec.rotary_dim, dtype):
        if device.type == "meta":
            return torch.empty(rows, spec.rotary_dim, dtype=dtype, device=device)
        table = torch.empty(rows, spec.rotary_dim, dtype=dtype, device="cpu")
        step = ENTRIES_AT_ONCE // spec.rotary_dim
        for start in range(0, rows, step):
            positions = torch.arange(start, min(start + step, rows), device="cpu")
            table[start : start + step] = spec.cos_sin(positions)
        return table.to(device)
