"""Every scalar operation against NumPy, in scalar and in vector code, on awkward values."""

import itertools
import math
import operator

import numpy as np
import pytest

import loopwright as lw
from loopwright.compute_dag.expr.dtypes import ALL, FLOATS, INTEGERS
from tests.support.execution import Runner, run

erf = np.vectorize(math.erf)


def apply(functions, *arrays, vector=True):
    inputs = [lw.placeholder(a.shape, a.dtype) for a in arrays]
    outputs = [
        lw.compute(arrays[0].shape, lambda i, f=f: f(*(t[i] for t in inputs))) for f in functions
    ]
    schedule = lw.Schedule(lw.ComputeDAG(inputs + outputs))
    for output in outputs if vector else ():
        schedule = schedule.vectorize(output, "i")
    return Runner(schedule)(*arrays)


def awkward(dtype):
    if dtype in FLOATS:
        return np.array([0, -0.0, 1, -1, 0.5, -2.5, 7, 0.1, 100, np.inf, -np.inf, np.nan], dtype)
    if dtype == "bool":
        return np.array([False, True])
    info = np.iinfo(dtype)
    return np.array([0, 1, 2, 3, 7, 100, info.max, info.min, *[-1, -7] * (info.min < 0)], dtype)


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_binary_operations(dtype, vector):
    a, b = np.array(list(itertools.product(awkward(dtype), repeat=2)), dtype).T.copy()
    names = ["add", "sub", "mul", "floordiv", "mod", "lt", "le", "eq", "ne", "gt"]
    names += ["truediv"] if dtype in FLOATS else ["and_", "or_", "xor", "lshift", "rshift"]
    pairs = [(getattr(operator, name),) * 2 for name in names]
    pairs += [(lw.maximum, np.maximum), (lw.minimum, np.minimum), (lw.fmod, np.fmod)]
    pairs += [(lambda x, y, n=n: x // n + x % n,) * 2 for n in (4, 7)]
    pairs += [(lambda x, y: x ** (y % 5),) * 2]
    with np.errstate(all="ignore"):
        for got, (_, oracle) in zip(
            apply([ours for ours, _ in pairs], a, b, vector=vector), pairs, strict=True
        ):
            want = oracle(a, b)
            assert got.dtype == want.dtype
            if dtype in FLOATS and got.dtype != bool:
                np.testing.assert_allclose(
                    got, want, rtol=4 * np.finfo(dtype).eps, err_msg=str(oracle)
                )
            else:
                np.testing.assert_array_equal(got, want, err_msg=str(oracle))


UNARY = "exp expm1 log log1p log2 sqrt tanh sin cos tan arcsin arctan sinh arcsinh"
UNARY += " floor ceil trunc rint abs negative sign square isnan isinf isfinite"


@pytest.mark.parametrize("dtype", FLOATS)
def test_unary_operations(dtype):
    x, names = awkward(dtype), UNARY.split()
    with np.errstate(all="ignore"):
        for got, name in zip(apply([getattr(lw, name) for name in names], x), names, strict=True):
            want = getattr(np, name)(x)
            assert got.dtype == want.dtype
            np.testing.assert_allclose(
                got, want, rtol=4 * np.finfo(dtype).eps, atol=1e-37, err_msg=name
            )


@pytest.mark.parametrize("dtype", ALL)
def test_casts(dtype):
    x = np.array([0, 1, 2.7, 100]).astype(dtype)
    for got, to in zip(apply([lambda v, to=to: v.astype(to) for to in ALL], x), ALL, strict=True):
        np.testing.assert_array_equal(got, x.astype(to), strict=True)


@pytest.mark.parametrize(
    ("ours", "exact", "low", "high", "ulps"),
    [
        (lw.exp, np.exp, -86.9, 88.72, 2),
        (lw.log, np.log, 0, 3e38, 2),
        (lw.tanh, np.tanh, -20, 20, 6),
        (lw.erf, erf, -9, 9, 6),
    ],
)
def test_inline_functions_keep_their_documented_error(ours, exact, low, high, ulps):
    everywhere = (
        np.random.default_rng(0).integers(0, 2**32, 100_000).astype("uint32").view("float32")
    )
    x = np.concatenate([everywhere, np.linspace(max(low, -90), min(high, 90), 100_000, dtype="f")])
    x = x[(x > low) & (x < high)]
    want = exact(x.astype("float64"))
    assert (np.abs(apply([ours], x)[0] - want) <= ulps * np.spacing(np.abs(want).astype("f"))).all()


def test_inline_functions_saturate_exactly():
    x = np.array([-np.inf, -1e30, -200, 200, 1e30, np.inf, np.nan], "f")
    exp, tanh, error_function = apply([lw.exp, lw.tanh, lw.erf], x)
    np.testing.assert_array_equal(exp, [0, 0, 0, np.inf, np.inf, np.inf, np.nan])
    np.testing.assert_array_equal([tanh, error_function], [np.sign(x)] * 2)


def test_nan_survives_every_schedule():
    x, k = lw.placeholder((37, 37)), lw.reduce_axis(37)
    relu = lw.compute(x.shape, lambda i, j: lw.maximum(x[i, j], 0))
    peaks = [lw.compute((37,), lambda i, f=f: f(relu[i, k], k)) for f in (lw.max, lw.min)]
    array = np.random.default_rng(0).normal(size=(37, 37)).astype("f")
    array[np.arange(1, 37), np.arange(1, 37)], array[1, :2] = np.nan, [np.nan, 0]
    want = np.maximum(array, 0)
    for schedule in lw.sample_schedules(lw.ComputeDAG([x, relu, *peaks]), 8):
        for got, expected in zip(
            run(schedule, array), [want, want.max(1), want.min(1)], strict=True
        ):
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("step", ["vectorize", "parallel", "unroll"])
@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_an_index_that_is_data_is_checked(step, bad):
    x, at = lw.placeholder((5,)), lw.placeholder((11,), "int64")
    y = lw.compute((11,), lambda i: x[at[i]], "y")
    runner = Runner(getattr(lw.Schedule(lw.ComputeDAG([x, at, y])), step)(y, "i"))
    values, indices = np.arange(5, dtype="f"), np.arange(11) % 5
    with pytest.raises(lw.ShapeError, match=f"index {bad} is out of range for an axis of size 5"):
        runner(values, np.where(np.arange(11) == 9, bad, indices))
    np.testing.assert_array_equal(runner(values, indices)[0], indices)


def test_where_guards_an_index_that_is_data():
    def pick(at):
        return lw.where((at >= 0) & (at < 3), table[at], -1)

    table = lw.compute((3,), lambda i: i * 10)
    np.testing.assert_array_equal(
        apply([pick], np.array([2, 2**50, -4, 1, 3]))[0], [20, -1, -1, 10, -1]
    )


def test_a_chain_of_hundreds_of_stored_stages_compiles_and_reuses_memory():
    x = lw.placeholder((600,), "int32")
    stages, want = [x], [np.arange(600, dtype="int32")]
    for step in range(300):
        last, far = stages[-1], stages[max(step - 3, 0)]
        stages.append(lw.compute((600,), lambda i, a=last, b=far: a[599 - i] * 3 + b[i]))
        want.append(want[-1][::-1] * 3 + want[max(step - 3, 0)])
    runner = Runner(lw.Schedule(lw.ComputeDAG([x, stages[-1]])))
    np.testing.assert_array_equal(runner(want[0])[0], want[-1])
    assert runner.function.workspace_bytes(()) < 64 * want[0].nbytes


@pytest.mark.parametrize("kinds", [("int8", "uint8"), ("uint8", "int8"), ("int16", "int16")])
@pytest.mark.parametrize("depth", [2, 4, 8, 16, 32, 64])
def test_a_vector_of_narrow_products_is_summed_whole(kinds, depth):
    x, w = lw.placeholder((3, depth), kinds[0], "x"), lw.placeholder((depth, 2), kinds[1], "w")
    k = lw.reduce_axis(depth, "k")

    def element(i, j):
        a, b = x[i, k].astype("int32"), w[k, j].astype("int32")
        return lw.sum(a * b, k)

    dag = lw.ComputeDAG([x, w, lw.compute((3, 2), element, "y")])
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 256, t.shape).astype(t.dtype) for t in (x, w))
    got = lw.build(dag, lw.Schedule(dag).vectorize("y", "k"))(a, b)
    np.testing.assert_array_equal(got, a.astype(int) @ b)
