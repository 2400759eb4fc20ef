"""Messages stay short, whatever they echo."""

import pickle
from functools import reduce

import pytest

from opreg import InvalidInputError, OpregError, registry
from opreg.core.errors import unknown

HUGE = "x" * 10**6


@pytest.mark.parametrize(
    "name",
    [HUGE, HUGE.encode(), [HUGE] * 1000, 10**5000, reduce(lambda inner, _: [inner], range(5000), [])],
    ids=["text", "bytes", "list", "number", "nested"],
)
def test_an_unknown_name_of_any_size_gives_a_short_message_with_the_choices(name):
    message = unknown("colour", name, ["red", "green"])
    assert len(message) < 300
    assert message.endswith("; choose from green, red")


def test_a_huge_list_of_choices_is_cut_short():
    assert len(unknown("tensor", "?", [HUGE, *map(str, range(10_000))])) < 600


@pytest.mark.parametrize(("op", "backend"), [(HUGE, None), ("rope", HUGE)], ids=["operator", "backend"])
def test_the_registry_does_not_echo_a_huge_name(op, backend):
    with pytest.raises(OpregError, match="unknown") as raised:
        registry.get(op, backend=backend)
    assert len(str(raised.value)) < 600


def test_an_error_keeps_both_ends_of_a_long_line_and_all_of_a_short_one():
    first, second = str(InvalidInputError(f"layout is {HUGE}, but must be NHD\nsecond line")).split("\n")
    assert (first[:12], first[-18:], len(first) <= 1000) == ("layout is xx", "x, but must be NHD", True)
    assert second == "second line"
    assert pickle.loads(pickle.dumps(InvalidInputError("short"))).args == ("short",)
