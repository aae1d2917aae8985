"""Python's `if` on symbolic sizes gives the true answer, or an error."""

import pytest

import loopwright as lw
from loopwright import graph as g

TYPES = g.TensorType(("m", 2)), g.TensorType(("n", 2))


@pytest.mark.parametrize(
    "test",
    [
        lambda a, b: a.shape[0] == b.shape[0],
        lambda a, b: a.shape[0] != 1,
        lambda a, b: a.shape == b.shape,
        lambda a, b: a.shape[0] in (0, 1),
        lambda a, b: a == b,
    ],
)
def test_what_only_a_run_can_tell_is_an_error(test):
    with pytest.raises(lw.InputError, match="known only at run time"):
        g.trace(lambda a, b: a if test(a, b) else b, *TYPES)


def test_what_the_guards_decide_is_answered():
    answers = []

    def body(a, b):
        (m, _), (n, _) = a.shape, b.shape
        answers.append(bool(m == m + 1))
        g.require(m == n, "the sizes differ")
        g.require(m >= 2, "too few rows")
        answers.extend([a.shape == b.shape, bool(m != n), bool(m == 1)])
        return a

    g.trace(body, *TYPES)
    assert answers == [False, True, False, False]


def test_an_operator_cannot_branch_on_a_size_either():
    @lw.register_op
    def doubled_if_single(x):
        return lw.compute(x.shape, lambda *i: x[i] * (2 if x.shape[0] == 1 else 1))

    try:
        with pytest.raises(lw.InputError, match="known only at run time"):
            g.trace(lambda a: doubled_if_single(a), TYPES[0])
    finally:
        g.unregister("doubled_if_single")
