"""One stage's loops, with register tiles and a version of each for every shape of tail.

The test for a tail is hoisted out of the loops that it would slow down: a tile that is short by
some rows gets code for exactly those rows, and only a tile's last vector is ever masked.
"""

import math
from collections.abc import Callable, Set
from typing import NamedTuple

import numpy as np

from loopwright.compute_dag import Axis, Const, Expr, Load, Op
from loopwright.compute_dag.evaluate import evaluate_expr
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.loop_state.bounds import BoundLoop
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.loops import Loop, LoopKind
from loopwright.loop_state.steps.legality import MAX_TILE_WIDTH
from loopwright.lowering import summation, tails
from loopwright.lowering.ir import Allocate, Block, Buffer, For, Store, guarded
from loopwright.lowering.summation import Blocking, add_to, assign
from loopwright.lowering.vectorize import lanes_for
from loopwright.target import Target

_MAX_VERSIONS = 16  # of one register tile
_MAX_ENUMERATED = 1 << 16  # points tried to find the extents that a loop can have

Extents = dict[int, Expr]  # by the loop's place; the extents that a version has fixed


class LoopNest(NamedTuple):
    loops: tuple[BoundLoop, ...]
    enter: Callable[[int, Block], Block]  # adds what else happens in the loop at that place
    attached_until: int  # no other stage is computed in the loops from this place on


def plain_nest(nest: LoopNest, store: Store) -> Block:
    return _loops(nest, list(range(len(nest.loops))), {}, (store,))


def _is_flat(bound: BoundLoop) -> bool:
    """Whether the loop becomes straight-line code."""
    if bound.var is None or bound.loop.kind is LoopKind.UNROLLED:
        return True
    return bound.loop.kind is LoopKind.VECTOR and bound.var.extent.hi <= MAX_TILE_WIDTH


def _loops(nest: LoopNest, places: list[int], extents: Extents, body: Block) -> Block:
    """The loops at these places, around the body. The straight-line ones get a full version."""
    cut = len(places)
    while cut and places[cut - 1] >= nest.attached_until and _is_flat(nest.loops[places[cut - 1]]):
        cut -= 1
    flat = places[cut:]
    inner = _versions(nest, flat, extents, lambda chosen: _wrap(nest, flat, chosen, body), 2)
    return _wrap(nest, places[:cut], extents, inner)


def _wrap(nest: LoopNest, places: list[int], extents: Extents, body: Block) -> Block:
    for place in reversed(places):
        loop, var, extent, guard = nest.loops[place]
        body = guarded(guard, nest.enter(place, body))
        if var is not None:
            extent = extents.get(place, extent)
            unrolled_sum = loop.kind is LoopKind.UNROLLED and loop.reduces
            rolled = unrolled_sum and not isinstance(extent, Const)
            body = (For(var, extent, body, LoopKind.SERIAL if rolled else loop.kind),)
    return body


