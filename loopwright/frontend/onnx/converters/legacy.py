"""Operators that old exporters wrote, and that onnxruntime still runs.

Some were experimental in ONNX until opset 10. The others stood in for operators that it lacked.
"""

from __future__ import annotations

from loopwright.compute_dag import Extent
from loopwright.errors import InputError
from loopwright.frontend.onnx.converters.transformers import ranked
from loopwright.frontend.onnx.delegation import attributes_except, delegate
from loopwright.frontend.onnx.extensions import MICROSOFT
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.ops.axes import size_list
from loopwright.graph.ops.layers import along
from loopwright.graph.tracing.builder import constant, require, shape_now
from loopwright.graph.tracing.values import view


@converter("Affine")
def affine(node: OnnxNode) -> ir.Node:
    y: ir.Node = node[0] * node.attr("alpha") + node.attr("beta")
    return y


@converter("Scale")
def scale(node: OnnxNode) -> ir.Node:
    y: ir.Node = node[0] * node.attr("scale")
    return y


@converter("ImageScaler")
def image_scaler(node: OnnxNode) -> ir.Node:
    y: ir.Node = ranked(node, 0, 4) * node.attr("scale")
    biases = node.attr("bias")
    return y + along(constant(biases, y.dtype), y) if biases else y


@converter("ParametricSoftplus", "ScaledTanh")
def scaled_activation(node: OnnxNode) -> ir.Node:
    function = ops.tanh if node.op_type == "ScaledTanh" else ops.softplus
    y: ir.Node = function(node[0] * node.attr("beta")) * node.attr("alpha")
    return y


@converter("Crop")
def crop(node: OnnxNode) -> ir.Node:
    """`border` is (left, top, right, bottom). `scale`, if given, is the result's size."""
    *_, height, width = shape_now(ranked(node, 0, 4))
    border, size = node.attr("border") or [], node.attr("scale") or []
    if len(border) != 4 or len(size) not in (0, 2) or min(border + size) < 0:
        raise InputError(f"expected 4 borders and 0 or 2 sizes, from 0, not {border} and {size}")
    left, top, right, bottom = border
    rows, columns = size or (height - top - bottom, width - left - right)
    for start, count, extent in ((top, rows, height), (left, columns, width)):
        message = "cannot take {} elements from position {} of {}"
        require((count >= 0) & (start + count <= extent), message, count, start, extent)
    return node[0][:, :, top : top + rows, left : left + columns]


@converter("DynamicSlice")
def dynamic_slice(node: OnnxNode) -> ir.Node:
    return delegate(node, "Slice", *node.inputs)


@converter("MemcpyFromHost", "MemcpyToHost")
def memcpy(node: OnnxNode) -> ir.Node:
    return node[0]


@converter("GatherND", "GridSample", "Trilu", domain=MICROSOFT)
def standardized(node: OnnxNode) -> ir.Node:
    """These entered the standard under the same names."""
    inputs = node.inputs
    if node.op_type == "GatherND":
        inputs = [node[0], node[1].astype("int64")]
    return delegate(node, node.op_type, *inputs, **attributes_except(node))


@converter("Pad", domain=MICROSOFT)
def pad(node: OnnxNode) -> ir.Node:
    pads = view(node[1], (node[1].tensor_type.size,))
    return delegate(node, "Pad", node[0], pads, node.optional(2), **attributes_except(node))


@converter("Range", domain=MICROSOFT)
def range_(node: OnnxNode) -> ir.Node:
    step = constant(1, node.dtype(0)) if node.optional(2) is None else node[2]
    return ops.arange(node[0], node[1], step)


@converter("ExpandDims", domain=MICROSOFT)
def expand_dims(node: OnnxNode) -> ir.Node:
    return ops.expand_dims(node[0], node.ints(1) or [])


@converter("MatMulInteger16", domain=MICROSOFT)
def matmul_integer_16(node: OnnxNode) -> ir.Node:
    return node[0].astype("int32") @ node[1].astype("int32")


@converter("ConvTransposeWithDynamicPads", domain=MICROSOFT)
def conv_transpose_with_dynamic_pads(node: OnnxNode) -> ir.Node:
    attributes = attributes_except(node) | {"pads": node.ints(2) or None}
    return delegate(node, "ConvTranspose", node[0], node[1], node.optional(3), **attributes)


@converter("CDist", domain=MICROSOFT)
def cdist(node: OnnxNode) -> ir.Node:
    """Sums the squared differences. A difference of products would cancel for nearby points."""
    a, b = ranked(node, 0, 2), ranked(node, 1, 2)
    require(a.shape[1] == b.shape[1], "points of shapes {} and {} differ in size", a.shape, b.shape)
    squares: ir.Node = ops.sum(ops.square(ops.expand_dims(a, 1) - b), 2)
    euclidean = node.choice("metric", ("sqeuclidean", "euclidean")) == "euclidean"
    return ops.sqrt(squares) if euclidean else squares


@converter("CropAndResize", domain=MICROSOFT)
def crop_and_resize(node: OnnxNode) -> ir.Node:
    """TensorFlow's operator, channels first. A box is (top, left, bottom, right), from 0 to 1."""
    images = ops.transpose(ranked(node, 0, 4), (0, 2, 3, 1))
    _, height, width, _ = shape_now(images)
    count = ranked(node, 2, 1).shape[0]
    boxes, owners = view(node[1], (count, 4)), view(node[2].astype("int64"), (count, 1, 1))
    size = size_list(view(node[3].astype("int64"), (2,)), "crop_size")
    y = ops.expand_dims(_sample_points(boxes[:, 0:1], boxes[:, 2:3], size[0], height), 2)
    x = ops.expand_dims(_sample_points(boxes[:, 1:2], boxes[:, 3:4], size[1], width), 1)
    inside = (y >= 0) & (y <= height - 1) & (x >= 0) & (x <= width - 1)
    y, x = ops.where(inside, y, 0), ops.where(inside, x, 0)

    def pixels(rows: ir.Node, columns: ir.Node) -> ir.Node:
        at = [ops.broadcast_to(owners, rows.shape), rows.astype("int64"), columns.astype("int64")]
        found: ir.Node = ops.gather_nd(images, ops.stack(at, -1))
        return found

    def between(low: ir.Node, high: ir.Node, point: ir.Node) -> ir.Node:
        return low + (high - low) * ops.expand_dims(point - ops.floor(point), -1)

    if node.choice("mode", ("bilinear", "nearest")) == "nearest":
        crops = pixels(ops.floor(y + 0.5), ops.floor(x + 0.5))
    else:
        upper, lower = (
            between(pixels(rows, ops.floor(x)), pixels(rows, ops.ceil(x)), x)
            for rows in (ops.floor(y), ops.ceil(y))
        )
        crops = between(upper, lower, y)
    crops = ops.where(ops.expand_dims(inside, -1), crops, node.attr("extrapolation_value"))
    return ops.transpose(crops, (0, 3, 1, 2))


def _sample_points(start: ir.Node, end: ir.Node, count: Extent, extent: Extent) -> ir.Node:
    """[boxes, count] positions in pixels. The last is exactly the end; a lone one is the middle."""
    steps = ops.arange(count).astype(start.dtype)
    gaps, last = (ops.full((), size - 1).astype(start.dtype) for size in (count, extent))
    spaced = start * last + steps * ((end - start) * last / gaps)
    spaced = ops.where(ops.equal(steps, gaps), end * last, spaced)
    points: ir.Node = ops.where(gaps > 0, spaced, 0.5 * (start + end) * last)
    return points
