"""Results as a Markdown table and as a plot."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

Results = list[dict[str, Any]]


def baseline_of(backend: str) -> str:
    return f"{backend} baseline"


def ratio(result: dict[str, Any], backend: str) -> float | None:
    """The backend's time over the fastest peer's or, in a row with a baseline, over its own on that."""
    times = result["times"]
    fastest = min((times[rival] for rival in (*result["peers"], baseline_of(backend)) if rival in times), default=None)
    return times[backend] / fastest if fastest and backend in times else None


def has_own_fault(results: Results) -> bool:
    """Whether a kernel of ours failed. A peer's fault is only reported."""
    return any(name not in result["peers"] for result in results for name in result["faults"])


def progress(result: dict[str, Any]) -> str:
    times = ", ".join(f"{name} {_figure(taken)}" for name, taken in result["times"].items())
    return f"{result['row']}: {times} (on {result['served_by']}; took {result['seconds']:.1f} s)"


def summary(results: Results, backend: str) -> str:
    """The geometric mean and the worst ratio: of all rows, then of each kind."""
    kinds = {"all": results}
    for result in results:
        if result["kind"]:
            kinds.setdefault(result["kind"], []).append(result)
    lines = []
    for kind, rows in kinds.items():
        ratios = {result["row"]: value for result in rows if (value := ratio(result, backend))}
        line = f"{backend}, {kind}: {len(ratios)} of {len(rows)} rows have a ratio"
        if ratios:
            worst = max(ratios, key=ratios.__getitem__)
            line += f"; geometric mean {geometric_mean(ratios.values()):.2f}, worst {ratios[worst]:.2f} ({worst})"
        lines.append(line)
    return "\n".join(lines)


def table(results: Results, backends: list[str]) -> str:
    columns = list(dict.fromkeys(name for result in results for name in result["times"]))
    lines = [["Row", "MB", *columns, *(f"{backend} ratio" for backend in backends)]]
    lines.append(["---", *["--:"] * (len(lines[0]) - 1)])
    for result in results:
        times = [_figure(result["times"].get(name)) for name in columns]
        ratios = [f"{value:.2f}" if (value := ratio(result, backend)) else "" for backend in backends]
        lines.append([result["row"], _figure(result["bytes"] / 1e6), *times, *ratios])
    known = [[value for result in results if (value := ratio(result, backend))] for backend in backends]
    for title, statistic in (("Geometric mean", geometric_mean), ("Worst", max)):
        figures = [f"**{statistic(values):.2f}**" if values else "" for values in known]
        lines.append([title, *[""] * (len(columns) + 1), *figures])
    if any(result.get("faults") for result in results):
        for line, cell in zip(lines, ["Faults", "---", *map(_faults, results), "", ""], strict=True):
            line.append(cell)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results: Results, backends: list[str], title: str, path: Path) -> None:
    """A line for each row or, where rows have kinds, for each kind."""
    from matplotlib.figure import Figure

    lines = [result["kind"] or result["row"] for result in results]
    width = 6.5 + 0.08 * max(map(len, lines), default=0)  # inches, with room for the names
    figure = Figure(figsize=(width, 1.4 + 0.22 * len(set(lines))), layout="constrained")
    axes = figure.subplots()
    for backend, marker in zip(backends, "oxs^v", strict=False):
        values = [ratio(result, backend) or float("nan") for result in results]
        axes.plot(values, lines, marker, label=backend, alpha=0.7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlabel="time / fastest peer's time (less is better)", xlim=(0, None))
    axes.margins(y=0.5 / max(len(set(lines)), 1))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=90)


def _faults(result: dict[str, Any]) -> str:
    text = "; ".join(f"{name}: {fault}" for name, fault in result["faults"].items())
    return " ".join(text.split()).replace("|", "\\|")


def _figure(value: float | None) -> str:
    return (
        "" if value is None else f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 1 else f"{value:.2f}"
    )
