"""Loops for threads that must stay in step: each runs in full, and conditions cut the tails."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from loopwright.compute_dag import Axis, Const, Expr
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.cuda.launch_plan import Field
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering.ir import Block, For, Store, guarded

_MAX_VECTOR = 16  # a longer vector loop is an ordinary one


class Level(NamedTuple):
    """A loop that one thread runs; or with no `var`, only a place where `enter` adds code."""

    var: Axis | None
    kind: LoopKind = LoopKind.SERIAL
    enter: Callable[[Block], Block] | None = None  # what it adds may hold barriers
    build: Callable[[Block], Block] | None = None  # makes the loop itself, with barriers


def nest(levels: Sequence[Level], conditions: Iterable[Expr], body: Block) -> Block:
    """Each condition is tested as far out as it can be, but never around a barrier."""
    pending = [part for condition in conditions for part in scalar.conjuncts(condition)]
    for var, kind, enter, build in reversed(levels):
        if var is not None and not (isinstance(var.extent, Const) and _is_flat(var, kind)):
            kind = LoopKind.SERIAL
        if var is not None and kind is LoopKind.VECTOR:
            pending = [_for_whole_vector(condition, var) for condition in pending]
        here = [bool(enter or build) or var in condition.vars for condition in pending]
        tested = [c for c, now in zip(pending, here, strict=True) if now]
        pending = [c for c, now in zip(pending, here, strict=True) if not now]
        body = guarded(scalar.all_of(tested), body)
        body = enter(body) if enter else body
        if build:
            body = build(body)
        elif var is not None:
            body = (For(var, var.extent, body, kind),)
    return guarded(scalar.all_of(pending), body)


def _is_flat(var: Axis, kind: LoopKind) -> bool:
    return kind is LoopKind.UNROLLED or (kind is LoopKind.VECTOR and var.extent.hi <= _MAX_VECTOR)


def _for_whole_vector(condition: Expr, lane: Axis) -> Expr:
    """A limit that never falls inside a vector is one test for all its lanes."""
    if is_op(condition, "lt") and index.can_subtract(condition):
        value, limit = condition.args
        parts = index.split_by(value - limit, lane)
        if parts is not None and parts[0] is index.ONE and parts[1] % lane.extent is index.ZERO:
            return parts[1] < 0
    return condition


def vector_or_zero(lane: Axis, conditions: Iterable[Expr], store: Store) -> Block:
    """A vector of values, zero where a condition fails. Padding is tested once for all lanes."""
    parts = [_for_whole_vector(c, lane) for x in conditions for c in scalar.conjuncts(x)]
    zero = Const(0, store.value.dtype)

    def lanes(value: Expr) -> Block:
        if is_op(value, "where") and lane not in value.args[0].vars:
            return guarded(value.args[0], lanes(value.args[1]), lanes(value.args[2]))
        body = (Store(store.buffer, store.indices, value),)
        return (For(lane, lane.extent, body, LoopKind.VECTOR),)

    value = scalar.where(scalar.all_of([c for c in parts if lane in c.vars]), store.value, zero)
    return lanes(scalar.where(scalar.all_of([c for c in parts if lane not in c.vars]), value, zero))


def field_of(thread: Expr, field: Field) -> Expr:
    return thread // (1 << field.shift) % (1 << field.bits)


def fields_in(mask: int) -> list[Field]:
    """The runs of set bits."""
    found = []
    while mask:
        shift = (mask & -mask).bit_length() - 1
        run = mask >> shift
        found.append(Field(shift, (run ^ (run + 1)).bit_length() - 1))
        mask &= ~found[-1].mask
    return found
