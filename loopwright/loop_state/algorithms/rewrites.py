"""The steps that change what the stages compute, as functions of definitions.

They are cached, since search applies the same few of them to thousands of candidates.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from loopwright.compute_dag import Axis, Expr, Extent, Load
from loopwright.compute_dag.evaluate import guarded_nodes
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.prover import proves, running
from loopwright.compute_dag.expr.rewrite import replace_loads, substitute
from loopwright.errors import ScheduleError, suggest
from loopwright.loop_state.definition import Definition, named_axes, without_unit_axes
from loopwright.loop_state.iteration import axis_values, spans_of
from loopwright.loop_state.stage import Stage

Piece = tuple[str, int]  # an axis, and the block of it that a dimension holds; 0: all the rest

_CACHED = 2048
_MAX_NODES = 20_000


@lru_cache(_CACHED)
def inlined(reader: Definition, producer: Definition) -> Definition:
    def expand(load: Load) -> Expr:
        if load.source.name != producer.name:
            return load
        value = substitute(producer.term, dict(zip(producer.axes, load.args, strict=True)))
        # A float16 is wider in registers, so the rounding that storing did must be spelled out.
        return value.astype("float32").astype("float16") if value.dtype == "float16" else value

    term = replace_loads(reader.term, expand)
    if sum(1 for _ in term.walk()) > _MAX_NODES:
        raise ScheduleError(f"inlining {producer.name} makes the body of {reader.name} too large")
    return reader.with_term(term)


@lru_cache(_CACHED)
def cached(definition: Definition, name: str) -> tuple[Definition, Definition]:
    """The computation under a new name, and the copy out of it."""
    local = replace(definition, name=name)
    copy = without_unit_axes(local.at(*definition.axes), definition.axes)
    return local, Definition(definition.name, definition.axes, copy, role="copy")


def _read_to_pack(reader: Definition, source: str, layout: tuple[Piece, ...]) -> Load:
    """The load of `source` over the layout's axes, which must be made at every point."""
    loads, placed = reader.reads[source], {name for name, _ in layout}
    if len(loads) > 1:
        loads = [x for x in loads if placed == {v.name for v in x.vars if isinstance(v, Axis)}]
    if len(loads) != 1:
        raise ScheduleError(
            f"the layout's axes must single out one read of {source} by {reader.name}"
        )
    (load,) = loads
    for node, guards in guarded_nodes(reader.term):
        if (node is load and guards) or (is_op(node, "checked") and load in {*node.args[2].walk()}):
            raise ScheduleError(f"{reader.name} reads {source} under a condition or a check")
    return load


def safely(reader: Definition, load: Load, shape: tuple[Extent, ...]) -> Expr:
    """The condition under which a load is in bounds once it is hoisted out of its reader."""
    own = running(load.vars)
    inside = [(i >= 0) & (i < extent) for i, extent in zip(load.args, shape, strict=True)]
    if all(proves(condition, own) for condition in inside):
        return scalar.TRUE
    return scalar.all_of([a.extent > 0 for a in reader.all_axes.values() if a not in load.vars])


