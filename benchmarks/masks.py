"""What an option costs: each row is timed against the same backend's call without it."""

from dataclasses import replace
from typing import Any

import torch

from benchmarks import drawn
from benchmarks.architectures import MODELS
from benchmarks.attention import DECODE, MIXED, PREFILL
from benchmarks.rows import DEVICE, Row
from benchmarks.steps import Lengths, Step, even, label
from opreg import Inputs
from opreg.core.spec import Arguments
from opreg.ops.attention.cases import paged

TREES = (
    ("llama3-8b", even(1, 32768, 8)),
    ("llama3-8b", even(64, 4096, 4)),
    ("llama3-8b", even(64, 4096, 8)),
    ("llama3-8b", even(16, 1024, 16)),
    ("llama3-8b", even(4, 8192, 64)),
    ("llama3-70b", even(8, 16384, 8)),
)
WINDOWED_TREES = (("gemma3-27b local", even(64, 4096, 8)), ("gpt-oss window", even(4, 8192, 64)))
RANGES = (
    *(("llama3-8b", lengths) for lengths in (DECODE, even(64, 4096, 4), even(1, 32768, 512), PREFILL, MIXED)),
    *((model, lengths) for model in ("gemma3-27b local", "gpt-oss window") for lengths in (DECODE, PREFILL)),
)


def _binary_trees(step: Step) -> Arguments:
    """Each sequence's draft tokens form a binary tree, in which a token sees itself and its ancestors."""
    return {"tree_mask": paged.binary_trees(Inputs(DEVICE, torch.bool), [each.queries for each in step.lengths])}


def _as_ranges(step: Step) -> Arguments:
    """The causal mask and the model's window, said with `key_range` alone."""
    ends = torch.cat([torch.arange(keys - queries, keys, dtype=torch.int32) + 1 for queries, keys in step.lengths])
    starts = (ends - step.model.window).clamp(min=0) if step.model.window else torch.zeros_like(ends)
    return {"key_range": torch.stack([starts, ends], dim=1).to(DEVICE), "causal": False, "window": None}


def _invariant(step: Step) -> Arguments:
    return {"batch_invariant": True}


def _against(baseline: dict[str, Any], option: str, name: str, step: Step) -> Row:
    return replace(step.row(f"{option} {name}", peers={}, kind=option), baseline=lambda a: baseline)


def _tree(model: str, lengths: tuple[Lengths, ...], kind: str = "tree_mask") -> Row:
    step = Step(MODELS[model], lengths, options=_binary_trees)
    return _against({"tree_mask": None}, kind, f"{model} {label(lengths)}", step)


def _range(model: str, lengths: tuple[Lengths, ...]) -> Row:
    step = Step(MODELS[model], lengths, options=_as_ranges)
    baseline = {"key_range": None, "causal": True, "window": step.model.window}
    return _against(baseline, "key_range", f"{model} T={step.tokens} {label(lengths)}", step)


def rows(seed: int) -> list[Row]:
    return [
        *(_tree(*each) for each in TREES),
        *(_tree(*each, kind="tree_mask, window") for each in WINDOWED_TREES),
        *(_range(*each) for each in RANGES),
        *(
            _against({"batch_invariant": False}, "batch_invariant", name, replace(step, options=_invariant))
            for name, _, step in drawn.steps(seed)
        ),
    ]
