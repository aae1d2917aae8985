"""Shape functions that users write in plain Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from loopwright import script
from loopwright.compute_dag import Dim, Expr, Extent, Tensor
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import INDEX
from loopwright.errors import InputError
from loopwright.graph.ir import Node
from loopwright.graph.ir.types import Shape
from loopwright.graph.ops.slicing import strided_slice
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.base_operator import flatten
from loopwright.graph.tracing.operator import Operator, Pattern
from loopwright.lowering import ir as loop_ir

_SLOTS = 64  # a flag, then the sizes of all results


@dataclass(eq=False)
class ShapeFunction:
    """Takes its operator's arguments, with a shape in place of each tensor not named in `data`."""

    function: Callable[..., Any]
    data: tuple[str, ...]
    priority: int

    def apply(self, op: Operator, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """The operator's result, in the shape that this function gives."""
        with builder.concerning(op.name):
            shapes = self.shapes(op, operands, attrs)
        if op.priority and "shape" in attrs:
            return op.apply(operands, {**attrs, "shape": shapes[0] if len(shapes) == 1 else shapes})
        result = op.apply(operands, attrs)
        results = result if isinstance(result, tuple) else (result,)
        if len(results) != len(shapes):
            raise InputError(f"{op.name} has {len(results)} results, but got {len(shapes)} shapes")
        with builder.concerning(op.name):
            parts = tuple(map(_leading_part, results, shapes))
        return parts if isinstance(result, tuple) else parts[0]

    def shapes(
        self, op: Operator, operands: Sequence[Any], attrs: Mapping[str, Any]
    ) -> tuple[Shape, ...]:
        args, layout = flatten(operands)
        pairs = zip(op.operands, operands, strict=True)
        read, _ = flatten([operand for p, operand in pairs if p.name in self.data])
        wanted = [
            p.name in self.data
            for p, operand in zip(op.operands, operands, strict=True)
            for _ in flatten([operand])[0]
        ]
        shapes = [None if w else builder.shape_now(a) for a, w in zip(args, wanted, strict=True)]
        given = {k: v for k, v in attrs.items() if not (op.priority and k == "shape")}
        returned: list[Any] = []
        # A new _Call defeats memoisation: `returned` is filled only when the script is compiled.
        call = _Call(op, layout, given, returned)
        sizes: Node = self._routine.apply([list(read)], {"shapes": shapes, "call": call})
        builder.require(builder.read(sizes, 0, 1) == 1, "the shape function gave no result")
        slots = itertools.count(1)
        return tuple(
            tuple(_size(value, sizes, next(slots)) for value in shape) for shape in returned[-1]
        )

    @cached_property
    def _routine(self) -> Operator:
        def shape_function(data: list[Tensor], *, shapes: Any, call: _Call) -> loop_ir.Function:
            buffers = [loop_ir.Buffer(t.name, t.dtype, t.shape) for t in data]
            out, unread = loop_ir.Buffer("sizes", INDEX, (_SLOTS,)), iter(buffers)
            items = [next(unread) if shape is None else shape for shape in shapes]
            args, keywords = call.op.invoke(lambda *a, **k: (a, k), call.layout, items, call.attrs)
            arguments = (self.function, args, out, call.returned.append)
            name = f"shape_of_{call.op.name}"
            return script.function(
                _store, [*buffers, out], *arguments, keywords=keywords, inputs=buffers, name=name
            )

        return Operator("shape_function", shape_function, Pattern.OPAQUE, fold=False)


@dataclass(eq=False, repr=False)
class _Call:
    op: Operator
    layout: Any
    attrs: Mapping[str, Any]
    returned: list[Any]

    def __repr__(self) -> str:
        return self.op.name


def _store(function: Any, args: Any, out: Any, report: Any, /, **attrs: Any) -> None:
    """Compiled by `script`, with the user's function inlined."""
    result = function(*args, **attrs)
    assert isinstance(result, (tuple, list)), "a shape function returns a tuple of sizes"
    shapes = result if len(result) > 0 and isinstance(result[0], (tuple, list)) else [result]
    report(shapes)
    sizes = [size for shape in shapes for size in shape]
    for place, size in enumerate(sizes):
        assert size >= 0, f"the shape function gave the size {size}"
        assert size % 1 == 0, "the shape function gave a size that is not a whole number"
        out[place + 1] = size
    out[0] = 1


def _size(value: Any, sizes: Node, slot: int) -> Extent:
    """A size as an expression where it is one, so that later types stay exact."""
    if isinstance(value, int) and value >= 0:
        return int(value)
    is_size = isinstance(value, Expr) and value.dtype == INDEX and not value.reads
    if is_size and value.lo >= 0 and all(isinstance(var, Dim) for var in value.vars):
        return builder.simplify(value)
    return index.as_extent(builder.read(sizes, slot, 1))


def _leading_part(result: Node, shape: Shape) -> Node:
    message = "its shape function gives {}, but it computes only {}"
    builder.require(len(shape) == result.ndim, message, shape, result.shape)
    for wanted, size in zip(shape, result.shape, strict=True):
        builder.require(wanted <= size, message, shape, result.shape)
    return strided_slice(result, [0] * len(shape), list(shape))
