"""A native kernel as a Python function. docs/writing-a-backend.md shows one from start to end."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from opreg.core import machine
from opreg.kit.build import build
from opreg.kit.call_path import use_native_call_path
from opreg.kit.fields import header_of
from opreg.kit.toolchain import NoCompiler, Toolchain

HEADERS = Path(__file__).parent / "include"

_Kernel = TypeVar("_Kernel", bound=Callable[..., None])


def load_kernel(
    signature: Callable[..., _Kernel],
    source: Path,
    toolchain: Toolchain | NoCompiler,
    defines: Mapping[str, object] | None = None,
    includes: Sequence[Path] = (),
) -> _Kernel:
    """The function `opreg::run` of `source`, compiled now unless the cache has it.

    Args:
        signature: A Protocol class. The parameters of its `__call__` become the fields of `opreg::Arguments`.
        defines: Each becomes a macro OPREG_NAME; a bool is 0 or 1, and a dtype its name without "torch.".
        includes: Further folders of headers.
    """
    macros = tuple(f"-DOPREG_{name.upper()}={_literal(value)}" for name, value in (defines or {}).items())
    module = _module(signature, Path(source), toolchain, macros, tuple(includes), machine.cache_folder())
    use_native_call_path()
    return cast(_Kernel, module.run)


@cache
def _module(
    signature: type,
    source: Path,
    toolchain: Toolchain | NoCompiler,
    macros: tuple[str, ...],
    includes: tuple[Path, ...],
    folder: Path,
) -> Any:
    import tvm_ffi

    flags = *macros, *(f"-I{path}" for path in tvm_ffi.libinfo.include_paths())
    with tempfile.TemporaryDirectory(prefix="opreg-") as generated:
        Path(generated, "arguments.h").write_text(header_of(signature), encoding="utf-8")
        headers = HEADERS, Path(generated), *(Path(path).absolute() for path in includes)
        library = build(toolchain, source.absolute(), folder, flags, headers, depends_on=tvm_ffi.__version__)
    return tvm_ffi.load_module(str(library))


def _literal(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value).removeprefix("torch.")
