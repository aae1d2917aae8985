import _thread
import gc
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from loopwright.compute_dag import Const, Var, dim
from loopwright.compute_dag.evaluate import evaluate_expr
from loopwright.compute_dag.expr import scalar
from loopwright.errors import InputError, ResourceError, ShapeError
from loopwright.runtime.values import DataValue
from loopwright.vm import bytecode as bc
from loopwright.vm.interpreter.executor import DebugExecutor
from loopwright.vm.model import Model
from loopwright.vm.native import layout as at
from loopwright.vm.native.objects import word_at
from loopwright.vm.program import State, TensorSpec, TupleSpec
from tests.support import handmade_programs as made
from tests.support.handmade_programs import SCALAR, VECTOR, i, j, n, program, r0, r1, r2, r3, r4


@pytest.fixture(scope="module")
def model():
    return Model([made.quadruple()], threads=2)


def held_bytes(model):
    """What idle sessions count as in use, and what they keep for later."""
    used = kept = 0
    for session in model.require_runnable()._idle:
        used += session.words[at.USED_BYTES] + session.words[at.STACK_BYTES]
        block = session.words[at.IDLE_ARENAS]
        while block:
            kept, block = kept + word_at(block, at.CAPACITY), word_at(block, at.REFS)
    return used, kept


def test_outputs_are_right_and_outlive_later_calls_and_the_model():
    model = Model([made.quadruple()], threads=2)
    inputs = [np.arange(size) + size for size in (0, 1, 5000, 7, 5000, 90_000)]
    outputs = [model.run({"x": x}) for x in inputs]
    assert held_bytes(model)[0] == 0
    del model
    gc.collect()
    for x, (y, z) in zip(inputs, outputs, strict=True):
        np.testing.assert_array_equal(y, 4 * x, strict=True)
        assert z.tolist() == [4, 6] and y.flags.writeable
    assert not outputs[-1][0].flags.owndata  # adopted, not copied


def test_results_never_share_memory_with_anything():
    code = [
        bc.Size(n, r0, 0),
        bc.Alloc(r1, "int64", (n,)),
        bc.Copy(r1, r0, n * 8),
        bc.View(r2, r1, "int64", (n,)),
        bc.Alloc(r3, "int64", (n,), arena=True),
        bc.Copy(r3, r0, n * 8),
        bc.View(r4, bc.Constant(0), "int64", (n,)),
        bc.Return((r0, r1, r1, r2, r3, r4)),
    ]
    x = np.arange(3000)
    model = Model(
        [program({"x": VECTOR}, dict.fromkeys("abcdef", VECTOR), code, constants=(x + 0,))]
    )
    outputs = model.run({"x": x})
    for place, array in enumerate(outputs):
        np.testing.assert_array_equal(array, np.arange(3000))
        array[:] = place
    assert x[5] == 5 and model.run({"x": x})[5][5] == 5
    assert [array[9] for array in outputs] == list(range(6))


def test_many_sizes_keep_no_more_than_the_largest_needs():
    model = Model([made.quadruple()], threads=1)
    x = np.ones(20_000, np.int64)
    for size in [*range(0, 20_000, 10), *np.random.default_rng(0).integers(0, 20_000, 300)]:
        model.run({"x": x[:size]})
    used, kept = held_bytes(model)
    assert used == 0 and 0 < kept < 2 * x.nbytes + 1024  # the arena and a workspace
    model.reset()
    assert held_bytes(model) == (0, 0)


def test_errors_show_sizes_and_leave_the_model_usable(model):
    with pytest.raises(ShapeError, match="x has 1000002 elements, 3 too many"):
        model.run({"x": np.zeros(1_000_002, np.int64)})
    x = np.ones(100_000, np.int64)
    x[-1] = -3
    with pytest.raises(ShapeError, match="element 99999 is -3"):
        model.run({"x": x})
    assert model.run({"x": np.array([2])})[0].tolist() == [8]
    assert held_bytes(model)[0] == 0


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"xx": np.arange(2)}, "no input 'xx'; did you mean 'x'"),
        ({"x": np.arange(2), "y": 1}, "no input 'y'"),
        ({}, "missing input 'x'"),
        ({"x": np.zeros((2, 2), np.int64)}, r"input 'x' must be int64\[n\], of rank 1"),
        ({"x": np.zeros(2)}, r"input 'x' must be int64, but it is float64.*astype"),
        ({"x": None}, "input 'x' must be an array of numbers, not NoneType"),
        (np.arange(2), "run takes a dict"),
        ([], "got 0 values"),
    ],
)
def test_bad_feeds_are_named(model, feeds, message):
    with pytest.raises(InputError, match=message):
        model.run(feeds)


def test_a_fixed_size_is_checked():
    spec = TensorSpec("int64", (None, 3))
    model = Model([program({"x": spec}, {"y": spec}, [bc.Return((r0,))])])
    with pytest.raises(ShapeError, match=r"input 'x' .* size 3 on axis 1, .* shape \(2, 4\)"):
        model.run({"x": np.zeros((2, 4), np.int64)})


