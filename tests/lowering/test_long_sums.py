"""A long float sum keeps its digits under every schedule, and float16 is rounded once."""

import random

import numpy as np
import onnx
import pytest

import loopwright as lw
from tests.support.execution import run
from tests.support.gpu.execution import GpuRunner, default_schedule
from tests.support.random_schedules import random_schedule

MILLION = 1 << 20


def total(shape, axes, dtype="float32"):
    x = lw.placeholder(shape, dtype, name="x")
    over = {axis: lw.reduce_axis(shape[axis], f"k{axis}") for axis in axes}
    kept = [n for axis, n in enumerate(shape) if axis not in over]

    def element(*at):
        rest = iter(at)
        index = [over[axis] if axis in over else next(rest) for axis in range(len(shape))]
        return lw.sum(x[tuple(index)], list(over.values()))

    return lw.ComputeDAG([x, lw.compute(kept, element, "y")])


def product(rows, depth, columns):
    x, w = lw.placeholder((rows, depth), name="x"), lw.placeholder((depth, columns), name="w")
    k = lw.reduce_axis(depth, "k")
    y = lw.compute((rows, columns), lambda i, j: lw.sum(x[i, k] * w[k, j], k), "y")
    return lw.ComputeDAG([x, w, y])


def schedules_of(dag, count=3):
    yield lw.Schedule(dag)
    yield lw.build(dag, records=False).schedule
    yield from lw.sample_schedules(dag, count, seed=1)
    yield from (random_schedule(dag, random.Random(seed)) for seed in range(count))


SUMS = {
    "all of a vector": ((4 * MILLION,), (0,)),
    "columns": ((MILLION, 5), (0,)),
    "rows": ((3, MILLION + 7), (1,)),
    "channels last": ((700, 701, 6), (0, 1)),
    "short rows": ((200_000, 2, 3), (0, 2)),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("name", SUMS)
def test_millions_of_equal_terms(name, dynamic):
    shape, axes = SUMS[name]
    declared = [lw.dim(f"n{i}") if dynamic and i in axes else n for i, n in enumerate(shape)]
    x = np.full(shape, 0.7, "float32")
    for schedule in schedules_of(total(declared, axes), 2):
        got = run(schedule, x)
        np.testing.assert_allclose(got, x.sum(axes, np.float64), 6e-6, err_msg=str(schedule))


@pytest.mark.parametrize("depth", [lw.dim("depth"), 100_001])
def test_a_deep_matmul(depth):
    x, w = np.full((5, 100_001), 0.7, "float32"), np.full((100_001, 19), 0.3, "float32")
    for schedule in schedules_of(product(5, depth, 19)):
        got = run(schedule, x, w)
        np.testing.assert_allclose(got, x.astype(float) @ w, 2e-5, err_msg=str(schedule))


def test_every_length_around_a_block_counts_each_term_once():
    dag, rng = product(3, lw.dim("depth"), 5), np.random.default_rng(0)
    outside = lw.Schedule(dag).reorder("y", "k", "i", "j").vectorize("y", "j")
    for schedule in (outside, *schedules_of(dag, 2)):
        kernel = lw.build(dag, schedule)
        for depth in (0, 1, 128, 256, 257, 384, 512, 513, 1280, 1281, 1536, 1537, 40_000):
            x, w = (rng.integers(-3, 4, s).astype("float32") for s in ((3, depth), (depth, 5)))
            np.testing.assert_array_equal(kernel(x, w), x @ w)


def test_float16_partial_sums_neither_round_nor_overflow():
    dag = total((600, 8), (0,), "float16")
    x = np.repeat(np.float16([40_000, 1 / 64, -40_000]), [8, 584, 8])[:, None].repeat(8, 1)
    x[8:-8] = 0.5
    plain = lw.Schedule(dag)
    outside = plain.reorder("y", "k0", plain.loops("y")[0])
    parts = plain.split("y", "k0", 8).rfactor("y", "k0.0")
    for schedule in (outside, parts, *schedules_of(dag)):
        np.testing.assert_array_equal(run(schedule, x), np.full(8, 292, "float16"))


@pytest.mark.parametrize("length", [5000, lw.dim("n")])
def test_on_a_gpu(length):
    x = np.full((5000, 2), 0.7, "float32")
    dag = total((length, 2), (0,))
    for schedule in (default_schedule(dag, {"n": 5000}), lw.Schedule(dag)):
        (got,) = GpuRunner(schedule)(x)
        np.testing.assert_allclose(got, x.sum(0, np.float64), 3e-6)


def test_an_instance_norm_between_convolutions_on_a_nearly_flat_image():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        net (float[1, 16, 1024, 1024] x) => (float[1, 16, 1024, 1024] y) {
            before = Conv <pads = [1, 1, 1, 1]> (x, identity)
            normal = InstanceNormalization(before, ones, zeros)
            y = Conv <pads = [1, 1, 1, 1]> (normal, identity)
        }""")
    identity = np.zeros((16, 16, 3, 3), "float32")
    identity[range(16), range(16), 1, 1] = 1
    weights = {"identity": identity, "ones": np.ones(16, "f4"), "zeros": np.zeros(16, "f4")}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    x = np.full((1, 16, 1024, 1024), 0.7, "float32")
    x[..., :8, :8] = 0
    (got,) = lw.compile(model, records=False).run({"x": x})
    plane = x[0, 0].astype(np.float64)
    want = (plane - plane.mean()) / np.sqrt(plane.var() + 1e-5)
    assert want[-1, -1] == pytest.approx(0.0068, abs=1e-4)
    assert np.abs(got - want).max() < 1e-5 * np.abs(want).max()
