"""Building the native part of the eager call path, which reads tensors' metadata from torch's C++ objects."""

import logging
import sysconfig
import threading
from functools import cache
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

import torch

from opreg.core import machine
from opreg.core.forks import delaying_forks
from opreg.kit.build import build
from opreg.kit.toolchain import NoCompiler, Toolchain, cxx_command, missing_cxx, output_of
from opreg.runtime.tensors import metadata

log = logging.getLogger("opreg")
SOURCE = Path(__file__).parent / "csrc" / "metadata.cpp"
FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden")
TARGET = "generic"  # any processor of this architecture
_building = threading.Lock()


def use_native_call_path() -> bool:
    """Save about 10 µs in each later call of any operator; return whether that worked.

    The first use on a machine compiles for a few seconds. Without a C++ compiler or Python's headers, and unless
    the build cache has it, the call path stays in Python. `load_kernel` does this for you.
    """
    with delaying_forks(), _building:
        return _install()


@cache
def _install() -> bool:
    try:
        module = load()
    except Exception as error:  # from the compiler or the loader; nothing is lost but time
        log.info("opreg: the call path stays in Python: %s", error)
        return False
    metadata.read, metadata.bump = module.read, module.bump
    return True


def load() -> ModuleType:
    home = Path(torch.__file__).parent
    flags = [
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{home / 'include'}",
        f"-I{sysconfig.get_path('include')}",
        f"-L{home / 'lib'}",
        "-lc10",
    ]
    versions = f"{torch.__version__} {torch.version.git_version} {sysconfig.get_config_var('SOABI')}"
    library = build(_toolchain(), SOURCE, machine.cache_folder() / "call-path", flags, depends_on=versions)
    loader = ExtensionFileLoader("opreg_metadata", str(library))
    spec = spec_from_loader(loader.name, loader)
    assert spec
    return module_from_spec(spec)


def _toolchain() -> Toolchain | NoCompiler:
    if reason := missing_cxx():
        return NoCompiler(reason, (TARGET,))
    return Toolchain((*cxx_command(), *FLAGS), output_of(*cxx_command(), "--version"), TARGET)
