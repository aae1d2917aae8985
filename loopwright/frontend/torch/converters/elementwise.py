"""Operators that work on each element. Operands are promoted by PyTorch's rules, not NumPy's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from loopwright.compute_dag.expr.dtypes import FLOATS, INTEGER_RANGE
from loopwright.errors import UnsupportedError
from loopwright.frontend.torch.registry import Call, as_dtype, converter
from loopwright.frontend.torch.tensors import DTYPES
from loopwright.graph import ops
from loopwright.graph.ir import Node
from loopwright.graph.tracing.builder import array_of, require
from loopwright.graph.tracing.values import as_condition


def _rounding(rule: Callable[..., Any]) -> Callable[[Node], Any]:
    return lambda x: rule(x) if x.dtype in FLOATS else x


def _divisor(b: Node) -> Node:
    """PyTorch refuses to divide an integer by zero."""
    if b.dtype not in FLOATS:
        require(as_condition(ops.all(b)), "an integer is divided by zero")
    return b


def _power(base: Node, exponent: Node) -> Any:
    known = array_of(exponent)
    if base.dtype not in FLOATS and (known is None or (known < 0).any()):
        raise UnsupportedError("an integer's exponent may be negative")
    if known is not None and known.ndim == 0 and abs(known) == 0.5:  # they differ at -inf
        return ops.sqrt(base) if known > 0 else ops.reciprocal(ops.sqrt(base))
    return ops.power(base, exponent)


def _relu6(x: Node) -> Node:
    return ops.clip(x, 0, 6)


# Every argument of these is an operand in the result's dtype, or None.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "abs": ops.abs,
    "neg": ops.negative,
    "sign sgn": lambda x: ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype),
    "reciprocal": ops.reciprocal,
    "sqrt": ops.sqrt,
    "rsqrt": lambda x: ops.reciprocal(ops.sqrt(x)),
    "exp": ops.exp,
    "expm1": ops.expm1,
    "exp2": lambda x: ops.power(2.0, x),
    "log": ops.log,
    "log1p": ops.log1p,
    "log2": lambda x: ops.log(x) * 1.4426950408889634,
    "log10": lambda x: ops.log(x) * 0.4342944819032518,
    "erf": ops.erf,
    "sin": ops.sin,
    "cos": ops.cos,
    "tan": ops.tan,
    "asin": ops.arcsin,
    "acos": ops.arccos,
    "atan": ops.arctan,
    "atan2": ops.arctan2,
    "sinh": ops.sinh,
    "cosh": ops.cosh,
    "tanh": ops.tanh,
    "asinh": ops.arcsinh,
    "acosh": ops.arccosh,
    "atanh": ops.arctanh,
    "floor": _rounding(ops.floor),
    "ceil": _rounding(ops.ceil),
    "trunc": _rounding(ops.trunc),
    "round": _rounding(ops.rint),
    "relu": ops.relu,
    "sigmoid": ops.sigmoid,
    "silu": lambda x: x * ops.sigmoid(x),
    "mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "hardsigmoid": lambda x: _relu6(x + 3) / 6,
    "hardswish": lambda x: x * _relu6(x + 3) / 6,
    "leaky_relu _prelu_kernel": lambda x, slope: ops.where(x > 0, x, x * slope),
    "elu": lambda x, alpha, scale, inner: ops.where(
        x > 0, x * scale, ops.expm1(x * inner) * (alpha * scale)
    ),
    "softplus": lambda x, beta, limit: ops.where(
        x * beta > limit, x, ops.softplus(x * beta) / beta
    ),
    "hardtanh clamp clamp.Tensor": ops.clip,
    "maximum clamp_min clamp_min.Tensor": ops.maximum,
    "minimum clamp_max clamp_max.Tensor": ops.minimum,
    "mul.Tensor mul.Scalar": ops.multiply,
    "div.Tensor div.Scalar": ops.divide,
    "floor_divide floor_divide.Scalar": lambda a, b: ops.floor_divide(a, _divisor(b)),
    "remainder.Tensor remainder.Scalar": lambda a, b: ops.mod(a, _divisor(b)),
    "fmod.Tensor fmod.Scalar": lambda a, b: ops.fmod(a, _divisor(b)),
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": _power,
}

_BITWISE = {
    "bitwise_not": ops.invert,
    "bitwise_and.Tensor bitwise_and.Scalar": ops.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar": ops.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar": ops.bitwise_xor,
    "logical_not": ops.logical_not,
    "logical_and": ops.logical_and,
    "logical_or": ops.logical_or,
    "logical_xor": ops.logical_xor,
}

_COMPARISONS = {
    "eq.Tensor eq.Scalar": ops.equal,
    "ne.Tensor ne.Scalar": ops.not_equal,
    "lt.Tensor lt.Scalar": ops.less,
    "le.Tensor le.Scalar": ops.less_equal,
    "gt.Tensor gt.Scalar": ops.greater,
    "ge.Tensor ge.Scalar": ops.greater_equal,
}


def _arithmetic(rule: Callable[..., Any], call: Call, *values: Any) -> Any:
    return rule(*(None if value is None else call.operand(value) for value in values))


def _bitwise(rule: Callable[..., Any], call: Call, *values: Any) -> Any:
    return rule(*(as_dtype(value, call.dtype) for value in values))


def _comparison(rule: Callable[..., Any], call: Call, a: Node, b: Any) -> Any:
    left, right = call.arguments
    kinds = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    dtype = DTYPES[torch.result_type(left, kinds.get(type(right), right))]
    low, high = INTEGER_RANGE.get(dtype, (None, None))
    if isinstance(b, int) and low is not None and high is not None and not low <= b <= high:
        raise UnsupportedError(f"{b} is outside the range of {dtype}")
    return rule(as_dtype(a, dtype), as_dtype(b, dtype))


for _table, _convert in (
    (_ARITHMETIC, _arithmetic),
    (_BITWISE, _bitwise),
    (_COMPARISONS, _comparison),
):
    for _overloads, _rule in _table.items():
        converter(_overloads)(partial(_convert, _rule))


def scaled(call: Call, value: Any, factor: Any) -> Node:
    is_one = isinstance(factor, int | float) and factor == 1
    return call.operand(value) if is_one else call.operand(value) * call.operand(factor)


@converter("add.Tensor add.Scalar")
def add(call: Call, a: Any, b: Any, alpha: Any) -> Node:
    return call.operand(a) + scaled(call, b, alpha)


@converter("sub.Tensor sub.Scalar")
def sub(call: Call, a: Any, b: Any, alpha: Any) -> Node:
    return call.operand(a) - scaled(call, b, alpha)


@converter("rsub.Tensor rsub.Scalar")
def rsub(call: Call, a: Any, b: Any, alpha: Any) -> Node:
    return call.operand(b) - scaled(call, a, alpha)


@converter("div.Tensor_mode div.Scalar_mode")
def div(call: Call, a: Any, b: Any, rounding: str | None) -> Any:
    rules = {None: ops.divide, "floor": ops.floor_divide, "trunc": ops.trunc_divide}
    return rules[rounding](call.operand(a), _divisor(call.operand(b)))


@converter("gelu")
def gelu(call: Call, x: Node, approximate: str) -> Any:
    return ops.gelu(x, approximate=approximate == "tanh")


@converter("isnan")
def isnan(call: Call, x: Node) -> Any:
    return ops.isnan(x) if x.dtype in FLOATS else ops.zeros(x.shape, "bool")


@converter("isinf")
def isinf(call: Call, x: Node) -> Any:
    return ops.isinf(x) if x.dtype in FLOATS else ops.zeros(x.shape, "bool")


@converter("where.self")
def where(call: Call, condition: Node, a: Any, b: Any) -> Any:
    return ops.where(ops.cast(condition, "bool"), as_dtype(a, call.dtype), as_dtype(b, call.dtype))


@converter("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(call: Call, x: Node, mask: Node, value: Any) -> Any:
    return where(call, mask, value, x)


@converter("_assert_async _assert_async.msg _assert_scalar")
def assertion(call: Call, condition: Any, message: str = "an assertion failed") -> None:
    test = ops.cast(condition, "bool") if isinstance(condition, Node) else condition
    require(as_condition(test), "{}", message)


@converter("_assert_tensor_metadata")
def assert_metadata(call: Call, *_: Any) -> None:
    """Tracing has checked it, and a model checks the dtypes and shapes of its inputs."""
