"""`opreg warmup --gpu` asks for every module that a step of any size needs. Nothing is compiled here."""

from itertools import product

import pytest
import torch

from opreg import Inputs, kit
from opreg.core import machine
from opreg.core.spec import metadata_of
from opreg.ops.attention.cases import dense, paged
from opreg.runtime.dispatch.state import state
from opreg_cuda import nvcc

GPU, INPUTS = torch.device("cuda", 0), Inputs("meta", torch.bfloat16)
STEPS = [[q] * b for b, q in product((1, 4, 100), (1, 2, 3, 5, 17, 40))]
STEPS += [[200], [700], [5000], [900] + [1] * 50, [5000, 1, 1, 1, 1]]
STORAGES = {
    "bfloat16": ({}, []),
    "float8": ({"cache_dtype": torch.float8_e4m3fn}, ["--cache-dtype", "float8_e4m3fn"]),
    "k8v4": ({"kv_format": "k8v4"}, ["--kv-format", "k8v4"]),
    "invariant": ({"batch_invariant": True}, ["--also", "batch-invariant"]),
}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("heads", [(32, 8, 128), (32, 32, 128), (28, 4, 128), (4, 1, 64), (16, 2, 256)], ids=str)
@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_attention_at_any_size_was_built(gpu, heads, storage, opreg_command, monkeypatch):
    builds, (options, flags) = set(), STORAGES[storage]
    monkeypatch.setattr(nvcc, "load", lambda _, *build: builds.add(repr(build)))
    monkeypatch.setattr(nvcc, "toolchain", lambda architecture: kit.Toolchain(("nvcc",), ""))
    sizes = [word for pair in zip(("--query-heads", "--kv-heads", "--head-size"), heads, strict=True) for word in pair]
    assert opreg_command("warmup", "--gpu", gpu, "--op", "attention,paged_attention", *sizes, *flags).status == 0
    warmed, shape = builds.copy(), {"heads": heads[:2], "sizes": (heads[2],) * 2}
    builds.clear()
    for q_lens, keys in product(STEPS, (300, 60_000)):
        keys = max(keys, *q_lens)
        calls = {
            "paged_attention": paged.call(INPUTS, [keys] * len(q_lens), q_lens, hints=True, **shape, **options),
            "attention": dense.call(INPUTS, q_lens[0], keys, batch=[len(q_lens)], causal=True, **shape),
        }
        for op, arguments in calls.items():
            spec = state.catalog.spec(op)
            call = metadata_of(spec, spec.bind(**arguments), GPU)
            with machine.imagining(machine.KNOWN_GPUS[gpu]):
                state.selector(spec, "cuda").demand(state.policy(), call).bind(call)
    assert builds and builds <= warmed


def test_without_a_compiler_it_fails_and_says_how_to_get_one(opreg_command, monkeypatch, tmp_path):
    monkeypatch.setattr(nvcc, "installed", list)
    monkeypatch.setenv("OPREG_CACHE_DIR", str(tmp_path))
    run = opreg_command("warmup", "--gpu", "h100", "--op", "rope")
    assert (run.status, "cannot build rope: nvcc not found" in run.err) == (2, True)
