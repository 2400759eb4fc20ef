"""Finding a C++ compiler, and building the sources in `csrc` with it."""

import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch

import opreg_native
from opreg import kit

SOURCES = Path(__file__).parent / "csrc"
NATIVE = "-march=native"
FLAGS = (
    "-std=c++17",
    "-O3",
    "-funroll-loops",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fopenmp",
    "-fno-fast-math",  # whatever CXX says: the kernels rely on NaN and infinity
    "-fno-math-errno",
    "-fno-trapping-math",
)

_Kernel = TypeVar("_Kernel", bound=Callable[..., None])


def command() -> list[str]:
    """CXX may hold a launcher and flags too, as in `make`. Raises ValueError if its quotes do not pair up."""
    named = os.environ.get("CXX", "").strip()
    if " " in named and (whole := kit.find_program(named)):  # a path with a space in it
        return [whole]
    words = shlex.split(named) or ["c++"]
    return list(map(kit.anchored, words)) if kit.find_program(words[0]) else words


def unavailable(device: torch.device) -> str | None:
    try:
        name = command()[0]
    except ValueError as error:
        return f"CXX cannot be split into words: {str(error).lower()}"
    return None if kit.find_program(name) else f"no C++ compiler {name[:200]!r}: install g++, or set CXX"


def version() -> str:
    return kit.output_of(*command(), "--version").partition("\n")[0]


def load(signature: Callable[..., _Kernel], source: str, defines: Mapping[str, object], *, fuses: bool) -> _Kernel:
    """`fuses` lets the compiler join a product and a sum, which changes the bits."""
    # The predefined macros name the compiler's version and every instruction set that "native" stands for.
    identity = sorted(kit.output_of(*command(), NATIVE, "-dM", "-E", "-xc++", os.devnull).splitlines())
    flags = [*FLAGS, NATIVE, f"-ffp-contract={'fast' if fuses else 'off'}"]
    toolchain = kit.Toolchain((*command(), *flags), "\n".join(identity))
    return kit.load_kernel(signature, SOURCES / source, toolchain, defines, [opreg_native.HEADERS])
