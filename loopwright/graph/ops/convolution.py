"""Convolutions over any number of spatial axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from loopwright.compute_dag import Const, Expr, Extent, Tensor, compute, where
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.compute_dag.expr.scalar import from_bfloat16
from loopwright.errors import InputError, ShapeError, UnsupportedError
from loopwright.graph.ops.numerics import check_floats, is_one, narrow, reduction_over, widen
from loopwright.graph.ops.windows import Layout, Window, padded, windows, within
from loopwright.graph.tracing.builder import require
from loopwright.graph.tracing.operator import Pattern, operator

_Index = TypeVar("_Index", int, Expr)


@operator(Pattern.HEAVY)
def conv(
    x: Tensor,
    weight: Tensor,
    *,
    strides: Sequence[int] = (),
    pads: Sequence[Extent] = (),
    dilations: Sequence[int] = (),
    groups: int = 1,
    channels_last: bool = False,
    rectify: float | None = None,
    fill: int = 0,
    bfloat16: bool = False,
) -> Tensor:
    """Correlate `x` with `weight[outputs, channels / groups, *taps]`; integers sum in int32.

    With `rectify`, `x` first goes through a ReLU that has this slope below zero. `fill` is
    the value of the padding, which for a quantised image is its zero point. With `bfloat16`, both
    operands are uint16 that hold its bits, and the result is float32.
    """
    layout = Layout(channels_last)
    batch, channels, space = layout.split(x.shape)
    _check_operands("conv", x, weight, groups)
    outputs, depth, *sizes = weight.shape
    require(
        channels == depth * groups, "the weights take {} channels, not {}", depth * groups, channels
    )
    require(outputs % groups == 0, "the {} filters must divide into {} groups", outputs, groups)
    sliding = windows(sizes, strides, dilations, pads)
    counts = output_lengths(sliding, space)
    reach = [window.reach(count) for window, count in zip(sliding, counts, strict=True)]
    before = [window.before for window in sliding]
    change = None if rectify is None else partial(_leaky_relu, slope=rectify)
    source = padded(x, layout, before, reach, Const(fill, x.dtype), change)
    per_group, read = index.as_extent(outputs // groups), from_bfloat16 if bfloat16 else widen

    def total(n: Expr, group: Extent, member: Extent, positions: Sequence[Expr]) -> Expr:
        (*taps, c), loops = reduction_over([*sizes, depth])
        at = [w.at(p, tap) for w, p, tap in zip(sliding, positions, taps, strict=True)]
        pixel = source[layout.join(n, group * depth + c, at)]
        return fn.sum(read(pixel) * read(weight[group * per_group + member, c, *taps]), loops)

    result = _by_group("conv", layout, batch, groups, per_group, counts, total)
    return narrow(result, x.dtype) if x.dtype in FLOATS else result


def _leaky_relu(value: Expr, slope: float) -> Expr:
    return where(value < 0, value * slope, value) if slope else fn.maximum(value, 0)


def output_lengths(
    sliding: Sequence[Window], space: Sequence[Extent], ceil_mode: bool = False
) -> list[Extent]:
    counts = [w.count(length, ceil_mode) for w, length in zip(sliding, space, strict=True)]
    for window, count in zip(sliding, counts, strict=True):
        require(count >= 0, "a window of {} is larger than the padded input", window.span)
    return counts


def _check_operands(op: str, x: Tensor, weight: Tensor, groups: int) -> None:
    if weight.ndim != x.ndim:
        raise ShapeError(f"{op} of shape {x.shape} needs {x.ndim}-D weights, not {weight.shape}")
    if groups < 1:
        raise InputError(f"{op} needs at least one group, not {groups}")
    if x.dtype in FLOATS or weight.dtype in FLOATS:
        check_floats(op, x, weight)


def _by_group(
    name: str,
    layout: Layout,
    batch: Extent,
    groups: int,
    per_group: Extent,
    space: Sequence[Extent],
    total: Callable[[Expr, Extent, Extent, Sequence[Expr]], Expr],
) -> Tensor:
    """The image whose channel `group * per_group + member` is given by `total`."""
    shape = layout.join(batch, groups * per_group, space)

    def direct(*at: Expr) -> Expr:
        n, o, positions = layout.split(at)
        return total(n, 0, o, positions) if groups == 1 else total(n, o, 0, positions)

    if groups == 1 or is_one(per_group):
        return compute(shape, direct, name)

    # With an axis of its own for the group, every index in the sum stays affine.
    def apart(*at: Expr) -> Expr:
        if layout.channels_last:
            return total(at[0], at[-2], at[-1], at[1:-2])
        return total(at[0], at[1], at[2], at[3:])

    def merged(*at: Expr) -> Expr:
        o = at[place]
        return grouped[*at[:place], o // per_group, o % per_group, *at[place + 1 :]]

    place = len(shape) - 1 if layout.channels_last else 1
    grouped = compute((*shape[:place], groups, per_group, *shape[place + 1 :]), apart, name)
    return compute(shape, merged, f"{name}_channels")


@dataclass(frozen=True, slots=True)
class _Phases:
    """Neighbouring phases of one axis of a transposed convolution that have equally many taps.

    Output `q * stride + first + p` sums `x[q + offset(p, t)] * weight[tap(p, t)]` over t < taps.
    """

    window: Window
    crop: int
    first: int
    count: int
    taps: range  # those of the first phase

    def tap(self, p: _Index, t: _Index) -> _Index:
        start, stride = self.crop + self.first, self.window.stride
        return self.taps[-1] + (start + p) % stride - start % stride - t * self.taps.step

    def offset(self, p: _Index, t: _Index) -> _Index:
        start, stride, dilation = self.crop + self.first, self.window.stride, self.window.dilation
        behind = self.taps[-1] * dilation // stride - t * (self.taps.step * dilation // stride)
        return (start + p) // stride - behind


def _phases(window: Window, crop: int) -> list[_Phases]:
    """The runs of phases of the output that starts `crop` positions in."""
    size, stride, dilation = window.size, window.stride, window.dilation
    if not isinstance(size, int):
        raise UnsupportedError(f"conv_transpose needs a window of known size, not {size}")
    step = stride // math.gcd(stride, dilation)
    by_phase = {k * dilation % stride: range(k, size, step) for k in range(min(step, size))}
    taps = [by_phase.get((crop + phase) % stride, range(0)) for phase in range(stride)]
    runs = itertools.groupby(range(stride), lambda p: len(taps[p]) if dilation == 1 else p)
    members = [list(run) for _, run in runs]
    return [_Phases(window, crop, m[0], len(m), taps[m[0]]) for m in members if taps[m[0]]]


@operator(Pattern.HEAVY)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    *,
    strides: Sequence[int] = (),
    pads: Sequence[Extent] = (),
    dilations: Sequence[int] = (),
    groups: int = 1,
    channels_last: bool = False,
) -> Tensor:
    """The gradient of `conv`, with `weight[channels, outputs / groups, *taps]`.

    `pads` crop the result; a negative one extends it with zeros. Outputs at the same offset
    within a stride use the same taps, so each such phase is a small convolution of its own, and
    nothing is multiplied by the zeros that the textbook form inserts.
    """
    layout = Layout(channels_last)
    batch, channels, space = layout.split(x.shape)
    _check_transposed(x, weight, channels, groups)
    sliding = windows(weight.shape[2:], strides, dilations, pads)
    lengths = [w.reach(n) - w.before - w.after for w, n in zip(sliding, space, strict=True)]
    for length in lengths:
        require(length >= 0, "the pads are larger than its output")
    # Phases count from the first output that is kept, so that interleaving them is a reshape.
    crops = [w.before if isinstance(w.before, int) else 0 for w in sliding]
    shifts = [w.before - crop for w, crop in zip(sliding, crops, strict=True)]
    for shift in shifts:
        require(shift >= 0, "a leading pad that is known only at run time cannot be negative")
    runs = list(map(_phases, sliding, crops))
    lags = [max(-run.offset(0, 0) for run in axis) for axis in runs]
    leads = [max(run.offset(run.count - 1, len(run.taps) - 1) for run in axis) for axis in runs]
    steps = [
        index.as_extent(index.ceildiv(length + shift, w.stride))
        for w, length, shift in zip(sliding, lengths, shifts, strict=True)
    ]
    frame = [lag + count + lead for lag, count, lead in zip(lags, steps, leads, strict=True)]
    source = padded(x, layout, lags, frame, Const(0, x.dtype))
    parts = {
        part: _phase_sums(source, weight, layout, groups, steps, lags, part)
        for part in itertools.product(*runs)
    }

    def interleave(*at: Expr) -> Expr:
        n, o, positions = layout.split(at)
        rows = list(zip(positions, shifts, sliding, strict=True))
        step = [(p + shift) // w.stride for p, shift, w in rows]
        phase = [(p + shift) % w.stride for p, shift, w in rows]
        channel = [o] if groups == 1 else [o // weight.shape[1], o % weight.shape[1]]
        value: Expr = Const(0, x.dtype)
        for part, sums in parts.items():
            own = [p - run.first for p, run in zip(phase, part, strict=True)]
            chosen = within(own, [run.count for run in part])
            value = where(chosen, scalar.cast(sums[n, *step, *own, *channel], x.dtype), value)
        return value

    return compute(layout.join(batch, groups * weight.shape[1], lengths), interleave, "interleave")


def _check_transposed(x: Tensor, weight: Tensor, channels: Extent, groups: int) -> None:
    _check_operands("conv_transpose", x, weight, groups)
    check_floats("conv_transpose", x)
    require(channels == weight.shape[0], "conv_transpose takes {} channels", weight.shape[0])
    require(
        channels % groups == 0, "conv_transpose cannot divide {} into {} groups", channels, groups
    )


def _phase_sums(
    source: Tensor,
    weight: Tensor,
    layout: Layout,
    groups: int,
    steps: Sequence[Extent],
    lags: Sequence[int],
    part: Sequence[_Phases],
) -> Tensor:
    """[batch, *steps, *phases, (group,) output] for one run of phases on each axis."""
    rank, depth = len(part), index.as_extent(weight.shape[0] // groups)

    def total(n: Expr, *at: Expr) -> Expr:
        (*taps, c), loops = reduction_over([*(len(run.taps) for run in part), depth])
        channel = c if groups == 1 else at[-2] * depth + c
        rows = list(zip(part, taps, at[:rank], at[rank : 2 * rank], lags, strict=True))
        pixel = [q + lag + run.offset(p, t) for run, t, q, p, lag in rows]
        tap = [run.tap(p, t) for run, t, _, p, _ in rows]
        value = widen(source[layout.join(n, channel, pixel)])
        return fn.sum(value * widen(weight[channel, at[-1], *tap]), loops)

    outputs = (weight.shape[1],) if groups == 1 else (groups, weight.shape[1])
    shape = (source.shape[0], *steps, *(run.count for run in part), *outputs)
    return compute(shape, total, "conv_transpose")
