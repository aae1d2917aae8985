"""Pools, and the operators that move data between an image and its windows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from loopwright.compute_dag import Const, Expr, Extent, Tensor, cast, compute, where
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.tensor import reduce
from loopwright.errors import InputError, ShapeError
from loopwright.graph.ops.convolution import output_lengths
from loopwright.graph.ops.numerics import check_floats, double, narrow, reduction_over, widen
from loopwright.graph.ops.windows import Layout, Window, padded, windows, within
from loopwright.graph.tracing.builder import require
from loopwright.graph.tracing.operator import Pattern, operator


def _pool(
    op: str,
    x: Tensor,
    layout: Layout,
    sliding: Sequence[Window],
    ceil_mode: bool,
    term: Callable[[Expr], Expr] = lambda value: value,
) -> Tensor:
    batch, channels, space = layout.split(x.shape)
    if len(space) != len(sliding):
        raise ShapeError(f"a {len(sliding)}-D window cannot pool an image of shape {x.shape}")
    counts = output_lengths(sliding, space, ceil_mode)
    sliding = list(map(_trimmed, sliding, space))
    reach = [window.reach(count) for window, count in zip(sliding, counts, strict=True)]
    before = [window.before for window in sliding]
    source = padded(x, layout, before, reach, scalar.identity_of(op, x.dtype))

    def element(*at: Expr) -> Expr:
        n, c, positions = layout.split(at)
        taps, loops = reduction_over([window.size for window in sliding])
        inner = [w.at(p, tap) for w, p, tap in zip(sliding, positions, taps, strict=True)]
        return reduce(op, term(source[layout.join(n, c, inner)]), loops)

    return compute(layout.join(batch, channels, counts), element, f"pool_{op}")


def _trimmed(window: Window, length: Extent) -> Window:
    """Without the taps that lie past the image wherever the window stands.

    A global pool is sometimes exported as a huge window with `ceil_mode`.
    """
    if not isinstance(end := window.before + length, int) or not isinstance(window.size, int):
        return window
    return replace(window, size=min(window.size, max(-(-end // window.dilation), 1)))


@operator(Pattern.HEAVY)
def max_pool(
    x: Tensor,
    *,
    window: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[Extent] = (),
    dilations: Sequence[int] = (),
    ceil_mode: bool = False,
    channels_last: bool = False,
) -> Tensor:
    """The largest element of each window."""
    sliding = windows(window, strides, dilations, pads)
    return _pool("max", x, Layout(channels_last), sliding, ceil_mode)


@operator(Pattern.HEAVY)
def max_pool_indices(
    x: Tensor,
    *,
    window: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[Extent] = (),
    dilations: Sequence[int] = (),
    ceil_mode: bool = False,
    column_major: bool = False,
) -> Tensor:
    """The flat position in `x` of the first largest element of each window."""
    sliding = windows(window, strides, dilations, pads)
    largest = _pool("max", x, Layout(False), sliding, ceil_mode)
    space = x.shape[2:]

    def first(n: Expr, c: Expr, *positions: Expr) -> Expr:
        taps, loops = reduction_over(window)
        at = [w.at(p, t) - w.before for w, p, t in zip(sliding, positions, taps, strict=True)]
        value, nowhere = x[n, c, *at], scalar.identity_of("min", "int64")
        wins = (value == largest[n, c, *positions]) | fn.isnan(value)
        found = where(wins, index.flat_offset(at, space), nowhere)
        return fn.min(where(within(at, space), found, nowhere), loops)

    def flat(n: Expr, c: Expr, *positions: Expr) -> Expr:
        offset = winners[n, c, *positions]
        if column_major:
            offset = index.flat_offset(index.unflatten(offset, space)[::-1], space[::-1])
        return (n * x.shape[1] + c) * index.product(space) + offset

    winners = compute(largest.shape, first, "winners")
    return compute(largest.shape, flat, "indices")


@operator(Pattern.HEAVY)
def avg_pool(
    x: Tensor,
    *,
    window: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[Extent] = (),
    dilations: Sequence[int] = (),
    ceil_mode: bool = False,
    count_pads: bool = False,
    count_overhang: bool = False,
    channels_last: bool = False,
) -> Tensor:
    """The mean of each window; the padding counts as zeros only with `count_pads`.

    With `count_overhang`, so does the part of a last window that `ceil_mode` lets reach past it.
    """
    check_floats("avg_pool", x)
    layout, sliding = Layout(channels_last), windows(window, strides, dilations, pads)
    sums = _pool("sum", x, layout, sliding, ceil_mode, widen)

    def mean(*at: Expr) -> Expr:
        rows = zip(sliding, layout.split(at)[2], layout.split(x.shape)[2], strict=True)
        count = cast(1, sums.dtype)
        for axis, position, length in rows:
            taps = _taps_counted(axis, position, length, count_pads)
            count = count * cast(axis.size if count_pads and count_overhang else taps, sums.dtype)
        return cast(sums[at] / count, x.dtype)

    return compute(sums.shape, mean, "avg_pool")


def _taps_counted(window: Window, position: Expr, length: Extent, count_pads: bool) -> Expr:
    start = position * window.stride
    low = 0 if count_pads else window.before
    high = window.before + length + (window.after if count_pads else 0)
    first = fn.maximum(index.ceildiv(low - start, window.dilation), 0)
    return fn.minimum(index.ceildiv(high - start, window.dilation), window.size) - first


@operator(Pattern.HEAVY)
def lp_pool(
    x: Tensor,
    *,
    window: Sequence[Extent],
    p: int = 2,
    strides: Sequence[int] = (),
    pads: Sequence[Extent] = (),
    dilations: Sequence[int] = (),
    ceil_mode: bool = False,
    channels_last: bool = False,
) -> Tensor:
    """The p-norm of each window."""
    check_floats("lp_pool", x)
    if p < 1:
        raise InputError(f"a p-norm needs p >= 1, not {p}")
    layout, sliding = Layout(channels_last), windows(window, strides, dilations, pads)
    sums = _pool("sum", x, layout, sliding, ceil_mode, lambda value: abs(double(value)) ** p)

    def root(*at: Expr) -> Expr:
        return cast(fn.sqrt(sums[at]) if p == 2 else sums[at] ** (1 / p), x.dtype)

    return compute(sums.shape, root, "lp_pool")


@operator(Pattern.HEAVY)
def col2im(
    columns: Tensor,
    *,
    image: Sequence[Extent],
    window: Sequence[Extent],
    strides: Sequence[int] = (),
    pads: Sequence[Extent] = (),
    dilations: Sequence[int] = (),
) -> Tensor:
    """Add the windows in `columns[batch, channels * taps, positions]` into an image."""
    if columns.ndim != 3 or len(image) != len(window):
        raise ShapeError(f"col2im cannot fold {columns.shape} by {window} into {image}")
    sliding = windows(window, strides, dilations, pads)
    counts = output_lengths(sliding, image)
    batch, rows, positions = columns.shape
    area, expected = index.product(window), index.product(counts)
    channels = index.as_extent(rows // area)
    require(rows == channels * area, "col2im needs a multiple of {} rows", area)
    require(positions == expected, "col2im needs {} columns", expected)

    def total(n: Expr, c: Expr, *pixel: Expr) -> Expr:
        taps, loops = reduction_over(window)
        starts = [
            p + w.before - t * w.dilation for w, p, t in zip(sliding, pixel, taps, strict=True)
        ]
        at = [start // w.stride for w, start in zip(sliding, starts, strict=True)]
        aligned = [start % w.stride == 0 for w, start in zip(sliding, starts, strict=True)]
        row = c * area + index.flat_offset(taps, window)
        value = widen(columns[n, row, index.flat_offset(at, counts)])
        covered = scalar.all_of([within(at, counts), *aligned])
        return fn.sum(where(covered, value, Const(0, value.dtype)), loops)

    return narrow(compute((batch, channels, *image), total, "col2im"), columns.dtype)