def test_awkward_arrays_are_converted(model):
    x = np.arange(12)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.int64, offset=1)
    for value in (x[::-2], unaligned, x.astype("int16"), x.astype(">i8"), x.astype("q"), [1, 2]):
        np.testing.assert_array_equal(model.run({"x": value})[0], 4 * np.asarray(value))
    assert model.run([x])[0][1] == 4


def test_eight_threads_share_a_model(model):
    def call(size):
        x = np.arange(size) + size
        return np.array_equal(model.run({"x": x})[0], 4 * x)

    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(call, range(0, 40_000, 50)))


def test_memory_limit_is_kept_whatever_ran_before():
    model = Model([made.quadruple()], threads=1, memory_limit=100_000)
    for _ in range(2):
        with pytest.raises(ResourceError, match="memory_limit=100000"):
            model.run({"x": np.ones(5000, np.int64)})
        assert model.run({"x": np.ones(4000, np.int64)})[0][0] == 4
    assert held_bytes(model)[1] < 100_000


def test_impossible_shapes_are_refused():
    code = [bc.Read(n, r0, "int64"), bc.Alloc(r1, "uint8", (n * n * n - 1,)), bc.Return((r1,))]
    model = Model([program({"n": SCALAR}, {"y": TensorSpec("uint8", (None,))}, code)])
    with pytest.raises(ShapeError, match="negative size -1"):
        model.run({"n": 0})
    with pytest.raises(ResourceError, match="too large"):
        model.run({"n": 2**32 + 1})  # its cube wraps around to a size that could be allocated
    with pytest.raises(ResourceError, match="out of memory"):
        model.run({"n": 2**20 - 1})
    assert model.run({"n": 2})[0].shape == (7,)


def test_a_million_tail_calls_run_in_constant_memory():
    assert Model([made.countdown(tail=True)], memory_limit=1000).run({"steps": 10**6})[0] == 0


def test_deep_recursion_needs_no_machine_stack():
    model = Model([made.countdown(tail=False)], memory_limit=10**8)
    assert model.run({"steps": 300_000})[0] == 0
    with pytest.raises(ResourceError, match="memory_limit"):
        model.run({"steps": -1})
    assert held_bytes(model)[0] == 0


@pytest.mark.slow  # it fills a gigabyte of stack
def test_endless_recursion_is_an_error():
    deep = bc.Function("deep", 0, 100_000, (bc.Call((r0,), 1, ()), bc.Return((r0,))))
    model = Model([program({}, {"y": SCALAR}, [bc.TailCall(1, ())], deep)])
    with pytest.raises(ResourceError, match="recursion is too deep"):
        model.run({})


def test_ctrl_c_ends_an_endless_loop():
    model = Model([made.countdown(tail=True)])
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, _thread.interrupt_main).start()
        model.run({"steps": np.array(-1)})
    assert model.run({"steps": 3})[0] == 0
    assert held_bytes(model)[0] == 0


def test_a_closure_gets_its_captures_after_its_arguments():
    read = bc.Read(i, r0, "int64"), bc.Read(j, r1, "int64")
    subtract = bc.Function("sub", 2, 3, (*read, *made.scalar(r2, i - j), bc.Return((r2, r1))))
    code = [
        bc.Move((r0, r1), (r1, r0)),
        bc.Pack(r2, 1, (r0,)),
        bc.Drop((r0,)),
        bc.Call((r3, r2), r2, (r1,)),
        bc.Return((r3, r2)),
    ]
    model = Model([program({"a": SCALAR, "b": SCALAR}, {"c": SCALAR, "d": SCALAR}, code, subtract)])
    assert model.run({"a": 10, "b": 3}) == [7, 3]


def test_a_deep_tree_goes_in_and_comes_out():
    model = Model([made.mirror()])
    tree = DataValue("Leaf", ([0],))
    for value in range(1, 5000):
        tree = DataValue("Node", (tree, DataValue("Leaf", (np.array([value]),))))
    (node,) = model.run({"tree": tree})
    for value in range(4999, 0, -1):
        leaf, node = node.fields
        assert (leaf.constructor, leaf.fields[0].tolist()) == ("Leaf", [value])
    assert held_bytes(model)[0] == 0
    with pytest.raises(InputError, match=r"input 'tree'.Node\[1\]: .*did you mean 'Leaf'"):
        model.run({"tree": DataValue("Node", (node, DataValue("leaf", ([1],))))})


def test_nested_tuples_pass_through():
    ports = {"a": TupleSpec((TupleSpec((SCALAR,)), SCALAR)), "b": SCALAR}
    model = Model([program(ports, ports, [bc.Return((r0, r1))])])
    assert model.run({"a": ((1,), 4), "b": 5}) == [((1,), 4), 5]
    with pytest.raises(InputError, match="input 'a' must have 2 fields"):
        model.run({"a": ((1,),), "b": 5})


def test_state_lives_across_calls_and_threads():
    model = Model([made.accumulator()])
    assert model.state == {"total": 10}
    assert model.run({"x": 5}) == [10, 15]
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda _: model.run({"x": 1}), range(200)))
    assert model.state == {"total": 215}
    model.reset()
    assert model.run({"x": 1}) == [10, 11]


