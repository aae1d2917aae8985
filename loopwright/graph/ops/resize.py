"""Resizing by nearest neighbour, or by linear or cubic interpolation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from loopwright.compute_dag import Expr, Extent, Tensor, cast, compute, reduce_axis, where
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX, INTEGER_RANGE, ITEM_BYTES
from loopwright.compute_dag.expr.scalar import TRUE, all_of
from loopwright.errors import InputError, suggest
from loopwright.graph.tracing.builder import require
from loopwright.graph.tracing.operator import Pattern, operator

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
_TIE = 1e-6  # how far from a half onnxruntime lets a float32 coordinate be, and still be a tie

#: A float32 number, a numerator and a denominator, or None for the ratio of the lengths.
Scale = float | tuple[Extent, Extent] | None


@dataclass(frozen=True, slots=True)
class _Stretch:
    """How one axis is resized."""

    old: Extent
    new: Extent
    scale: Scale
    coordinates: str
    region: Sequence[float]

    @property
    def ratio(self) -> tuple[Extent, Extent]:
        """The scale as a numerator and a denominator, where it is not a number."""
        return self.scale if isinstance(self.scale, tuple) else (self.new, self.old)

    def shrink(self, x: Expr) -> Expr:
        """x / scale, with ties kept exact where the scale is a ratio."""
        if isinstance(self.scale, float | int):
            return x / self.scale
        numerator, denominator = self.ratio
        return x * cast(denominator, x.dtype) / cast(numerator, x.dtype)

    def source(self, position: Expr, dtype: str = "float64") -> Expr:
        """The coordinate in the input that an output position samples."""
        x, old, new = (cast(value, dtype) for value in (position, self.old, self.new))
        centred = self.shrink(x + 0.5) - 0.5
        match self.coordinates:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return self._margin(old, new) + self.shrink(x + 0.5) - 0.5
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

    def _margin(self, old: Expr, new: Expr) -> Expr:
        """Half of the input that rounding the output's length leaves out."""
        if isinstance(self.scale, float | int):
            return old / 2 * (1 - new / (old * self.scale))
        return (old - self.shrink(new)) / 2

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
    scales: Sequence[Scale] = (),
    regions: Sequence[Sequence[float]] = (),
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    cubic_a: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
    fill: float = 0.0,
) -> Tensor:
    """`x` resampled to `shape`, as ONNX's Resize defines it; `scales` and `regions` are by axis.

    The `rounding` "simple" is that of opset 10: up on an axis that shrinks, and otherwise down.
    """
    roundings = (*_ROUNDINGS, "simple")
    for given, known in ((mode, MODES), (coordinates, COORDINATES), (rounding, roundings)):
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
    is_number = isinstance(stretch.scale, float | int)
    if rounding == "simple":
        up, down = (_nearest(stretch, position, way) for way in ("ceil", "floor"))
        return where(stretch.shrink(cast(1, "float64")) > 1, up, down)
    factor = index.as_extent(stretch.new // stretch.old) if stretch.old != 0 else 0
    whole = isinstance(factor, int) and stretch.old * factor == stretch.new
    if whole and stretch.scale in (None, factor):
        floors = stretch.coordinates == "asymmetric" and rounding == "floor"
        if floors or (stretch.coordinates == "half_pixel" and rounding.startswith("round")):
            return position // factor
    # A given scale is a rounded float32, and 11 / 1.1 should still land on 10.
    is_single = is_number and stretch.coordinates != "half_pixel_symmetric"
    source = stretch.source(position, "float32" if is_single else "float64")
    if is_single and rounding.startswith("round"):
        half = fn.floor(source) + 0.5
        source = where(abs(source - half) <= _TIE, half, source)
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
        if isinstance(stretch.scale, float | int):
            reach = math.ceil(_RADIUS[mode] / min(stretch.scale, 1))
        else:
            numerator, denominator = stretch.ratio
            needed = index.ceildiv(reach * denominator, fn.maximum(numerator, 1))
            reach = index.as_extent(fn.maximum(needed, reach))

    def neighbour(position: Expr, tap: Expr) -> Expr:
        return fn.floor(stretch.source(position)) + cast(tap + 1 - reach, "float64")

    def weight(position: Expr, tap: Expr) -> Expr:
        at = neighbour(position, tap)
        distance = abs(at - stretch.source(position)) / spread
        value = fn.maximum(1 - distance, 0) if mode == "linear" else cubic_weight(distance, a)
        return where((at >= 0) & (at < cast(stretch.old, at.dtype)), value, 0) if exclude else value

    dtype = "float32" if x.dtype == "float32" or ITEM_BYTES[x.dtype] < 4 else "float64"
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
        term = cast(pixel, dtype) * weights[at[axis], k]
        # The table is wider than the filter, and a NaN must not spread to its far ends.
        return fn.sum(where(weights[at[axis], k] == 0, 0, term) if antialias else term, k)

    return compute((*x.shape[:axis], stretch.new, *x.shape[axis + 1 :]), total, f"along_{axis}")


def _convert(value: Expr, dtype: str) -> Expr:
    if dtype in FLOATS or value.dtype == dtype:
        return cast(value, dtype)
    low, high = INTEGER_RANGE.get(dtype, (0, 1))
    return cast(fn.clip(fn.rint(value), low, high), dtype)
