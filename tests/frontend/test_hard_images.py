"""Image operators on hard inputs, in both layouts, against NumPy in float64."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import loopwright as lw
from loopwright.frontend.onnx import import_model
from loopwright.graph import TensorType, ops, trace
from loopwright.graph.ir.traversal import nodes_in
from loopwright.graph.passes.rewrites import REWRITES
from loopwright.graph.tracing.base_operator import is_apply
from tests.support.hard_inputs import hard_inputs
from tests.support.onnx.every_type import difference
from tests.support.peer import model_of, values

SHAPE = (2, 8, 20, 36)
SPACE = (2, 3)
KINDS = {"float16": "float16", "float32": "float", "float64": "double"}
CONSTANTS = {
    "unit": np.ones((8, 1, 1, 1)),
    "one": np.ones(8),
    "zero": np.zeros(8),
    "far": np.full(8, 10_000.0),
    "scale": np.full(8, 0.75),
    "w": np.abs(values((8, 8, 3, 3), "float16")) / 64,
}


def standardized(x, axes):
    deviation = x - x.mean(axes, keepdims=True)
    deviation -= deviation.mean(axes, keepdims=True)
    return deviation / np.sqrt((deviation**2).mean(axes, keepdims=True) + np.float32(1e-5))


def windows(x, fill=0.0):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill)
    return sliding_window_view(padded, (3, 3), SPACE).reshape(*x.shape, 9)


def neighbours(x):
    return sliding_window_view(np.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)]), 3, 1)


def log_softmax(x):
    shifted = x - x.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def halved(x):
    return x.reshape(*SHAPE[:2], SHAPE[2] // 2, 2, SHAPE[3] // 2, 2).mean((3, 5))


def length(x, axis):
    return np.sqrt((x**2).sum(axis, keepdims=True))


def convolved(x, weights):
    return np.einsum("nchwk,ock->nohw", windows(x), weights.reshape(8, 8, 9).astype("float64"))


WINDOW = "kernel_shape = [3, 3], pads = [1, 1, 1, 1]"
OPERATORS = {
    "InstanceNormalization(a, one, zero)": lambda x: standardized(x, SPACE),
    "GroupNormalization<num_groups = 2>(a, one, zero)": (
        lambda x: standardized(x.reshape(2, 2, -1), 2).reshape(SHAPE)
    ),
    "BatchNormalization<epsilon = 0.0>(a, scale, zero, far, one)": lambda x: (x - 10_000) * 0.75,
    "LpNormalization<axis = 1>(a)": lambda x: np.where(length(x, 1) == 0, 0, x / length(x, 1)),
    "LRN<size = 3, alpha = 0.75>(a)": lambda x: x / (1 + (neighbours(x) ** 2).sum(-1) / 4) ** 0.75,
    "Softmax<axis = 1>(a)": lambda x: np.exp(log_softmax(x)),
    "LogSoftmax<axis = 1>(a)": log_softmax,
    f"MaxPool<{WINDOW}>(a)": lambda x: windows(x, -np.inf).max(-1),
    f"AveragePool<{WINDOW}>(a)": lambda x: windows(x).sum(-1) / windows(np.ones(SHAPE)).sum(-1),
    f"LpPool<{WINDOW}, p = 9>(a)": lambda x: (np.abs(windows(x)) ** 9).sum(-1) ** (1 / 9),
    "GlobalAveragePool(a)": lambda x: x.mean(SPACE, keepdims=True),
    "GlobalMaxPool(a)": lambda x: x.max(SPACE, keepdims=True),
    "GlobalLpPool(a)": lambda x: length(x, SPACE),
    "ReduceL2(a, space)": lambda x: length(x, SPACE),
    'Resize(a, "", double)': lambda x: x.repeat(2, 2).repeat(2, 3),
    'Resize<mode = "linear">(a, "", half)': halved,
    f"Conv<{WINDOW}>(a, w)": lambda x: convolved(x, CONSTANTS["w"]),
    f"ConvTranspose<{WINDOW}>(a, w)": (
        lambda x: convolved(x, CONSTANTS["w"].swapaxes(0, 1)[..., ::-1, ::-1])
    ),
}


def image_model(call, dtype, channels_last):
    """Depthwise convolutions by 1 change no value, and move what lies between them."""
    body = f"a = Identity(x) y = {call}"
    if channels_last:
        body = f"a = Conv<group = 8>(x, unit) b = {call} y = Conv<group = 8>(b, unit)"
    constants = {name: array.astype(dtype) for name, array in CONSTANTS.items()}
    sizes = {"space": SPACE, "double": [1, 1, 2.0, 2], "half": [1, 1, 0.5, 0.5]}
    return model_of(body, f"{KINDS[dtype]}{list(SHAPE)} x", **constants, **sizes)


def check(call, dtype, channels_last):
    compiled = lw.compile(image_model(call, dtype, channels_last), records=False)
    problems = {}
    for kind, x in hard_inputs(SHAPE, dtype).items():
        with np.errstate(all="ignore"):
            wanted = OPERATORS[call](x.astype("float64"))
        (got,) = compiled.run([x])
        assert got.dtype == dtype
        # No wider type hides the rounding of a float64 mean, which a flat image magnifies.
        slack = 1e-8 if (dtype, kind) == ("float64", "flat") else 0
        if problem := difference(got, wanted, slack):
            problems[kind] = problem
    assert not problems


@pytest.mark.parametrize("call", list(OPERATORS)[:3])
def test_norms_between_convolutions(call):
    check(call, "float32", channels_last=True)


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", list(KINDS))
@pytest.mark.parametrize("call", list(OPERATORS))
def test_every_image_operator(call, dtype, channels_last):
    check(call, dtype, channels_last)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_an_operator_between_convolutions_is_channels_last(dtype):
    module = import_model(image_model(f"AveragePool<{WINDOW}>(a)", dtype, channels_last=True))
    for rewrite in REWRITES:
        module = rewrite(module)
    (pool,) = (node for node in nodes_in(module.main.body) if is_apply(node, "avg_pool"))
    assert pool.attrs["channels_last"]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_layer_norm(dtype):
    compiled = lw.compile(trace(ops.layer_norm, TensorType((3, 384), dtype)), records=False)
    for kind, x in hard_inputs((3, 384), dtype).items():
        with np.errstate(all="ignore"):
            wanted = standardized(x.astype("float64"), 1)
        assert difference(compiled.run([x])[0], wanted) is None, kind


@pytest.mark.parametrize(
    ("call", "factor", "wanted"),
    [
        ("LayerNormalization(x, s)", 1e30, [-1, 1]),
        ("LpNormalization(x)", 1e30, [0.6, 0.8]),
        ("LpNormalization(x)", 1e-30, [0.6, 0.8]),
        ("ReduceL2(x)", 1e30, [5e30]),
    ],
)
def test_squares_may_leave_the_range_of_float32(call, factor, wanted):
    compiled = lw.compile(model_of(f"y = {call}", "float[2] x", s=[1.0, 1.0]), records=False)
    np.testing.assert_allclose(compiled.run([np.float32([3, 4]) * factor])[0], wanted, rtol=1e-6)


def test_long_running_and_folded_sums_keep_their_digits():
    x = np.full((1_000_000, 2), 0.7, "float32")
    body = "r = CumSum(x, first) y = Gather(r, last) z = ReduceSum(c, axes)"
    model = model_of(body, "float[n, 2] x", "y z", c=x, first=0, last=-1, axes=[0])
    for total in lw.compile(model, records=False).run([x]):
        np.testing.assert_allclose(total, 700_000, rtol=2e-7)


def test_a_mean_far_from_zero_is_not_folded_into_a_convolution():
    body = "c = Conv(x, w) y = BatchNormalization<epsilon = 0.0>(c, s, b, m, v)"
    model = model_of(body, "float[1, 1, 4] x", w=[[[1.0]]], s=[0.7], b=[1e-3], m=[1e4], v=[1.0])
    (y,) = lw.compile(model, records=False).run([np.float32([[[10_000, 10_001, 10_002, 9_999]]])])
    np.testing.assert_allclose(y.ravel(), np.array([0, 1, 2, -1]) * 0.7 + 1e-3, rtol=1e-6)


def test_a_huge_scale_is_not_folded_into_terms_that_cancel():
    body = "p = MatMul(x, w) y = Mul(p, s)"
    model = model_of(body, "float[1, 2] x", w=[[1.0], [-1.0]], s=2.0**100)
    assert lw.compile(model, records=False).run([np.float32([[2.0**40] * 2])])[0] == 0
