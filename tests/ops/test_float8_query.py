"""A float8 query of `paged_attention`: what `q_scale` means, the result's dtype, and who takes it."""

import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import opreg
from opreg import InvalidInputError, NoBackendError, PagedBatch, registry
from opreg.core.call import map_tensors
from support import case_arguments

E4M3 = torch.float8_e4m3fn
BACKENDS = ["reference", "torch", "cpp"]


def arguments_of(case="query scale for each head", device="cpu"):
    return case_arguments("paged_attention", case, device, E4M3)


def with_float16_out(device="cpu"):
    arguments = arguments_of(device=device)
    return arguments | {"out": torch.empty_like(arguments["query"], dtype=torch.float16)}


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_query_heads_of_a_kv_head_share_its_scale(backend):
    """Each head scores two keys 0 and `q_scale`, whose values are 0 and 1."""
    cache = torch.tensor([0.0, 1.0]).view(1, 2, 1, 1).repeat(1, 1, 2, 1).to(E4M3)
    query, batch = torch.ones(1, 4, 1).to(E4M3), PagedBatch.from_lists([[0]], [2])
    q_scale = torch.tensor([math.log(3), math.log(7)])
    output = registry.get("paged_attention", backend=backend)(query, cache, cache, batch, q_scale=q_scale)
    assert output.dtype == torch.bfloat16
    assert output.flatten().tolist() == [3 / 4, 3 / 4, 7 / 8, 7 / 8]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_float16_out_is_not_rounded_to_bfloat16_first(backend):
    arguments, attend = with_float16_out(), registry.get("paged_attention", backend=backend)
    wide = arguments["query"].float() * arguments["q_scale"].repeat_interleave(3)[:, None]
    expected = attend(**arguments | {"query": wide, "q_scale": None, "out": None})
    assert attend(**arguments) is arguments["out"]
    torch.testing.assert_close(arguments["out"].float(), expected, rtol=2**-11, atol=1e-5)


def test_an_out_that_overlaps_the_query_still_sets_the_dtype(device):
    arguments = with_float16_out(device)
    apart, shared = (
        x.view(E4M3)[..., ::2].copy_(arguments["query"]) for x in (arguments["out"].clone(), arguments["out"])
    )
    # With the same strides, the same backend serves it.
    expected = opreg.paged_attention(**arguments | {"query": apart, "out": arguments["out"].clone()})
    assert torch.equal(opreg.paged_attention(**arguments | {"query": shared}), expected)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_inductor_gives_the_eager_result(dtype, device):
    def attend(arguments):
        out = torch.empty_like(arguments["query"], dtype=dtype) if dtype else None
        return opreg.paged_attention(**arguments | {"out": out}) * 2

    torch.compiler.reset()
    arguments = arguments_of(device=device)
    actual = torch.compile(attend, fullgraph=True)(arguments)
    assert actual.dtype == (dtype or torch.bfloat16)
    assert torch.equal(actual, attend(arguments))


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_fake_tensors_get_the_results_dtype(dtype):
    real = with_float16_out() if dtype else arguments_of()
    with FakeTensorMode() as mode:
        output, lse = opreg.paged_attention(**map_tensors(mode.from_tensor, real) | {"return_lse": True})
    assert (output.dtype, output.shape, lse.dtype) == (dtype or torch.bfloat16, real["query"].shape, torch.float32)


def test_a_traced_call_refuses_a_float32_out():
    real = with_float16_out()
    real["out"] = real["out"].float()
    with FakeTensorMode() as mode, pytest.raises(InvalidInputError, match=r"\bout (is|must)"):
        opreg.paged_attention(**map_tensors(mode.from_tensor, real))


def test_a_backend_that_lists_no_dtypes_declines_it(scratch_registry):
    @registry.implement("paged_attention", backend="mine", features=["float8_cache"])
    def mine(query, key_cache, value_cache, batch, *, causal=True):
        return torch.ones_like(query)

    why = registry.get("paged_attention", backend="mine").explain(**arguments_of("decode"))
    assert why.rejected["mine"] == "takes float32, float16, bfloat16, not float8_e4m3fn"


def test_a_backend_that_lists_float8_declines_the_options_that_it_lacks(scratch_registry):
    @registry.implement("paged_attention", backend="mine", dtypes=[E4M3], features=["float8_cache"])
    def mine(query, key_cache, value_cache, batch, *, causal=True):
        return torch.ones_like(query, dtype=torch.bfloat16)

    attend, arguments = registry.get("paged_attention", backend="mine"), arguments_of("decode")
    assert attend(**arguments).eq(1).all()
    with pytest.raises(NoBackendError, match="has no option q_scale"):
        attend(**arguments | {"q_scale": 2.0})
    with pytest.raises(NoBackendError, match="has no option out"):
        attend(**arguments | {"out": torch.empty_like(arguments["query"], dtype=torch.float16)})
