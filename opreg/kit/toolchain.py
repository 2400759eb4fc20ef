"""Finding and running a compiler."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from opreg.core.errors import ConfigError, quoted
from opreg.core.paths import located

QUESTION_SECONDS = 60  # that a compiler gets to answer, say, --version


@dataclass(frozen=True)
class Toolchain:
    """A compiler that builds a shared library. It runs in a folder of its own, so see `anchored` for paths.

    Attributes:
        command: Its command line.
        identity: Whatever else decides its output, such as its version.
        target: A word for what a machine needs to run that output, such as "avx2". See `NoCompiler`.
    """

    command: tuple[str, ...]
    identity: str
    target: str = "host"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w{1,40}", self.target, re.ASCII):
            raise ConfigError(f"a target has 1 to 40 letters, digits and underscores; got {quoted(self.target)}")


@dataclass(frozen=True)
class NoCompiler:
    """Takes a toolchain's place on a machine without one. A module is loaded if any compiler has built it.

    Attributes:
        reason: What is missing, and how to get it.
        targets: Those whose modules run on this machine, the best first.
    """

    reason: str
    targets: tuple[str, ...]


@cache
def output_of(*command: str) -> str:
    """What `command` prints. Raises RuntimeError, with its own words, if it fails."""
    return run(command, timeout=QUESTION_SECONDS)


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


def missing_cxx() -> str | None:
    """Why `cxx_command` cannot run."""
    try:
        name = cxx_command()[0]
    except ValueError as error:
        return f"CXX cannot be split into words: {str(error).lower()}"
    return None if find_program(name) else f"no C++ compiler {name[:200]!r}: run `apt install g++`, or set CXX"


def run(command: Sequence[str], cwd: str | None = None, timeout: float | None = None) -> str:
    """In a session of its own, so that Ctrl-C does not make another thread's build look failed."""
    try:
        done = subprocess.run(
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
    if done.returncode:
        raise RuntimeError(f"{command[0]} exited with {done.returncode}:\n{done.stderr.strip()[-3000:]}")
    return done.stdout
