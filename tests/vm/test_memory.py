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
MIB = 1 << 20


def chain(x):
    for _ in range(40):
        x = x + 1
    return x


@on_both_executors
def test_a_chain_reuses_two_slots_at_every_size(executor):
    model = compiled(chain, VECTOR, opt_level=0, executor=executor, memory_limit=int(3.5 * MIB))
    assert len(instructions(model, bytecode.Alloc)) == 2  # the arena and the output
    assert len(model.kernels) == 1
    for size in (3, MIB // 4, 0):
        assert_array_equal(model.run([np.zeros(size, np.float32)])[0], np.full(size, 40))
    with pytest.raises(lw.ResourceError):
        model.run([np.zeros(MIB, np.float32)])
    assert model.run([np.zeros(1, np.float32)])[0] == 40


def test_two_thousand_sizes_need_no_more_memory_than_the_largest():
    largest = 20_000  # elements of 4 bytes, in two slots and the output
    model = compiled(chain, VECTOR, opt_level=0, memory_limit=14 * largest)
    for size in np.random.default_rng(0).permutation(np.linspace(1, largest, 2000).astype(int)):
        assert model.run([np.zeros(size, np.float32)])[0][-1] == 40


@on_both_executors
def test_a_plan_made_at_typical_sizes_is_right_at_any_others(executor):
    def main(a, b):
        wide = g.expand_dims(a + 1, 1) * (b + 2)
        rows, columns = g.sum(wide, 1) + a, g.sum(wide, 0) + b
        return g.concatenate([rows * 2, columns * 3]) + 1

    types = VECTOR, TensorType(("m",))
    model = compiled(main, *types, opt_level=0, executor=executor, dims={"n": 2, "m": 900})
    for n, m in ((700, 1), (1, 700), (0, 5), (31, 33)):
        a, b = np.arange(n, dtype=np.float32), np.arange(m, dtype=np.float32)
        wide = np.outer(a + 1, b + 2)
        expected = np.concatenate([(wide.sum(1) + a) * 2, (wide.sum(0) + b) * 3]) + 1
        assert_allclose(model.run([a, b])[0], expected, rtol=1e-5)


@on_both_executors
def test_a_view_keeps_its_tensor_alive_through_branches_and_later_arenas(executor):
    def main(x):
        kept = g.reshape(x + 1, (1, -1))
        picked = g.compress(chain(x), x > 1) * 2 + 1
        return g.if_(g.sum(picked) > 0, lambda: kept * 2, lambda: kept), picked + 1

    model = compiled(main, VECTOR, opt_level=0, executor=executor)
    for x in (np.arange(4, dtype=np.float32), np.zeros(70, np.float32)):
        kept, picked = model.run([x])
        assert_array_equal(kept, [(x + 1) * (2 if x.any() else 1)])
        assert_array_equal(picked, (x[x > 1] + 40) * 2 + 2)


@on_both_executors
def test_outputs_share_memory_with_nothing(executor):
    def main(x):
        y = x + 1
        return x, y, g.reshape(y, (1, -1)), g.constant([1.0, 2.0])

    model, x = compiled(main, VECTOR, executor=executor), np.zeros(2, np.float32)
    for _ in range(2):
        outputs = model.run([x])
        for output, expected in zip(outputs, ([0, 0], [1, 1], [[1, 1]], [1, 2]), strict=True):
            assert_array_equal(output, expected)
            output += 7


def test_sizes_are_checked_before_any_kernel_runs():
    model = compiled(lambda x: g.reshape(chain(x), (2, 3)) + 1, VECTOR, opt_level=0)
    kinds = [type(instruction) for instruction in model.program.functions[0].code]
    assert bytecode.Guard in kinds
    assert bytecode.Guard not in kinds[kinds.index(bytecode.Alloc) :]


@on_both_executors
def test_a_size_that_overflows_is_refused(executor):
    model = compiled(lambda n: g.sum(g.cumsum(g.ones((n, n)))), INT, executor=executor)
    with pytest.raises(lw.ResourceError):
        model.run([2**32])
    assert model.run([2])[0] == 6


def test_a_packed_weight_is_stored_once():
    weights = np.random.default_rng(0).random((256, 256), np.float32)

    def main(x):
        shared = g.constant(weights)
        return g.cumsum(x @ shared) @ shared

    model, x = compiled(main, TensorType(("n", 256))), np.ones((3, 256), np.float32)
    assert sum(constant.nbytes for constant in model.program.constants) < 1.2 * weights.nbytes
    assert_allclose(model.run([x])[0], np.cumsum(x @ weights, 0) @ weights, rtol=1e-4)


@on_both_executors
def test_an_update_reuses_a_dead_tensor_but_never_a_live_one(executor):
    def put(x, place):
        return g.scatter_elements(x, np.array([place]), np.array([-1], np.float32))

    def main(x):
        first = put(x, 0)  # the caller's array
        second = put(first, 1)  # `first` is read again below
        return put(put(second, 2), 3), first + 0.5

    model, x = compiled(main, TensorType((5,)), executor=executor), np.ones(5, np.float32)
    assert len(instructions(model, bytecode.Copy)) == 2
    assert_array_equal(model.run([x]), [[-1, -1, -1, -1, 1], [-0.5, 1.5, 1.5, 1.5, 1.5]])
    assert_array_equal(x, 1)


@on_both_executors
def test_state_lives_across_calls_and_fetched_values_do_not_change(executor, tmp_path):
    total = g.state(np.zeros(3, np.float32), name="total")
    history = g.state(np.zeros(0, np.float32), TensorType((g.Any,)), name="history")

    def main(x):
        before = g.fetch(total)
        g.assign(total, before + x)
        g.assign(history, g.concatenate([g.fetch(history), x]))
        return before, g.fetch(total)

    model, x = compiled(main, TensorType((3,)), executor=executor), np.ones(3, np.float32)
    assert not instructions(model, bytecode.Copy)
    results = [model.run([x]) for _ in range(3)]
    assert [(before[0], after[0]) for before, after in results] == [(0, 1), (1, 2), (2, 3)]
    assert_array_equal(model.state["history"], np.ones(9))
    model.save(tmp_path / "state.lwx")
    model.reset()
    assert model.run([x])[1][0] == lw.load(tmp_path / "state.lwx").run([x])[1][0] == 1


@on_both_executors
def test_a_cache_is_updated_in_place_and_survives_a_bad_update(executor):
    cache = g.state(np.zeros((4, 2), np.float32), name="cache")

    def main(rows, at):
        return g.sum(g.assign(cache, g.update_slice(g.fetch(cache), rows, at)))

    model = compiled(main, TensorType(("n", 2)), INT, executor=executor)
    assert not instructions(model, bytecode.Copy)
    assert [load.writable for load in instructions(model, bytecode.LoadState)] == [False, True]
    rows = np.ones((2, 2), np.float32)
    assert model.run([rows, 0])[0] == 4
    with pytest.raises(lw.ShapeError, match="2 updates at 3 do not fit axis 0, of size 4"):
        model.run([rows * 9, 3])
    assert model.run([rows * 2, 1])[0] == 10
    model.reset()
    assert model.run([rows, 2])[0] == 4


@on_both_executors
def test_an_update_in_place_spares_an_earlier_fetch(executor):
    cache = g.state(np.zeros(2, np.float32))

    def main(row):
        earlier = g.fetch(cache)
        g.assign(cache, g.update_slice(g.fetch(cache), row, np.int64(1)))
        return earlier

    model = compiled(main, TensorType((1,)), executor=executor)
    assert [model.run([[float(i)]])[0][1] for i in (1, 2, 3)] == [0, 1, 2]
