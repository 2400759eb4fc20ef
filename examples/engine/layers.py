"""The parts that all models share. Each takes its weights from the transformers module that it stands in for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

import opreg
from opreg.kit import KvFormat

Cache = tuple[Tensor, ...]  # a layer's, such as its keys and its values
Activation = Literal["silu", "gelu", "gelu_tanh"]
ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Step:
    """Where a step's T tokens belong. It is the same for all layers."""

    batch: opreg.PagedBatch
    positions: Tensor  # [T], or [3, T] with images
    slots: Tensor  # [T]
    kv_format: KvFormat | None = None  # of the caches
    states: opreg.StateBatch | None = None  # for recurrent layers


class Linear:
    """Linear layers with a common input, as one matrix product."""

    def __init__(self, *parts: nn.Linear) -> None:
        if others := [type(part).__name__ for part in parts if type(part) is not nn.Linear]:
            raise ValueError(f"it has a {others[0]} in place of a plain linear layer; merge any adapter first")
        self.weight = parts[0].weight.data if len(parts) == 1 else torch.cat([part.weight.data for part in parts])
        self.bias = None if parts[0].bias is None else torch.cat([part.bias.data for part in parts])

    def __call__(self, x: Tensor) -> Tensor:
        if x.is_cuda or len(x) > 16:
            return nn.functional.linear(x, self.weight, self.bias)
        # For a decode's few rows on a CPU, MKL is up to three times faster with the weights on the left.
        product = (self.weight @ x.T).T.contiguous()
        return product if self.bias is None else product + self.bias


@dataclass(frozen=True)
class RMSNorm:
    weight: Tensor
    eps: float
    weight_offset: float = 0.0

    @classmethod
    def of(cls, source: Any) -> "RMSNorm":
        return cls(source.weight.data, source.variance_epsilon)

    def __call__(self, x: Tensor) -> Tensor:
        return opreg.rms_norm(x, self.weight, self.eps, weight_offset=self.weight_offset)

    def after_adding(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of their sum, and the sum."""
        return opreg.add_rms_norm(x, residual, self.weight, self.eps, weight_offset=self.weight_offset)


class MLP:
    def __init__(self, source: Any, activation: str) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(f"its activation is {activation}, not one of {', '.join(ACTIVATIONS)}")
        self.gate_up, self.down = Linear(source.gate_proj, source.up_proj), Linear(source.down_proj)
        self.activation = ACTIVATIONS[activation]

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(opreg.act_and_mul(self.gate_up(x), self.activation))


@dataclass(frozen=True)
class Layer:
    """Attention, then an MLP. The result of each joins the residual stream within the next norm's launch."""

    attention_norm: RMSNorm
    attention: Callable[[Tensor, Step, Cache], Tensor]
    mlp_norm: RMSNorm
    mlp: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, residual: Tensor, step: Step, cache: Cache) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm.after_adding(x, residual)
        x, residual = self.mlp_norm.after_adding(self.attention(x, step, cache), residual)
        return self.mlp(x), residual
