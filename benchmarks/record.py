"""A run's results as JSON, one file a suite. benchmarks/results/README.md describes the fields."""

import json
import shlex
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from opreg.core import machine
from opreg.tuning.profile import versions

OUTPUT = Path("build/benchmarks")
PEER_PACKAGES = ("vllm", "sglang", "transformers", "liger-kernel")  # those that no backend reports


class Record:
    """The file is rewritten after each row, so a run that is cut short leaves the rows that it finished."""

    def __init__(
        self, suite: str, device: str | torch.device, unit: str = "µs", folder: Path | None = None, **facts: Any
    ) -> None:
        self.path = (folder or OUTPUT) / f"{suite}.json"
        self.results: report.Results = []
        self.run: report.Run = {"card": machine.hardware(torch.device(device)), "versions": _versions()}
        self.run |= {"command": _command(), "unit": unit, **facts, "results": self.results}
        self.title = f"{suite} on {self.run['card']}"

    def add(self, row: str, times: Mapping[str, float], peers: Iterable[str], **fields: Any) -> None:
        self.append({"row": row, "peers": list(peers), "times": dict(times), **fields})

    def append(self, result: report.Result) -> None:
        self.results.append(result)
        print(report.progress(result), file=sys.stderr, flush=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".tmp")
        draft.write_text(json.dumps(self.run, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        draft.replace(self.path)

    def show(self) -> None:
        print(f"{self.title}; times in {self.run['unit']}\n\n{report.tables(self.run)}\n", flush=True)


def _versions() -> dict[str, str]:
    found = versions()
    for package in PEER_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _command() -> str:
    module = Path(sys.argv[0]).stem
    return shlex.join(["python", "-m", f"benchmarks.{module}".removesuffix(".__main__"), *sys.argv[1:]])
