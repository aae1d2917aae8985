"""Attention over the filled part of a cache, which visits only the keys that the mask lets through.

Which keys those are is data, and a ComputeDAG's loops cannot depend on data, so this is a routine.
A task takes all the query heads that share one head of the cache, and so reads that head once. With
few tokens there are too few such tasks for the threads, so the keys are cut into parts as well, and
the parts' results are merged afterwards (as in Flash-Decoding).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

from loopwright.compute_dag import Expr, Extent, Load, Op, Tensor, cast, compute, reduce_axis, where
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.graph.ops.attention import apply_steps
from loopwright.graph.ops.loop_builder import LANES, LoopBuilder
from loopwright.graph.tracing.broadcasting import broadcast_read, broadcast_shapes
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.lowering import ir

#: A key whose mask is this far below the best of its row has a weight of exactly zero.
_NEGLIGIBLE = 1e30
_FEW_ROWS = 4  # below this many tokens the keys are cut into parts
_TASKS = 24  # enough parts to give about so many tasks, whatever the number of threads
_SHORTEST_PART = 64  # keys
_BLOCK = 128  # keys whose values are summed in registers, and stay in L1 meanwhile
_AHEAD = 2048  # bytes by which the prefetching of keys leads
_LINE = 64  # bytes


@operator(Pattern.REDUCTION)
def visible_keys(*operands: Tensor, steps: Sequence[str], keys: Extent) -> tuple[Tensor, Tensor]:
    """For each row of a mask: the first key that can have any weight, and the end of the last.

    The `steps` of `attention` must only shift or replace scores. All is visible in a row of equals.
    """
    shape = (*broadcast_shapes(*(operand.shape[:-1] for operand in operands)), keys)

    def shift(*at: Expr) -> Expr:
        given = (broadcast_read(operand, at, shape) for operand in operands)
        return apply_steps(steps, cast(0, "float32"), given)

    def unless_hidden(at: Sequence[Expr], position: Expr, otherwise: Extent) -> Expr:
        hidden = shifts[at] < best[*at[:-1], 0] - _NEGLIGIBLE
        return where(hidden, cast(otherwise, "int64"), position)

    i, j, k = (reduce_axis(keys, "j") for _ in range(3))
    shifts, rows = compute(shape, shift, "shifts"), (*shape[:-1], 1)
    best = compute(rows, lambda *at: fn.max(shifts[*at[:-1], i], i), "best")
    first = compute(rows, lambda *at: fn.min(unless_hidden((*at[:-1], j), j, keys), j), "first")
    end = compute(rows, lambda *at: fn.max(unless_hidden((*at[:-1], k), k + 1, 0), k), "end")
    return first, end


@operator(Pattern.OPAQUE)
def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: list[Tensor],
    operands: list[Tensor],
    *,
    keys: Extent,
    scale: float,
    steps: Sequence[str],
    nan_to_zero: bool,
    blank_rows: bool,
    sink: bool,
) -> ir.Function:
    """`attention` over the first `keys` positions of caches of [batch, heads, capacity, depth].

    The result is [batch, rows, heads, depth]. `visible` is what `visible_keys` gives, or is empty.
    With `sink`, the masks have a column for one more key, whose key and value are zeros.
    The heads and the depths are fixed, and the caller has checked that the shapes agree.
    """
    tensors = [query, key, value, *visible, *operands]
    buffers = [ir.Buffer(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors]
    batch, heads, rows, _ = query.shape
    result = ir.Buffer("result", query.dtype, (batch, rows, heads, value.shape[3]))
    masks = _Masks(
        buffers[3 : 3 + len(visible)],
        buffers[3 + len(visible) :],
        steps,
        nan_to_zero,
        blank_rows,
        sink,
    )
    writer = _Writer(buffers[0], buffers[1], buffers[2], result, masks, keys, scale)
    with writer.b.when(rows < _FEW_ROWS):
        writer.by_parts()
    with writer.b.when(rows >= _FEW_ROWS):
        writer.by_rows()
    return writer.b.function("cached_attention", [*buffers, result])


class _Masks(NamedTuple):
    visible: Sequence[Any]
    operands: Sequence[Any]
    steps: Sequence[str]
    nan_to_zero: bool
    blank_rows: bool
    sink: bool


class _Task(NamedTuple):
    """The queries of `tokens` rows that share one head of the cache, numbered head fastest."""

    batch: Expr
    head: Expr
    row: Expr
    tokens: int


class _Partial(NamedTuple):
    """For each query: the largest score, the sum of weights, and the sum of weighted values."""

    peak: ir.Buffer
    total: ir.Buffer
    weighted: ir.Buffer


class _Writer:
    def __init__(
        self,
        query: ir.Buffer,
        key: ir.Buffer,
        value: ir.Buffer,
        result: ir.Buffer,
        masks: _Masks,
        keys: Extent,
        scale: float,
    ) -> None:
        self.b = LoopBuilder()
        self.query, self.key, self.value, self.result = query, key, value, result
        self.masks, self.keys, self.scale = masks, keys, scale
        self.batch, _, self.rows, _ = query.shape
        self.heads, self.depth, self.width = map(
            _fixed, (key.shape[1], key.shape[3], value.shape[3])
        )
        self.group = _fixed(query.shape[1]) // self.heads
        self.square = (*query.shape[:3], keys + int(masks.sink))

    def by_rows(self) -> None:
        """A task has a few tokens, so that even a head with one query fills a register tile."""
        b, tokens = self.b, 3 if self.group < 3 else 1
        blocks = (self.rows + (tokens - 1)) // tokens
        with b.loop("task", self.batch * self.heads * blocks, parallel=True) as number:
            task = self._task(number, blocks, tokens)
            partial = self._allocate(1, tokens)
            self._attend(task, *self._range(task), partial, index.ZERO, prefetch=False)
            with self._each_query(task) as (query, at):
                peak, total = partial.peak[0, query], partial.total[0, query]
                self._finish(at, peak, total, lambda d: partial.weighted[0, query, d])

    def by_parts(self) -> None:
        b, rows = self.b, fn.minimum(self.rows, _FEW_ROWS - 1)
        whole = self.batch * self.heads * rows
        wanted = (_TASKS - 1) // fn.maximum(whole, 1) + 1
        parts = b.let("parts", fn.minimum(self.keys // _SHORTEST_PART + 1, wanted))
        partial = self._allocate(whole + _TASKS, 1)
        with b.loop("task", whole * parts, parallel=True) as number:
            task, part = self._task(number // parts, rows, 1), b.let("part", number % parts)
            first, count = self._range(task)
            begin = b.let("begin", count * part // parts)
            count = b.let("count", count * (part + 1) // parts - begin)
            self._attend(task, b.let("first", first + begin), count, partial, number, prefetch=True)
        with (
            b.loop("merged", whole) as number,
            self._each_query(self._task(number, rows, 1)) as (query, at),
        ):
            self._merge(partial, number * parts, parts, query, at)

    def _task(self, number: Expr, blocks: Extent, tokens: int) -> _Task:
        line = self.b.let("line", number // blocks)
        places = line // self.heads, line % self.heads, number % blocks * tokens
        batch, head, row = (self.b.let("place", place) for place in places)
        return _Task(batch, head, row, tokens)

    def _tiles(self, tokens: int) -> tuple[int, int]:
        """How many register tiles the queries of a task take, and the queries in each."""
        queries = tokens * self.group
        tiles = queries // 3 if queries % 3 == 0 else -(-queries // 4)
        return tiles, -(-queries // tiles)

    def _allocate(self, slots: Extent, tokens: int) -> _Partial:
        b, queries = self.b, math.prod(self._tiles(tokens))
        peak, total = (b.allocate(name, slots, LANES * queries) for name in ("peak", "total"))
        return _Partial(peak, total, b.allocate("weighted", slots, queries, self.width))

    def _place(self, task: _Task, query: Extent) -> tuple[Expr, Expr, Expr]:
        """A query that only pads a tile, or lies past the last row, repeats a real one."""
        row = task.row if task.tokens == 1 else task.row + query // self.group
        head = task.head * self.group + query % self.group
        return task.batch, head, fn.minimum(row, self.rows - 1)

    @contextmanager
    def _each_query(self, task: _Task) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
        tokens = fn.minimum(self.rows - task.row, task.tokens)
        with self.b.loop("query", tokens * self.group) as query:
            yield query, tuple(self.b.let("at", place) for place in self._place(task, query))

    def _range(self, task: _Task) -> tuple[Expr, Expr]:
        """The first key that any query of the task sees, and the count up to the last."""
        if not self.masks.visible:
            return index.ZERO, index.as_index(self.keys)
        by_head = self.masks.visible[0].shape[-3:-2] not in ((), (1,))
        queries = range(0, task.tokens * self.group, 1 if by_head else self.group)
        places, full = [(*self._place(task, q), index.ZERO) for q in queries], (*self.square[:3], 1)
        firsts, ends = ([broadcast_read(x, at, full) for at in places] for x in self.masks.visible)
        first = self.b.let("first", fn.clip(reduce(fn.minimum, firsts), 0, self.keys))
        end = fn.clip(reduce(fn.maximum, ends), first, self.keys)
        return first, self.b.let("count", end - first)

    def _attend(
        self, task: _Task, first: Expr, count: Expr, partial: _Partial, slot: Expr, prefetch: bool
    ) -> None:
        b, (tiles, size) = self.b, self._tiles(task.tokens)
        scores = b.allocate("scores", size, (self.keys // LANES + 2) * LANES)
        with b.loop("tile", tiles) as tile:
            base = tile * size
            self._multiply(task, base, first, count, scores, prefetch)
            with b.loop("query", size) as query:
                at = [b.let("at", place) for place in self._place(task, base + query)]
                peak, total = self._exponentiate(scores, query, at, first, count)
                b.store(partial.peak[slot, base + query], peak)
                b.store(partial.total[slot, base + query], total)
                with b.vectors(self.width) as d:
                    b.store(partial.weighted[slot, base + query, d], 0)
            with b.loop("block", (count + (_BLOCK - 1)) // _BLOCK) as block:
                self._weigh(
                    task, scores, first, block * _BLOCK, count, partial.weighted, slot, base
                )

    def _multiply(
        self, task: _Task, base: Expr, first: Expr, count: Expr, scores: ir.Buffer, prefetch: bool
    ) -> None:
        b, size = self.b, _fixed(scores.shape[0])
        queries = b.allocate("queries", size, self.depth)
        with b.loop("query", size) as query, b.vectors(self.depth) as d:
            b.store(queries[query, d], self.query[*self._place(task, base + query), d])
        with b.loop("j", count) as j:
            row = task.batch, task.head, first + j
            for cache, ahead in ((self.key, _AHEAD), (self.value, 0)) if prefetch else ():
                for offset in range(0, _fixed(cache.shape[3]) * ITEM_BYTES[cache.dtype], _LINE):
                    b.emit(ir.Prefetch(cache, (*row, index.ZERO), ahead + offset))
            sums = self._registers(size)
            for start in range(0, self.depth, LANES):
                for q in range(size):
                    with b.lanes(self.depth - start) as lane:
                        element = self.key[*row, start + lane]
                        self._add_product(sums[q, lane], queries[q, start + lane], element)
            for q in range(size):
                b.store(scores[q, j], _across("add", sums, q))

    def _score(self, product: Expr, at: Sequence[Expr], key: Extent) -> Expr:
        place = (*at, index.as_index(key))
        given = (broadcast_read(operand, place, self.square) for operand in self.masks.operands)
        return apply_steps(self.masks.steps, product * self.scale, given)

    def _exponentiate(
        self, scores: ir.Buffer, query: Expr, at: Sequence[Expr], first: Expr, count: Expr
    ) -> tuple[Expr, Expr]:
        """Turns a row of products into weights, and returns the largest score and their sum."""
        b = self.b
        with b.vectors(count) as j:
            b.store(scores[query, j], self._score(scores[query, j], at, first + j))
        with b.lanes() as lane:
            b.store(scores[query, count + lane], -math.inf)
        vectors = (count + (LANES - 1)) // LANES
        peaks = self._registers(1, -math.inf)
        with b.loop("vector", vectors) as vector, b.lanes() as lane:
            b.store(
                peaks[0, lane], fn.maximum(peaks[0, lane], scores[query, vector * LANES + lane])
            )
        peak = b.let("peak", _across("max", peaks, 0))
        shift, totals = b.let("shift", _finite(peak)), self._registers(1)
        with b.loop("vector", vectors) as vector:
            with b.lanes() as lane:
                score = scores[query, vector * LANES + lane]
                b.store(score, fn.exp(score - shift))
            with b.lanes() as lane:
                b.store(totals[0, lane], totals[0, lane] + scores[query, vector * LANES + lane])
        return peak, _across("add", totals, 0)

    def _weigh(
        self,
        task: _Task,
        weights: ir.Buffer,
        first: Expr,
        begin: Expr,
        count: Expr,
        weighted: ir.Buffer,
        slot: Expr,
        base: Expr,
    ) -> None:
        """Adds one block of values, in passes whose sums fit the registers of any target."""
        b, size = self.b, _fixed(weights.shape[0])
        span = (4 if size == 1 else 2) * LANES
        for left in range(0, self.width, span):
            starts = range(left, min(left + span, self.width), LANES)
            pieces = [(q, start) for q in range(size) for start in starts]
            sums = self._registers(len(pieces))
            with b.loop("j", fn.minimum(count - begin, _BLOCK)) as j:
                for place, (q, start) in enumerate(pieces):
                    with b.lanes(self.width - start) as lane:
                        element = self.value[task.batch, task.head, first + begin + j, start + lane]
                        self._add_product(sums[place, lane], weights[q, begin + j], element)
            for place, (q, start) in enumerate(pieces):
                with b.lanes(self.width - start) as lane:
                    target = weighted[slot, base + q, start + lane]
                    b.store(target, target + sums[place, lane])

    def _merge(
        self, partial: _Partial, slot: Expr, parts: Expr, query: Expr, at: Sequence[Expr]
    ) -> None:
        b = self.b
        peak, total, merged = b.allocate("peak"), b.allocate("total"), b.allocate("sum", self.width)
        b.store(peak[()], -math.inf)
        b.store(total[()], 0)
        with b.vectors(self.width) as d:
            b.store(merged[d], 0)
        with b.loop("part", parts) as part:
            b.store(peak[()], fn.maximum(peak[()], partial.peak[slot + part, query]))
        with b.loop("part", parts) as part:
            factor = b.let("factor", fn.exp(partial.peak[slot + part, query] - _finite(peak[()])))
            b.store(total[()], total[()] + factor * partial.total[slot + part, query])
            with b.vectors(self.width) as d:
                b.store(merged[d], merged[d] + factor * partial.weighted[slot + part, query, d])
        self._finish(at, peak[()], total[()], lambda d: merged[d])

    def _finish(
        self, at: Sequence[Expr], peak: Expr, total: Expr, weighted: Callable[[Expr], Expr]
    ) -> None:
        """A row whose scores are all minus infinity has a total of 0, and is NaN unless blank."""
        b, masks = self.b, self.masks
        factor = scalar.cast(1, "float32")
        if masks.sink:
            score = b.let("sink", self._score(scalar.cast(0, "float32"), at, self.keys))
            shift = b.let("shift", _finite(fn.maximum(peak, score)))
            factor = b.let("factor", fn.exp(peak - shift))
            total = b.let("total", total * factor + fn.exp(score - shift))
        blank = scalar.as_expr(self.square[3] == 0)
        if masks.nan_to_zero:
            blank = blank | ~(total > 0)
        if masks.blank_rows:
            blank = blank | broadcast_read(masks.operands[-1], (*at, index.ZERO), self.square)
        blank, share = b.let("blank", blank), b.let("share", factor / total)
        with b.vectors(self.width) as d:
            b.store(self.result[at[0], at[2], at[1], d], where(blank, 0, weighted(d) * share))

    def _add_product(self, total: Load, factor: Expr, element: Expr) -> None:
        self.b.store(total, Op("fma", (factor, cast(element, "float32"), total), "float32"))

    def _registers(self, rows: int, fill: float = 0) -> ir.Buffer:
        registers = self.b.allocate("registers", rows, LANES, in_registers=True)
        for row in range(rows):
            with self.b.lanes() as lane:
                self.b.store(registers[row, lane], fill)
        return registers


def _fixed(extent: Extent) -> int:
    assert isinstance(extent, int)
    return extent


def _finite(peak: Expr) -> Expr:
    """What to subtract from scores, so that minus infinity gets a weight of 0 and not NaN."""
    return where(peak == -math.inf, 0, peak)


def _across(op: str, registers: ir.Buffer, row: int) -> Expr:
    return Op(f"across_{op}", (registers[row, 0], index.as_index(LANES)), registers.dtype)
