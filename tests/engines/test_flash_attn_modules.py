"""The submodules of `opreg.flash_attn`."""

import pytest
import torch
from torch.testing import assert_close

from opreg import InvalidInputError, flash_attn
from opreg.flash_attn import bert_padding, flash_attn_interface
from opreg.flash_attn.layers import rotary
from opreg.flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
from opreg.flash_attn.ops import rms_norm as older
from opreg.flash_attn.ops.triton.layer_norm import RMSNorm, layer_norm_fn, rms_norm_fn
from opreg.flash_attn.ops.triton.rotary import apply_rotary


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


def test_rows_are_picked_beside_a_residual_and_the_gradients_add_up():
    x = torch.tensor([[1.0], [2.0], [3.0]], requires_grad=True)
    rows, residual = bert_padding.index_first_axis_residual(x, torch.tensor([2]))
    (rows.sum() + residual.sum()).backward()
    assert (rows.tolist(), x.grad.flatten().tolist()) == ([[3]], [1, 1, 2])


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
    with pytest.raises(InvalidInputError, match=r"seqlen_offsets plus a token's index holds 4.*cos has 4 rows"):
        apply_rotary_emb(torch.ones(1, 3, 1, 4), *torch.ones(2, 4, 2), seqlen_offsets=torch.tensor([2]))


def with_gradients(results, *leaves):
    results = results if isinstance(results, tuple) else (results,)
    return results, torch.autograd.grad(sum(each.float().sin().sum() for each in results), leaves)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_conjugate_and_the_rotation_in_torch_follow_the_formula(interleaved):
    x, angles = torch.randn(2, 3, 2, 6), torch.rand(2, 3, 2)
    backwards = apply_rotary(x, angles[0].cos(), angles[0].sin(), interleaved=interleaved, conjugate=True)
    assert_close(backwards, turned(x, -angles[0], interleaved))
    for own in (angles, angles[0]):
        assert_close(rotary.apply_rotary_emb_torch(x, own.cos(), own.sin(), interleaved), turned(x, own, interleaved))
    assert rotary.rotate_half(torch.tensor([1, 2, 3, 4]), interleaved).tolist() == (
        [-2, 1, -4, 3] if interleaved else [-3, -4, 1, 2]
    )


def by_roformer(x, first_position, sign=0, interleaved=False):
    """With `dim` 4 and `base` 100. `sign` is that of xPos's power, whose `scale_base` is 8 and whose middle is 4."""
    positions = first_position + torch.arange(x.shape[1])[:, None]
    growth = torch.tensor([2 / 7, 9 / 14]).log() * sign * (positions - 4) / 8
    return turned(x, positions * torch.tensor([1, 0.1]) - 1j * growth, interleaved)


@pytest.mark.parametrize("form", ["qkv", "grouped", "q and kv"])
@pytest.mark.parametrize(("scale_base", "interleaved"), [(None, False), (None, True), (8, False)])
def test_the_module_rotates_queries_and_keys_in_place(form, scale_base, interleaved):
    leaf, sign = torch.randn(2, 3, 6, 6, requires_grad=True), scale_base is not None
    q, k, v = leaf.split([4, 1, 1] if form == "grouped" else 2, dim=2)
    expected = torch.cat([by_roformer(q, 5, sign, interleaved), by_roformer(k, 5, -sign, interleaved), v], dim=2)
    module, x = RotaryEmbedding(4, 100, interleaved, scale_base), leaf.clone()
    with torch.inference_mode():  # whose tables must serve training too
        module(torch.ones(1, 8, 3, 1, 4))
    if form == "qkv":
        returned = module(x.view(2, 3, 3, 2, 6), seqlen_offset=5).flatten(2, 3)
    elif form == "grouped":
        returned = module(x, seqlen_offset=torch.tensor([5, 5]), num_heads_q=4)
    else:
        q, kv = module(x[:, :, :2], x[:, :, 2:].unflatten(2, (2, 2)), seqlen_offset=5)
        returned = torch.cat([q, kv.flatten(2, 3)], dim=2)
    assert_close(x, expected)
    assert_close(with_gradients(returned, leaf), with_gradients(expected, leaf))


def test_the_keys_of_a_packed_kv_are_rotated_in_place():
    kv, angles = torch.randn(1, 3, 2, 2, 6), torch.rand(4, 2)
    expected = torch.stack([turned(kv[:, :, 0], angles[1:], False), kv[:, :, 1]], dim=2)
    assert rotary.apply_rotary_emb_kv_(kv, angles.cos(), angles.sin(), seqlen_offsets=1) is kv
    assert_close(kv, expected)


def test_a_module_in_16_bits_still_turns_far_positions_rightly_and_has_no_state():
    module, qkv = RotaryEmbedding(4, 100).bfloat16(), torch.randn(1, 2, 3, 1, 4)
    module(qkv.clone())
    assert_close(module(qkv.clone(), seqlen_offset=900)[:, :, 0], by_roformer(qkv[:, :, 0], 900), rtol=0, atol=1e-4)
    assert not module.state_dict()


