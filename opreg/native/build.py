"""Compiling one source file into a module on first use, and finding it again in the cache."""

import hashlib
import logging
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from opreg import machine

log = logging.getLogger("opreg")
HEADERS = Path(__file__).parent

Kernel = Callable[..., bool]


@dataclass(frozen=True)
class Toolchain:
    """A compiler's command line, and whatever else decides its output: its version, the processor."""

    command: tuple[str, ...]
    identity: str


def load(toolchain: Toolchain, source: Path, defines: Mapping[str, object], rechecks: bool) -> Kernel:
    """A fresh kernel from `source`, compiled with each of `defines` as a macro OPREG_NAME.

    One that `rechecks` returns False, having done nothing, for tensors unlike its first call's.
    """
    macros = tuple(f"-DOPREG_{name.upper()}={_literal(value)}" for name, value in defines.items())
    kernel: Kernel = _module(toolchain, source, macros, machine.cache_folder()).bind(rechecks)
    return kernel


@cache  # each new token count comes here, and should not read the sources again
def _module(toolchain: Toolchain, source: Path, macros: tuple[str, ...], cache_folder: Path) -> Any:
    import tvm_ffi

    key = [*toolchain.command, toolchain.identity, tvm_ffi.__version__, *macros, _contents(source.parent)]
    name = f"{source.stem}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"
    library = cache_folder / f"{name}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                log.warning("opreg: building %s, once, into %s", source.name, library.parent)
                includes = [f"-I{folder}" for folder in (HEADERS, *tvm_ffi.libinfo.include_paths())]
                _compile([*toolchain.command, *macros, *includes, str(source)], library)
    return tvm_ffi.load_module(library)


@cache
def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _compile(command: list[str], library: Path) -> None:
    """The library appears under its name whole or not at all, however the build ends."""
    with tempfile.TemporaryDirectory(prefix="build-", dir=library.parent) as folder:
        run = subprocess.run([*command, "-o", library.name], cwd=folder, capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(f"{command[0]} exited with {run.returncode}:\n{run.stderr.strip()[-3000:]}")
        Path(folder, library.name).replace(library)


def _contents(folder: Path) -> list[bytes]:
    files = [path for parent in (folder, HEADERS) for path in sorted(parent.rglob("*"))]
    return [path.read_bytes() for path in files if path.suffix in (".h", ".cpp", ".cu", ".cuh")]


def _literal(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value).removeprefix("torch.")
