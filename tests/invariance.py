"""One sequence through every way in which an engine or a trainer may compute its tokens."""

import torch

from opreg import Inputs, PagedBatch

OPTIONS = {"plain": {}, "cap and sinks": {"soft_cap": 30.0, "sinks": True}, "window": {"window": 150}}


def assert_same_bits(run, device, dtype, length, heads=(4, 2), sizes=(64, 64), block_size=16, sinks=False, **options):
    """`run(arguments, op)` attends. The trainer's whole prompt is the yardstick."""
    inputs = Inputs(device, dtype)
    query = inputs.normal(length, heads[0], sizes[0], std=2)
    key, value = (inputs.normal(length, heads[1], size) for size in sizes)
    options |= {"batch_invariant": True, "return_lse": True, "causal": True, "scale": sizes[0] ** -0.5}
    options["sinks"] = inputs.normal(heads[0], dtype=torch.float32) if sinks else None
    whole = run({"query": query, "key": key, "value": value, **options}, "attention")

    width = -(-length // block_size)
    caches = {name: inputs.empty(width * block_size, *x.shape[1:]) for name, x in (("key", key), ("value", value))}
    caches["key"][:length], caches["value"][:length] = key, value
    caches = {f"{name}_cache": x.unflatten(0, (width, -1)).flip(0) for name, x in caches.items()}
    blocks = list(reversed(range(width)))
    decodes = [(stop - 1, stop) for stop in (1, 129, length - 77, length)]
    for spans in (decodes, decodes[-1:], [(length - 45, length - 40), (length - 230, length - 99), (3, 70)]):
        lengths = [stop for _, stop in spans], [stop - start for start, stop in spans]
        batch = PagedBatch.from_lists([blocks] * len(spans), *lengths, device=device)
        rows = torch.cat([torch.arange(*span) for span in spans])
        parts = run({"query": query[rows], "batch": batch, **caches, **options}, "paged_attention")
        torch.testing.assert_close(parts, tuple(x[rows] for x in whole), rtol=0, atol=0)
