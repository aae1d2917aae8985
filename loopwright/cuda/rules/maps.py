"""Element-wise stages: vectors in the result's order, or tiles where that is a transposition."""

from __future__ import annotations

from loopwright.compute_dag import Axis
from loopwright.cuda.rules.common import (
    arrange,
    cut,
    grouped,
    points,
    powers,
    processors,
    stride_along,
    widest_vector,
)
from loopwright.scheduler.rules.context import Draft, long_axes
from loopwright.target.cuda import WARP

_THREADS = 256


def spread_map(draft: Draft, name: str) -> None:
    definition, decide = draft.definition(name), draft.about(name)
    crossing = _crossing(draft, name)
    if crossing is not None and decide.switch("transpose", "sketch", True, promising=True):
        _transpose(draft, name, *crossing)
        return
    plenty = points(draft, definition.axes) >= 4 * _THREADS * processors(draft)
    widest = widest_vector(definition, definition.axes)
    width = decide("lanes", "tile", powers(1, widest), widest, ordered=True)
    threads = decide(
        "threads", "tile", powers(WARP, 512), _THREADS if plenty else 128, ordered=True
    )
    rounds = decide("rounds", "unroll", (1, 2, 4), 4 // width if plenty else 1, ordered=True)
    (loop,) = grouped(draft, name, definition.axes)
    inner = (rounds, "unroll"), (threads, "thread"), (width, "vectorize")
    parts = cut(draft, name, loop, "block", *inner)
    arrange(draft, name, [*parts[:1], *parts[2:3], *parts[1:2], *parts[3:]])


def _crossing(draft: Draft, name: str) -> tuple[Axis, Axis] | None:
    """The axes along which the source and the result are contiguous, where they differ."""
    definition = draft.definition(name)
    axes = long_axes(definition.axes)
    if not axes or min(draft.size(axes[-1].extent), stride_along(draft, definition, axes[-1])) < 8:
        return None
    for axis in axes[:-1]:
        if stride_along(draft, definition, axis) == 1 and draft.size(axis.extent) >= 8:
            return axis, axes[-1]
    return None


def _transpose(draft: Draft, name: str, read: Axis, written: Axis) -> None:
    rest = [axis for axis in draft.definition(name).axes if axis not in {read, written}]
    batch, down, across = grouped(draft, name, rest, [read], [written])
    i = cut(draft, name, down, "block", (4, "unroll"), (8, "thread"))
    j = cut(draft, name, across, "block", (WARP, "thread"))
    arrange(draft, name, [*([(batch, "block")] if batch else []), i[0], j[0], i[2], j[1], i[1]])
    draft.schedule = draft.schedule.cache_shared(name, j[0][0])
