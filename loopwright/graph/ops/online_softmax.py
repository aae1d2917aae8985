"""Attention a block of keys at a time, for sequences whose rows of scores outgrow the cache.

Each block takes its softmax against its own largest score. Merging then rescales the blocks to the
largest of all (Milakov and Gimelshein's online softmax, in the order that Flash-Decoding uses).
A block's keys and values stay in the cache while all the queries pass, and are a task of their own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from loopwright.compute_dag import Expr, Extent, Tensor, cast, compute, reduce_axis, where
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr import index
from loopwright.graph.ops.attention import apply_steps, batch_of, place_in
from loopwright.graph.ops.numerics import widen
from loopwright.graph.tracing.broadcasting import broadcast_read
from loopwright.graph.tracing.operator import Pattern, operator

BLOCK = 1024  # keys, at most
_STATISTICS = 16  # columns after each row, so that the next one starts on a cache line


@operator(Pattern.OPAQUE)
def attend_in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *operands: Tensor,
    scale: float | None,
    steps: Sequence[str],
    group: int,
) -> Tensor:
    """[*batch, block, row, column], from the operands of a float32 `attention`.

    A row holds the weighted sum of the block's values, its largest score, and its sum of weights.
    """
    rows, depth, (keys, width) = query.shape[-2], query.shape[-1], value.shape[-2:]
    batch = batch_of(query, key, value, group)
    count = index.as_extent(fn.maximum(index.ceildiv(keys, BLOCK), 1))
    length = index.as_extent(index.ceildiv(keys, count))
    square = (*batch, count, rows, length)

    def in_blocks(x: Tensor, name: str) -> Tensor:
        def element(*at: Expr) -> Expr:
            j = at[-3] * length + at[-2]
            return where(j < keys, widen(x[*at[:-3], j, at[-1]]), 0)

        return compute((*x.shape[:-2], count, length, x.shape[-1]), element, name)

    def dot(*at: Expr) -> Expr:
        d, (*outer, block, i, j) = reduce_axis(depth, "d"), at
        own = query[*place_in(query, outer, batch), i, d]
        return fn.sum(own * key_blocks[*place_in(key, outer, batch, group), block, j, d], d)

    def adjusted(*at: Expr) -> Expr:
        *outer, block, i, j = at
        factor = 1 / fn.sqrt(cast(depth, "float32")) if scale is None else scale
        place = (*outer, i, block * length + j)
        given = (broadcast_read(t, place, (*batch, rows, keys)) for t in operands)
        return where(place[-1] < keys, apply_steps(steps, scores[at] * factor, given), -math.inf)

    def weigh(*at: Expr) -> Expr:
        j, (*outer, block, _, d) = reduce_axis(length, "j"), at
        shared = value_blocks[*place_in(value, outer, batch, group), block, j, d]
        return fn.sum(powers[*at[:-1], j] * shared, j)

    def column(*at: Expr) -> Expr:
        statistic = where(at[-1] == width, peak[at[:-1]], total[at[:-1]])
        return where(at[-1] < width, weighted[at], statistic)

    m, n = reduce_axis(length, "j"), reduce_axis(length, "j")
    key_blocks, value_blocks = in_blocks(key, "keys"), in_blocks(value, "values")
    scores = compute(square, dot, "scores")
    logits = compute(square, adjusted, "logits")
    peak = compute(square[:-1], lambda *i: fn.max(logits[*i, m], m), "peak")
    # A block that is masked whole must weigh nothing, and not NaN.
    shift = compute(peak.shape, lambda *i: where(peak[i] == -math.inf, 0, peak[i]), "shift")
    powers = compute(square, lambda *i: fn.exp(logits[i] - shift[i[:-1]]), "exp")
    total = compute(peak.shape, lambda *i: fn.sum(powers[*i, n], n), "total")
    weighted = compute((*peak.shape, width), weigh, "weighted")
    return compute((*peak.shape, width + _STATISTICS), column, "blocks")


@operator(Pattern.HEAVY)
def merge_blocks(
    blocks: Tensor, blank: Tensor | None, *, keys: Extent, nan_to_zero: bool
) -> Tensor:
    """The result of `attention`. `blank` is its mask of the rows that attend to nothing."""
    *batch, count, rows, columns = blocks.shape
    shape, width = (*batch, rows), columns - _STATISTICS

    def read(row: Sequence[Expr], block: Expr, column: Extent) -> Expr:
        return blocks[*row[:-1], block, row[-1], column]

    def weigh(*at: Expr) -> Expr:
        b = reduce_axis(count, "block")
        return fn.sum(factors[*at[:-1], b] * read(at[:-1], b, at[-1]), b)

    def mean(*at: Expr) -> Expr:
        row, nothing = at[:-1], index.as_index(keys) == 0
        nothing = nothing | ~(total[row] > 0) if nan_to_zero else nothing
        if blank is not None:
            nothing = nothing | broadcast_read(blank, (*row, index.ZERO), (*shape, 1))
        return where(nothing, 0, weighted[at] / total[row])

    m, n = reduce_axis(count, "block"), reduce_axis(count, "block")
    peak = compute(shape, lambda *i: fn.max(read(i, m, width), m), "peak")
    factors = compute(
        (*shape, count), lambda *i: fn.exp(read(i[:-1], i[-1], width) - peak[i[:-1]]), "factors"
    )
    total = compute(shape, lambda *i: fn.sum(factors[*i, n] * read(i, n, width + 1), n), "total")
    weighted = compute((*shape, width), weigh, "weighted")
    return compute(weighted.shape, mean, "attention")
