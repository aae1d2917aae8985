"""The functions that a GPU computes as plain arithmetic, against NumPy and the C library."""

import math
import sys

import numpy as np
import pytest

import loopwright as lw
from loopwright.compute_dag.expr import scalar
from loopwright.cuda.lowering.math import why_not_on_gpu
from tests.support.gpu.emulator import Emulator
from tests.support.gpu.execution import GpuRunner, assemble, compiled, default_schedule, needs_ptxas
from tests.support.gpu.threads import OnThreads
from tests.support.gpu.workloads import (
    EDGES,
    applied,
    assert_close_in_ulp,
    awkward_floats,
    elementwise,
)

UNARY = sorted(scalar.TRANSCENDENTALS - {"atan2"})


def check(op, *arrays, executor=Emulator):
    dag = applied(op, len(arrays), arrays[0].dtype.name)
    (got,) = GpuRunner(default_schedule(dag, {"n": 64}), executor)(*arrays)
    assert_close_in_ulp(op, arrays, got)


@pytest.mark.parametrize("op", UNARY)
def test_float64_is_within_a_few_ulp(op):
    check(op, awkward_floats("float64"))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("op", ["sin", "log1p"])
def test_narrower_floats_are_computed_in_float64(op, dtype):
    check(op, awkward_floats(dtype))


@pytest.mark.parametrize(("op", "dtype"), [("atan2", "float64"), ("pow", "float32")])
def test_every_pair_of_special_values(op, dtype):
    edges, rest = np.array(EDGES, dtype), awkward_floats(dtype)
    grids = np.meshgrid(edges, edges)
    check(op, np.append(grids[0], rest), np.append(grids[1], rest[::-1]))


def test_a_power_that_is_a_whole_number_is_exact():
    x, y = (grid.ravel().astype("float32") for grid in np.mgrid[-11:12, 0:7])
    (got,) = GpuRunner(default_schedule(applied("pow", 2, "float32"), {"n": 64}))(x, y)
    assert got.tolist() == [int(a) ** int(b) for a, b in zip(x, y, strict=True)]


def test_an_angle_next_to_a_multiple_of_pi_keeps_its_digits():
    for op in ("sin", "cos"):
        check(op, np.arange(1, 3_000_000, 997) * (math.pi / 2))
    nearest = np.array([math.ldexp(6381956970095103, 797)])  # of all; NumPy may miss it by 7 ulp
    (got,) = GpuRunner(default_schedule(elementwise(1, lw.cos, "float64")))(nearest)
    np.testing.assert_allclose(got, -4.6871659242546276e-19, rtol=4e-16)


@pytest.mark.skipif(sys.platform != "linux", reason="needs pthread barriers")
@pytest.mark.parametrize("op", ["tan", "asinh", "erf", "acos"])
def test_the_emitted_code_agrees(op):
    check(op, awkward_floats("float64")[::8].copy(), executor=OnThreads)


@needs_ptxas
@pytest.mark.slow
def test_every_function_assembles_and_stays_in_registers():
    dag = elementwise(9, lambda x: sum(scalar.apply(op, x) for op in UNARY), "float64")
    (report,) = assemble(compiled(default_schedule(dag)).ptx).values()
    assert report["stack"] == 0


@pytest.mark.parametrize(("op", "dtype"), [("fmod", "float32"), ("pow", "float64")])
def test_a_function_with_no_gpu_code_is_refused_by_name(op, dtype):
    dag = applied(op, 2, dtype)
    assert why_not_on_gpu(dag) == f"{op} on {dtype} has no GPU code"
    with pytest.raises(lw.UnsupportedError, match=why_not_on_gpu(dag)):
        compiled(default_schedule(dag, {"n": 8}))
