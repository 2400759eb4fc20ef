"""A mask that carries its plan, and takes no memory unless the model computes with it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from opreg.engines.transformers.plan import Plan, Rule

MOVES = torch.ops.aten.to, torch.ops.aten._to_copy  # as for each layer under a device_map. They keep the plan


class LazyMask(Tensor):
    """Eager's additive mask [B, 1, queries, keys], kept as its plan until one of torch's operators reads it.

    As the input of a compiled graph, it stands for its plan's tensors, so the graph reads no mask.
    """

    plan: Plan
    dense: Tensor | None
    is_private: bool  # made within a model's call. Any other may be written in ways that its version does not show
    empty: Tensor  # of its dtype and device. The compiler needs it to hold at least one tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(plan: Plan, shape: Any, empty: Tensor, is_private: bool) -> "LazyMask":
        mask = Tensor._make_wrapper_subclass(LazyMask, shape, dtype=empty.dtype, device=empty.device)
        mask.empty = empty
        mask.plan = plan
        mask.dense = None
        mask.is_private = is_private
        vars(mask).update(plan.tensors())  # where torch's compiler looks for them
        return mask

    @property
    def is_unchanged(self) -> bool:
        """Whether the plan still says what the values do. A changed mask enters a compiled graph with an empty plan."""
        has_plan = self.plan.rule is not None or self.plan.key_range is not None
        return self.dense is None or (has_plan and self.is_private and self._version == 0)

    def materialize(self) -> Tensor:
        if self.dense is None:
            with torch.inference_mode(False):
                self.dense = self.plan.as_mask(self.shape, self.dtype, self.device)
        return self.dense

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.overloadpacket in MOVES and isinstance(mask := args[0], LazyMask) and mask.is_unchanged:
            with torch.inference_mode(False):
                empty = operator(mask.empty, *args[1:], **kwargs)
                if empty.dtype == mask.dtype:
                    return mask if empty is mask.empty else LazyMask.of(mask.plan, mask.shape, empty, mask.is_private)
        args, kwargs = tree_map_only(LazyMask, LazyMask.materialize, (args, kwargs))
        return operator(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.materialize().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask({list(self.shape)})"  # the compiler prints its inputs, where it cannot compute with them

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        """A graph is compiled for one rule, so it gets none where the `key_range` can say it."""
        names = list(self.plan.tensors()) if self.is_unchanged else ["dense"]
        return ["empty", *names], None if {"key_range", "dense"} & set(names) else self.plan.rule

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Any], rule: Rule | None, shape: Any, strides: Any) -> "LazyMask":
        own = {name: tensor for name, tensor in tensors.items() if name not in ("empty", "dense")}
        with torch.inference_mode(False):
            mask = LazyMask.of(Plan(rule, **own), shape, tensors["empty"], is_private=True)
        mask.dense = tensors.get("dense")
        return mask
