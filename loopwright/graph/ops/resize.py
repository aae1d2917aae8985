"""Resizing by nearest neighbour, or by linear or cubic interpolation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from loopwright.compute_dag import Expr, Extent, Tensor, cast, compute, index, reduce_axis, where
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.dtypes import FLOATS, INDEX, INTEGER_RANGE
from loopwright.compute_dag.scalar import TRUE, all_of
from loopwright.errors import InputError, suggest
from loopwright.graph.builder import require
from loopwright.graph.operator import Pattern, operator

MODES = ("nearest", "linear", "cubic")
COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS = {
    "round_prefer_floor": lambda x: fn.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: fn.floor(x + 0.5),
    "floor": fn.floor,
    "ceil": fn.ceil,
}
_RADIUS = {"linear": 1, "cubic": 2}


@dataclass(frozen=True, slots=True)
class _Stretch:
    """How one axis is resized. Without a `scale`, it is the ratio of the lengths."""

    old: Extent
    new: Extent
    scale: float | None
    coordinates: str
    region: Sequence[float]

    def shrink(self, x: Expr) -> Expr:
        """x / scale, with ties kept exact where the scale is a ratio."""
        if self.scale is None:
            return x * cast(self.old, x.dtype) / cast(self.new, x.dtype)
        return x / self.scale

    def source(self, position: Expr, dtype: str = "float64") -> Expr:
        """The coordinate in the input that an output position samples."""
        x, old, new = (cast(value, dtype) for value in (position, self.old, self.new))
        centred = self.shrink(x + 0.5) - 0.5
        match self.coordinates:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return (old - self.shrink(new)) / 2 + centred
            case "pytorch_half_pixel":
                return where(new > 1, centred, 0)
            case "align_corners":
                return where(new > 1, x * (old - 1) / (new - 1), 0)
            case "asymmetric":
                return self.shrink(x)
            case "tf_half_pixel_for_nn":
                return self.shrink(x + 0.5)
        start, end = self.region
        along = where(new > 1, x * (end - start) * (old - 1) / (new - 1), 0)
        return where(new > 1, start, (start + end) / 2).astype(dtype) * (old - 1) + along

    def inside(self, position: Expr) -> Expr:
        if self.coordinates != "tf_crop_and_resize":
            return TRUE
        source = self.source(position)
        return (source >= 0) & (source <= cast(self.old - 1, source.dtype))

    def clamp(self, coordinate: Expr) -> Expr:
        return fn.minimum(fn.maximum(cast(coordinate, INDEX), 0), self.old - 1)

    def is_identity(self) -> bool:
        shifts = self.coordinates.startswith("tf_") and tuple(self.region) != (0, 1)
        return bool(self.old == self.new) and self.scale in (None, 1) and not shifts


@operator(Pattern.HEAVY)
def resize(
    x: Tensor,
    *,
    shape: Sequence[Extent],
    scales: Sequence[float | None] = (),
    regions: Sequence[Sequence[float]] = (),
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    cubic_a: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
    fill: float = 0.0,
) -> Tensor:
    """`x` resampled to `shape`, as ONNX's Resize defines it; `scales` and `regions` are by axis."""
    for given, known in ((mode, MODES), (coordinates, COORDINATES), (rounding, _ROUNDINGS)):
        if given not in known:
            raise InputError(f"resize has no mode {given!r}; {suggest(given, known)}")
    scales, regions = scales or [None] * x.ndim, regions or [(0.0, 1.0)] * x.ndim
    if not len(shape) == len(scales) == len(regions) == x.ndim:
        raise InputError(f"resize of shape {x.shape} needs {x.ndim} sizes, scales and regions")
    axes = {}
    for axis, (old, new, scale) in enumerate(zip(x.shape, shape, scales, strict=True)):
        stretch = _Stretch(old, new, scale, coordinates, regions[axis])
        if not stretch.is_identity():
            require((index.as_index(old) > 0) | (new <= 0), "resize cannot enlarge an empty axis")
            axes[axis] = stretch
    smooth = x
    if mode != "nearest":
        for axis, stretch in axes.items():
            smooth = _interpolate(smooth, axis, stretch, mode, cubic_a, antialias, exclude_outside)

    def element(*at: Expr) -> Expr:
        if mode == "nearest":
            value = x[
                [_nearest(axes[a], p, rounding) if a in axes else p for a, p in enumerate(at)]
            ]
        else:
            value = _convert(smooth[at], x.dtype)
        return where(all_of([s.inside(at[a]) for a, s in axes.items()]), value, cast(fill, x.dtype))

    return compute(shape, element, "resize")


