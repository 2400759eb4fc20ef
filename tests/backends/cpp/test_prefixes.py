"""`cpp` reads a shared prefix once."""

import pytest
import torch

from forests import random_call
from opreg import Inputs, registry
from opreg.ops.attention.cases import forests
from opreg.ops.attention.cases.forests import Branch, fan

attend = registry.get("paged_attention", backend="cpp")
INPUTS = Inputs("cpu", torch.float32)


@pytest.mark.parametrize("has_tree", [False, True])
def test_random_forests(has_tree):
    for seed in range(20):
        assert attend.check(**random_call(seed, "cpu", torch.float32, has_tree=has_tree)) < 1e-4, seed


def test_a_chain_of_more_levels_than_are_shared():
    ends = [128 << level for level in range(8)]
    branches = [
        Branch(ends[-1] + 9),
        *(Branch(end + 9, 1, 0, end) for end in ends),
        Branch(ends[-1] + 9, 1, 0, ends[-1]),
    ]
    assert attend.check(**forests.call(INPUTS, branches, (1, 1))) < 1e-4


def test_a_key_that_only_one_window_holds_spoils_no_other_sequence():
    arguments = forests.call(INPUTS, [Branch(801), *[Branch(840, 1, 0, 800)] * 3], window=500)
    arguments["value_cache"][arguments["batch"].block_table[0, 20], 3] = torch.nan
    assert attend(**arguments)[0].isnan().flatten(1).any(dim=1).sum() == 1


def test_sharing_changes_the_last_bits_unless_the_call_is_batch_invariant():
    """With a copy of its blocks for each sequence, nothing is shared."""
    shared = forests.call(INPUTS, fan((1, 800), (8, 30)))
    table = shared["batch"].block_table[:, :-1].remainder(forests.NO_BLOCK)
    own = {name: shared[name][table.flatten()] for name in ("key_cache", "value_cache")}
    own["batch"] = type(shared["batch"])(torch.arange(table.numel()).view(table.shape), shared["batch"].kv_lens)
    for is_invariant in (False, True):
        first, second = (attend(**shared | each, batch_invariant=is_invariant)[0] for each in ({}, own))
        torch.testing.assert_close(first, second, rtol=0, atol=1e-5)
        assert torch.equal(first, second) == is_invariant
