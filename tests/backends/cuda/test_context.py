"""The `cuda` backend assumes nothing of the calling thread's CUDA context, and leaves it as it was."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opreg import registry
from opreg.core.call import as_tuple, named_tensors
from opreg.runtime.dispatch.comparison import bits
from support import case_arguments, python

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

CALLS = [
    ("rope", "in place"),
    ("kv_cache_write", "e4m3"),
    ("paged_attention", "decode"),
    ("paged_attention", "prefill and decode"),
]
ON_GPU_1 = """
import torch
from opreg import registry
rows, slots = torch.ones(2, 1, 64, device="cuda:1"), torch.tensor([3, 0], device="cuda:1")
keys, values = torch.zeros(2, 1, 16, 1, 64, device="cuda:1")
before = torch._C._cuda_hasPrimaryContext(0)
registry.get("kv_cache_write", backend="cuda")(rows, rows, keys, values, slots)
assert torch._C._cuda_hasPrimaryContext(0) == before
assert keys.cpu().sum() == 128
"""


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def outcome(op, case, device="cuda", call=lambda function: function()):
    """The bits of the results and the arguments after the call."""
    arguments = case_arguments(op, case, device, torch.bfloat16)
    torch.cuda.synchronize(device)
    results = as_tuple(call(lambda: registry.get(op, backend="cuda")(**arguments)))
    return [bits(tensor).cpu() for tensor in (*results, *(tensor for _, tensor in named_tensors(arguments)))]


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize(("op", "case"), CALLS)
def test_a_call_may_be_a_threads_first_use_of_cuda(op, case):
    expected = outcome(op, case)  # which also leaves the allocator with blocks, so that the thread allocates none
    assert all(map(torch.equal, outcome(op, case, call=in_a_new_thread), expected))


@two_gpus
@pytest.mark.parametrize(("op", "case"), CALLS)
def test_the_tensors_need_not_lie_on_the_current_device(op, case):
    outcome(op, case, "cuda:0")
    context = current_context()
    registry.get(op).check(**case_arguments(op, case, "cuda:1", torch.bfloat16), backend="cuda")
    assert (torch.cuda.current_device(), current_context()) == (0, context)


@two_gpus
def test_a_call_on_one_gpu_makes_no_context_on_another():
    run = python("-c", ON_GPU_1)
    assert run.returncode == 0, run.stderr
