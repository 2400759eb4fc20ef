"""Finding a C++ compiler, and building the sources in `csrc` with it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch

import opreg_native
from opreg import kit
from opreg_cpp import processors

SOURCES = Path(__file__).parent / "csrc"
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


def toolchain(device: torch.device | None = None) -> kit.Toolchain | kit.NoCompiler:
    if reason := kit.missing_cxx():
        return kit.NoCompiler(reason, processors.runnable())
    return _toolchain(*kit.cxx_command())


@cache
def _toolchain(*command: str) -> kit.Toolchain:
    # The predefined macros name the compiler's version, the processor and every instruction set that both know.
    lines = sorted(kit.output_of(*command, processors.NATIVE, "-dM", "-E", "-xc++", os.devnull).splitlines())
    flags, target = processors.flags_and_target([line.split()[1] for line in lines if line.startswith("#define")])
    return kit.Toolchain((*command, *FLAGS, *flags), "\n".join(lines), target)


def unavailable(device: torch.device) -> str | None:
    return kit.nothing_built(toolchain())


def version() -> str:
    return kit.output_of(*kit.cxx_command(), "--version").partition("\n")[0]


def load(signature: Callable[..., _Kernel], source: str, defines: Mapping[str, object], *, fuses: bool) -> _Kernel:
    """`fuses` lets the compiler join a product and a sum, which changes the bits."""
    tools = toolchain()
    if isinstance(tools, kit.Toolchain):
        tools = replace(tools, command=(*tools.command, f"-ffp-contract={'fast' if fuses else 'off'}"))
    return kit.load_kernel(signature, SOURCES / source, tools, defines, [SOURCES, opreg_native.HEADERS])
