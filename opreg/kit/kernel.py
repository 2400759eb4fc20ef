"""A native kernel as a Python function."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from opreg.core import machine
from opreg.kit.build import Toolchain, build

HEADERS = Path(__file__).parent / "include"

Kernel = Callable[..., bool]


def load(
    toolchain: Toolchain, source: Path, defines: Mapping[str, object], rechecks: bool, includes: Sequence[Path] = ()
) -> Kernel:
    """A fresh kernel from `source`, compiled with each of `defines` as a macro OPREG_NAME.

    One that `rechecks` returns False, having done nothing, for tensors unlike its first call's.
    """
    macros = tuple(f"-DOPREG_{name.upper()}={_literal(value)}" for name, value in defines.items())
    kernel: Kernel = _module(toolchain, source, macros, (HEADERS, *includes), machine.cache_folder()).bind(rechecks)
    return kernel


@cache
def _module(
    toolchain: Toolchain, source: Path, macros: tuple[str, ...], includes: tuple[Path, ...], folder: Path
) -> Any:
    import tvm_ffi

    flags = *macros, *(f"-I{path}" for path in tvm_ffi.libinfo.include_paths())
    return tvm_ffi.load_module(build(toolchain, source, folder, flags, includes, depends_on=tvm_ffi.__version__))


def _literal(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value).removeprefix("torch.")
