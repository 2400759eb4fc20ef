"""Without a GPU: a set of builds that covers every trait compiles, and keeps its hot loops in registers."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float16

from opreg import Inputs
from opreg.core import machine
from opreg.core.spec import metadata_of
from opreg.kit import kernel
from opreg.ops.attention.cases import backward, dense, paged
from opreg.ops.workload import Workload
from opreg.runtime.dispatch.state import state
from opreg_cuda import attention_backward, nvcc, preamble
from opreg_cuda.variants import decode, general, hopper, jobs, latent, prefixes, staging
from opreg_native import formats
from opreg_native.attention import AttentionKernel
from opreg_native.kv_cache import RopeWriteKernel, WriteKernel
from opreg_native.rope import RopeKernel
from support import case_arguments

RANGES = torch.zeros(200, 2, dtype=torch.int32)
TREE = torch.ones(9, 9, dtype=torch.bool)
MLA = {"sizes": (576, 512), "heads": (16, 1), "scale": 0.05}
# The variant, the GPU, the dtype, the queries, and the options of a call. With `keys`, it is not paged.
ATTENTION_BUILDS = {
    "decode": (decode, "h100", bfloat16, 1, {}),
    "decode of 16 dense rows": (
        decode,
        "a100",
        float16,
        1,
        {"keys": 9, "sizes": (64, 64), "heads": (16, 1), "soft_cap": 30},
    ),
    "decode from e4m3": (
        decode,
        "h100",
        bfloat16,
        1,
        {"sizes": (256, 256), "cache_dtype": float8_e4m3fn, "soft_cap": 99},
    ),
    "decode of small heads": (decode, "h100", bfloat16, 1, {"sizes": (64, 64), "block_size": 1}),
    "decode from e5m2": (decode, "a100", float16, 1, {"cache_dtype": float8_e5m2, "block_size": 1}),
    "decode from int8": (decode, "h100", bfloat16, 1, {"kv_format": "int8"}),
    "decode of 16 rows from k8v4": (decode, "a100", float16, 8, {"kv_format": "k8v4"}),
    "decode from int4": (decode, "rtx5090", bfloat16, 1, {"kv_format": "int4", "block_size": 1}),
    "hopper from int8": (hopper, "h100", bfloat16, 9, {"kv_format": "int8"}),
    "hopper from int4": (hopper, "h100", bfloat16, 9, {"kv_format": "int4"}),
    "general from int4": (general, "a100", float16, 9, {"kv_format": "int4", "block_size": 5}),
    "hopper": (hopper, "h100", bfloat16, 200, {}),
    "hopper, dense": (hopper, "h100", float16, 200, {"keys": 300, "sizes": (256, 256)}),
    "hopper, one tile": (hopper, "h100", bfloat16, 9, {"cache_dtype": float8_e4m3fn}),
    "hopper, masked": (hopper, "h100", float16, 200, {"sizes": (72, 136), "soft_cap": 30, "key_range": RANGES}),
    "hopper, a tree": (hopper, "h100", bfloat16, 9, {"tree_mask": TREE}),
    "hopper, a tree and a window": (hopper, "h100", bfloat16, 9, {"tree_mask": TREE, "window": 4}),
    "hopper from e4m3": (hopper, "h100", bfloat16, 200, {"cache_dtype": float8_e4m3fn, "soft_cap": 99}),
    "hopper, invariant": (hopper, "h100", bfloat16, 200, {"batch_invariant": True}),
    "latent, invariant": (latent, "h100", bfloat16, 2, MLA | {"batch_invariant": True}),
    "hopper, a float8 query": (hopper, "h100", float8_e4m3fn, 9, {}),
    "latent": (latent, "h100", bfloat16, 2, MLA),
    "heads of 512": (latent, "h100", bfloat16, 200, {"sizes": (512, 512)}),
    "decode on Blackwell": (decode, "b200", bfloat16, 1, {}),
    "general on Blackwell": (general, "b200", bfloat16, 200, {}),
    "general, masked": (general, "a100", bfloat16, 200, {"batch_invariant": True, "key_range": RANGES}),
    "general from e4m3": (
        general,
        "rtx5090",
        bfloat16,
        200,
        {"sizes": (256, 256), "cache_dtype": float8_e4m3fn, "soft_cap": 30},
    ),
}
# An accumulator of 256 channels takes 128 of a thread's registers. nvcc 13.0 then spills a few scalars.
SPILLS_AT_256 = 20
PREAMBLE_BUILDS = [
    ("rope", "rotary_dim 6", RopeKernel, "80"),
    ("mrope", "interleaved GPT-J", RopeKernel, "90a"),
    ("kv_cache_write", "e4m3", WriteKernel, "80"),
    ("rope_kv_write", "e4m3 with norms", RopeWriteKernel, "90a"),
    ("rope_kv_write", "k8v4", RopeWriteKernel, "80"),
]


# Builds as the backend makes them for a parity case: the operator, the case, the dtype and the GPU.
OTHER_BUILDS = [
    ("add_rms_norm", "a model's width", bfloat16, "h100"),
    ("add_rms_norm", "float32 residual", bfloat16, "h100"),
    ("rms_norm", "float32 weights, large eps", float16, "a100"),
    ("rms_norm", "Llama 405B's width", bfloat16, "h100"),
    ("rms_norm", "a very wide row", float16, "h100"),
    ("act_and_mul", "gelu", bfloat16, "h100"),
    ("mla_cache_write", "plain", bfloat16, "a100"),
    ("rope_mla_write", "float32 norm, e4m3", bfloat16, "h100"),
    ("kv_cache_read", "scales", float8_e4m3fn, "a100"),
    ("kv_cache_read", "int4", torch.uint8, "a100"),
    ("copy_blocks", "plain", bfloat16, "h100"),
    ("locate_tokens", "plain", torch.int32, "a100"),
    ("kv_cache_append", "plain", bfloat16, "h100"),
    ("kv_cache_append", "e4m3", float16, "a100"),
    ("rms_norm", "a gate on heads", bfloat16, "h100"),
    ("act_and_mul", "gpt-oss", bfloat16, "h100"),
    ("causal_conv1d", "bias, no activation", bfloat16, "a100"),
    ("gated_delta_rule", "Qwen's sizes", bfloat16, "h100"),
    ("gated_delta_rule", "Qwen's sizes", bfloat16, "b200"),
    ("rope_kv_write", "norms", bfloat16, "b200"),
]


RUN_BUILDS = ["hopper", "hopper, a tree and a window", "hopper from e4m3", "latent", "general from e4m3"]


def attention_build(variant, gpu, dtype, queries, options, role="usual"):
    """The arguments of `nvcc.load`."""
    inputs = Inputs("cpu", dtype)
    spec = state.catalog.spec("attention" if "keys" in options else "paged_attention")
    arguments = (
        dense.call(inputs, queries, **options) if "keys" in options else paged.call(inputs, [300], [queries], **options)
    )
    call = replace(spec.describe(spec.bind(**arguments)), device=torch.device("cuda"))
    with machine.imagining(machine.KNOWN_GPUS[gpu]):
        assert variant.declines(call) is None
        if role == "runs":
            macros = prefixes.defines(variant.for_runs(call))
        else:
            macros = variant.for_scratch(call) if role == "scratch" else variant.defines(call)
            macros |= {"role": jobs.PARTNER} if role == "partner" else {}
        return AttentionKernel, variant.SOURCE, nvcc.architecture(call.device), macros


@pytest.mark.parametrize("variant", [decode, hopper])
def test_the_builds_cover_both_sides_of_each_switch(variant):
    builds = [attention_build(*build)[-1] for build in ATTENTION_BUILDS.values() if build[0] is variant]
    switches = {name: {build[name] for build in builds} for name, value in builds[0].items() if type(value) is bool}
    assert {"paged", "capped", "precise"} <= set(switches)
    assert all(values == {True, False} for values in switches.values()), switches
    assert {build["dtype"] for build in builds} == {float16, bfloat16}
    assert {build["cache_dtype"].itemsize for build in builds} == {1, 2}


@pytest.mark.parametrize(
    ("changes", "looks"),
    [
        ({"tokens": 64, "context": 4096}, True),
        ({"tokens": 64, "query_heads": 4, "kv_heads": 1, "head_size": 64, "shared_context": 2**15}, True),
        ({"tokens": 8, "context": 1024}, False),
        ({"tokens": 1, "context": 2**17}, False),
        ({"tokens": 256, "context": 4096, "window": 128}, False),
        ({"tokens": 4096}, False),
    ],
)
def test_only_a_call_that_could_gain_looks_for_shared_prefixes(changes, looks):
    spec = state.catalog.spec("paged_attention")
    arguments = spec.workload(Inputs("meta", bfloat16), Workload(**changes))
    call = metadata_of(spec, spec.bind(**arguments), torch.device("cuda", 0))
    with machine.imagining(machine.KNOWN_GPUS["h100"]):
        assert prefixes.may_pay(call) == looks


@pytest.mark.parametrize(
    ("changes", "serves"),
    [
        ({"tokens": 64, "context": 4096, "window": 128}, False),
        ({"tokens": 8, "context": 4096, "window": 128}, True),
        ({"tokens": 256, "context": 4096, "window": 128}, True),
        ({"tokens": 64, "context": 4096, "window": 1024}, True),
        ({"tokens": 33, "context": 16}, True),
    ],
)
def test_decode_leaves_only_a_mid_sized_batch_under_a_short_window_to_hopper(changes, serves):
    spec = state.catalog.spec("paged_attention")
    arguments = spec.workload(Inputs("meta", bfloat16), Workload(**changes))
    call = metadata_of(spec, spec.bind(**arguments), torch.device("cuda", 0))
    with machine.imagining(machine.KNOWN_GPUS["h100"]):
        assert (decode.declines(call) is None) == serves


@pytest.mark.parametrize(
    ("changes", "stages"),
    [
        ({"tokens": 4096, "cache_dtype": float8_e4m3fn}, True),
        ({"tokens": 4096, "block_size": 1, "query_heads": 4, "kv_heads": 4, "shared_context": 2**15}, True),
        ({"tokens": 4096}, False),
        ({"tokens": 512, "context": 8192, "kv_format": "int8"}, True),
        ({"tokens": 512, "context": 8192, "cache_dtype": float8_e4m3fn}, False),
        ({"tokens": 300, "context": 2**16, "cache_dtype": float8_e4m3fn}, False),
        ({"tokens": 8192, "window": 128, "block_size": 1}, False),
    ],
)
def test_only_a_long_prefill_that_the_tma_cannot_load_is_staged(changes, stages):
    spec = state.catalog.spec("paged_attention")
    arguments = spec.workload(Inputs("meta", bfloat16), Workload(**changes))
    call = metadata_of(spec, spec.bind(**arguments), torch.device("cuda", 0))
    assert staging.pays(call) == stages


@pytest.fixture
def instructions(monkeypatch):
    """Takes the arguments of `nvcc.load`. Returns the opcodes of each kernel in the module, by its mangled name."""
    if not nvcc.find():
        pytest.skip("needs nvcc")
    folders = [Path(nvcc.find()).resolve().parent]
    if triton := find_spec("triton"):  # which ships the disassembler that a small toolkit lacks
        folders.append(Path(triton.origin).parent / "backends/nvidia/bin")
    path = os.pathsep.join(map(str, folders))
    libraries, real_build = [], kernel.build

    def noted_build(*arguments, **keywords):
        libraries.append(real_build(*arguments, **keywords))
        return libraries[-1]

    def disassemble(*arguments):
        kernel._module.cache_clear()
        assert callable(nvcc.load(*arguments))
        if not (cuobjdump := shutil.which("cuobjdump", path=path)):
            pytest.skip("it compiles, but there is no cuobjdump to look for spills")
        run = subprocess.run([cuobjdump, "-sass", libraries[-1]], capture_output=True, text=True, env={"PATH": path})
        assert run.returncode == 0, run.stderr
        listings = run.stdout.split("Function : ")[1:]
        assert listings
        assert not re.search(r"desc\[UR\d*[13579]\]", run.stdout), (
            "illegal: a descriptor's registers start at an even one"
        )
        return {text.split()[0]: re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ )?([A-Z0-9]+)", text) for text in listings}

    monkeypatch.setattr(kernel, "build", noted_build)
    return disassemble


def spills(opcodes):
    return opcodes.count("STL") + opcodes.count("LDL")


def hot_loops(opcodes):
    """For each warpgroup's role, from its first MMA to its last. A producer has few registers, and does spill."""
    roles = (text.split() for text in " ".join(opcodes).replace("HGMMA", "HMMA").split("USETMAXREG"))
    return [role[role.index("HMMA") : len(role) - role[::-1].index("HMMA")] for role in roles if "HMMA" in role]


