"""`opreg tune` and `opreg bench`: the commands that time a model's calls."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from opreg.cli import shared
from opreg.cli.calls import Model
from opreg.cli.model import model
from opreg.cli.steps import Tokens, steps_of
from opreg.config.policy import profile_path
from opreg.config.schema import NO_PROFILE
from opreg.core.call import LONGEST_DECODE
from opreg.core.dtypes import dtype_name
from opreg.core.errors import ConfigError, NoBackendError
from opreg.ops.attention.cases.paged import LARGEST_DECODE
from opreg.runtime.dispatch.state import state
from opreg.tuning import profile, tuner
from opreg.tuning.measure import Contest, Entry, Step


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
    steps, path = steps_of(model, place, dtype, op, tokens), Path(output) if output else profile_path(named)
    profile.reserve(path)
    contests = _contests([*steps, *_short_prompts(model, steps)], (), eager=False, variants=True)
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
        steps_of(model, shared.device_with_values(device), dtype, op, tokens), shared.lowered(backend), eager=True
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


def _short_prompts(model: Model, steps: Sequence[Step]) -> Iterator[Step]:
    """For each step of many decodes, one prompt of as many tokens."""
    for step in steps:
        count = max((layer.tokens for layer in step.workloads), default=0)
        if step.spec.phase and step.spec.name != "attention" and LONGEST_DECODE < count <= LARGEST_DECODE:
            yield replace(step, workloads=model.at(step.spec.name, 1, count))


def _contests(steps: Sequence[Step], backends: Collection[str], **options: bool) -> list[Contest]:
    """Raises if a backend that was named, or every backend, ran nothing."""
    contests = [each for step in shared.progress(steps, "timing") if (each := step.contest(backends, **options))]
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
        | {"phase": contest.phase}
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

    ranks, entrants = list(state.catalog.backends()), {name for contest in contests for name in contest.entries}
    backends = sorted(entrants, key=lambda name: (ranks.index(name.partition("/")[0]), name))
    print(unit)
    shared.print_table(
        ["op", "dtype", "tokens", "phase", *backends],
        (
            [
                each.op,
                dtype_name(each.dtype),
                str(each.tokens),
                each.phase or "",
                *(cell(each.entries.get(name)) for name in backends),
            ]
            for each in contests
        ),
    )
