"""The matrix can fail: each backend here is right but for one fault, and the case meant for it catches that."""

import pytest
import torch

import opreg_reference as reference
from opreg import registry
from opreg.parity.matrix import cells

pytestmark = pytest.mark.usefixtures("scratch_registry")


def cap_after_the_mask(query, key, value, *, causal=False, soft_cap=None, scale=None):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = torch.einsum("thd,shd->hts", query, key) * (scale or query.shape[-1] ** -0.5)
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[1:]).triu(len(key) - len(query) + 1).bool(), -torch.inf)
    scores = soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores
    return torch.einsum("hts,shd->thd", scores.softmax(dim=-1), value).contiguous()


def window_off_by_one(query, key, value, *, causal=False, window=None, scale=None):
    return reference.attention(query, key, value, causal=causal, window=window and window + 1, scale=scale)


def scale_ignored(query, key, value, *, causal=False, scale=None):
    return reference.attention(query, key, value, causal=causal)


def padding_slot_written(key, value, key_cache, value_cache, slot_mapping):
    reference.kv_cache_write(key, value, key_cache, value_cache, slot_mapping % key_cache.shape[:2].numel())


def input_changed(positions, query, key, head_size, cos_sin_cache, is_neox=True):
    results = reference.rope(positions, query, key, head_size, cos_sin_cache, is_neox)
    if not is_neox:
        key.zero_()
    return results


def write_past_the_end(positions, query, key, head_size, cos_sin_cache, *, inplace=False):
    if inplace:
        key.as_strided([key.numel() + 1], [1])[-1] = 0
    return reference.rope(positions, query, key, head_size, cos_sin_cache, inplace=inplace)


def one_bit_off(positions, query, key, head_size, cos_sin_cache):
    table = cos_sin_cache * (1 + 2**-23) if cos_sin_cache.shape[1] < head_size else cos_sin_cache
    return reference.rope(positions, query, key, head_size, table)


@pytest.mark.parametrize(
    ("op", "function", "case", "complaint"),
    [
        ("attention", cap_after_the_mask, "cap before the mask", "is 0.2689"),
        ("attention", window_off_by_one, "window of two", "the reference has"),
        ("attention", scale_ignored, "scale", "the reference has"),
        ("kv_cache_write", padding_slot_written, "padding slot", "key_cache["),
        ("rope", input_changed, "GPT-J pairs", "no output, in or around key"),
        ("rope", write_past_the_end, "in place", "no output, in or around key"),
        ("rope", one_bit_off, "partial rotation", "the same bits"),
    ],
)
def test_a_planted_fault_is_caught(op, function, case, complaint):
    registry.implement(op, backend="faulty", dtypes=[torch.float32], same_bits=True)(function)
    row = {cell.column: cell for cell in cells([op], ["faulty"], [torch.device("cpu")]) if cell.dtype == torch.float32}
    assert row["plain"].run().status == "passed"
    outcome = row[case].run()
    assert outcome.status == "failed"
    assert complaint in outcome.reason