@lru_cache(_CACHED)
def packed(
    reader: Definition,
    source: str,
    shape: tuple[Extent, ...],
    layout: tuple[Piece, ...],
    dtype: str | None,
    name: str,
) -> tuple[Definition, Definition]:
    """A copy of what `reader` reads from `source`, in blocks of the reader's own axes."""
    load = _read_to_pack(reader, source, layout)
    if dtype is not None and not np.can_cast(load.dtype, dtype):
        raise ScheduleError(f"packing {source} as {dtype} would lose some {load.dtype} values")
    strides = _strides(reader, load, layout)
    extents: list[tuple[str, Extent]] = []
    positions = []
    for place, ((axis_name, block), stride) in enumerate(zip(layout, strides, strict=True)):
        axis = reader.all_axes[axis_name]
        level = sum(other == axis_name for other, _ in layout[:place])
        blocked = block or stride > 1
        label = f"{axis_name}{level}" if blocked else axis_name
        extents.append((label, block or index.ceildiv(axis.extent, stride)))
        positions.append(axis // stride % block if block else axis // stride)
    axes, _ = named_axes(extents)
    values: dict[Axis, Expr] = {}
    for (axis_name, _), stride, new in zip(layout, strides, axes, strict=True):
        old = reader.all_axes[axis_name]
        values[old] = values.get(old, index.ZERO) + new * stride
    valid = scalar.all_of([value < old.extent for old, value in values.items()])
    value = scalar.where(valid & safely(reader, load, shape), substitute(load, values), False)
    term = without_unit_axes(value.astype(dtype or load.dtype), axes)
    pack = Definition(name, axes, term, role="pack")
    wide = without_unit_axes(pack.at(*positions), tuple(reader.all_axes.values()))
    read = wide.astype(load.dtype)
    return pack, reader.with_term(replace_loads(reader.term, lambda x: read if x is load else x))


def _strides(reader: Definition, load: Load, layout: tuple[Piece, ...]) -> list[int]:
    """How far along its axis one step of each piece goes."""
    strides: list[int] = []
    reach: dict[str, int] = {}
    closed: set[str] = set()
    for name, block in reversed(layout):
        if name not in reader.all_axes:
            raise ScheduleError(
                f"{reader.name} has no axis {name!r}; {suggest(name, reader.all_axes)}"
            )
        if name in closed:
            raise ScheduleError(f"in a layout, axis {name} must come before its blocks, and once")
        strides.append(reach.get(name, 1))
        reach[name] = strides[-1] * block
        if not block:
            closed.add(name)
    needed = {var.name for var in load.vars if isinstance(var, Axis)} | set(reach)
    if missing := sorted(needed - closed):
        raise ScheduleError(f"the layout for {load} must also place axis {', '.join(missing)}")
    return strides[::-1]


def factored(stage: Stage, loop: str, name: str) -> tuple[Definition, Definition]:
    """Partial results, one for each iteration of a reduce loop, and their reduction."""
    old = stage.definition
    assert old.reduction is not None
    spans = spans_of(stage, {n: axis.extent for n, axis in old.all_axes.items()})
    rest = [other.name for other in stage.loops if other.reduces and other.name != loop]
    axes, reduce_axes = named_axes(
        [*((axis.name, axis.extent) for axis in old.axes), (loop, spans[loop])],
        [(other, spans[other]) for other in rest],
    )
    leaves: dict[str, Expr] = dict(zip([loop, *rest], (axes[-1], *reduce_axes), strict=True))
    leaves |= {other.name: index.ZERO for other in stage.loops if not other.reduces}
    values, limits = axis_values(stage, spans, leaves)
    reducing = [value < limit for value, limit in limits if value.vars & {*reduce_axes, axes[-1]}]
    renamed: dict[Axis, Expr] = dict(zip(old.axes, axes, strict=False))
    renamed |= {axis: values[axis.name] for axis in old.reduce_axes}
    wide = "float32" if old.dtype == "float16" else old.dtype  # only the total is rounded
    term = substitute(old.term, renamed).astype(wide)
    term = scalar.where(scalar.all_of(reducing), term, scalar.identity_of(old.reduction, wide))
    term = without_unit_axes(term, axes + reduce_axes)
    partial = Definition(name, axes, term, reduce_axes, old.reduction if rest else None, "rfactor")
    over = Axis(axes[-1].name, axes[-1].extent, reduces=True)
    total = without_unit_axes(partial.at(*old.axes, over), (*old.axes, over))
    final = Definition(old.name, old.axes, total, (over,), old.reduction, rounded_to=old.dtype)
    return partial, final


def slides(position: Expr) -> bool:
    """Whether different points share a value of this index, as in a window that overlaps."""
    terms = sorted(index.terms_of(position)[0].items(), key=lambda pair: abs(pair[1]))
    reach = 0.0
    for term, coefficient in terms:
        if isinstance(term, Axis):
            if abs(coefficient) <= reach:
                return True
            reach += abs(coefficient) * term.hi
    return False
