"""Plain Python, compiled to the loop IR: for shape functions, sorting, scatter and the like.

    def count_above(x, limit, out):
        count = 0
        for i in range(x.size):
            if x.flat[i] > limit:
                count += 1
        out[()] = count

    function(count_above, [x, out], x, 0.5, out)

Whatever is known while compiling (numbers, strings, tuples, lists, functions) is computed then, by
Python. Sizes and elements that are not become statements. Calls of other Python functions are
inlined, loops over tuples and lists are unrolled, and `range` and `while` loops run at run time.
Arithmetic on Python's own numbers is done in int64 and float64.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loopwright.compute_dag import Dim, Expr
from loopwright.lowering import ir
from loopwright.script.builder import Builder, Hints, Retry
from loopwright.script.statements import Interpreter
from loopwright.script.values import Array, empty, parallel, zeros

__all__ = ["Array", "empty", "function", "parallel", "zeros"]


def function(
    fn: Callable[..., Any],
    buffers: Sequence[ir.Buffer],
    *args: Any,
    keywords: Mapping[str, Any] | None = None,
    inputs: Sequence[ir.Buffer] = (),
    checked: bool = True,
    name: str | None = None,
) -> ir.Function:
    """The function over `buffers` that runs `fn(*args, **keywords)`.

    Each of the buffers among the arguments, in tuples and lists too, arrives as an `Array`; writing
    to one of `inputs` is refused. The function takes the dims that it uses, in order of appearance.
    Unless `checked` is false, an index out of range fails the call.
    """
    title = name or getattr(fn, "__name__", "script")

    def convert(value: Any) -> Any:
        if isinstance(value, ir.Buffer):
            return Array(value, value.shape)
        return type(value)(map(convert, value)) if type(value) in (tuple, list) else value

    hints = Hints()
    while True:
        builder = Builder(hints, checked, inputs)
        named = {key: convert(value) for key, value in (keywords or {}).items()}
        try:
            with builder.owning_block() as body:
                Interpreter(builder).run(fn, convert(args), named)
        except Retry:
            continue
        return ir.Function(title, tuple(buffers), _dims_of(buffers, tuple(body)), tuple(body))


def _dims_of(buffers: Sequence[ir.Buffer], body: ir.Block) -> tuple[Dim, ...]:
    places = [extent for buffer in buffers for extent in buffer.shape]
    for stmt in ir.walk(body):
        places += stmt.buffer.shape if isinstance(stmt, ir.Allocate) else ir.exprs_of(stmt)
    exprs = [e for e in dict.fromkeys(places) if isinstance(e, Expr)]
    return tuple({node: None for e in exprs for node in e.walk() if isinstance(node, Dim)})
