"""Convolutions of random geometry, evaluated with NumPy, against their definitions."""

import numpy as np
import pytest

from loopwright.graph import TensorType, ops, trace
from loopwright.graph.pipeline import prepare
from tests.support.graph.reference import Reference


@pytest.mark.parametrize("seed", range(60))
def test_conv_transpose_scatters_each_tap(seed):
    random = np.random.default_rng(seed)
    size, stride, length = (int(n) for n in random.integers(1, 8, 3))
    dilation = int(random.choice([1, 1, 2, 3]))
    full = (length - 1) * stride + (size - 1) * dilation + 1
    before, after = (int(n) for n in random.integers(-3, full // 2 + 1, 2))
    x, weight = random.standard_normal((2, 3, length)), random.standard_normal((3, 2, size))
    framed = np.zeros((2, 2, full + 6))
    for position, tap in np.ndindex(length, size):
        framed[:, :, 3 + position * stride + tap * dilation] += x[..., position] @ weight[..., tap]

    def program(value):
        geometry = {"strides": [stride], "dilations": [dilation], "pads": [before, after]}
        return ops.conv_transpose(value, weight, **geometry)

    module = trace(program, TensorType((2, 3, "n" if seed % 2 else length), "float64"))
    expected = framed[..., 3 + before : 3 + full - after]
    np.testing.assert_allclose(Reference(prepare(module))(x), expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("seed", range(30))
def test_conv_gathers_each_tap(seed):
    random = np.random.default_rng(seed)
    size, stride, dilation, groups, depth, members = (int(n) for n in random.integers(1, 4, 6))
    before, after = (int(n) for n in random.integers(0, 4, 2))
    x = random.standard_normal((2, groups, depth, 9))
    weight = random.standard_normal((groups, members, depth, size))
    padded = np.pad(x, [(0, 0)] * 3 + [(before, after)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size - 1) * dilation + 1, -1)
    expected = np.einsum("ngcxt,gmct->ngmx", windows[..., ::stride, ::dilation], weight)

    def program(value):
        geometry = {"strides": [stride], "dilations": [dilation], "pads": [before, after]}
        return ops.conv(value, weight.reshape(-1, depth, size), groups=groups, **geometry)

    module = trace(program, TensorType((2, groups * depth, "n" if seed % 2 else 9), "float64"))
    actual = Reference(prepare(module))(x.reshape(2, -1, 9))
    np.testing.assert_allclose(actual, expected.reshape(2, groups * members, -1), atol=1e-12)
