"""Appending to a cache that has spare capacity, in the memory of the stream that owns it."""

from __future__ import annotations

from dataclasses import replace

from loopwright.compute_dag import Extent, Tensor
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.functions import maximum, minimum
from loopwright.graph.ops.loop_builder import LoopBuilder
from loopwright.graph.ops.routines.defining import copying
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.lowering import ir
from loopwright.script import Array

#: The name of the one routine that writes to an input of the program.
APPEND = "append_in_place"


@operator(Pattern.OPAQUE)
def append_in_place(
    cache: Tensor, new: Tensor, starts: Tensor | None, *, axis: int, length: Extent
) -> ir.Function:
    """`cache`, with `new` written along an axis so that it ends at `length`.

    With `starts`, each index of axis 0 has its own first position, and zeros follow up to `length`.
    The caller has checked that the shapes agree, and that `length` is within the capacity.
    """
    operands = [tensor for tensor in (cache, new, starts) if tensor is not None]
    buffers = [ir.Buffer(tensor.name, tensor.dtype, tensor.shape) for tensor in operands]
    result = ir.Buffer("result", cache.dtype, cache.shape)
    capacity, count = cache.shape[axis], new.shape[axis]
    lines, width = index.product(new.shape[:axis]), index.product(new.shape[axis + 1 :])
    source, target = Array(buffers[1], new.shape), Array(result, cache.shape)

    b = LoopBuilder()
    with b.loop("line", lines) as line:
        start = length - count
        if starts is not None:
            wanted = scalar.cast(buffers[2][line // index.product(new.shape[1:axis])], "int64")
            start = b.let("start", maximum(minimum(wanted, start), 0))
        first = b.let("first", (line * capacity + start) * width)
        with b.vectors(count * width) as i:
            b.store(target.element(first + i), source.element(line * count * width + i))
        if starts is not None:
            with b.vectors((length - start - count) * width) as i:
                b.store(target.element(first + count * width + i), 0)
    made = b.function(APPEND, [*buffers, result])
    return replace(made, body=(copying(buffers[0], result), *made.body))
