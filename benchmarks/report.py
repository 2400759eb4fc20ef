"""A run's results as Markdown tables and as a plot."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import IO, Any, NamedTuple

Run = dict[str, Any]  # one suite's JSON
Result = dict[str, Any]  # one row of it
Results = list[Result]

DEFAULT = "opreg"  # the registry's own choice of a backend
COPY, MATMULS = "copy", "the matmuls"  # timed only for comparison, so they get no ratio


class Summary(NamedTuple):
    """Of the ratios of some rows."""

    rows: int
    mean: float
    worst: float


def baseline_of(backend: str) -> str:
    return f"{backend} baseline"


def ratio(result: Result, backend: str, peer: str = "") -> float | None:
    """The backend's time over `peer`'s. By default over the fastest peer's, or over its own baseline."""
    times = result["times"]
    rivals = [peer] if peer else [*result["peers"], baseline_of(backend)]
    fastest = min((times[rival] for rival in rivals if rival in times), default=None)
    return times[backend] / fastest if fastest and backend in times else None


def backends_of(results: Results) -> list[str]:
    """The entrants of ours that have a ratio in some row."""
    names = dict.fromkeys(name for result in results for name in result["times"])
    others = {COPY, MATMULS, *map(baseline_of, names), *(peer for result in results for peer in result["peers"])}
    return [name for name in names if name not in others and any(ratio(result, name) for result in results)]


def has_own_fault(results: Results) -> bool:
    """Whether a kernel of ours failed. A peer's fault is only reported."""
    return any(name not in result["peers"] for result in results for name in result["faults"])


def progress(result: Result) -> str:
    times = ", ".join(f"{name} {_figure(taken)}" for name, taken in result["times"].items())
    details = f" (on {result['served_by']}; took {result['seconds']:.1f} s)" if "served_by" in result else ""
    return f"{result['row']}: {times}{details}"


def summaries(run: Run, kind: str = "", peer: str = "", backend: str = DEFAULT) -> dict[int | None, Summary]:
    """For each seed, or for None if nothing is drawn. A row that is not drawn counts with every seed.

    kind: a regular expression for the rows' kinds. By default, all rows count.
    """
    rows = [result for result in run["results"] if re.fullmatch(kind or ".*", result.get("kind", ""))]
    ratios = [(result.get("seed"), value) for result in rows if (value := ratio(result, backend, peer))]
    seeds = sorted({seed for seed, _ in ratios if seed is not None}) or [None] * bool(ratios)
    by_seed = {seed: [value for own, value in ratios if own in (seed, None)] for seed in seeds}
    return {seed: Summary(len(values), geometric_mean(values), max(values)) for seed, values in by_seed.items()}


def tables(run: Run) -> str:
    """The rows; then, if some are drawn, a summary for each kind and seed."""
    found = [table(run["results"])] if run["results"] else []
    if any("seed" in result for result in run["results"]):
        found.append(_summary_table(run))
    return "\n\n".join(found)


def table(results: Results) -> str:
    names = dict.fromkeys(name for result in results for name in result["times"])
    columns = {"Row": [result["row"] for result in results]}
    columns["Seed"] = [str(result.get("seed", "")) for result in results]
    columns["MB"] = [_figure(result["bytes"] / 1e6) if "bytes" in result else "" for result in results]
    columns |= {name: [_figure(result["times"].get(name)) for result in results] for name in names}
    footer = [{"Row": "Geometric mean"}, {"Row": "Worst"}]
    for backend in backends_of(results):
        title, ratios = f"{backend} ratio", [ratio(result, backend) for result in results]
        columns[title] = [f"{value:.2f}" if value else "" for value in ratios]
        known = [value for value in ratios if value]
        footer[0][title], footer[1][title] = f"**{geometric_mean(known):.2f}**", f"**{max(known):.2f}**"
    columns["Remarks"] = [_remarks(result) for result in results]
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    lines: list[Sequence[str]] = list(zip(*columns.values(), strict=True))
    lines += [[line.get(title, "") for title in columns] for line in footer if len(line) > 1 and len(results) > 1]
    return markdown(list(columns), lines, left=("Row", "Remarks"))


def markdown(titles: Sequence[str], lines: Iterable[Sequence[str]], left: Sequence[str]) -> str:
    """A table whose columns are aligned right, except those that `left` names."""
    rule = ["---" if title in left else "--:" for title in titles]
    return "\n".join(f"| {' | '.join(line)} |" for line in (titles, rule, *lines))


def plot(run: Run, title: str, file: Path | IO[bytes]) -> None:
    """A line for each row or, where rows have kinds, for each kind."""
    from matplotlib.figure import Figure

    results = run["results"]
    lines = [result.get("kind") or result["row"] for result in results]
    count = max(len(set(lines)), 1)
    width = 6.5 + 0.08 * max(map(len, lines), default=0)  # inches, with room for the names
    figure = Figure(figsize=(width, 1.4 + 0.22 * count), layout="constrained")
    axes = figure.subplots()
    for backend, marker in zip(backends_of(results), "oxs^v", strict=False):
        values = [ratio(result, backend) or float("nan") for result in results]
        axes.plot(values, lines, marker, label=backend, alpha=0.7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlabel="time / fastest peer's time (less is better)", xlim=(0, None))
    axes.margins(y=0.5 / count)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="best")
    figure.savefig(file, dpi=90, format="png")


def _summary_table(run: Run) -> str:
    kinds = dict.fromkeys(["", *(result.get("kind", "") for result in run["results"])])
    lines = [
        [backend, kind or "all", "" if seed is None else str(seed), str(rows), f"{mean:.2f}", f"{worst:.2f}"]
        for backend in backends_of(run["results"])
        for kind in kinds
        for seed, (rows, mean, worst) in summaries(run, re.escape(kind), backend=backend).items()
    ]
    return markdown(["Backend", "Kind", "Seed", "Rows", "Geometric mean", "Worst"], lines, left=("Backend", "Kind"))


def _remarks(result: Result) -> str:
    faults = [f"{name}: {fault}" for name, fault in result.get("faults", {}).items()]
    text = "; ".join(filter(None, [*faults, result.get("remark")]))
    return " ".join(text.split()).replace("|", "\\|")


def _figure(value: float | None) -> str:
    return (
        "" if value is None else f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 1 else f"{value:.2f}"
    )
