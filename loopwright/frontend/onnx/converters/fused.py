"""Convolutions and products into which onnxruntime's optimiser has fused their neighbours."""

from __future__ import annotations

from loopwright.errors import InputError, ShapeError, UnsupportedError
from loopwright.frontend.onnx.delegation import attributes_except, delegate
from loopwright.frontend.onnx.extensions import MICROSOFT
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.ops.movement import swapped

#: The attributes of each activation, in the order of FusedConv's `activation_params`.
_ACTIVATIONS = {
    "Celu": ("alpha",),
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "ParametricSoftplus": ("alpha", "beta"),
    "Relu": (),
    "ScaledTanh": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}


def _parameter_names(activation: str) -> tuple[str, ...]:
    if activation not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise UnsupportedError(f"the activation {activation!r} is not one of {known}")
    return _ACTIVATIONS[activation]


def _activated(node: OnnxNode, x: ir.Node, parameters: dict[str, float | None]) -> ir.Node:
    if node.attr("activation") == "Clip":
        return ops.clip(x, parameters["min"], parameters["max"])
    return delegate(node, node.attr("activation"), x, **parameters)


@converter("FusedConv", domain=MICROSOFT)
def fused_conv(node: OnnxNode) -> ir.Node:
    attributes = attributes_except(node, "activation")
    y = delegate(node, "Conv", node[0], node[1], node.optional(2), **attributes)
    y = y if node.optional(3) is None else y + node[3]
    if not (activation := node.attr("activation")):
        return y
    names, numbers = _parameter_names(activation), node.attr("activation_params") or []
    if names and len(numbers) != len(names):
        raise InputError(f"{activation} takes {len(names)} activation_params, not {len(numbers)}")
    return _activated(node, y, dict(zip(names, numbers, strict=False)))


@converter("FusedGemm", domain=MICROSOFT)
def fused_gemm(node: OnnxNode) -> ir.Node:
    y = delegate(node, "Gemm", *node.inputs, **attributes_except(node, "activation"))
    if not (activation := node.attr("activation")):
        return y
    names = _parameter_names(activation)
    return _activated(node, y, {name: node.attr(f"activation_{name}") for name in names})


@converter("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(node: OnnxNode) -> ir.Node:
    a, b = _batch_first(node, 0, "transBatchA"), _batch_first(node, 1, "transBatchB")
    a = swapped(a) if node.attr("transA") and a.ndim > 1 else a
    product: ir.Node = ops.matmul(a, b, transpose_b=bool(node.attr("transB")) and b.ndim > 1)
    return product if node.attr("alpha") == 1 else product * node.attr("alpha")


def _batch_first(node: OnnxNode, place: int, flag: str) -> ir.Node:
    """With the flag, the operand is [rows, *batch, columns]."""
    if not node.attr(flag):
        return node[place]
    if (rank := node.rank(place)) < 3:
        raise ShapeError(f"{flag} needs a batch axis, but the shape is {node.shape(place)}")
    return ops.transpose(node[place], (*range(1, rank - 1), 0, rank - 1))
