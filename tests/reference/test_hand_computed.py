"""The references, which judge everything else, against values worked out by hand."""

import math

import pytest
import torch

import opreg_reference as reference
from opreg import PagedBatch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# Two pairs. Position 1 turns the first by a quarter and the second by a half; position 2 scales by 2.
TABLE = torch.tensor([[1.0, 1, 0, 0], [0, -1, 1, 0], [2, 2, 0, 0]])
HEAD = torch.tensor([[1.0, 2, 3, 4, 5]])


@pytest.mark.parametrize(("is_neox", "expected"), [(True, [-3, -2, 1, -4, 5]), (False, [-2, 1, -3, -4, 5])])
def test_rope_turns_pairs_and_passes_the_rest(is_neox, expected):
    assert reference.rope(torch.tensor([1]), HEAD, None, 5, TABLE, is_neox)[0].tolist() == [expected]


def test_a_position_off_the_table_spoils_only_the_rotated_lanes():
    assert reference.rope(torch.tensor([3]), HEAD, None, 5, TABLE)[0].isnan().tolist() == [[True] * 4 + [False]]


@pytest.mark.parametrize(("interleaved", "axes"), [(False, [0, 0, 0, 1, 1, 2]), (True, [0, 1, 2, 0, 1, 0])])
def test_mrope_gives_each_frequency_its_axis(interleaved, axes):
    table = torch.cat([torch.arange(3.0)[:, None].expand(3, 6), torch.zeros(3, 6)], dim=1)  # cos is the position
    query, _ = reference.mrope(
        torch.arange(3)[:, None], torch.ones(1, 12), None, 12, table, sections=(3, 2, 1), interleaved=interleaved
    )
    assert query.tolist() == [axes * 2]


@pytest.mark.parametrize(
    ("layout", "shape", "row"), [("NHD", (4, 16, 8, 2), (1, 1)), ("HND", (4, 8, 16, 2), (1, slice(None), 1))]
)
def test_slot_17_is_row_1_of_block_1_and_padding_is_skipped(layout, shape, row):
    rows, (keys, values), expected = torch.rand(3, 8, 2), torch.zeros(2, *shape), torch.zeros(shape)
    reference.kv_cache_write(rows, -rows, keys, values, torch.tensor([17, -1]), layout=layout)
    expected[row] = rows[0]
    assert torch.equal(keys, expected)
    assert torch.equal(values, -expected)


@pytest.mark.parametrize(("dtype", "limit"), [(E4M3, 448), (E5M2, 57344)])
def test_float8_divides_by_the_scale_and_saturates(dtype, limit):
    rows, (keys, values) = torch.tensor([[[1e6, -1e6, 3.0]]]), torch.zeros(2, 1, 1, 1, 3, dtype=dtype)
    reference.kv_cache_write(rows, rows, keys, values, torch.tensor([0]), k_scale=0.5, v_scale=2.0)
    assert (keys.float().flatten().tolist(), values.float().flatten().tolist()) == (
        [limit, -limit, 6],
        [limit, -limit, 1.5],
    )


def test_the_preamble_normalises_before_it_turns():
    query, key, value = torch.tensor([[3.0, -3, 3, 3]]), torch.tensor([[1.0, 2, 3, 4]]), torch.tensor([[7.0]])
    keys, values, one = torch.zeros(1, 2, 1, 4), torch.zeros(1, 2, 1, 1), torch.tensor([1])
    reference.rope_kv_write(one, query, key, value, 4, TABLE, keys, values, one, q_norm=key[0], eps=7.0)
    assert query.tolist() == [[-2.25, 1.5, 0.75, -3]]  # 3 / sqrt(9 + 7) of the weights, turned
    assert (keys[0, 1].tolist(), values[0, 1].item(), key.tolist()) == ([[-3, -2, 1, -4]], 7, [[1, 2, 3, 4]])


def column(*values):
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)


