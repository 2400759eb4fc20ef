"""Time opreg, its peers and a plain copy on a GPU."""

import json
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import layer, report, rows
from benchmarks.measure import DEFAULT, measure
from opreg.core.errors import unknown
from opreg.tuning.profile import versions

SUITES = rows.SUITES | layer.SUITES


def main(
    suites: Annotated[list[str], typer.Argument(help=f"Any of {', '.join(SUITES)}.")],
    backend: Annotated[
        list[str] | None,
        typer.Option(help="Such as cuda or cuda/general. By default: opreg, the registry's choice; and triton."),
    ] = None,
    match: Annotated[str, typer.Option(help="Only the rows whose names hold this.")] = "",
    output: Annotated[Path, typer.Option(help="The folder for each suite's JSON and plot.")] = Path("build/benchmarks"),
) -> None:
    """Print each suite's times in microseconds. Exits with 1 if anyone's result is wrong."""
    if strangers := set(suites) - set(SUITES):
        sys.exit(unknown("suite", strangers.pop(), SUITES))
    if not torch.cuda.is_available():
        sys.exit("these benchmarks need a GPU; for the CPU, run `python -m benchmarks.cpu`")
    output.mkdir(parents=True, exist_ok=True)
    backends, card, missing, is_faulty = (
        backend or [DEFAULT, "triton"],
        torch.cuda.get_device_name(),
        dict[str, str](),
        False,
    )
    for suite in suites:
        results = [measure(row, backends, missing) for row in SUITES[suite] if match in row.name]
        facts = {"card": card, "versions": versions(), "missing": missing, "results": results}
        (output / f"{suite}.json").write_text(json.dumps(facts, indent=1))
        report.plot(results, backends[:2], f"{suite} on {card}", output / f"{suite}.png")
        print(f"{suite} on {card}\n\n{report.table(results, backends)}\n", flush=True)
        is_faulty |= any(result["faults"] for result in results)
    for peer, reason in missing.items():
        print(f"{peer} is missing, so the ratios leave it out: {reason}")
    sys.exit(is_faulty)


if __name__ == "__main__":
    typer.run(main)
