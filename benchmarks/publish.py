"""The committed results, and all that is made from them: the manual's table of ratios and the site's page of rows."""

import io
import json
import re
import shutil
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

import opreg
from benchmarks import report

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PERFORMANCE = ROOT / "docs" / "performance.md"
README_PLOT = ROOT / "docs" / "forests.png"
TABLE = re.compile(r"^\| Work \| Against \|.*?(?=\n\n)", re.MULTILINE | re.DOTALL)  # in PERFORMANCE
FILE_LINK = re.compile(r"\[([^]]+)\]\(([\w.-]+)\.json\)")  # in the README of RESULTS
FEWEST_PLOTTED_ROWS = 4


class Line(NamedTuple):
    """Of the table of ratios. `kind`, `peer` and `backend` are those of `report.summaries`."""

    work: str
    against: str
    suite: str
    kind: str = ""
    peer: str = ""
    backend: str = report.DEFAULT


LINES = (
    Line("**In vLLM:** agents with one system prompt", "vLLM", "in_vllm-qwen3", "agents"),
    Line("RL rollouts", "vLLM", "in_vllm-qwen3", "rollouts"),
    Line("Requests that share nothing", "vLLM", "in_vllm-qwen3", "chat|one user|long"),
    Line("Long requests, `int8`", "vLLM's float8", "in_vllm-qwen3-caches", backend="opreg, int8_per_token_head"),
    Line("`k8v4`", "vLLM's float8", "in_vllm-qwen3-caches", backend="opreg, k8v4"),
    Line("`int4`", "vLLM's float8", "in_vllm-qwen3-caches", backend="opreg, int4_per_token_head"),
    Line("**In transformers:** Llama's prefill", "The fastest `sdpa`", "generate-llama", "prefill"),
    Line("Llama's `generate`", "The fastest `sdpa`", "generate-llama", "generate"),
    Line("Gemma-2's prefill", "`eager`", "model"),
    Line("Qwen3.5's prefill", "transformers alone", "generate-qwen3_5_text", "prefill"),
    Line("**Attention:** drawn shared prefixes", "FA3", "forests", peer="FA3"),
    Line("The same", "FA3 or its cascade", "forests"),
    Line("Other drawn steps", "FA3", "drawn"),
    Line("The same on `triton`", "FA3", "drawn-triton", backend="triton"),
    Line("Real models' shapes", "FA3, FlashInfer, cuDNN, FA2", "models"),
    Line("Their long, unpaged prompts", "FA2", "models", peer="FA2"),
    Line("Heads of 512", "vLLM's Triton", "wide-heads"),
    Line("MLA", "FA3, FlashMLA, cuDNN", "mla", "decode|ragged|other shapes|prefill"),
    Line("`batch_invariant`", "Our default", "masks", "batch_invariant"),
    Line("Forward plus backward", "cuDNN, FA2, FlexAttention", "backward"),
    Line("**Small caches:** long decode, `int8`", "FA3's bfloat16", "formats", "int8 long decode"),
    Line("`k8v4`", "FA3's bfloat16", "formats", "k8v4 long decode"),
    Line("`int4`", "FA3's bfloat16", "formats", "int4 long decode"),
    Line("Drawn decodes", "Our bfloat16", "formats-drawn", ".* decode"),
    Line("Drawn draft tokens", "Our bfloat16", "formats-drawn", ".* verify"),
    Line("Prompts and chunks", "Our bfloat16", "formats", ".* (prefill|chunk|mixed)"),
    Line("Writes", "Our bfloat16", "formats", ".*_write"),
    Line("**Other operators:** RoPE, cache writes", "SGLang, FlashInfer, vLLM", "preamble"),
    Line("Norms, SwiGLU, MLA's writes", "Those, `torch.compile`", "layer"),
    Line("Norms and RoPE after a matmul", "Those, `torch.compile`", "after-a-product"),
    Line("Delta rule, convolution", "SGLang, FlashInfer, vLLM, FLA", "recurrent"),
    Line("**CPU:** attention's prefill", "torch's SDPA", "cpu-prefill"),
)


def load(suite: str) -> report.Run:
    run: report.Run = json.loads((RESULTS / f"{suite}.json").read_text(encoding="utf-8"))
    return run


def ratio_table() -> str:
    """With several seeds, the mean is a range over them, and the worst row is that of any."""
    lines = []
    for work, against, suite, kind, peer, backend in LINES:
        run = load(suite)
        found = report.summaries(run, kind, peer, backend)
        if not found:
            raise ValueError(f"{suite}.json has no ratio for {work!r}: publish a run of the whole suite")
        means = sorted(each.mean for each in found.values())
        mean = " to ".join(dict.fromkeys(f"{value:.2f}" for value in (means[0], means[-1])))
        worst = f"{max(each.worst for each in found.values()):.2f}"
        seeds = ", ".join(str(seed) for seed in found if seed is not None)
        card = re.sub(r"^(NVIDIA|AMD) (\w+).*", r"\2", run["card"])
        if (version := run["versions"]["opreg"]) != opreg.__version__:
            card += f", {version}"
        note = f" (seed{'s' * (len(found) > 1)} {seeds})" if seeds else ""
        lines.append([work + note, against, mean, worst, card])
    return report.markdown(["Work", "Against", "Mean", "Worst", "On"], lines, left=("Work", "Against", "On"))


def site() -> tuple[str, dict[str, bytes]]:
    """The README of the results, with each file's tables after the section that links to it; and the plots, by path."""
    parts, plots = [], dict[str, bytes]()
    for section in re.split(r"\n(?=## )", (RESULTS / "README.md").read_text(encoding="utf-8")):
        parts.append(FILE_LINK.sub(r"\1", section))
        for _, suite in FILE_LINK.findall(section):
            run = load(suite)
            parts += [f"### `{suite}`", _provenance(run), run.get("note", ""), report.tables(run)]
            if len(run["results"]) >= FEWEST_PLOTTED_ROWS and report.backends_of(run["results"]):
                report.plot(run, f"{suite} on {run['card']}", picture := io.BytesIO())
                plots[path := f"plots/{suite}.png"] = picture.getvalue()
                parts.append(f"![Ratios for {suite}]({path})")
    return "\n\n".join(filter(None, parts)), plots


def _provenance(run: report.Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    text = f"`{run['command']}` on {run['card']}, with {versions}. Times are in {run['unit']}."
    return text + (f" Left out: {', '.join(run['missing'])}." if run.get("missing") else "")


def main(
    files: Annotated[
        list[Path] | None, typer.Argument(exists=True, dir_okay=False, help="Such as build/benchmarks/drawn.json.")
    ] = None,
) -> None:
    """Replace the committed results of these suites, and rewrite the manual's table and the README's plot."""
    for file in files or ():
        shutil.copyfile(file, RESULTS / file.name)
        if file.stem == README_PLOT.stem:
            run = load(file.stem)
            report.plot(run, f"Shared prefixes on {run['card']}", README_PLOT)
    table, page = ratio_table(), PERFORMANCE.read_text(encoding="utf-8")
    PERFORMANCE.write_text(TABLE.sub(lambda _: table, page), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
