"""Quantisation, and products and convolutions of quantised tensors."""

from __future__ import annotations

from functools import partial

from loopwright.compute_dag.expr import index
from loopwright.errors import ShapeError
from loopwright.frontend.onnx.converters.sliding import geometry, taps_of
from loopwright.frontend.onnx.converters.transformers import ranked, self_attention
from loopwright.frontend.onnx.delegation import attributes_except, delegate
from loopwright.frontend.onnx.extensions import MICROSOFT
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.frontend.onnx.tensors import FOUR_BIT, dtype_of, is_four_bit
from loopwright.graph import ir, ops
from loopwright.graph.ops import quantization
from loopwright.graph.ops.layers import along
from loopwright.graph.ops.quantization import centered, integer_conv, integer_matmul
from loopwright.graph.tracing.builder import array_of, constant, require
from loopwright.graph.tracing.values import view


def _is_single(parameter: ir.Node) -> bool:
    return bool(parameter.tensor_type.size == 1)


def _per_channel(parameter: ir.Node, x: ir.Node, axis: int) -> ir.Node:
    return view(parameter, ()) if _is_single(parameter) else along(parameter, x, axis)


def _spread(node: OnnxNode, parameter: ir.Node) -> ir.Node:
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
@converter("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(node: OnnxNode) -> ir.Node:
    """A result of four bits is saturated to them, and then held in eight."""
    zero, scale, code = node.optional(2), _spread(node, node[1]), node.attr("output_dtype")
    if zero is not None and is_four_bit(stored := node.namespace.names[node.proto.input[2]]):
        code = stored.data_type
    narrow = FOUR_BIT.get(code)
    if zero is None:
        zero = constant(0, narrow[0] if narrow else dtype_of(code) if code else "uint8")
    precision = dtype_of(code) if (code := node.attr("precision")) else scale.dtype
    precision = precision if precision.startswith("float") else "float64"
    x, scale = node[0].astype(precision), scale.astype(precision)
    y: ir.Node = quantization.quantize(x, scale, _spread(node, zero))
    return ops.clip(y, *narrow[1:]) if narrow else y


@converter("DequantizeLinear")
@converter("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(node: OnnxNode) -> ir.Node:
    x, scale, zero = node[0], _spread(node, node[1]), node.optional(2)
    if code := node.attr("output_dtype"):
        scale = scale.astype(dtype_of(code))
    zero = constant(0, x.dtype) if zero is None else _spread(node, zero)
    y: ir.Node = quantization.dequantize(x, scale, zero)
    return y


@converter("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: OnnxNode) -> list[ir.Node]:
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
def matmul_integer(node: OnnxNode) -> ir.Node:
    return _product(node[0], node[1], node.optional(2), node.optional(3))


def _requantized(sums: ir.Node, a: ir.Node, b: ir.Node, scale: ir.Node, zero: ir.Node) -> ir.Node:
    factor = a.astype("float32") * b.astype("float32") / _by_column(scale).astype("float32")
    y: ir.Node = quantization.quantize(sums.astype("float32") * factor, 1.0, _by_column(zero))
    return y


def _with_bias(sums: ir.Node, bias: ir.Node) -> ir.Node:
    """Quantisers give a channel of tiny weights a bias near int32's limit, where a sum wraps."""
    known = array_of(bias)
    if known is not None and abs(known.astype("int64")).max(initial=0) < 2**30:
        return sums + bias
    return sums.astype("float64") + bias.astype("float64")


@converter("QLinearMatMul")
def qlinear_matmul(node: OnnxNode) -> ir.Node:
    sums = _product(node[0], node[3], node[2], node[5])
    return _requantized(sums, _by_row(node[1]), _by_column(node[4]), node[6], node[7])


def _convolved(
    node: OnnxNode, weight: ir.Node, zero: ir.Node | None, weight_zero: ir.Node | None
) -> ir.Node:
    zero = None if zero is None else view(zero, ())
    weight_zero = None if weight_zero is None else _per_channel(weight_zero, weight, 0)
    convolve = partial(ops.conv, groups=node.attr("group"), **geometry(node, taps_of(node, weight)))
    return integer_conv(convolve, node[0], weight, zero, weight_zero)


@converter("ConvInteger")
def conv_integer(node: OnnxNode) -> ir.Node:
    return _convolved(node, node[1], node.optional(2), node.optional(3))


@converter("QLinearConv")
def qlinear_conv(node: OnnxNode) -> ir.Node:
    sums = _convolved(node, node[3], node[2], node[5])
    if (bias := node.optional(8)) is not None:
        sums = _with_bias(sums, along(bias, sums))
    scales = view(node[1], ()), _per_channel(node[4], sums, 1)
    return _requantized(sums, *scales, node[6], node[7])


def _scaled_product(
    a: ir.Node, b: ir.Node, scales: ir.Node, *zeros: ir.Node | None, bias: ir.Node | None
) -> ir.Node:
    y = (_product(a, b, *zeros).astype("float32") * scales.astype("float32")).astype(scales.dtype)
    return y if bias is None else y + bias


def dynamic_product(x: ir.Node, weight: ir.Node, scale: ir.Node, zero: ir.Node | None) -> ir.Node:
    """x @ weight, with the floats of `x` quantised to their own range."""
    own_scale, own_zero = quantization.quantization_range(x)
    a, scales = quantization.quantize(x, own_scale, own_zero), own_scale * _by_column(scale)
    return _scaled_product(a, weight, scales, own_zero, zero, bias=None)


@converter("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(node: OnnxNode) -> ir.Node:
    y = dynamic_product(node[0], node[1], node[2], node.optional(3))
    return y if node.optional(4) is None else y + node[4]


@converter("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(node: OnnxNode) -> ir.Node:
    scales, zeros = _by_column(node[2]) * _by_column(node[3]), map(node.optional, (4, 5))
    return _scaled_product(node[0], node[1], scales, *zeros, bias=node.optional(6))


@converter("QAttention", domain=MICROSOFT)
def qattention(node: OnnxNode) -> list[ir.Node | None]:
    scales, zeros = view(node[3], ()) * _by_column(node[4]), map(node.optional, (6, 7))
    packed = _scaled_product(ranked(node, 0, 3), ranked(node, 1, 2), scales, *zeros, bias=node[2])
    return self_attention(node, packed, mask=5, past=8)


@converter("QGemm", domain=MICROSOFT)
def qgemm(node: OnnxNode) -> ir.Node:
    if (node.rank(0), node.rank(3)) != (2, 2):
        raise ShapeError(f"expected matrices, but got shapes {node.shape(0)} and {node.shape(3)}")
    a = ops.transpose(node[0]) if node.attr("transA") else node[0]
    zeros = view(node[2], ()), _by_column(node[5])
    sums = integer_matmul(a, node[3], *zeros, transpose_b=bool(node.attr("transB")))
    sums = sums if node.optional(6) is None else _with_bias(sums, node[6])
    scales = view(node[1], ()) * node.attr("alpha"), _by_column(node[4])
    if node.optional(7) is None:
        y: ir.Node = sums.astype("float32") * (scales[0] * scales[1])
        return y
    return _requantized(sums, *scales, node[7], node[8])


def _parameters(node: OnnxNode, place: int, dtype: str) -> tuple[ir.Node, ir.Node]:
    """The scale at this input, and the optional zero point at the next."""
    zero = node.optional(place + 1)
    return view(node[place], ()), constant(0, dtype) if zero is None else view(zero, ())


def _real(node: OnnxNode, place: int) -> ir.Node:
    """An input, dequantised by the scale and zero point that follow it."""
    x: ir.Node = quantization.dequantize(
        node[place], *_parameters(node, place + 1, node.dtype(place))
    )
    return x


def _rounded(node: OnnxNode, x: ir.Node, place: int) -> ir.Node:
    """The result, quantised by the scale at `place` and the zero point that follows it."""
    y: ir.Node = quantization.quantize(x, *_parameters(node, place, node.dtype(0)))
    return y


@converter("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def qlinear_binary(node: OnnxNode) -> ir.Node:
    a, b = _real(node, 0), _real(node, 3)
    return _rounded(node, a + b if node.op_type == "QLinearAdd" else a * b, 6)


@converter("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(node: OnnxNode) -> ir.Node:
    return _rounded(node, ops.sigmoid(_real(node, 0)), 3)


@converter("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(node: OnnxNode) -> ir.Node:
    x = _real(node, 0)
    return _rounded(node, ops.where(x < 0, x * node.attr("alpha"), x), 3)


@converter("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(node: OnnxNode) -> ir.Node:
    first = 1 if node.attr("channels_last") else 2
    space = tuple(range(first, first + node.rank(0) - 2))
    return _rounded(node, ops.mean(_real(node, 0), space, keepdims=True), 3)


@converter("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(node: OnnxNode) -> ir.Node:
    """Unlike AveragePool, it counts a last window's overhang as padding."""
    last, window = node.attr("channels_last"), node.attr("kernel_shape") or ()
    x, counted = _channels_first(_real(node, 0), last), bool(node.attr("count_include_pad"))
    attributes = geometry(node.with_inputs([x]), window)
    attributes["ceil_mode"] = bool(node.attr("ceil_mode")) and node.attr("auto_pad") == "NOTSET"
    y = ops.avg_pool(x, window=window, count_pads=counted, count_overhang=True, **attributes)
    return _rounded(node, _channels_last(y, last), 3)


@converter("QLinearConv", "NhwcMaxPool", domain=MICROSOFT)
def in_either_layout(node: OnnxNode) -> ir.Node:
    last, op_type = node.attr("channels_last") != 0, node.op_type.removeprefix("Nhwc")
    x, attributes = _channels_first(node[0], last), attributes_except(node, "channels_last")
    return _channels_last(delegate(node, op_type, x, *node.inputs[1:], **attributes), last)


def _channels_first(x: ir.Node, wanted: bool) -> ir.Node:
    return ops.transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1))) if wanted else x


def _channels_last(x: ir.Node, wanted: bool) -> ir.Node:
    return ops.transpose(x, (0, *range(2, x.ndim), 1)) if wanted else x


@converter("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(node: OnnxNode) -> ir.Node:
    """onnxruntime gives a probability of 1 a whole number of steps, which it rounds down."""
    x, shape, axis = _real(node, 0), node.shape(0), node.axis(node.attr("axis"), node.rank(0))
    if node.attr("opset") < 13:  # in those opsets, the row is every axis from `axis` on
        x = view(x, (*shape[:axis], index.product(shape[axis:])))
    scale, zero = _parameters(node, 3, node.dtype(0))
    steps = view(ops.softmax(x, axis=axis), shape) * ops.floor(1 / scale)
    y: ir.Node = quantization.quantize(steps, 1.0, zero)
    return y


@converter("QLinearWhere", domain=MICROSOFT)
def qlinear_where(node: OnnxNode) -> ir.Node:
    chosen = ops.where(node[0], _real(node, 1), _real(node, 4))
    y: ir.Node = quantization.quantize(chosen, *_parameters(node, 7, node.dtype(1)))
    return y


@converter("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(node: OnnxNode) -> ir.Node:
    parts = [_real(node, place) for place in range(2, len(node.inputs), 3)]
    joined = ops.concatenate(parts, node.attr("axis"))
    y: ir.Node = quantization.quantize(joined, view(node[0], ()), view(node[1], ()))
    return y
