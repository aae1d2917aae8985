"""A schedule's loops and accesses in plain numbers, for given sizes: what features are made from.

These are quick estimates. They ignore alignment and overlap between tiles; `bounds` is exact.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from loopwright.compute_dag import Axis, Const, Expr, Extent, Sum
from loopwright.compute_dag.dag import count_operations
from loopwright.compute_dag.evaluate import size_of
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.scalar import COSTLY
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.loops import LoopKind, Split
from loopwright.loop_state.stage import AttachPoint, Stage, Stages, readers_of
from loopwright.loop_state.state import LoopState
from loopwright.loop_state.steps.legality import runs_in_parallel

Coverage = tuple[int, ...]  # how much of each of a stage's axes is covered: spatial, then reduce
Sizes = tuple[tuple[str, int], ...]


class Dimension(NamedTuple):
    """How one index of an access moves."""

    extent: int
    # (axis, elements moved by one step along it on average, the steps from one move to the next)
    rates: tuple[tuple[int, float, int], ...]
    spread: int  # between the constant offsets of several reads


class Access(NamedTuple):
    source: str
    item_bytes: int
    dimensions: tuple[Dimension, ...]  # in the order of the source's axes

    def box(self, tile: Coverage) -> list[int]:
        """How much of each axis of the source a tile touches."""
        box = []
        for extent, rates, spread in self.dimensions:
            reach = 1.0 + spread
            for axis, rate, period in rates:
                reach += rate * period * ((tile[axis] - 1) // period)
            box.append(extent if reach > extent else int(reach))
        return box

    def footprint(self, tile: Coverage) -> int:
        """In bytes."""
        return math.prod(self.box(tile)) * self.item_bytes


class Work(NamedTuple):
    """What one point of a stage does."""

    extents: Coverage
    write: Access
    reads: tuple[Access, ...]
    operations: int
    costly_calls: int
    branches: int


class ResolvedLoop(NamedTuple):
    name: str
    extent: int
    kind: LoopKind
    reduces: bool
    axis: int  # the axis that it walks; the innermost, for a fused loop
    tile: Coverage  # what all the iterations of this loop cover


class ResolvedStage(NamedTuple):
    stage: Stage
    work: Work
    loops: tuple[ResolvedLoop, ...]
    region: Coverage  # what one run of the stage covers
    runs: int  # how often the loops around its attach point run it
    in_parallel: bool  # whether one of those loops is parallel
    precomputed: bool  # it runs when the kernel is built, and costs nothing later


def resolve(schedule: LoopState, sizes: Mapping[str, int]) -> dict[str, ResolvedStage]:
    """Every stage, producers first."""
    stages, frozen = schedule._stages, tuple(sorted(sizes.items()))
    precomputed = schedule._precomputed()
    done: dict[str, ResolvedStage] = {}
    for name in reversed(stages):
        stage = stages[name]
        shapes = tuple([schedule._shape_of(source) for source in stage.definition.reads])
        work = _work(stage.definition, shapes, frozen)
        region, runs = work.extents, 1
        if (attach_point := stage.attach_point) is not None:
            region = _needed(stage, work, attach_point, stages, done)
            consumer = done[attach_point.stage]
            around = consumer.loops[: consumer.stage.place_of(attach_point.loop) + 1]
            runs = consumer.runs * math.prod([loop.extent for loop in around])
        parallel = attach_point is not None and runs_in_parallel(stages, stage)
        loops = _loops(stage, region)
        done[name] = ResolvedStage(stage, work, loops, region, runs, parallel, name in precomputed)
    return {name: done[name] for name in stages}


def _needed(
    stage: Stage,
    work: Work,
    attach_point: AttachPoint,
    stages: Stages,
    done: dict[str, ResolvedStage],
) -> Coverage:
    """How much of a stage is read during one iteration of the attach point's loop."""
    rank = len(stage.definition.axes)
    box = [1] * rank
    for reader in readers_of(stages, stage.name):
        theirs = done[reader.name]
        if reader.name == attach_point.stage:
            inside = reader.place_of(attach_point.loop) + 1
            ones = (1,) * len(theirs.region)
            tile = theirs.loops[inside].tile if inside < len(theirs.loops) else ones
        elif reader.attach_point == attach_point:
            tile = theirs.region
        else:
            tile = _needed(reader, theirs.work, attach_point, stages, done)
        access = next(read for read in theirs.work.reads if read.source == stage.name)
        box = list(map(max, box, access.box(tile)))
    return (*box, *work.extents[rank:])


