"""FlashInfer's kernels behind opreg's contract. They trust every index, so indices are made safe first."""

from importlib import metadata

from opreg import kit, registry
from opreg_flashinfer import library

registry.add_backend(
    "flashinfer", rank=30, unavailable=library.unavailable, version=lambda: metadata.version("flashinfer-python")
)
kit.import_modules(__name__)
