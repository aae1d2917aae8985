"""Keeps every read inside its tensor: by proof, by refusal, or by a check at run time."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from loopwright.compute_dag.evaluate import evaluate_expr, guarded_nodes, size_of
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import Axis, Dim, Expr, Load, Var
from loopwright.compute_dag.expr.prover import facts_of, proves, running
from loopwright.compute_dag.expr.rewrite import rebuild
from loopwright.compute_dag.tensor import Tensor
from loopwright.errors import ShapeError

_EXHAUSTIVE = 1 << 20  # points
_SAMPLE_SIZES = (1, 2, 5, 12, 67, 1031)
_SAMPLE_COMBINATIONS = 64


def guard_reads(tensor: Tensor, requires: tuple[Expr, ...], refuse: bool) -> Expr:
    """The tensor's body, with a run-time check around each read that may stray.

    With `refuse`, a read that is shown to stray for some sizes is an error instead.
    """
    body = tensor.body
    assert body is not None
    axes = tensor.axes + tensor.reduce_axes
    if any(axis.extent.hi <= 0 for axis in axes):
        return body
    always = running(axes) + tuple(fact for c in requires for fact in facts_of(c))
    unproved: dict[Expr, set[int]] = {}
    for load, guards in guarded_nodes(body):
        if not isinstance(load, Load):
            continue
        facts = always + tuple(fact for guard in guards for fact in facts_of(guard))
        for place, position in enumerate(load.args):
            inside = (position >= 0) & (position < load.source.shape[place])
            if proves(inside, facts):
                continue
            if not position.reads:
                conditions = [c for g in (*guards, *requires) for c in scalar.conjuncts(g)]
                stray = scalar.all_of([~inside, *(c for c in conditions if not c.reads)])
                witness, exhaustive = _find_point(stray, axes)
                if witness is None and exhaustive:
                    continue
                if witness is not None and refuse and not any(c.reads for c in conditions):
                    raise ShapeError(_explain(tensor, load, place, witness))
            unproved.setdefault(load, set()).add(place)
    return _with_checks(body, unproved) if unproved else body


def _with_checks(body: Expr, unproved: dict[Expr, set[int]]) -> Expr:
    done: dict[Expr, Expr] = {}
    for node in body.walk():
        args = tuple(done[arg] for arg in node.args)
        done[node] = rebuild(node, args)
        for place in sorted(unproved.get(node, ()), reverse=True):
            assert isinstance(node, Load)
            extent = index.as_index(node.source.shape[place])
            done[node] = scalar.checked(args[place], extent, done[node])
    return done[body]


def _find_point(condition: Expr, axes: tuple[Axis, ...]) -> tuple[dict[Var, int] | None, bool]:
    """A point where the condition holds, and whether every point was tried."""
    used = [axis for axis in axes if axis in condition.vars]
    names = {
        v.name for e in (condition, *(a.extent for a in axes)) for v in e.vars if type(v) is Dim
    }
    exhaustive = not names
    random = np.random.default_rng(0)
    for sizes in _sample_sizes(sorted(names), random):
        if any(size_of(axis.extent, sizes) <= 0 for axis in axes):
            continue
        extents = [size_of(axis.extent, sizes) for axis in used]
        if exhaustive and math.prod(extents) <= _EXHAUSTIVE:
            points = list(np.indices(extents).reshape(len(used), math.prod(extents)))
        else:
            exhaustive = False
            points = [_corners_and_middles(extent, random) for extent in extents]
        values = {Dim(name): size for name, size in sizes.items()}
        hits = np.flatnonzero(
            evaluate_expr(condition, values | dict(zip(used, points, strict=True)))
        )
        if hits.size:
            at = {axis: int(point[hits[0]]) for axis, point in zip(used, points, strict=True)}
            return dict([*at.items(), *values.items()]), False
    return None, exhaustive


def _sample_sizes(names: list[str], random: np.random.Generator) -> Iterator[dict[str, int]]:
    if len(_SAMPLE_SIZES) ** len(names) <= _SAMPLE_COMBINATIONS:
        rows = list(itertools.product(_SAMPLE_SIZES, repeat=len(names)))
    else:
        rows = random.choice(_SAMPLE_SIZES, (_SAMPLE_COMBINATIONS, len(names))).tolist()
    return (dict(zip(names, row, strict=True)) for row in rows)


def _corners_and_middles(extent: int, random: np.random.Generator) -> np.ndarray:
    kind = random.integers(3, size=512)
    return np.choose(kind, [0, extent - 1, random.integers(extent, size=kind.size)])


def _explain(tensor: Tensor, load: Load, place: int, point: dict[Var, int]) -> str:
    at = ", ".join(f"{var.name} = {value}" for var, value in point.items())
    position = evaluate_expr(load.args[place], dict.fromkeys(load.vars, 0) | point)
    return (
        f"{tensor.name} reads {load} outside {load.source!r}: index {place} is {position}"
        f"{' when ' + at if at else ''}. Guard the read with lw.where, or correct the shapes."
    )