def test_a_bad_rotation_is_refused_before_anything_is_written():
    qkv, (cos, sin) = torch.ones(1, 3, 3, 1, 4), torch.rand(2, 3, 2)
    for call, cause in [
        (lambda: rotary.apply_rotary_emb_qkv_(qkv, cos, sin, cos[:2], sin[:2]), "cos has 2 rows"),
        (lambda: rotary.apply_rotary_emb_qkv_(qkv[:, :, :, 0], cos, sin), "num_heads_q=None"),
        (lambda: rotary.apply_rotary_emb_kv_(qkv, cos, sin), "kv is of shape"),
        (lambda: RotaryEmbedding(4)(qkv, seqlen_offset=torch.tensor([1])), "max_seqlen must be given"),
        (lambda: RotaryEmbedding(4, pos_idx_in_fp32=False), "pos_idx_in_fp32"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            call()
    assert (qkv == 1).all()


def normed(x, weight, bias=0, eps=1e-6):
    return x / (x.double().square().mean(-1, keepdim=True) + eps).sqrt().float() * weight + bias


def test_every_term_of_the_norms_follows_the_formula_with_its_gradient(device):
    rows, vectors = (torch.randn(*shape, 8, device=device, requires_grad=True) for shape in ((3, 2, 5), (4,)))
    (x, x1, residual), (w, b, w1, b1), factors = rows, vectors, torch.rand(2, 5, device=device)
    total, scaled = x + x1 + residual, x * factors[..., None] * w1 + residual
    centred = x - x.mean(-1, keepdim=True)
    for actual, expected in [
        (older.rms_norm(x, w, 0.5), normed(x, w, eps=0.5)),
        (rms_norm_fn(x, w, None, residual, prenorm=True), (normed(x + residual, w), x + residual)),
        (rms_norm_fn(x, w, None, zero_centered_weight=True), normed(x, 1 + w)),
        (rms_norm_fn(x, w, b, zero_centered_weight=True), normed(x, 1 + w, b)),
        (rms_norm_fn(x, w, b, residual, x1, w1, b1, prenorm=True), (normed(total, w, b), normed(total, w1, b1), total)),
        (layer_norm_fn(x, w, b), normed(centred, w, b)),
        (older.dropout_add_rms_norm(x, residual, w, b, 0, 1e-6, factors, w1, True), (normed(scaled, w, b), scaled)),
        (
            older.dropout_add_rms_norm_parallel_residual(x, x1, residual, w, b, w1, None, 0, 1e-6),
            (normed(total, w, b), normed(total, w1)),
        ),
    ]:
        assert_close(actual, expected)
        gradients = (
            torch.autograd.grad(sum(each.sin().sum() for each in results), (rows, vectors), retain_graph=True)
            for results in (actual, expected)
        )
        assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bias", [None, torch.zeros(8)], ids=["fused", "in steps"])
@pytest.mark.parametrize(
    ("residual", "in_fp32", "dtype"),
    [
        (None, False, torch.bfloat16),
        (None, True, torch.float32),
        (torch.bfloat16, True, torch.bfloat16),
        (torch.float32, False, torch.float32),
    ],
)
def test_the_sum_has_the_residuals_dtype(residual, in_fp32, dtype, bias):
    x, weight = torch.randn(3, 8).bfloat16(), torch.ones(8)
    total, residual = x.float() + (residual is not None), residual and torch.ones(3, 8, dtype=residual)
    expected = normed(total, weight).bfloat16(), total.to(dtype)
    assert_close(rms_norm_fn(x, weight, bias, residual, prenorm=True, residual_in_fp32=in_fp32), expected)
    assert_close(older.dropout_add_rms_norm(x, residual, weight, bias, 0, 1e-6, None, weight, True, in_fp32), expected)


def test_the_results_go_where_they_are_asked_to():
    x, weight, total = torch.randn(3, 8), torch.rand(8), torch.empty(3, 8)
    expected = normed(x, weight), x.clone()
    assert_close(rms_norm_fn(x, weight, None, out_dtype=torch.half), expected[0].half())
    assert_close(rms_norm_fn(y := x.clone(), weight, None, prenorm=True, out=y), expected)
    rms_norm_fn(x, weight, None, out=x, residual_out=total)
    assert_close((x, total), expected)


def test_the_modules_load_a_checkpoint_and_drop_out_only_in_training():
    x, weight = torch.ones(50, 8), torch.rand(8)
    for module in (RMSNorm(8, dropout_p=0.5), older.RMSNorm(8), older.DropoutAddRMSNorm(8, p=0.5)):
        assert (module.weight == 1).all()
        module.load_state_dict({"weight": weight})
        assert_close(module.eval()(x), normed(x, weight, eps=1e-5))
    assert_close(RMSNorm(8, zero_centered_weight=True)(x), normed(x, 1, eps=1e-5))
    for total in (RMSNorm(8, dropout_p=0.5)(x, prenorm=True)[1], older.DropoutAddRMSNorm(8, True, 0.5)(x)[1]):
        assert total.unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    "change",
    [{"return_dropout_mask": True}, {"dropout_p": 1.0}, {"rowscale": torch.ones(2)}, {"x1": torch.ones(8)}],
    ids=lambda change: next(iter(change)),
)
def test_a_bad_option_of_a_norm_is_refused_by_name(change):
    with pytest.raises(InvalidInputError, match=f"^{next(iter(change))} "):
        rms_norm_fn(torch.ones(3, 8), torch.ones(8), None, **change)


def test_a_layer_of_these_modules_compiles_whole():
    norm, turn = RMSNorm(6), RotaryEmbedding(4, 100)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: turn(norm(x, x))[:, :, 0], fullgraph=True, backend="aot_eager")
    for tokens in (3, 5, 4):
        x = torch.randn(2, tokens, 3, 1, 6, requires_grad=True)
        expected = by_roformer(normed(2 * x, 1, eps=1e-5)[:, :, 0], 0)
        assert_close(with_gradients(compiled(x), x), with_gradients(expected, x), rtol=1e-4, atol=1e-4)
