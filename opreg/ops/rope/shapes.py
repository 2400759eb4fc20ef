"""How the tokens and heads of a rotation's arguments are laid out."""

import math
from collections.abc import Sequence

from opreg.core.call import Call, TensorInfo
from opreg.core.validation import need


def token_shape(call: Call) -> tuple[int, ...]:
    """The leading dimensions of the query: those of the positions, without MRoPE's axis."""
    shape: tuple[int, ...] = call.positions.shape
    return shape[1:] if call.arguments.get("sections") is not None and len(shape) > 1 else shape


def count_heads(name: str, rows: TensorInfo, tokens: Sequence[int], head_size: int) -> int:
    """The number of heads in `rows`, which is [*tokens, H * head_size] or [*tokens, H, head_size]."""
    lead, rest = rows.shape[: len(tokens)], rows.shape[len(tokens) :]
    heads = rest[0] if len(rest) == 2 else math.prod(rest) // head_size
    if lead != tuple(tokens) or heads == 0 or rest != ((heads, head_size) if len(rest) == 2 else (heads * head_size,)):
        start = ", ".join(map(str, tokens))
        need(False, name, rows, f"of shape [{start}, H * {head_size}] or [{start}, H, {head_size}]")
    return heads
