"""What this backend's implementations claim."""

from collections.abc import Callable
from typing import Any, TypeVar

from opreg import Call, kit, registry
from opreg_cpp import compiler

_Function = TypeVar("_Function", bound=Callable[..., Any])


def implement(
    op: str, *, prepare: Callable[[Call], object], declines: Callable[[Call], str | None] | None = None, **claims: Any
) -> Callable[[_Function], _Function]:
    claims = {"graph_safe": True, "same_bits": True} | claims
    return registry.implement(
        op,
        declines=kit.declining_unbuilt(declines, prepare, compiler.toolchain),
        prepare=prepare,
        symbolic=True,
        backend="cpp",
        devices=["cpu"],
        **claims,
    )
