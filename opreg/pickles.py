"""The modules that released pickles name, and where their classes and functions lie now."""

import sys
from importlib import import_module

MOVED = {
    "opreg.batch": "opreg.ops.attention.batch",
    "opreg.core.batch": "opreg.ops.attention.batch",
    "opreg.operator": "opreg.runtime.operator",
}


def register_moved_modules() -> None:
    """Python imports `opreg` before any of its modules, and then looks in `sys.modules` before it looks for a file."""
    sys.modules.update({old: import_module(new) for old, new in MOVED.items()})
