"""The basic operators against NumPy, with sizes that are known only at run time."""

import itertools
import math
import random

import numpy as np
import pytest

import loopwright as lw
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.graph import TensorType, ops, trace
from loopwright.graph.pipeline import kernels_of, prepare
from tests.support.graph.reference import Reference
from tests.support.onnx_cases import assert_same

MATRIX = TensorType(("m", "n"))
INTEGER = TensorType((), "int64")

#: Functions that read the same on NumPy and on the graph API, with the least size that they take.
SHARED = {
    "transpose": (0, lambda f, x: f.transpose(f.transpose(f.expand_dims(x, 1), (2, 0, 1)))),
    "concatenate": (0, lambda f, x: f.concatenate([x, -x, x * 2], -1)),
    "stack": (0, lambda f, x: f.stack([x, -x], 1)),
    "tile": (0, lambda f, x: f.tile(x, (2, 1, 3))),
    "flip": (0, lambda f, x: f.flip(x, 1)),
    "reshape": (1, lambda f, x: f.reshape(f.tile(x, (1, 2)), (2, -1))),
    "slice": (0, lambda f, x: x[1:, -3:-1]),
    "stride": (0, lambda f, x: x[::2, ::-3]),
    "last row": (1, lambda f, x: f.take(x, -1, 0)),
    "pad": (0, lambda f, x: f.pad(x, ((1, 0), (2, 3)))),
    "edge": (1, lambda f, x: f.pad(x, ((1, 0), (2, 3)), mode="edge")),
    "wrap": (1, lambda f, x: f.pad(x, ((1, 0), (2, 9)), mode="wrap")),
    "reflect": (1, lambda f, x: f.pad(x, ((1, 0), (2, 9)), mode="reflect")),
    "triangles": (0, lambda f, x: f.triu(x, 1) - f.tril(x, -2)),
    "clip": (0, lambda f, x: f.where(x > 0, f.clip(x, 0.25, 0.5), f.sign(x))),
    "sum": (0, lambda f, x: f.sum(x, 0) + f.prod(x, 0)),
    "mean": (1, lambda f, x: x - f.mean(x, -1, keepdims=True) + f.max(x)),
    "any": (0, lambda f, x: f.any(x > 1, 1) ^ f.all(x > -1, 1)),
    "argmax": (1, lambda f, x: f.argmax(f.rint(x), 1) - f.argmin(x)),
}


