"""`opreg warmup`, `opreg tune` and `opreg bench`: the commands that run a model's calls."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from opreg.cli import shared
from opreg.cli.calls import Model
from opreg.cli.model import MOST_TOKENS, model
from opreg.config.policy import profile_path
from opreg.config.schema import NO_PROFILE
from opreg.core import machine
from opreg.core.dtypes import dtype_name
from opreg.core.errors import ConfigError, NoBackendError
from opreg.core.spec import INPLACE
from opreg.ops.attention.cases.paged import LARGEST_DECODE
from opreg.ops.workload import Workload
from opreg.runtime.backends.selection import Report
from opreg.runtime.dispatch.state import state
from opreg.runtime.operators import registry
from opreg.tuning import profile, tuner
from opreg.tuning.measure import Contest, Entry, Step

WARMUP_TOKENS = "1,7,300,2048"  # a prompt of 300 is too short for staging
# Sequences, and the queries of each. Draft tokens and short prompts have attention kernels of their own.
DRAFTS = ((64, 4), (64, 16))
# A large step has further builds, for shared prefixes and for staging a prompt's keys. Two sequences never take those.
SHARED_CONTEXT = 2**15  # keys
LARGE_STEPS = ((64, 1), *DRAFTS, (4096, 1), (2, 1), (2, 4), (2, 16))

Tokens = Annotated[
    str, typer.Option(help=f"Token counts, with commas between. Up to {LARGEST_DECODE} are decodes; more, one prompt.")
]


@shared.taking(shared.setup)
@shared.taking(model, "model")
def warmup(
    model: Model,
    device: shared.Device = None,
    dtype: shared.Dtypes = None,
    op: shared.Ops = None,
    tokens: Tokens = WARMUP_TOKENS,
    as_json: shared.Json = False,
) -> None:
    """Build ahead of time, side by side, the kernels that a model will need."""
    model = model.with_both_values()
    steps = _steps(model, shared.device_of(device), dtype, op, tokens)
    one_of_each = {(step.spec, step.dtype): step for step in steps}.values()
    steps += [replace(step, workloads=layers) for step in one_of_each for layers in _further(step.spec.name, model)]
    reports = machine.side_by_side(_warm, steps)
    ready = dict.fromkeys(
        (why.op, why.device, why.dtype, str(why.backend))
        for report in shared.progress(reports, "building", len(steps))
        for why in report
    )
    if not ready:
        raise NoBackendError(f"nothing was built: the model calls none of {', '.join(op or ['the operators'])}")
    header = ("op", "device", "dtype", "backend")
    if as_json:
        shared.print_json([dict(zip(header, row, strict=True)) for row in ready])
    else:
        shared.print_table(header, ready)


@shared.taking(shared.setup)
@shared.taking(model, "model")
def tune(
    model: Model,
    device: shared.Device = None,
    dtype: shared.Dtypes = None,
    op: shared.Ops = None,
    tokens: Tokens = "1,16,128,1024",
    output: Annotated[
        str | None, typer.Option(metavar="PATH", help="By default the profile that the config reads.")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Check the backends on a model's calls, time the right ones, and write a profile that prefers the fastest."""
    place, named = shared.device_with_values(device), state.policy()["profile"]
    if named == NO_PROFILE and not output:
        raise ConfigError(f"profile is {NO_PROFILE!r}, so none would be read; give --output")
    if output and output.endswith("/"):
        raise ConfigError(f"{output} is a folder; name a file, such as {output}profile.toml")
    steps, path = _steps(model, place, dtype, op, tokens), Path(output) if output else profile_path(named)
    profile.reserve(path)
    contests = _contests(steps, (), eager=False)
    rules, rejections = tuner.decide(contests, partial(tuner.failed_case, place))
    kept = profile.save(path, place, rules, {(contest.op, dtype_name(contest.dtype)) for contest in contests})
    if as_json:
        return shared.print_json(
            {
                "profile": str(path),
                "rules": [rule.model_dump() for rule in rules],
                "rejected": [asdict(rejection) for rejection in rejections],
                "measurements": _facts(contests),
            }
        )
    _print_times(contests, "microseconds a call")
    for rejection in rejections:
        print(f"rejected {rejection.backend} for {rejection.op} in {rejection.dtype}: {rejection.reason}")
    print(f"wrote {len(rules)} rules to {path}{f'; the earlier file is now {kept}' if kept else ''}")
    if not _is_read(path, named):
        print(f"to use it, set OPREG_PROFILE={path}")
    return None


