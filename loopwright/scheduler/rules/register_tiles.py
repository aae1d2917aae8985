"""The register tile of a reduction: which axis the vectors run along, and how many are kept."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from loopwright.compute_dag import Axis, Load
from loopwright.compute_dag.access import long_axes
from loopwright.compute_dag.evaluate import guarded_nodes
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.loop_state.algorithms.rewrites import slides
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.steps.legality import MAX_TILE_WIDTH
from loopwright.scheduler.rules.context import TYPICAL_SIZE, RuleContext, ceil_div, is_dynamic
from loopwright.scheduler.rules.inlining import movable_dimension

SHORT = 7  # a reduce loop that is unrolled whole
_MAX_BODY = 96  # vector operations
_KEPT = 32  # the estimate is rough, so the search may choose far down its list
_STREAMS = 8  # rows that L1 and its prefetcher keep up with
_DISTANT = 1024  # bytes between the rows of an operand
_PAGE = 4096  # bytes
_IN_MEMORY = 24  # times L2: a larger operand is unlikely to wait in the last cache


class RegisterTile(NamedTuple):
    vector: Axis | None  # None: scalar code
    width: int  # in elements
    row: Axis | None
    rows: int

    def extent(self, axis: Axis) -> int:
        return self.width if axis is self.vector else self.rows if axis is self.row else 1


class _Ranked(NamedTuple):
    cycles: float
    tile: RegisterTile


def choose_tile(
    context: RuleContext, name: str, extents: Mapping[Axis, int], written: Axis | None
) -> RegisterTile:
    """`extents` is what one run of the stage covers, and `written` its contiguous axis."""
    definition, decide = context.definition(name), context.about(name)
    layouts = tuple(context.stage(s).layout for s in definition.reads if context.is_stage(s))
    key = ("tiles", definition, tuple(extents.values()), written, layouts)
    ranked = context.remember(key, lambda: _rank(context, definition, extents, written))
    if not ranked:
        return RegisterTile(None, 1, None, 1)
    best = next(iter(ranked.values()))[0].cycles
    close = [axes for axes, tiles in ranked.items() if tiles[0].cycles < 1.5 * best]
    tiles = ranked[decide("axes", "sketch", ranked, next(iter(ranked)), promising=close[:3])]
    lanes = context.lanes(definition)
    named = {f"{t.rows}x{ceil_div(t.width, lanes)}": t for _, t in tiles}
    default = next(iter(named))
    if sweeps(context, name, usual := named[default]):  # a cache line of each row at a time
        default = f"{usual.rows}x2"
        named[default] = usual._replace(width=2 * lanes)
    return named[decide("registers", "tile", named, default, promising=list(named)[:3])]


def sweeps(context: RuleContext, name: str, tile: RegisterTile) -> bool:
    """Whether to reduce a few rows of a large operand at a time, across a wide block.

    A tile that walked down all its distant rows would take a sliver of each page, which no
    prefetcher follows. Packing would cure that too, but not for an operand that is read once.
    """
    definition, vector = context.definition(name), tile.vector
    reducing, item = long_axes(definition.reduce_axes), ITEM_BYTES[definition.dtype]
    if vector is None or vector.reduces or len(reducing) != 1 or item < 4:
        return False
    if context.size(reducing[0].extent) < 64 or context.size(vector.extent) < 4 * tile.width:
        return False
    packed = context.constants() if context.access.is_contraction(name) else set()
    operands = [
        (context.elements(load.source.name) * item / context.target.l2_bytes, apart)
        for load in definition.loads
        if load.source.name not in packed
        and context.stride(load, vector) == 1
        and (apart := context.stride(load, reducing[0]) * item) >= _DISTANT
        and all(a in load.vars or a.extent.hi <= tile.extent(a) for a in definition.axes)
    ]
    caches, apart = max(operands, default=(0, 0))
    default = caches > _IN_MEMORY or apart % _PAGE == 0  # such rows also evict each other
    return caches > 1 and context.about(name).switch("sweep", "sketch", default, True)


def _rank(
    context: RuleContext, definition: Definition, extents: Mapping[Axis, int], written: Axis | None
) -> dict[str, list[_Ranked]]:
    """The best tiles for each pair of axes, by the pair's positions; best first."""
    places = {axis: place for place, axis in enumerate(definition.all_axes.values())}
    spatial = [a for a in long_axes(definition.axes) if extents[a] > 1 or is_dynamic(a)]
    found = {}
    for vector in (*spatial[::-1], *long_axes(definition.reduce_axes)):
        rows: list[Axis | None] = [axis for axis in spatial[::-1] if axis is not vector]
        for row in rows or [None]:
            label = f"{places[vector]}/{'' if row is None else places[row]}"
            found[label] = _TileRanker(
                context, definition, extents, vector, row, written
            ).best_tiles()
    ordered = sorted(found.items(), key=lambda item: item[1][0].cycles)
    return {label: t for label, t in ordered[:4] if t[0].cycles <= 2.5 * ordered[0][1][0].cycles}


