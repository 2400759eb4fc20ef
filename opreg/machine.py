"""This machine's devices, and the folders in which opreg keeps its files."""

import os
import platform
import re
from pathlib import Path

import torch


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


def cache_folder() -> Path:
    return Path(os.environ.get("OPREG_CACHE_DIR") or _xdg("CACHE", "~/.cache")).expanduser().absolute()


def default_profile() -> Path:
    return _xdg("CONFIG", "~/.config") / "profile.toml"


def _xdg(kind: str, default: str) -> Path:
    return Path(os.environ.get(f"XDG_{kind}_HOME") or default).expanduser() / "opreg"
