"""Quantisation, and products and convolutions of quantised tensors."""

from __future__ import annotations

from loopwright.compute_dag import index
from loopwright.errors import ShapeError
from loopwright.frontend.converters.sliding import geometry, taps_of
from loopwright.frontend.node import Node
from loopwright.frontend.registry import converter
from loopwright.frontend.tensors import dtype_of
from loopwright.graph import ir, ops
from loopwright.graph.builder import constant, require
from loopwright.graph.ops import quantization
from loopwright.graph.ops.layers import along
from loopwright.graph.ops.quantization import centered, integer_matmul
from loopwright.graph.values import view


def _is_single(parameter: ir.Node) -> bool:
    return bool(parameter.tensor_type.size == 1)


def _per_channel(parameter: ir.Node, x: ir.Node, axis: int) -> ir.Node:
    return view(parameter, ()) if _is_single(parameter) else along(parameter, x, axis)


def _spread(node: Node, parameter: ir.Node) -> ir.Node:
    """A scale or zero point for the whole tensor, each channel or each block, made to broadcast."""
    x, block = node[0], node.attr("block_size")
    if _is_single(parameter) or not block:
        return _per_channel(parameter, x, node.attr("axis", 1))
    axis = node.axis(node.attr("axis"), x.ndim)
    if parameter.ndim != x.ndim or block < 0:
        raise ShapeError(
            f"blocks of {block} in shape {x.shape} cannot have {parameter.shape} scales"
        )
    blocks = index.ceildiv(x.shape[axis], block)
    require(parameter.shape[axis] == blocks, "expected {} blocks on axis {}", blocks, axis)
    repeated: ir.Node = quantization.by_block(
        parameter, axis=axis, block=block, length=x.shape[axis]
    )
    return repeated


@converter("QuantizeLinear")
def quantize_linear(node: Node) -> ir.Node:
    zero, scale = node.optional(2), _spread(node, node[1])
    if zero is None:
        zero = constant(0, dtype_of(code) if (code := node.attr("output_dtype")) else "uint8")
    precision = dtype_of(code) if (code := node.attr("precision")) else scale.dtype
    precision = precision if precision.startswith("float") else "float64"
    x, scale = node[0].astype(precision), scale.astype(precision)
    y: ir.Node = quantization.quantize(x, scale, _spread(node, zero))
    return y


@converter("DequantizeLinear")
def dequantize_linear(node: Node) -> ir.Node:
    x, scale, zero = node[0], _spread(node, node[1]), node.optional(2)
    if code := node.attr("output_dtype"):
        scale = scale.astype(dtype_of(code))
    zero = constant(0, x.dtype) if zero is None else _spread(node, zero)
    y: ir.Node = quantization.dequantize(x, scale, zero)
    return y


@converter("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: Node) -> list[ir.Node]:
    scale, zero = quantization.quantization_range(node[0])
    return [quantization.quantize(node[0], scale, zero), scale, zero]


def _by_row(parameter: ir.Node) -> ir.Node:
    if _is_single(parameter):
        return view(parameter, ())
    return view(parameter, (*parameter.shape, 1)) if parameter.ndim == 1 else parameter


def _by_column(parameter: ir.Node) -> ir.Node:
    return view(parameter, ()) if _is_single(parameter) else parameter


def _product(a: ir.Node, b: ir.Node, a_zero: ir.Node | None, b_zero: ir.Node | None) -> ir.Node:
    a_zero = None if a_zero is None else _by_row(a_zero)
    b_zero = None if b_zero is None else _by_column(b_zero)
    if min(a.ndim, b.ndim) < 2:
        return centered(a, a_zero) @ centered(b, b_zero)
    return integer_matmul(a, b, a_zero, b_zero)


@converter("MatMulInteger")
def matmul_integer(node: Node) -> ir.Node:
    return _product(node[0], node[1], node.optional(2), node.optional(3))


def _requantized(sums: ir.Node, a: ir.Node, b: ir.Node, scale: ir.Node, zero: ir.Node) -> ir.Node:
    factor = a.astype("float32") * b.astype("float32") / _by_column(scale).astype("float32")
    y: ir.Node = quantization.quantize(sums.astype("float32") * factor, 1.0, _by_column(zero))
    return y


@converter("QLinearMatMul")
def qlinear_matmul(node: Node) -> ir.Node:
    sums = _product(node[0], node[3], node[2], node[5])
    return _requantized(sums, _by_row(node[1]), _by_column(node[4]), node[6], node[7])


def _convolved(
    node: Node, weight: ir.Node, zero: ir.Node | None, weight_zero: ir.Node | None
) -> ir.Node:
    zero = None if zero is None else view(zero, ())
    weight_zero = None if weight_zero is None else _per_channel(weight_zero, weight, 0)
    sums: ir.Node = ops.conv(
        centered(node[0], zero),
        centered(weight, weight_zero),
        groups=node.attr("group"),
        **geometry(node, taps_of(node, weight)),
    )
    return sums


@converter("ConvInteger")
def conv_integer(node: Node) -> ir.Node:
    return _convolved(node, node[1], node.optional(2), node.optional(3))


@converter("QLinearConv")
def qlinear_conv(node: Node) -> ir.Node:
    sums = _convolved(node, node[3], node[2], node[5])
    if (bias := node.optional(8)) is not None:
        sums = sums + along(bias, sums)
    scales = view(node[1], ()), _per_channel(node[4], sums, 1)
    return _requantized(sums, *scales, node[6], node[7])
