"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.errors import UnsupportedError
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.frontend.onnx.tensors import dtype_of
from loopwright.graph import ir, ops
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import constant

_DIRECT: dict[str, Callable[..., ir.Node]] = {
    "Abs": ops.abs,
    "Acos": ops.arccos,
    "Acosh": ops.arccosh,
    "Add": ops.add,
    "And": ops.logical_and,
    "Asin": ops.arcsin,
    "Asinh": ops.arcsinh,
    "Atan": ops.arctan,
    "Atanh": ops.arctanh,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseNot": ops.invert,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Equal": ops.equal,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "IsNaN": ops.isnan,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Mul": ops.multiply,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Or": ops.logical_or,
    "Reciprocal": ops.reciprocal,
    "Relu": ops.relu,
    "Round": ops.rint,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Softplus": ops.softplus,  # the standard's function overflows where the result is finite
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
    "Tanh": ops.tanh,
    "Where": ops.where,
    "Xor": ops.logical_xor,
}
_VARIADIC = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add, "Mean": ops.add}


@converter(*_DIRECT)
def direct(node: OnnxNode) -> ir.Node:
    return _DIRECT[node.op_type](*node.operands())


@converter(*_VARIADIC)
def variadic(node: OnnxNode) -> ir.Node:
    result: ir.Node = functools.reduce(_VARIADIC[node.op_type], node.operands())
    return result / len(node.inputs) if node.op_type == "Mean" else result


@converter("Sub")
def subtract(node: OnnxNode) -> ir.Node:
    result: ir.Node | None = _spelled_log_softmax(node[0], node[1])
    return node[0] - node[1] if result is None else result


def _spelled_log_softmax(shifted: ir.Node, logarithm: ir.Node) -> ir.Node | None:
    """`d - log(sum(exp(d)))` as one operator, which keeps the digits of results close to 0."""
    if not is_apply(logarithm, "log") or not is_apply(total := logarithm.args[0], "sum"):
        return None
    assert isinstance(total, ir.Apply)
    if not is_apply(total.args[0], "exp") or total.args[0].args[0] is not shifted:
        return None
    if not is_apply(shifted, "subtract") or not is_apply(peak := shifted.args[1], "max"):
        return None
    assert isinstance(peak, ir.Apply)
    x, axes = shifted.args[0], total.attrs["axes"]
    if peak.args[0] is not x or peak.attrs != total.attrs or not total.attrs["keepdims"]:
        return None
    return ops.log_softmax(x, axis=axes[0]) if len(axes) == 1 else None


@converter("Div")
def divide(node: OnnxNode) -> ir.Node:
    op = ops.divide if node.dtype(0) in FLOATS else ops.trunc_divide
    result: ir.Node = op(node[0], node[1])
    return result


@converter("Mod")
def mod(node: OnnxNode) -> ir.Node:
    result: ir.Node = (ops.fmod if node.attr("fmod") else ops.mod)(node[0], node[1])
    return result


@converter("Pow")
def power(node: OnnxNode) -> ir.Node:
    """The exponent may have another dtype; the result has the base's."""
    base, exponent = node[0], node[1]
    if base.dtype not in FLOATS:
        working = "float64" if exponent.dtype in FLOATS else "int64"
    else:
        working = "float32" if base.dtype == "float16" != exponent.dtype else base.dtype
    return ops.cast(ops.cast(base, working) ** ops.cast(exponent, working), base.dtype)


@converter("Erf")
def erf(node: OnnxNode) -> ir.Node:
    return ops.cast(ops.erf(node[0]), node.dtype(0))  # before opset 13 it took integers too


@converter("Gelu")
def gelu(node: OnnxNode) -> ir.Node:
    """The standard's function cancels to noise for negative inputs."""
    approximate = node.choice("approximate", ("none", "tanh")) == "tanh"
    result: ir.Node = ops.gelu(node[0], approximate=approximate)
    return result


@converter("BitShift")
def bit_shift(node: OnnxNode) -> ir.Node:
    left = node.choice("direction", ("LEFT", "RIGHT")) == "LEFT"
    result: ir.Node = (ops.left_shift if left else ops.right_shift)(node[0], node[1])
    return result


@converter("IsInf")
def is_inf(node: OnnxNode) -> ir.Node:
    positive, negative = node.attr("detect_positive"), node.attr("detect_negative")
    if not positive and not negative:
        return ops.full(node.shape(0), False)
    found: ir.Node = ops.isinf(node[0])
    return found if positive and negative else ops.equal(node[0], math.inf * (positive or -1))


@converter("Clip")
def clip(node: OnnxNode) -> ir.Node:
    if node.opset >= 11:
        return ops.clip(node[0], node.optional(1), node.optional(2))
    return ops.clip(node[0], node.attr("min"), node.attr("max"))


@converter("Cast")
def cast(node: OnnxNode) -> ir.Node:
    return ops.cast(node[0], dtype_of(node.attr("to")))


@converter("CastLike")
def cast_like(node: OnnxNode) -> ir.Node:
    return ops.cast(node[0], node.dtype(1))


@converter("BitCast")
def bit_cast(node: OnnxNode) -> ir.Node:
    return ops.bitcast(node[0], dtype_of(node.attr("to")))


@converter("Identity")
def identity(node: OnnxNode) -> ir.Node:
    return node[0]


@converter("Dropout")
def dropout(node: OnnxNode) -> list[ir.Node]:
    training = node.optional(2) is not None and node.constant(2).any()
    if training and (node.optional(1) is None or node.constant(1).any()):
        raise UnsupportedError("dropout in training mode is not supported")
    if not node.wants(1):
        return [node[0]]
    kept = constant(np.ones((), "bool" if node.opset >= 10 else node.dtype(0)))
    return [node[0], ops.broadcast_to(kept, node.shape(0))]
