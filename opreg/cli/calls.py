"""A model as the commands see it: the workloads with which it calls each operator."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from opreg.cli import shared
from opreg.ops.workload import Recurrence, Workload

ATTENTION = ("attention", "paged_attention", "merge_attention")
RECURRENT = ("causal_conv1d", "gated_delta_rule")
NORMS = ("rms_norm", "add_rms_norm")


@dataclass(frozen=True)
class Unserved:
    """A part of a model for which opreg has no operator."""

    reason: str
    layers: Sequence[int] = ()  # empty if the config does not say which

    def __str__(self) -> str:
        where = f"layers {', '.join(map(str, self.layers))}" if self.layers else "this model"
        return f"not served, in {where}: {self.reason}"


@dataclass(frozen=True)
class Model:
    layers: Sequence[Workload] = (Workload(),)  # one of each kind whose attention opreg serves
    dtype: str = "bfloat16"
    sparse_layers: Sequence[Workload] = ()  # which call every operator but attention
    common: Workload = field(default_factory=Workload)  # the hidden size and the activation
    gate_sizes: Sequence[int] = (Workload.intermediate_size,)  # of its MLPs and experts
    norm_sizes: Sequence[int] = ()  # beside the hidden size
    recurrence: Recurrence | None = None  # of its layers with the delta rule
    unserved: Sequence[Unserved] = ()
    unknown: Sequence[str] = ()  # the flags of a workload that the config leaves open

    def dtypes(self, named: Sequence[str] | None) -> list[torch.dtype]:
        return list(dict.fromkeys(map(shared.dtype_of, shared.lowered(named) or [self.dtype])))

    def at(self, op: str, tokens: int, queries: int = 1) -> list[Workload]:
        """One workload for each different call of `op` in a step."""
        layers = [*self.layers, *(() if op in ATTENTION else self.sparse_layers)]
        recurrent = [replace(self.common, recurrence=self.recurrence)] if self.recurrence else []
        if op in RECURRENT:
            layers = recurrent
        elif op in NORMS:
            layers = [self.common, *(recurrent if op == "rms_norm" else ())]
        elif op == "act_and_mul":
            layers = [replace(self.common, intermediate_size=size) for size in self.gate_sizes]
        return [replace(layer, tokens=tokens, queries=queries) for layer in dict.fromkeys(layers)]

    def with_both_values(self) -> "Model":
        """With its layers as they would be under either value of each unknown flag."""
        layers = list(self.layers)
        for flag in self.unknown:
            layers += [replace(layer, **{flag: not getattr(layer, flag)}) for layer in layers]  # type: ignore[arg-type]
        return replace(self, layers=layers, unknown=())
