"""The declared sizes of a model's inputs, whose names may be expressions such as "past + seq"."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import onnx

from loopwright.compute_dag import Dim, Expr, Extent
from loopwright.compute_dag.evaluate import size_of
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.functions import maximum, minimum

# What exporters write for a size with no name. Names that start with "?" are the compiler's own.
_UNKNOWN = re.compile(r"|\?.*|None|-\d+", re.DOTALL)
_LONGEST_EXPRESSION = 200
_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS = {"min": minimum, "max": maximum}

Declared = int | str | None


def declared_shape(value: onnx.ValueInfoProto) -> tuple[Declared, ...] | None:
    """Each size as a number, a name, or None; None for the whole if even the rank is unknown."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(map(_declared_size, value.type.tensor_type.shape.dim))


def _declared_size(dim: onnx.TensorShapeProto.Dimension) -> Declared:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    name = str(dim.dim_param).strip()
    if name.isascii() and name.isdigit() and len(name) < 19:
        return int(name)
    return None if _UNKNOWN.fullmatch(name) else name


def resolve(shapes: dict[str, Sequence[Declared]]) -> dict[str, tuple[Extent, ...]]:
    """The inputs' shapes over dimensions.

    A name is read as an expression when every name in it is some axis by itself, so that the
    inputs determine it. Any other text, such as "batch-size", is simply a name.
    """
    names = frozenset(names_in(shapes.values()))

    def extent(size: Declared, where: str) -> Extent:
        if isinstance(size, str):
            parsed = _parse(size, names)
            return Dim(size) if parsed is None else index.as_extent(parsed)
        while size is None and where in names:
            where += "_"
        return Dim(where) if size is None else size

    return {
        name: tuple(extent(size, f"{name}_dim{axis}") for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def names_in(shapes: Iterable[Sequence[Declared] | None]) -> list[str]:
    """The name of every axis that has one."""
    return [size for shape in shapes for size in shape or () if isinstance(size, str)]


def ties_sizes(shapes: Iterable[Sequence[Declared] | None]) -> bool:
    """Whether the names say that one axis has a size which others decide."""
    names = names_in(shapes)
    distinct = frozenset(names)
    return len(distinct) < len(names) or any(_parse(name, distinct) is not None for name in names)


def unequal_names(
    shapes: Iterable[tuple[Sequence[Declared] | None, Sequence[int]]],
) -> frozenset[str]:
    """The declared names that the actual shapes contradict: with two sizes, or a wrong value."""
    first: dict[str, int] = {}
    unequal = set()
    for declared, actual in shapes:
        for name, size in zip(declared or (), actual, strict=False):
            if isinstance(name, str) and first.setdefault(name, size) != size:
                unequal.add(name)
    names = frozenset(first)
    for name, size in first.items():
        if (formula := _parse(name, names)) is not None and size_of(formula, first) != size:
            unequal.add(name)
    return frozenset(unequal)


def untied(
    shapes: Mapping[str, Sequence[Declared] | None], names: Container[str]
) -> dict[str, tuple[Declared, ...] | None]:
    """The shapes with each of these names on its first axis only, or on none for an expression."""
    seen: set[str] = set()

    def own(size: Declared) -> Declared:
        if not isinstance(size, str) or size not in names:
            return size
        first = size not in seen and size.isidentifier()
        seen.add(size)
        return size if first else None

    return {k: None if shape is None else tuple(map(own, shape)) for k, shape in shapes.items()}


@lru_cache(maxsize=1024)
def _parse(text: str, names: frozenset[str]) -> Expr | None:
    if text.isidentifier() or len(text) > _LONGEST_EXPRESSION:
        return None
    try:
        return _evaluate(ast.parse(text, mode="eval").body, names)
    except (SyntaxError, ValueError):
        return None


def _evaluate(tree: ast.expr, names: Container[str]) -> Expr:
    match tree:
        case ast.Constant(value=int(number)):
            return index.as_index(number)
        case ast.Name(id=name) if name in names:
            return Dim(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand, names)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            result: Expr = _OPERATORS[type(op)](_evaluate(left, names), _evaluate(right, names))
            return result
        case ast.Call(func=ast.Name(id=name), args=[a, b]) if name.lower() in _FUNCTIONS:
            return _FUNCTIONS[name.lower()](_evaluate(a, names), _evaluate(b, names))
    raise ValueError("not an expression over the inputs' dimensions")
