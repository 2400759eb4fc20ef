"""Attention on several ranks, in two ways, each checked against one process.

    torchrun --nproc-per-node 2 examples/distributed.py

It uses gloo and the CPU unless every rank has a GPU of its own.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from opreg import RotaryEmbedding, registry

attention, merge_attention = registry.get("attention"), registry.get("merge_attention")


def layer(rope: RotaryEmbedding, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The same code serves plain tensors and DTensors."""
    query, key = rope(torch.arange(len(query), device=query.device), query, key)
    out: Tensor = attention(query, key, value, causal=True, soft_cap=30.0)
    return out


def with_sharded_heads(mesh: DeviceMesh, rope: RotaryEmbedding, *qkv: Tensor) -> Tensor:
    """Tensor parallelism: each rank has some of the heads, and needs nothing from the others."""
    out = layer(rope, *(distribute_tensor(rows, mesh, [Shard(1)]) for rows in qkv))
    whole: Tensor = out.full_tensor()  # type: ignore[attr-defined]
    return whole


def with_sharded_keys(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Context parallelism: each rank attends to its part of one long sequence, and the results are merged."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    own = attention(query, key.tensor_split(ranks)[rank], value.tensor_split(ranks)[rank], return_lse=True)
    outs, lses = ([torch.empty_like(part) for _ in range(ranks)] for part in own)
    dist.all_gather(outs, own[0])
    dist.all_gather(lses, own[1])
    out, lse = outs[0], lses[0]
    for other in zip(outs[1:], lses[1:], strict=True):
        out, lse = merge_attention(out, lse, *other)
    return out


def main() -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (ranks,))
    torch.manual_seed(0)  # every rank makes the same inputs
    query, key, value = (torch.randn(2048, heads * ranks, 64).to(device) for heads in (4, 2, 2))
    rope = RotaryEmbedding(64, 64, 2048, 10000).to(device)

    prompt = [rows[:256] for rows in (query, key, value)]
    errors = {
        "heads": with_sharded_heads(mesh, rope, *prompt) - layer(rope, *prompt),
        "keys": with_sharded_keys(query[-1], key, value) - attention(query[-1], key, value),
    }
    for name, error in errors.items():
        if dist.get_rank() == 0:
            print(f"{name} sharded over {ranks} ranks: largest difference from one process {error.abs().max():.1e}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
