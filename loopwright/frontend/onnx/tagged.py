"""ONNX's strings, optionals and maps as graph values.

Each is a tuple whose last field holds no data: its type, a `Tag`, says what the tuple stands for.
So they pass through branches and loops like any tuple, and no operator takes them for numbers.
"""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.graph import ir
from loopwright.graph.ir.types import DataType, TupleType
from loopwright.graph.tracing.builder import fields, make_tuple
from loopwright.graph.tracing.values import as_node


class Tag(DataType):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.case(name)

    def wrap(self, *parts: ir.Node) -> ir.Node:
        return make_tuple([*parts, as_node(self[self.name]())])


#: Around a tensor or a sequence of int64 codes, which stand for strings.
STRINGS = Tag("Strings")
#: Around a flag and a value. An empty optional whose type is not known yet has the value ().
OPTIONAL = Tag("Optional")
#: Around a vector of keys and one of values.
MAP = Tag("Map")


class Maps(Tag):
    """Around a matrix that stands for a sequence of maps, with a column for each of the keys."""

    def __init__(self, keys: Sequence[int | str]) -> None:
        super().__init__("Maps")
        self.keys = tuple(keys)


def tag_of(value: ir.Node | None) -> Tag | None:
    parts = value.type.fields if value is not None and isinstance(value.type, TupleType) else ()
    return parts[-1] if parts and isinstance(parts[-1], Tag) else None


def codes_of(value: ir.Node) -> ir.Node:
    """The codes of strings. Any other value is given back as it is."""
    return fields(value)[0] if tag_of(value) is STRINGS else value
