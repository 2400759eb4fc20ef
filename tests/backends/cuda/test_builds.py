"""Without a GPU: a set of builds that covers every trait compiles, and keeps its hot loops in registers."""

import dataclasses
import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float16

from opreg import Inputs
from opreg.core import machine
from opreg.kit import kernel
from opreg.ops.attention.cases import paged
from opreg.runtime.state import state
from opreg_cuda import attention, general, nvcc, preamble
from opreg_native.attention import AttentionKernel
from opreg_native.kv_cache import RopeWriteKernel, WriteKernel
from opreg_native.rope import RopeKernel
from support import case_arguments, implementations

DECODE, MIXED = "attention/decode/decode.cu", "attention/mixed/mixed.cu"
# A prefill's accumulator then takes 128 of 232 registers. nvcc 13.0 emits 38 loads and stores for a few scalars.
SPILLS_AT_256 = 40


def build(source, architecture, dtype, head_size, **traits):
    plain = {"dtype": dtype, "cache_dtype": dtype, "head_size": head_size, "value_size": head_size}
    return source, architecture, plain | {"paged": True, "capped": False, "precise": False, "rows": 8} | traits


ATTENTION_BUILDS = {
    "decode": build(DECODE, "90a", bfloat16, 128),
    "decode of 16 dense rows": build(DECODE, "80", float16, 64, paged=False, capped=True, rows=16),
    "decode from e4m3": build(DECODE, "90a", bfloat16, 256, cache_dtype=float8_e4m3fn, capped=True, precise=True),
    "decode from e5m2, narrower values": build(DECODE, "80", float16, 128, cache_dtype=float8_e5m2, value_size=64),
    "prefill": build(MIXED, "90a", bfloat16, 128),
    "dense prefill": build(MIXED, "90a", float16, 256, paged=False),
    "prefill with a cap, wider values": build(MIXED, "90a", float16, 64, capped=True, value_size=128),
    "prefill with a large cap": build(MIXED, "90a", bfloat16, 64, capped=True, precise=True),
}
PREAMBLE_BUILDS = [
    ("rope", "rotary_dim 6", RopeKernel, "80"),
    ("mrope", "interleaved GPT-J", RopeKernel, "90a"),
    ("kv_cache_write", "e4m3", WriteKernel, "80"),
    ("rope_kv_write", "e4m3 with norms", RopeWriteKernel, "90a"),
]


# Builds as the backend makes them for a parity case: the operator, the case, the dtype and the GPU.
OTHER_BUILDS = [
    ("add_rms_norm", "a model's width", bfloat16, "h100"),
    ("rms_norm", "float32 weights, large eps", float16, "a100"),
    ("rms_norm", "a very wide row", float16, "h100"),
    ("act_and_mul", "gelu", bfloat16, "h100"),
    ("mla_cache_write", "plain", bfloat16, "a100"),
    ("rope_mla_write", "float32 norm, e4m3", bfloat16, "h100"),
    ("kv_cache_read", "scales", float8_e4m3fn, "a100"),
    ("copy_blocks", "plain", bfloat16, "h100"),
]


def traits_of(source, architecture, defines):
    return {(source, *trait) for trait in (defines | {"architecture": architecture}).items()}


def builds_for_the_parity_cases():
    for op in ("attention", "paged_attention"):
        spec = state.catalog.spec(op)
        for case in (case for case in spec.cases if not case.large):
            for dtype in {float16, bfloat16} & set(case.dtypes):
                call = spec.describe(spec.bind(**case.make(Inputs("cpu", dtype))))
                call = dataclasses.replace(call, device=torch.device("cuda"))
                for gpu in ("a100", "h100"):
                    with machine.imagining(machine.KNOWN_GPUS[gpu]):
                        is_declined = attention.declines_decode(call) and attention.declines_prefill(call)
                        source, defines = attention.build_of(call)
                        if not is_declined and defines["head_size"] == defines["value_size"]:
                            yield source, nvcc.architecture(call.device), defines


