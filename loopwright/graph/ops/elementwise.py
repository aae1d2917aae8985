"""Operators that work on each element, after broadcasting. They promote dtypes as NumPy does."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from loopwright.compute_dag import Expr, Tensor, compute, functions
from loopwright.compute_dag.expr import dtypes, scalar
from loopwright.graph.ir import Node
from loopwright.graph.tracing.broadcasting import elementwise
from loopwright.graph.tracing.builder import SMALL, array_of
from loopwright.graph.tracing.operator import Operator, Pattern, operator
from loopwright.graph.tracing.values import as_node

# log(2 * P(Z > a)) / a for a normal Z, highest power first. It gives that probability to within
# 1.4e-7, and to within 3e-4 of itself up to a = 6; from there on it only falls.
_NORMAL_TAIL = (
    -3.822314e-07,
    6.98837e-06,
    -2.7440563e-05,
    -0.00034653966,
    0.005221357,
    -0.036600653,
    -0.31823638,
    -0.79789114,
)


def _in_float32(rule: Callable[..., Expr], *operands: Expr) -> Expr:
    """The rule's result. If it takes several steps in float16, only the last one is rounded."""
    result = rule(*operands)
    if result.dtype != "float16" or {arg for arg in result.args if arg.args} <= set(operands):
        return result
    return scalar.cast(rule(*(scalar.cast(x, "float32") for x in operands)), "float16")


def _unary(name: str, rule: Callable[[Expr], Expr] | str) -> Operator:
    element = partial(scalar.apply, rule) if isinstance(rule, str) else rule

    def function(x: Tensor) -> Tensor:
        return compute(x.shape, lambda *at: _in_float32(element, x[at]), name)

    function.__name__ = function.__qualname__ = name
    return operator(Pattern.ELEMENTWISE)(function)


def _binary(name: str, rule: Callable[[Expr, Expr], Expr] | str) -> Operator:
    element = partial(scalar.apply, rule) if isinstance(rule, str) else rule

    def function(a: Tensor, b: Tensor) -> Tensor:
        return elementwise(partial(_in_float32, element), a, b, name=name)

    function.__name__ = function.__qualname__ = name
    return operator(Pattern.BROADCAST)(function)


def _logical(op: str) -> Callable[..., Expr]:
    return lambda *values: scalar.apply(op, *(scalar.cast(value, "bool") for value in values))


def _softplus(x: Expr) -> Expr:
    return functions.maximum(x, 0) + functions.log1p(functions.exp(-functions.abs(x)))


def _sign(x: Expr) -> Expr:
    return functions.minimum(x, 1) if x.dtype in dtypes.UNSIGNED else functions.sign(x)


abs = _unary("abs", "abs")
negative = _unary("negative", "neg")
reciprocal = _unary("reciprocal", lambda x: 1 / x)
sign = _unary("sign", _sign)
square = _unary("square", functions.square)
sqrt = _unary("sqrt", "sqrt")
exp = _unary("exp", "exp")
expm1 = _unary("expm1", "expm1")
log = _unary("log", "log")
log1p = _unary("log1p", "log1p")
erf = _unary("erf", "erf")
sin = _unary("sin", "sin")
cos = _unary("cos", "cos")
tan = _unary("tan", "tan")
arcsin = _unary("arcsin", "asin")
arccos = _unary("arccos", "acos")
arctan = _unary("arctan", "atan")
sinh = _unary("sinh", "sinh")
cosh = _unary("cosh", "cosh")
tanh = _unary("tanh", "tanh")
arcsinh = _unary("arcsinh", "asinh")
arccosh = _unary("arccosh", "acosh")
arctanh = _unary("arctanh", "atanh")
floor = _unary("floor", "floor")
ceil = _unary("ceil", "ceil")
trunc = _unary("trunc", "trunc")
rint = _unary("rint", "rint")
relu = _unary("relu", lambda x: functions.maximum(x, 0))
sigmoid = _unary("sigmoid", functions.sigmoid)
softplus = _unary("softplus", _softplus)
isnan = _unary("isnan", functions.isnan)
isinf = _unary("isinf", functions.isinf)
isfinite = _unary("isfinite", functions.isfinite)
invert = _unary("invert", "not")
logical_not = _unary("logical_not", _logical("not"))

