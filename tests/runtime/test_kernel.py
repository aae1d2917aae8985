import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import loopwright as lw
from loopwright.runtime import library
from loopwright.target import host_target

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((24, 40), np.float32)


def dense(name="x"):
    m, k = lw.dim("m"), lw.reduce_axis(24)
    x = lw.placeholder((m, 24), "float32", name=name)
    w = lw.placeholder((24, 40), "float32", name="w", constant=True)
    return lw.ComputeDAG([x, w, lw.compute((m, 40), lambda i, j: lw.sum(x[i, k] * w[k, j], k))])


def plain(dag, **options):
    return lw.build(dag, lw.Schedule(dag), **options)


@pytest.fixture(scope="module")
def kernel():
    return lw.build(dense(), constants={"w": WEIGHTS}, records=False, threads=2)


def test_one_kernel_takes_every_size_from_many_threads(kernel):
    inputs = [RNG.standard_normal((rows, 24), np.float32) for rows in [*range(300), 5000]]
    with ThreadPoolExecutor(4) as callers:
        for x, y in zip(inputs, callers.map(kernel, inputs), strict=True):
            np.testing.assert_allclose(y, x @ WEIGHTS, atol=1e-4, strict=True)
    assert kernel.source == "default" and isinstance(kernel.schedule, lw.Schedule)


def test_constants_are_fixed_when_the_kernel_is_built():
    weights, x = WEIGHTS.copy(), np.eye(24, dtype=np.float32)
    kernel = plain(dense(), constants={"w": weights})
    weights[:] = 0
    np.testing.assert_array_equal(kernel(x[:, ::-1]), WEIGHTS[::-1])


def test_several_outputs_and_a_size_that_no_input_gives():
    x, n = lw.placeholder((), "int64", name="x"), lw.dim("n")
    ramp = lw.compute((n,), lambda i: x[()] + i)
    kernel = plain(lw.ComputeDAG([x, ramp, lw.compute((), lambda: x[()] * 2)]))
    counted, doubled = kernel(5, dims={"n": 3})
    assert (counted.tolist(), doubled.tolist()) == ([5, 6, 7], 10)
    for dims, message in [(None, "do not determine"), ({"nn": 1}, "mean 'n'"), ({"n": -1}, "0 or")]:
        with pytest.raises(lw.InputError, match=message):
            kernel(5, dims=dims)


def test_an_index_out_of_range_is_an_error_and_the_kernel_survives():
    table, at = lw.placeholder((5,), name="table"), lw.placeholder((2,), "int64", name="at")
    kernel = plain(lw.ComputeDAG([table, at, lw.compute((2,), lambda i: table[at[i]])]))
    values = np.arange(5, dtype=np.float32)
    with pytest.raises(lw.ShapeError, match="77"):
        kernel(values, [0, 77])
    assert kernel(values, [4, 1]).tolist() == [4, 1]


def test_bad_arguments_are_named(kernel):
    with pytest.raises(lw.ShapeError, match=r"x: float32\[m, 24\] needs size 24 on axis 1"):
        kernel(np.zeros((2, 25), np.float32))
    with pytest.raises(lw.InputError, match="input x must be float32, but it is float64"):
        kernel(np.zeros((2, 24)))
    with pytest.raises(lw.InputError, match="got 2 arguments"):
        kernel(WEIGHTS, WEIGHTS)


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        (None, "is constant: pass constants="),
        ({"ww": WEIGHTS}, "did you mean 'w'"),
        ({"w": WEIGHTS, "x": WEIGHTS}, "constant=True"),
        ({"w": WEIGHTS.T}, r"shape \(40, 24\)"),
        ({"w": WEIGHTS[0]}, r"shape \(40,\)"),
        ([WEIGHTS], "takes a dict"),
    ],
)
def test_bad_constants_are_named(constants, message):
    with pytest.raises(lw.InputError, match=message):
        plain(dense(), constants=constants)


def test_a_schedule_fits_any_dag_with_its_key():
    kernel = lw.build(dense("renamed"), lw.Schedule(dense()), constants={"w": WEIGHTS})
    assert kernel.source == "given" and "renamed" in kernel.text("loops")
    x = lw.placeholder((3,))
    other = lw.ComputeDAG([x, lw.compute((3,), lambda i: -x[i])])
    with pytest.raises(lw.ScheduleError, match="was made for"):
        lw.build(other, lw.Schedule(dense()))


def test_a_kernel_for_another_machine_prints_but_does_not_run():
    is_x86 = host_target().architecture == "x86_64"
    target, mnemonic = ("cpu:neoverse-n1", "fmla") if is_x86 else ("cpu:x86-64-v3", "vfmadd")
    kernel = lw.build(dense(), constants={"w": WEIGHTS}, records=False, target=target)
    assert "define" in kernel.text("llvm") and mnemonic in kernel.text("asm")
    with pytest.raises(lw.UnsupportedError, match="this machine is"):
        kernel(np.zeros((1, 24), np.float32))
    with pytest.raises(lw.InputError, match="did you mean 'asm'"):
        kernel.text("assm")


def test_code_outlives_the_linker_that_loaded_it():
    x = lw.placeholder((3,), "int32")
    dag = lw.ComputeDAG([x, lw.compute((3,), lambda i: x[i] + 1)])
    kernel = lw.build(dag, lw.Schedule(dag))
    assert kernel([1, 2, 3]).tolist() == [2, 3, 4]
    for _ in range(2 * library._LIBRARIES_PER_LINKER):
        library.Library([], [])
    gc.collect()
    assert library._linker.cache_info().currsize == 1
    assert kernel([4, 5, 6]).tolist() == [5, 6, 7]
