"""What the `cuda` and `cpp` backends share: how their kernels are called. This is not a backend."""

from pathlib import Path

HEADERS = Path(__file__).parent / "csrc"
