"""Operators whose functions in the standard lose digits, overflow, or fail for some type.

Each follows the formula that the standard gives in words.
"""

from __future__ import annotations

import math

from loopwright.compute_dag import Extent
from loopwright.compute_dag.expr.dtypes import FLOATS, INTEGER_RANGE, wrap
from loopwright.errors import InputError, ShapeError
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.frontend.onnx.tensors import dtype_of
from loopwright.graph import ir, ops
from loopwright.graph.ops.axes import normalize_axes
from loopwright.graph.tracing.builder import constant, require
from loopwright.graph.tracing.values import as_node, view

#: The weights of cos(t) and cos(2t).
_WINDOWS = {"HannWindow": (0.5, 0), "HammingWindow": (21 / 46, 0), "BlackmanWindow": (0.5, 0.08)}


@converter("Elu", "Selu")
def elu(node: OnnxNode) -> ir.Node:
    """Older functions take exp(x) - 1, which cancels to nothing near 0."""
    x = node[0]
    y: ir.Node = ops.where(x < 0, node.attr("alpha") * ops.expm1(x), x)
    return y * node.attr("gamma") if node.op_type == "Selu" else y


@converter("Celu")
def celu(node: OnnxNode) -> ir.Node:
    x, alpha = node[0], node.attr("alpha")
    y: ir.Node = ops.where(x < 0, alpha * ops.expm1(x / alpha), x)
    return y


@converter("Mish")
def mish(node: OnnxNode) -> ir.Node:
    y: ir.Node = node[0] * ops.tanh(ops.softplus(node[0]))
    return y


@converter("HardSwish")
def hard_swish(node: OnnxNode) -> ir.Node:
    """The function rounds 1/6 to float32, whatever the input's type."""
    y: ir.Node = node[0] * ops.maximum(ops.minimum(node[0] * (1 / 6) + 0.5, 1), 0)
    return y


@converter("Shrink")
def shrink(node: OnnxNode) -> ir.Node:
    """The function converts the attributes to the input's type, where -lambd may wrap around."""
    x, limit, bias = node[0], node.attr("lambd"), node.attr("bias")
    if x.dtype in FLOATS:
        return as_node(ops.where(x < -limit, x + bias, ops.where(x > limit, x - bias, 0)))
    if not (math.isfinite(limit) and math.isfinite(bias)):
        raise InputError(f"lambd and bias must be finite for integers, not {limit} and {bias}")
    below, above = ~_at_least(x, math.ceil(-limit)), _at_least(x, math.floor(limit) + 1)
    return as_node(ops.where(below, _shifted(x, bias), ops.where(above, _shifted(x, -bias), 0)))


def _at_least(x: ir.Node, bound: int) -> ir.Node:
    low, high = INTEGER_RANGE[x.dtype]
    return as_node(x > high if bound > high else x >= max(bound, low))


def _shifted(x: ir.Node, shift: float) -> ir.Node:
    """x + shift, rounded towards zero. Floats would lose the last digits of 64-bit integers."""
    whole = math.floor(shift)
    y = x + wrap(whole, x.dtype)
    return y if whole == shift else y + (~_at_least(x, -whole)).astype(x.dtype)


@converter("MeanVarianceNormalization")
def mean_variance_normalization(node: OnnxNode) -> ir.Node:
    """Older functions take the variance as E[x^2] - E[x]^2.

    Epsilon is too small to hide the rounding of the mean in a flat input, so a second mean
    takes that out.
    """
    axes = normalize_axes(node.attr("axes") or None, node.rank(0))
    if node.attr("across_channels") == 0:  # until opset 9, flags stood for the axes
        axes = tuple(axis for axis in axes if axis != 1)
    deviation = node[0].astype("float64")
    for _ in range(2):
        deviation = deviation - ops.mean(deviation, axes, keepdims=True)
    if node.attr("normalize_variance") == 0:
        return ops.cast(deviation, node.dtype(0))
    spread = ops.sqrt(ops.mean(ops.square(deviation), axes, keepdims=True))
    return ops.cast(deviation / (spread + node.attr("epsilon", 1e-9)), node.dtype(0))


@converter(*_WINDOWS)
def window(node: OnnxNode) -> ir.Node:
    """The functions work in float32, whatever the output's type."""
    if len(sizes := node.extents(0)) != 1:
        raise ShapeError(f"the size must be one number, but has shape {node.shape(0)}")
    require(sizes[0] >= 0, "a window cannot have the size {}", sizes[0])
    period = _real(sizes[0] if node.attr("periodic") else sizes[0] - 1)
    angle = ops.arange(sizes[0]).astype("float64") * math.tau / period
    peak, (first, second) = 1.0, _WINDOWS[node.op_type]
    if node.attr("alpha") is not None:  # a Hamming window has these attributes from opset 29
        peak, first = node.attr("alpha") + node.attr("beta"), node.attr("beta")
    # Measured from the peak, which is then exact, as an integer output needs.
    y = peak - first * (1 + ops.cos(angle)) - second * (1 - ops.cos(2 * angle))
    return ops.cast(y, dtype_of(node.attr("output_datatype")))


@converter("CenterCropPad")
def center_crop_pad(node: OnnxNode) -> list[ir.Node | None]:
    """The function fails for a shape of int32."""
    return node.with_inputs([node[0], node[1].astype("int64")]).expand()


@converter("AffineGrid")
def affine_grid(node: OnnxNode) -> ir.Node:
    """The function counts its points with a Range of floats, which may give one too many."""
    theta, sizes = node[0], node.extents(1)
    if (rank := len(sizes) - 2) not in (2, 3) or theta.ndim != 3:
        raise ShapeError(f"theta of shape {theta.shape} cannot make a grid of size {sizes}")
    wanted = (sizes[0], rank, rank + 1)
    for extent, size in zip(theta.shape, wanted, strict=True):
        require(extent == size, "theta must have the shape {}, not {}", wanted, theta.shape)
    columns = view(theta, (sizes[0], *[1] * rank, rank, rank + 1))
    grid = columns[..., rank]
    for axis, size in enumerate(sizes[2:]):
        require(size >= 0, "a grid cannot have the size {}", size)
        points = _grid_points(size, bool(node.attr("align_corners"))).astype(theta.dtype)
        grid = grid + view(points, (size, *[1] * (rank - axis))) * columns[..., rank - 1 - axis]
    return grid


def _grid_points(count: Extent, align_corners: bool) -> ir.Node:
    steps = 2 * ops.arange(count).astype("float64")
    if align_corners:
        return as_node(steps / ops.maximum(_real(count) - 1, 1) - 1)
    return (steps + 1) / _real(count) - 1


def _real(size: Extent) -> ir.Node:
    return constant(size, "float64") if isinstance(size, int) else ops.cast(size, "float64")
