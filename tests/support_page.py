"""The last section of docs/backends.md, from the backends' own claims. Run as a script, it rewrites that section."""

from contextlib import nullcontext
from functools import partial

import torch

from opreg import Inputs
from opreg.core import machine
from opreg.core.spec import metadata_of
from opreg.ops.attention.cases import backward, dense, paged
from opreg.runtime.dispatch.state import state
from support import ROOT

PAGE = ROOT / "docs" / "backends.md"
GPUS = {"a100": "A100", "l40s": "L40S", "h100": "H100", "b200": "B200", "rtx5090": "RTX 5090", "mi300x": "MI300X"}
NOT_ON_AMD = ("cuda", "flashinfer", "sdpa")
HEADING = "## What runs where\n"
INTRODUCTION = """
A cell names the backend that serves, and then the one that would without it, unless that is `torch`.
It assumes that all are installed. Calls are in bfloat16, with 32 query heads and 8 KV heads of 128.
For a call of your own, use `opreg explain --gpu`.
"""


def step(inputs, queries=1, heads=(32, 8), **options):
    return paged.call(inputs, [4096] * 8, [queries] * 8, heads, hints=True, **options)


def with_option(name, *shape, dtype):
    return lambda inputs: step(inputs, 4) | {name: inputs.empty(*shape, dtype=dtype)}


def latent(inputs):
    arguments = step(inputs, heads=(128, 1), sizes=(576, 1), scale=0.05)
    return arguments | {"value_cache": arguments["key_cache"][..., :512]}


def float8_query(inputs):
    arguments = step(inputs, 512, cache_dtype=torch.float8_e4m3fn)
    return arguments | {"query": arguments["query"].to(torch.float8_e4m3fn)}


def gradients(**options):
    return partial(backward.with_gradients, partial(dense.call, queries=512, keys=512, causal=True, **options))


STEPS = {
    "Decode": step,
    "4 draft tokens": partial(step, queries=4),
    "Prefill": partial(step, queries=512),
    "Prefill in float32": lambda inputs: step(Inputs("meta", torch.float32), 512),
    "Soft cap and window": partial(step, queries=512, soft_cap=50.0, window=1024),
    "Sinks": partial(step, queries=512, sinks=True),
    "Head size 80": partial(step, queries=512, sizes=(80, 80)),
    "Head size 512": partial(step, sizes=(512, 512), heads=(8, 4)),
    "Blocks of 1 token": partial(step, queries=512, block_size=1),
    "e4m3 cache": partial(step, queries=512, cache_dtype=torch.float8_e4m3fn),
    "e5m2 cache": partial(step, queries=512, cache_dtype=torch.float8_e5m2),
    "`kv_format`, decode": partial(step, kv_format="k8v4"),
    "`kv_format`, prefill": partial(step, queries=512, kv_format="k8v4"),
    "`kv_format`, head size 512": partial(step, sizes=(512, 512), heads=(8, 4), kv_format="k8v4"),
    "e4m3 query": float8_query,
    "MLA decode": latent,
    "`key_range`": with_option("key_range", 32, 2, dtype=torch.int32),
    "`tree_mask`": with_option("tree_mask", 32, 4, dtype=torch.bool),
    "`alibi_slopes`": with_option("alibi_slopes", 32, dtype=torch.float32),
    "`batch_invariant`": partial(step, batch_invariant=True),
}
OTHERS = (
    "causal_conv1d",
    "gated_delta_rule",
    "merge_attention",
    "rms_norm_backward",
    "act_and_mul_backward",
    "locate_tokens",
)
GRADIENTS = {
    "Head size 128": gradients(),
    "Soft cap, window and sinks": gradients(soft_cap=50.0, window=128, sinks=True),
    "Head size 256": gradients(sizes=(256, 256)),
    "`key_range`": lambda inputs: gradients()(inputs) | {"key_range": inputs.empty(512, 2, dtype=torch.int32)},
}


def takers(spec, arguments, gpu):
    device = torch.device("cuda:0" if gpu else "cpu")
    call = metadata_of(spec, arguments, device)
    left_out = NOT_ON_AMD if gpu == "mi300x" else () if gpu else ("triton",)  # whose interpreter is only for tests
    with machine.imagining(machine.KNOWN_GPUS[gpu]) if gpu else nullcontext():
        names = {}
        for candidate in state.selector(spec).order(state.policy().built_in(), call):
            each = candidate.implementation
            if (
                each
                and each.backend not in left_out
                and not (each.declines_all(device, call.dtype) or each.declines_call(call))
            ):
                names.setdefault(each.backend, each.name)
    *others, last = names.values()
    assert last == "torch"
    return ", ".join(others[:2]) or "torch"


def table(title, calls):
    """GPUs that agree in every row share a column."""
    bound = [(spec, spec.bind(**make(Inputs("meta", torch.bfloat16)))) for spec, make in calls.values()]
    columns = {}
    for gpu, name in (GPUS | {None: "CPU"}).items():
        columns.setdefault(tuple(takers(*call, gpu) for call in bound), []).append(name)
    rows = [
        ["Call", *map(", ".join, columns.values())],
        ["---"] * (len(columns) + 1),
        *zip(calls, *columns, strict=True),
    ]
    return f"\n### {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def text():
    specs = {name: spec for name, spec in state.catalog.specs().items() if state.catalog.is_built_in(spec)}
    others = {f"`{name}`": (specs[name], specs[name].cases[0].make) for name in OTHERS}
    others["Other norms, rotations, writes and copies"] = specs["rope_kv_write"], specs["rope_kv_write"].cases[0].make
    rest = {name for name in specs if "attention" not in name} - set(OTHERS)
    calls = [
        (specs[name], specs[name].bind(**specs[name].cases[0].make(Inputs("meta", torch.bfloat16)))) for name in rest
    ]
    assert len({tuple(takers(*call, gpu) for gpu in [*GPUS, None]) for call in calls}) == 1, "give it a row of its own"
    steps = {name: (specs["paged_attention"], make) for name, make in STEPS.items()}
    steps["A prompt by `attention`"] = specs["attention"], partial(dense.call, queries=512, keys=512, causal=True)
    return (
        PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
        + HEADING
        + INTRODUCTION
        + table("Attention", steps)
        + table("`attention_backward`", {name: (specs["attention_backward"], make) for name, make in GRADIENTS.items()})
        + table("The other operators", others)
    )


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
