"""Options and values at the edge of what is valid give the reference's result."""

import pytest
import torch

from opreg import registry
from support import case_arguments

FLOAT32 = torch.finfo(torch.float32)
pytestmark = [
    pytest.mark.parametrize(
        "device", [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
    ),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's NumPy reports each overflow
]
either_width = pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["float16", "float32"])


def check(op, **arguments):
    """Raises unless the result is within the operator's tolerance of the reference's."""
    registry.get(op).check(**arguments, backend="triton")


def tensors(device, dtype, queries=2, keys=150):
    """Enough keys to be split. They are quarters, so their products are exact, and no scale magnifies an error."""
    query = (torch.randn(queries, 2, 16, device=device) * 4).round().to(dtype) / 4
    key = (torch.randn(keys, 1, 16, device=device) * 4).round().to(dtype) / 4
    return {"query": query, "key": key, "value": torch.randn_like(key), "causal": True, "return_lse": True}


@either_width
@pytest.mark.parametrize(
    "options",
    [
        *({"soft_cap": cap} for cap in (FLOAT32.tiny, 1e-10, 64.0, 65.0, 1e30, FLOAT32.max)),
        *({"scale": scale} for scale in (0.0, 1e-44, 1e-20, 16.0, 1e9, -1e9)),
        {"scale": 1e3, "soft_cap": 1e4},
        {"scale": 1e9, "soft_cap": FLOAT32.max},
        {"scale": FLOAT32.max, "soft_cap": FLOAT32.tiny},
        {"scale": FLOAT32.max, "soft_cap": 5.0},
        {"scale": 1e-44, "soft_cap": FLOAT32.max},
        {"window": 2**63 - 1},
    ],
    ids=str,
)
def test_an_extreme_option_gives_the_references_result(options, dtype, device):
    check("attention", **tensors(device, dtype), **options)


@either_width
@pytest.mark.parametrize("scale", [1e30, FLOAT32.max, -FLOAT32.max])
def test_a_huge_scale_picks_the_best_key(scale, dtype, device):
    arguments = tensors(device, dtype, queries=1)
    arguments["query"].fill_(1)
    arguments["key"][140] = 9 if scale > 0 else -9
    out, lse = registry.get("attention", backend="triton")(**arguments, scale=scale)
    assert torch.equal(out, arguments["value"][140].expand_as(out))
    torch.testing.assert_close(lse, torch.full_like(lse, 9 * 16) * abs(scale))


def test_a_tiny_scale_brings_huge_products_back(device):
    arguments = tensors(device, torch.float32)
    arguments["query"] *= 2.0**58
    arguments["key"] *= 2.0**58
    check("attention", **arguments, scale=2.0**-118)


@pytest.mark.parametrize("is_split", [True, False], ids=["split keys", "whole keys, and rows with none"])
@pytest.mark.parametrize("sinks", [(-torch.inf, 0.5), (FLOAT32.max, FLOAT32.min), (1e30, 200.0), (torch.inf, -1e30)])
def test_an_extreme_sink_gives_the_references_result(sinks, is_split, device):
    arguments = tensors(device, torch.float16, *((1, 300) if is_split else (9, 2)))
    if not is_split:  # a prefill that fills the device
        for name in ("query", "key", "value"):
            arguments[name] = arguments[name].expand(200 if device == "cuda" else 4, -1, -1, -1)
    check("attention", **arguments, sinks=torch.tensor(sinks, device=device))


def test_float32_sums_do_not_drift_over_a_long_run_of_equal_values(device):
    """So many sequences that no keys are split. The interpreter is too slow for the length, so its bound is scaled."""
    sequences, keys, bound = (200, 131072, 1e-4) if device == "cuda" else (4, 2048, 3e-7)
    query = torch.zeros(sequences, 17, 1, 16, device=device)
    value = torch.full((keys, 1, 16), 0.7, device=device).expand(sequences, -1, -1, -1)
    out = registry.get("attention", backend="triton")(query, value, value)
    torch.testing.assert_close(out, torch.full_like(out, 0.7), rtol=bound, atol=0)


def test_an_infinite_float32_value_gives_infinity_and_not_nan(device):
    arguments = tensors(device, torch.float32)
    arguments["value"][5, 0, 3] = torch.inf
    out, _ = registry.get("attention", backend="triton")(**arguments)
    assert out[..., 3].isposinf().all()
    assert out[..., 4:].isfinite().all()


def test_an_lse_of_plus_infinity_marks_an_empty_part(device):
    parts = case_arguments("merge_attention", "plain", device)
    for name, rows in (("a", slice(0, 2)), ("b", slice(1, 3))):
        parts[f"lse_{name}"][rows] = torch.inf
        parts[f"out_{name}"][rows] = torch.nan
    out, lse = registry.get("merge_attention", backend="triton")(**parts)
    assert torch.equal(out[:3], torch.stack([parts["out_b"][0], torch.zeros_like(out[1]), parts["out_a"][2]]))
    assert torch.equal(lse[:3], torch.stack([parts["lse_b"][0], -parts["lse_a"][1], parts["lse_a"][2]]))


def applied(name, values, dtype, device):
    """The result of an elementwise function of `kernels.float8`."""
    import triton
    import triton.language as tl

    from opreg_triton.kernels import float8

    @triton.jit
    def apply(source, destination, function: tl.constexpr):
        index = tl.program_id(0) * 4096 + tl.arange(0, 4096)
        tl.store(destination + index, function(tl.load(source + index)))

    result = torch.empty(len(values), dtype=dtype, device=device)
    apply[(len(values) // 4096,)](values.to(device), result, getattr(float8, name))
    return result.cpu()


def around_every_tie(dtype):
    """Every float16, which includes every tie of a float8, and its two neighbours in float32."""
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    neighbours = [halves.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    return torch.cat([halves, *neighbours]).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)


def assert_rounded_like_torch(actual, values):
    is_nan = values.isnan()
    assert torch.equal(actual.float().isnan(), is_nan)
    assert torch.equal(actual.view(torch.uint8)[~is_nan], values.to(actual.dtype).view(torch.uint8)[~is_nan])


@pytest.mark.parametrize(("name", "dtype"), [("e5m2_bits", torch.float8_e5m2), ("e4m3_bits", torch.float8_e4m3fn)])
def test_our_rounding_to_float8_has_torchs_bits(name, dtype, device):
    values = around_every_tie(dtype)
    assert_rounded_like_torch(applied(name, values, torch.uint8, device).view(dtype), values)


def test_our_reading_of_every_e4m3_is_torchs(device):
    bits = torch.arange(4096).to(torch.int8)
    actual, expected = applied("from_e4m3_bits", bits, torch.float16, device), bits.view(torch.float8_e4m3fn).half()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[~expected.isnan()], expected.signbit()[~expected.isnan()])
