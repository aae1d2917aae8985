"""Winograd is a default only where its noise is harmless, and never spreads a NaN."""

import random

import numpy as np
import onnx
import pytest

import loopwright as lw
from loopwright.api.model_tasks import model_tasks
from loopwright.records import Record, open_records
from loopwright.scheduler.measure.inputs import random_inputs, sparse_with_holes
from loopwright.scheduler.measure.reference import Reference
from loopwright.scheduler.rules.space import Space
from loopwright.scheduler.rules.winograd_safety import are_ordinary
from loopwright.target import host_target
from tests.support.execution import run
from tests.support.workloads import convolution, dense

RNG = np.random.default_rng(0)
TRAINED = (RNG.standard_normal((16, 16, 3, 3)) / 12).astype("float32")
MASK = (RNG.random((1, 16, 64, 64)) < 0.002).astype("float32")


def network(body, weights=TRAINED, result="float"):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        net (float[1, 16, 64, 64] x) => ({result}[?, ?, ?, ?] y)
        <float zero = {{0}}, float six = {{6}}, int64[1] two = {{2}}> {{
            c = Conv <pads = [1, 1, 1, 1]> (x, w)
            {body}
        }}""")
    others = {"w": weights, "mix": TRAINED[..., :1, :1], "ones": np.ones(16, "f4")}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in others.items())
    return model


def correlate(x, w):
    """Channels last, in float64."""
    padded = np.pad(x.astype(np.float64), [(1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))
    with np.errstate(invalid="ignore"):
        return np.einsum("hvcab,abcf->hvf", windows, w.astype(np.float64))


def reference(x, w):
    return correlate(x[0].transpose(1, 2, 0), w.transpose(2, 3, 1, 0)).transpose(2, 0, 1)[None]


def allows_winograd(model):
    return any(task.winograd for task in model_tasks(model).tasks)


@pytest.mark.parametrize("weights", [np.ones_like(TRAINED), TRAINED], ids=["ones", "trained"])
def test_a_comparison_sees_exact_zeros(weights):
    model = network("y = Greater(c, zero)", weights, "bool")
    (got,) = lw.compile(model, records=False).run({"x": MASK})
    np.testing.assert_array_equal(got, reference(MASK, weights) > 0)


def test_whole_numbers_stay_whole():
    weights = RNG.integers(-300, 300, TRAINED.shape).astype("float32")
    x = RNG.integers(0, 100, MASK.shape).astype("float32")
    (got,) = lw.compile(network("y = Identity(c)", weights), records=False).run({"x": x})
    np.testing.assert_array_equal(got, reference(x, weights))


HARMLESS = {
    "relu": "y = Relu(c)",
    "leaky relu": "y = LeakyRelu(c)",
    "elu": "y = Elu(c)",
    "silu": "s = Sigmoid(c)  y = Mul(c, s)",
    "hard swish": "y = HardSwish(c)",
    "gelu": "y = Gelu(c)",
    "pool": "y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)",
    "instance norm": "y = InstanceNormalization(c, ones, ones)",
    "summed again": "d = Conv(c, mix)  y = Sign(d)",
}
MAGNIFYING = {
    "sign": "y = Sign(c)",
    "floor": "y = Floor(c)",
    "root": "r = Relu(c)  y = Sqrt(r)",
    "logarithm": "r = Abs(c)  y = Log(r)",
    "division": "y = Div(x, c)",
    "threshold": "y = ThresholdedRelu(c)",
    "unit vectors": "y = LpNormalization <axis = 1> (c)",
    "a later kernel": "p = MaxPool <kernel_shape = [2, 2]> (c)  s = Sign(p)  y = Relu(s)",
    "a plain sum": "r = Abs(c)  p = AveragePool <kernel_shape = [2, 2]> (r)  y = Sign(p)",
    "the largest": "i = ArgMax <axis = 1> (c)  y = Cast <to = 1> (i)",
    "a sort": "y, i = TopK(c, two)",
    "a cast": "i = Cast <to = 6> (c)  y = Cast <to = 1> (i)",
}


@pytest.mark.parametrize("name", HARMLESS | MAGNIFYING)
def test_what_reads_the_result_decides(name):
    assert allows_winograd(network((HARMLESS | MAGNIFYING)[name])) == (name in HARMLESS)


def one_filter(values):
    weights = TRAINED.copy()
    weights[5] = values
    return weights


WEIGHTS = {
    "trained": (TRAINED, True),
    "stored in float16": (TRAINED.astype("float16").astype("float32"), True),
    "a dead filter": (one_filter(0), True),
    "a blur": (one_filter(np.abs(TRAINED[0])), False),
    "an edge detector": (one_filter(np.outer([1, 2, 1], [-1, 0, 1]) / 9), False),
    "whole numbers": (one_filter(np.arange(-70, 74).reshape(16, 3, 3)), False),
    "one tap": (one_filter(TRAINED[0] * (np.arange(9) == 4).reshape(3, 3)), False),
    "an infinity": (one_filter(np.where(TRAINED[0] > 0.1, np.inf, TRAINED[0])), False),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_weights_decide(name):
    weights, ordinary = WEIGHTS[name]
    assert are_ordinary(weights, [False, True, True, True]) == ordinary


def test_a_stored_winograd_record_is_passed_over_where_it_is_unsafe(tmp_path):
    dag, records = convolution(12, 16, 16), tmp_path / "records.db"
    schedule = Space(dag, host_target(), 2, {}).realize({"contraction0.winograd": 4}).schedule
    measured = {"target": host_target().name, "threads": 2, "latency_seconds": 1e-5}
    with open_records(records, create=True) as store:
        store.add([Record.of(schedule, status="confirmed", **measured)])
    trained = TRAINED.transpose(2, 3, 1, 0)
    kernels = [
        lw.build(dag, constants={"w": w}, records=records, threads=2)
        for w in (trained, np.ones_like(trained))
    ]
    assert [kernel.schedule.uses_winograd for kernel in kernels] == [True, False]


def test_weights_that_arrive_with_each_call_are_never_trusted():
    x, w = lw.placeholder((34, 34, 32), name="x"), lw.placeholder((3, 3, 32, 32), name="w")
    a, b, c = lw.reduce_axis(3), lw.reduce_axis(3), lw.reduce_axis(32)
    y = lw.compute((32,) * 3, lambda h, v, f: lw.sum(x[h + a, v + b, c] * w[a, b, c, f], [a, b, c]))
    assert not any(sketch.uses_winograd for sketch in lw.sketches(lw.ComputeDAG([x, w, y])))


@pytest.mark.parametrize("seed", range(6))
def test_a_nan_an_infinity_or_a_huge_value_reaches_only_its_windows(seed):
    dag, rng = convolution(13, 8, 20), np.random.default_rng(seed)
    values = {"contraction0.winograd": 2 + seed % 2 * 2}
    schedule = Space(dag, host_target(), 2, {}).realize(values, random.Random(seed)).schedule
    if seed == 0:
        schedule = lw.Schedule(dag).winograd("y").inline("y.outputs")
    w = rng.standard_normal((3, 3, 8, 20), "float32") / 8
    kernel = lw.build(dag, schedule, constants={"w": w})
    for odd in (np.nan, np.inf, -np.inf, 1e38, -1e20, 1.0):
        x = rng.standard_normal((13, 13, 8), "float32")
        x[tuple(rng.integers(x.shape))] = odd
        np.testing.assert_allclose(kernel(x), correlate(x, w), rtol=1e-4, atol=1e-4)


def test_one_nan_in_a_model_by_default():
    model, x = network("y = Relu(c)"), RNG.standard_normal(MASK.shape, "float32")
    x[0, 3, 20, 21] = np.nan
    assert allows_winograd(model)
    (got,) = lw.compile(model, records=False).run({"x": x})
    assert np.isnan(got).sum() == 9 * 16
    np.testing.assert_allclose(got, np.maximum(reference(x, TRAINED), 0), atol=1e-4)


def test_the_tuners_check_refuses_a_nan_that_spreads():
    dag = convolution(40, 8, 8)
    x, w = random_inputs(dag, {})
    x = sparse_with_holes(x)
    right = run(lw.Schedule(dag), x, w)
    spread, (row, column, _) = right.copy(), np.argwhere(np.isnan(x))[0]
    spread[row // 4 * 4 :, column // 4 * 4 :][:4, :4] = np.nan
    assert Reference(dag, [x, w], {}).mismatch([right], winograd=True) is None
    assert "is nan" in Reference(dag, [x, w], {}).mismatch([spread], winograd=True)


def test_the_tuners_check_refuses_a_long_running_total():
    dag = dense(1, 300_000, 1)
    x, w = np.full((1, 300_000), 0.7, "float32"), np.ones((300_000, 1), "float32")
    running = np.cumsum(x, dtype=np.float32)[-1].reshape(1, 1)
    assert Reference(dag, [x, w], {}).mismatch([running]) is not None
    assert Reference(dag, [x, w], {}).mismatch([run(lw.Schedule(dag), x, w)]) is None
