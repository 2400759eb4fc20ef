"""One cell of each kernel that the emulator runs. `make test-emulated` runs them all."""

import pytest
import torch

from backends.cuda import emulated
from support import case_arguments


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("rope_kv_write", "norms"),
        ("rope_mla_write", "norm, odd sizes, padding"),
        ("add_rms_norm", "in place"),
        ("act_and_mul", "odd width"),
        ("kv_cache_read", "bad slots"),
        ("copy_blocks", "bad blocks"),
        ("attention_backward", "tile edges"),
    ],
)
def test_a_kernel_agrees_with_the_reference(op, case):
    emulated.check(op, case_arguments(op, case, dtype=torch.bfloat16), *emulated.implementations(op))