def _versions(
    nest: LoopNest,
    places: list[int],
    extents: Extents,
    build: Callable[[Extents], Block],
    most: int,
) -> Block:
    """Branch on the extents of these loops, to at most about `most` versions with known extents."""
    own = {nest.loops[place].var for place in range(min(places, default=0), len(nest.loops))}
    for place in reversed(places):
        loop, var, extent, _ = nest.loops[place]
        if var is None or place in extents or isinstance(extent, Const) or extent.vars & own:
            continue
        full = int(var.extent.hi)
        values, complete = _possible_extents(extent, full)
        if len(values) > (most if loop.kind is LoopKind.UNROLLED else min(most, 2)):
            values, complete = [full], False
            last: Expr | None = extent
        else:
            last = Const(values.pop()) if complete and values else None
        rest = max(most // (len(values) + (last is not None) or 1), 1)
        block = (
            () if last is None else _versions(nest, places, extents | {place: last}, build, rest)
        )
        for value in reversed(values):
            version = _versions(nest, places, extents | {place: Const(value)}, build, rest)
            block = guarded(extent == value, version, block)
        return block
    return build(extents)


def _possible_extents(extent: Expr, full: int) -> tuple[list[int], bool]:
    """The positive values that an extent can take, largest first, and whether it takes no other."""
    axes = [v for v in extent.vars if isinstance(v, Axis) and isinstance(v.extent, Const)]
    shape = [int(axis.hi) + 1 for axis in axes]
    if len(axes) < len(extent.vars) or math.prod(shape) > _MAX_ENUMERATED:
        return list(range(full, 0, -1)), extent.lo > 0
    grid = dict(zip(axes, np.indices(shape, sparse=True), strict=True))
    found = sorted(set(evaluate_expr(extent, grid).ravel().tolist()), reverse=True)
    return [value for value in found if value > 0], found[-1] > 0


def reduction_nest(
    nest: LoopNest, store: Store, definition: Definition, padded: Set[Buffer], target: Target
) -> Block:
    """The innermost reduce loops, and the flat loops in them, accumulate in registers.

    Reduce loops further out add each such partial result into memory; the first one overwrites.
    """
    assert definition.reduction is not None
    loops, start = nest.loops, len(nest.loops)
    while start > nest.attached_until and (
        loops[start - 1].loop.reduces or _is_flat(loops[start - 1])
    ):
        start -= 1
    while start < len(loops) and not (loops[start].loop.reduces and loops[start].var is not None):
        start += 1
    outer = [b.var for b in loops[:start] if b.loop.reduces and b.var is not None]
    result = Load(store.buffer, store.indices)
    partials = _PartialResults(nest, outer, definition, result) if outer else None

    def commit(value: Expr) -> Store:
        return assign(result, value) if partials is None else partials.combine(value)

    if start == len(loops):
        block = plain_nest(nest, commit(store.value))
    else:
        tile = _RegisterTileBuilder(nest, start, definition, store.value, commit, padded, target)
        block = _wrap(nest, list(range(start)), {}, tile.build())
    if partials is None:
        return block
    spatial = [place for place, bound in enumerate(loops) if not bound.loop.reduces]
    nothing = scalar.identity_of(definition.reduction, result.dtype)
    fill = _wrap(_bare(nest), spatial, {}, (assign(result, nothing),))
    has_terms = scalar.all_of([a.extent > 0 for a in definition.reduce_axes])
    return guarded(has_terms, partials.completed(block), fill)


class _PartialResults:
    """What the reduce loops outside the register tile, `outer`, accumulate in memory."""

    def __init__(
        self, nest: LoopNest, outer: list[Axis], definition: Definition, result: Load
    ) -> None:
        self.nest, self.outer, self.definition, self.result = nest, outer, definition, result
        # float16 is rounded once, so its partial results need a wider place than the result's.
        self.running = self._scratch("running", "float32") if result.dtype == "float16" else result

    def _inside(self, var: Axis) -> list[int]:
        """The places of the spatial loops inside a reduce loop."""
        loops = self.nest.loops
        start = next(place for place, bound in enumerate(loops) if bound.var is var)
        return [place for place in range(start, len(loops)) if not loops[place].loop.reduces]

    def _scratch(self, purpose: str, dtype: str) -> Load:
        """An element of a new buffer, which holds all that is accumulated at one time."""
        loops = [self.nest.loops[place] for place in self._inside(self.outer[0])]
        at = tuple(bound.var for bound in loops if bound.var is not None)
        shape = tuple(index.as_extent(var.extent) for var in at)
        return Buffer(f"{self.definition.name}.{purpose}", dtype, shape)[at]

    def _each(self, var: Axis, store: Store) -> Block:
        """The store, for each element that a reduce loop accumulates."""
        plain = tuple(
            b if b.loop.kind is LoopKind.VECTOR else b._replace(loop=Loop(*b.loop[:2]))
            for b in self.nest.loops
        )
        return _wrap(_bare(self.nest)._replace(loops=plain), self._inside(var), {}, (store,))

    def combine(self, value: Expr) -> Store:
        first = scalar.all_of([var == 0 for var in self.outer])
        nothing = scalar.identity_of(str(self.definition.reduction), self.running.dtype)
        before = scalar.where(first, nothing, self.running)
        value = value.astype(self.running.dtype)
        return assign(self.running, _combine(self.definition, before, value))

    def completed(self, block: Block) -> Block:
        """The block, which calls `combine`, with whatever it takes to arrive at the result."""
        top, running = self.outer[0], self.running

        def whole(loop: For) -> Block:
            if running is self.result:
                return self._in_blocks(loop)
            rounding = self._each(top, assign(self.result, running))
            return (Allocate(running.source, self._in_blocks(loop) + rounding),)

        return summation.around_loop(block, top, whole)

    def _in_blocks(self, loop: For) -> Block:
        if (blocking := Blocking.of(self.definition, self.outer, summation.PLAIN)) is None:
            return (loop,)
        top, running, totals = self.outer[0], self.running, self._scratch("totals", "float64")
        stores = add_to(totals, running), assign(running, 0)
        flush = tuple(stmt for store in stores for stmt in self._each(blocking.var, store))
        start = guarded(blocking.is_long, self._each(top, assign(totals, 0)))
        finish = guarded(blocking.is_long, self._each(top, assign(running, totals)))
        return (Allocate(totals.source, start + blocking.apply((loop,), flush) + finish),)


def _bare(nest: LoopNest) -> LoopNest:
    return nest._replace(enter=lambda place, body: body)


def _combine(definition: Definition, total: Expr, term: Expr) -> Expr:
    if definition.reduction == "sum" and isinstance(term, Op) and term.dtype == total.dtype:
        if term.op == "mul" and term.dtype in ("float32", "float64"):
            return Op("fma", (*term.args, total), term.dtype)
        if term.op.startswith("dot_") and len(term.args) == 2:
            return Op(term.op, (*term.args, total), term.dtype)
    return scalar.apply(scalar.COMBINERS[str(definition.reduction)], total, term)


class _RegisterTileBuilder:
    def __init__(
        self,
        nest: LoopNest,
        start: int,
        definition: Definition,
        term: Expr,
        commit: Callable[[Expr], Store],
        padded: Set[Buffer],
        target: Target,
    ) -> None:
        self.nest, self.definition, self.term, self.commit = nest, definition, term, commit
        self.places = list(range(start, len(nest.loops)))
        real = {p: var for p in self.places if (var := nest.loops[p].var) is not None}
        self.spatial = [p for p in real if not nest.loops[p].loop.reduces]
        self.vector = next((p for p in real if nest.loops[p].loop.kind is LoopKind.VECTOR), None)
        self.rows = {p: real[p] for p in self.spatial if p != self.vector}
        self.indices: tuple[Axis, ...] = tuple(self.rows.values())
        shape = [int(var.extent.hi) for var in self.indices]
        self.overruns = False
        if self.vector is not None:
            lane = real[self.vector]
            self.lanes = lanes_for(term.dtype, lane, target)
            self.indices += (lane,)
            shape.append(self._whole_vectors(max(int(lane.extent.hi), 1)))
            plain = self.vector in self.spatial and nest.loops[self.vector].guard is scalar.TRUE
            self.overruns = plain and _can_overrun(term, lane, padded)
        dtype = "float32" if term.dtype == "float16" else term.dtype
        self.sums = Buffer(f"{definition.name}.tile", dtype, tuple(shape))
        adding = [var for p, var in real.items() if p not in self.spatial and p != self.vector]
        self.blocking = Blocking.of(definition, adding, summation.limits_for(definition))

    def _whole_vectors(self, count: int) -> int:
        return -(-count // self.lanes) * self.lanes

    def build(self) -> Block:
        varying = list(self.spatial)
        if self.overruns and self.vector is not None:
            _, var, extent, _ = self.nest.loops[self.vector]
            if var is not None and len(_possible_extents(extent, int(var.extent.hi))[0]) > 2:
                varying.remove(self.vector)  # the padding lets one version serve every width
        if (tall := next(filter(self._has_many_tails, self.rows), None)) is None:
            return _versions(self.nest, varying, {}, self._version, _MAX_VERSIONS)

        def with_rows(count: int) -> Block:
            most = _MAX_VERSIONS // (tails.PIECE_ROWS + 1)
            return _versions(self.nest, varying, {tall: Const(count)}, self._version, most)

        row, extent = self.rows[tall], self.nest.loops[tall].extent
        full = int(row.extent.hi)
        return guarded(extent == full, with_rows(full), tails.in_pieces(row, extent, with_rows))

    def _has_many_tails(self, place: int) -> bool:
        loop, _, extent, _ = self.nest.loops[place]
        own = {self.nest.loops[inner].var for inner in self.places}
        if loop.kind is not LoopKind.UNROLLED or extent.vars & own:
            return False
        heights, _ = _possible_extents(extent, int(self.rows[place].extent.hi))
        return len(heights) > tails.MAX_EXACT_ROWS

    def _version(self, extents: Extents) -> Block:
        own = Load(self.sums, self.indices)
        update = Store(self.sums, self.indices, _combine(self.definition, own, self.term))
        summing, result = dict(extents), own.astype(own.dtype)
        if self.overruns and self.vector is not None:
            width, most = extents.get(self.vector), int(self.indices[-1].extent.hi)
            known = self._whole_vectors(width.value) if isinstance(width, Const) else most
            summing[self.vector] = Const(min(known, most))
        if self.vector is not None and self.vector not in self.spatial:
            row = Load(self.sums, (*self.indices[:-1], index.ZERO))
            op = scalar.COMBINERS[str(self.definition.reduction)]
            result = Op(f"across_{op}", (row, index.as_index(self.sums.shape[-1])), own.dtype)
        element, over_tile = self._whole_tile(extents)
        adding = _loops(self.nest, self.places, summing, (update,))
        if self.blocking is not None:
            adding = summation.in_register_blocks(adding, self.blocking, element, over_tile)
        nothing = scalar.identity_of(str(self.definition.reduction), self.sums.dtype)
        body = (
            *over_tile(assign(element, nothing)),
            *adding,
            *_loops(_bare(self.nest), self.spatial, extents, (self.commit(result),)),
        )
        spare = self.vector in self.spatial
        return (Allocate(self.sums, body, in_registers=True, spare_lanes=spare),)

    def _whole_tile(self, extents: Extents) -> tuple[Load, Callable[[Store], Block]]:
        """An element of the tile, and the loops that take it over whole vectors of every row."""
        indices = self.indices
        if self.vector is not None:
            indices = (*indices[:-1], Axis("lane", self.sums.shape[-1], serial=-1))

        def over_tile(store: Store) -> Block:
            block: Block = (store,)
            if self.vector is not None:
                block = (For(indices[-1], indices[-1].extent, block, LoopKind.VECTOR),)
            for place, var in reversed(self.rows.items()):
                count = extents.get(place)
                rows = count if isinstance(count, Const) else Const(var.extent.hi)
                block = (For(var, rows, block, LoopKind.UNROLLED),)
            return block

        return Load(self.sums, indices), over_tile


def _can_overrun(term: Expr, lane: Axis, padded: Set[Buffer]) -> bool:
    """Whether the lanes past a short tile's end can be computed too, and then thrown away."""
    for node in term.walk():
        if is_op(node, "checked"):
            return False
        if isinstance(node, Load) and lane in node.vars:
            pairs = zip(node.args, node.source.shape, strict=True)
            fits = all(
                index.surely_le(i + 1, index.as_index(n)) for i, n in pairs if lane in i.vars
            )
            if node.source not in padded or not fits or not isinstance(lane.extent, Const):
                return False
    return True