add = _binary("add", "add")
subtract = _binary("subtract", "sub")
multiply = _binary("multiply", "mul")
divide = _binary("divide", "div")
floor_divide = _binary("floor_divide", "floordiv")
trunc_divide = _binary("trunc_divide", "truncdiv")
mod = _binary("mod", "mod")
fmod = _binary("fmod", "fmod")
power = _binary("power", "pow")
arctan2 = _binary("arctan2", "atan2")
maximum = _binary("maximum", "max")
minimum = _binary("minimum", "min")
equal = _binary("equal", "eq")
not_equal = _binary("not_equal", "ne")
less = _binary("less", "lt")
less_equal = _binary("less_equal", "le")
greater = _binary("greater", lambda a, b: b < a)
greater_equal = _binary("greater_equal", lambda a, b: b <= a)
logical_and = _binary("logical_and", _logical("and"))
logical_or = _binary("logical_or", _logical("or"))
logical_xor = _binary("logical_xor", _logical("xor"))
bitwise_and = _binary("bitwise_and", "and")
bitwise_or = _binary("bitwise_or", "or")
bitwise_xor = _binary("bitwise_xor", "xor")
left_shift = _binary("left_shift", "shl")
right_shift = _binary("right_shift", "shr")


@operator(Pattern.BROADCAST)
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a` where the condition holds, and `b` elsewhere."""
    return elementwise(scalar.where, condition, a, b, name="where")


@operator(Pattern.ELEMENTWISE)
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    """x times the normal distribution's CDF at x, or with `approximate` its usual tanh stand-in.

    Neither is computed as `1 + erf` or `1 + tanh`, which lose every digit for negative x.
    """
    dtype = x.dtype if x.dtype in dtypes.FLOATS else "float32"

    def element(*at: Expr) -> Expr:
        v = scalar.cast(x[at], dtypes.promote(dtype, "float32"))
        if approximate:
            share = functions.sigmoid(math.sqrt(8 / math.pi) * v * (1 + 0.044715 * v * v))
        elif dtype == "float64":
            share = (1 + functions.erf(v * math.sqrt(0.5))) / 2  # float64 has digits to spare
        else:
            distance = functions.abs(v)
            exponent = distance * _NORMAL_TAIL[0]
            for coefficient in _NORMAL_TAIL[1:]:
                exponent = (exponent + coefficient) * distance
            tail = functions.exp(exponent) * 0.5
            share = scalar.where(v < 0, tail, 1 - tail)
        return scalar.cast(v * share, dtype)

    return compute(x.shape, element, "gelu")


def clip(x: Any, low: Any = None, high: Any = None) -> Node:
    """`x` held between two bounds, of which either may be None."""
    x = x if low is None else maximum(x, low)
    return as_node(x if high is None else minimum(x, high))


@operator(Pattern.ELEMENTWISE, name="cast")
def _cast(x: Tensor, *, dtype: str) -> Tensor:
    return compute(x.shape, lambda *at: scalar.cast(x[at], dtype), "cast")


def cast(x: Any, dtype: Any) -> Node:
    """The elements converted to another dtype; floats round towards zero."""
    node, name = as_node(x), dtypes.as_dtype(dtype)
    return node if node.dtype == name else as_node(_cast(node, dtype=name))


# Not folded: that would double the weights' size before the passes know what reads them.
@operator(Pattern.ELEMENTWISE, name="widen_constant", fold=False)
def _widen(x: Tensor) -> Tensor:
    return compute(x.shape, lambda *at: scalar.cast(x[at], "float32"), "widen_constant")


def widened(x: Node) -> Node:
    """float16 as float32, and any other dtype as it is."""
    if x.dtype != "float16":
        return x
    is_large = (array := array_of(x)) is not None and array.size > SMALL
    return as_node(_widen(x)) if is_large else cast(x, "float32")


@operator(Pattern.ELEMENTWISE, name="bitcast")
def _bitcast(x: Tensor, *, dtype: str) -> Tensor:
    def element(*at: Expr) -> Expr:
        bits = scalar.cast(x[at], "uint8") if x.dtype == "bool" else x[at]
        return scalar.cast(scalar.bitcast(bits, "uint8" if dtype == "bool" else dtype), dtype)

    return compute(x.shape, element, "bitcast")


def bitcast(x: Any, dtype: Any) -> Node:
    """The same bits, read as another dtype of equal width."""
    node, name = as_node(x), dtypes.as_dtype(dtype)
    return node if node.dtype == name else as_node(_bitcast(node, dtype=name))
