"""Puts a kernel in canonical form, so that equal work shares one key and one schedule.

Reshapes dissolve here: axes of extent 1 go, an axis that is read as `f // n, f % n` is split, and
neighbours that are always indexed together are merged. The order in memory never changes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

from loopwright.compute_dag import Axis, Expr, Load, Sum
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.rewrite import substitute
from loopwright.graph.fusion.mutable_stages import MutableStage, replace_loads

Gap = tuple[
    MutableStage, Axis, Axis
]  # the boundary of two neighbouring axes; closing it merges them


def normalize(stages: Sequence[MutableStage]) -> None:
    if any(axis.extent.hi <= 0 for stage in stages for axis in stage.axes + stage.over):
        return
    _drop_unit_axes(stages)
    for stage in stages:
        while found := _find_split(stage):
            _split(stage, *found, stages)
    _drop_unit_axes(stages)
    while gaps := _closable_gaps(stages):
        _merge(stages, gaps)


def _reindex(stages: Sequence[MutableStage], rule: Callable[[Load], Expr]) -> None:
    for stage in stages:
        stage.rewrite(lambda term: replace_loads(term, rule))


def _substitute(stage: MutableStage, values: dict[Axis, Expr]) -> None:
    stage.rewrite(lambda term: substitute(term, values))


def _drop_unit_axes(stages: Sequence[MutableStage]) -> None:
    units = {a: index.ZERO for d in stages for a in d.axes + d.over if a.extent is index.ONE}
    if not units:
        return

    def read(load: Load) -> Expr:
        pairs = list(zip(load.args, load.source.axes, strict=True))
        value: Expr = Load(load.source, tuple(at for at, axis in pairs if axis not in units))
        for at, axis in pairs:
            value = scalar.checked(at, index.ONE, value) if axis in units and at.reads else value
        return value

    for stage in stages:
        _substitute(stage, dict(units))
    _reindex(stages, read)
    for stage in stages:
        stage.axes = tuple(axis for axis in stage.axes if axis not in units)
        stage.over = tuple(axis for axis in stage.over if axis not in units)


def _find_split(stage: MutableStage) -> tuple[Axis, Expr, Expr] | None:
    """An axis that a read divides, with the two extents that it is the product of."""
    for load in stage.loads:
        if stage.over and load.source.term is None:
            continue  # a reduction reads its inputs as its operator was written to
        for node in (part for position in load.args for part in position.walk()):
            if is_op(node, "floordiv", "mod") and isinstance(axis := node.args[0], Axis):
                inner = node.args[1]
                if inner.reads or inner.lo < 0 or any(isinstance(v, Axis) for v in inner.vars):
                    continue
                outer = index.floordiv(axis.extent, inner)
                if index.mul(outer, inner) is axis.extent and outer is not index.ONE:
                    return axis, outer, inner
    return None


def _split(
    stage: MutableStage, axis: Axis, outer: Expr, inner: Expr, stages: Sequence[MutableStage]
) -> None:
    serial = _free_serial(stage)
    parts = [Axis(axis.name, e, axis.reduces, serial - i) for i, e in enumerate((outer, inner))]
    _substitute(stage, {axis: parts[0] * inner + parts[1]})
    axes = stage.over if axis.reduces else stage.axes
    place = next(i for i, other in enumerate(axes) if other is axis)
    axes = (*axes[:place], *parts, *axes[place + 1 :])
    if axis.reduces:
        stage.over = axes
        return
    stage.axes = axes

    def read(load: Load) -> Expr:
        if load.source is not stage:
            return load
        at = load.args[place]
        value = Load(stage, (*load.args[:place], at // inner, at % inner, *load.args[place + 1 :]))
        return scalar.checked(at, axis.extent, value) if at.reads else value

    _reindex(stages, read)


def _free_serial(stage: MutableStage) -> int:
    """An unused axis number. Unlike those of `Axis.fresh`, it is the same in every process."""
    return min(axis.serial for axis in stage.axes + stage.over) - 1


def _gaps(stage: MutableStage) -> list[Gap]:
    pairs = (*itertools.pairwise(stage.axes), *itertools.pairwise(stage.over))
    return [(stage, a, b) for a, b in pairs]


def _closable_gaps(stages: Sequence[MutableStage]) -> set[Gap]:
    """The axes that can merge. A producer's and its consumer's merge together, or not at all."""
    links: dict[Hashable, list[Gap]] = {}
    staying: list[Gap] = []
    for stage in stages:
        own = _gaps(stage)
        by_axes = {(id(a), id(b)): (d, a, b) for d, a, b in own}
        loose = list(_loose_indices(stage))
        for load in stage.loads:
            paired: set[tuple[int, Gap]] = set()
            for place, theirs in enumerate(_gaps(load.source)[: max(len(load.args) - 1, 0)]):
                ours = by_axes.get((id(load.args[place]), id(load.args[place + 1])))
                if ours and (ours[1].extent, ours[2].extent) == (
                    theirs[1].extent,
                    theirs[2].extent,
                ):
                    links.setdefault(ours, []).append(theirs)
                    links.setdefault(theirs, []).append(ours)
                    paired |= {(place, ours), (place + 1, ours)}
                else:
                    staying.append(theirs)
            for place, at in enumerate(load.args):
                if not at.reads:
                    staying += [g for g in own if (place, g) not in paired and not _is_flat(at, g)]
        staying += [gap for gap in own if not all(_is_flat(e, gap) for e in loose)]
    closable = {gap for stage in stages for gap in _gaps(stage)}
    while staying:
        if (gap := staying.pop()) in closable:
            closable.remove(gap)
            staying += links.get(gap, ())
    return closable


def _loose_indices(stage: MutableStage) -> Iterator[Expr]:
    """The expressions over axes that are not themselves the index of a read."""
    if stage.term is None:
        return
    if not stage.term.reads:
        yield stage.term
    for node in stage.term.walk():
        if node.reads and not isinstance(node, Load):
            yield from (arg for arg in node.args if not arg.reads)


def _is_flat(e: Expr, gap: Gap) -> bool:
    """Whether `e` sees the two axes only as `outer * extent + inner`."""
    _, outer, inner = gap
    if outer not in e.vars and inner not in e.vars:
        return True
    if not (isinstance(e, Axis | Sum) or is_op(e, "product")):
        return all(_is_flat(arg, gap) for arg in e.args)
    coarse, fine = index.split_by(e, outer), index.split_by(e, inner)
    if coarse is None or fine is None or any(isinstance(v, Axis) for v in fine[0].vars):
        return False
    return coarse[0] is index.mul(fine[0], inner.extent)


def _merge(stages: Sequence[MutableStage], gaps: set[Gap]) -> None:
    def runs(stage: MutableStage, axes: tuple[Axis, ...]) -> list[list[Axis]]:
        found: list[list[Axis]] = []
        for axis in axes:
            if found and (stage, found[-1][-1], axis) in gaps:
                found[-1].append(axis)
            else:
                found.append([axis])
        return found

    # The last axis of a run takes over the whole of it, and the others become 0.
    kept = {d: list(itertools.accumulate(map(len, runs(d, d.axes)))) for d in stages}
    _reindex(stages, lambda x: Load(x.source, tuple(x.args[end - 1] for end in kept[x.source])))
    for stage in stages:
        values: dict[Axis, Expr] = {}
        merged: list[Axis] = []
        for run in runs(stage, stage.axes) + runs(stage, stage.over):
            axis = run[-1]
            if len(run) > 1:
                extent = index.product(a.extent for a in run)
                axis = Axis(axis.name, extent, axis.reduces, _free_serial(stage) - len(merged))
                values |= dict.fromkeys(run, index.ZERO) | {run[-1]: axis}
            merged.append(axis)
        _substitute(stage, values)
        stage.axes = tuple(axis for axis in merged if not axis.reduces)
        stage.over = tuple(axis for axis in merged if axis.reduces)
