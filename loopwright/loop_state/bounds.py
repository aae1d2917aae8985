"""Bounds inference: the region of each stage that is computed, and the extents of its loops."""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from loopwright.compute_dag import Axis, Const, Expr, Var
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.rewrite import substitute
from loopwright.loop_state.iteration import Limit, axis_values, spans_of, swept_values
from loopwright.loop_state.loops import Loop
from loopwright.loop_state.stage import Stage, Stages, enclosing, readers_of
from loopwright.loop_state.windows import union, window_of


class Region(NamedTuple):
    """Along one axis: `length` elements from `start` on, in a buffer that has room for `size`."""

    start: Expr
    length: Expr
    size: Expr


class BoundLoop(NamedTuple):
    loop: Loop
    var: Axis | None  # None for a loop of one iteration, which needs no variable
    extent: Expr  # at most var.extent
    guard: Expr  # an iteration runs only if this holds


@dataclass(frozen=True, eq=False)
class BoundStage:
    stage: Stage
    regions: tuple[Region, ...]
    guard: Expr  # the stage runs only if this holds
    loops: tuple[BoundLoop, ...]
    values: dict[Axis, Expr]  # each of the definition's axes, in terms of loop variables
    spans: dict[str, Expr]

    def values_beyond(self, fixed: set[Var]) -> dict[Axis, Expr]:
        """`values`, in a form that shows their range while the loops that are not fixed run."""
        leaves = {b.loop.name: index.ZERO if b.var is None else b.var for b in self.loops}
        moving = {b.loop.name for b in self.loops if b.var not in fixed}
        local = swept_values(self.stage, self.spans, leaves, moving)
        return _absolute(self.stage, self.regions, local)


def _absolute(
    stage: Stage, regions: tuple[Region, ...], local: dict[str, Expr]
) -> dict[Axis, Expr]:
    definition = stage.definition
    pairs = zip(definition.axes, regions, strict=True)
    values = {axis: region.start + local[axis.name] for axis, region in pairs}
    return values | {axis: local[axis.name] for axis in definition.reduce_axes}


def infer_bounds(stages: Stages) -> dict[str, BoundStage]:
    """Consumers come first, since what they read is what their producers must compute."""
    bound: dict[str, BoundStage] = {}
    for serial, stage in reversed(list(enumerate(stages.values(), 1))):
        bound[stage.name] = _bind(stage, _regions(stage, stages, bound), serial)
    return {name: bound[name] for name in stages}


def _regions(stage: Stage, stages: Stages, bound: dict[str, BoundStage]) -> tuple[Region, ...]:
    whole = tuple(Region(index.ZERO, axis.extent, axis.extent) for axis in stage.definition.axes)
    readers = [bound[reader.name] for reader in readers_of(stages, stage.name)]
    if stage.attach_point is None or not readers:
        return whole
    fixed: set[Var] = {
        loop.var
        for attach_point in enclosing(stages, stage)
        for loop in bound[attach_point.stage].loops[
            : stages[attach_point.stage].place_of(attach_point.loop) + 1
        ]
        if loop.var is not None
    }
    reads = [
        (load, values)
        for reader in readers
        for values in [reader.values_beyond(fixed)]
        for load in reader.stage.definition.reads[stage.name]
    ]
    regions = []
    for place, everything in enumerate(whole):
        positions = dict.fromkeys(substitute(load.args[place], values) for load, values in reads)
        window = reduce(union, [window_of(position, fixed) for position in positions])
        if window is None or _covers(window.start, window.reach + 1, everything.size):
            regions.append(everything)
            continue
        start, size = scalar.apply("max", window.start, 0), scalar.apply("max", window.reach + 1, 0)
        regions.append(Region(start, scalar.apply("min", size, everything.size - start), size))
    return tuple(regions)


def _covers(start: Expr, size: Expr, extent: Expr) -> bool:
    stays = not any(isinstance(var, Axis) for var in start.vars)
    return index.surely_le(extent, size) or (stays and not isinstance(size, Const))


def _bind(stage: Stage, regions: tuple[Region, ...], serial: int) -> BoundStage:
    definition = stage.definition
    sizes = {axis.name: axis.extent for axis in definition.reduce_axes}
    sizes |= {axis.name: r.size for axis, r in zip(definition.axes, regions, strict=True)}
    spans = spans_of(stage, sizes)
    prefix = "" if stage.attach_point is None else f"{stage.name}."
    variables = [
        None
        if (span := spans[loop.name]) is index.ONE
        else Axis(prefix + loop.name, span, loop.reduces, serial)
        for loop in stage.loops
    ]
    leaves = {
        loop.name: index.ZERO if var is None else var
        for loop, var in zip(stage.loops, variables, strict=True)
    }
    local, limits = axis_values(stage, spans, leaves)
    for axis, region in zip(definition.axes, regions, strict=True):
        if region.length is not region.size:
            limits.append((local[axis.name], region.length))
    own = {var for var in variables if var is not None}
    guard = scalar.all_of([value < limit for value, limit in limits if value.vars.isdisjoint(own)])
    loops = []
    for loop, var in zip(stage.loops, variables, strict=True):
        if var is None:
            loops.append(BoundLoop(loop, None, index.ONE, scalar.TRUE))
        else:
            own.discard(var)
            loops.append(BoundLoop(loop, var, *_cut(var, own, limits)))
    return BoundStage(stage, regions, guard, tuple(loops), _absolute(stage, regions, local), spans)


def _cut(var: Axis, inner: set[Axis], limits: list[Limit]) -> tuple[Expr, Expr]:
    """The loop's extent and guard.

    A limit is exact at the innermost loop that it mentions. Further out, it is applied without the
    terms of inner loops, which are never negative.
    """
    extent = var.extent
    guard: Expr = scalar.TRUE
    for value, limit in limits:
        if var not in value.vars:
            continue
        terms, constant = index.terms_of(value)
        settled = {term: c for term, c in terms.items() if term.vars.isdisjoint(inner)}
        if any(c < 0 or term.lo < 0 for term, c in terms.items() if term not in settled):
            continue
        least = index.linear(settled, constant)
        match index.split_by(least, var):
            case (Const() as stride, rest) if stride.value > 0:
                extent = scalar.apply("min", extent, index.ceildiv(limit - rest, stride))
            case _ if var in least.vars:
                guard = guard & (least < limit)
    return extent, guard
