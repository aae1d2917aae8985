"""The range that an index sweeps while inner loops run, in terms of the outer loops."""

import math
from collections.abc import Set
from typing import NamedTuple

from loopwright.compute_dag import Axis, Const, Expr, Sum, Var
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import is_op


class Window(NamedTuple):
    """[start, start + reach]. The reach depends on no loop, so it can size a buffer."""

    start: Expr
    reach: Expr


def window_of(e: Expr, fixed: Set[Var]) -> Window | None:
    """None where nothing is known. Axes that are not `fixed` take every value of their range."""
    if not e.reads and all(var in fixed for var in e.vars if isinstance(var, Axis)):
        return Window(e, index.ZERO)
    if isinstance(e, Axis):
        return Window(index.ZERO, e.extent - 1)
    if isinstance(e, Sum) or is_op(e, "product", "floordiv", "min", "max"):
        parts = [window_of(arg, fixed) for arg in e.args]
        known = [part for part in parts if part is not None]
        if len(known) == len(parts) and (window := _combine(e, known)) is not None:
            return window
    if math.isfinite(e.lo) and math.isfinite(e.hi):
        return Window(Const(e.lo), Const(e.hi - e.lo))
    return None


def _combine(e: Expr, parts: list[Window]) -> Window | None:
    if e.reads:
        return None
    if isinstance(e, Sum):
        pairs = list(zip(parts, e.coefficients, strict=True))
        starts = [(w.start if c > 0 else w.start + w.reach, c) for w, c in pairs]
        reach = index.combine((w.reach, abs(c)) for w, c in pairs)
        return Window(index.combine(starts, e.constant), reach)
    a, b = parts[0], parts[-1]
    if is_op(e, "product"):
        moving = [w for w in parts if w.reach is not index.ZERO]
        scale = index.as_index(index.product(w.start for w in parts if w.reach is index.ZERO))
        if len(moving) != 1 or scale.lo < 0 or any(isinstance(v, Axis) for v in scale.vars):
            return None
        return Window(moving[0].start * scale, moving[0].reach * scale)
    if is_op(e, "floordiv"):
        if not isinstance(b.start, Const) or b.reach is not index.ZERO or b.start.value <= 0:
            return None
        lead = int((a.start % b.start).hi)
        return Window(a.start // b.start, (a.reach + lead) // b.start)
    op = "min" if is_op(e, "min") else "max"
    return Window(scalar.apply(op, a.start, b.start), scalar.apply("max", a.reach, b.reach))


def union(a: Window | None, b: Window | None) -> Window | None:
    if a is None or b is None:
        return None
    shift = b.start - a.start
    if not isinstance(shift, Const):
        return None
    if shift.value < 0:
        return union(b, a)
    return Window(a.start, scalar.apply("max", a.reach, b.reach + shift))
