"""Fourier transforms. A complex number is a last axis of two: real, then imaginary."""

from __future__ import annotations

import math

from loopwright.compute_dag import Expr, Extent, Tensor, cast, compute, reduce_axis, where
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr import index
from loopwright.errors import ShapeError
from loopwright.graph.ops.numerics import accumulator, check_floats
from loopwright.graph.tracing.builder import require
from loopwright.graph.tracing.operator import Pattern, operator

_RADICES = (4, 2, 3, 5, 7, 11, 13)


@operator(Pattern.HEAVY)
def dft(
    x: Tensor, *, axis: int, length: Extent, inverse: bool = False, onesided: bool = False
) -> Tensor:
    """The discrete Fourier transform of `length` points along `axis`.

    `onesided` keeps the non-negative frequencies; with `inverse`, it takes only those and gives
    a real signal.
    """
    check_floats("dft", x)
    if not 0 <= axis < x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"dft cannot run along axis {axis} of [..., 1 or 2] shape {x.shape}")
    require(length > 0, "dft needs a positive length")
    others, to_real = (*x.shape[:axis], *x.shape[axis + 1 : -1]), inverse and onesided
    radices = _radices(length)
    # The long sums of a length without small factors would lose float32's last digits.
    dtype = accumulator(x.dtype) if set(radices) <= set(_RADICES) else "float64"

    def point(part: Expr, _: Expr, j: Expr, *outer: Expr) -> Expr:
        mirrored = (2 * j > length) & to_real
        k = where(mirrored, length - j, j)
        value = cast(x[*outer[:axis], k, *outer[axis:], part], dtype)
        return where(k < x.shape[axis], where(mirrored & (part == 1), -value, value), 0)

    # Separate signals lie side by side, so that they fill vectors in every pass.
    state = compute((x.shape[-1], 1, length, *others), point, "signal")
    for radix in radices:
        state = _decimated(state, radix, math.tau if inverse else -math.tau)

    def element(*at: Expr) -> Expr:
        k, part = at[axis], at[-1]
        value = state[part, k, 0, *at[:axis], *at[axis + 1 : -1]]
        if x.shape[-1] == 1:  # these frequencies of a real signal are real
            value = where((part == 1) & ((k == 0) | (2 * k == length)), 0, value)
        return cast(value / cast(length, value.dtype) if inverse else value, x.dtype)

    kept = length // 2 + 1 if onesided and not inverse else length
    shape = (*others[:axis], kept, *others[axis:], 1 if to_real else 2)
    return compute(shape, element, "dft")


def _radices(length: Extent) -> list[Extent]:
    """Small factors of the length; what has none, or is unknown, is transformed directly."""
    radices: list[Extent] = []
    for radix in _RADICES:
        while isinstance(length, int) and length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices if radices and length == 1 else [*radices, length]


def _decimated(state: Tensor, radix: Extent, turn: float) -> Tensor:
    """One Cooley-Tukey pass, by decimation in frequency.

    The transform of `state[:, k]` is the frequencies k, k + done, k + 2 * done and so on. The pass
    divides each of those transforms into `radix` shorter ones.
    """
    parts, done, points, *others = state.shape
    left = 1 if points == radix else index.as_extent(points // radix)
    roots = _rotations(radix, radix, radix, turn, state.dtype)

    def butterfly(part: Expr, p: Expr, k: Expr, j: Expr, *outer: Expr) -> Expr:
        q, source = reduce_axis(radix, "q"), reduce_axis(parts, "part")
        return fn.sum(
            state[source, k, j + q * left, *outer] * roots[part, source, p, q], [q, source]
        )

    sums = compute((2, radix, done, left, *others), butterfly, "butterflies")
    twiddles = _rotations(radix, left, points, turn, state.dtype)

    def twiddled(part: Expr, k: Expr, j: Expr, *outer: Expr) -> Expr:
        at = (k // done, k % done, j, *outer)
        if left == 1:
            return sums[part, *at]
        real, imaginary = (sums[c, *at] * twiddles[part, c, k // done, j] for c in (0, 1))
        return real + imaginary

    return compute((2, index.as_extent(done * radix), left, *others), twiddled, "twiddled")


def _rotations(rows: Extent, columns: Extent, steps: Extent, turn: float, dtype: str) -> Tensor:
    """[:, :, p, q] is the 2x2 matrix that rotates by p * q / steps turns."""

    def entry(part: Expr, source: Expr, p: Expr, q: Expr) -> Expr:
        step = p * q % steps
        angle = cast(step, "float64") / cast(steps, "float64") * turn
        # At right angles the zeros are exact, which the rounded angle would spoil.
        cosine = where((4 * step == steps) | (4 * step == 3 * steps), 0, fn.cos(angle))
        sine = where(2 * step == steps, 0, fn.sin(angle))
        return cast(where(source == part, cosine, sine * cast(part - source, "float64")), dtype)

    return compute((2, 2, rows, columns), entry, "rotations")


@operator(Pattern.INJECTIVE)
def frames(x: Tensor, *, length: Extent, step: Extent) -> Tensor:
    """The windows of `x[batch, time, parts]`, as [batch, frame, length, parts]."""
    if x.ndim != 3:
        raise ShapeError(f"a signal has shape [batch, time, 1 or 2], not {x.shape}")
    require(step > 0, "the step between frames must be positive")
    require(length <= x.shape[1], "a frame must be no longer than its signal")
    shape = (x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2])
    return compute(shape, lambda n, frame, j, part: x[n, frame * step + j, part], "frames")