def test_state_keeps_a_copy_of_an_input():
    code = [bc.LoadState(r1, 0), bc.StoreState(0, r0), bc.Return((r1,))]
    others = {"constants": (np.array([1]),), "states": (State("last", "int64", 0),)}
    model = Model([program({"x": VECTOR}, {"y": VECTOR}, code, **others)])
    x = np.arange(3)
    assert model.run({"x": x})[0].tolist() == [1]
    x[:] = 9
    assert model.run({"x": x})[0].tolist() == [0, 1, 2]


def test_profile_counts_the_calls_of_one_run(model):
    (timing,) = model.profile({"x": np.arange(100)}, repeat=4)
    assert (timing.kernel.name, timing.calls) == ("double", 3) and timing.seconds > 0
    assert timing.sizes == {(100,): 2, (2,): 1}


@pytest.mark.parametrize("executor", [None, DebugExecutor])
def test_profile_leaves_out_the_calls_of_other_threads(executor, monkeypatch):
    model, x = Model([made.quadruple()], 1, executor=executor), np.arange(9)
    run = model.require_runnable().run

    def with_company(values):
        with ThreadPoolExecutor(1) as other:
            other.submit(run, values).result()
        return run(values)

    monkeypatch.setattr(model.require_runnable(), "run", with_company)
    assert model.profile([x], repeat=2)[0].calls == 3


def test_long_code_and_backward_jumps_span_pieces():
    body = [bc.Let(j, j + i) for _ in range(200)]
    code = [bc.Read(i, r0, "int64"), bc.Let(j, 0), bc.Label(0), *body, bc.Let(i, i - 1)]
    code += [bc.Jump(0, i > 0), *made.scalar(r1, j), bc.Return((r1,))]
    assert Model([program({"x": SCALAR}, {"y": SCALAR}, code)]).run({"x": 10}) == [200 * 55]


def test_size_arithmetic_agrees_with_numpy():
    a, b, m = Var("a"), Var("b"), dim("m")
    names = "add sub mul floordiv mod truncdiv fmod min max lt le eq ne and or xor shl shr"
    exprs = [scalar.apply(name, a, b) for name in names.split()]
    narrow = [a.astype(dtype) for dtype in ("int8", "uint16", "uint64")]
    exprs += [-a, abs(a), ~a, ~(a < b), scalar.where((a < b) | (a == 3), a, b), a // 3, a % 5]
    exprs += [x * b.astype(x.dtype) for x in narrow] + [x < b.astype(x.dtype) for x in narrow]
    scaled = m.astype("float32") * Const(0.7, "float32")
    exprs += [scalar.apply("floor", scaled), scaled < 3.5, (m + 2) // 3 * m, m % (m - 3)]
    exprs = [e.astype("int64") for e in exprs]
    code = [bc.Read(var, bc.At(r0, 8 * place), "int64") for place, var in enumerate((a, b, m))]
    code += [bc.Alloc(r1, "int64", (len(exprs),)), bc.Write(r1, "int64", tuple(exprs))]
    model = Model([program({"x": VECTOR}, {"y": VECTOR}, [*code, bc.Return((r1,))])])
    values = [0, 1, -1, 3, -7, 10, 63, 64, 300, 2**63 - 1, -(2**63)]
    for x in values:
        for y in values:
            given = {a: x, b: y, m: math.isqrt(abs(y) % 1000)}
            (got,) = model.run({"x": np.array(list(given.values()))})
            for e, value in zip(exprs, got, strict=True):
                assert value == evaluate_expr(e, given), (e, given)


def test_narrow_elements_are_read_and_written():
    code = [bc.Read(i, r0, "int8"), bc.Read(j, r0, "uint8"), bc.Alloc(r1, "int16", (2,))]
    code += [bc.Write(r1, "int16", (i, j)), bc.Alloc(r2, "bool", (2,))]
    code += [bc.Write(r2, "bool", (j + 2, 0)), bc.Return((r1, r2))]
    outputs = {"y": TensorSpec("int16", (2,)), "z": TensorSpec("bool", (2,))}
    y, z = Model([program({"x": TensorSpec("int8", ())}, outputs, code)]).run({"x": -2})
    assert (y.tolist(), z.tolist()) == ([-2, 254], [True, False])


def test_an_interruption_between_two_results_frees_each_once(monkeypatch):
    code = [bc.Size(n, r0, 0), bc.Alloc(r1, "int64", (n,)), bc.Return((r1, r0))]
    model = Model([program({"x": VECTOR}, dict.fromkeys("ab", VECTOR), code)])
    executor, x = model.require_runnable(), np.zeros(5 << 20, np.int64)  # too large for the heap
    export, begun = executor._bridge.export, []

    def interrupted(*arguments):
        if begun:
            raise KeyboardInterrupt
        begun.append(True)
        return export(*arguments)

    monkeypatch.setattr(executor, "_bridge", executor._bridge._replace(export=interrupted))
    monkeypatch.setattr(executor, "takes_plain_arrays", False)
    with pytest.raises(KeyboardInterrupt):
        model.run([x])
    assert held_bytes(model)[0] == 0
