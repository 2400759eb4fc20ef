"""The options that describe a model: its config.json, or its sizes one by one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from opreg.cli import shared
from opreg.cli.calls import Model
from opreg.cli.model_file import ACTIVATIONS, model_in
from opreg.core.dtypes import FLOAT8, dtype_name
from opreg.core.errors import InvalidInputError, unknown
from opreg.ops.workload import Workload
from opreg_reference.formats import FORMATS

MOST_TOKENS = 2**20
CACHE_DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT8}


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
    value_size: Annotated[int | None, _option("Of a value head. By default the head size.", min=1, max=1024)] = None,
    kv_format: Annotated[str | None, _option(f"The cache's: {', '.join(FORMATS)}.")] = None,
) -> Model:
    if activation and activation.lower() not in ACTIVATIONS:
        raise InvalidInputError(unknown("activation", activation, ACTIVATIONS))
    if cache_dtype and cache_dtype.lower() not in CACHE_DTYPES:
        raise InvalidInputError(unknown("cache dtype", cache_dtype, CACHE_DTYPES))
    if kv_format and kv_format.lower() not in FORMATS:
        raise InvalidInputError(unknown("cache format", kv_format, FORMATS))
    if kv_format and cache_dtype:
        raise InvalidInputError("give --kv-format or --cache-dtype, not both")
    if layout.upper() not in ("NHD", "HND"):
        raise InvalidInputError(unknown("layout", layout, ("NHD", "HND")))
    given: dict[str, Any] = {
        "query_heads": query_heads,
        "kv_heads": kv_heads,
        "value_size": value_size,
        "rotary_dim": rotary_dim,
        "sections": sections and tuple(shared.counts("--sections", sections, 512)),
        "interleaved": interleaved,
        "qk_norm": qk_norm,
        "soft_cap": soft_cap,
        "window": window,
        "sinks": sinks,
        "cache_dtype": cache_dtype and CACHE_DTYPES[cache_dtype.lower()],
        "kv_format": kv_format and kv_format.lower(),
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
    base = model_in(model_config, head_size[0] if head_size else None, rotary_dim) if model_config else Model()
    if kv_format and (latent_size or any(layer.latent_size for layer in base.layers)):
        raise InvalidInputError("--kv-format is not for MLA, whose cache is smaller already; try --cache-dtype")

    def overridden(layers: Sequence[Workload]) -> list[Workload]:
        resized = (_resized(layer, size) for layer in layers for size in head_size or [layer.head_size])
        return list(dict.fromkeys(replace(layer, **given) for layer in resized))

    return replace(
        base,
        layers=overridden(base.layers),
        sparse_layers=overridden(base.sparse_layers),
        common=replace(base.common, **given),
        gate_sizes=[intermediate_size] if intermediate_size else base.gate_sizes,
        unknown=[flag for flag in base.unknown if flag not in given],
    )


def _resized(layer: Workload, head_size: int) -> Workload:
    """The same share of a head is rotated."""
    rotary_dim = layer.rotary_dim and max(layer.rotary_dim * head_size // layer.head_size // 2, 1) * 2
    return replace(layer, head_size=head_size, rotary_dim=rotary_dim)
