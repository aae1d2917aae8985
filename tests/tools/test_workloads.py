"""The named workloads, against plain NumPy."""

import math

import numpy as np
import pytest

import loopwright as lw
from loopwright.compute_dag.evaluate import evaluate
from loopwright.tools.workloads import WORKLOADS, named_workload


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def layer_norm(x, scale, bias):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale + bias


def conv(x, w, bias, stride, padding, dilation, groups):
    x = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    reach = (w.shape[2] - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(x, (reach, reach), (2, 3))
    windows = windows[:, :, ::stride, ::stride, ::dilation, ::dilation]
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    parts = [np.einsum("ncijyx,fcyx->nfij", *pair) for pair in pairs]
    return np.concatenate(parts, 1) + bias[:, None, None]


IMAGE = {"channels": 4, "height": 7, "width": 6, "padding": 1}
CASES = {
    "matmul": ({"m": 3, "n": 4, "k": 5}, np.matmul),
    "batch_matmul": ({"batch": 2, "m": 3, "n": 4, "k": 5}, np.matmul),
    "dense": ({"m": 3, "n": 4, "k": 5, "activation": "gelu"}, lambda x, w, b: gelu(x @ w + b)),
    "conv2d": (
        IMAGE | {"filters": 6, "stride": 2, "dilation": 2, "groups": 2, "activation": "relu"},
        lambda *arrays: conv(*arrays, 2, 1, 2, 2).clip(0),
    ),
    "depthwise_conv2d": (IMAGE | {"batch": 2}, lambda *arrays: conv(*arrays, 1, 1, 1, 4)),
    "softmax": ({"m": 3, "n": 5}, softmax),
    "layer_norm": ({"m": 3, "n": 5}, layer_norm),
    "attention": (
        {"heads": 2, "length": 3, "depth": 4},
        lambda q, k, v: softmax(q @ k.swapaxes(1, 2) / 2) @ v,
    ),
}


@pytest.mark.parametrize("op", WORKLOADS)
def test_a_workload_computes_what_its_name_says(op):
    params, oracle = CASES[op]
    dag, rng = named_workload(op, params), np.random.default_rng(0)
    arrays = [rng.standard_normal(tensor.shape, "float32") for tensor in dag.inputs]
    (found,) = evaluate(dag, arrays)
    np.testing.assert_allclose(found, oracle(*arrays), atol=1e-5)


def test_a_named_matmul_shares_its_records_with_one_written_by_hand():
    rows, r = lw.dim("n"), lw.reduce_axis(5)
    x, w = lw.placeholder((rows, 5), name="x"), lw.placeholder((5, 4), name="w")
    y = lw.compute((rows, 4), lambda i, j: lw.sum(x[i, r] * w[r, j], axis=r))
    named = named_workload("matmul", {"m": "rows", "n": 4, "k": 5})
    assert named.workload_key == lw.ComputeDAG([x, w, y]).workload_key


@pytest.mark.parametrize(
    ("op", "params", "cause"),
    [
        ("matmull", {}, "did you mean 'matmul'"),
        ("matmul", {"m": 1}, "needs a size for n, k"),
        ("softmax", {"m": 1, "n": 1, "dtpye": "float32"}, "did you mean 'dtype'"),
        ("softmax", {"m": 0, "n": 1}, "whole number"),
        ("softmax", {"m": True, "n": 1}, "whole number"),
        ("softmax", {"m": 1, "n": 1, "dtype": ["float32"]}, "has no dtype"),
        ("dense", {"m": 1, "n": "wide", "k": 1}, "n of dense must be a whole number"),
        ("conv2d", IMAGE | {"filters": 3, "groups": 2}, "do not divide"),
        ("conv2d", IMAGE | {"filters": 3, "kernel": 9}, "does not fit"),
    ],
)
def test_bad_parameters_are_named(op, params, cause):
    with pytest.raises(lw.InputError, match=cause):
        named_workload(op, params)
