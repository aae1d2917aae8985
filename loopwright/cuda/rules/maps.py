"""Element-wise stages: vectors in the result's order, or tiles where that is a transposition."""

from loopwright.compute_dag import Axis
from loopwright.compute_dag.access import long_axes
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
from loopwright.scheduler.rules.context import RuleContext
from loopwright.target.cuda import WARP

_THREADS = 256


def spread_map(context: RuleContext, name: str) -> None:
    definition, decide = context.definition(name), context.about(name)
    crossing = _crossing(context, name)
    if crossing is not None and decide.switch("transpose", "sketch", True, promising=True):
        context.fired("transpose", name, "it reads and writes along different axes")
        _transpose(context, name, *crossing)
        return
    context.fired("bind map", name, "it reduces nothing, and is stored whole")
    plenty = points(context, definition.axes) >= 4 * _THREADS * processors(context)
    widest = widest_vector(definition, definition.axes)
    width = decide("lanes", "tile", powers(1, widest), widest, ordered=True)
    usual = _THREADS if plenty else 128
    threads = decide("threads", "tile", powers(WARP, 512), usual, ordered=True)
    rounds = decide("rounds", "unroll", (1, 2, 4), 4 // width if plenty else 1, ordered=True)
    (loop,) = grouped(context, name, definition.axes)
    inner = (rounds, "unroll"), (threads, "thread"), (width, "vectorize")
    parts = cut(context, name, loop, "block", *inner)
    arrange(context, name, [*parts[:1], *parts[2:3], *parts[1:2], *parts[3:]])


def _crossing(context: RuleContext, name: str) -> tuple[Axis, Axis] | None:
    """The axes along which the source and the result are contiguous, where they differ."""
    definition = context.definition(name)
    axes = long_axes(definition.axes)
    if not axes or context.size(axes[-1].extent) < 8:
        return None
    if stride_along(context, definition, axes[-1]) < 8:
        return None
    for axis in axes[:-1]:
        if stride_along(context, definition, axis) == 1 and context.size(axis.extent) >= 8:
            return axis, axes[-1]
    return None


def _transpose(context: RuleContext, name: str, read: Axis, written: Axis) -> None:
    rest = [axis for axis in context.definition(name).axes if axis not in {read, written}]
    batch, down, across = grouped(context, name, rest, [read], [written])
    i = cut(context, name, down, "block", (4, "unroll"), (8, "thread"))
    j = cut(context, name, across, "block", (WARP, "thread"))
    arrange(context, name, [*([(batch, "block")] if batch else []), i[0], j[0], i[2], j[1], i[1]])
    context.schedule = context.schedule.cache_shared(name, j[0][0])
