"""What a release pickled opens whole. The files in `tests/data/release-*` never change."""

import pytest
import torch

from opreg import MRotaryEmbedding, PagedBatch, RotaryEmbedding, registry
from support import DATA

LAYERS = [
    "default",
    "linear",
    "dynamic",
    "yarn",
    "deepseek_yarn",
    "llama3",
    "longrope",
    "proportional",
    "mrope",
    "bfloat16",
    "assigned",
]


@pytest.fixture(scope="module")
def saved():
    return torch.load(DATA / "release-0.1.0" / "pickles.pt", weights_only=False)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_its_table_and_its_results(name, saved):
    layer, description, table, arguments, results = saved["layers"][name]
    assert type(layer) is (MRotaryEmbedding if name == "mrope" else RotaryEmbedding)
    assert repr(layer) == description
    torch.testing.assert_close(layer.cos_sin_cache, table)
    torch.testing.assert_close(layer(*arguments), results)


def test_operators_are_the_registrys_own(saved):
    assert len(saved["operators"]) == 21
    for (name, backend), operator in saved["operators"].items():
        assert operator is registry.get(name, backend=backend)


def test_a_batch_that_was_used_serves_again(saved):
    batch, query, cache, result = saved["batch"]
    assert type(batch) is PagedBatch
    assert (batch.max_q_len, batch.max_kv_len) == (1, 7)
    torch.testing.assert_close(registry.get("paged_attention")(query, cache, cache, batch), result)
