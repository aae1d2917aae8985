"""Small steps and questions that several GPU rules share."""

import math
from collections.abc import Iterable, Sequence

from loopwright.compute_dag import Axis
from loopwright.compute_dag.access import long_axes
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.loop_state.definition import Definition
from loopwright.scheduler.rules.context import RuleContext
from loopwright.target import CudaTarget

_MAX_UNROLLED = 32  # elements of a row that one thread keeps in registers


def powers(least: int, most: int) -> list[int]:
    return [1 << bits for bits in range(least.bit_length() - 1, most.bit_length())]


def round_up(count: float) -> int:
    """To a power of two."""
    return 1 << (max(math.ceil(count), 1) - 1).bit_length()


def processors(context: RuleContext) -> int:
    assert isinstance(context.target, CudaTarget)
    return context.target.multiprocessors


def points(context: RuleContext, axes: Iterable[Axis]) -> int:
    return math.prod(context.size(axis.extent) for axis in axes)


def widest_vector(definition: Definition, axes: Sequence[Axis]) -> int:
    """The most lanes that 16 bytes hold and that never straddle two rows, at any size."""
    for axis in long_axes(tuple(axes))[-1:]:
        for width in (4, 2):
            if axis.extent % width is index.ZERO and width * ITEM_BYTES[definition.dtype] <= 16:
                return width
    return 1


def stride_along(context: RuleContext, definition: Definition, axis: Axis) -> int:
    """In the load that walks the most axes, which is the one that moves the most memory."""
    loads = [load for load in definition.term.loads() if axis in load.vars]
    return context.stride(max(loads, key=lambda load: len(load.vars)), axis) if loads else 0


def grouped(context: RuleContext, name: str, *groups: Sequence[Axis]) -> list[str | None]:
    """Order a stage's loops by these groups and fuse each; a loop's name, or None, for each."""
    names = [[axis.name for axis in group] for group in groups]
    order = [loop for group in names for loop in group]
    if order != context.schedule.loops(name):
        context.schedule = context.schedule.reorder(name, *order)
    for group in names:
        if len(group) > 1:
            context.schedule = context.schedule.fuse(name, *group)
    return ["@".join(group) or None for group in names]


Part = tuple[str, str]  # a loop, and "block", "thread", "serial", "unroll" or "vectorize"


def cut(
    context: RuleContext, name: str, loop: str | None, outer: str, *inner: tuple[int, str]
) -> list[Part]:
    """Split a loop into an outer part and parts of these sizes, each with what it is to become."""
    if loop is None:
        return []
    context.schedule = context.schedule.split(name, loop, *(size for size, _ in inner))
    kinds = [outer, *(kind for _, kind in inner)]
    return [(f"{loop}.{level}", kind) for level, kind in enumerate(kinds)]


def arrange(context: RuleContext, name: str, parts: Sequence[Part]) -> None:
    """Put all the loops in this order, and mark them."""
    schedule, order = context.schedule, [loop for loop, _ in parts]
    if order != schedule.loops(name):
        schedule = schedule.reorder(name, *order)
    for loop, kind in parts:
        if kind in ("block", "thread"):
            schedule = schedule.bind(name, loop, kind)
        elif kind == "vectorize" and loop == order[-1]:
            schedule = schedule.vectorize(name, loop)
        elif kind != "serial":
            schedule = schedule.unroll(name, loop)
    context.schedule = schedule


def sweep(
    context: RuleContext, name: str, loop: str | None, axes: Sequence[Axis], team: int
) -> list[Part]:
    """Neighbouring threads take neighbouring vectors, round after round."""
    width = widest_vector(context.definition(name), axes)
    inner = (team, "thread"), (width, "vectorize")
    longest = index.as_index(index.product(axis.extent for axis in axes)).hi
    if longest <= _MAX_UNROLLED * team and context.cost(context.definition(name)) <= 64:
        parts = cut(context, name, loop, "unroll", *inner)
    else:
        parts = cut(context, name, loop, "serial", (4 if width == 1 else 2, "unroll"), *inner)
    return [*parts[-2:-1], *parts[:-2], *parts[-1:]]
