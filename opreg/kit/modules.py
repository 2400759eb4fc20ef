"""Letting each module of a backend register its own implementations."""

import pkgutil
from importlib import import_module


def import_modules(package: str) -> None:
    """Import the modules of a package, but not its subpackages. Its `__init__` calls this with `__name__`."""
    for module in pkgutil.iter_modules(import_module(package).__path__):
        if not module.ispkg:
            import_module(f"{package}.{module.name}")
