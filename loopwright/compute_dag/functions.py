"""The element-wise functions and reductions of tensor expressions, named as in NumPy."""

import math
from collections.abc import Callable, Sequence

from loopwright.compute_dag.expr import scalar
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.compute_dag.expr.nodes import Expr, Operand
from loopwright.compute_dag.expr.scalar import apply, as_expr, cast, where
from loopwright.compute_dag.tensor import reduce


def _unary(op: str) -> Callable[[Operand], Expr]:
    return lambda x: apply(op, x)


def _binary(op: str) -> Callable[[Operand, Operand], Expr]:
    return lambda a, b: apply(op, a, b)


exp, expm1, log, log1p = map(_unary, ("exp", "expm1", "log", "log1p"))
sqrt, erf, abs, negative = map(_unary, ("sqrt", "erf", "abs", "neg"))
sin, cos, tan, sinh, cosh, tanh = map(_unary, ("sin", "cos", "tan", "sinh", "cosh", "tanh"))
arcsin, arccos, arctan = map(_unary, ("asin", "acos", "atan"))
arcsinh, arccosh, arctanh = map(_unary, ("asinh", "acosh", "atanh"))
floor, ceil, trunc, rint = map(_unary, ("floor", "ceil", "trunc", "rint"))
maximum, minimum, power, fmod, arctan2 = map(_binary, ("max", "min", "pow", "fmod", "atan2"))
round = rint


def square(x: Operand) -> Expr:
    return as_expr(x) * x


def log2(x: Operand) -> Expr:
    return log(x) * (1 / math.log(2))


def log10(x: Operand) -> Expr:
    return log(x) * (1 / math.log(10))


def sigmoid(x: Operand) -> Expr:
    return 1 / (1 + exp(-as_expr(x)))


def clip(x: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def sign(x: Operand) -> Expr:
    value = as_expr(x)
    return where(value > 0, 1, where(value < 0, cast(-1, value.dtype), value))


def isnan(x: Operand) -> Expr:
    return apply("ne", x, x)


def isinf(x: Operand) -> Expr:
    return apply("eq", abs(x), math.inf) if as_expr(x).dtype in FLOATS else scalar.FALSE


def isfinite(x: Operand) -> Expr:
    return abs(x) < math.inf if as_expr(x).dtype in FLOATS else scalar.TRUE


def sum(body: Operand, axis: Expr | Sequence[Expr]) -> Expr:
    return reduce("sum", body, axis)


def prod(body: Operand, axis: Expr | Sequence[Expr]) -> Expr:
    return reduce("prod", body, axis)


def max(body: Operand, axis: Expr | Sequence[Expr]) -> Expr:
    return reduce("max", body, axis)


def min(body: Operand, axis: Expr | Sequence[Expr]) -> Expr:
    return reduce("min", body, axis)
