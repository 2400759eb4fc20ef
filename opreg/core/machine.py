"""This machine's devices and cores, and the folders in which opreg keeps its files."""

import atexit
import contextvars
import logging
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch

from opreg.core.errors import ConfigError, quoted
from opreg.core.paths import expanded

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Gpu:
    """What the choice of a kernel may depend on."""

    name: str
    sm: int  # NVIDIA's compute capability, such as 90; 0 on AMD
    processors: int  # SMs, or AMD's compute units
    shared_bytes: int  # that one block may use


KNOWN_GPUS = {
    "a100": Gpu("NVIDIA A100", 80, 108, 166912),
    "a10": Gpu("NVIDIA A10", 86, 72, 101376),
    "l40s": Gpu("NVIDIA L40S", 89, 142, 101376),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", 89, 128, 101376),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 90, 132, 232448),
    "h200": Gpu("NVIDIA H200", 90, 132, 232448),
    "b200": Gpu("NVIDIA B200", 100, 148, 232448),
    "rtx5090": Gpu("NVIDIA GeForce RTX 5090", 120, 170, 101376),
    "mi300x": Gpu("AMD Instinct MI300X", 0, 304, 65536),
}
_imagined = contextvars.ContextVar[Gpu | None]("opreg.imagined_gpu", default=None)


@contextmanager
def imagining(gpu: Gpu) -> Iterator[None]:
    """Answer every question about a CUDA device as if it were `gpu`. This is for explaining and building."""
    token = _imagined.set(gpu)
    try:
        yield
    finally:
        _imagined.reset(token)


def gpu_of(device: torch.device) -> Gpu:
    """Ask this rather than torch in `declines`, and `opreg explain --gpu` can answer for a GPU that is elsewhere."""
    return _imagined.get() or _installed_gpu(device)


@cache
def _installed_gpu(device: torch.device) -> Gpu:
    facts: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Gpu(facts.name, 0, facts.multi_processor_count, 2**16)
    sm = 10 * facts.major + facts.minor
    return Gpu(facts.name, sm, facts.multi_processor_count, facts.shared_memory_per_block_optin)


def devices() -> list[torch.device]:
    """The CPU and every GPU."""
    return [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]


def is_device(name: str) -> bool:
    try:
        torch.device(name)
    except (RuntimeError, TypeError):
        return False
    return True


def missing_device(device: torch.device) -> str | None:
    """Why `device` cannot be used here."""
    if device.type == "cuda" and not _imagined.get() and (device.index or 0) >= torch.cuda.device_count():
        return f"torch sees {torch.cuda.device_count() or 'no'} GPUs here, so there is no {device}"
    return None


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return gpu_of(device).name
    if device.type != "cpu":
        return device.type
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.machine()


def side_by_side(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map` with a thread for each core. The threads see the caller's `registry.use`."""
    context = contextvars.copy_context()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(lambda item: context.copy().run(work, item), items)


def cache_folder() -> Path:
    """Where built modules are kept."""
    return _cache_folder(variable("OPREG_CACHE_DIR") or _xdg("CACHE", "~/.cache"), os.environ.get("HOME"))


@cache
def _cache_folder(named: str, home: str | None) -> Path:
    """Remembered for each name and home, so that a relative name keeps its meaning when the process changes folder."""
    try:
        return expanded(named).absolute()
    except (ConfigError, OSError) as error:
        return stand_in_for_cache(named, str(error))


@cache
def stand_in_for_cache(folder: str, reason: str) -> Path:
    """A folder that lasts as long as this process, for a build cache that cannot be used. It warns once."""
    message = "opreg: cannot use the build cache %s: %s. Each process builds anew until you set OPREG_CACHE_DIR"
    logging.getLogger("opreg").warning(message, quoted(folder), reason)
    stand_in = Path(tempfile.mkdtemp(prefix="opreg-")).absolute()
    atexit.register(shutil.rmtree, stand_in, ignore_errors=True)
    return stand_in


def default_profile() -> Path:
    """Raises ConfigError for a user who has no home folder."""
    return expanded(_xdg("CONFIG", "~/.config")) / "profile.toml"


def variable(name: str) -> str | None:
    """Its value, whatever the letter case of its name. An empty one counts as unset."""
    spellings = (spelling for spelling in os.environ if spelling.upper() == name)
    return os.environ.get(name) or next(filter(None, map(os.environ.get, spellings)), None)


def _xdg(kind: str, default: str) -> str:
    return (os.environ.get(f"XDG_{kind}_HOME") or default) + "/opreg"