def _loops(stage: Stage, region: Coverage) -> tuple[ResolvedLoop, ...]:
    # Each loop is a list of (axis, extent) parts, outermost first; only fused loops have several.
    parts = {name: [(axis, region[axis])] for axis, name in enumerate(stage.definition.all_axes)}
    for relation in stage.relations:
        if isinstance(relation, Split):
            outer, inner, left = list(parts[relation.parent]), [], relation.factor
            for place in range(len(outer) - 1, -1, -1):
                axis, extent = outer[place]
                taken = max(min(extent, left), 1)
                inner.append((axis, taken))
                outer[place], left = (axis, -(-extent // taken)), -(-left // taken)
            parts[relation.outer], parts[relation.inner] = outer, inner[::-1]
        else:
            parts[relation.fused] = parts[relation.outer] + parts[relation.inner]
    covered = [1] * len(region)
    loops = []
    for name, reduces, kind in reversed(stage.loops):
        total = 1
        for axis, extent in parts[name]:
            total *= extent
            covered[axis] = min(covered[axis] * extent, region[axis])
        loops.append(ResolvedLoop(name, total, kind, reduces, parts[name][-1][0], tuple(covered)))
    return tuple(loops[::-1])


@lru_cache(4096)
def _work(definition: Definition, shapes: tuple[tuple[Extent, ...], ...], frozen: Sizes) -> Work:
    sizes = dict(frozen)
    places = {axis: place for place, axis in enumerate(definition.all_axes.values())}
    extents = tuple(max(size_of(axis.extent, sizes), 0) for axis in places)
    written = [Dimension(extents[i], ((i, 1.0, 1),), 0) for i in range(len(definition.axes))]
    reads = []
    for (source, loads), shape in zip(definition.reads.items(), shapes, strict=True):
        dimensions = tuple(
            _dimension([load.args[i] for load in loads], size_of(extent, sizes), places, sizes)
            for i, extent in enumerate(shape)
        )
        reads.append(Access(source, ITEM_BYTES[loads[0].dtype], dimensions))
    nodes = list(definition.term.walk())
    return Work(
        extents,
        Access(definition.name, ITEM_BYTES[definition.dtype], tuple(written)),
        tuple(reads),
        count_operations(definition.term) + (definition.reduction is not None),
        sum(is_op(node, *COSTLY) for node in nodes),
        sum(is_op(node, "where", "checked") for node in nodes),
    )


def _dimension(
    positions: list[Expr], extent: int, places: dict[Axis, int], sizes: dict[str, int]
) -> Dimension:
    rates: dict[Axis, float] = {}
    for position in positions:
        for axis, rate in rates_of(position, sizes).items():
            rates[axis] = max(rates.get(axis, 0), rate)
    offsets = [
        p.constant if isinstance(p, Sum) else p.value if isinstance(p, Const) else 0
        for p in positions
    ]
    moves = tuple((places[axis], rate, _period(positions, axis)) for axis, rate in rates.items())
    return Dimension(extent, moves, max(offsets) - min(offsets))


def _period(positions: list[Expr], axis: Axis) -> int:
    """For how many steps along an axis the indices stand still, as in `axis // 4 * 14`."""
    users = [n for p in positions for n in p.walk() if any(arg is axis for arg in n.args)]
    divisors = [n.args[1] if is_op(n, "floordiv") else None for n in users]
    bare = any(position is axis for position in positions)
    steps = [d.value if isinstance(d, Const) and d.value > 0 else 1 for d in divisors]
    return 1 if bare else math.gcd(*steps)


def rates_of(e: Expr, sizes: Mapping[str, int]) -> dict[Axis, float]:
    """How far, on average, an index moves for one step along each axis."""
    axes = [var for var in e.vars if isinstance(var, Axis)]
    if isinstance(e, Axis) or not axes:
        return dict.fromkeys(axes, 1.0)
    scales: list[float] = [1.0] * len(e.args)
    known = [not arg.reads and not any(isinstance(v, Axis) for v in arg.vars) for arg in e.args]
    if isinstance(e, Sum):
        scales = [abs(c) for c in e.coefficients]
    elif is_op(e, "floordiv") and known[1]:
        scales[0] = 1 / max(size_of(e.args[1], sizes), 1)
    elif is_op(e, "product"):
        fixed = [size_of(arg, sizes) for arg, plain in zip(e.args, known, strict=True) if plain]
        scales = [abs(math.prod(fixed))] * len(e.args)
    rates: dict[Axis, float] = {}
    for arg, scale in zip(e.args, scales, strict=True):
        for axis, rate in rates_of(arg, sizes).items():
            rates[axis] = rates.get(axis, 0) + rate * scale
    return rates