def _nearest(stretch: _Stretch, position: Expr, rounding: str) -> Expr:
    factor = index.as_extent(stretch.new // stretch.old) if stretch.old != 0 else 0
    whole = isinstance(factor, int) and stretch.old * factor == stretch.new
    if whole and stretch.scale in (None, factor):
        floors = stretch.coordinates == "asymmetric" and rounding == "floor"
        if floors or (stretch.coordinates == "half_pixel" and rounding.startswith("round")):
            return position // factor
    # A given scale is a rounded float32, and 11 / 1.1 should still land on 10.
    source = stretch.source(position, "float64" if stretch.scale is None else "float32")
    return stretch.clamp(_ROUNDINGS[rounding](source))


def cubic_weight(distance: Expr, a: float) -> Expr:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _interpolate(
    x: Tensor, axis: int, stretch: _Stretch, mode: str, a: float, antialias: bool, exclude: bool
) -> Tensor:
    """Interpolate along one axis, from a table of weights that depends on the sizes alone."""
    reach: Extent = _RADIUS[mode]
    spread = cast(1, "float64")
    if antialias:
        spread = fn.maximum(stretch.shrink(spread), 1)
        if stretch.scale is None:
            needed = index.ceildiv(reach * stretch.old, fn.maximum(stretch.new, 1))
            reach = index.as_extent(fn.maximum(needed, reach))
        else:
            reach = math.ceil(_RADIUS[mode] / min(stretch.scale, 1))

    def neighbour(position: Expr, tap: Expr) -> Expr:
        return fn.floor(stretch.source(position)) + cast(tap + 1 - reach, "float64")

    def weight(position: Expr, tap: Expr) -> Expr:
        at = neighbour(position, tap)
        distance = abs(at - stretch.source(position)) / spread
        value = fn.maximum(1 - distance, 0) if mode == "linear" else cubic_weight(distance, a)
        return where((at >= 0) & (at < cast(stretch.old, at.dtype)), value, 0) if exclude else value

    dtype = "float64" if x.dtype in ("float64", "int32", "int64") else "float32"
    table = (stretch.new, 2 * reach)
    raw = compute(table, weight, "raw_weights")
    t = reduce_axis(2 * reach, "t")
    totals = compute(table[:1], lambda o: fn.sum(raw[o, t], t), "weight_totals")
    scaled = antialias or exclude
    weights = compute(
        table, lambda o, j: cast(raw[o, j] / totals[o] if scaled else raw[o, j], dtype), "weights"
    )

    def total(*at: Expr) -> Expr:
        k = reduce_axis(2 * reach)
        pixel = x[*at[:axis], stretch.clamp(neighbour(at[axis], k)), *at[axis + 1 :]]
        return fn.sum(cast(pixel, dtype) * weights[at[axis], k], k)

    return compute((*x.shape[:axis], stretch.new, *x.shape[axis + 1 :]), total, f"along_{axis}")


def _convert(value: Expr, dtype: str) -> Expr:
    if dtype in FLOATS or value.dtype == dtype:
        return cast(value, dtype)
    low, high = INTEGER_RANGE.get(dtype, (0, 1))
    return cast(fn.clip(fn.rint(value), low, high), dtype)
