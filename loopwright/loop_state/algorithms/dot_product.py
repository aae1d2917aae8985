"""Sums of products of narrow numbers, restated over 32-bit words that hold two or four of them.

The result is an ordinary contraction whose term is one of DOTS, or "dot_bf16". So every other step
applies to it, and the back end maps it onto vpmaddwd, VNNI, vdpbf16ps or sdot where there is one.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, reduce

from loopwright.compute_dag import Axis, Expr, Extent, Load, Op
from loopwright.compute_dag.access import summed_factors
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.numerics import DOTS
from loopwright.compute_dag.expr.rewrite import substitute
from loopwright.errors import ScheduleError
from loopwright.loop_state.algorithms.rewrites import safely, slides
from loopwright.loop_state.definition import Definition, named_axes, without_unit_axes


def narrow_operands(definition: Definition) -> tuple[Load, Load] | None:
    """The two loads, if the definition is `sum(int32(a[...]) * int32(b[...]))`, or the same in
    float32 of two uint16 that are the bits of bfloat16."""
    sides = summed_factors(definition)
    if sides is not None and definition.dtype == "float32":
        left, right = map(_bfloat16_load, sides)
        return None if left is None or right is None else (left, right)
    if sides is None or definition.dtype != "int32" or not all(is_op(s, "cast") for s in sides):
        return None
    a, b = (side.args[0] for side in sides)
    narrow = a.dtype in ("int8", "uint8", "int16") and b.dtype in ("int8", "uint8", "int16")
    return (a, b) if narrow and isinstance(a, Load) and isinstance(b, Load) else None


def _bfloat16_load(value: Expr) -> Load | None:
    bits = [load for load in value.loads() if load.dtype == "uint16"]
    return next((load for load in bits if value is scalar.from_bfloat16(load)), None)


@lru_cache(256)
def as_words(
    definition: Definition,
    axis_name: str,
    width: int,
    names: tuple[str, str],
    shapes: tuple[tuple[Extent, ...], ...],
    constant: tuple[bool, ...],
) -> tuple[Definition, Definition, Definition]:
    """The two stages that build words, and the contraction over them.

    A pair of bytes of a `constant` operand is stored as two bytes, and widened as it is read.
    """
    operands = narrow_operands(definition)
    assert operands is not None
    axis = definition.all_axes[axis_name]
    if not axis.reduces or not all(axis in load.vars for load in operands):
        raise ScheduleError(
            f"{axis_name} must be a reduce axis of both operands of {definition.name}"
        )
    dtypes = tuple(load.dtype for load in operands)
    if width not in (2, 4) or (width == 4 and max(map(ITEM_BYTES.__getitem__, dtypes)) > 1):
        raise ScheduleError(f"a word holds 2 values, or 4 of 8 bits; not {width} of {dtypes}")
    word = Axis(axis.name, index.ceildiv(axis.extent, width), reduces=True)
    stages: list[Definition] = []
    reads: list[Expr] = []
    for load, name, shape, fixed in zip(operands, names, shapes, constant, strict=True):
        whole, indices = _without_windows(load, shape, axis)
        valid = safely(definition, whole, shape)
        used = [a for a in (*definition.all_axes.values(), *indices) if a in whole.vars]
        used.sort(key=lambda a: next(i for i, e in enumerate(whole.args) if a in e.vars))
        axes, _ = named_axes([(a.name, (word if a is axis else a).extent) for a in used])
        halved = fixed and width == 2 and ITEM_BYTES[load.dtype] == 1
        dtype = "int16" if halved else "int32"
        term = _word(whole, dict(zip(used, axes, strict=True)), axis, width, valid, dtype)
        stages.append(Definition(name, axes, without_unit_axes(term, axes), role="words"))
        read = stages[-1].at(*(word if a is axis else indices.get(a, a) for a in used))
        reads.append(Op(f"widen_{load.dtype}_pair", (read,), "int32") if halved else read)
    if width == 4 and dtypes == ("int8", "uint8"):
        reads, dtypes = reads[::-1], dtypes[::-1]
    pairs = "dot_bf16" if definition.dtype == "float32" else "dot_i16"
    op = pairs if width == 2 else next(op for op, pair in DOTS.items() if pair == dtypes)
    reduce_axes = tuple(word if a is axis else a for a in definition.reduce_axes)
    term = without_unit_axes(Op(op, tuple(reads), definition.dtype), reduce_axes)
    return (
        stages[0],
        stages[1],
        Definition(definition.name, definition.axes, term, reduce_axes, "sum"),
    )


@lru_cache(256)
def with_unsigned_left(
    definition: Definition, names: tuple[str, ...], shapes: tuple[tuple[Extent, ...], ...]
) -> tuple[Definition, ...]:
    """The left operand plus 128, the sums of the right one, their contraction, and the result."""
    operands = narrow_operands(definition)
    assert operands is not None
    left, right = operands
    if safely(definition, right, shapes[1]) is not scalar.TRUE:
        raise ScheduleError(f"{definition.name} may read {right.source.name} out of its bounds")
    axes, _ = named_axes([("i", extent) for extent in shapes[0]])
    flipped = Load(left.source, axes).astype("uint8") ^ 128
    unsigned = Definition(names[0], axes, without_unit_axes(flipped, axes))
    kept = tuple(axis for axis in definition.axes if axis in right.vars)
    totals = Definition(names[1], kept, right.astype("int32"), definition.reduce_axes, "sum")
    term = unsigned.at(*left.args).astype("int32") * right.astype("int32")
    shifted = replace(definition, name=names[2], term=term)
    difference = shifted.at(*definition.axes) - totals.at(*kept) * 128
    result = Definition(
        definition.name, definition.axes, without_unit_axes(difference, definition.axes)
    )
    return unsigned, totals, shifted, result


def _without_windows(
    load: Load, shape: tuple[Extent, ...], axis: Axis
) -> tuple[Load, dict[Axis, Expr]]:
    """The load with an axis over each dimension that a window slides along, and the indices that
    those axes stand for. Words are then made once, and not for every position of the window."""
    args, indices = list(load.args), {}
    for place, at in enumerate(load.args):
        if slides(at) and axis not in at.vars and not at.reads:
            args[place] = own = Axis(f"p{place}", shape[place], serial=-1)
            indices[own] = at
    return Load(load.source, tuple(args)), indices


def _word(
    load: Load, values: dict[Axis, Axis], axis: Axis, width: int, valid: Expr, dtype: str
) -> Expr:
    positions = [values[axis] * width + place for place in range(width)]
    fields = [
        scalar.where(valid & (at < axis.extent), substitute(load, {**values, axis: at}), 0)
        for at in positions
    ]
    return word_of(fields, dtype)


def word_of(fields: Sequence[Expr], dtype: str) -> Expr:
    """The fields side by side, the first in the lowest bits."""
    bits = 8 * ITEM_BYTES[dtype] // len(fields)
    mask = (1 << bits) - 1
    placed = [(field.astype("int32") & mask) << (bits * at) for at, field in enumerate(fields)]
    return reduce(operator.or_, placed).astype(dtype)
