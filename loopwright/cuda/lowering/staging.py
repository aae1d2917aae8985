"""Tiles of operands in shared memory: their layout, their cooperative loads, double buffering."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from loopwright.compute_dag import Axis, Expr, Sum
from loopwright.compute_dag.evaluate import evaluate_expr
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.compute_dag.expr.rewrite import substitute, transform
from loopwright.cuda.launch_plan import TILE_PADDING, SharedTile, span
from loopwright.cuda.lowering import abi
from loopwright.cuda.lowering.loops import Level, nest, vector_or_zero
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering.ir import Allocate, Barrier, Block, Buffer, For, Store, guarded

_SOME_SIZE = 64  # stands for any run-time size when strides are compared
_MAX_UNROLLED_ROUNDS = 16


class StagedOperand:
    """`value` is the operand in terms of loop variables, and is valid within `limits`.

    A tile is a matrix whose rows are the reduce loops, so that a thread reads the operands of one
    step of its register tile as vectors. The block loads it in the source's order instead.
    """

    def __init__(
        self,
        name: str,
        tile: SharedTile,
        value: Expr,
        limits: Sequence[Expr],
        thread: Axis,
        copies: int,
    ) -> None:
        self._value, self._limits = value.astype(tile.dtype), limits
        groups = sorted(tile.groups, key=lambda group: -_stride(value, group[-1]))
        reducing = [group for group in tile.groups if group[0].reduces]
        self._rows = [var for group in reducing or groups[-1:] for var in group]
        self._columns = [var for group in tile.groups for var in group if var not in {*self._rows}]
        rows, columns = _points(self._rows), _points(self._columns)
        if columns >= 16 and groups[-1][-1] in {*self._rows}:
            columns += TILE_PADDING if reducing else 1  # a column then falls into many banks
        self.buffer = Buffer(name, tile.dtype, (copies, rows, columns))

        threads, width = span(thread), 1
        if groups and _stride(value, groups[-1][-1]) == 1:
            width = math.gcd(_points(groups[-1]), min(abi.ALIGNMENT // ITEM_BYTES[tile.dtype], 4))
        self._lane = Axis(f"{name}.lane", width)
        self._round = Axis(f"{name}.round", -(-tile.elements // (threads * width)))
        vector = self._round * threads + thread
        self._exists = vector < tile.elements // width
        positions = index.unflatten(vector * width + self._lane, map(_points, groups))
        self._loaded: dict[Expr, Expr] = {
            var: part
            for group, position in zip(groups, positions, strict=True)
            for var, part in zip(group, index.unflatten(position, map(span, group)), strict=True)
        }
        self.fetched = Buffer(f"{name}.next", tile.dtype, (span(self._round), width))

    def element(self, copy: Expr) -> Expr:
        """The operand, read from the tile."""
        parts = (self._rows, self._columns)
        return self.buffer[(copy, *(index.flat_offset(part, map(span, part)) for part in parts))]

    def fetch(self, at: Mapping[Expr, Expr]) -> Block:
        """This thread's share of the tile, into registers. Beyond the limits it is zero."""
        value, *limits = (_placed(e, {**self._loaded, **at}) for e in (self._value, *self._limits))
        store = Store(self.fetched, (self._round, self._lane), value)
        return nest(
            [self._rounds()], [], vector_or_zero(self._lane, [self._exists, *limits], store)
        )

    def publish(self, copy: Expr) -> Block:
        place = tuple(_placed(position, self._loaded) for position in self.element(copy).args)
        store = Store(self.buffer, place, self.fetched[self._round, self._lane])
        return nest([self._rounds(), Level(self._lane, LoopKind.VECTOR)], [self._exists], (store,))

    def _rounds(self) -> Level:
        few = span(self._round) <= _MAX_UNROLLED_ROUNDS
        return Level(self._round, LoopKind.UNROLLED if few else LoopKind.SERIAL)


def allocated(tiles: Sequence[StagedOperand], body: Block) -> Block:
    for tile in tiles:
        body = (
            Allocate(tile.buffer, (Allocate(tile.fetched, body, in_registers=True),), shared=True),
        )
    return body


def single_buffered(tiles: Sequence[StagedOperand], body: Block) -> Block:
    return (*_fetch(tiles, {}), *_publish(tiles, index.ZERO), Barrier(), *body, Barrier())


def double_buffered(tiles: Sequence[StagedOperand], step: Axis, body: Block) -> Block:
    """The whole loop. Loads are issued at the end of one iteration, and awaited in the next.

    Within one iteration, ptxas would move them down to just before their use, to save registers.
    """

    def advance(to: Expr) -> Block:
        """With the tiles of step `to` in registers."""
        ahead = guarded(to + 1 < step.extent, _fetch(tiles, {step: to + 1}))
        return (*guarded(to < step.extent, _publish(tiles, to % 2)), *ahead, Barrier())

    first = guarded(step.extent > 0, _fetch(tiles, {step: index.ZERO}))
    return (*first, *advance(index.ZERO), For(step, step.extent, (*body, *advance(step + 1))))


def _fetch(tiles: Sequence[StagedOperand], at: Mapping[Expr, Expr]) -> Block:
    return tuple(stmt for tile in tiles for stmt in tile.fetch(at))


def _publish(tiles: Sequence[StagedOperand], copy: Expr) -> Block:
    return tuple(stmt for tile in tiles for stmt in tile.publish(copy))


def _points(loops: Sequence[Axis]) -> int:
    return math.prod(map(span, loops))


def _placed(e: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """With positions that were cut into loop variables put together again."""
    return transform(substitute(e, values), lambda x: index.recombine(x) if type(x) is Sum else x)


def _stride(value: Expr, var: Axis) -> float:
    """About how far apart in memory two steps of a loop read, in the load with the most axes."""
    loads = [load for load in value.loads() if var in load.vars]
    if not loads:
        return math.inf
    load = max(loads, key=lambda load: len(load.vars))
    offset = index.flat_offset(load.args, load.source.shape)
    values = {v: 0 if isinstance(v, Axis) else _SOME_SIZE for v in offset.vars}
    offsets = evaluate_expr(offset, values | {var: [0, 1]}, lambda x, _: np.zeros((), x.dtype))
    return float(np.ptp(offsets)) or math.inf
