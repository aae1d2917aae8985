"""How a stage's loops cover its axes."""

from __future__ import annotations

from collections.abc import Mapping

from loopwright.compute_dag import Const, Expr, index
from loopwright.loop_state.loops import Split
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
        if isinstance(relation, Split):
            value = values[relation.outer] * relation.factor + values[relation.inner]
            values[relation.parent] = value
            whole = spans[relation.parent]
            if spans[relation.outer] * spans[relation.inner] is not whole:
                limits.append((value, whole))
        else:
            fused, inner = values[relation.fused], spans[relation.inner]
            values[relation.outer], values[relation.inner] = fused // inner, fused % inner
    return values, limits
