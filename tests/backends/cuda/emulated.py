"""The `cuda` backend's kernels on CPU tensors, compiled by the host's compiler against the headers in `emulator`.

It shows faults of indexing, ownership, alignment and barriers. It shows nothing of speed, or of the order of
memory operations between blocks. `make test-emulated` runs every cell.
"""

import dataclasses
import re
from functools import cache
from pathlib import Path

import pytest
import torch

import declines
import opreg_native
from opreg import Inputs, kit
from opreg.core import machine
from opreg.core.dtypes import dtype_name
from opreg.core.spec import metadata_of
from opreg.runtime.dispatch import verification
from opreg.runtime.dispatch.state import state
from opreg_cuda import nvcc

EMULATOR = Path(__file__).parent / "emulator"
# For each variant of attention, a GPU so small that small cases fill it. `decode` needs 34 SMs to combine in groups.
GPUS = {
    "decode": dataclasses.replace(machine.KNOWN_GPUS["h100"], processors=40),
    "general": dataclasses.replace(machine.KNOWN_GPUS["a100"], processors=4),
    "hopper": dataclasses.replace(machine.KNOWN_GPUS["h100"], processors=8),
    "latent": dataclasses.replace(machine.KNOWN_GPUS["h100"], processors=8),
}
FLAGS = (
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-w", "-U_FORTIFY_SOURCE"),
    *("-ffp-contract=off", "-fno-strict-aliasing", "-fsanitize=alignment", "-fno-sanitize-recover"),
    *("-include", str(EMULATOR / "intrinsics.h"), "-xc++"),
)


@cache
def toolchain():
    if not nvcc.find():
        pytest.skip("needs the CUDA toolkit's headers")
    steps = kit.output_of("sh", "-c", '"$0" --dryrun -c none.cu 2>&1', nvcc.find())
    headers = re.search(r'INCLUDES="(-I[^"]+)"', steps)[1]
    return kit.Toolchain(("c++", headers, *FLAGS), kit.output_of("c++", "--version"))


def load(signature, source, architecture, defines):
    headers = [EMULATOR, nvcc.SOURCES, opreg_native.HEADERS]
    sms = {"emulated_sms": machine.gpu_of(torch.device("cuda", 0)).processors}
    return kit.load_kernel(signature, nvcc.SOURCES / source, toolchain(), defines | sms, headers)


def implementations(op):
    """By variant. An operator with one kernel counts as the variant whose GPU it needs."""
    variants = state.catalog.variants(state.catalog.spec(op), "cuda")
    names = [each.variant or ("hopper" if op == "attention_backward" else "general") for each in variants]
    return dict(zip(names, variants, strict=True))


def bind(op, arguments, variant="general"):
    """The backend's function for these arguments, or None if it declines them."""
    implementation = implementations(op)[variant]
    call = metadata_of(implementation.spec, arguments, torch.device("cuda", 0))
    with pytest.MonkeyPatch.context() as patch, machine.imagining(GPUS[variant]):
        patch.setattr(nvcc, "load", load)
        if implementation.declines_all(call.device, call.dtype) or implementation.declines_call(call):
            return None
        return implementation.bind(call)


def check(op, arguments, variant="general"):
    """As in the parity matrix, but with no check of the indices before it. Returns the largest error."""
    run = bind(op, arguments, variant)
    assert run, "declined"
    with machine.imagining(GPUS[variant]):
        return verification.against_reference(implementations(op)[variant], arguments, lambda copies: run(**copies))


CELLS = [
    pytest.param(op, variant, case, dtype, id=f"{op}-{variant}-{dtype_name(dtype)}-{case.name}")
    for op, spec in state.catalog.specs().items()
    for variant, implementation in implementations(op).items()
    for dtype in spec.dtypes
    for case in spec.cases
    if dtype in case.dtypes and dtype in implementation.dtypes and not case.large
]


@pytest.mark.parametrize(("op", "variant", "case", "dtype"), CELLS)
def test_a_cell_agrees_with_the_reference(op, variant, case, dtype):
    arguments = state.catalog.spec(op).bind(**case.make(Inputs("cpu", dtype)))
    if variant == "general" and ("cuda", op, case.name) in declines.pinned()["a100"]:
        pytest.skip("declined")
    if variant != "general" and not bind(op, arguments, variant):
        pytest.skip("left to another variant")
    check(op, arguments, variant)
