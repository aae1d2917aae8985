"""The types of values. Ranks and dtypes are static; an extent is an int or an Expr over Dims."""

from __future__ import annotations

import operator
import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from loopwright.compute_dag import Dim, Expr, Extent, placeholder
from loopwright.compute_dag.expr import dtypes, index
from loopwright.errors import InputError, ShapeError, suggest
from loopwright.graph.ir.sugar import OVERLOADS

if TYPE_CHECKING:
    from loopwright.graph.ir.nodes import Node
    from loopwright.runtime.values import DataValue

#: An unknown extent in a declared type. Two of them need not be equal, so the type of a tensor
#: value never holds one: each becomes a Dim of its own.
ANY = Dim("?")

Shape: TypeAlias = tuple[Extent, ...]


@dataclass(frozen=True, slots=True, init=False, repr=False)
class TensorType:
    """`TensorType((3, "batch", Any), "float32")`: a fixed, a named and an unknown extent."""

    shape: Shape
    dtype: str

    def __init__(self, shape: Iterable[typing.Any] = (), dtype: typing.Any = "float32") -> None:
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise InputError(f"a shape is a tuple of extents, not {shape!r}")
        object.__setattr__(self, "shape", tuple([_as_extent(size) for size in shape]))
        object.__setattr__(self, "dtype", dtypes.as_dtype(dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        return index.product(self.shape)

    @property
    def nbytes(self) -> Extent:
        return index.product((*self.shape, dtypes.ITEM_BYTES[self.dtype]))

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, slots=True, repr=False)
class TupleType:
    fields: tuple[Type, ...]

    def __repr__(self) -> str:
        return f"({', '.join(map(repr, self.fields))}{',' * (len(self.fields) == 1)})"


@dataclass(frozen=True, slots=True, init=False, repr=False)
class FunctionType:
    parameters: tuple[Type, ...]
    result: Type

    def __init__(self, parameters: Iterable[typing.Any], result: typing.Any) -> None:
        object.__setattr__(self, "parameters", tuple(map(as_type, parameters)))
        object.__setattr__(self, "result", as_type(result))

    def __repr__(self) -> str:
        return f"fn({', '.join(map(repr, self.parameters))}) -> {self.result}"


class DataType:
    """An algebraic data type, such as a list or a tree. `case` adds its constructors."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.constructors: list[Constructor] = []

    def case(self, name: str, *fields: typing.Any) -> Constructor:
        """A new constructor. Its fields may have any type, this one included."""
        if any(other.name == name for other in self.constructors):
            raise InputError(f"{self.name} already has a constructor named {name!r}")
        types = tuple(map(as_type, fields))
        if named := sorted(d.name for field in types for d in dims_of(field)):
            raise InputError(
                f"{self.name}.{name} uses the dimension {named[0]!r}, but a data type outlives "
                "the function that knows it; use a fixed size or Any"
            )
        self.constructors.append(Constructor(self, name, len(self.constructors), types))
        return self.constructors[-1]

    def __getitem__(self, name: str) -> Constructor:
        known = {constructor.name: constructor for constructor in self.constructors}
        if name not in known:
            raise InputError(f"{self.name} has no constructor {name!r}; {suggest(name, known)}")
        return known[name]

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Constructor:
    data_type: DataType
    name: str
    tag: int
    fields: tuple[Type, ...]

    def __call__(self, *fields: typing.Any) -> Node | DataValue:
        """A node while a function is being traced; otherwise a value to pass to a model."""
        value: Node | DataValue = OVERLOADS["construct"](self, fields)
        return value

    def __repr__(self) -> str:
        return f"{self.data_type.name}.{self.name}"


Type: TypeAlias = TensorType | TupleType | FunctionType | DataType
NOTHING = TupleType(())


def _as_extent(size: typing.Any) -> Extent:
    if type(size) is int and 0 <= size < 2**62:
        return size
    if size is None or size is typing.Any:
        return ANY
    if isinstance(size, str) and size:
        if size.startswith("?") and size != ANY.name:
            raise InputError(f"a dimension's name cannot start with '?', as {size!r} does")
        return Dim(size)
    if not isinstance(size, Expr) and hasattr(size, "__index__") and operator.index(size) < 0:
        raise ShapeError(f"an extent cannot be {size}; use Any for one that is unknown")
    return placeholder((size,), "bool", "a tensor").shape[0]


def as_type(value: typing.Any) -> Type:
    """A Python tuple of types is a TupleType."""
    if isinstance(value, TensorType | TupleType | FunctionType | DataType):
        return value
    if isinstance(value, tuple | list):
        return TupleType(tuple(map(as_type, value)))
    raise InputError(f"expected a type, such as TensorType((3, 'n'), 'float32'), not {value!r}")


def map_extents(type_: Type, rule: Callable[[Expr], Extent]) -> Type:
    """The type with `rule` applied to each extent that is neither an int nor ANY."""
    if isinstance(type_, TensorType):
        if all(isinstance(e, int) for e in type_.shape):
            return type_
        shape = [e if isinstance(e, int) or e is ANY else rule(e) for e in type_.shape]
        return TensorType(shape, type_.dtype)
    if isinstance(type_, TupleType):
        return TupleType(tuple(map_extents(field, rule) for field in type_.fields))
    if isinstance(type_, FunctionType):
        parameters = [map_extents(parameter, rule) for parameter in type_.parameters]
        return FunctionType(parameters, map_extents(type_.result, rule))
    return type_


def tensors_of(type_: Type) -> Iterator[TensorType]:
    """The tensors in nested tuples, left to right."""
    if isinstance(type_, TensorType):
        yield type_
    elif isinstance(type_, TupleType):
        for field in type_.fields:
            yield from tensors_of(field)


def dims_in(extents: Iterable[typing.Any]) -> list[Dim]:
    """The Dims in some expressions, in the order in which they first appear."""
    found: dict[Dim, None] = {}
    for e in extents:
        if isinstance(e, Expr):
            parts = e.walk() if len(e.vars) > 1 else e.vars
            found.update((part, None) for part in parts if type(part) is Dim and part is not ANY)
    return list(found)


def dims_of(type_: Type) -> list[Dim]:
    return dims_in(extent for tensor in tensors_of(type_) for extent in tensor.shape)
