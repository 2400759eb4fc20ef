"""What each kernel is compiled for. A kernel takes its traits as one constexpr, and none depends on a length."""

from typing import NamedTuple

from opreg.kit import KvFormat, codings


class PreambleTraits(NamedTuple):
    sm: int
    program_heads: int  # that one program owns
    value_heads: int  # the same for the value, whose heads may be wider
    query_programs: int  # for each token
    key_programs: int
    value_programs: int
    head_size: int
    value_size: int = 0
    block_size: int = 1
    pairs: int = 0  # of elements that are rotated
    is_neox: bool = True
    has_axes: bool = False  # whether a token has three positions, as in MRoPE
    height_pairs: int = 0
    width_pairs: int = 0
    is_interleaved: bool = False
    is_inplace: bool = False
    key_bits: int = 0  # of a packed cache's codes; 0 for a cache of floats
    value_bits: int = 0


class LocateTraits(NamedTuple):
    sm: int
    tokens: int  # that one program owns


class AppendTraits(NamedTuple):
    sm: int
    heads: int  # programs for each row: the query's heads if it is rotated, and otherwise the key's
    key_heads: int
    key_size: int
    value_size: int  # 0 without values
    pairs: int  # of elements that are rotated
    is_neox: bool
    query_step: int  # from one query's position to the next's: 1 or 0


class RowTraits(NamedTuple):
    sm: int
    size: int  # of a row
    dims: int  # that count rows, up to 3
    rows: int  # of a tile
    channels: int
    activation: str = ""  # of act_and_mul, or of a norm's gate
    limit: float | None = None  # these four only for act_and_mul
    alpha: float = 1.0
    up_offset: float = 0.0
    interleaved: bool = False
    key_size: int = 0  # these five only for reading a cache
    value_size: int = 0
    block_size: int = 1
    key_bits: int = 0  # as in PreambleTraits
    value_bits: int = 0


class AttentionTraits(NamedTuple):
    sm: int
    kv_heads: int
    group: int  # query heads for each KV head (GQA)
    head_size: int
    channels: int  # this power of two and the next cover a key's head, so that 576 is not padded to 1024
    more_channels: int
    value_size: int
    value_channels: int
    block_size: int
    tile_rows: int
    tile_keys: int
    edge_keys: int  # as in Tiling
    is_negated: bool  # whether the scale is negative
    has_float64_scores: bool
    is_latent: bool  # a key's first `channels` hold its value, as in MLA, so they are loaded once for both products
    has_tree_window: bool  # a tree and a window, which then counts a draft's depth
    is_invariant: bool  # a row meets the same steps, in the same order, in any tile
    key_bits: int  # as in PreambleTraits
    value_bits: int


class BackwardTraits(NamedTuple):
    """Of both kernels of attention's backward pass. Most fields are those of AttentionTraits."""

    sm: int
    kv_heads: int
    group: int
    head_size: int
    channels: int
    more_channels: int
    value_size: int
    value_channels: int
    tile_rows: int
    tile_keys: int
    has_grad_key: bool = True  # which gradients a launch of `grad_key_value` computes
    has_grad_value: bool = True


class MergePartsTraits(NamedTuple):
    sm: int
    kv_heads: int
    group: int
    size: int
    channels: int
    has_float64_log_sums: bool


class MergeTwoTraits(NamedTuple):
    sm: int
    heads: int
    size: int
    program_rows: int


def code_bits(kv_format: KvFormat | None) -> tuple[int, int]:
    """The traits `key_bits` and `value_bits`."""
    keys, values = (coding.bits if coding else 0 for coding in codings(kv_format))
    return keys, values