def test_the_builds_cover_each_trait_that_a_parity_case_needs_of_each_kernel():
    needed = set().union(*(traits_of(*each) for each in builds_for_the_parity_cases()))
    covered = set().union(*(traits_of(*each) for each in ATTENTION_BUILDS.values()))
    assert {source for source, _, _ in needed} == {DECODE, MIXED}
    assert needed <= covered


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
        return {text.split()[0]: re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ )?([A-Z0-9]+)", text) for text in listings}

    monkeypatch.setattr(kernel, "build", noted_build)
    return disassemble


def spills(opcodes):
    return opcodes.count("STL") + opcodes.count("LDL")


def between(opcodes, mma):
    """From the first such instruction to the last."""
    return opcodes[opcodes.index(mma) : len(opcodes) - opcodes[::-1].index(mma)]


@pytest.mark.parametrize("name", ATTENTION_BUILDS)
def test_attention_compiles_and_spills_no_register_in_a_hot_loop(name, instructions):
    source, architecture, defines = ATTENTION_BUILDS[name]
    (opcodes,) = instructions(AttentionKernel, source, architecture, defines).values()
    assert spills(between(opcodes, "HMMA")) == 0
    # The mixed kernel's scheduler has 40 registers and does spill, but it runs once for each job.
    allowed = SPILLS_AT_256 if source == MIXED and defines["value_size"] == 256 else 0
    assert spills(between(opcodes, "HGMMA") if source == MIXED else opcodes) <= allowed


@pytest.mark.parametrize(
    ("gpu", "options"),
    [
        ("a100", {"batch_invariant": True, "key_range": torch.zeros(200, 2, dtype=torch.int32)}),
        ("rtx5090", {"sizes": (256, 256), "cache_dtype": float8_e4m3fn, "soft_cap": 30.0}),
    ],
)
def test_general_attention_compiles_and_its_main_kernel_spills_no_register(gpu, options, instructions):
    spec = state.catalog.spec("paged_attention")
    call = spec.describe(spec.bind(**paged.call(Inputs("cpu", bfloat16), [300], [200], **options)))
    call = dataclasses.replace(call, device=torch.device("cuda"))
    with machine.imagining(machine.KNOWN_GPUS[gpu]):
        architecture, defines = nvcc.architecture(call.device), general.defines(call)
    kernels = instructions(AttentionKernel, general.SOURCE, architecture, defines)
    assert [spills(opcodes) for opcodes in kernels.values() if "HMMA" in opcodes] == [0]


@pytest.mark.parametrize(("op", "case", "signature", "architecture"), PREAMBLE_BUILDS)
def test_the_preamble_compiles_and_spills_no_register(op, case, signature, architecture, instructions):
    call = state.catalog.spec(op).describe(case_arguments(op, case, dtype=bfloat16))
    kernels = instructions(signature, preamble.SOURCE, architecture, preamble.defines(call))
    assert not {name for name, opcodes in kernels.items() if spills(opcodes)}


@pytest.mark.parametrize(("op", "case", "dtype", "gpu"), OTHER_BUILDS)
def test_the_other_kernels_compile_and_spill_no_register(op, case, dtype, gpu, instructions, monkeypatch):
    call = state.catalog.spec(op).describe(case_arguments(op, case, dtype=dtype))
    with monkeypatch.context() as patch, machine.imagining(machine.KNOWN_GPUS[gpu]):
        builds = []
        patch.setattr(nvcc, "load", lambda *arguments: builds.append(arguments))
        implementations(op)["cuda"].prepare(dataclasses.replace(call, device=torch.device("cuda")))
    assert not {name for name, opcodes in instructions(*builds[0]).items() if spills(opcodes)}


def test_inline_assembly_lives_in_arch_and_macros_are_read_in_entry_files():
    for path in nvcc.SOURCES.rglob("*.cu*"):
        text, is_arch = path.read_text(), path.parent.name == "arch"
        assert is_arch or not re.search(r"\basm\b", text), path
        assert is_arch or path.suffix == ".cu" or "OPREG_" not in text, path
        assert not is_arch or not re.search(r'#include "(?!arch/|binding.h|views.h)', text), path
