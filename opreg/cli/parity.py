"""`opreg parity`."""

from collections import Counter
from itertools import groupby
from typing import Annotated

import typer

from opreg.cli import shared
from opreg.core.errors import NoBackendError
from opreg.parity.matrix import Cell, Outcome, cells

ROW = ("op", "backend", "device", "dtype")


@shared.taking(shared.setup)
def parity(
    op: shared.Ops = None,
    backend: shared.Backends = None,
    device: Annotated[list[str] | None, typer.Option(help="Only this device. By default all.")] = None,
    cases: Annotated[bool, typer.Option(help="Give each case a line of its own.")] = False,
    as_json: shared.Json = False,
) -> None:
    """Check every backend against the reference. Exits with 1 on a mismatch, and with 2 if nothing could be checked."""
    devices = [shared.device_with_values(name) for name in shared.lowered(device)]
    matrix = list(cells(shared.lowered(op), shared.lowered(backend), devices))
    results = [(cell, cell.run()) for cell in shared.progress(matrix, "checking")]
    failures = [(cell, outcome) for cell, outcome in results if outcome.status == "failed"]
    if as_json:
        shared.print_json(
            [dict(zip(ROW, cell.row, strict=True), case=cell.column, **vars(outcome)) for cell, outcome in results]
        )
    else:
        _print(results, cases)
    if not failures:
        _demand_checks(results, [*shared.lowered(op), *shared.lowered(backend), *map(str, devices)])
    raise typer.Exit(bool(failures))


def _demand_checks(results: list[tuple[Cell, Outcome]], named: list[str]) -> None:
    """Each operator, backend and device that the user named must have passed a cell, and so must the run."""
    for name in [*named, None]:
        outcomes = [outcome for cell, outcome in results if name is None or name in cell.row[:3]]
        if not any(outcome.status == "passed" for outcome in outcomes):
            cause = outcomes[0].reason if outcomes else "no backend implements what was named"
            raise NoBackendError(f"nothing was checked{f' for {name}' if name else ''}: {cause}")


def _print(results: list[tuple[Cell, Outcome]], cases: bool) -> None:
    lines = []
    for title, group in groupby(results, key=lambda result: (*result[0].row, *[result[0].column] * cases)):
        outcomes = [outcome for _, outcome in group]
        statuses = Counter(outcome.status.replace("failed", "FAILED") for outcome in outcomes)
        errors = [outcome.error for outcome in outcomes if outcome.status == "passed"]
        worst = "" if not errors else f"{max(errors):.1e}" if max(errors) else "same bits"
        reasons = dict.fromkeys(outcome.reason for outcome in outcomes if outcome.status == "declined")
        lines.append(
            [*title, ", ".join(f"{count} {status}" for status, count in statuses.items()), worst, "\n".join(reasons)]
        )
    shared.print_table([*ROW, *["case"] * cases, "result", "worst error", "why it declines"], lines)
    for cell, outcome in results:
        if outcome.status == "failed":
            print(f"FAILED {cell}: {outcome.reason}")
    totals = Counter(outcome.status for _, outcome in results)
    print(", ".join(f"{totals[status]} {status}" for status in ("passed", "declined", "failed")))
