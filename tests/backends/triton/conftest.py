"""A GPU that is not there: Triton compiles for it, or pretends to, and each launch is only noted."""

import threading
from collections import defaultdict
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from opreg.core.machine import KNOWN_GPUS
from opreg_triton import launch, target
from support import implementations


@dataclass
class Launch:
    kernel: "MockKernel"
    device: int  # that was current
    grid: tuple
    stream: object
    handles: tuple
    arguments: tuple
    is_tritons: bool  # whether it came through Triton's binder


class MockKernel:
    """Stands for Triton's CompiledKernel. `real` is that, if the GPU compiles."""

    def __init__(self, gpu, source, real):
        self.gpu = gpu
        self.name = source.name
        self.real = real
        self.device = gpu.current_device()
        self.function = object()
        self.packed_metadata = object()

    def launch_metadata(self, *_):
        return "asked for by Triton's own path"

    def run(self, x, y, z, stream, function, packed, metadata, enter_hook, exit_hook, *arguments):
        if enter_hook is not None:
            enter_hook(metadata)
        device = self.gpu.current_device()
        self.gpu.launches.append(Launch(self, device, (x, y, z), stream, (function, packed), arguments, bool(metadata)))


class MockGpu:
    """Takes CPU tensors for those of `cuda:index`. As in CUDA, each thread has its own current device and stream."""

    def __init__(self, monkeypatch, name, compiles):
        triton = import_module("triton")
        kernels = import_module("opreg_triton.kernels")
        self.facts = KNOWN_GPUS[name]
        self.index = 0
        self.thread = threading.local()
        self.launches = []
        self.compiled = []
        architecture = ("cuda", self.facts.sm, 32) if self.facts.sm else ("hip", "gfx942", 64)
        driver = SimpleNamespace(
            get_current_target=lambda: triton.backends.compiler.GPUTarget(*architecture),
            get_current_device=self.current_device,
            get_current_stream=lambda device: (device, getattr(self.thread, "stream", "default")),
        )
        real_compile = triton.compiler.compile

        def mock_compile(source, **keywords):
            self.compiled.append(MockKernel(self, source, real_compile(source, **keywords) if compiles else None))
            return self.compiled[-1]

        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.compiler, "compile", mock_compile)
        monkeypatch.setattr(torch.cuda, "_exchange_device", self._exchange_device)
        monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", self._exchange_device)
        monkeypatch.setattr(target, "of", self._target)
        for function in (getattr(kernels, name) for name in kernels.__all__):
            monkeypatch.setattr(function, "device_caches", defaultdict(function.create_binder))

    def current_device(self):
        return getattr(self.thread, "device", 0)

    def bind(self, op, arguments):
        """The backend's function, prepared for these arguments. It takes all of them, by name."""
        implementation = implementations(op)["triton"]
        return implementation.bind(implementation.spec.describe(arguments))

    def call(self, op, arguments):
        return self.bind(op, arguments)(**arguments)

    def _exchange_device(self, index):
        previous = self.current_device()
        self.thread.device = index
        return previous

    def _target(self, device):
        facts = self.facts
        return target.Target(torch.device("cuda", self.index), facts.sm, facts.processors, facts.shared_bytes)


@pytest.fixture
def mock_gpu(monkeypatch):
    """`mock_gpu("h100")` installs one for the rest of the test."""
    pytest.importorskip("triton")
    if target.INTERPRETED:
        pytest.skip("the interpreter compiles and launches nothing")
    launch.kernel.cache_clear()
    yield lambda name, compiles=False: MockGpu(monkeypatch, name, compiles)
    launch.kernel.cache_clear()
