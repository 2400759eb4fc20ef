"""The host's time that `opreg.flash_attn` adds to the direct call of the operators, on inputs too small to matter."""

import timeit
from collections.abc import Callable, Iterator

import torch

from benchmarks.eager import DEVICE
from benchmarks.record import Record
from opreg import PagedBatch, attention, flash_attn_interface, kv_cache_write, paged_attention, rope_kv_write
from opreg.flash_attn import flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func, flash_attn_with_kvcache

ROUNDS, CALLS = 200, 50

Call = Callable[[], torch.Tensor]


def rows() -> Iterator[tuple[str, Call, Call]]:
    """A name, the adapter's call, and the direct one, whose indices were made beforehand."""
    qkv = torch.randn(2, 1, 3, 1, 64, device=DEVICE).bfloat16()
    q, k, v = qkv.unbind(2)
    q3, k3, v3 = qkv[:, 0].unbind(1)
    keys, values = torch.randn(2, 2, 16, 1, 64, device=DEVICE).bfloat16()
    ends = torch.arange(3, dtype=torch.int32, device=DEVICE)
    table, lengths = ends[:2, None], ends[1:]
    slots, longer = table[:, 0] * 16 + lengths, lengths + 1

    angles = torch.rand(16, 32, device=DEVICE)
    cos, sin = angles.cos(), angles.sin()
    cos_sin, turned, batch = torch.cat([cos, sin], dim=1), q3.clone(), PagedBatch(table, longer, ends)

    def decode(kv_lens: torch.Tensor = lengths) -> torch.Tensor:
        return paged_attention(q3, keys, values, PagedBatch(table, kv_lens))

    def append_and_decode() -> torch.Tensor:
        kv_cache_write(k3, v3, keys, values, slots)
        return decode(longer)

    def rotate_append_and_decode() -> torch.Tensor:
        """It rotates the query in place, so only its first result can be compared."""
        rope_kv_write(lengths, turned, k3, v3, 64, cos_sin, keys, values, slots, is_neox=False)
        return paged_attention(turned, keys, values, PagedBatch(table, longer))

    yield "`flash_attn_func`", lambda: flash_attn_func(q, k, v, causal=True), lambda: attention(q, k, v, causal=True)
    yield (
        "`flash_attn_qkvpacked_func`",
        lambda: flash_attn_qkvpacked_func(qkv, causal=True),
        lambda: attention(*qkv.unbind(2), causal=True),
    )
    yield (
        "`flash_attn_varlen_func`",
        lambda: flash_attn_varlen_func(q3, k3, v3, ends, ends, 1, 1, causal=True),
        lambda: attention(q3, k3, v3, causal=True, cu_seqlens_q=ends, cu_seqlens_k=ends, max_q_len=1, max_kv_len=1),
    )
    yield (
        "`flash_attn_with_kvcache`, block table",
        lambda: flash_attn_with_kvcache(q, keys, values, cache_seqlens=lengths, block_table=table),
        decode,
    )
    yield "The same, no table", lambda: flash_attn_with_kvcache(q, keys, values, cache_seqlens=lengths), decode
    yield (
        "The same, appending",
        lambda: flash_attn_with_kvcache(q, keys, values, k, v, cache_seqlens=lengths),
        append_and_decode,
    )
    yield (
        "Appending, block table",
        lambda: flash_attn_with_kvcache(q, keys, values, k, v, cache_seqlens=lengths, block_table=table),
        append_and_decode,
    )
    yield (
        "The same, rotating",
        lambda: flash_attn_with_kvcache(q, keys, values, k, v, cos, sin, cache_seqlens=lengths, block_table=table),
        rotate_append_and_decode,
    )
    yield (
        "Version 3's `flash_attn_with_kvcache`, packed",
        lambda: flash_attn_interface.flash_attn_with_kvcache(
            q3, keys, values, cache_seqlens=lengths, page_table=table, cu_seqlens_q=ends, max_seqlen_q=1, causal=True
        ),
        lambda: paged_attention(q3, keys, values, PagedBatch(table, lengths, ends, max_q_len=1)),
    )
    yield "`PagedBatch.locate`, over a copy of its slots", lambda: batch.locate(2, 16)[1], slots.long().clone


@torch.inference_mode()
def main() -> None:
    record = Record("flash_attn", DEVICE)
    for name, *calls in rows():
        torch.testing.assert_close(*(call().flatten() for call in calls))
        rounds = [[timeit.timeit(call, number=CALLS) * 1e6 / CALLS for call in calls] for _ in range(ROUNDS)]
        adapted, direct = map(min, zip(*rounds, strict=True))
        record.add(name, {"direct": direct, "added": adapted - direct}, [])
    record.show()


if __name__ == "__main__":
    main()
