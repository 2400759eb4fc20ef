"""Finding a C++ compiler, and building the sources in `csrc` with it."""

import os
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


def unavailable(device: torch.device) -> str | None:
    try:
        name = kit.cxx_command()[0]
    except ValueError as error:
        return f"CXX cannot be split into words: {str(error).lower()}"
    return None if kit.find_program(name) else f"no C++ compiler {name[:200]!r}: install g++, or set CXX"


def version() -> str:
    return kit.output_of(*kit.cxx_command(), "--version").partition("\n")[0]


def load(signature: Callable[..., _Kernel], source: str, defines: Mapping[str, object], *, fuses: bool) -> _Kernel:
    """`fuses` lets the compiler join a product and a sum, which changes the bits."""
    # The predefined macros name the compiler's version and every instruction set that "native" stands for.
    identity = sorted(kit.output_of(*kit.cxx_command(), NATIVE, "-dM", "-E", "-xc++", os.devnull).splitlines())
    flags = [*FLAGS, NATIVE, f"-ffp-contract={'fast' if fuses else 'off'}"]
    toolchain = kit.Toolchain((*kit.cxx_command(), *flags), "\n".join(identity))
    return kit.load_kernel(signature, SOURCES / source, toolchain, defines, [SOURCES, opreg_native.HEADERS])
