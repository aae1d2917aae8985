"""The debug executor refuses a kernel that is given another device's memory, so it is the judge."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import loopwright as lw
from loopwright import graph as g
from loopwright.graph import TensorType
from loopwright.vm import bytecode
from tests.support.compiled import compiled, instructions
from tests.support.graph.running import on_both_executors

VECTOR, INT = TensorType(("n",)), TensorType((), "int64")
X = np.arange(6, dtype=np.float32)


def devices_of(model):
    return [model.program.devices[kernel.device] for kernel in model.program.kernels]


def copied_back(model):
    return [copy.nbytes for copy in instructions(model, bytecode.Copy) if copy.source_device]


@on_both_executors
def test_kernels_follow_their_data(executor, tmp_path):
    weights = np.random.default_rng(0).random((6, 40), np.float32)

    def main(x):
        there = g.device_copy(x + 1, "cpu:1") @ weights
        return g.device_copy(there, "cpu") * 2

    model = compiled(main, TensorType(("n", 6)), executor=executor)
    assert devices_of(model) == ["cpu", "cpu:1", "cpu"]
    model.save(tmp_path / "placed.lwx")
    for candidate in (model, lw.load(tmp_path / "placed.lwx")):
        assert_allclose(candidate.run([X[None]])[0], (X[None] + 1) @ weights * 2, rtol=1e-5)


@on_both_executors
@pytest.mark.parametrize("opt_level", [0, 2])
def test_a_mark_spreads_through_loops_branches_closures_and_state(executor, opt_level):
    total = g.state(np.zeros((), np.float32))

    def main(x, steps):
        @g.function(VECTOR)
        def shift(y):
            return y + x

        @g.function(VECTOR)
        def keep(y):
            return y

        step = g.if_(steps > 1, lambda: shift, lambda: keep)
        types = INT, TensorType((g.Any,))
        _, y = g.while_loop(lambda i, y: i < steps, lambda i, y: (i + 1, step(y)), (0, x), types)
        return g.on_device(y, "cpu:1"), g.assign(total, g.fetch(total) + g.sum(x))

    model = compiled(main, VECTOR, INT, executor=executor, opt_level=opt_level)
    assert model.program.devices[model.program.states[0].device] == "cpu:1"
    assert set(devices_of(model)) == {"cpu", "cpu:1"}  # the counter stays on the host
    for steps, factor, seen in ((3, 4, 15), (1, 1, 30)):
        y, so_far = model.run([X, steps])
        assert_array_equal(y, X * factor)
        assert so_far == seen


@on_both_executors
def test_only_the_data_that_decides_a_size_is_copied_back(executor):
    def main(x):
        there = g.on_device(x, "cpu:1")
        return g.sum(g.compress(there * 2, there > 2))

    model = compiled(main, VECTOR, executor=executor)
    assert set(devices_of(model)) == {"cpu:1"}
    assert copied_back(model) == [8, 4]  # the count, and the result
    assert model.run([X])[0] == 24


def test_a_conflict_names_both_sides():
    def main(a, b):
        with g.named("total"):
            return g.on_device(a, "cpu") + g.on_device(b, "cpu:1")

    with pytest.raises(lw.InputError, match="conflict at total") as caught:
        compiled(main, VECTOR, VECTOR)
    assert "'cpu' (by on_device of a)" in str(caught.value)
    assert "'cpu:1' (by on_device of b)" in str(caught.value)


def test_branches_must_agree():
    def main(x, first):
        return g.if_(first, lambda: g.device_copy(x, "cpu:1"), lambda: g.device_copy(x, "cpu:2"))

    with pytest.raises(lw.InputError, match=r"conflict.*'cpu:[12]'.*'cpu:[12]'"):
        compiled(main, VECTOR, TensorType((), "bool"))


def test_an_unknown_device_is_refused():
    with pytest.raises(lw.UnsupportedError, match="no device 'tpu'"):
        compiled(lambda x: g.device_copy(x, "tpu"), VECTOR)
