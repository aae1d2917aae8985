"""Fourier transforms and mel filters."""

from __future__ import annotations

import numpy as np

from loopwright.compute_dag import Extent
from loopwright.errors import InputError, ShapeError
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.frontend.onnx.tensors import dtype_of
from loopwright.graph import ir
from loopwright.graph.ops import signal
from loopwright.graph.ops.layers import along
from loopwright.graph.tracing.builder import constant, shape_now

#: Frames up to this length are windowed and transformed in float64. In float32, the rounding of a
#: few products can cancel a faint bin exactly, and vocoders take its phase as atan(0 / 0).
_SHORT_FRAME = 64


def _number(node: OnnxNode, place: int) -> float:
    if (value := node.constant(place)).size != 1:
        raise ShapeError(f"input {place} must be one number, but has shape {value.shape}")
    number: float = value.item()
    return number


def _length(node: OnnxNode, place: int, default: Extent) -> Extent:
    """A transform of a known length is split into passes, so the model is specialised on it."""
    return default if node.optional(place) is None else int(_number(node, place))


@converter("DFT")
def dft(node: OnnxNode) -> ir.Node:
    x, inverse, onesided = node[0], bool(node.attr("inverse")), bool(node.attr("onesided"))
    given = node.attr("axis", -2 if node.opset >= 20 else 1)
    given = given if node.optional(2) is None else int(_number(node, 2))
    axis = node.axis(given, x.ndim)
    points = shape_now(x)[axis]
    length = _length(node, 1, 2 * (points - 1) if inverse and onesided else points)
    y: ir.Node = signal.dft(x, axis=axis, length=length, inverse=inverse, onesided=onesided)
    return y


@converter("STFT")
def stft(node: OnnxNode) -> ir.Node:
    x, window = node[0], node.optional(2)
    if x.ndim == 2:
        x = x[..., None]
    if x.ndim != 3:
        raise ShapeError(f"a signal has shape [batch, time, 1 or 2], not {x.shape}")
    length = _length(node, 3, x.shape[1] if window is None else window.tensor_type.size)
    frames = signal.frames(x, length=length, step=int(_number(node, 1)))
    if window is not None:
        if isinstance(length, int) and length <= _SHORT_FRAME:
            frames = frames.astype("float64")
        frames = frames * along(window, frames, 2).astype(frames.dtype)
    y: ir.Node = signal.dft(frames, axis=2, length=length, onesided=bool(node.attr("onesided")))
    return y.astype(x.dtype)


@converter("MelWeightMatrix")
def mel_weight_matrix(node: OnnxNode) -> ir.Node:
    """Triangles, evenly spaced on the mel scale, whose corners are rounded down to whole bins."""
    bands, length, rate, lowest, highest = (_number(node, place) for place in range(5))
    if min(bands, length, lowest) < 0 or not lowest <= highest <= rate / 2 or rate <= 0:
        raise InputError(f"the band from {lowest} to {highest} Hz cannot be sampled at {rate} Hz")
    low, high = np.log1p(np.array([lowest, highest]) / 700)
    hertz = 700 * np.expm1(np.linspace(low, high, int(bands) + 2, endpoint=False))
    corners = np.floor((length + 1) * hertz / rate)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(int(length) // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(peak - left, 1)
    falling = (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    return constant(weights.astype(dtype_of(node.attr("output_datatype"))))
