"""Replaces operations that have no vector instruction by arithmetic that does.

LLVM would turn exp, log, tanh and erf on a vector into one library call per lane. The float32
versions here are minimax fits of the relative error; float64 and the rarer functions call libm.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from loopwright.compute_dag import Expr, Op
from loopwright.compute_dag.expr import scalar
from loopwright.compute_dag.expr.dtypes import FLOATS, ITEM_BYTES, SIGNED
from loopwright.compute_dag.expr.nodes import Operand
from loopwright.compute_dag.expr.numerics import DOTS
from loopwright.compute_dag.expr.rewrite import transform
from loopwright.compute_dag.expr.scalar import bitcast
from loopwright.compute_dag.functions import clip, isfinite, maximum, minimum, rint
from loopwright.lowering.byte_dots import expand_byte_dots
from loopwright.lowering.ir import Function, map_exprs, rewrite_statements
from loopwright.target import Target
from loopwright.target.description import BFLOAT16

# Coefficients, lowest power first.
_EXP = (1, 1, 0.499999931, 0.166665148, 0.041668456, 0.00836941294, 0.00138131693)  # |x| <= 0.35
_LOG = (  # (log(1 + x) - x) / x^2, for 1 + x between sqrt(1/2) and sqrt(2)
    *(-0.499999883, 0.333333257, -0.250015831, 0.200019744, -0.166090788),
    *(0.141818138, -0.132430095, 0.129045189, -0.0762183014),
)
_ERF = (  # erf(x) / x as a quotient of polynomials in x^2
    (1.12837914, 0.191551489, 0.0528755877, 0.00380820847, 0.000284688148, 2.02589039e-06),
    (1, 0.503090763, 0.114560098, 0.0150551837, 0.00117073598, 3.78316409e-05),
)
_TANH = (
    (1, 0.133797127, 0.0034940283, 2.05833784e-05, 1.33189291e-08),
    (1, 0.467130279, 0.0258710494, 0.000328308261, 7.76196107e-07),
)
_LN2_HIGH = 0.693359375  # few enough bits that its product with any exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH


def expand_math(function: Function, target: Target) -> Function:
    done: dict[Expr, Expr] = {}

    def expand(e: Expr) -> Expr:
        if e not in done:
            native = e if has_dot_product("dot_u8_i8", target) else expand_byte_dots(e, target)
            done[e] = transform(native, lambda node: _expand(node, target))
        return done[e]

    return rewrite_statements(function, lambda stmt: map_exprs(stmt, expand))


def _expand(node: Expr, target: Target) -> Expr:
    if not isinstance(node, Op):
        return node
    if node.op in _FLOAT32 and node.dtype != "float64":
        result = _FLOAT32[node.op](node.args[0].astype("float32"))
        return result.astype(node.dtype)
    if node.op == "dot_bf16":
        total = node.args[2] if len(node.args) > 2 else scalar.cast(0, "float32")
        if has_dot_product(node.op, target):
            return Op(node.op, (*node.args[:2], total), node.dtype)
        a, b = node.args[:2]
        total = _fma(bitcast(a & -65536, "float32"), bitcast(b & -65536, "float32"), total)
        return _fma(bitcast(a << 16, "float32"), bitcast(b << 16, "float32"), total)
    if node.op in DOTS:
        total = node.args[2] if len(node.args) > 2 else scalar.cast(0, "int32")
        if has_dot_product(node.op, target):
            return Op(node.op, (*node.args[:2], total), node.dtype)
        return _dot(node.op, node.args[0], node.args[1], total)
    if node.dtype in FLOATS and node.op in _DIVISIONS:
        return _DIVISIONS[node.op](*node.args)
    return node


def has_dot_product(op: str, target: Target) -> bool:
    if op == "dot_bf16":
        return BFLOAT16 in target.features
    if target.architecture == "aarch64":
        return op in ("dot_i8_i8", "dot_u8_u8") and "dotprod" in target.features
    vnni = "avx512vnni" in target.features or "avxvnni" in target.features
    return target.architecture == "x86_64" and (op == "dot_i16" or (op == "dot_u8_i8" and vnni))


def _dot(op: str, a: Expr, b: Expr, total: Expr) -> Expr:
    bits = 8 * ITEM_BYTES[DOTS[op][0]]

    def field(word: Expr, dtype: str, low: int) -> Expr:
        if dtype in SIGNED:
            return (word << (32 - bits - low)) >> (32 - bits)
        return (word >> low) & ((1 << bits) - 1)

    for low in range(0, 32, bits):
        total = total + field(a, DOTS[op][0], low) * field(b, DOTS[op][1], low)
    return total


def _fma(a: Operand, b: Operand, c: Operand) -> Expr:
    args = scalar.unify(a, b, c)
    return Op("fma", args, args[0].dtype)


def select(condition: Expr, a: Operand, b: Operand) -> Expr:
    sides = scalar.unify(a, b)
    return Op("select", (condition, *sides), sides[0].dtype)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = scalar.as_expr(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _exp(x: Expr) -> Expr:
    """2^n * exp(r), with |r| <= ln(2) / 2. Results under 2e-38 become 0."""
    capped = minimum(x, 89)
    # Adding 1.5 * 2^23 rounds to a whole number in the low bits. With 126 more, those bits are the
    # exponent field of 2^(n - 1), which is finite even where the result just overflows.
    shifter = 1.5 * 2**23 + 126
    shifted = _fma(capped, 1 / math.log(2), shifter)
    n = shifted - shifter
    rest = _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, capped))
    half_scale = bitcast(bitcast(shifted, "int32") << 23, "float32")
    return select(x < -86.9, 0, polynomial(rest, [2 * c for c in _EXP]) * half_scale)


def _log(x: Expr) -> Expr:
    """n * ln(2) + log(1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    subnormal = x < 2.0**-126
    root_half = 0x3F3504F3
    bits = bitcast(select(subnormal, x * 2.0**23, x), "int32") - root_half
    n = (bits >> 23).astype("float32") - select(subnormal, 23.0, 0.0)
    f = bitcast((bits & 0x007FFFFF) + root_half, "float32") - 1
    value = _fma(n, _LN2_HIGH, _fma(n, _LN2_LOW, _fma(f * f, polynomial(f, _LOG), f)))
    special = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), value, special)