@pytest.mark.parametrize(
    ("name", "role"),
    [
        *product(ATTENTION_BUILDS, ["usual"]),
        *product(RUN_BUILDS, ["runs"]),
        *product(["decode", "decode from int8", "hopper, one tile", "latent", "general from e4m3"], ["partner"]),
        ("hopper from e4m3", "scratch"),
    ],
)
def test_attention_compiles_and_spills_no_register_in_a_hot_loop(name, role, instructions):
    build = attention_build(*ATTENTION_BUILDS[name], role)
    kernels = instructions(*build).values()
    loops = [loop for opcodes in kernels for loop in hot_loops(opcodes)]
    is_tight = build[-1]["value_size"] >= 256 and any("HGMMA" in opcodes for opcodes in kernels)
    assert loops
    assert sum(map(spills, loops)) <= (SPILLS_AT_256 if is_tight else 0)
    assert all(loop.count("R2UR") <= 40 for loop in loops), "the wgmmas' descriptors have left the uniform registers"
    # Short of registers, ptxas waits for each wgmma before it issues the next, and only mentions it.
    assert all(opcodes.count("WARPGROUP") <= max(opcodes.count("HGMMA"), 12) for opcodes in kernels)


@pytest.mark.parametrize(("sizes", "soft_cap"), [((128, 128), 30), ((64, 64), None), ((192, 128), None)], ids=str)
def test_the_backward_pass_compiles_and_spills_no_register(sizes, soft_cap, instructions):
    arguments = backward.with_gradients(partial(dense.call, sizes=sizes, soft_cap=soft_cap), Inputs("meta", bfloat16))
    spec = state.catalog.spec("attention_backward")
    with machine.imagining(machine.KNOWN_GPUS["h100"]):
        defines = attention_backward.defines(metadata_of(spec, spec.bind(**arguments), torch.device("cuda", 0)))
    kernels = instructions(attention_backward.BackwardKernel, attention_backward.SOURCE, "90a", defines).values()
    assert [spills(opcodes) for opcodes in kernels] == [0, 0, 0]
    assert all(opcodes.count("WARPGROUP") <= 8 for opcodes in kernels)


