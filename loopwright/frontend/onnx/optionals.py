"""Optionals through branches and loops, where both sides need a value of one type."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx

from loopwright.frontend.onnx.lists import is_sequence
from loopwright.frontend.onnx.tagged import OPTIONAL, STRINGS, codes_of, tag_of
from loopwright.frontend.onnx.tensors import DTYPES
from loopwright.graph import ir
from loopwright.graph.ir.types import TensorType, TupleType
from loopwright.graph.tracing.builder import Scope, constant, fields, make_tuple, require
from loopwright.graph.tracing.values import as_condition

Values = Sequence[ir.Node]


def parts_of(value: ir.Node) -> tuple[ir.Node, ir.Node]:
    """The flag and the value of an optional. Any other value counts as one that is present."""
    if tag_of(value) is not OPTIONAL:
        return constant(True), value
    flag, inner, _ = fields(value)
    return flag, inner


def element_of(value: ir.Node) -> ir.Node:
    flag, inner = parts_of(value)
    require(as_condition(flag), "the optional is empty")
    return inner


def empty_optional(declared: onnx.TypeProto) -> ir.Node:
    tensor, blank = declared.tensor_type, make_tuple(())
    if tensor.elem_type in DTYPES and tensor.HasField("shape"):
        blank = constant(np.zeros([0] * len(tensor.shape.dim), DTYPES[tensor.elem_type]))
    return OPTIONAL.wrap(constant(False), blank)


def _is_absent(flag: ir.Node) -> bool:
    return isinstance(flag, ir.Constant) and not flag.array


def _blank_like(value: ir.Node) -> Callable[[], ir.Node]:
    """What makes a value that has the rank and dtype of this one, and is never read."""
    is_strings, type_ = tag_of(value) is STRINGS, value.type
    if is_strings and isinstance(type_, TupleType):
        type_ = type_.fields[0]

    def make() -> ir.Node:
        if not isinstance(type_, TensorType):
            blank = make_tuple(())
        else:
            shape = [e if isinstance(e, int) else 0 for e in type_.shape]
            blank = constant(np.zeros(shape, type_.dtype))
        return STRINGS.wrap(blank) if is_strings else blank

    return make


def across_branches(
    reconcile: Callable[[Sequence[Scope], Values], Values], scopes: Sequence[Scope], results: Values
) -> Values:
    """`reconcile`, which sees inside the optionals and strings among two branches' results."""
    rows = []
    for scope, result in zip(scopes, results, strict=True):
        with scope:
            rows.append(list(fields(result)))
    columns = list(zip(*rows, strict=False))
    if not any(tag_of(value) for column in columns for value in column):
        return reconcile(scopes, results)
    flags: list[dict[int, ir.Node]] = [{}, {}]
    for place, column in enumerate(columns):
        if OPTIONAL in map(tag_of, column):
            for scope, row, own in zip(scopes, rows, flags, strict=True):
                with scope:
                    own[place], row[place] = parts_of(row[place])
            for side, scope in enumerate(scopes):
                if _is_absent(flags[side][place]):
                    with scope:
                        rows[side][place] = _blank_like(rows[1 - side][place])()
    texts = {
        i for i, pair in enumerate(zip(*rows, strict=False)) if {*map(tag_of, pair)} == {STRINGS}
    }
    bare = []
    for scope, row in zip(scopes, rows, strict=True):
        with scope:
            bare.append(make_tuple(codes_of(x) if i in texts else x for i, x in enumerate(row)))
    made = []
    for scope, result, own in zip(scopes, reconcile(scopes, bare), flags, strict=True):
        with scope:
            row = [STRINGS.wrap(x) if i in texts else x for i, x in enumerate(fields(result))]
            row = [OPTIONAL.wrap(own[i], x) if i in own else x for i, x in enumerate(row)]
            made.append(make_tuple(row))
    return made


class LoopVariables:
    """The variables of a Loop, with each optional as its value and, after the others, its flag."""

    def __init__(self, body: onnx.GraphProto, initial: Values) -> None:
        self._count, self._returned = len(initial), [value.type for value in body.output[1:]]
        taken = {
            i for i, value in enumerate(body.input[2:]) if value.type.HasField("optional_type")
        }
        self._places = [i for i, x in enumerate(initial) if i in taken or tag_of(x) is OPTIONAL]

    def opened(self, values: Values, before: Values = ()) -> list[ir.Node]:
        """Values after the variables stay last. An empty optional keeps its value from `before`."""
        row, flags = list(values), []
        for place in self._places if len(row) >= self._count else ():
            flag, row[place] = parts_of(row[place])
            if before and _is_absent(flag) and not is_sequence(before[place]):
                row[place] = before[place]
            flags.append(flag)
        return [*row[: self._count], *flags, *row[self._count :]]

    def closed(self, state: Values) -> list[ir.Node]:
        row = list(state[: self._count])
        for place, flag in zip(self._places, state[self._count :], strict=True):
            row[place] = OPTIONAL.wrap(flag, row[place])
        return row

    def results(self, state: Values) -> list[ir.Node]:
        """They have the types that the body gives, which need not be optionals."""
        row = self.closed(state)
        for place, declared in enumerate(self._returned[: self._count]):
            if declared.WhichOneof("value") not in (None, "optional_type"):
                row[place] = element_of(row[place])
        return row
