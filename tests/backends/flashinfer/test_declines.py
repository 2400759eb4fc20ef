"""What FlashInfer's kernels cannot do is declined by name. This needs neither a GPU nor FlashInfer."""

import pytest
import torch

from opreg import PagedBatch
from opreg.runtime.dispatch.state import state


def decline(op, *arguments, **options):
    spec = state.catalog.spec(op)
    (implementation,) = state.catalog.variants(spec, "flashinfer")
    return implementation.declines_call(spec.describe(spec.bind(*arguments, **options))) or ""


def rows(*shape, dtype=torch.float16):
    return torch.empty(*shape, 64, dtype=dtype, device="meta")


def batch(width):
    table = torch.empty(1, width, dtype=torch.int32, device="meta")
    return PagedBatch(table, table[:, 0])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scale": 0.0}, "positive scale"),
        ({"scale": 1e-38}, "needs a scale"),
        ({"scale": 1e9}, "needs a scale"),
        ({"soft_cap": 1e-30}, "needs a soft_cap"),
        ({"soft_cap": 3e38}, "needs a soft_cap"),
    ],
)
def test_an_option_that_float32_cannot_carry_through_the_kernel(options, reason):
    assert reason in decline("attention", rows(1, 2), rows(9, 2), rows(9, 2), **options)


@pytest.mark.parametrize("options", [{}, {"scale": 100.0}, {"scale": 1e-9}, {"soft_cap": 1e9}, {"soft_cap": 0.0}])
def test_other_options_are_taken(options):
    assert not decline("attention", rows(1, 2), rows(9, 2), rows(9, 2), **options)


def test_the_keys_scale_counts_towards_the_scale():
    cache = rows(4, 16, 2, dtype=torch.float8_e4m3fn)
    assert not decline("paged_attention", rows(1, 2), cache, cache, batch(4), k_scale=100.0)
    assert "k_scale" in decline("paged_attention", rows(1, 2), cache, cache, batch(4), k_scale=1e20)


def test_more_heads_than_a_grid_has_rows():
    assert not decline("attention", rows(1, 65535), rows(9, 1), rows(9, 1))
    assert "65535 heads" in decline("attention", rows(1, 65536), rows(9, 1), rows(9, 1))
    positions, table = torch.arange(1, device="meta"), torch.empty(8, 64, device="meta")
    assert "65535 heads" in decline("rope", positions, rows(1, 65535), rows(1, 1), 64, table)


def test_an_expanded_tensor_counts_at_its_full_size():
    huge = rows(1, 1).expand(2**25 + 1, 1, 64)
    lse = torch.empty(1, 1, device="meta").expand(2**25 + 1, 1)
    assert "32-bit" in decline("attention", huge, rows(9, 1), rows(9, 1))
    assert "32-bit" in decline("merge_attention", huge, lse, huge, lse)


def test_a_table_with_room_for_more_keys_than_32_bits_count():
    cache = rows(2, 2**16, 1)
    assert not decline("paged_attention", rows(1, 1), cache, cache, batch(2**14))
    assert "keys in a sequence" in decline("paged_attention", rows(1, 1), cache, cache, batch(2**14 + 1))
