"""`opreg compare rope`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import torch
import typer

from opreg.cli import shared
from opreg.compare import dumps
from opreg.compare.plot import draw
from opreg.compare.recipe import PAIRINGS
from opreg.compare.rope import Finding, Port
from opreg.core.errors import ConfigError, InvalidInputError, quoted, unknown
from opreg.layers.configs.config_file import opened, text_keys
from opreg.layers.configs.layer_arguments import layer_arguments
from opreg.layers.configs.model_config import ModelConfig
from opreg.layers.scaling import DynamicNTK
from opreg.layers.table import RopeSpec

AXES = "bhsd"
LAST_POSITION = 2**24  # float32 holds no later one exactly


def rope(
    model_config: Annotated[Path, typer.Option(help="The model's config.json.")],
    before: Annotated[str, typer.Option("--input", help="A raw dump, FILE.npy or FILE.safetensors\\[:NAME].")],
    after: Annotated[str, typer.Option("--output", help="What the port made of it.")],
    shape: Annotated[str | None, typer.Option(help="batch,heads,positions,lanes. A raw dump needs it.")] = None,
    dtype: Annotated[str | None, typer.Option(help="float32, float16 or bfloat16. A raw dump needs it.")] = None,
    order: Annotated[str, typer.Option(help="Of the axes; bshd has positions before heads.")] = AXES,
    cos: Annotated[str | None, typer.Option(help="The port's cosines: positions by rotary_dim / 2.")] = None,
    sin: Annotated[str | None, typer.Option(help="The port's sines.")] = None,
    table_dtype: Annotated[str | None, typer.Option(help="Of raw tables; by default float32.")] = None,
    pairing: Annotated[str | None, typer.Option(help=f"{', '.join(PAIRINGS)}; by default the model's.")] = None,
    first_position: Annotated[int, typer.Option(min=0, max=LAST_POSITION, help="That of the first token.")] = 0,
    layer_type: Annotated[str | None, typer.Option(help="For a model whose layers differ.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the error by position and lane into this file.")] = None,
    as_json: shared.Json = False,
    max_position: Annotated[
        int | None,
        typer.Option(min=1, help="The length by which dynamic NTK and LongRoPE choose. By default the dump's end."),
    ] = None,
) -> None:
    """Check a port of RoPE against the model's own. Exits with 0 for a match, 1 for a mismatch, 2 for bad input."""
    pairing, order = pairing and pairing.lower(), order.lower()
    if pairing and pairing not in PAIRINGS:
        raise InvalidInputError(unknown("pairing", pairing, PAIRINGS))
    if sorted(order) != sorted(AXES):
        raise InvalidInputError(f"--order is {order!r}, but must be the letters of {AXES!r} in some order")
    if (cos is None) != (sin is None):
        raise InvalidInputError("--cos and --sin must be given together")

    sizes = shared.counts("--shape", shape, dumps.MOST_ELEMENTS) if shape else None
    first = dumps.read(before, sizes, shared.dtype_of(dtype) if dtype else None)
    if first.dim() != len(AXES):
        raise InvalidInputError(f"the shape is {list(first.shape)}, but --shape must be batch,heads,positions,lanes")
    heads = [x.permute(*map(order.index, AXES)) for x in (first, dumps.read(after, first.shape, first.dtype))]
    tokens, lanes = heads[0].shape[2:]
    spec, pairing = _models_rope(model_config, layer_type, pairing, max_position, first_position + tokens)
    if lanes not in (spec.head_size, spec.rotary_dim):
        raise InvalidInputError(
            f"the dumps have {lanes} lanes, but the model rotates {spec.rotary_dim} of {spec.head_size}"
        )
    narrow = shared.dtype_of(table_dtype) if table_dtype else None
    tables = [
        dumps.read(name, (tokens, spec.rotary_dim // 2), narrow, raw_dtype=torch.float32)
        for name in (cos, sin)
        if name is not None
    ]

    port = Port(spec, pairing, torch.arange(tokens) + first_position, *heads, *tables)
    findings = port.examine()
    matches = all(finding.matches for finding in findings)
    for blind_spot in port.blind_spots() if matches else ():
        print(f"warning: {blind_spot}", file=sys.stderr)
    if plot:
        draw(findings, first_position, plot)
    if as_json:
        shared.print_json([_facts(finding) for finding in findings])
    else:
        print("\n".join(map(_in_words, findings)))
    raise typer.Exit(0 if matches else 1)


def _models_rope(
    path: Path, layer_type: str | None, pairing: str | None, max_position: int | None, length: int
) -> tuple[RopeSpec, str]:
    """Without `max_position`, the one that the model applies to a sequence of `length` tokens. And its pairing."""
    with opened(path) as whole:
        config = ModelConfig.of(text_keys(whole))
        if not (pairing or config.is_known):
            raise ConfigError(
                f"opreg does not know model_type {quoted(config.model_type)}, and would assume {config.pairing} pairs. "
                "Look in the model's code, and pass --pairing"
            )
        pairing = pairing or config.pairing
        arguments = layer_arguments(config, layer_type, max_position or max(length, 1), is_neox_style=pairing == "neox")
        spec = RopeSpec.parse(**arguments)
    if isinstance(spec.scaling, DynamicNTK) and not max_position:
        spec = spec.model_copy(update={"scaling": spec.scaling.at(length)})
    return spec, pairing


def _facts(finding: Finding) -> dict[str, object]:
    return {"matches": finding.matches} | {name: value for name, value in asdict(finding).items() if name != "errors"}


def _in_words(finding: Finding) -> str:
    worst = finding.worst
    lines = [
        f"{finding.subject}: {'match' if finding.matches else 'MISMATCH'}",
        f"worst error {worst.error:.3g} (allowed {worst.allowed:.3g}) at position {worst.position}, "
        f"head {worst.head}, lane {worst.lane}, batch {worst.batch}",
    ]
    if not finding.matches:
        lines.append(f"first failing position: {finding.first_failing_position}")
        lines.append(f"likely cause: {finding.likely_cause or 'none of the usual mistakes explains it'}")
    return "\n  ".join(lines)
