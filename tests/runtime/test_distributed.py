"""Two gloo processes against one."""

import os
import re
import sys

import pytest
import torch
import torch.distributed as dist

from opreg import InvalidInputError, registry
from opreg.core.call import map_tensors, named_tensors
from opreg.runtime.dispatch.state import state
from support import ROOT, case_arguments, python


def torchrun(script, **environment):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    run = python(*launcher, script, PYTHONPATH=os.pathsep.join(sys.path), CUDA_VISIBLE_DEVICES="", **environment)
    assert run.returncode == 0, run.stderr[-3000:]
    return run


def test_the_example_equals_one_process_and_builds_each_kernel_once(tmp_path):
    run = torchrun(ROOT / "examples" / "distributed.py", OPREG_CACHE_DIR=str(tmp_path))
    errors = [float(error) for error in re.findall(r"from one process (\S+)", run.stdout)]
    assert len(errors) == 2
    assert max(errors) < 1e-5
    assert run.stderr.count("opreg: building") == len(list(tmp_path.rglob("*.so")))


def test_every_operator_takes_sharded_heads_and_refuses_other_placements():
    assert torchrun(__file__).stdout.count("checked") == 2


def check_on_this_rank():
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))

    def whole(tensor):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    for op, spec in state.catalog.specs().items():
        if spec.head_dims is None:  # it gets each rank's own tensors
            continue
        plain = case_arguments(op, "keys of 32, group of 5" if op == "gated_delta_rule" else None)  # two key heads
        dims = {
            name: dim % plain[name].dim() for name, dim in spec.head_dims(plain).items() if plain.get(name) is not None
        }
        sharded = plain | {
            name: distribute_tensor(plain[name].clone(), mesh, [Shard(dim)]) for name, dim in dims.items()
        }
        actual, expected = registry.get(op)(**sharded), registry.get(op)(**plain)
        torch.testing.assert_close(tuple(map(whole, actual)) if isinstance(actual, tuple) else whole(actual), expected)
        after = [dict(named_tensors(arguments)) for arguments in (map_tensors(whole, sharded), plain)]
        torch.testing.assert_close(*after, equal_nan=True)

    attention, (query, key) = registry.get("attention"), (torch.randn(4, heads, 8) for heads in (6, 3))
    by_head = distribute_tensor(query, mesh, [Shard(1)])
    for cause, arguments in {
        "only heads are sharded": [distribute_tensor(query, mesh, [Shard(0)])] * 3,
        "key is placed as": [by_head, query, query],
        "do not divide evenly": [by_head, *[distribute_tensor(key, mesh, [Shard(1)])] * 2],
        "plain tensor among DTensors": [query, by_head, by_head],
    }.items():
        with pytest.raises(InvalidInputError, match=cause):
            attention(*arguments)

    shared = key[:, :1].clone().requires_grad_()
    replicated = distribute_tensor(shared.detach(), mesh, [Replicate()]).requires_grad_()
    attention(query, shared, shared).sum().backward()
    attention(by_head, replicated, replicated).full_tensor().sum().backward()
    torch.testing.assert_close(replicated.grad.full_tensor(), shared.grad)
    print("checked")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.manual_seed(0)
    check_on_this_rank()
