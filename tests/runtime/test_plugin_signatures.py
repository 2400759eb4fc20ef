"""A plugin's operator whose spec says little gives its eager result under a dispatch mode and with overlaps."""

import pytest
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from opreg import Case, OpSpec, PagedBatch, registry

pytestmark = pytest.mark.usefixtures("scratch_registry")


def declared(function, **fields):
    cases = [Case("plain", lambda inputs: {"x": inputs.normal(3, 8)})]
    registry.declare(OpSpec(function.__name__, function, primary="x", cases=cases, **fields))
    registry.implement(function.__name__, backend="mine")(function)
    return registry.get(function.__name__)


def test_results_that_have_no_names():
    def twice_and_thrice(x: Tensor) -> tuple[Tensor, Tensor]:
        return x * 2, x * 3

    with FlopCounterMode(display=False):
        assert declared(twice_and_thrice)(torch.ones(1)) == (2, 3)


def test_an_out_that_is_a_written_argument():
    def double_into(x: Tensor, out: Tensor) -> None:
        out.copy_(x * 2)

    with FlopCounterMode(display=False):
        declared(double_into, writes=["out"], results=())(torch.ones(1), out := torch.zeros(1))
    assert out == 2


def test_a_required_out_that_is_the_input():
    def double_to(x: Tensor, out: Tensor) -> Tensor:
        return out.copy_(x * 2)

    assert declared(double_to)(x := torch.ones(1), x) is x
    assert x == 2


def test_a_bundle_that_only_the_signature_names():
    def times_length(x: Tensor, batch: PagedBatch) -> Tensor:
        return x * batch.kv_lens

    batch = PagedBatch(torch.tensor([[0]]), torch.tensor([5]))
    with FlopCounterMode(display=False):
        assert declared(times_length)(torch.ones(1), batch) == 5
