"""What the emulator has checked elsewhere, run through the driver.

The mock takes a sample, so that these stay in working order. A real GPU takes them all.
"""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import loopwright as lw
from loopwright.compute_dag.evaluate import evaluate
from loopwright.compute_dag.expr import scalar
from tests.cuda.runtime.conftest import ON_HARDWARE
from tests.cuda.test_random_schedules import MAKERS, check
from tests.support import networks
from tests.support.gpu.execution import default_schedule, sampled_schedule
from tests.support.gpu.workloads import (
    applied,
    assert_close_in_ulp,
    attention,
    awkward_floats,
    layer_norm,
    product,
    softmax,
)
from tests.support.graph.running import floats

pytestmark = pytest.mark.usefixtures("gpu")


def sample(cases):
    return list(cases)[: None if ON_HARDWARE else 1]


def on_driver(schedule):
    """Like GpuRunner."""

    def run(*arrays):
        pairs = list(zip(schedule.dag.inputs, arrays, strict=True))
        constants = {tensor.name: array for tensor, array in pairs if tensor.constant}
        kernel = lw.build(schedule.dag, schedule, target="cuda", constants=constants, records=False)
        results = kernel(*(array for tensor, array in pairs if not tensor.constant))
        return results if isinstance(results, tuple) else (results,)

    return run


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("seed", sample(range(30)))
def test_random_schedules_match_numpy(seed, make):
    check(seed, make, on_driver)


@pytest.mark.parametrize("op", sample(sorted(scalar.TRANSCENDENTALS - {"atan2"})))
def test_float64_functions_are_within_a_few_ulp(op):
    x = awkward_floats("float64")
    (got,) = on_driver(default_schedule(applied(op, 1, "float64"), {"n": 4096}))(x)
    assert_close_in_ulp(op, [x], got)


@pytest.mark.parametrize(
    "dag",
    sample(
        [
            attention(1, 12, 2, 8),
            attention(2, 77, 12, 32),
            *(product(*sizes) for sizes in ((256, 256, 256), (127, 69, 1021))),
            *(make(300, length) for make in (softmax, layer_norm) for length in (1024, 5001)),
        ]
    ),
)
def test_candidates_of_the_search_are_right_and_repeatable(dag):
    arrays = [floats(*tensor.shape, seed=seed) for seed, tensor in enumerate(dag.inputs)]
    (want,) = evaluate(dag, arrays)
    sampled = [sampled_schedule(dag, {}, random.Random(seed)) for seed in sample(range(4))]
    for schedule in (default_schedule(dag), *sampled):
        kernel = lw.build(dag, schedule, target="cuda", records=False)
        assert_allclose(got := kernel(*arrays), want, atol=1e-4 * np.abs(want).max())
        np.testing.assert_array_equal(kernel(*arrays), got)


@pytest.mark.gpu  # too much to emulate
def test_the_largest_tiles_fill_the_device():
    a, b = floats(4096, 1000), floats(1000, 4096)
    kernel = lw.build(product(4096, 4096, 1000), target="cuda", records=False)
    assert_allclose(kernel(a, b), a @ b, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("length", sample([5, 1, 16, 33]))
def test_a_transformer_agrees_with_onnxruntime(length):
    onnxruntime = pytest.importorskip("onnxruntime")
    source = networks.encoder()
    ids = np.random.default_rng(length).integers(0, 20, (2, length))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    want = onnxruntime.InferenceSession(source.SerializeToString()).run(None, feeds)[0]
    model = lw.compile(source, target="cuda", records=False)
    for _ in sample(range(4)):  # interpreted, repeated, captured and replayed
        assert_allclose(model.run(feeds)[0], want, atol=1e-4)
