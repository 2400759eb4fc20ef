"""`cpp` attention as it is built for each of x86's instruction sets. `make test-processors`."""

import platform
import shlex
import zlib
from pathlib import Path

import pytest
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32

from opreg import Inputs, kit
from opreg.ops.attention.cases import paged
from opreg.runtime.dispatch.state import state
from opreg_cpp import attention
from ragged_batches import check_on_cpp

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's instruction sets")

MODEL = Path(__file__).parent / "model"
MODEL_VERSION = zlib.crc32((MODEL / "immintrin.h").read_bytes())  # so that a change to it rebuilds
MODELLED = f"-I{shlex.quote(str(MODEL))} -DVERSION={MODEL_VERSION} -mno-avx512f -D__AVX2__ -D__AVX512F__"
FLAGS = {
    "SSE": "-mno-avx",
    "at most AVX2": "-mno-avx512f",
    "at most AVX-512 without bfloat16": "-mno-avx512bf16",
    "a model of AVX512-BF16": f"{MODELLED} -D__AVX512BF16__ -mno-amx-bf16",
    "a model of AMX": f"{MODELLED} -D__AVX512BF16__ -D__AMX_BF16__",
}


@pytest.fixture
def build_with(scratch_registry, monkeypatch):
    return lambda flags: monkeypatch.setenv("CXX", f"{shlex.join(kit.cxx_command())} {flags}")


@pytest.mark.parametrize("name", FLAGS)
@pytest.mark.parametrize(
    "traits",
    [{}, {"sizes": (40, 24), "cache_dtype": float8_e5m2, "soft_cap": 2.0}, {"sizes": (64, 96), "kv_format": "k8v4"}],
    ids=["plain", "e5m2", "k8v4"],
)
def test_bfloat16_gives_the_references_result(build_with, name, traits):
    build_with(FLAGS[name])
    check_on_cpp(range(12), bfloat16, **traits)


@pytest.mark.parametrize("name", ["SSE", "at most AVX2"])
@pytest.mark.parametrize(
    ("dtype", "traits"), [(float32, {"sizes": (37, 91)}), (float16, {"cache_dtype": float8_e4m3fn})], ids=str
)
def test_the_other_dtypes_give_the_references_result(build_with, name, dtype, traits):
    build_with(FLAGS[name])
    check_on_cpp(range(12), dtype, **traits)


def test_the_real_amx_instructions_compile(build_with):
    build_with("-mavx512bf16 -mamx-tile -mamx-bf16")
    spec = state.catalog.spec("paged_attention")
    assert callable(attention.prepare(spec.describe(spec.bind(**paged.call(Inputs("cpu", bfloat16))))))
