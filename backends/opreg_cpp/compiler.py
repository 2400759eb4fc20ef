"""Finding a C++ compiler, and building the sources in `csrc` with it."""

import os
import re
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
    flags = processors.flags_for(_macros(*command, processors.NATIVE))
    macros = _macros(*command, *flags)
    return kit.Toolchain((*command, *FLAGS, *flags), repr(macros), processors.target_of(macros))


def _macros(*command: str) -> dict[str, str]:
    """The predefined ones. They name the compiler's version, the processor and each instruction set in use."""
    text = kit.output_of(*command, "-dM", "-E", "-xc++", os.devnull)
    return dict(sorted(re.findall(r"^#define (\S+) ?(.*)", text, re.MULTILINE)))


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
