"""What backends promise besides their results."""

import pytest
import torch

from opreg import registry
from support import case_arguments, only, python, targets

MEMORY = """
import resource, sys, torch
from opreg import registry
queries, keys, heads = map(int, sys.argv[1:])
query, key = (torch.ones(tokens, heads, 128, dtype=torch.bfloat16) for tokens in (queries, keys))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
registry.get("attention", backend="torch")(query, key, key, causal=True, soft_cap=30.0)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.parametrize("sizes", [(1, 32768, 64), (8192, 8192, 6)], ids=["decode", "prefill"])
def test_torch_attends_within_a_gigabyte(sizes):
    """All scores, or a float32 copy of the keys and values, would take over 1.5 GB."""
    assert int(python("-c", MEMORY, *sizes).stdout) < 2**20  # KiB


@pytest.mark.parametrize("cache_dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("backend", "device"), targets("kv_cache_write"))
def test_every_16_bit_value_is_quantised_by_a_true_division(backend, device, dtype, cache_dtype):
    scales = torch.cat([torch.rand(24) * 4, torch.tensor([1, 3, 7, 2 - 2**-23, 1e-30, 1e30, 1e-11, 1e11])])
    rows = torch.arange(-(2**15), 2**15).short().view(dtype).view(512, 1, 128).repeat(1, len(scales), 1)
    caches = torch.zeros(2, 512, 1, len(scales), 128, dtype=cache_dtype, device=device)
    with only(backend):
        given = rows.to(device)
        registry.get("kv_cache_write")(
            given, given, *caches, torch.arange(512, device=device), k_scale=scales.to(device)
        )
    limit = torch.finfo(cache_dtype).max
    expected = (rows.float() / scales[:, None]).clamp(-limit, limit).to(cache_dtype)
    actual = caches[0, :, 0].cpu()
    assert torch.equal(actual.float().isnan(), rows.isnan())
    assert torch.equal(actual.view(torch.uint8)[~rows.isnan()], expected.view(torch.uint8)[~rows.isnan()])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "case", "backend"),
    [
        *(
            (*call, backend)
            for call in [("rope_kv_write", "e4m3"), ("attention", "packed"), ("paged_attention", "changing mix")]
            for backend in ("cuda", "triton")
        ),
        ("attention_backward", "every option", "triton"),
    ],
)
def test_our_gpu_kernels_never_synchronise(op, case, backend):
    arguments = case_arguments(op, case, "cuda", torch.float16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        registry.get(op, backend=backend)(**arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_flashinfer_plans_once_for_each_batch_and_set_of_options():
    arguments = case_arguments("paged_attention", device="cuda", dtype=torch.float16)
    with only("flashinfer"):
        for soft_cap in (None, 30.0, None, 30.0):
            registry.get("paged_attention")(**arguments | {"soft_cap": soft_cap})
    assert len(arguments["batch"].plans) == 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("op", ["rope", "paged_attention"])
def test_a_kernel_runs_where_its_tensors_are(op, backend):
    with torch.cuda.device(0):
        assert (
            registry.get(op).check(**case_arguments(op, device="cuda:1", dtype=torch.float16), backend=backend) < 0.01
        )


def test_cpp_gives_the_same_bits_on_any_number_of_threads():
    arguments, attend, threads = (
        case_arguments("attention", "decode"),
        registry.get("attention", backend="cpp"),
        torch.get_num_threads(),
    )
    try:
        results = [(torch.set_num_threads(count), attend(**arguments))[1] for count in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)
