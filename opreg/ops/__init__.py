"""The built-in operators, in one folder for each family. Their maths is in `opreg_reference`.

A family has `spec` (declarations and input checks), `shapes` (what backends ask about a call) and `cases`.
"""

import pkgutil
from importlib import import_module

from opreg.core.spec import OpSpec


def specs() -> list[OpSpec]:
    """Every `OpSpec` in a family's `spec` module."""
    families = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    found = (value for family in families for value in vars(import_module(f"{__name__}.{family}.spec")).values())
    return list(dict.fromkeys(value for value in found if isinstance(value, OpSpec)))
