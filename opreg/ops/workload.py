"""The shapes and options with which a model calls the operators."""

from dataclasses import dataclass
from typing import Literal

import torch

from opreg_reference.formats import KvFormat


@dataclass(frozen=True)
class Recurrence:
    """The convolution and the gated delta rule that a layer has in place of attention."""

    heads: tuple[int, int] = 16, 32  # of the keys and of the values
    sizes: tuple[int, int] = 128, 128  # likewise
    conv_width: int = 4
    gates_channels: bool = False

    @property
    def channels(self) -> int:
        """Of the convolution, which takes the queries, the keys and the values."""
        return 2 * self.heads[0] * self.sizes[0] + self.heads[1] * self.sizes[1]


@dataclass(frozen=True)
class Workload:
    """One kind of decoder layer, in a step of `tokens` tokens."""

    query_heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    rotary_dim: int = 128
    is_neox: bool = True
    sections: tuple[int, ...] | None = None
    interleaved: bool = False
    qk_norm: bool = False
    soft_cap: float | None = None
    window: int | None = None
    sinks: bool = False
    cache_dtype: torch.dtype | None = None  # a float8 type, or None for the model's dtype
    layout: Literal["NHD", "HND"] = "NHD"
    block_size: int = 16
    context: int = 1024  # the keys that a decoded token attends to
    tokens: int = 1
    hidden_size: int = 4096
    intermediate_size: int = 14336
    activation: str = "silu"
    latent_size: int | None = None  # of MLA's cache, beside a key of `rotary_dim`
    expanded_sizes: tuple[int, int] | None = None  # of the keys and values that MLA rebuilds for a prefill
    query_latent_size: int | None = None  # to which MLA compresses the query
    queries: int = 1  # of each decoded sequence; more with draft tokens
    value_size: int | None = None  # of a value head, if it is not `head_size`
    is_rotated: bool = True  # False for a layer without RoPE
    shared_context: int = 0  # further keys before `context`, which all sequences have in common
    kv_format: KvFormat | None = None
    recurrence: Recurrence | None = None

    @property
    def sizes(self) -> tuple[int, int]:
        """Of a key head and of a value head."""
        return self.head_size, self.value_size or self.head_size
