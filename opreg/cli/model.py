"""The options that describe a model: its config.json, or its sizes one by one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from pydantic import BaseModel, BeforeValidator

from opreg.cli import shared
from opreg.core.dtypes import FLOAT8, dtype_name
from opreg.core.errors import InvalidInputError, unknown
from opreg.core.workload import Workload
from opreg.layers.families import FULL, SLIDING
from opreg.layers.fields import Count, Positive, Whole, validated
from opreg.layers.model_config import ModelConfig, reading
from opreg.layers.table import RopeSpec

MOST_TOKENS = 2**20
CACHE_DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT8}
# By opreg's names and transformers'.
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu"} | dict.fromkeys(
    ("gelu_tanh", "gelu_pytorch_tanh", "gelu_new"), "gelu_tanh"
)


@dataclass(frozen=True)
class Model:
    layers: Sequence[Workload]  # one of each kind
    dtype: str

    def dtypes(self, named: Sequence[str] | None) -> list[torch.dtype]:
        return list(dict.fromkeys(map(shared.dtype_of, shared.lowered(named) or [self.dtype])))

    def at(self, tokens: int, queries: int = 1) -> list[Workload]:
        return [replace(layer, tokens=tokens, queries=queries) for layer in self.layers]


def _unless_list(size: object) -> object:
    """A few families have a size for each layer."""
    return None if isinstance(size, list) else size


class _Layer(BaseModel):
    """What a config says of a layer, beyond RoPE."""

    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    attn_logit_softcapping: Positive | None = None
    sliding_window: Whole = 0
    use_sliding_window: bool = True
    kv_lora_rank: Count | None = None
    q_lora_rank: Whole | None = None
    qk_nope_head_dim: Whole | None = None
    v_head_dim: Count | None = None
    hidden_size: Count | None = None
    intermediate_size: Annotated[Whole | None, BeforeValidator(_unless_list)] = None
    hidden_act: Any = None
    hidden_activation: Any = None
    dtype: str | None = None
    torch_dtype: str = "bfloat16"

    def beyond_attention(self, head_size: int) -> dict[str, Any]:
        """The fields of a workload that the config settles. With MLA, `head_size` is that of the rotated part."""
        is_latent = self.kv_lora_rank and self.v_head_dim
        names = (str(name) for name in (self.hidden_activation, self.hidden_act))
        found = {
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "activation": next((ACTIVATIONS[name] for name in names if name in ACTIVATIONS), None),
            "latent_size": self.kv_lora_rank,
            "expanded_sizes": is_latent and ((self.qk_nope_head_dim or 0) + head_size, self.v_head_dim),
            "query_latent_size": self.q_lora_rank,
        }
        return {name: value for name, value in found.items() if value}


def _option(help: str, **limits: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="The model", **limits)


def model(
    model_config: Annotated[Path | None, _option("Its config.json. The options below override it.")] = None,
    query_heads: Annotated[int | None, _option("By default 32.", min=1, max=1024)] = None,
    kv_heads: Annotated[int | None, _option("By default 8.", min=1, max=1024)] = None,
    head_size: Annotated[list[int] | None, _option("Repeat it for several. By default 128.", min=2, max=1024)] = None,
    rotary_dim: Annotated[
        int | None, _option("By default the config's share of a head, or all.", min=2, max=1024)
    ] = None,
    gptj: Annotated[bool, _option("Pair adjacent elements.")] = False,
    sections: Annotated[str | None, _option("MRoPE's, such as 16,24,24.")] = None,
    interleaved: Annotated[bool, _option("MRoPE's axes take turns.")] = False,
    qk_norm: Annotated[bool, _option("Normalise each query and key head.")] = False,
    soft_cap: Annotated[float | None, _option("The cap on attention scores.")] = None,
    window: Annotated[int | None, _option("The sliding window.", min=1)] = None,
    sinks: Annotated[bool, _option("Attention has sinks.")] = False,
    cache_dtype: Annotated[str | None, _option(" or ".join(CACHE_DTYPES))] = None,
    layout: Annotated[str, _option("The cache's: NHD or HND.")] = "NHD",
    block_size: Annotated[int, _option("The cache's.", min=1, max=4096)] = 16,
    context: Annotated[int, _option("The keys that a decoded token attends to.", min=1, max=MOST_TOKENS)] = 1024,
    latent_size: Annotated[int | None, _option("MLA's, such as 512.", min=1, max=4096)] = None,
    hidden_size: Annotated[int | None, _option("By default 4096.", min=1, max=2**17)] = None,
    intermediate_size: Annotated[int | None, _option("By default 14336.", min=1, max=2**18)] = None,
    activation: Annotated[str | None, _option("The gate's: silu, gelu or gelu_tanh.")] = None,
) -> Model:
    if activation and activation.lower() not in ACTIVATIONS:
        raise InvalidInputError(unknown("activation", activation, ACTIVATIONS))
    if cache_dtype and cache_dtype.lower() not in CACHE_DTYPES:
        raise InvalidInputError(unknown("cache dtype", cache_dtype, CACHE_DTYPES))
    if layout.upper() not in ("NHD", "HND"):
        raise InvalidInputError(unknown("layout", layout, ("NHD", "HND")))
    given: dict[str, Any] = {
        "query_heads": query_heads,
        "kv_heads": kv_heads,
        "rotary_dim": rotary_dim,
        "sections": sections and tuple(shared.counts("--sections", sections, 512)),
        "interleaved": interleaved,
        "qk_norm": qk_norm,
        "soft_cap": soft_cap,
        "window": window,
        "sinks": sinks,
        "cache_dtype": cache_dtype and CACHE_DTYPES[cache_dtype.lower()],
        "layout": layout.upper(),
        "block_size": block_size,
        "context": context,
        "latent_size": latent_size,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "activation": activation and ACTIVATIONS[activation.lower()],
    }
    given = {name: value for name, value in given.items() if value} | ({"is_neox": False} if gptj else {})
    if soft_cap is not None:
        given["soft_cap"] = soft_cap or None
    base = _from_config(model_config) if model_config else Model([Workload()], "bfloat16")
    resized = [_resized(layer, size) for layer in base.layers for size in head_size or [layer.head_size]]
    return replace(base, layers=[replace(layer, **given) for layer in resized])


def _resized(layer: Workload, head_size: int) -> Workload:
    """The same share of a head is rotated."""
    return replace(
        layer, head_size=head_size, rotary_dim=max(layer.rotary_dim * head_size // layer.head_size // 2, 1) * 2
    )


def _from_config(path: Path) -> Model:
    with reading(path) as keys:
        attention = validated(_Layer, keys)
        layers = dict.fromkeys(_layers(ModelConfig.of(keys), attention))
    return Model(list(layers), attention.dtype or attention.torch_dtype)


def _layers(config: ModelConfig, attention: _Layer) -> Iterator[Workload]:
    window = (attention.use_sliding_window and attention.sliding_window) or None
    tables, qk_norm = config.tables(), config.model_type.startswith(("qwen3", "gemma3"))
    # A workload has no angles, so a config need not settle them.
    length = None if config.max_position_embeddings else 1
    angles = {} if config.family.pairing else {"base": 10000, "rope_scaling": {}}
    kinds = [FULL, SLIDING] if config.model_type == "gemma2" or len(tables) > 1 else [SLIDING if window else FULL]
    for kind in dict.fromkeys(config.layer_types or kinds):
        if None in tables or kind in tables:
            rope = RopeSpec.parse(**config.layer_arguments(None if None in tables else kind, length, **angles))
            yield Workload(
                query_heads=attention.num_attention_heads,
                kv_heads=attention.num_key_value_heads or attention.num_attention_heads,
                head_size=rope.head_size,
                rotary_dim=rope.rotary_dim,
                is_neox=rope.is_neox_style,
                sections=rope.mrope_section,
                interleaved=rope.mrope_interleaved,
                qk_norm=qk_norm,
                soft_cap=attention.attn_logit_softcapping,
                window=window if "sliding" in kind else None,
                sinks=config.model_type == "gpt_oss",
                **attention.beyond_attention(rope.head_size),
            )
