"""Time opreg, its peers and a plain copy on a GPU."""

import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import attention, drawn, forests, formats, layer, masks, measure, mla, recurrent, report, rows
from opreg.core.errors import unknown
from opreg.tuning.profile import versions

WITH_TRITON = rows.SUITES | layer.SUITES | attention.COMMON_SUITES  # the others would compile it for most rows


def all_suites(seed: int) -> dict[str, list[rows.Row]]:
    seeded = {
        "drawn": drawn.rows(seed),
        "forests": forests.drawn(seed),
        "mla": mla.rows(seed),
        "masks": masks.rows(seed),
        "formats-drawn": formats.drawn_rows(seed),
        "recurrent": recurrent.ROWS,
        "recurrent-drawn": recurrent.drawn_rows(seed),
    }
    return WITH_TRITON | attention.WIDE_SUITES | forests.SUITES | {"formats": formats.rows()} | seeded


def main(
    suites: Annotated[list[str], typer.Argument(help=f"Any of {', '.join(all_suites(0))}.")],
    backend: Annotated[
        list[str] | None,
        typer.Option(
            help="Such as cuda or cuda/general. By default: opreg, the registry's choice; "
            f"and triton in {', '.join(WITH_TRITON)}."
        ),
    ] = None,
    match: Annotated[str, typer.Option(help="Only the rows whose names hold this.")] = "",
    seed: Annotated[int, typer.Option(help="Chooses the drawn rows, and MLA's ragged lengths.")] = 0,
    without: Annotated[list[str] | None, typer.Option(help="A peer to leave out, such as FlashInfer.")] = None,
    build: Annotated[
        str | None,
        typer.Option(metavar="K/N", help="Time nothing, but build the K-th of N shares of the rows, from 1/N to N/N."),
    ] = None,
    output: Annotated[Path, typer.Option(help="The folder for each suite's JSON and plot.")] = Path("build/benchmarks"),
) -> None:
    """Print each suite's times in microseconds. Exits with 1 if a result of ours is wrong."""
    known = all_suites(seed)
    if strangers := set(suites) - set(known):
        sys.exit(unknown("suite", strangers.pop(), known))
    peers = {peer for suite in known.values() for row in suite for peer in row.peers}
    if strangers := set(without or ()) - peers:
        sys.exit(unknown("peer", strangers.pop(), sorted(peers)))
    share = _share(build) if build else None
    if not torch.cuda.is_available():
        sys.exit("these benchmarks need a GPU; for the CPU, run `python -m benchmarks.cpu`")
    missing, is_faulty = dict.fromkeys(without or (), "--without names it"), False
    for suite in suites:
        backends = backend or [measure.DEFAULT, *["triton"] * (suite in WITH_TRITON)]
        chosen = [row for row in known[suite] if match in row.name]
        if share:
            for row in chosen[share]:
                measure.build(row, backends)
                torch.cuda.empty_cache()  # for the other processes that build
        else:
            results = _run(chosen, backends, missing, seed, output / suite)
            is_faulty |= report.has_own_fault(results)
    for peer, reason in missing.items():
        print(f"{peer} is missing, so the ratios leave it out: {reason}")
    sys.exit(is_faulty)


def _share(text: str) -> slice:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        sys.exit(f"--build is {text!r}, but must be K/N with K from 1 to N, such as 3/8")
    return slice(int(found[1]) - 1, None, int(found[2]))


def _run(chosen: list[rows.Row], backends: list[str], missing: dict[str, str], seed: int, path: Path) -> report.Results:
    """Measure and report one suite. The JSON is rewritten after each row, so a run that is cut short leaves it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    card = torch.cuda.get_device_name()
    results: report.Results = []
    facts = {"card": card, "versions": versions(), "seed": seed, "missing": missing, "results": results}
    for row in chosen:
        results.append(measure.measure(row, backends, missing))
        print(report.progress(results[-1]), file=sys.stderr, flush=True)
        path.with_suffix(".tmp").write_text(json.dumps(facts, indent=1))
        path.with_suffix(".tmp").replace(path.with_suffix(".json"))
    title = f"{path.name} on {card}"
    summaries = "\n".join(report.summary(results, backend) for backend in backends)
    print(f"{title}\n\n{report.table(results, backends)}\n\n{summaries}\n", flush=True)
    if find_spec("matplotlib"):
        report.plot(results, backends[:2], title, path.with_suffix(".png"))
    return results


if __name__ == "__main__":
    typer.run(main)
