"""Between a padded batch and the packed rows of `flash_attn_varlen_func`. All of these have gradients."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg.engines.flash_attn.options import bad_shape

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` that `indices` name."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Those rows, and all of `input` for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` in those that `indices` name."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens that a mask marks. This waits for the GPU, as in `flash_attn`.

    Args:
        hidden_states: `[batch, seqlen, ...]`.
        attention_mask: `[batch, seqlen]`, true or 1 for a token.
        unused_mask: The same, for further rows that are packed but do not count as used.

    Returns:
        The packed rows, their indices among `batch * seqlen`, `cu_seqlens`, `max_seqlen`, and each used length.
    """
    is_used = attention_mask != 0
    is_kept = is_used if unused_mask is None else is_used | (unused_mask != 0)
    return *_pack(hidden_states, is_kept, is_kept.sum(dim=-1)), is_used.sum(dim=-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, where a row of the batch holds several sequences.

    A row of `attention_mask_in_length`, `[batch, seqlen]`, has their lengths and then zeros.
    """
    lengths = attention_mask_in_length
    is_kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(dim=-1, keepdim=True)
    return _pack(hidden_states, is_kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`: `[batch, seqlen, ...]`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def _pack(hidden_states: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if is_kept.shape != hidden_states.shape[:2]:
        raise bad_shape("the mask", is_kept, ", ".join(map(str, hidden_states.shape[:2])))
    indices = is_kept.flatten().nonzero()[:, 0]
    lengths = pad(lengths, (1, 0))
    rows = index_first_axis(hidden_states.flatten(0, 1), indices)
    return rows, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
