"""Keeps an int64 element that may wrap around, such as a hash of positions, from the index algebra.

That algebra simplifies arithmetic on positions and sizes as if integers had no bound.
"""

from __future__ import annotations

import functools
import math
import operator

from loopwright.compute_dag import Axis, Const, Dim, Expr, Sum
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import INDEX
from loopwright.compute_dag.expr.nodes import is_op

_LONG = 2**24  # stands for a position, or a product of sizes, that has no known bound
_OFFSET = 2**48  # stands for the start of a range, which may be data, such as a counter


def wrapping(element: Expr) -> Expr:
    """The same element; but if it is a polynomial that could leave int64, computed in uint64."""
    if element.dtype != INDEX or element.reads:
        return element
    if not _is_polynomial(element) or _reach(element) < 2**63:
        return element
    terms, constant = index.terms_of(element)
    total: Expr = Const(constant, "uint64")
    for term, coefficient in terms.items():
        factors = [scalar.cast(factor, "uint64") for factor in index.factors_of(term)]
        total += functools.reduce(operator.mul, factors) * Const(coefficient, "uint64")
    return scalar.cast(total, INDEX)


def _is_polynomial(e: Expr) -> bool:
    return isinstance(e, Sum) or is_op(e, "product")


def _reach(e: Expr) -> float:
    """How far from 0 it may be."""
    reach: dict[Expr, float] = {}
    for node in e.walk():
        parts, bound = [reach[arg] for arg in node.args], max(-node.lo, node.hi)
        if isinstance(node, Sum):
            moves = _is_position(node)
            parts = [_OFFSET if moves and isinstance(a, Dim) else reach[a] for a in node.args]
            terms = zip(parts, node.coefficients, strict=True)
            reach[node] = abs(node.constant) + sum(part * abs(factor) for part, factor in terms)
        elif is_op(node, "product"):
            large = [reach[a] for a in node.args if _is_position(a) or reach[a] > _LONG]
            reach[node] = math.prod(large) * (_LONG if len(large) < len(parts) else 1)
        elif is_op(node, "min") and node.lo >= 0:
            reach[node] = min(parts)
        elif node.dtype != INDEX:
            reach[node] = bound if node.dtype == "uint64" else 0
        else:
            reach[node] = bound if isinstance(node, Const) else min(bound, max([_LONG, *parts]))
    return reach[e]


def _is_position(e: Expr) -> bool:
    return any(isinstance(var, Axis) for var in e.vars)