@pytest.mark.parametrize(
    ("queries", "scores", "values", "options", "out", "lse"),
    [
        (1, [10, 0], [1, 0], {"soft_cap": 1.0}, [0.731059], [1.313262]),
        (2, [0, 0], [0, 1], {"soft_cap": 1.0, "causal": True}, [0, 0.5], [0, math.log(2)]),
        (4, [0] * 4, [0, 1, 2, 3], {"causal": True, "window": 2}, [0, 0.5, 1.5, 2.5], [0] + [math.log(2)] * 3),
        (2, [0] * 5, [0, 1, 2, 3, 4], {"causal": True}, [1.5, 2], [math.log(4), math.log(5)]),
        (2, [0], [4], {"causal": True}, [0, 4], [-math.inf, 0]),
        (1, [2, 0], [1, 0], {"scale": 0.5}, [0.731059], [1.313262]),
        (1, [0], [8], {"sinks": torch.tensor([math.log(3)]), "soft_cap": 0.1, "scale": 9.0}, [2], [math.log(4)]),
        (1, [1, 1], [2, 4], {"scale": 2.0**100}, [3], [2.0**100]),
        (
            3,
            [0] * 4,
            [0, 1, 2, 3],
            {"key_range": torch.tensor([[1, 3], [-5, 1], [2, 2]])},
            [1.5, 0, 0],
            [math.log(2), 0, -math.inf],
        ),
        (
            2,
            [0] * 4,
            [0, 1, 2, 3],
            {"key_range": torch.tensor([[1, 9], [0, 3]]), "causal": True},
            [1.5, 1],
            [math.log(2), math.log(3)],
        ),
        (
            2,
            [0, 0],
            [0, 4],
            {"alibi_slopes": torch.tensor([math.log(3)]), "soft_cap": 0.1},
            [1, 3],
            [math.log(4 / 3)] * 2,
        ),
    ],
    ids=[
        "cap",
        "cap before mask",
        "window",
        "causal alignment",
        "no key",
        "scale",
        "sink",
        "a tie of huge scores",
        "key range",
        "key range and causal",
        "ALiBi",
    ],
)
def test_attention(queries, scores, values, options, out, lse):
    actual = reference.attention(
        torch.ones(queries, 1, 1), column(*scores), column(*values), return_lse=True, **options
    )
    torch.testing.assert_close(actual, (column(*out), column(*lse)[..., 0]))


def test_query_heads_share_kv_heads_in_runs():
    out = reference.attention(torch.ones(4, 1), torch.ones(1, 2, 1), torch.tensor([[[5.0], [6.0]]]))
    assert out.flatten().tolist() == [5, 5, 6, 6]


def test_paged_attention_follows_the_table_and_pads_with_zeros():
    values = torch.tensor([4.0, math.nan, 8, 8, 1, 1]).view(3, 2, 1, 1).to(E4M3)
    batch = PagedBatch(torch.tensor([[2, 0]]), torch.tensor([3]), torch.tensor([0, 2]))
    out = reference.paged_attention(torch.zeros(3, 1, 1), values, values, batch, v_scale=2.0)
    assert out.flatten().tolist() == [2, 4, 0]


def test_a_draft_token_sees_the_prefix_and_its_own_branch():
    values = torch.tensor([0.0, 3, 6, 12]).view(1, 4, 1, 1)  # one key of prefix, a root, and its two children
    tree = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()
    batch = PagedBatch(torch.tensor([[0]]), torch.tensor([4]), torch.tensor([0, 3]))
    out = reference.paged_attention(torch.zeros(3, 1, 1), values, values, batch, tree_mask=tree)
    assert out.flatten().tolist() == [1.5, 3, 5]


def test_merge_weighs_by_mass_and_keeps_two_empty_parts_empty():
    lse_a, lse_b = torch.tensor([[0, -math.inf], [math.log(3), -math.inf]])
    out, lse = reference.merge_attention(torch.tensor([[8.0], [math.nan]]), lse_a, torch.tensor([[4.0], [1]]), lse_b)
    torch.testing.assert_close((out.flatten(), lse), (torch.tensor([5.0, 0]), torch.tensor([math.log(4), -math.inf])))
