"""Operators that read an image at coordinates that are themselves data."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import add, mul

from loopwright.compute_dag import Expr, Extent, Tensor, cast, compute, reduce_axis, where
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import INDEX
from loopwright.compute_dag.expr.scalar import all_of
from loopwright.errors import InputError, ShapeError, suggest
from loopwright.graph.ops.convolution import output_lengths
from loopwright.graph.ops.numerics import accumulator, check_floats, narrow, reduction_over, widen
from loopwright.graph.ops.resize import MODES, cubic_weight
from loopwright.graph.ops.windows import windows
from loopwright.graph.tracing.builder import require
from loopwright.graph.tracing.operator import Pattern, operator

PADDINGS = ("zeros", "border", "reflection")

Tap = tuple[Expr, Expr]  # a whole coordinate, still as a float, and its weight


def _taps(coordinate: Expr, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(fn.rint(coordinate), cast(1, coordinate.dtype))]
    low = fn.floor(coordinate)
    part = coordinate - low
    if mode == "linear":
        return [(low, 1 - part), (low + 1, part)]
    return [(low + shift, cubic_weight(abs(part - shift), -0.75)) for shift in range(-1, 3)]


def _terms(read: Callable[[Sequence[Expr]], Expr], axes: Sequence[list[Tap]]) -> Iterator[Expr]:
    for corner in itertools.product(*axes):
        weight = functools.reduce(mul, [weight for _, weight in corner])
        yield weight * read([coordinate for coordinate, _ in corner])


def _blend(read: Callable[[Sequence[Expr]], Expr], axes: Sequence[list[Tap]]) -> Expr:
    return functools.reduce(add, _terms(read, axes))


def _clamped(x: Tensor, n: Expr, c: Expr, point: Sequence[Expr]) -> Expr:
    """The pixel nearest to a whole point."""
    at = [fn.clip(cast(p, INDEX), 0, size - 1) for p, size in zip(point, x.shape[2:], strict=True)]
    return x[n, c, *at]


def _or_zero(x: Tensor, n: Expr, c: Expr, point: Sequence[Expr]) -> Expr:
    rows = zip(point, x.shape[2:], strict=True)
    inside = all_of([(p >= 0) & (p < cast(size, p.dtype)) for p, size in rows])
    return where(inside, _clamped(x, n, c, point), 0)


def _reflect(coordinate: Expr, size: Extent, align_corners: bool) -> Expr:
    low = 0.0 if align_corners else -0.5
    span = cast(size, coordinate.dtype) - int(align_corners)
    phase = fn.fmod(abs(coordinate - low), 2 * span)
    return where(span > 0, low + span - abs(phase - span), 0)


@operator(Pattern.HEAVY)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """`x[batch, channels, *space]` at `grid`'s points, given in [-1, 1], last axis first."""
    for given, known in ((mode, MODES), (padding, PADDINGS)):
        if given not in known:
            raise InputError(f"grid_sample has no mode {given!r}; {suggest(given, known)}")
    check_floats("grid_sample", grid)
    space = x.shape[2:]
    if not space or grid.ndim != x.ndim:
        raise ShapeError(f"a grid of shape {grid.shape} cannot sample an image of shape {x.shape}")
    require(grid.shape[-1] == len(space), "grid_sample needs points of {} coordinates", len(space))
    require(grid.shape[0] == x.shape[0], "the image and grid must have one batch size")
    dtype = "float64" if "float64" in (x.dtype, grid.dtype) else "float32"

    def folded(coordinate: Expr, size: Extent) -> Expr:
        if padding == "reflection":
            coordinate = _reflect(coordinate, size, align_corners)
        return coordinate if padding == "zeros" else fn.clip(coordinate, 0, cast(size - 1, dtype))

    def taps(unit: Expr, size: Extent) -> list[Tap]:
        length = cast(size, dtype)
        pixel = (unit + 1) / 2 * (length - 1) if align_corners else ((unit + 1) * length - 1) / 2
        if mode == "cubic":
            return [(folded(at, size), weight) for at, weight in _taps(pixel, mode)]
        return _taps(folded(pixel, size), mode)

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        axes = [taps(cast(grid[n, *at, len(space) - 1 - a], dtype), s) for a, s in enumerate(space)]
        read = functools.partial(_or_zero if padding == "zeros" else _clamped, x, n, c)
        if mode == "nearest":
            return read([axis[0][0] for axis in axes])
        return cast(_blend(lambda point: cast(read(point), dtype), axes), x.dtype)

    return compute((*x.shape[:2], *grid.shape[1:-1]), element, "grid_sample")


