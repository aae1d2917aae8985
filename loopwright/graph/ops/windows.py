"""The geometry of a window that slides over the spatial axes of an image."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from loopwright.compute_dag import Expr, Extent, Tensor, compute, where
from loopwright.compute_dag.expr import index, scalar
from loopwright.errors import InputError, ShapeError
from loopwright.graph.tracing.builder import holds

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Layout:
    """Where the channel axis is: [batch, channels, *space], or [batch, *space, channels]."""

    channels_last: bool

    def split(self, axes: Sequence[_T]) -> tuple[_T, _T, tuple[_T, ...]]:
        """(batch, channels, space)."""
        if len(axes) < 3:
            raise ShapeError(f"an image has batch, channel and spatial axes, not {tuple(axes)}")
        if self.channels_last:
            return axes[0], axes[-1], tuple(axes[1:-1])
        return axes[0], axes[1], tuple(axes[2:])

    def join(self, batch: _T, channels: _T, space: Sequence[_T]) -> tuple[_T, ...]:
        return (batch, *space, channels) if self.channels_last else (batch, channels, *space)


@dataclass(frozen=True, slots=True)
class Window:
    """One spatial axis: output position i reads i * stride + tap * dilation - before."""

    size: Extent
    stride: int
    dilation: int
    before: Extent
    after: Extent

    @property
    def span(self) -> Extent:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: Extent, ceil_mode: bool = False) -> Extent:
        """How many positions the window takes; none of them starts in the trailing padding."""
        room = index.as_index(length + self.before + self.after - self.span)
        if not ceil_mode:
            return index.as_extent(room // self.stride + 1)
        starts = index.ceildiv(length + self.before, self.stride)
        return index.as_extent(scalar.apply("min", index.ceildiv(room, self.stride) + 1, starts))

    def reach(self, count: Extent) -> Extent:
        """The padded length that `count` positions read."""
        return index.as_extent((count - 1) * self.stride + self.span)

    def at(self, position: Expr, tap: Expr) -> Expr:
        """The index into the padded input."""
        return position * self.stride + tap * self.dilation


def windows(
    sizes: Sequence[Extent],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[Extent] = (),
) -> list[Window]:
    """A window for each axis. `pads` lists every leading amount, then every trailing one."""
    rank = len(sizes)
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads or (0,) * (2 * rank)
    for name, values in (("window sizes", sizes), ("strides", strides), ("dilations", dilations)):
        if len(values) != rank or any(isinstance(v, int) and v < 1 for v in values):
            raise InputError(f"{name} must be {rank} positive integers, not {list(values)}")
    if len(pads) != 2 * rank:
        raise InputError(f"pads must be {2 * rank} integers, not {list(pads)}")
    rows = zip(sizes, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Window(*row) for row in rows]


def within(positions: Sequence[Expr], lengths: Sequence[Extent]) -> Expr:
    return scalar.all_of([(p >= 0) & (p < n) for p, n in zip(positions, lengths, strict=True)])


def padded(
    x: Tensor,
    layout: Layout,
    before: Sequence[Extent],
    lengths: Sequence[Extent],
    fill: Expr,
    change: Callable[[Expr], Expr] | None = None,
) -> Tensor:
    """`x` moved along by `before`, in a frame of `lengths`; `x` itself where that adds nothing."""
    batch, channels, space = layout.split(x.shape)
    rows = zip(before, lengths, space, strict=True)
    if change is None and all(shift == 0 and holds(length <= size) for shift, length, size in rows):
        return x

    def element(*at: Expr) -> Expr:
        n, c, positions = layout.split(at)
        inner = [position - shift for position, shift in zip(positions, before, strict=True)]
        value = x[layout.join(n, c, inner)]
        return where(within(inner, space), value if change is None else change(value), fill)

    return compute(layout.join(batch, channels, lengths), element, "pad")
