"""A model's steps at the token counts that a command was given."""

from contextlib import suppress
from typing import Annotated

import torch
import typer

from opreg.cli import shared
from opreg.cli.calls import Model
from opreg.cli.model import MOST_TOKENS
from opreg.core.call import Call
from opreg.core.errors import InvalidInputError
from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, OpSpec, check_call, check_types, metadata_of
from opreg.ops.attention.cases.paged import LARGEST_DECODE
from opreg.tuning.measure import Step

Tokens = Annotated[
    str, typer.Option(help=f"Token counts, with commas between. Up to {LARGEST_DECODE} are decodes; more, one prompt.")
]


def steps_of(
    model: Model, device: torch.device, dtypes: list[str] | None, ops: list[str] | None, tokens: str
) -> list[Step]:
    counts = sorted(set(shared.counts("--tokens", tokens, MOST_TOKENS)))
    return [
        Step(spec, device, dtype, model.at(spec.name, count))
        for spec in shared.specs_of(ops)
        for dtype in model.dtypes(dtypes)
        for count in counts
    ]


def without_data(step: Step) -> list[Arguments]:
    """The step's calls, for a device that need not be here."""
    with suppress(InvalidInputError, RuntimeError, TypeError):  # a plugin's workload may need values
        return _calls(step, torch.device("meta"))
    return _calls(step, torch.device("cpu"))


def as_if_on(device: torch.device, spec: OpSpec, arguments: Arguments) -> Call:
    check_types(spec, arguments)
    check_call(spec, call := metadata_of(spec, arguments, device))
    return call


def _calls(step: Step, device: torch.device) -> list[Arguments]:
    if step.spec.workload is None:
        return [step.spec.bind(**step.spec.cases[0].make(Inputs(device, step.dtype)))]
    return Step(step.spec, device, step.dtype, step.workloads).calls()
