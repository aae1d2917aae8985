"""No default schedule keeps its sums or their operands on the stack in its hot loops."""

import pytest

import loopwright as lw
from loopwright.scheduler.rules.space import Space
from loopwright.target import resolve_target
from loopwright.tools import workloads as w
from tests.support.assembly import assembly_of, spills, tile_bodies


def integer_dense(left, right):
    x = lw.placeholder((120, 512), left, name="x")
    weights = lw.placeholder((512, 480), right, name="w", constant=True)
    k = lw.reduce_axis(512)

    def element(i, j):
        return lw.sum(x[i, k].astype("int32") * weights[k, j].astype("int32"), axis=k)

    return lw.ComputeDAG([x, weights, lw.compute((120, 480), element, name="y")])


def channels_last_depthwise(stride):
    x = lw.placeholder((28 * stride + 2, 28 * stride + 2, 96), name="x")
    weights = lw.placeholder((96, 3, 3), name="w", constant=True)
    r, s = lw.reduce_axis(3), lw.reduce_axis(3)

    def element(i, j, c):
        return lw.sum(x[i * stride + r, j * stride + s, c] * weights[c, r, s], axis=[r, s])

    return lw.ComputeDAG([x, weights, lw.compute((28, 28, 96), element, name="y")])


QUICK = {
    "dense": lambda: w.dense(120, 960, 768),
    "strided convolution": lambda: w.conv2d(32, 96, 24, 24, stride=2, padding=1),
    "depthwise": lambda: channels_last_depthwise(1),
}
MORE = {
    "strided depthwise": lambda: channels_last_depthwise(2),
    "planar depthwise": lambda: w.depthwise_conv2d(32, 56, 56, kernel=5, padding=2),
    "any rows": lambda: w.dense(lw.dim("m"), 1152, 384, "gelu"),
    "few rows": lambda: w.dense(16, 1536, 384),
    "one row": lambda: w.dense(1, 3072, 768),
    "matmul": lambda: w.matmul(127, 1021, 769),
    "float64": lambda: w.matmul(200, 200, 200, "float64"),
    "batches": lambda: w.batch_matmul(12, 128, 128, 64),
    "attention": lambda: w.attention(6, 197, 64),
    "winograd": lambda: w.conv2d(128, 128, 28, 28, padding=1),
    "pointwise": lambda: w.conv2d(256, 64, 56, 56, kernel=1),
    "stem": lambda: w.conv2d(3, 64, 224, 224, kernel=7, stride=2, padding=3),
    "5x5": lambda: w.conv2d(32, 64, 48, 48, kernel=5, padding=2),
    "int16": lambda: integer_dense("int16", "int16"),
    "int8": lambda: integer_dense("uint8", "int8"),
}
TARGETS = ["znver3", "znver5", "neoverse-n1"]
CASES = [
    *((name, cpu) for name in QUICK for cpu in TARGETS),
    *(
        pytest.param(name, cpu, marks=pytest.mark.slow)
        for name in MORE
        for cpu in [*TARGETS, "sapphirerapids"]
    ),
]


@pytest.mark.parametrize(("name", "cpu"), CASES)
def test_a_default_s_multiply_adds_stay_in_registers(name, cpu):
    target = resolve_target(f"cpu:{cpu}")
    schedule = Space((QUICK | MORE)[name](), target, 2, {"m": 128}).realize({}).schedule
    bodies = tile_bodies(assembly_of(schedule, target))
    assert bodies
    assert not [line for body in bodies for line in spills(body)]


@pytest.mark.parametrize("cpu", TARGETS)
def test_a_tile_that_is_too_large_is_seen_to_spill(cpu):
    target = resolve_target(f"cpu:{cpu}")
    lanes = target.lanes(4)
    schedule = lw.Schedule(w.matmul(9, 4 * lanes, 64)).reorder("c", "k", "i", "j")
    schedule = schedule.unroll("c", "i").vectorize("c", "j")
    assert any(map(spills, tile_bodies(assembly_of(schedule, target))))
