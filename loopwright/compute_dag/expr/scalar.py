"""Typed scalar operations: promotion, constant folding and the table of what exists.

Besides the names below, an `Op` can be:
  where(c, a, b)           only the chosen side is evaluated
  cast(x), bitcast(x)      to the node's dtype
  product(a, b, ...)       a monomial of the index algebra
  checked(i, n, value)     `value`, after failing the kernel unless 0 <= i < n
  dot_*(a, b, total)       `total` plus the dot product of the integers packed in two int32 words
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.compute_dag.expr import dtypes, index
from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX, INTEGERS
from loopwright.compute_dag.expr.nodes import Const, Expr, Op, is_op
from loopwright.compute_dag.expr.numerics import NUMPY_OPS
from loopwright.errors import InputError

if TYPE_CHECKING:
    from loopwright.compute_dag.expr.nodes import Operand

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
BITWISE = frozenset({"and", "or", "xor", "not"})
SHIFTS = frozenset({"shl", "shr"})
ROUNDINGS = frozenset({"floor", "ceil", "trunc", "rint"})
TRANSCENDENTALS = frozenset(
    {"exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "tan", "asin", "acos", "atan"}
    | {"sinh", "cosh", "asinh", "acosh", "atanh", "atan2"}
)
COSTLY = TRANSCENDENTALS | {"pow", "sqrt"}
BINARY = (
    COMPARISONS
    | SHIFTS
    | {"add", "sub", "mul", "div", "floordiv", "mod", "truncdiv", "fmod", "pow", "min", "max"}
    | {"and", "or", "xor", "atan2"}
)
UNARY = (TRANSCENDENTALS - BINARY) | ROUNDINGS | {"sqrt", "neg", "abs", "not"}

TRUE, FALSE = Const(True, "bool"), Const(False, "bool")

ON_BOOLS = {"add": "or", "mul": "and", "max": "or", "min": "and"}
_ON_INDICES = {
    "add": index.add,
    "sub": index.sub,
    "mul": index.mul,
    "floordiv": index.floordiv,
    "mod": index.mod,
}


def as_expr(value: Operand, like: str | None = None) -> Expr:
    """A Python number takes the dtype `like` where that is of its kind, as in NumPy."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, np.generic):
        return Const(value.item(), dtypes.as_dtype(value.dtype))
    if isinstance(value, bool):
        return Const(value, like or "bool")
    if isinstance(value, int):
        dtype = like if like is not None and like != "bool" else INDEX
        if dtype in INTEGERS and dtypes.wrap(value, dtype) != value:
            raise InputError(f"{value} does not fit in {dtype}; convert with .astype() first")
        return Const(value, dtype)
    if isinstance(value, float):
        return Const(value, like if like is not None and like in FLOATS else "float32")
    hint = "; index it, as in x[i]" if hasattr(value, "shape") else ""
    raise InputError(f"expected a number or a scalar expression, got {type(value).__name__}{hint}")


def unify(*values: Operand) -> tuple[Expr, ...]:
    """The operands, converted to their common dtype."""
    dtype = None
    for value in values:
        if isinstance(value, Expr | np.generic):
            own = value.dtype if isinstance(value, Expr) else dtypes.as_dtype(value.dtype)
            dtype = own if dtype is None else dtypes.promote(dtype, own)
    nodes = [as_expr(value, dtype) for value in values]
    common = nodes[0].dtype
    for node in nodes[1:]:
        common = dtypes.promote(common, node.dtype)
    return tuple([node if node.dtype == common else cast(node, common) for node in nodes])


def apply(op: str, *operands: Operand) -> Expr:
    """The operation `op` of UNARY or BINARY."""
    args = unify(*operands)
    dtype = args[0].dtype
    if dtype == "bool":
        op = ON_BOOLS.get(op, op)
        if op in ("sub", "neg", "floordiv", "mod", "truncdiv", "fmod", "pow") or op in SHIFTS:
            raise InputError(f"{op} is not defined for bool; convert with .astype() first")
    if dtype not in FLOATS:
        if op in ROUNDINGS or (op == "abs" and (dtype == "bool" or args[0].lo >= 0)):
            return args[0]
        if op in TRANSCENDENTALS or op in ("div", "sqrt"):
            dtype = "float32"
            args = tuple(cast(arg, dtype) for arg in args)
    elif op in BITWISE or op in SHIFTS:
        raise InputError(f"{op} is not defined for {dtype}; it needs conditions or integers")
    if dtype == INDEX and (simple := _on_indices(op, args)) is not None:
        return simple
    result = "bool" if op in COMPARISONS else dtype
    if all(isinstance(arg, Const) for arg in args):
        with np.errstate(all="ignore"):
            return Const(NUMPY_OPS[op](*map(_as_array, args)).item(), result)
    simple = _identity(op, args)
    return Op(op, args, result) if simple is None else simple


def _as_array(constant: Expr) -> np.ndarray:
    assert isinstance(constant, Const)
    return np.array([constant.value], constant.dtype)


