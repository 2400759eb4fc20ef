"""This machine's devices and cores, and the folders in which opreg keeps its files."""

import contextvars
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def devices() -> list[torch.device]:
    """The CPU and every GPU."""
    return [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]


def absence(device: torch.device) -> str | None:
    """Why `device` cannot be used here."""
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        return f"torch sees {torch.cuda.device_count() or 'no'} GPUs here, so there is no {device}"
    return None


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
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
    return Path(os.environ.get("OPREG_CACHE_DIR") or _xdg("CACHE", "~/.cache")).expanduser().absolute()


def default_profile() -> Path:
    return _xdg("CONFIG", "~/.config") / "profile.toml"


def _xdg(kind: str, default: str) -> Path:
    return Path(os.environ.get(f"XDG_{kind}_HOME") or default).expanduser() / "opreg"