@operator(Pattern.HEAVY)
def deform_columns(
    x: Tensor,
    offsets: Tensor,
    *,
    window: Sequence[Extent],
    strides: Sequence[int] = (),
    pads: Sequence[Extent] = (),
    dilations: Sequence[int] = (),
    offset_groups: int = 1,
) -> Tensor:
    """What a deformable convolution multiplies: [batch, channels, taps, *positions]."""
    check_floats("deform_conv", x, offsets)
    rank, area = len(window), index.product(window)
    if not x.ndim == offsets.ndim == rank + 2 or offset_groups < 1:
        raise ShapeError(f"offsets of shape {offsets.shape} do not fit an image of {x.shape}")
    sliding = windows(window, strides, dilations, pads)
    counts = output_lengths(sliding, x.shape[2:])
    wanted = (x.shape[0], offset_groups * area * rank, *counts)
    for actual, extent in zip(offsets.shape, wanted, strict=True):
        require(actual == extent, "deform_conv needs offsets of shape {}", wanted)
    require(x.shape[1] % offset_groups == 0, "the offset groups must divide its channels")

    def element(n: Expr, c: Expr, tap: Expr, *at: Expr) -> Expr:
        first = (c // (x.shape[1] // offset_groups) * area + tap) * rank
        axes = []
        for axis, (w, t) in enumerate(zip(sliding, index.unflatten(tap, window), strict=True)):
            shift = widen(offsets[n, first + axis, *at])
            axes.append(_taps(cast(w.at(at[axis], t) - w.before, shift.dtype) + shift, "linear"))
        return cast(_blend(lambda point: widen(_or_zero(x, n, c, point)), axes), x.dtype)

    return compute((*x.shape[:2], area, *counts), element, "deform_columns")


@operator(Pattern.HEAVY)
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    size: Sequence[int],
    samples: Sequence[Extent],
    adaptive: bool = False,
    scale: float = 1.0,
    half_pixel: bool = True,
    mode: str = "avg",
) -> Tensor:
    """Pool each box (x1, y1, x2, y2) of `x[images[box]]` into `size` bins, sampling bilinearly.

    A bin takes `samples` points along each axis. If `adaptive`, it takes about one for each
    pixel, and `samples` must be no less than that for any box.
    """
    check_floats("roi_align", x, boxes)
    if (x.ndim, boxes.ndim, images.ndim) != (4, 2, 1) or mode not in ("avg", "max"):
        raise InputError("roi_align takes a 4-D image, 2-D boxes, 1-D indices, and avg or max")
    require(boxes.shape[1] == 4, "the boxes have four coordinates")
    require(boxes.shape[0] == images.shape[0], "roi_align needs an image index for each box")
    dtype = accumulator(x.dtype)

    def geometry(box: Expr, axis: int) -> tuple[Expr, Expr, Expr]:
        """Where the first bin starts, the size of a bin, and its number of samples."""
        start, end = (widen(boxes[box, k - axis]) * scale - 0.5 * half_pixel for k in (1, 3))
        width = (end - start if half_pixel else fn.maximum(end - start, 1)) / size[axis]
        return start, width, fn.ceil(width) if adaptive else cast(samples[axis], dtype)

    def pooled(box: Expr, c: Expr, *cell: Expr) -> Expr:
        points, loops = reduction_over(samples)
        axes, inside, taken = [], [], []
        for axis, extent in enumerate(x.shape[2:]):
            start, width, count = geometry(box, axis)
            point, limit = cast(points[axis], dtype), cast(extent, dtype)
            at = start + cast(cell[axis], dtype) * width + (point + 0.5) * width / count
            axes.append(_taps(fn.clip(at, 0, limit - 1), "linear"))
            inside.append((at >= -1) & (at <= limit))
            taken.append(point < count)
        terms = _terms(lambda at: widen(_clamped(x, images[box], c, at)), axes)
        if mode == "avg":
            return fn.sum(where(all_of(inside + taken), functools.reduce(add, terms), 0), loops)
        largest = where(all_of(inside), functools.reduce(fn.maximum, terms), 0)
        return fn.max(where(all_of(taken), largest, -float("inf")), loops)

    def finish(box: Expr, *at: Expr) -> Expr:
        rows, columns = (geometry(box, axis)[2] for axis in (0, 1))
        value = bins[box, *at] / (rows * columns) if mode == "avg" else bins[box, *at]
        return where((rows > 0) & (columns > 0), value, 0)

    bins = compute((boxes.shape[0], x.shape[1], *size), pooled, "bins")
    return narrow(compute(bins.shape, finish, "roi_align"), x.dtype)


@operator(Pattern.HEAVY)
def max_roi_pool(x: Tensor, boxes: Tensor, *, size: Sequence[int], scale: float = 1.0) -> Tensor:
    """The largest pixel in each of `size` bins of each box (image, x1, y1, x2, y2)."""
    check_floats("max_roi_pool", x, boxes)
    if (x.ndim, boxes.ndim, len(size)) != (4, 2, 2):
        raise ShapeError("max_roi_pool takes a 4-D image, 2-D boxes and two bin counts")
    require(boxes.shape[1] == 5, "the boxes are an image index and four coordinates")

    def span(box: Expr, axis: int, cell: Expr) -> tuple[Expr, Expr]:
        edges = [widen(boxes[box, k - axis]) * scale for k in (2, 4)]
        start, end = (fn.sign(edge) * fn.floor(abs(edge) + 0.5) for edge in edges)
        width = fn.maximum(end - start + 1, 1) / size[axis]
        low = fn.floor(cast(cell, width.dtype) * width) + start
        high = fn.ceil(cast(cell + 1, width.dtype) * width) + start
        limit = cast(x.shape[2 + axis], width.dtype)
        return fn.clip(low, 0, limit), fn.clip(high, 0, limit)

    def largest(axis: int, box: Expr, cell: Expr, read: Callable[[Expr], Expr]) -> Expr:
        k, (low, high) = reduce_axis(x.shape[2 + axis]), span(box, axis, cell)
        inside = (cast(k, low.dtype) >= low) & (cast(k, low.dtype) < high)
        return fn.max(where(inside, read(k), -float("inf")), k)

    def strip(box: Expr, c: Expr, i: Expr, w: Expr) -> Expr:
        return largest(0, box, i, lambda h: x[cast(boxes[box, 0], INDEX), c, h, w])

    def element(box: Expr, c: Expr, i: Expr, j: Expr) -> Expr:
        (top, bottom), (left, right) = span(box, 0, i), span(box, 1, j)
        value = largest(1, box, j, lambda w: strips[box, c, i, w])
        return where((bottom > top) & (right > left), value, 0)

    strips = compute((boxes.shape[0], x.shape[1], size[0], x.shape[3]), strip, "strips")
    return compute((*strips.shape[:3], size[1]), element, "max_roi_pool")
