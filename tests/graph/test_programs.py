"""Functions, branches, loops, data types and state, against plain Python."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import loopwright as lw
from loopwright import graph as g
from loopwright.graph import Any, ir
from loopwright.graph import TensorType as T
from loopwright.graph.pipeline import prepare
from tests.support.graph.running import assert_same, compiled, floats, nodes, on_both_executors

INT, BOOL, VECTOR = T((), "int64"), T((), "bool"), T((Any,))
List = g.DataType("List")
Nil, Cons = List.case("Nil"), List.case("Cons", VECTOR, List)


@on_both_executors
def test_nested_tuples(executor):
    def main(pair):
        a, (b, c) = pair
        return (a + b, (c,)), g.let("twice", c * 2)

    run = compiled(g.trace(main, (T(("n",)), (T(("n",)), INT))), executor)
    (total, (same,)), twice = run((floats(3), (floats(3), np.array(4))))
    assert_same(total, 2 * floats(3))
    assert (same, twice) == (4, 8)


@on_both_executors
def test_only_the_chosen_branch_runs_and_checks(executor):
    def main(flag, x):
        return g.if_(flag, lambda: g.reshape(x, (2, -1))[0], lambda: x) + 1

    run = compiled(g.trace(main, BOOL, VECTOR), executor)
    assert_same(run(np.array(True), floats(6)), floats(6)[:3] + 1)
    assert_same(run(np.array(False), floats(5)), floats(5) + 1)
    with pytest.raises(lw.ShapeError, match="reshape"):
        run(np.array(True), floats(5))


@on_both_executors
def test_a_branch_on_a_size(executor):
    module = g.trace(lambda x: g.if_(x.shape[0] == 1, lambda: x * 2, lambda: -x), T(("n",)))
    assert module.main.returns == T(("n",))
    run = compiled(module, executor)
    assert_same(run(floats(1)), floats(1) * 2)
    assert_same(run(floats(4)), -floats(4))


def test_equality_compares_elements():
    def main(i, j):
        return g.if_(i == 3, lambda: 1, lambda: 2), (i != j) & (i > 0), i == j

    run = compiled(g.trace(main, INT, INT))
    assert run(np.array(3), np.array(4)) == [1, True, False]
    assert run(np.array(4), np.array(4)) == [2, False, True]


@on_both_executors
def test_mutual_recursion(executor):
    @g.function(INT, returns=BOOL)
    def even(n):
        return g.if_(n > 0, lambda: odd(n - 1), lambda: True)

    @g.function(INT, returns=BOOL)
    def odd(n):
        return g.if_(n > 0, lambda: even(n - 1), lambda: False)

    run = compiled(g.trace(lambda n: even(n), INT), executor)
    assert [run(np.array(n)) for n in (0, 7, 1000)] == [True, False, True]


@on_both_executors
@pytest.mark.parametrize("level", [0, 2])
def test_closures_are_values(executor, level):
    unary = g.FunctionType([VECTOR], VECTOR)

    @g.function(T(("n",)))
    def adder(offset):
        return g.function(VECTOR)(lambda x: x + offset)

    @g.function(unary, VECTOR)
    def twice(f, x):
        return f(f(x))

    def main(flag, a, b):
        first, second = adder(a), adder(b * 10)
        return twice(g.if_(flag, lambda: first, lambda: second), a)

    run = compiled(g.trace(main, BOOL, T(("n",)), VECTOR), executor, opt_level=level)
    assert_same(run(np.array(True), floats(3), floats(1)), 3 * floats(3))
    assert_same(run(np.array(False), floats(3), floats(1)), floats(3) + 20 * floats(1))


@on_both_executors
def test_lists_go_in_and_come_out(executor):
    @g.function(List, List, returns=List)
    def reverse(rest, done):
        return g.match(
            rest, {Nil: lambda: done, Cons: lambda x, more: reverse(more, Cons(-x, done))}
        )

    @g.function(List, returns=VECTOR)
    def join(items):
        cases = {"Cons": lambda x, more: g.concatenate([x, join(more)]), ...: lambda: floats(0)}
        return g.match(items, cases)

    run = compiled(g.trace(lambda items: (reverse(items, Nil()), join(items)), List), executor)
    backwards, joined = run(Cons(floats(2), Cons(floats(5), Nil())))
    assert_same(joined, np.concatenate([floats(2), floats(5)]))
    assert_same(backwards.fields[0], -floats(5))
    assert backwards.fields[1].fields[1].constructor == "Nil"


@on_both_executors
def test_a_loop_keeps_the_extents_that_it_does_not_change(executor):
    def main(x, count):
        def body(i, row, rows):
            return i + 1, row * 2, g.concatenate([rows, row[None]])

        return g.while_loop(lambda i, *_: i < count, body, (0, x, x[None]))[1:]

    module = g.trace(main, T(("n",)), INT)
    assert str(module.main.returns) == "(float32[n], float32[?, n])"
    row, rows = compiled(module, executor)(floats(3), np.array(3))
    assert_same(row, floats(3) * 8)
    assert_same(rows, np.outer([1, 1, 2, 4], floats(3)))


@on_both_executors
def test_inlining_keeps_each_copy_of_a_loop_apart(executor):
    @g.function(T(("n",)), T(("n",)))
    def accumulate(x, step):
        return g.while_loop(lambda i, s: i < x.shape[0], lambda i, s: (i + 1, s + step), (0, x))[1]

    def main(a, b, c):
        return accumulate(a, a), accumulate(b, c)

    module = g.trace(main, T(("m",)), T(("n",)), VECTOR)
    assert all(call.args[0].name == "while_loop" for call in nodes(prepare(module), ir.Call))
    run = compiled(module, executor)
    first, second = run(floats(2), floats(3), floats(3, seed=1))
    assert_same(first, 3 * floats(2))
    assert_same(second, floats(3) + 3 * floats(3, seed=1))
    with pytest.raises(lw.ShapeError, match="accumulate"):
        run(floats(2), floats(3), floats(4))


@on_both_executors
def test_state_lives_across_calls(executor):
    total = g.state(np.zeros(2, np.float32), name="total")
    seen = g.state(np.zeros(0, np.float32), VECTOR, name="seen")

    def main(x):
        before = g.fetch(total)
        g.assign(total, before + x)
        g.assign(seen, g.concatenate([g.fetch(seen), x]))
        return before, g.fetch(total), g.fetch(seen)

    run = compiled(g.trace(main, T((2,))), executor)
    x = np.array([1, 2], np.float32)
    calls = [run(x) for _ in range(3)]
    for count, (before, after, history) in enumerate(calls):
        assert_array_equal([before, after], [count * x, (count + 1) * x])
        assert_array_equal(history, np.tile(x, count + 1))


@on_both_executors
def test_an_unused_call_still_assigns(executor):
    count = g.state(0)

    @g.function()
    def bump():
        return g.assign(count, g.fetch(count) + 1)

    def main(flag):
        g.if_(flag, bump, lambda: 0)
        bump()
        return g.fetch(count)

    run = compiled(g.trace(main, BOOL), executor, opt_level=0)
    assert [run(np.array(flag)) for flag in (True, False, True)] == [2, 3, 5]


@on_both_executors
def test_nothing_fuses_across_a_copy(executor):
    def main(x):
        there = g.device_copy(x + 1, "cpu:1")
        return g.device_copy(g.on_device(there * 2, "cpu:1"), "cpu") - x

    module = g.trace(main, VECTOR)
    assert len(nodes(prepare(module), ir.KernelCall)) == 3
    assert_same(compiled(module, executor)(floats(5)), floats(5) + 2)


@pytest.mark.parametrize(
    "key", [np.s_[1], np.s_[..., None, -1], np.s_[::-1, 1:, 0], np.s_[:, [2, 0], 1], np.s_[None]]
)
def test_indexing_is_numpys(key):
    run = compiled(g.trace(lambda x: x[key], T(("n", 3, Any))))
    assert_same(run(floats(4, 3, 2)), floats(4, 3, 2)[key])