def _on_indices(op: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    if op in _ON_INDICES:
        return _ON_INDICES[op](a, b)
    match op:
        case "neg":
            return index.combine(((a, -1),))
        case "min" | "max":
            return index.extremum(op, a, b)
        case "truncdiv" | "fmod" if a.lo >= 0 and b.lo >= 0:
            return index.floordiv(a, b) if op == "truncdiv" else index.mod(a, b)
        case "le":
            return TRUE if index.surely_le(a, b) else FALSE if _surely_lt(b, a) else None
        case "lt":
            return TRUE if _surely_lt(a, b) else FALSE if index.surely_le(b, a) else None
        case "eq" | "ne" if a is b or _surely_lt(a, b) or _surely_lt(b, a):
            return Const((a is b) == (op == "eq"), "bool")
    return None


def _surely_lt(a: Expr, b: Expr) -> bool:
    if a.hi < b.lo:
        return True
    return not (a.reads or index.is_far(a)) and index.surely_le(index.add(a, index.ONE), b)


def _identity(op: str, args: tuple[Expr, ...]) -> Expr | None:
    """Rewrites that hold for every value, NaN and signed zero included."""
    a, b = args[0], args[-1]
    if a.dtype == "bool":
        if op in ("and", "or"):
            for known, other in ((a, b), (b, a)):
                if isinstance(known, Const):
                    return other if known.value == (op == "and") else known
            return a if a is b else None
        if op == "not" and isinstance(a, Op):
            if a.op == "not":
                return a.args[0]
            if a.op in ("lt", "le") and a.args[0].dtype not in FLOATS:
                return apply("le" if a.op == "lt" else "lt", a.args[1], a.args[0])
        return None
    if op == "mul" and isinstance(a, Const) and a.value == 1:
        return b
    if len(args) == 2 and isinstance(b, Const):
        if b.value == 1 and op in ("mul", "div", "pow"):
            return a
        if b.value == 0 and op in ("add", "sub") and a.dtype in INTEGERS:
            return a
        if op == "pow" and b.value in (2, 3, 4):
            square = a * a
            return square if b.value == 2 else square * (a if b.value == 3 else square)
    return None


def cast(value: Operand, dtype: Any) -> Expr:
    dtype = dtypes.as_dtype(dtype)
    if isinstance(value, float) or (isinstance(value, int) and dtype in INTEGERS):
        value = Const(value, "float64" if isinstance(value, float) else dtype)
    node = as_expr(value)
    if node.dtype == dtype:
        return node
    if isinstance(node, Const) and (dtype not in INTEGERS or math.isfinite(node.value)):
        return Const(node.value, dtype)
    return Op("cast", (node,), dtype)


def bitcast(value: Expr, dtype: str) -> Expr:
    sizes = {dtypes.ITEM_BYTES[value.dtype], dtypes.ITEM_BYTES[dtype]}
    if len(sizes) > 1 or "bool" in (dtype, value.dtype):
        raise InputError(f"cannot reinterpret {value.dtype} as {dtype}")
    return value if value.dtype == dtype else Op("bitcast", (value,), dtype)


def where(condition: Operand, a: Operand, b: Operand) -> Expr:
    """`a` if the condition holds, else `b`. Only the chosen side is read."""
    test = cast(condition, "bool")
    yes, no = unify(a, b)
    if isinstance(test, Const):
        return yes if test.value else no
    if is_op(yes, "where") and yes.args[2] is no and not yes.args[0].reads:
        test, yes = apply("and", test, yes.args[0]), yes.args[1]
    return yes if yes is no else Op("where", (test, yes, no), yes.dtype)


def from_bfloat16(bits: Expr) -> Expr:
    """The float32 whose upper half is a uint16."""
    return bitcast(cast(bits, "uint32") << 16, "float32")


def dot(op: str, a: Operand, b: Operand, total: Operand) -> Expr:
    """The operation `op` of DOTS."""
    return Op(op, tuple(cast(operand, "int32") for operand in (a, b, total)), "int32")


def checked(position: Expr, extent: Expr, value: Expr) -> Expr:
    if position.lo >= 0 and _surely_lt(position, extent):
        return value
    return Op("checked", (position, extent, value), value.dtype)


def all_of(conditions: list[Any]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = apply("and", result, condition)
    return result


def conjuncts(condition: Expr) -> list[Expr]:
    if is_op(condition, "and"):
        return [leaf for arg in condition.args for leaf in conjuncts(arg)]
    return [condition]


COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def identity_of(reduction: str, dtype: str) -> Const:
    """The value of a reduction over nothing."""
    if reduction in ("sum", "prod"):
        return Const(reduction == "prod", dtype)
    if dtype == "bool":
        return Const(reduction == "min", dtype)
    low, high = dtypes.INTEGER_RANGE.get(dtype, (-math.inf, math.inf))
    return Const(low if reduction == "max" else high, dtype)
