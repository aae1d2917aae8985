"""How a stage's loops cover its axes."""

from collections.abc import Mapping, Set

from loopwright.compute_dag import Axis, Const, Expr
from loopwright.compute_dag.expr import index
from loopwright.loop_state.loops import Fuse, Split
from loopwright.loop_state.stage import Stage

Limit = tuple[Expr, Expr]  # (value, limit): only the iterations with value < limit run


def spans_of(stage: Stage, sizes: Mapping[str, Expr]) -> dict[str, Expr]:
    """The extent of every loop, past and present, before short last tiles are cut."""
    spans = dict(sizes)
    for relation in stage.relations:
        if isinstance(relation, Split):
            whole = spans[relation.parent]
            spans[relation.outer] = index.ceildiv(whole, relation.factor)
            spans[relation.inner] = Const(int(max(min(whole.hi, relation.factor), 1)))
        else:
            spans[relation.fused] = spans[relation.outer] * spans[relation.inner]
    return spans


def axis_values(
    stage: Stage, spans: Mapping[str, Expr], leaves: Mapping[str, Expr]
) -> tuple[dict[str, Expr], list[Limit]]:
    """Every loop's value in terms of the present loops, and the limits that cut short tiles."""
    values = dict(leaves)
    limits = []
    for relation in reversed(stage.relations):
        values |= _undo(relation, spans, values)
        if isinstance(relation, Split):
            whole = spans[relation.parent]
            if spans[relation.outer] * spans[relation.inner] is not whole:
                limits.append((values[relation.parent], whole))
    return values, limits


def swept_values(
    stage: Stage, spans: Mapping[str, Expr], leaves: Mapping[str, Expr], moving: Set[str]
) -> dict[str, Expr]:
    """Every loop's value while the `moving` loops run.

    A loop whose parts all move is one new axis, so it stays within its extent even where the
    parts would overshoot.
    """
    values, whole = dict(leaves), set(moving)
    for relation in reversed(stage.relations):
        parts: tuple[str, ...]
        if isinstance(relation, Split):
            parts, moves = (relation.parent,), {relation.outer, relation.inner} <= whole
        else:
            parts, moves = (relation.outer, relation.inner), relation.fused in whole
        values |= _undo(relation, spans, values)
        if moves:
            whole.update(parts)
            values |= {p: Axis(p, spans[p], serial=-3) for p in parts if spans[p] is not index.ONE}
    return values


def _undo(
    relation: Split | Fuse, spans: Mapping[str, Expr], values: Mapping[str, Expr]
) -> dict[str, Expr]:
    if isinstance(relation, Split):
        return {relation.parent: values[relation.outer] * relation.factor + values[relation.inner]}
    fused, inner = values[relation.fused], spans[relation.inner]
    return {relation.outer: fused // inner, relation.inner: fused % inner}
