"""Giving a module a subclass of its class. Unlike a hook or a patched method, that holds for every call and copy."""

from functools import cache
from typing import Any

from torch import nn


class Mixin(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return blank, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]


@cache
def subclass(ours: type, theirs: type) -> type[nn.Module]:
    """It keeps the name, by which transformers and others tell a model or a norm."""
    names = {"__module__": theirs.__module__, "__qualname__": theirs.__qualname__, "__doc__": theirs.__doc__}
    return type(theirs.__name__, (ours, theirs), names)


def blank(ours: type, theirs: type) -> nn.Module:
    """For pickle and deepcopy, which cannot find a class that was made at run time."""
    return object.__new__(subclass(ours, theirs))