def _saturating(limit: float, quotient: Sequence[Sequence[float]]) -> Callable[[Expr], Expr]:
    """An odd function that tends to 1. At `limit` its fit is just past 1, so the clip is exact."""

    def function(x: Expr) -> Expr:
        x = maximum(minimum(x, limit), -limit)
        top, bottom = (polynomial(x * x, coefficients) for coefficients in quotient)
        return clip(x * top / bottom, -1, 1)

    return function


def _floor_remainder(a: Expr, b: Expr) -> Expr:
    left = scalar.apply("fmod", a, b)
    zero = Op("copysign", (scalar.cast(0, a.dtype), b), a.dtype)
    return select(left == 0, zero, select((left < 0) != (b < 0), left + b, left))


def _floor_quotient(a: Expr, b: Expr) -> Expr:
    left = scalar.apply("fmod", a, b)
    whole = rint((a - left) / b) - ((left != 0) & ((left < 0) != (b < 0))).astype(a.dtype)
    return select((b == 0) | ~isfinite(a), select(b == 0, a / b, left), whole)


_FLOAT32 = {
    "exp": _exp,
    "log": _log,
    "erf": _saturating(4.5, _ERF),
    "tanh": _saturating(10.5, _TANH),
}
_DIVISIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "mod": _floor_remainder,
    "floordiv": _floor_quotient,
    "truncdiv": lambda a, b: scalar.apply("trunc", a / b),
}
