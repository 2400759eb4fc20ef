"""`causal_conv1d` and `gated_delta_rule`. The rule's variants differ in the instructions of a chunked prefill."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg import Call, kit
from opreg_cuda import nvcc
from opreg_cuda.claims import implement
from opreg_native import recurrent
from opreg_native.kv_cache import with_mark

MOST_BLOCKS = 2**31 - 1
WIDTHS = range(2, 9)
LARGEST_KEY = 256
# As in csrc/recurrent/chunks.cuh.
CHUNK = 64
LONGEST_UNCHUNKED = 8
CHUNKED_KEY_SIZES = (32, 64, 96, 128)


def _declines_blocks(call: Call, rows: kit.TensorInfo, blocks_of_a_token: int) -> str | None:
    if (call.batch.slots.shape[0] + rows.shape[0] + 2) * blocks_of_a_token > MOST_BLOCKS:
        return "has more work than one launch takes"
    return recurrent.declines_count(rows)


def declines_conv(call: Call) -> str | None:
    if call.weight.shape[1] not in WIDTHS:
        return f"takes a width of {WIDTHS[0]} to {WIDTHS[-1]}"
    return _declines_blocks(call, call.x, -(-call.x.shape[1] // 512))


def load_conv(call: Call) -> recurrent.ConvKernel:
    defines = recurrent.conv_defines(call) | {"has_bias": bool(call.bias)}
    return nvcc.load(recurrent.ConvKernel, "recurrent/conv.cu", nvcc.architecture(call.device), defines)


def declines_rule(call: Call, is_hopper: bool) -> str | None:
    _, heads, value_size = call.value.shape
    if is_hopper and kit.gpu_of(call.device).sm != 90:
        return "needs a Hopper GPU"
    if is_hopper and not is_chunked(call):
        return f"takes 16-bit keys of a size in {CHUNKED_KEY_SIZES}, and values of a multiple of 8"
    if call.key.shape[2] > LARGEST_KEY:
        return f"takes keys of up to {LARGEST_KEY} elements"
    return _declines_blocks(call, call.value, heads * -(-value_size // 32))


def is_chunked(call: Call) -> bool:
    return bool(call.dtype.itemsize == 2 and call.key.shape[2] in CHUNKED_KEY_SIZES and call.value.shape[2] % 8 == 0)


def rule_defines(call: Call, is_hopper: bool) -> dict[str, object]:
    hardware = {"is_hopper": is_hopper, "shared_bytes": kit.gpu_of(call.device).shared_bytes}
    return recurrent.rule_defines(call) | hardware | {"chunks": is_chunked(call)}


def load_rule(call: Call, is_hopper: bool) -> recurrent.RuleKernel:
    defines = rule_defines(call, is_hopper)
    kernel = nvcc.load(recurrent.RuleKernel, "recurrent/delta_rule.cu", nvcc.architecture(call.device), defines)
    return partial(_with_workspace, kernel, _record_bytes(call)) if defines["chunks"] else kernel


def _record_bytes(call: Call) -> int:
    """Two triangles of ten blocks; then three decayed copies of the rows, or only their factors."""
    key_size = int(call.key.shape[2])
    stores_rows = call.log_decay.ndim == 3 or call.dtype == torch.float16
    return 20 * 512 + ((3 * CHUNK * 2 + 4) * key_size if stores_rows else CHUNK * 8 + 128)


def _with_workspace(kernel: Callable[..., None], record_bytes: int, *arguments: Any) -> None:
    out, query, key, value, *_, slots, cu_seqlens_q, _, _, _ = arguments
    (tokens, heads, _), (sequences,) = out.shape, slots.shape
    if cu_seqlens_q is None or tokens <= LONGEST_UNCHUNKED or not sequences:
        kernel(*arguments)
        return
    chunks = tokens // CHUNK + min(sequences, tokens // LONGEST_UNCHUNKED)
    workspace = out.new_empty(chunks * heads * record_bytes + 32 * (sequences + 1), dtype=torch.uint8)
    rows = [_in_vectors(each) for each in (out, query, key, value)]
    kernel(*rows, *arguments[4:], 1, workspace)
    if rows[0] is not out:
        out.copy_(rows[0])


def _in_vectors(rows: Tensor) -> Tensor:
    """`rows`, or a copy if its heads cannot be read 16 bytes at a time."""
    of_token, of_head, of_element = rows.stride()
    if of_element == 1 and of_token and of_head and (of_token | of_head) % 8 == 0 and kit.is_aligned(rows):
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


claim = partial(implement, features=["strided"], marks_skips=True)
claim("causal_conv1d", declines=declines_conv, prepare=with_mark("causal_conv1d", load_conv))(recurrent.causal_conv1d)
for variant, is_hopper in {"hopper": True, "general": False}.items():
    claim(
        "gated_delta_rule",
        variant=variant,
        declines=partial(declines_rule, is_hopper=is_hopper),
        prepare=with_mark("gated_delta_rule", partial(load_rule, is_hopper=is_hopper)),
    )(recurrent.gated_delta_rule)