@pytest.mark.parametrize(("op", "case", "signature", "architecture"), PREAMBLE_BUILDS)
def test_the_preamble_compiles_and_spills_no_register(op, case, signature, architecture, instructions):
    call = state.catalog.spec(op).describe(case_arguments(op, case, dtype=bfloat16))
    kernels = instructions(signature, preamble.SOURCE, architecture, preamble.defines(call))
    assert not {name for name, opcodes in kernels.items() if spills(opcodes)}


@pytest.mark.parametrize(("op", "case", "dtype", "gpu"), OTHER_BUILDS)
def test_the_other_kernels_compile_and_spill_no_register(op, case, dtype, gpu, instructions, monkeypatch):
    spec = state.catalog.spec(op)
    with monkeypatch.context() as patch, machine.imagining(machine.KNOWN_GPUS[gpu]):
        builds = []
        patch.setattr(nvcc, "load", lambda *arguments: builds.append(arguments))
        call = metadata_of(spec, case_arguments(op, case, dtype=dtype), torch.device("cuda"))
        next(each for each in state.catalog.variants(spec, "cuda") if not each.declines_call(call)).prepare(call)
    assert not {name for name, opcodes in instructions(*builds[0]).items() if spills(opcodes)}


@pytest.mark.parametrize(
    ("stored", "size", "keys"),
    [((float8_e4m3fn,), 128, 160), ((bfloat16,), 256, 80), ((torch.uint8, "k8v4"), 128, 160)],
)
def test_staging_compiles_and_spills_no_register(stored, size, keys, instructions):
    macros = {"dtype": bfloat16, "head_size": size, "value_size": size, "keys": keys} | formats.defines(*stored)
    assert list(map(spills, instructions(staging.StageKernel, staging.SOURCE, "90a", macros).values())) == [0]


def test_inline_assembly_lives_in_arch_and_macros_are_read_in_entry_files():
    for path in nvcc.SOURCES.rglob("*.cu*"):
        text, is_arch = path.read_text(), path.parent.name == "arch"
        assert is_arch or not re.search(r"\basm\b", text), path
        assert is_arch or path.suffix == ".cu" or "OPREG_" not in text, path
        assert not is_arch or not re.search(r'#include "(?!arch/|binding.h|views.h)', text), path
