"""Arithmetic in float64 that also bounds how far a correct kernel's result can be from it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwright.compute_dag import Expr, Op, Reduce
from loopwright.compute_dag.evaluate import apply_node
from loopwright.compute_dag.expr import scalar
from loopwright.compute_dag.expr.dtypes import FLOATS, INTEGER_RANGE
from loopwright.compute_dag.expr.numerics import NUMPY_REDUCTIONS
from loopwright.lowering.summation import CONTRACTION, PLAIN

# Winograd's error, relative to the root of the sum of the squared terms. One dropped term of
# 4,608 is 30 times as large.
WINOGRAD_ERROR = 5e-4

_EXACT = frozenset({"neg", "abs", "min", "max", "floor", "ceil", "trunc", "rint"})
_ROUNDED_ONCE = frozenset({"add", "sub", "mul", "div", "sqrt", "cast"})
_APPROXIMATION_ULPS = 16  # of the polynomials and of libm, with room to spare


class Bounded(NamedTuple):
    value: Any  # an array; float64 for every float type
    error: Any = None  # an array of the same shape, infinite where anything goes; None if exact


def widen(array: Any) -> np.ndarray:
    plain = np.asarray(array)
    return plain.astype(np.float64, copy=False) if plain.dtype.kind == "f" else plain


def distance(a: Any, b: Any) -> np.ndarray:
    """|a - b|; 0 between equal infinities or two NaNs, and infinite between NaN and a number."""
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype.kind != "f":  # float64 cannot tell large neighbouring integers apart
        return np.where(a == b, 0.0, np.maximum(np.abs(a.astype(float) - b.astype(float)), 1.0))
    gap = np.asarray(np.abs(a - b))
    if (odd := np.isnan(gap)).any():
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        gap = np.where(odd, np.where(same, 0.0, np.inf), gap)
    return gap


def apply(node: Expr, args: Sequence[Bounded]) -> Bounded:
    """A constant, an index sum or an operation."""
    op = node.op if isinstance(node, Op) else ""
    if op == "where":
        return _select(*args)
    if op == "checked":
        return args[2]

    def compute(values: Sequence[Any]) -> np.ndarray:
        if op == "cast" and node.dtype in FLOATS:
            return np.asarray(values[0], np.float64)
        if op == "bitcast":
            values = [np.asarray(values[0]).astype(node.args[0].dtype)]
        return widen(apply_node(node, list(values)))

    value = compute([arg.value for arg in args])
    error = _spread(compute, value, args, op)
    if node.dtype in FLOATS and op and op not in _EXACT and op != "bitcast":
        error = _plus(error, _rounding(value, node.dtype, op))
    elif op == "bitcast" and node.args[0].dtype in FLOATS:  # a NaN's bits are not specified
        error = _plus(error, np.where(np.isnan(args[0].value), np.inf, 0))
    elif op == "cast" and node.args[0].dtype in FLOATS and node.dtype in INTEGER_RANGE:
        low, high = INTEGER_RANGE[node.dtype]  # outside it, NumPy's result depends on the CPU
        error = _plus(error, np.where((args[0].value >= low) & (args[0].value <= high), 0, np.inf))
    return Bounded(value, error)


def reduce(node: Reduce, terms: Bounded, winograd: bool) -> Bounded:
    """Along axis 1, allowing for any order of the terms, but not for a long running total."""
    wide = np.float64 if node.dtype in FLOATS else node.dtype
    initial = scalar.identity_of(node.op, node.dtype).value
    value = NUMPY_REDUCTIONS[node.op].reduce(terms.value, 1, wide, initial=initial)
    if node.op in ("max", "min"):
        return Bounded(value, None if terms.error is None else terms.error.max(1, initial=0))
    if node.dtype not in FLOATS:
        error = None if terms.error is None else np.where(terms.error.any(1), np.inf, 0)
        return Bounded(value, error)
    count, info = terms.value.shape[1], np.finfo(node.dtype)
    eps, magnitudes = float(info.eps), np.abs(terms.value)
    if node.op == "sum":
        scale = magnitudes.sum(1)
        # Roundings of mixed sign add up like a random walk; equal terms can all round one way.
        run = _longest_run(count, node.dtype)
        adding = min(eps, float(np.finfo(np.float32).eps))  # float16 is added up in float32
        error = adding * ((4 + math.sqrt(run)) * scale + run / 4 * np.abs(value))
        error = error + (eps > adding) * (eps * np.abs(value) + float(info.tiny))
        if winograd:  # a tile's error reaches all of its outputs, the smallest too
            squares = np.square(magnitudes).sum(1)
            error = error + WINOGRAD_ERROR * np.sqrt(squares[np.isfinite(squares)].max(initial=0))
        inherited = None if terms.error is None else terms.error.sum(1)
    else:
        scale = np.maximum(magnitudes, 1).prod(1)  # no partial product is larger
        error = eps * count * np.abs(value) + float(info.tiny) * scale
        inherited = None
        if terms.error is not None:
            inherited = distance((magnitudes + terms.error).prod(1), np.abs(value))
    error = np.where(scale > float(info.max), np.inf, error)
    return Bounded(value, _plus(inherited, np.where(np.isfinite(value), error, 0)))


def _longest_run(count: int, dtype: str) -> float:
    """How many additions in a row a blocked sum of this many terms may make."""
    blocks = count / PLAIN.block if dtype == "float64" else 0  # totals are no wider than that
    return min(count, CONTRACTION.longest + PLAIN.longest + blocks)


def _plus(a: Any, b: Any) -> Any:
    return b if a is None else a + b


def _select(test: Bounded, yes: Bounded, no: Bounded) -> Bounded:
    value = np.where(test.value, yes.value, no.value)
    if test.error is None and yes.error is None and no.error is None:
        return Bounded(value)
    if_yes, if_no = (0.0 if side.error is None else side.error for side in (yes, no))
    error = np.where(test.value, if_yes, if_no)
    if test.error is not None:
        error = np.where(test.error > 0, distance(yes.value, no.value) + if_yes + if_no, error)
    return Bounded(value, error)


def _spread(
    compute: Callable[[Sequence[Any]], np.ndarray], value: Any, args: Sequence[Bounded], op: str
) -> Any:
    """How far the result moves when the operands move within their bounds."""
    unsure = [arg for arg in args if arg.error is not None]
    if not unsure:
        return None
    if op == "bitcast" or any(np.asarray(arg.value).dtype.kind != "f" for arg in unsure):
        return np.where(sum(arg.error for arg in unsure) > 0, np.inf, 0)
    if op in ("eq", "ne"):
        slack = sum(arg.error for arg in unsure)
        return 1.0 * ((slack > 0) & (distance(args[0].value, args[1].value) <= slack))
    ends = [[a.value] if a.error is None else [a.value - a.error, a.value + a.error] for a in args]
    error: Any = 0.0
    for corner in itertools.product(*ends):
        error = np.maximum(error, distance(compute(corner), value))
    for arg in unsure:
        error = np.where(np.isfinite(arg.error), error, np.inf)
    if op in ("div", "pow") and (pole := args[op == "div"]).error is not None:
        error = np.where((pole.error > 0) & (pole.error >= np.abs(pole.value)), np.inf, error)
    return error


def _rounding(value: np.ndarray, dtype: str, op: str) -> np.ndarray:
    info, size = np.finfo(dtype), np.abs(value)
    eps = float(info.eps)
    if op in _ROUNDED_ONCE:
        error = size * eps + float(info.tiny)
    else:  # near a zero of the function, an approximation's error is absolute
        error = size * (eps * _APPROXIMATION_ULPS) + (float(info.tiny) if op == "exp" else eps)
    if not size.max(initial=0) < float(info.max) / 2:  # a kernel may overflow, or was meant to
        error = np.where(np.isfinite(value), np.where(size < float(info.max) / 2, error, np.inf), 0)
    return np.asarray(error)
