"""Constants, shapes, and the operators that move elements without computing on them."""

from __future__ import annotations

import numpy as np

from loopwright.compute_dag import Expr, Extent
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.functions import clip
from loopwright.errors import InputError, ShapeError
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.frontend.onnx.specializing import NeedsValues
from loopwright.frontend.onnx.tensors import dtype_of
from loopwright.graph import ir, ops
from loopwright.graph.ir.types import dims_in
from loopwright.graph.ops.axes import normalize_axes, size_list
from loopwright.graph.ops.movement import PAD_MODES
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.broadcasting import broadcast_shapes
from loopwright.graph.tracing.builder import constant, holds, require, shape_now
from loopwright.graph.tracing.values import as_node, from_sizes, sizes_of, view

_CONSTANT_DTYPES = {
    "value": None,
    "sparse_value": None,
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}


@converter("Constant")
def constant_(node: OnnxNode) -> ir.Node:
    if len(node.attributes) != 1:
        raise InputError(f"a constant has one attribute, not {len(node.attributes)}")
    (name,) = node.attributes
    array = np.asarray(node.attr(name), _CONSTANT_DTYPES[name])
    array.flags.writeable = False
    return constant(array)


@converter("ConstantOfShape")
def constant_of_shape(node: OnnxNode) -> ir.Node:
    value = node.attr("value", np.zeros(1, "float32"))
    return ops.full(node.vector(0), view(constant(value), ()))


@converter("Range")
def range_(node: OnnxNode) -> ir.Node:
    return ops.arange(node[0], node[1], node[2])


@converter("EyeLike")
def eye_like(node: OnnxNode) -> ir.Node:
    require(node.rank(0) == 2, "the input must be a matrix, but has the shape {}", node.shape(0))
    rows, columns = map(ops.arange, node.shape(0))
    diagonal = ops.equal(columns - ops.expand_dims(rows, 1), node.attr("k"))
    code = node.attr("dtype")
    return ops.cast(diagonal, node.dtype(0) if code is None else dtype_of(code))


@converter("Shape")
def shape(node: OnnxNode) -> ir.Node:
    return from_sizes(node.shape(0)[node.attr("start") : node.attr("end")])


@converter("Size")
def size(node: OnnxNode) -> ir.Node:
    return ops.size_of(node[0])


@converter("Reshape")
def reshape(node: OnnxNode) -> ir.Node:
    target, allow_zero = node.extents(1), bool(node.attr("allowzero"))
    if any(isinstance(entry, int) and entry < -1 for entry in target):
        raise ShapeError(f"cannot reshape {node.shape(0)} to {tuple(target)}")
    for entry, facing in zip(target, node.shape(0), strict=False):
        if not allow_zero and isinstance(entry, Expr) and entry != facing and holds(entry >= 0):
            # A size that turned out to be 0 would copy another one. No exporter means that, and
            # allowing for it would put a choice into every later shape.
            message = "cannot reshape {} to {}: a size of 0 would stand for {}"
            require((entry >= 1) | (facing <= 0), message, node.shape(0), target, facing)
    return ops.reshape(node[0], target, allow_zero=allow_zero)


@converter("Flatten")
def flatten(node: OnnxNode) -> ir.Node:
    return ops.flatten(node[0], node.attr("axis"))


def _sliced_again(x: ir.Node) -> ir.Node:
    """Rebuilds a slice whose length guards have since fixed, so that its consumer can fuse it."""
    if isinstance(x, ir.Apply) and is_apply(x, "slice") and x.shape != shape_now(x):
        return as_node(x.op.apply(x.args, x.attrs))
    return x


@converter("Squeeze")
def squeeze(node: OnnxNode) -> ir.Node:
    axes = node.ints(1) if node.opset >= 13 else node.attr("axes")
    if axes:
        squeezed = ops.squeeze(node[0], axes)
        return view(_sliced_again(node[0]), squeezed.shape)
    doubtful = [e for e in node.shape(0) if isinstance(e, Expr) and not holds(e != 1)]
    if doubtful:
        demand = node.namespace.model.demand("the rank of the result", dims_in(doubtful))
        if isinstance(demand, NeedsValues) and not demand.names:
            raise demand
    for extent in doubtful:  # these come from data
        message = "a size of 1 in the shape {} would change the rank; name the axes to squeeze"
        require(extent != 1, message, node.shape(0))
    return ops.squeeze(node[0])


@converter("Unsqueeze")
def unsqueeze(node: OnnxNode) -> ir.Node:
    return ops.expand_dims(node[0], node.ints(1) if node.opset >= 13 else node.attr("axes"))


@converter("Transpose")
def transpose(node: OnnxNode) -> ir.Node:
    return ops.transpose(node[0], node.attr("perm"))


