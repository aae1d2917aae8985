"""Keeps an int64 element that may wrap around, such as a hash of positions, from the index algebra.

That algebra simplifies arithmetic on positions and sizes as if integers had no bound.
"""

from __future__ import annotations

import functools
import math

from loopwright.compute_dag import Const, Expr, Sum, index, scalar
from loopwright.compute_dag.dtypes import INDEX
from loopwright.compute_dag.expr import is_op

_LONG = 2**24  # stands for a position, a size or a product of those, where no bound is known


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
        total += functools.reduce(Expr.__mul__, factors, Const(coefficient, "uint64"))
    return scalar.cast(total, INDEX)


def _is_polynomial(e: Expr) -> bool:
    return isinstance(e, Sum) or is_op(e, "product")


def _reach(e: Expr) -> float:
    """How far from 0 it may be."""
    reach: dict[Expr, float] = {}
    for node in e.walk():
        parts, bound = [reach[arg] for arg in node.args], max(-node.lo, node.hi)
        if isinstance(node, Sum):
            terms = zip(parts, node.coefficients, strict=True)
            reach[node] = abs(node.constant) + sum(part * abs(factor) for part, factor in terms)
        elif is_op(node, "product"):
            reach[node] = math.prod(part for part in parts if part > _LONG) * _LONG
        elif is_op(node, "min") and node.lo >= 0:
            reach[node] = min(parts)
        elif node.dtype != INDEX:
            reach[node] = bound if node.dtype == "uint64" else 0
        else:
            reach[node] = bound if isinstance(node, Const) else min(bound, max([_LONG, *parts]))
    return reach[e]
