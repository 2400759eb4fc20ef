"""A guard passes only sizes for which the traced code would have given the same answer."""

import math
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opreg.core.tracing import Trace

DECISIONS = {
    "comparison": lambda a, b, c: a * b > 20 - c,
    "equal shapes": lambda a, b, c: (a, b) == (b, c),
    "branches": lambda a, b, c: a % 2 == 0 if b else -c // 3 < -1,
    "min and max": lambda a, b, c: max(a, min(b, 4)) >= c,
    "product": lambda a, b, c: math.prod([a, b, c]) == 0,
    "division": lambda a, b, c: b > 0 and a // b == 1,
    "float": lambda a, b, c: 0.5 * a < b / 4,
    "membership": lambda a, b, c: a in {1, 2} or b in (3, 4),
    "text": lambda a, b, c: f"{a}" + str(b),
    "index": lambda a, b, c: len(range(a)) + (1 << b),
    "bits": lambda a, b, c: a & (a - 1) == 0 and abs(b - c).bit_length(),
}
sizes = st.tuples(*[st.integers(0, 6)] * 3)


def traced(decide, values):
    trace = Trace(values)
    answer = decide(*map(trace.size, range(len(values))))
    guard = trace.close()
    return answer, lambda later: guard.passes(array("q", later).tobytes())


@pytest.mark.parametrize("name", DECISIONS)
@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(sizes, st.lists(sizes, min_size=20, max_size=20))
def test_sizes_that_pass_the_guard_get_the_traced_answer(name, first, later):
    answer, guard = traced(DECISIONS[name], first)
    assert answer == DECISIONS[name](*first)
    assert guard(first)
    assert all(DECISIONS[name](*values) == answer for values in later if guard(values))


def test_a_size_that_was_only_compared_stays_free():
    _, guard = traced(lambda tokens, rows, head: tokens == rows and tokens < 100 and int(head), (7, 7, 64))
    assert [guard(values) for values in [(9, 9, 64), (9, 8, 64), (100, 100, 64), (9, 9, 32)]] == [True] + [False] * 3


def test_a_guard_that_has_learnt_which_sizes_vary_still_judges_the_others():
    _, guard = traced(lambda tokens, rows, head: tokens <= rows and head % 8 == 0, (7, 500, 64))
    assert all(guard((tokens, 500, 64)) for tokens in range(100))
    assert [guard(values) for values in [(501, 500, 64), (9, 8, 64), (9, 500, 60), (9, 10, 32)]] == [False] * 3 + [True]


def test_a_size_that_is_kept_past_its_trace_cannot_be_used():
    kept, _ = traced(lambda tokens: tokens + 1, (7,))
    with pytest.raises(RuntimeError, match=r"keep int\(size\) instead"):
        range(kept)


@pytest.mark.parametrize("compute", [lambda n: divmod(n, 4), lambda n: divmod(30, n), lambda n: ~n, round])
def test_a_size_computes_like_an_int(compute):
    assert compute(Trace([7]).size(0)) == compute(7)
