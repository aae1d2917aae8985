"""One form for kernels that do the same work, so that they share a key and a good schedule.

Reshapes dissolve here: axes of extent 1 go, an axis that is read as `f // n, f % n` is split, and
neighbours that always travel together are merged. The order of elements in memory never changes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

from loopwright.compute_dag import Axis, Expr, Load, Sum
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.rewrite import substitute
from loopwright.graph.fusion.mutable_stages import MutableStage, replace_loads

Gap = tuple[MutableStage, Axis, Axis]  # between two neighbouring axes


def normalize(drafts: Sequence[MutableStage]) -> None:
    if any(axis.extent.hi <= 0 for draft in drafts for axis in draft.axes + draft.over):
        return
    _drop_unit_axes(drafts)
    for draft in drafts:
        while found := _find_split(draft):
            _split(draft, *found, drafts)
    _drop_unit_axes(drafts)
    while gaps := _closable_gaps(drafts):
        _merge(drafts, gaps)


def _reindex(drafts: Sequence[MutableStage], rule: Callable[[Load], Expr]) -> None:
    for draft in drafts:
        draft.rewrite(lambda term: replace_loads(term, rule))


def _substitute(draft: MutableStage, values: dict[Axis, Expr]) -> None:
    draft.rewrite(lambda term: substitute(term, values))


def _drop_unit_axes(drafts: Sequence[MutableStage]) -> None:
    units = {a: index.ZERO for d in drafts for a in d.axes + d.over if a.extent is index.ONE}
    if not units:
        return

    def read(load: Load) -> Expr:
        pairs = list(zip(load.args, load.source.axes, strict=True))
        value: Expr = Load(load.source, tuple(at for at, axis in pairs if axis not in units))
        for at, axis in pairs:
            value = scalar.checked(at, index.ONE, value) if axis in units and at.reads else value
        return value

    for draft in drafts:
        _substitute(draft, dict(units))
    _reindex(drafts, read)
    for draft in drafts:
        draft.axes = tuple(axis for axis in draft.axes if axis not in units)
        draft.over = tuple(axis for axis in draft.over if axis not in units)


def _find_split(draft: MutableStage) -> tuple[Axis, Expr, Expr] | None:
    """An axis that a read divides, with the two extents that it is the product of."""
    for load in draft.loads:
        if draft.over and load.source.term is None:
            continue  # an anchor's own way of reading an input is its author's choice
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
    draft: MutableStage, axis: Axis, outer: Expr, inner: Expr, drafts: Sequence[MutableStage]
) -> None:
    serial = _free_serial(draft)
    parts = [Axis(axis.name, e, axis.reduces, serial - i) for i, e in enumerate((outer, inner))]
    _substitute(draft, {axis: parts[0] * inner + parts[1]})
    axes = draft.over if axis.reduces else draft.axes
    place = next(i for i, other in enumerate(axes) if other is axis)
    axes = (*axes[:place], *parts, *axes[place + 1 :])
    if axis.reduces:
        draft.over = axes
        return
    draft.axes = axes

    def read(load: Load) -> Expr:
        if load.source is not draft:
            return load
        at = load.args[place]
        value = Load(draft, (*load.args[:place], at // inner, at % inner, *load.args[place + 1 :]))
        return scalar.checked(at, axis.extent, value) if at.reads else value

    _reindex(drafts, read)


def _free_serial(draft: MutableStage) -> int:
    """Unlike `Axis.fresh`, it is the same in every process."""
    return min(axis.serial for axis in draft.axes + draft.over) - 1


def _gaps(draft: MutableStage) -> list[Gap]:
    pairs = (*itertools.pairwise(draft.axes), *itertools.pairwise(draft.over))
    return [(draft, a, b) for a, b in pairs]


def _closable_gaps(drafts: Sequence[MutableStage]) -> set[Gap]:
    """A gap closes together with the gaps that it is read as, unless any of them must stay."""
    links: dict[Hashable, list[Gap]] = {}
    staying: list[Gap] = []
    for draft in drafts:
        own = _gaps(draft)
        by_axes = {(id(a), id(b)): (d, a, b) for d, a, b in own}
        loose = list(_loose_indices(draft))
        for load in draft.loads:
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
    closable = {gap for draft in drafts for gap in _gaps(draft)}
    while staying:
        if (gap := staying.pop()) in closable:
            closable.remove(gap)
            staying += links.get(gap, ())
    return closable


def _loose_indices(draft: MutableStage) -> Iterator[Expr]:
    """The expressions over axes that are not themselves the index of a read."""
    if draft.term is None:
        return
    if not draft.term.reads:
        yield draft.term
    for node in draft.term.walk():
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


def _merge(drafts: Sequence[MutableStage], gaps: set[Gap]) -> None:
    def runs(draft: MutableStage, axes: tuple[Axis, ...]) -> list[list[Axis]]:
        found: list[list[Axis]] = []
        for axis in axes:
            if found and (draft, found[-1][-1], axis) in gaps:
                found[-1].append(axis)
            else:
                found.append([axis])
        return found

    # The last axis of a run takes over the whole of it, and the others become 0.
    kept = {d: list(itertools.accumulate(map(len, runs(d, d.axes)))) for d in drafts}
    _reindex(drafts, lambda x: Load(x.source, tuple(x.args[end - 1] for end in kept[x.source])))
    for draft in drafts:
        values: dict[Axis, Expr] = {}
        merged: list[Axis] = []
        for run in runs(draft, draft.axes) + runs(draft, draft.over):
            axis = run[-1]
            if len(run) > 1:
                extent = index.product(a.extent for a in run)
                axis = Axis(axis.name, extent, axis.reduces, _free_serial(draft) - len(merged))
                values |= dict.fromkeys(run, index.ZERO) | {run[-1]: axis}
            merged.append(axis)
        _substitute(draft, values)
        draft.axes = tuple(axis for axis in merged if not axis.reduces)
        draft.over = tuple(axis for axis in merged if axis.reduces)
