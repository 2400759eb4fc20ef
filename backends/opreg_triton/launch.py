"""Launching a kernel without Triton's binder, which takes several times as long as the launch.

The first launch of each kind goes through Triton, which compiles the kernel and returns it. Later ones call that
kernel's launcher with the same arguments. The kind comes from Triton's own specialiser, so it covers whatever the
installed version compiles for: dtypes, alignment, integers that are 1, multiples of 16 or 64 bits wide, and on AMD the
size of a buffer. What is used of Triton here is the same from 3.6 to 3.9.
"""

from functools import cache
from importlib import import_module
from typing import Any

import torch

from opreg import kit
from opreg_triton.target import INTERPRETED, Target


class Kernel:
    """A kernel on one device, with its traits and Triton's options fixed. Get it from `kernel`."""

    def __init__(self, target: Target, name: str, traits: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._function = getattr(import_module("opreg_triton.kernels"), name)
        self._traits = traits
        self._options = options | ({"launch_pdl": True} if target.sm >= 90 else {})
        self._lacks_e4m3 = INTERPRETED or 0 < target.sm < 89
        self._device = target.device.index
        self._compiled: dict[Any, Any] = {}
        if not INTERPRETED:
            triton = import_module("triton")
            driver = triton.runtime.driver.active
            with torch.cuda.device(self._device):
                self._backend = triton.compiler.make_backend(driver.get_current_target())
            self._current_stream = driver.get_current_stream
            self._hooks = triton.knobs.runtime
            self._specialise = import_module("triton._C.libtriton").native_specialize_impl

    def launch(self, programs: int, arguments: tuple[Any, ...], counts: tuple[int, ...]) -> bool:
        """Returns whether this was the first launch of its kind.

        The kernel's parameters are `arguments`, then `counts`, which must be in `do_not_specialize`, then traits.
        """
        if programs == 0:
            return False
        if INTERPRETED:
            self._through_triton(programs, arguments, counts)
            return False
        # Of a count, only the width matters. The three flags are Triton's defaults, under which it tells most apart.
        widths = None if max(counts) < 2**31 else tuple(count < 2**31 for count in counts)
        kind = (self._specialise(self._backend, arguments, False, True, True), widths)
        compiled = self._compiled.get(kind)
        # These two calls are all that `torch.cuda.device` does. The second makes no context on an unused GPU.
        previous = torch.cuda._exchange_device(self._device)
        try:
            if compiled is None or self._is_watched():
                self._compiled[kind] = self._through_triton(programs, arguments, counts)
            else:
                stream = self._current_stream(self._device)
                launch = (programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None)
                compiled.run(*launch, *arguments, *counts, self._traits)
        finally:
            if previous != self._device:
                torch.cuda._maybe_exchange_device(previous)
        return compiled is None

    def compile(self, arguments: tuple[Any, ...], counts: tuple[int, ...]) -> None:
        """So that a later launch of this kind need not."""
        with torch.cuda.device(self._device):
            self._through_triton(0, arguments, counts)

    def _through_triton(self, programs: int, arguments: tuple[Any, ...], counts: tuple[int, ...]) -> Any:
        arguments = _e4m3_as_int8(arguments) if self._lacks_e4m3 else arguments  # later launches take only addresses
        launch = {"grid": (programs,), "warmup": programs == 0}
        return self._function.run(*arguments, *counts, self._traits, **launch, **self._options)

    def _is_watched(self) -> bool:
        """Whether a profiler has hooked Triton's launches. A hook is None, a function, or a chain of functions."""
        enter = self._hooks.launch_enter_hook
        leave = self._hooks.launch_exit_hook
        return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def _e4m3_as_int8(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return getattr(type(argument), "_make", tuple)(map(_e4m3_as_int8, argument))
    is_e4m3 = isinstance(argument, torch.Tensor) and argument.dtype == torch.float8_e4m3fn
    return argument.view(torch.int8) if is_e4m3 else argument


@cache
def kernel(target: Target, name: str, traits: tuple[Any, ...], **options: Any) -> Kernel:
    """Raises, so that another backend serves, if Triton cannot start.

    Always give the option `enable_fp_fusion`. Triton 3.9 warns that its default is about to change.
    """
    if not INTERPRETED:
        kit.use_native_call_path()
    return Kernel(target, name, traits, options)
