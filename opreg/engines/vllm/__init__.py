"""opreg inside vLLM. It has no public names: `VLLM_USE_OPREG=1` switches it on.

vLLM asks `choose_platform` in each of its processes. `platform` is its CUDA platform with other defaults:

- `attention` and `mla` are the attention backends, with their cache writes.
- `kernels` implements the operators of vLLM's IR: the norms, and RoPE with any table.
- `layers` replaces the layers that do not go through the IR.

This file imports nothing of vLLM's until the switch is on.
"""

import os
from importlib import import_module
from importlib.metadata import version

from pydantic import TypeAdapter, ValidationError

from opreg.core.errors import ConfigError, quoted

SWITCH = "VLLM_USE_OPREG"  # vLLM passes variables with this prefix on to workers on other machines
RELEASE = "0.35"  # vLLM's interfaces change from one minor release to the next


def choose_platform() -> str | None:
    """An entry point. vLLM would swallow an error here, so `make_platform` raises it."""
    try:
        is_on = _is_on()
    except ConfigError:
        is_on = True
    return f"{__name__}.make_platform" if is_on else None


def replace_layers() -> None:
    """The other entry point. vLLM calls it once it has imported itself, and before it builds a model."""
    if _is_on():
        import_module(f"{__name__}.layers")


def make_platform() -> object:
    _is_on()
    if not (installed := version("vllm")).startswith(f"{RELEASE}."):
        raise ConfigError(f"{SWITCH} needs vLLM {RELEASE}, not {installed}. Install opreg[vllm], or unset it.")

    from vllm import envs, platforms

    if not platforms.cuda_platform_plugin():
        raise ConfigError(f"{SWITCH} needs an NVIDIA GPU, and vLLM finds none. Unset it to use vLLM's own kernels.")
    # vLLM hashes its variables into the name of a compiled model, which must not outlive the switch or this release.
    envs.environment_variables[SWITCH] = lambda: version("opreg")

    from opreg.engines.vllm.platform import OpregPlatform

    return OpregPlatform()


def _is_on() -> bool:
    value = os.environ.get(SWITCH, "").strip() or "0"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ConfigError(f"{SWITCH} must be 1 or 0, not {quoted(value)}") from None
