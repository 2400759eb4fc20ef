"""Of a block table, exactly the entries whose keys a query sees must name a block."""

from itertools import product

import pytest
import torch

from opreg import InvalidInputError, PagedBatch, registry

BLOCKS, BLOCK_SIZE = 3, 4
KV_LENS, BOUNDS = [9, 16, 0, 7], [0, 1, 4, 5, 5]  # the last sequence has keys, but no query


@pytest.mark.parametrize("width", [5, 300])
@pytest.mark.parametrize("missing", [-1, BLOCKS])
@pytest.mark.parametrize(("window", "used"), [(None, [{0, 1, 2}, {0, 1, 2, 3}]), (2, [{1, 2}, {3}])])
def test_a_missing_block_is_refused_only_where_it_is_used(width, missing, window, used):
    attend = registry.get("paged_attention", backend="torch")
    query, cache = torch.randn(5, 1, 8), torch.randn(BLOCKS, BLOCK_SIZE, 1, 8)
    refused = [set() for _ in KV_LENS]
    for sequence, column in product(range(len(KV_LENS)), range(5)):
        table = torch.zeros(len(KV_LENS), width, dtype=torch.int32)
        table[sequence, column] = missing
        try:
            attend(query, cache, cache, PagedBatch(table, torch.tensor(KV_LENS), torch.tensor(BOUNDS)), window=window)
        except InvalidInputError as error:
            assert f"batch.block_table holds {missing}" in str(error)
            refused[sequence].add(column)
    assert refused == [*used, set(), set()]
