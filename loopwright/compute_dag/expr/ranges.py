"""Constant bounds of an int64 operation, from those of its operands."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from loopwright.compute_dag.expr.dtypes import INTEGERS

if TYPE_CHECKING:
    from loopwright.compute_dag.expr.nodes import Expr

_ANYTHING = (-math.inf, math.inf)


def constant_bounds(op: str, args: tuple[Expr, ...]) -> tuple[float, float]:
    a, b = args[0], args[-1]
    match op:
        case "product":
            lo, hi = a.lo, a.hi
            for factor in args[1:]:
                corners = [
                    x * y if x and y else 0 for x in (lo, hi) for y in (factor.lo, factor.hi)
                ]
                lo, hi = min(corners), max(corners)
            return lo, hi
        case "floordiv" if b.lo > 0 and b.lo == b.hi:
            return _floor(a.lo, b.lo), _floor(a.hi, b.lo)
        case "floordiv" if b.lo >= 0:
            return min(a.lo, 0), max(_floor(a.hi, max(b.lo, 1)), 0)
        case "mod" if b.lo >= 0:
            return 0, min(max(b.hi - 1, 0), a.hi if a.lo >= 0 else math.inf)
        case "min":
            return min(a.lo, b.lo), min(a.hi, b.hi)
        case "max":
            return max(a.lo, b.lo), max(a.hi, b.hi)
        case "where":
            return min(args[1].lo, b.lo), max(args[1].hi, b.hi)
        case "cast" if a.dtype == "bool":
            return 0, 1
        case "cast" if a.dtype in INTEGERS and a.dtype != "uint64":
            return a.lo, a.hi
    return _ANYTHING


def _floor(value: float, divisor: float) -> float:
    return value if math.isinf(value) else value // divisor
