"""The softmax family and the norms."""

from __future__ import annotations

from loopwright.compute_dag.expr import index
from loopwright.errors import InputError
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.ops import normalization
from loopwright.graph.ops.layers import along, group_norm
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import shape_now
from loopwright.graph.tracing.values import view

_SOFTMAXES = {
    "Softmax": normalization.softmax,
    "LogSoftmax": normalization.log_softmax,
    "Hardmax": normalization.hardmax,
}
_DOUBLE = 11  # TensorProto.DOUBLE


@converter(*_SOFTMAXES)
def softmax(node: OnnxNode) -> ir.Node:
    x, function = node[0], _SOFTMAXES[node.op_type]
    axis, shape = node.axis(node.attr("axis"), x.ndim), shape_now(x)
    if x.ndim == 2 and axis == 1 and is_apply(x, "view") and shape_now(x.args[0])[-1:] == shape[1:]:
        # ONNX's version converter flattens the scores of attention, which would hide the pattern.
        return view(function(x.args[0], axis=x.args[0].ndim - 1), shape)
    if node.opset < 13:  # in those opsets, the row is every axis from `axis` on
        x = view(x, (*shape[:axis], index.product(shape[axis:])))
    return view(function(x, axis=axis), shape)


def _stashed(node: OnnxNode) -> ir.Node:
    """Input 0, widened if the node asks for more than the float32 that statistics get anyway."""
    return node[0].astype("float64") if node.attr("stash_type") == _DOUBLE else node[0]


def _trailing_axes(node: OnnxNode) -> tuple[int, ...]:
    return tuple(range(node.axis(node.attr("axis"), node[0].ndim), node[0].ndim))


@converter("LayerNormalization")
def layer_normalization(node: OnnxNode) -> list[ir.Node]:
    x, axes, epsilon = _stashed(node), _trailing_axes(node), node.attr("epsilon")
    y = ops.layer_norm(x, axes=axes, epsilon=epsilon).astype(node[0].dtype) * node[1]
    y = y if (bias := node.optional(2)) is None else y + bias
    if not (node.wants(1) or node.wants(2)):
        return [y]
    x, stashed = x.astype("float64"), "float64" if node.attr("stash_type") == _DOUBLE else "float32"
    mean = ops.mean(x, axis=axes, keepdims=True)
    variance = ops.mean((x - mean) * (x - mean), axis=axes, keepdims=True)
    return [y, mean.astype(stashed), ops.cast(1 / ops.sqrt(variance + epsilon), stashed)]


@converter("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(node: OnnxNode) -> list[ir.Node]:
    y = ops.rms_norm(_stashed(node), axes=_trailing_axes(node), epsilon=node.attr("epsilon"))
    y = y.astype(node[0].dtype).astype(node[1].dtype) * node[1]
    if not node.wants(1):
        return [y]
    squares = ops.mean(ops.square(node[0].astype("float64")), _trailing_axes(node), keepdims=True)
    stashed = "float64" if node.attr("stash_type") == _DOUBLE else "float32"
    return [y, ops.cast(1 / ops.sqrt(squares + node.attr("epsilon")), stashed)]


@converter("InstanceNormalization")
def instance_normalization(node: OnnxNode) -> ir.Node:
    x = node[0]
    scale, bias = along(node[1], x), along(node[2], x)
    return ops.layer_norm(x, scale, bias, tuple(range(2, x.ndim)), node.attr("epsilon"))


@converter("GroupNormalization")
def group_normalization(node: OnnxNode) -> ir.Node:
    groups = node.attr("num_groups")
    y = group_norm(_stashed(node), groups, node.attr("epsilon")).astype(node.dtype(0))
    scale, bias = node[1], node[2]
    if node.opset < 21:  # in those opsets, each group has one scale and one bias
        each = (groups, y.shape[1] // groups)
        scale, bias = (ops.broadcast_to(view(v, (groups, 1)), each) for v in (scale, bias))
    return y * along(scale, y) + along(bias, y)


@converter("BatchNormalization")
def batch_normalization(node: OnnxNode) -> list[ir.Node]:
    x, scale, bias, mean, variance = (node[place] for place in range(5))
    epsilon, shape = node.attr("epsilon"), shape_now(x)
    if x.ndim == 1 or node.attr("spatial") == 0:
        x = view(x, (*shape[:1], index.product(shape[1:])))
    if not node.attr("training_mode"):
        if any(map(node.wants, range(1, 5))):
            raise InputError("only training_mode=1, from opset 14, gives running statistics")
        return [view(ops.batch_norm(x, scale, bias, mean, variance, epsilon), shape)]
    axes, momentum = (0, *range(2, x.ndim)), node.attr("momentum")
    wide = x.astype("float64")
    own_mean = ops.mean(wide, axis=axes)
    own_variance = ops.mean((wide - along(own_mean, x)) ** 2, axis=axes)
    y = ops.batch_norm(wide, scale, bias, own_mean, own_variance, epsilon)
    return [
        view(y.astype(x.dtype), shape),
        mean * momentum + own_mean.astype(mean.dtype) * (1 - momentum),
        variance * momentum + own_variance.astype(variance.dtype) * (1 - momentum),
    ]


@converter("LpNormalization")
def lp_normalization(node: OnnxNode) -> ir.Node:
    y: ir.Node = normalization.lp_normalize(node[0], axis=node.attr("axis"), p=node.attr("p"))
    return y


@converter("LRN")
def lrn(node: OnnxNode) -> ir.Node:
    attributes = {name: node.attr(name) for name in ("size", "alpha", "beta", "bias")}
    y: ir.Node = normalization.local_response_norm(node[0], **attributes)
    return y
