"""Fourier transforms. A complex number is a last axis of two: real, then imaginary."""

from __future__ import annotations

import math

from loopwright.compute_dag import Expr, Extent, Tensor, cast, compute, index, reduce_axis, where
from loopwright.compute_dag import functions as fn
from loopwright.errors import ShapeError
from loopwright.graph.builder import require
from loopwright.graph.operator import Pattern, operator
from loopwright.graph.ops.numerics import check_floats

_LARGEST_RADIX = 16


@operator(Pattern.HEAVY)
def dft(
    x: Tensor, *, axis: int, length: Extent, inverse: bool = False, onesided: bool = False
) -> Tensor:
    """The discrete Fourier transform of `length` points along `axis`, worked in float64.

    `onesided` keeps the non-negative frequencies; with `inverse`, it takes only those and gives
    a real signal.
    """
    check_floats("dft", x)
    if not 0 <= axis < x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"dft cannot run along axis {axis} of [..., 1 or 2] shape {x.shape}")
    require(length > 0, "dft needs a positive length")
    others, to_real = (*x.shape[:axis], *x.shape[axis + 1 : -1]), inverse and onesided

    def point(*at: Expr) -> Expr:
        *outer, _, j, part = at
        mirrored = (2 * j > length) & to_real
        k = where(mirrored, length - j, j)
        value = cast(x[*outer[:axis], k, *outer[axis:], part], "float64")
        return where(k < x.shape[axis], where(mirrored & (part == 1), -value, value), 0)

    state = compute((*others, 1, length, x.shape[-1]), point, "signal")
    for radix in _radices(length):
        state = _butterflies(state, radix, inverse)

    def element(*at: Expr) -> Expr:
        value = state[*at[:axis], *at[axis + 1 : -1], at[axis], 0, at[-1]]
        return cast(value / cast(length, value.dtype) if inverse else value, x.dtype)

    kept = length // 2 + 1 if onesided and not inverse else length
    shape = (*others[:axis], kept, *others[axis:], 1 if to_real else 2)
    return compute(shape, element, "dft")


def _radices(length: Extent) -> list[Extent]:
    """Small factors of the length; what has none, or is unknown, is transformed directly."""
    radices: list[Extent] = []
    while isinstance(length, int) and length > _LARGEST_RADIX:
        radix = max(r for r in range(1, _LARGEST_RADIX + 1) if length % r == 0)
        if radix == 1:
            break
        radices.append(radix)
        length //= radix
    return [*radices, length]


def _butterflies(state: Tensor, radix: Extent, inverse: bool) -> Tensor:
    """One Cooley-Tukey pass.

    `state[..., k, r]` is frequency k of the points r, r + stride, r + 2 * stride and so on. The
    pass joins `radix` of those transforms into one that is `radix` times as long.
    """
    *others, done, stride, parts = state.shape
    joined = index.as_extent(done * radix)
    left = 1 if stride == radix else index.as_extent(stride // radix)

    def rotation(k: Expr, q: Expr, source: Expr, part: Expr) -> Expr:
        turns = cast(k * q % joined, "float64") / cast(joined, "float64")
        angle = turns * (math.tau if inverse else -math.tau)
        return where(source == part, fn.cos(angle), fn.sin(angle) * cast(part - source, "float64"))

    def total(*at: Expr) -> Expr:
        *outer, k, r, part = at
        q, source = reduce_axis(radix, "q"), reduce_axis(parts, "part")
        term = state[*outer, k % done, r + q * left, source] * twiddles[k, q, source, part]
        return fn.sum(term, [q, source])

    twiddles = compute((joined, radix, parts, 2), rotation, "twiddles")
    return compute((*others, joined, left, 2), total, "butterflies")


@operator(Pattern.INJECTIVE)
def frames(x: Tensor, *, length: Extent, step: Extent) -> Tensor:
    """The windows of `x[batch, time, parts]`, as [batch, frame, length, parts]."""
    if x.ndim != 3:
        raise ShapeError(f"a signal has shape [batch, time, 1 or 2], not {x.shape}")
    require(step > 0, "the step between frames must be positive")
    require(length <= x.shape[1], "a frame must be no longer than its signal")
    shape = (x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2])
    return compute(shape, lambda n, frame, j, part: x[n, frame * step + j, part], "frames")
