import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import loopwright as lw
from loopwright import graph as g
from loopwright.graph import DataValue, TensorType
from loopwright.vm import bytecode
from tests.support.compiled import compiled, instructions
from tests.support.graph.running import on_both_executors

INT, VECTOR = TensorType((), "int64"), TensorType(("n",))


def halving(x, steps):
    return g.while_loop(lambda i, y: i < steps, lambda i, y: (i + 1, y * 0.5 + x), (0, x))


@on_both_executors
@pytest.mark.parametrize("opt_level", [0, 2])
def test_a_loop_uses_values_and_sizes_from_outside(executor, opt_level):
    model = compiled(halving, VECTOR, INT, executor=executor, opt_level=opt_level)
    for size, steps in ((5, 0), (0, 2), (33, 7)):
        x = np.arange(size, dtype=np.float32)
        count, y = model.run([x, steps])
        assert count == steps
        assert_allclose(y, x * (2 - 0.5**steps), rtol=1e-6)


def test_a_million_steps_run_in_constant_memory():
    model = compiled(halving, VECTOR, INT, memory_limit=1 << 20)
    count, y = model.run([np.ones(256, np.float32), 1_000_000])
    assert count == 1_000_000
    assert_array_equal(y, 2)
    assert not instructions(model, bytecode.TailCall)  # it became a jump


@on_both_executors
def test_loop_variables_change_all_at_once(executor):
    def rotate(a, b, c, steps):
        step = lambda i, a, b, c: (i + 1, b, c, a)  # noqa: E731
        return g.while_loop(lambda i, *_: i < steps, step, (0, a, b, c))[1:]

    model = compiled(rotate, INT, INT, INT, INT, executor=executor)
    assert model.run([1, 2, 3, 4]) == [2, 3, 1]


@on_both_executors
def test_mutual_tail_calls_take_no_stack(executor):
    flag = TensorType((), "bool")

    @g.function(INT, returns=flag)
    def even(n):
        return g.if_(g.equal(n, 0), lambda: True, lambda: odd(n - 1))

    @g.function(INT, returns=flag)
    def odd(n):
        return g.if_(g.equal(n, 0), lambda: False, lambda: even(n - 1))

    model = compiled(lambda n: even(n), INT, executor=executor, memory_limit=1 << 20)
    large = 300_001 if executor == "vm" else 2_001
    assert [model.run([n])[0] for n in (0, 7, large, large + 1)] == [True, False, False, True]


@on_both_executors
def test_recursion_keeps_each_calls_own_temporaries(executor):
    @g.function(TensorType((g.Any,)), INT, returns=TensorType(()))
    def depth_sum(x, n):
        def deeper():
            doubled = g.cumsum(x)  # is in the arena, and must outlive the call below
            return depth_sum(x + 1, n - 1) + g.sum(doubled)

        return g.if_(n > 0, deeper, lambda: 0.0)

    model = compiled(lambda x, n: depth_sum(x, n), VECTOR, INT, executor=executor)
    x = np.arange(5, dtype=np.float32)
    assert model.run([x, 40])[0] == sum(np.cumsum(x + i).sum() for i in range(40))


@on_both_executors
@pytest.mark.parametrize("opt_level", [0, 2])
def test_closures_outlive_the_function_that_made_them(executor, opt_level):
    any_vector = TensorType((g.Any,))
    unary = g.FunctionType([TensorType(())], any_vector)

    @g.function(TensorType(("m",)), TensorType((), "bool"), returns=unary)
    def make(x, first):
        squared = x * x

        @g.function(TensorType(()))
        def scale(factor):
            return squared * factor

        @g.function(TensorType(()))
        def count(offset):
            return g.cast(g.arange(x.shape[0]), "float32") + offset

        return g.if_(first, lambda: scale, lambda: count)

    def main(x, first):
        made = make(x + 1, first)
        return made(2.0), made(3.0)

    options = {"executor": executor, "opt_level": opt_level}
    model = compiled(main, VECTOR, TensorType((), "bool"), **options)
    x = np.array([1, 2, 4], np.float32)
    assert_array_equal(model.run([x, True]), [(x + 1) ** 2 * 2, (x + 1) ** 2 * 3])
    assert_array_equal(model.run([x, False]), [[2, 3, 4], [3, 4, 5]])


