"""The submodules of `opreg.flash_attn`."""

import pytest
import torch
from torch.testing import assert_close

from opreg import InvalidInputError, flash_attn
from opreg.flash_attn import bert_padding, flash_attn_interface
from opreg.flash_attn.layers.rotary import apply_rotary_emb


def test_the_interface_module_has_every_function():
    assert all(getattr(flash_attn_interface, name) is getattr(flash_attn, name) for name in flash_attn.__all__)
    assert flash_attn.__version__.startswith("2.8.")


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_a_padded_batch_is_packed_and_restored_with_its_gradient(dtype, device):
    states = torch.arange(1.0, 7, device=device).view(2, 3, 1).requires_grad_()
    mask = torch.tensor([[0, 1, 1], [1, 0, 0]], dtype=dtype, device=device)
    rows, indices, bounds, longest, used = bert_padding.unpad_input(states, mask)
    assert [x.flatten().tolist() for x in (rows, indices, bounds, used)] == [[2, 3, 4], [1, 2, 3], [0, 2, 3], [2, 1]]
    assert (longest, bounds.dtype, used.dtype) == (2, torch.int32, torch.int32)
    restored = bert_padding.pad_input(rows, indices, 2, 3)
    assert restored.squeeze(-1).tolist() == [[0, 2, 3], [4, 0, 0]]
    assert torch.equal(torch.autograd.grad(restored.sum(), states)[0].squeeze(-1), mask.float())


def test_unused_rows_are_packed_but_not_counted():
    masks = torch.tensor([[[1, 0, 0], [1, 1, 0]], [[0, 1, 0], [0, 0, 1]]])
    _, indices, bounds, longest, used = bert_padding.unpad_input(torch.ones(2, 3, 1), *masks)
    assert (indices.tolist(), bounds.tolist(), longest, used.tolist()) == ([0, 1, 3, 4, 5], [0, 2, 5], 3, [1, 2])


def test_a_row_may_hold_several_sequences():
    states, lengths = torch.arange(8).view(2, 4, 1), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    rows, _, bounds, longest = bert_padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert (rows.flatten().tolist(), bounds.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def test_a_mask_of_another_shape_is_refused():
    with pytest.raises(InvalidInputError, match=r"the mask is of shape \[2, 2\], but must be of shape \[2, 3\]"):
        bert_padding.unpad_input(torch.ones(2, 3, 1), torch.ones(2, 2))


def turned(x, angles, interleaved):
    """`angles` are [..., 2], so the first 4 of a head's elements turn, as two complex numbers."""
    real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    pairs = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[..., None, :]).exp()
    result = x.clone()
    result[..., real], result[..., imaginary] = pairs.real, pairs.imag
    return result


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("where", "positions"),
    [
        ({}, [[0, 1, 2], [0, 1, 2]]),
        ({"seqlen_offsets": 4}, [[4, 5, 6], [4, 5, 6]]),
        ({"seqlen_offsets": [5, 1]}, [[5, 6, 7], [1, 2, 3]]),
        ({"seqlen_offsets": [5, 7, 1], "cu_seqlens": [1, 3, 3, 5]}, [-1, 5, 6, 1, 2, -1]),
    ],
)
def test_a_token_is_rotated_at_its_place_in_its_sequence(where, positions, interleaved, inplace, device):
    where = {name: x if isinstance(x, int) else torch.tensor(x, device=device).int() for name, x in where.items()}
    positions, angles = torch.tensor(positions, device=device), torch.rand(8, 2, device=device)
    leaf = torch.randn(*positions.shape, 3, 6, device=device, requires_grad=True)
    expected = turned(leaf, angles[positions] * (positions >= 0)[..., None], interleaved)
    actual = apply_rotary_emb(x := leaf.clone(), angles.cos(), angles.sin(), interleaved, inplace, **where)
    assert_close((actual, x), (expected, expected if inplace else leaf))
    assert_close(*(torch.autograd.grad(each.sin().sum(), leaf) for each in (actual, expected)))


def test_a_position_beyond_the_table_is_refused():
    with pytest.raises(InvalidInputError, match=r"seqlen_offsets plus a token's index.*cos has 4 rows"):
        apply_rotary_emb(torch.ones(1, 3, 1, 4), *torch.ones(2, 4, 2), seqlen_offsets=2)
