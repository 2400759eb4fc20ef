"""Time opreg, its peers and a plain copy on a GPU."""

import re
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import attention, drawn, forests, formats, layer, masks, measure, mla, recurrent, report, rows
from benchmarks.record import OUTPUT, Record
from opreg.core.errors import unknown

WITH_TRITON = rows.SUITES | layer.SUITES | attention.COMMON_SUITES  # the others would compile it for most rows
SEEDS = (0, 1, 2)  # several, since the kernels' constants may fit the rows of one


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


def rows_of(suite: str, seeds: Sequence[int]) -> list[tuple[int | None, rows.Row]]:
    """Each seed's drawn rows with that seed. A row that no seed changes comes once, with None."""
    by_seed = {seed: all_suites(seed)[suite] for seed in seeds}
    first, other = by_seed[seeds[0]], all_suites(seeds[0] + 1)[suite]
    fixed = {row.name for row in first} & {row.name for row in other}
    varying = [(seed, row) for seed, own in by_seed.items() for row in own if row.name not in fixed]
    return [*((None, row) for row in first if row.name in fixed), *varying]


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
    seed: Annotated[
        list[int] | None,
        typer.Option(help=f"Chooses the drawn rows. Repeat it for several; by default {SEEDS}."),
    ] = None,
    without: Annotated[list[str] | None, typer.Option(help="A peer to leave out, such as FlashInfer.")] = None,
    build: Annotated[
        str | None,
        typer.Option(metavar="K/N", help="Time nothing, but build the K-th of N shares of the rows, from 1/N to N/N."),
    ] = None,
    output: Annotated[Path, typer.Option(help="The folder for each suite's JSON and plot.")] = OUTPUT,
) -> None:
    """Print each suite's times in microseconds. Exits with 1 if a result of ours is wrong."""
    known = all_suites(0)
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
        backends = backend or [report.DEFAULT, *["triton"] * (suite in WITH_TRITON)]
        chosen = [(own, row) for own, row in rows_of(suite, seed or SEEDS) if match in row.name]
        if share:
            for _, row in chosen[share]:
                measure.build(row, backends)
                torch.cuda.empty_cache()  # for the other processes that build
        else:
            forced = [name.rpartition("/")[2] for name in backend or () if name != report.DEFAULT]
            record = Record("-".join([suite, *forced]), rows.DEVICE, folder=output, missing=missing)
            for own, row in chosen:
                record.append(measure.measure(row, backends, missing) | ({} if own is None else {"seed": own}))
            record.show()
            if record.results and find_spec("matplotlib"):
                report.plot(record.run, record.title, record.path.with_suffix(".png"))
            is_faulty |= report.has_own_fault(record.results)
    for peer, reason in missing.items():
        print(f"{peer} is missing, so the ratios leave it out: {reason}")
    sys.exit(is_faulty)


def _share(text: str) -> slice:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        sys.exit(f"--build is {text!r}, but must be K/N with K from 1 to N, such as 3/8")
    return slice(int(found[1]) - 1, None, int(found[2]))


if __name__ == "__main__":
    typer.run(main)
