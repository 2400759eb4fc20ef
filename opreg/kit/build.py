"""Compiling one source file into a module on first use, and finding it again in the cache.

The cache is not trusted, since loading a damaged library kills the process. For a module NAME, it holds:

    NAME-CHECKSUM.so    the library, used only if its bytes have that checksum
    NAME.lock           held by whoever builds it
    NAME.build-*/       a build in progress or, if nobody holds the lock, one that was killed

NAME is SOURCE-RECIPE-TARGET-COMPILER. RECIPE hashes what any machine can work out: the release, the sources and the
flags. A machine with a compiler takes only that compiler's modules. One without takes any whose TARGET it can run.
"""

import errno
import hashlib
import logging
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from glob import escape
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from opreg.core.errors import OpregError
from opreg.core.machine import stand_in_for_cache
from opreg.kit.includes import included_files
from opreg.kit.toolchain import NoCompiler, Toolchain, run

log = logging.getLogger("opreg")

DIGITS = 24  # of a hash in a file's name
ROOM_FOR_A_LIBRARY = 2**24  # bytes; ours take a few MB at most


class NotBuiltError(OpregError):
    """There is no compiler, and the folder has no such module."""


@dataclass(frozen=True)
class _Job:
    source: Path
    command: list[str]
    name: str
    current_name: Callable[[], str]  # another one, if a file has been edited since


def build(
    toolchain: Toolchain | NoCompiler,
    source: Path,
    folder: Path,
    flags: Sequence[str] = (),
    includes: Sequence[Path] = (),
    depends_on: str = "",
) -> Path:
    """The shared library for `source` in `folder`, compiled now if it is missing or damaged.

    If `folder` cannot take it, it lies in a temporary one. A compiler that fails raises RuntimeError, and
    one that is absent NotBuiltError.

    flags: follow the source on the command line. Their -I and -L paths are left out of the library's name, so that
        machines can share the folder; `depends_on` stands for what those paths hold, such as a package's version
    includes: folders of headers. The name covers the contents of those that the source includes
    """
    portable = _portable(flags, "-I", "-L")

    def recipe() -> str:
        key = [_release(), platform.machine(), depends_on, portable, included_files(source, includes, portable)]
        return f"{source.stem}-{_checksum(repr(key).encode())}"

    if isinstance(toolchain, NoCompiler):
        return _built_elsewhere(folder, recipe(), toolchain)
    program, *options = toolchain.command

    def current_name() -> str:
        files = included_files(source, includes, [*options, *portable])  # the options may name further headers
        key = [Path(program).name, _portable(options, "-L"), toolchain.identity, platform.libc_ver(), files]
        return f"{recipe()}-{toolchain.target}-{_checksum(repr(key).encode())}"

    command = [*toolchain.command, str(source.absolute()), *(f"-I{path.absolute()}" for path in includes), *flags]
    job = _Job(source, command, current_name(), current_name)
    try:
        with suppress(FileNotFoundError):  # the folder was deleted during the build, which gets a second try
            return _cached(folder, job)
        return _cached(folder, job)
    except (OSError, NotImplementedError) as error:  # the latter from a file system without locks
        reason = getattr(error, "strerror", None) or str(error)
        return _cached(stand_in_for_cache(str(folder), reason), job)


def has_modules(folder: Path, targets: Sequence[str]) -> bool:
    with suppress(OSError):
        return any(path for target in targets for path in folder.glob(f"*-{target}-*-*.so"))
    return False


def _built_elsewhere(folder: Path, recipe: str, machine: NoCompiler) -> Path:
    with suppress(OSError):
        for target in machine.targets:
            if library := _intact(folder, f"{recipe}-{target}"):
                return library
    raise NotBuiltError(machine.reason)


def _portable(words: Sequence[str], *path_options: str) -> list[str]:
    return [word for word in words if not word.startswith(path_options)]


@cache
def _release() -> str:
    return version("opreg")


def _cached(folder: Path, job: _Job) -> Path:
    name = job.name
    if not (library := _intact(folder, name)):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{name}.lock"):
            if not (library := _intact(folder, name)):
                for damaged in _libraries(folder, name):
                    log.warning("opreg: removing %s, which is damaged", damaged)
                    damaged.unlink()
                log.warning("opreg: building %s, once, into %s", job.source.name, folder)
                library = _compile(job, folder)
        _remove_killed_builds(folder)
    if os.statvfs(library).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise OSError(errno.EPERM, "Its file system is mounted noexec")
    return library


def _libraries(folder: Path, name: str) -> list[Path]:
    return sorted(folder.glob(f"{escape(name)}-*.so"))


def _intact(folder: Path, name: str) -> Path | None:
    """A whole library of that name, or whose name begins so."""
    for library in _libraries(folder, name):
        with suppress(OSError):
            if library.name == _file_name(library.name.rpartition("-")[0], library):
                return library
    return None


def _file_name(name: str, library: Path) -> str:
    return f"{name}-{_checksum(library.read_bytes())}.so"


def _compile(job: _Job, folder: Path) -> Path:
    """The library appears under its name whole or not at all, however the build ends."""
    name, command = job.name, job.command
    with tempfile.TemporaryDirectory(prefix=f"{name}.build-", dir=folder, ignore_cleanup_errors=True) as scratch:
        draft = Path(scratch, f"{name}.out")
        try:
            run([*command, "-o", draft.name], cwd=scratch)
            if not (draft.exists() and draft.stat().st_size):
                raise RuntimeError(f"{command[0]} reported success, but wrote no library")
        except RuntimeError:
            draft.write_bytes(os.urandom(ROOM_FOR_A_LIBRARY))  # an OSError here blames the folder: gone, or full
            raise
        if job.current_name() != name:  # the compiler may have read either version, so no later process must find it
            name = f"{job.source.stem}-{_checksum(os.urandom(DIGITS))}"
        return draft.replace(folder / _file_name(name, draft))


def _remove_killed_builds(folder: Path) -> None:
    for scratch in folder.glob(f"*-{'[0-9a-f]' * DIGITS}.build-*"):
        name = scratch.name.rpartition(".build-")[0]
        with suppress(OSError), FileLock(folder / f"{name}.lock", timeout=0):  # its Timeout is an OSError
            shutil.rmtree(scratch)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGITS]
