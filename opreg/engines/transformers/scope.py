"""The forward pass that this thread is in. Its layers may share work, and nothing is trusted beyond it."""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from opreg.engines.transformers.packing import Packing

thread = threading.local()  # torch.compile can trace this, but no ContextVar
thread.scope = None  # or the first compiled call would add it, and the second be compiled again


class PassId:
    """Equal only to itself."""


@dataclass(eq=False)
class Scope:
    """One call of a model or of a sub-model."""

    is_opreg: bool  # whether its attention is
    packing: "Packing | None"  # of the model's text, also while a tower runs
    pass_id: PassId  # the same for the sub-models that it calls


def current() -> Scope | None:
    return getattr(thread, "scope", None)


def backward_id() -> int | None:
    """Gradient checkpointing runs layers again in a backward pass, outside their model's call."""
    task: int = torch._C._current_graph_task_id()
    return None if task < 0 else task


def pass_id() -> PassId | int | None:
    """None in a layer that is called on its own."""
    scope = current()
    return backward_id() if scope is None else scope.pass_id