def packable(context: RuleContext, definition: Definition, load: Load) -> bool:
    """Whether it is read unconditionally, and a packed copy would be no larger."""

    def check() -> bool:
        nodes = guarded_nodes(definition.term)
        if any(is_op(node, "checked") or (node is load and guards) for node, guards in nodes):
            return False
        alone = sum(x.vars == load.vars for x in definition.reads[load.source.name]) == 1
        return alone and not any(i.reads or slides(i) for i in load.args)

    return context.remember(("packable", definition, load), check)


def window_tap(definition: Definition, vector: Axis | None, along: Axis | None) -> Axis | None:
    """The short reduce axis that slides a load of vectors along an axis, as in x[i + tap]."""
    indices = [at for load in definition.loads if vector in load.vars for at in load.args]
    taps = [axis for axis in long_axes(definition.reduce_axes) if axis.extent.hi <= SHORT]
    return next((tap for tap in taps if any({tap, along} <= at.vars for at in indices)), None)


class _TileRanker:
    """Estimates, by the target's machine model, the cycles of each tile along two axes."""

    def __init__(
        self,
        context: RuleContext,
        definition: Definition,
        extents: Mapping[Axis, int],
        vector: Axis,
        row: Axis | None,
        written: Axis | None,
    ) -> None:
        self.context, self.definition, self.extents = context, definition, extents
        self.vector, self.row, self.machine = vector, row, context.target.machine
        self.lanes = context.lanes(definition)
        self.loads = definition.loads
        combining = 1 if definition.reduction == "sum" else 3
        self.operations = max(context.cost(definition), 1) * combining
        self.terms = math.prod(extents[axis] for axis in definition.reduce_axes)
        # The core overlaps tiles that are short enough to be in flight together.
        steps = self.terms / (self.lanes if vector.reduces else 1)
        self.latency = self.machine.latency / (1 if steps > 32 else 2)
        self.shares_panels = context.access.is_contraction(definition.name)
        self.row_tap = window_tap(definition, vector, row) if self.shares_panels else None
        self.penalty = 0.0  # cycles for each point, whatever the tile
        self.load_cycles = {load: self._load_cycles(load) for load in self.loads}
        if written is not None and vector is not written and not vector.reduces:
            self.penalty += self.machine.gather_cycles / self.terms

    def _load_cycles(self, load: Load) -> float:
        context, stride = self.context, self.context.stride(load, self.vector)
        if stride <= 1:
            return self.machine.load_cycles()
        can_pack = packable(context, self.definition, load) and not self.vector.reduces
        if can_pack and load.source.name in context.constants():
            return self.machine.load_cycles()
        if can_pack or movable_dimension(context, load, self.vector) is not None:
            touched = math.prod(context.size(a.extent) for a in self.extents if a in load.vars)
            touched = min(touched, context.elements(load.source.name))
            self.penalty += self.machine.gather_cycles * touched / context.points(self.definition)
            return self.machine.load_cycles()
        return self.machine.load_cycles(stride, self.lanes)

    def _most_rows(self) -> int:
        """Each possible height of the last tile gets its own code, so tall tiles are limited."""
        assert self.row is not None
        if not self.shares_panels:
            return 1 if self.vector.reduces or is_dynamic(self.row) else 4
        apart = [self.context.stride(x, self.row) * ITEM_BYTES[x.dtype] for x in self.loads]
        # Each row is a stream, and at such distances they all compete for the same sets of L1.
        if self.vector.reduces and any(d and d % _DISTANT == 0 for d in apart):
            return 6
        return 8 if is_dynamic(self.row) else 14

    def _held(self, rows: int, vectors: int) -> int:
        """The registers of the vectors that a later step of an unrolled window reads again."""
        if self.row_tap is not None and rows > 1:
            return rows * vectors
        tap = window_tap(self.definition, self.vector, self.vector)
        return (
            vectors if self.shares_panels and tap is not None and tap.extent.hi > self.lanes else 0
        )

    def _fitting(self) -> list[RegisterTile]:
        registers = self.context.target.vector_registers
        most_rows = 1 if self.row is None else int(min(self.row.extent.hi, self._most_rows()))
        if self.row is not None and not is_dynamic(self.row):
            most_rows = min(most_rows, self.extents[self.row])
        widest = int(min(self.vector.extent.hi, MAX_TILE_WIDTH))
        spare = 1 + is_op(self.definition.term, "dot_i16")
        found = []
        for vectors in range(1, min(ceil_div(widest, self.lanes), 8) + 1):
            for rows in range(1, most_rows + 1):
                sums, shared = rows * vectors, vectors if rows > 1 else 0
                needed = sums + shared + spare + self._held(rows, vectors)
                if needed <= registers and sums * self.operations <= _MAX_BODY:
                    found.append(RegisterTile(self.vector, vectors * self.lanes, self.row, rows))
        return found or [RegisterTile(self.vector, self.lanes, self.row, 1)]

    def best_tiles(self) -> list[_Ranked]:
        """First a tile that is good at typical sizes too, then the best at the tuned size."""
        aimed = {axis: self.extents[axis] for axis in (self.vector, self.row) if axis is not None}
        whole = {a for a, n in aimed.items() if is_dynamic(a) and n == self.context.size(a.extent)}
        typical = {a: max(n, TYPICAL_SIZE) if a in whole else n for a, n in aimed.items()}
        now = {tile: self._cycles(tile, aimed) for tile in self._fitting()}
        blended = {t: math.sqrt(now[t] * self._cycles(t, typical)) + self.penalty for t in now}
        best, *others = sorted(blended, key=blended.__getitem__)[:_KEPT]
        close = [tile for tile in others if blended[tile] <= 2 * blended[best]]
        kept = dict.fromkeys([best, min(now, key=now.__getitem__), *close])
        return [_Ranked(blended[tile], tile) for tile in kept]

    def _cycles(self, tile: RegisterTile, sizes: Mapping[Axis, int]) -> float:
        columns, height = sizes[self.vector], 1 if self.row is None else sizes[self.row]
        total = 0.0
        for rows, row_count in _pieces(height, tile.rows):
            for width, count in _pieces(columns, tile.width):
                total += row_count * count * self._step(rows, ceil_div(width, self.lanes))
        per_point = total / (columns * height)
        if self.vector.reduces:
            finishing = self.machine.horizontal_cycles + tile.width / self.lanes
        else:
            finishing = 1 / self.lanes + 8 / (tile.rows * min(tile.width, columns))
        return per_point + finishing / self.terms

    def _step(self, rows: int, vectors: int) -> float:
        loading = sum(
            cycles
            * (rows if self.row in load.vars else 1)
            * (vectors if self.vector in load.vars else 1)
            for load, cycles in self.load_cycles.items()
        )
        sums = rows * vectors
        # Elements that are put together from several loads take the arithmetic units too.
        plain = self.machine.load_cycles()
        shuffling = vectors * sum(cycles - plain for cycles in self.load_cycles.values())
        arithmetic = self.machine.arithmetic_cycles(sums * self.operations)
        slowest = max(arithmetic + shuffling, loading, self.latency)
        if self.shares_panels:
            slowest = max(slowest, vectors * self.machine.l2_load_cycles)
            slowest += (vectors + max(rows - _STREAMS, 0)) * self.machine.stream_cycles
        # Fewer loads and more sums in flight leave slack for everything that the model ignores.
        return slowest + 0.12 * loading + 0.3 + 0.5 * (rows > 1 and sums < 10)


def _pieces(extent: int, tile: int) -> list[tuple[int, int]]:
    """(size, count) of the whole tiles and of the short one."""
    return [pair for pair in ((tile, extent // tile), (extent % tile, 1)) if all(pair)]
