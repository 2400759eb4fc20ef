"""What a native backend declines on a machine without its compiler: the calls whose modules nobody has built."""

from collections.abc import Callable

import torch

from opreg.core import machine
from opreg.core.call import Call
from opreg.core.errors import MissingTool
from opreg.kit.build import NotBuiltError, has_modules
from opreg.kit.toolchain import NoCompiler, Toolchain

Declines = Callable[[Call], str | None]


def nothing_built(toolchain: Toolchain | NoCompiler) -> str | None:
    """For a backend's `unavailable`: why it can neither build nor load any module."""
    if isinstance(toolchain, NoCompiler) and not has_modules(machine.cache_folder(), toolchain.targets):
        return MissingTool(toolchain.reason)
    return None


def declining_unbuilt(
    declines: Declines | None,
    prepare: Callable[[Call], object],
    toolchain_for: Callable[[torch.device], Toolchain | NoCompiler],
) -> Declines:
    """`declines`, and also any call for which `prepare` would need the compiler that is missing."""

    def declines_too(call: Call) -> str | None:
        if declines and (reason := declines(call)):
            return reason
        if isinstance(toolchain_for(call.device), NoCompiler):
            try:
                prepare(call)
            except NotBuiltError as error:
                return MissingTool(
                    f"`opreg warmup` has built no module for some calls in {machine.cache_folder()}, and {error}"
                )
        return None

    return declines_too