def random_matrix(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


@pytest.mark.parametrize("name", SHARED)
def test_one_compile_matches_numpy_at_every_size(name):
    least, function = SHARED[name]
    model = lw.compile(trace(lambda x: function(ops, x), MATRIX), records=False)
    for shape in ((least, least), (1, 7), (5, least), (4, 19)):
        x = random_matrix(*shape)
        assert_same(model.run([x])[0], np.asarray(function(np, x)), atol=1e-5)


@pytest.mark.parametrize("name", sorted(SHARED.keys() - {"reflect"}))
def test_reads_are_proved_safe_and_so_need_no_check(name):
    module = prepare(trace(lambda x: SHARED[name][1](ops, x), MATRIX))
    bodies = [body for use in kernels_of(module) for body in use.kernel.dag.bodies.values()]
    assert not any(is_op(node, "checked") for body in bodies for node in body.walk())


BOUNDS = (-(2**63), -7, -2, -1, 0, 1, 3, 7, 2**63 - 1)
STEPS = (-(2**63), -3, -1, 1, 2, 2**63 - 1)


def test_fixed_slices_mean_what_they_do_in_python():
    everything = list(itertools.product((None, *BOUNDS), (None, *BOUNDS), STEPS))
    for start, stop, step in random.Random(0).sample(everything, 150):
        bounds = [start], [stop], [step]
        run = Reference(trace(lambda x, b=bounds: ops.strided_slice(x, *b), TensorType(("n",))))
        for size in (0, 1, 2, 5, 9):
            x = np.arange(size, dtype="float32")
            assert run(x).tolist() == x.tolist()[start:stop:step], (bounds, size)


def test_slices_at_run_time_mean_what_they_do_in_python():
    module = trace(lambda x, *b: ops.strided_slice(x, *b), TensorType(("n",)), *[INTEGER] * 3)
    model = lw.compile(module, records=False)
    for size, *bounds in itertools.product((0, 1, 5), BOUNDS, BOUNDS, STEPS):
        x = np.arange(size, dtype="float32")
        assert model.run([x, *map(np.array, bounds)])[0].tolist() == x.tolist()[slice(*bounds)]
    with pytest.raises(lw.ShapeError, match="step cannot be 0"):
        model.run([x, *map(np.array, (0, 1, 0))])


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_arange_counts_either_way(dtype):
    module = trace(lambda *b: ops.arange(*b), *[TensorType((), dtype)] * 3)
    model = lw.compile(module, records=False)
    for bounds in itertools.product((-3, 0, 8), (-4, 0, 7), (-2.5, 1, 3)):
        given = [np.array(number).astype(dtype) for number in bounds]
        assert_same(model.run(given)[0], np.arange(*given, dtype=dtype))
    with pytest.raises(lw.ShapeError, match="step cannot be 0"):
        model.run([np.array(number, dtype) for number in (0, 1, 0)])


def test_a_target_shape_that_is_data_is_checked():
    module = trace(lambda x, to: ops.reshape(x, to), MATRIX, TensorType((3,), "int64"))
    model, x = lw.compile(module, records=False), random_matrix(4, 6)
    assert model.run([x, np.array([0, -1, 2])])[0].shape == (4, 3, 2)
    for target in ([5, -1, 1], [-1, -1, 1], [-2, 4, 3], [2, 2, 2], [2**62 + 6, 4, 1]):
        with pytest.raises(lw.ShapeError, match="cannot reshape"):
            model.run([x, np.array(target)])


def test_a_nan_wins_an_arg_reduction_wherever_it_sits():
    module = trace(lambda x: (ops.argmax(x, 1), ops.argmin(x, 1, last=True)), MATRIX)
    x = np.float32([[1, np.nan, 3, np.nan], [2, 0, 2, 0]])
    first, last = lw.compile(module, records=False).run([x])
    assert (first.tolist(), last.tolist()) == ([1, 0], [3, 3])


def test_gelu_keeps_its_digits_in_the_negative_tail():
    model = lw.compile(trace(lambda x: ops.gelu(x), TensorType(("n",))), records=False)
    x = np.linspace(-6, 6, 4001, dtype="float32")
    exact = np.array([v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()])
    np.testing.assert_allclose(model.run([x])[0], exact, rtol=5e-4)
    np.testing.assert_allclose(model.run([x])[0], exact, rtol=2e-7, atol=5e-7)
    far = np.float32([-3e38, -30, 30, 3e38, np.inf, np.nan])
    np.testing.assert_array_equal(model.run([far])[0], np.maximum(far, 0))


def test_a_long_float16_sum_keeps_its_digits():
    module = trace(lambda x: (ops.sum(x), ops.mean(x * 100)), TensorType(("n",), "float16"))
    total, mean = lw.compile(module, records=False).run([np.ones(4096, "float16")])
    assert (total.dtype, total, mean) == (np.float16, 4096, 100)


def test_a_huge_unsigned_index_is_out_of_range_not_negative():
    module = trace(lambda x, i: ops.take(x, i), TensorType((3,)), TensorType(("k",), "uint64"))
    with pytest.raises(lw.ShapeError, match="out of range"):
        lw.compile(module, records=False).run([random_matrix(3), np.uint64([2**64 - 1])])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.sum(x, 2), "sum: axis 2 is out of range"),
        (lambda x: ops.sum(x, (0, -2)), "one axis twice"),
        (lambda x: ops.sum(x, x), "must be a Python integer"),
        (lambda x: ops.transpose(x, (0,)), "not an order of the axes"),
        (lambda x: ops.squeeze(x, 0), "is not 1"),
        (lambda x: ops.reshape(x, (-1, -1)), "cannot reshape"),
        (lambda x: ops.reshape(x, (0, 0, 0)), "more dimensions than there are"),
        (lambda x: ops.reshape(x, (1.5, 4)), "list of integers"),
        (lambda x: ops.broadcast_to(x, (1, 3)), "cannot stretch"),
        (lambda x: ops.concatenate([]), "at least one"),
        (lambda x: ops.split(x, 2, 1), "equal parts"),
        (lambda x: ops.pad(x, 1, mode="mirror"), "unknown mode"),
        (lambda x: ops.pad(x, ((-2, -1), (0, 0))), "cannot pad"),
        (lambda x: ops.take(x, x), "indices must be integers"),
        (lambda x: ops.take(x, 2, 0), "index 2 is out of range"),
        (lambda x: ops.zeros((-1,)), "cannot be negative"),
    ],
)
def test_misuse_is_explained(function, message):
    with pytest.raises(lw.InputError, match=message):
        trace(function, TensorType((2, 3)))
