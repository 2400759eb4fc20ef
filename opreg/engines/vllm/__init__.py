"""opreg inside vLLM. It has no public names: `VLLM_USE_OPREG=1` switches it on.

vLLM asks `choose_platform` in each of its processes. `platform` is its CUDA platform with other defaults:

- `attention` and `mla` are the attention backends, with their cache writes.
- `formats` lays the caches of 8 and 4 bits into vLLM's pages.
- `kernels` implements the operators of vLLM's IR: the norms, and RoPE with any table.
- `layers` serves the layers that do not go through the IR.
- `declines` says which of these a model leaves to vLLM.

This file imports nothing of vLLM's until the switch is on.
"""

import logging
import os
from functools import cache
from importlib import import_module
from importlib.metadata import version

from pydantic import TypeAdapter, ValidationError

from opreg.core.errors import ConfigError, quoted

SWITCH = "VLLM_USE_OPREG"  # vLLM passes variables with this prefix on to workers on other machines
RELEASE = "0.35"  # vLLM's interfaces change from one minor release to the next


def choose_platform() -> str | None:
    """An entry point. vLLM would swallow an error here, so `make_platform` raises it."""
    try:
        serves = _is_on() and takes("everything", _declines_installation(), logging.WARNING)
    except ConfigError:
        serves = True
    return f"{__name__}.make_platform" if serves else None


def replace_layers() -> None:
    """The other entry point. vLLM calls it once it has imported itself, and before it builds a model."""
    if _is_on() and type(import_module("vllm.platforms").current_platform).__module__.startswith(__name__):
        import_module(f"{__name__}.layers")
        import_module(f"{__name__}.formats").register()


def make_platform() -> object:
    _is_on()

    from vllm import envs

    # vLLM hashes its variables into the name of a compiled model, which must not outlive the switch or this release.
    envs.environment_variables[SWITCH] = lambda: version("opreg")

    from opreg.engines.vllm.platform import OpregPlatform

    return OpregPlatform()


@cache
def takes(part: str, decline: str | None, level: int = logging.INFO) -> bool:
    """Whether there is no `decline`. If there is one, vLLM's log shows it, once."""
    if decline:
        logging.getLogger("vllm.opreg").log(level, "opreg leaves %s to vLLM: %s.", part, decline)
    return not decline


def _is_on() -> bool:
    value = os.environ.get(SWITCH, "").strip() or "0"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ConfigError(f"{SWITCH} must be 1 or 0, not {quoted(value)}") from None


def _declines_installation() -> str | None:
    if not (installed := version("vllm")).startswith(f"{RELEASE}."):
        return f"the plug-in needs vLLM {RELEASE}, not {installed}"

    from vllm import platforms, plugins

    if not platforms.cuda_platform_plugin():
        return "the plug-in needs an NVIDIA GPU, and vLLM finds none"
    for name, choose in plugins.load_plugins_by_group(plugins.PLATFORM_PLUGINS_GROUP).items():
        if choose is not choose_platform and choose():
            return f"vLLM allows one platform plug-in, and {name} is active"
    return None