@shared.taking(shared.setup)
@shared.taking(model, "model")
def bench(
    model: Model,
    device: shared.Device = None,
    dtype: shared.Dtypes = None,
    op: shared.Ops = None,
    backend: shared.Backends = None,
    tokens: Tokens = "1,64,1024",
    as_json: shared.Json = False,
) -> None:
    """Check and time the installed backends on a model's calls. Exits with 1 if one is wrong."""
    for name in shared.lowered(backend):
        state.catalog.backend(name)
    contests = _contests(
        _steps(model, shared.device_with_values(device), dtype, op, tokens), shared.lowered(backend), eager=True
    )
    faults = [fact for fact in _facts(contests) if fact["status"] == "failed"]
    if as_json:
        shared.print_json(_facts(contests))
    else:
        _print_times(contests, "microseconds a call (in brackets: eager, if the time is from a CUDA graph)")
        print("".join(f"{fault['reason']}\n" for fault in faults), end="")
    raise typer.Exit(bool(faults))


def _is_read(path: Path, named: str | None) -> bool:
    try:
        return path.absolute() == profile_path(named).absolute()
    except ConfigError:  # there is no home folder, and so no default profile
        return False


def _further(op: str, model: Model) -> Iterator[list[Workload]]:
    """The calls that have builds of their own, though no count of tokens leads to them."""
    if op == "attention":
        for size in DRAFTS:  # a long context would only take memory
            yield [replace(layer, context=Workload.context) for layer in model.at(op, *size)]
    if op == "paged_attention":
        for size in LARGE_STEPS:
            yield [replace(layer, context=256, shared_context=SHARED_CONTEXT) for layer in model.at(op, *size)]
    if op == "rms_norm":
        layers = (*model.layers, *model.sparse_layers)
        inner = (each for it in layers for each in (it.query_latent_size, it.latent_size, it.qk_norm * it.head_size))
        for width in dict.fromkeys(filter(None, (*inner, *model.norm_sizes))):
            yield [replace(model.common, hidden_size=width)]


def _warm(step: Step) -> Report:
    """In place and not, MRoPE on text alone, and the delta rule on finished gates too. Each is a different kernel."""
    calls = step.calls()
    calls += [call | {"positions": call["positions"][0]} for call in calls if call.get("sections")]
    calls += [call | {INPLACE: not call[INPLACE]} for call in calls if INPLACE in call]
    calls += [
        call | {"log_decay": call["log_decay"].float(), "a_log": None, "dt_bias": None, "sigmoid_beta": False}
        for call in calls
        if "a_log" in call
    ]
    return registry.warmup((step.spec.name, call) for call in calls)


def _steps(
    model: Model, device: torch.device, dtypes: list[str] | None, ops: list[str] | None, tokens: str
) -> list[Step]:
    counts = sorted(set(shared.counts("--tokens", tokens, MOST_TOKENS)))
    return [
        Step(spec, device, dtype, model.at(spec.name, count))
        for spec in shared.specs_of(ops)
        for dtype in model.dtypes(dtypes)
        for count in counts
    ]


def _contests(steps: Sequence[Step], backends: Collection[str], eager: bool) -> list[Contest]:
    """Raises if a backend that was named, or every backend, ran nothing."""
    contests = [each for step in shared.progress(steps, "timing") if (each := step.contest(backends, eager=eager))]
    for backend in [*backends, None]:
        outcomes = [
            entry.outcome for each in contests for name, entry in each.entries.items() if backend in (name, None)
        ]
        if all(outcome.status == "declined" for outcome in outcomes):
            cause = outcomes[0].reason if outcomes else "the model calls no operator that it was to be measured on"
            if contests and not backend and not outcomes:
                cause = "the config disables every backend that could run here"
            raise NoBackendError(f"nothing was measured{f' for {backend}' if backend else ''}: {cause}")
    return contests


def _facts(contests: Sequence[Contest]) -> list[dict[str, Any]]:
    return [
        {"op": contest.op, "dtype": dtype_name(contest.dtype), "tokens": contest.tokens, "backend": name}
        | asdict(entry.outcome)
        | {
            "microseconds": entry.timing and entry.timing.median,
            "eager_microseconds": entry.eager and entry.eager.median,
        }
        for contest in contests
        for name, entry in contest.entries.items()
    ]


def _print_times(contests: Sequence[Contest], unit: str) -> None:
    def cell(entry: Entry | None) -> str:
        if entry is None or entry.timing is None:
            return "" if entry is None else entry.outcome.status.replace("failed", "WRONG")
        return f"{entry.timing.median:.1f}" + (
            f" ({entry.eager.median:.1f})" if entry.eager and entry.timing.captured else ""
        )

    backends = [name for name in state.catalog.backends() if any(name in contest.entries for contest in contests)]
    print(unit)
    shared.print_table(
        ["op", "dtype", "tokens", *backends],
        (
            [each.op, dtype_name(each.dtype), str(each.tokens), *(cell(each.entries.get(name)) for name in backends)]
            for each in contests
        ),
    )
