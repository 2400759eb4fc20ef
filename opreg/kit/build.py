"""Compiling one source file into a module on first use, and finding it again in the cache.

The cache is not trusted, since loading a damaged library kills the process. For a module NAME, it holds:

    NAME-CHECKSUM.so    the library, used only if its bytes have that checksum
    NAME.lock           held by whoever builds it
    NAME.build-*/       a build in progress or, if nobody holds the lock, one that was killed
"""

import errno
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from glob import escape
from pathlib import Path

from filelock import FileLock

from opreg.core.machine import stand_in_for_cache
from opreg.core.paths import located
from opreg.kit.includes import included_files

log = logging.getLogger("opreg")

DIGITS = 24  # of a hash in a file's name
ROOM_FOR_A_LIBRARY = 2**24  # bytes; ours take a few MB at most
QUESTION_SECONDS = 60  # that a compiler gets to answer, say, --version


@dataclass(frozen=True)
class Toolchain:
    """A compiler's command line, and whatever else decides its output: its version, the processor.

    The compiler runs in a folder of its own, so paths in `command` must be absolute; see `anchored`.
    """

    command: tuple[str, ...]
    identity: str


@dataclass(frozen=True)
class _Job:
    source: Path
    command: list[str]
    name: str
    current_name: Callable[[], str]  # another one, if a file has been edited since


def build(
    toolchain: Toolchain,
    source: Path,
    folder: Path,
    flags: Sequence[str] = (),
    includes: Sequence[Path] = (),
    depends_on: str = "",
) -> Path:
    """The shared library for `source` in `folder`, compiled now if it is missing or damaged.

    If `folder` cannot take it, it lies in a temporary one. A compiler that fails raises RuntimeError.

    flags: follow the source on the command line. Their -I and -L paths are left out of the library's name, so that
        machines can share the folder; `depends_on` stands for what those paths hold, such as a package's version
    includes: folders of headers. The name covers the contents of those that the source includes
    """
    portable = [flag for flag in flags if not flag.startswith(("-I", "-L"))]
    system = platform.machine(), platform.libc_ver()
    key = [*toolchain.command, toolchain.identity, system, depends_on, *portable]

    def current_name() -> str:
        files = included_files(source, includes, [*toolchain.command[1:], *portable])
        return f"{source.stem}-{_checksum(repr([key, files]).encode())}"

    command = [*toolchain.command, str(source.absolute()), *(f"-I{path.absolute()}" for path in includes), *flags]
    job = _Job(source, command, current_name(), current_name)
    try:
        with suppress(FileNotFoundError):  # the folder was deleted during the build, which gets a second try
            return _cached(folder, job)
        return _cached(folder, job)
    except (OSError, NotImplementedError) as error:  # the latter from a file system without locks
        reason = getattr(error, "strerror", None) or str(error)
        return _cached(stand_in_for_cache(str(folder), reason), job)


@cache
def output_of(*command: str) -> str:
    """What `command` prints. Raises RuntimeError, with its own words, if it fails."""
    return _run(command, timeout=QUESTION_SECONDS)


def find_program(name: str) -> str | None:
    """The absolute path of a program, given as a path or as a name on PATH."""
    path = located(name) if os.sep in name else shutil.which(name)
    return located(path) if path and shutil.which(path) else None


def anchored(word: str) -> str:
    """A word of a user's command, such that it means the same in any folder."""
    if os.sep not in word and (program := shutil.which(word)):
        return word if Path(program).is_absolute() else located(program) or word
    return word if word.startswith("-") or not word else located(word) or word


def cxx_command() -> list[str]:
    """The user's C++ compiler. CXX may hold a launcher and flags too; unpaired quotes raise ValueError."""
    named = os.environ.get("CXX", "").strip()
    if " " in named and (whole := find_program(named)):  # a path with a space in it
        return [whole]
    words = shlex.split(named) or ["c++"]
    return list(map(anchored, words)) if find_program(words[0]) else words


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
    for library in _libraries(folder, name):
        with suppress(OSError):
            if library.name == _file_name(name, library):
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
            _run([*command, "-o", draft.name], cwd=scratch)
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


def _run(command: Sequence[str], cwd: str | None = None, timeout: float | None = None) -> str:
    """In a session of its own, so that Ctrl-C does not make another thread's build look failed."""
    try:
        run = subprocess.run(
            command,
            cwd=cwd,
            timeout=timeout,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RuntimeError(f"cannot run {command[0]}: {getattr(error, 'strerror', None) or error}") from None
    if run.returncode:
        raise RuntimeError(f"{command[0]} exited with {run.returncode}:\n{run.stderr.strip()[-3000:]}")
    return run.stdout


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGITS]