@converter("Expand")
def expand(node: OnnxNode) -> ir.Node:
    sizes = size_list(node.vector(1), "the shape")
    return ops.broadcast_to(node[0], broadcast_shapes(node.shape(0), sizes))


@converter("Tile")
def tile(node: OnnxNode) -> ir.Node:
    repeats = node.vector(1)
    message = "a tensor of shape {} needs one repeat for each axis, but got {}"
    require(repeats.shape[0] == node.rank(0), message, node.shape(0), repeats.shape[0])
    return ops.tile(node[0], repeats)


@converter("Concat")
def concat(node: OnnxNode) -> ir.Node:
    return ops.concatenate(node.operands(), node.attr("axis"))


@converter("Split")
def split(node: OnnxNode) -> tuple[ir.Node, ...]:
    axis, count = node.axis(node.attr("axis"), node.rank(0)), len(node.outputs)
    sizes = node.attr("split")
    if node.optional(1) is not None:
        sizes = size_list(node.vector(1), "the sizes")
    if (sizes and len(sizes) != count) or node.attr("num_outputs", count) != count:
        raise InputError(f"the number of parts differs from the number of outputs, {count}")
    if not sizes and node.opset >= 18:  # the last part may be smaller
        total = node.shape(0)[axis]
        most = index.as_extent(index.ceildiv(total, count))
        sizes = [most] * (count - 1) + [total - most * (count - 1)]
    return ops.split(node[0], sizes or count, axis)


@converter("Slice")
def slice_(node: OnnxNode) -> ir.Node:
    if node.opset < 10:
        starts, ends = node.attr("starts"), node.attr("ends")
        return ops.strided_slice(node[0], starts, ends, axes=node.attr("axes"))
    starts, ends, axes = node.extents(1), node.extents(2), node.ints(3)
    steps = None if node.optional(4) is None else node.extents(4)
    places = normalize_axes(range(len(starts)) if axes is None else axes, node.rank(0))
    for at, (start, step, place) in enumerate(zip(starts, steps or (), places, strict=False)):
        if start != -1 and not holds(start >= 0) and not holds(step > 0):
            # Going backwards from before the first element, Python takes nothing; ONNX takes that.
            size = node.shape(0)[place]
            # A start that is data may be too large to add a size to.
            before = start < -size if isinstance(start, Expr) else start + size < 0
            starts[at] = scalar.where(before, 0, start)
    return ops.strided_slice(node[0], starts, ends, steps, places)


@converter("Pad")
def pad(node: OnnxNode) -> ir.Node:
    if node.opset < 11:
        margins, value = node.attr("pads"), node.attr("value")
    else:
        margins, value = node.extents(1), node.optional(2)
    axes = normalize_axes(node.ints(3), node.rank(0))
    if len(margins) != 2 * len(axes):
        raise ShapeError(f"{len(axes)} axes take {2 * len(axes)} pads, not {len(margins)}")
    widths: list[tuple[Extent, Extent]] = [(0, 0)] * node.rank(0)
    for place, axis in enumerate(axes):
        widths[axis] = (margins[place], margins[place + len(axes)])
    return ops.pad(node[0], widths, 0 if value is None else value, node.choice("mode", PAD_MODES))


@converter("Trilu")
def trilu(node: OnnxNode) -> ir.Node:
    given = constant(0) if node.optional(1) is None else view(node[1], ())
    diagonal = sizes_of(given)
    if isinstance(diagonal, Expr) and getattr(given, "elements", None) is None:
        # Data may lie so far outside the matrix that its distance from an element would wrap.
        reach = sum(node.shape(0)[-2:])
        diagonal = clip(diagonal, -reach, reach)
    return (ops.triu if node.attr("upper") else ops.tril)(node[0], diagonal)


@converter("DepthToSpace", "SpaceToDepth")
def blocks(node: OnnxNode) -> ir.Node:
    """The standard's functions for these exist only for the newest versions."""
    require(node.rank(0) == 4, "the input must have 4 axes, but has the shape {}", node.shape(0))
    (n, c, h, w), block = node.shape(0), node.attr("blocksize")
    require(block >= 1, "the block size cannot be {}", block)
    depth_first = "mode" in node.attributes and node.choice("mode", ("DCR", "CRD")) == "CRD"
    if node.op_type == "SpaceToDepth":
        parts = view(node[0], (n, c, h // block, block, w // block, block))
        moved = ops.transpose(parts, (0, 1, 3, 5, 2, 4) if depth_first else (0, 3, 5, 1, 2, 4))
        return view(moved, (n, c * block**2, h // block, w // block))
    c //= block**2
    parts = view(node[0], (n, c, block, block, h, w) if depth_first else (n, block, block, c, h, w))
    moved = ops.transpose(parts, (0, 1, 4, 2, 5, 3) if depth_first else (0, 3, 4, 1, 5, 2))
    return view(moved, (n, c, h * block, w * block))
