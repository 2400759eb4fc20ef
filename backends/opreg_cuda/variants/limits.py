"""The limits that all of the attention kernels share."""

from opreg import Call
from opreg.kit import Extent, declines_strides
from opreg_native import attention as native

CHUNK = 16  # keys that a kernel can look up together, if they lie in one block
# Beyond these, kernels are built without their shortcuts. Released models stay below both.
LARGE_CAP = 64  # the hardware's tanh errs in proportion to the score
LARGE_SCALE = 16  # a prefill fuses the scale with the row max, which overflows the weights at scores of about 1e8


def declines(call: Call, extent: Extent) -> str | None:
    if call.scale is not None and call.scale <= 0:
        return "takes a row's maximum before scaling, so needs a positive scale"
    if extent.kv_format and any(stride % 4 for name in stored(extent) for stride in call.tensors[name].strides[:2]):
        return "needs the blocks and heads of a packed cache to be a multiple of 4 bytes apart"
    rows = [name for name in ("query", "out", *(() if extent.kv_format else stored(extent))) if name in call.arguments]
    return extent.excess() or native.declines_scale(call) or declines_strides(call, *rows)


def may_have_large_scores(call: Call, fuses_scale: bool = True) -> bool:
    if call.soft_cap:
        return bool(call.soft_cap > LARGE_CAP)
    return fuses_scale and native.score_scale(call) > LARGE_SCALE


def has_whole_chunks(extent: Extent) -> bool:
    return bool(extent.block_size is None or extent.block_size % CHUNK == 0)


def stored(extent: Extent) -> tuple[str, str]:
    """The names of the keys and the values."""
    return ("key", "value") if extent.block_size is None else ("key_cache", "value_cache")
