"""Compiling one source file into a module on first use, and finding it again in the cache."""

import hashlib
import logging
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock

log = logging.getLogger("opreg")


@dataclass(frozen=True)
class Toolchain:
    """A compiler's command line, and whatever else decides its output: its version, the processor."""

    command: tuple[str, ...]
    identity: str


def build(
    toolchain: Toolchain,
    source: Path,
    folder: Path,
    flags: Sequence[str] = (),
    includes: Sequence[Path] = (),
    depends_on: str = "",
) -> Path:
    """The shared library for `source` in `folder`, compiled now if it is not there.

    flags: follow the source on the command line. Their -I and -L paths are left out of the library's name, so that
        machines can share the folder; `depends_on` stands for what those paths hold, such as a package's version
    includes: folders of headers whose contents count, like those of the source's own folder
    """
    portable = [flag for flag in flags if not flag.startswith(("-I", "-L"))]
    key = [*toolchain.command, toolchain.identity, depends_on, *portable, _contents(source.parent, *includes)]
    library = folder / f"{source.stem}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                log.warning("opreg: building %s, once, into %s", source.name, folder)
                _compile([*toolchain.command, str(source), *(f"-I{path}" for path in includes), *flags], library)
    return library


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


def _contents(*folders: Path) -> list[bytes]:
    files = [path for parent in folders for path in sorted(parent.rglob("*"))]
    return [path.read_bytes() for path in files if path.suffix in (".h", ".cpp", ".cu", ".cuh")]
