"""Bad input is refused in the same words on every backend, after good calls too, with nothing written."""

import dataclasses

import pytest
import torch

from opreg import InvalidInputError, registry
from opreg.core.call import named_tensors
from opreg.runtime.dispatch.comparison import bits
from support import case_arguments, only, targets


def batch_with(**changes):
    return lambda batch: dataclasses.replace(
        batch, **{name: change(getattr(batch, name)) for name, change in changes.items()}
    )


# operator, case, the argument, what becomes of it, and the complaint
FAULTS = [
    ("rope", "in place", "positions", lambda x: x[:-1], r"query is float16 \[7, 512\], but must be of shape \[6, "),
    ("rope", "in place", "positions", lambda x: x.float(), "must be int32 or int64"),
    ("rope", "in place", "positions", lambda x: x.tolist(), "must be of type Tensor"),
    ("rope", "in place", "key", lambda x: x.bfloat16(), "key is bfloat16"),
    ("rope", "in place", "key", lambda x: x[:1].expand(7, -1), "key is an expanded view"),
    ("rope", "in place", "key", lambda x: x.to("meta"), "key is on meta"),
    ("rope", "in place", "query", lambda x: x.double(), "query is float64"),
    ("rope", "in place", "head_size", lambda x: 96, "even width up to 96"),
    ("rope", "in place", "head_size", float, r"head_size is 128.0 \(float\)"),
    ("rope", "in place", "cos_sin_cache", lambda x: x[:, :7], "even width"),
    ("mrope", "interleaved", "sections", lambda x: (24, 20, 21), "sum to rotary_dim / 2 = 64"),
    ("mrope", "interleaved", "positions", lambda x: x[:2], r"\[3, T\]"),
    ("kv_cache_write", None, "layout", lambda x: "HND", r"key_cache \(HND\)"),
    ("kv_cache_write", None, "layout", str.lower, "must be 'NHD' or 'HND'"),
    ("kv_cache_write", None, "value_cache", lambda x: x[:4], "value_cache"),
    ("kv_cache_write", None, "slot_mapping", lambda x: x.repeat(2), r"\[8\] or shorter"),
    ("kv_cache_write", None, "k_scale", lambda x: 2.0, "only a float8 cache has a scale"),
    ("rope_kv_write", "norms", "k_norm", lambda x: x[:64], "k_norm"),
    ("rope_kv_write", "norms", "value", lambda x: x[:, :1], "value"),
    ("attention", "decode", "query", lambda x: x[:3], "multiple of the keys' 2 heads"),
    ("attention", "decode", "window", lambda x: 4, "None unless causal=True"),
    ("attention", "decode", "soft_cap", lambda x: -1.0, "soft_cap is -1.0"),
    ("attention", "decode", "scale", lambda x: float("nan"), "scale is nan"),
    ("attention", "decode", "soft_cap", lambda x: 1e39, "must be a positive, finite float32"),
    ("attention", "decode", "soft_cap", lambda x: 1e-50, "must be a positive, finite float32"),
    ("attention", "decode", "scale", lambda x: -(10**400), "must be a finite float32"),
    ("rope_kv_write", "norms", "eps", lambda x: 1e39, "must be a finite float32"),
    ("attention", "decode", "value", lambda x: x[1:], "value"),
    ("paged_attention", None, "query", lambda x: x[:2], "one token for each of the 3 sequences"),
    ("paged_attention", None, "batch", batch_with(kv_lens=lambda x: x[:2]), "batch.kv_lens"),
    ("paged_attention", None, "batch", lambda x: x.block_table, "of type PagedBatch"),
    ("paged_attention", "e4m3", "q_scale", lambda x: 0.5, "only a float8 query has a scale"),
    ("paged_attention", "e4m3", "query", lambda x: x.to(torch.float8_e5m2), "query is float8_e5m2"),
    ("paged_attention", None, "query", lambda x: x.to(torch.float8_e4m3fn), "pass a query that is not float8"),
    (
        "paged_attention",
        "e5m2, tensor scales",
        "query",
        lambda x: x.to(torch.float8_e4m3fn),
        "key_cache is float8_e5m2",
    ),
    ("paged_attention", "query scale", "q_scale", lambda x: 0.0, "must be a positive, finite float32"),
    ("paged_attention", "query scale for each head", "q_scale", lambda x: x.repeat(3), "each of 2 KV heads"),
    ("paged_attention", "query scale for each head", "q_scale", lambda x: x.half(), "must be float32"),
    ("paged_attention", "query scale, float16 out", "out", lambda x: x.float(), "must be bfloat16 or float16"),
    ("paged_attention", "query scale, cap and sinks", "sinks", lambda x: x.half(), "must be float32 or bfloat16"),
    ("merge_attention", None, "lse_b", lambda x: x.half(), "lse_b is float16"),
    ("rms_norm", "out", "weight", lambda x: x[:64], r"weight is float16 \[64\], but must be of shape \[128\]"),
    ("rms_norm", "out", "weight", lambda x: x.double(), "weight is float64"),
    ("rms_norm", "out", "out", lambda x: x[:5], r"must be of shape \[6, 128\]"),
    ("rms_norm", "out", "eps", lambda x: -1.0, "not negative"),
    ("rms_norm", "out", "weight_offset", lambda x: float("nan"), "weight_offset is nan"),
    ("rms_norm", "out", "x", lambda x: x[0, 0], r"of shape \[\.\.\., D\]"),
    (
        "add_rms_norm",
        "in place",
        "residual",
        lambda x: x.bfloat16(),
        "residual is bfloat16 .* must be float16 or float32",
    ),
    ("add_rms_norm", "in place", "residual", lambda x: x[:1].expand(3, -1), "residual is an expanded view"),
    ("act_and_mul", "out", "x", lambda x: x[:, 1:], r"of shape \[\.\.\., 2 \* I\]"),
    ("act_and_mul", "out", "activation", lambda x: "relu", "must be 'silu' or 'gelu' or 'gelu_tanh'"),
    ("mla_cache_write", None, "cache", lambda x: x[:, :, None], r"\[blocks, block_size, 576\]"),
    ("mla_cache_write", None, "key_pe", lambda x: x[1:], "key_pe"),
    ("mla_cache_write", None, "scale", lambda x: 2.0, "only a float8 cache has a scale"),
    ("rope_mla_write", None, "query_pe", lambda x: x[..., :32], r"\[7, H, 64\]"),
    ("rope_mla_write", None, "cos_sin_cache", lambda x: x.repeat(1, 2), "even width up to 64"),
    ("rope_mla_write", "norm, 128 heads", "norm", lambda x: x[:64], r"of shape \[512\]"),
    ("kv_cache_read", None, "dtype", lambda x: torch.float8_e5m2, "float32, float16, bfloat16 or None"),
    ("kv_cache_read", None, "dtype", lambda x: "float32", "of type dtype"),
    ("kv_cache_read", None, "slot_mapping", lambda x: x[None], r"of shape \[T\]"),
    ("copy_blocks", None, "dim", lambda x: 4, "from -4 to 3"),
    ("copy_blocks", None, "source", lambda x: x[:, :8], r"\[blocks, 16, 2, 64\]"),
    ("copy_blocks", None, "source", lambda x: x.bfloat16(), "source is bfloat16"),
    ("copy_blocks", None, "pairs", lambda x: x.flatten(), r"\[N, 2\]"),
]
INDEX_FAULTS = [
    ("kv_cache_write", "e5m2, tensor scales, HND", "v_scale", torch.zeros_like, "v_scale is a tensor that holds 0.0"),
    ("rope_kv_write", "e5m2, tensor scales", "k_scale", lambda x: x / 0, "k_scale is a tensor that holds inf"),
    ("paged_attention", "e5m2, tensor scales", "k_scale", torch.neg, "k_scale is a tensor that holds -0.3"),
    ("paged_attention", "query scale for each head", "q_scale", torch.neg, "q_scale is a tensor that holds -2.2"),
    ("rope", "in place", "positions", lambda x: x - 600, "cos_sin_cache has 512 rows"),
    ("kv_cache_write", None, "slot_mapping", lambda x: x + 80, "the cache has 80 slots"),
    ("kv_cache_read", None, "slot_mapping", lambda x: x + 80, "the cache has 80 slots"),
    ("mla_cache_write", "e5m2, tensor scale", "scale", torch.zeros_like, "scale is a tensor that holds 0.0"),
    ("rope_mla_write", None, "positions", lambda x: x + 600, "cos_sin_cache has 512 rows"),
    ("paged_attention", None, "batch", batch_with(kv_lens=lambda x: x + 99), "batch.kv_lens holds 163"),
]


@pytest.mark.parametrize(
    ("fault", "backend", "device"),
    [
        pytest.param(fault, *target.values, marks=target.marks, id=f"{target.id}-{fault[0]}-{fault[2]}")
        for fault in FAULTS + INDEX_FAULTS
        for target in targets(fault[0])
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(fault, backend, device):
    op, case, name, change, complaint = fault
    operator, arguments = registry.get(op), case_arguments(op, case, device, torch.float16)
    with only(backend), registry.use(check_indices=fault in INDEX_FAULTS):
        for _ in range(3):
            operator(**arguments)
        before = [bits(tensor).clone() for _, tensor in named_tensors(arguments)]
        with pytest.raises(InvalidInputError, match=f"^{op}: .*{complaint}"):
            operator(**arguments | {name: change(arguments[name])})
    assert all(map(torch.equal, before, (bits(tensor) for _, tensor in named_tensors(arguments))))
