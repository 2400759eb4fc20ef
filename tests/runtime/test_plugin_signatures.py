"""A plugin's operator whose spec says little gives its eager result under a dispatch mode and with overlaps."""

from functools import partial

import pytest
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from opreg import Case, ConfigError, OpSpec, PagedBatch, ParityError, Tolerance, registry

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


@pytest.mark.parametrize(
    ("field", "value", "wanted"),
    [
        ("writes", lambda call: ["x"], "a list of names"),
        ("writes", "x", "a list of names"),
        ("results", "out", "a list of names"),
        ("required", [0], "a list of names"),
        ("features", ["strided"], "a dict"),
        ("tolerance", Tolerance(1e-3), "a function"),
        ("gradient", lambda: None, "a Gradient"),
    ],
)
def test_a_field_of_the_wrong_type_is_named(field, value, wanted):
    def same(x: Tensor) -> Tensor:
        return x.clone()

    with pytest.raises(ConfigError, match=f"^same: {field} is .*, but must be {wanted}$"):
        declared(same, **{field: value})


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(3000, 3001), (2**60, 2**60 + 1), (True, False), (1 + 1j, 1 + 2j)],
    ids=["integer", "beyond float64", "bool", "complex"],
)
def test_a_result_that_does_not_round_like_the_input_is_held_to_its_own_value(right, wrong):
    def constant(x: Tensor) -> Tensor:
        return torch.tensor([right])

    x, operator = torch.ones(2, dtype=torch.bfloat16), declared(constant)
    registry.implement("constant", backend="off")(lambda x: torch.tensor([wrong]))
    assert operator.check(x, backend="mine") == 0
    with pytest.raises(ParityError):
        operator.check(x, backend="off")


def test_an_integer_result_may_be_off_by_the_specs_atol():
    def quantise(x: Tensor) -> Tensor:
        return (x * 100).to(torch.int8)

    operator = declared(quantise, tolerance=lambda call, output: Tolerance(rtol=0.5, atol=1))
    for name, error in (("near", 1), ("far", 2)):
        registry.implement("quantise", backend=name)(partial(lambda error, x: quantise(x) + error, error))
    assert operator.check(torch.ones(2), backend="near") == 1
    with pytest.raises(ParityError):
        operator.check(torch.ones(2), backend="far")