@on_both_executors
def test_trees_and_nested_tuples_cross_the_boundary(executor, tmp_path):
    tree = g.DataType("Tree")
    leaf = tree.case("Leaf", (TensorType((g.Any,)), INT))
    fork = tree.case("Fork", tree, tree)

    @g.function(tree, returns=tree)
    def mirror(node):
        cases = {
            leaf: lambda pair: leaf((pair[0] * 2, pair[1])),
            fork: lambda left, right: fork(mirror(right), mirror(left)),
        }
        return g.match(node, cases)

    def main(node, extra):
        return mirror(node), (extra[1], (extra[0] + 1,))

    model = compiled(main, tree, (INT, VECTOR), executor=executor)
    model.save(tmp_path / "tree.lwx")
    one, two = np.ones(1, np.float32), np.ones(2, np.float32)
    given = DataValue("Fork", (DataValue("Leaf", ((one, 1),)), DataValue("Leaf", ((two, 2),))))
    for candidate in (model, lw.load(tmp_path / "tree.lwx")):
        result, (vector, (number,)) = candidate.run([given, (5, two)])
        pairs = [child.fields[0] for child in result.fields]
        assert [(list(x), int(tag)) for x, tag in pairs] == [([2, 2], 2), ([2], 1)]
        assert (list(vector), number) == ([1, 1], 6)


@on_both_executors
def test_extreme_integers_become_sizes_without_wrapping(executor):
    def main(signed, unsigned):
        return g.sizes_of(signed), g.sizes_of(unsigned)

    model = compiled(main, INT, TensorType((), "uint64"), executor=executor)
    assert model.run([np.int64(-(2**63)), np.uint64(2**64 - 1)]) == [1 - 2**63, 2**63 - 1]
    assert model.run([-3, np.uint64(4)]) == [-3, 4]


@on_both_executors
def test_a_model_stays_usable_after_bad_input(executor):
    def main(table, rows, weights):
        return g.take(table, rows, 0) * weights

    types = TensorType((9, 64)), TensorType(("n",), "int64"), TensorType(("n", 1))
    model = compiled(main, *types, executor=executor, threads=2)
    rng = np.random.default_rng(0)
    good = {
        "table": rng.random((9, 64), np.float32),
        "rows": rng.integers(-9, 9, 5000),
        "weights": rng.random((5000, 1), np.float32),
    }
    stray = good["rows"].copy()
    stray[-1] = 9
    for change, message in (
        ({"table": good["table"][0]}, "'table'.*rank"),
        ({"table": good["table"][:3]}, "'table'.*axis 0"),
        ({"rows": good["rows"] / 2}, "'rows' must be int64"),
        ({"weights": good["weights"][1:]}, "'weights' is 4999.*5000.*'rows'"),
        ({"wieghts": 1}, "'wieghts'.*'weights'"),
        ({"rows": stray}, "9"),
    ):
        with pytest.raises(lw.InputError, match=message):
            model.run(good | change)
        assert_array_equal(model.run(good)[0], good["table"][good["rows"]] * good["weights"])


@on_both_executors
def test_ctrl_c_ends_an_endless_loop(executor):
    model = compiled(halving, VECTOR, INT, executor=executor)
    x = np.ones(4, np.float32)
    model.run([x, 1])
    with pytest.raises(KeyboardInterrupt), interrupted_soon():
        model.run([x, 2**62])
    assert_array_equal(model.run([x, 1])[1], 1.5)


@contextmanager
def interrupted_soon():
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


@on_both_executors
def test_eight_threads_share_a_model(executor):
    model = compiled(lambda x, n: g.cumsum(halving(x, n)[1]) + 1, VECTOR, INT, executor=executor)

    def work(seed):
        for size in np.random.default_rng(seed).integers(0, 300, 15):
            x = np.full(size, seed, np.float32)
            assert_array_equal(model.run([x, 2])[0], np.cumsum(x * 1.75) + 1)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
