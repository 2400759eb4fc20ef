"""One emulated cell of each operator and kernel. `make test-emulated` runs them all."""

import pytest
import torch

from backends.cuda import emulated
from opreg.runtime.dispatch.state import state
from support import case_arguments

CELLS = [
    ("rope", "general", "plain"),
    ("mrope", "general", "plain"),
    ("kv_cache_write", "general", "plain"),
    ("rope_kv_write", "general", "norms"),
    ("mla_cache_write", "general", "plain"),
    ("rope_mla_write", "general", "norm, odd sizes, padding"),
    ("rms_norm", "general", "plain"),
    ("add_rms_norm", "general", "in place"),
    ("act_and_mul", "general", "odd width"),
    ("kv_cache_read", "general", "bad slots"),
    ("copy_blocks", "general", "bad blocks"),
    ("locate_tokens", "general", "empty sequences"),
    ("kv_cache_append", "general", "packed"),
    ("causal_conv1d", "general", "prompts and decodes"),
    ("gated_delta_rule", "hopper", "saved prefixes"),
    ("attention", "general", "packed"),
    ("paged_attention", "decode", "decode, sinks"),
    ("paged_attention", "hopper", "prefill and decode"),
    ("paged_attention", "latent", "latent attention"),
    ("attention_backward", "hopper", "tile edges"),
]


@pytest.mark.parametrize(("op", "variant", "case"), CELLS)
def test_a_kernel_agrees_with_the_reference(op, variant, case):
    emulated.check(op, case_arguments(op, case, dtype=torch.bfloat16), variant)


def test_the_cells_name_every_operator_and_variant_of_the_backend():
    kernels = [(op, variant) for op in state.catalog.specs() for variant in emulated.implementations(op)]
    assert {op for op, _ in kernels} == {op for op, *_ in CELLS}
    assert {variant for _, variant in kernels} == {variant for _, variant, _ in CELLS}
