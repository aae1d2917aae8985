"""A model's inputs and outputs that are not tensors of numbers.

vm/interface.py lists the forms in which a program takes and gives them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import onnx

from loopwright.errors import InputError, UnsupportedError
from loopwright.frontend.onnx.dimensions import declared_shape
from loopwright.frontend.onnx.lists import Lists, element_types, is_list, is_sequence
from loopwright.frontend.onnx.optionals import element_of, parts_of
from loopwright.frontend.onnx.specializing import NeedsValues
from loopwright.frontend.onnx.tagged import MAP, OPTIONAL, STRINGS, Maps, codes_of, tag_of
from loopwright.frontend.onnx.tensors import dtype_of
from loopwright.graph import ir
from loopwright.graph.ir.types import ANY, TensorType, TupleType, Type
from loopwright.graph.tracing.builder import constant, fields, make_tuple
from loopwright.vm.interface import STRING, ValueType

#: The layout of an optional that is left out; see `layout_of`.
_ABSENT = (-1,)


def value_type(value: onnx.ValueInfoProto, role: str) -> ValueType:
    try:
        return _value_type(value.type)
    except (InputError, UnsupportedError) as error:
        raise type(error)(f"{role} {value.name!r}: {error}") from None


def special_types(values: Iterable[onnx.ValueInfoProto], role: str) -> dict[str, ValueType]:
    """The types that are not those of tensors of numbers, by name."""
    types = {value.name: value_type(value, role) for value in values}
    return {name: type_ for name, type_ in types.items() if not type_.is_plain}


def _value_type(proto: onnx.TypeProto) -> ValueType:
    match kind := proto.WhichOneof("value"):
        case None | "tensor_type":
            shape = declared_shape(onnx.ValueInfoProto(type=proto))
            return ValueType("tensor", _dtype(proto.tensor_type.elem_type), shape)
        case "sequence_type":
            return ValueType("seq", element=_value_type(proto.sequence_type.elem_type))
        case "optional_type":
            return ValueType("optional", element=_value_type(proto.optional_type.elem_type))
        case "map_type":
            values = replace(_value_type(proto.map_type.value_type), shape=None)
            return ValueType("map", _dtype(proto.map_type.key_type), element=values)
    raise UnsupportedError(f"a {kind} is not supported")


def _dtype(code: int) -> str:
    return STRING if code == onnx.TensorProto.STRING else dtype_of(code) if code else "?"


def held_as(dtype: Any) -> Any:
    return "int64" if dtype == STRING else dtype


def layout_of(value: Any, type_: ValueType | None) -> tuple[int, ...]:
    """What a model can be specialised on, short of an input's data.

    That is the shape of a tensor. For the other kinds it is the ranks of the tensors inside, or
    their one rank if they all have the same.
    """
    if type_ is None or type_.kind == "tensor":
        return tuple(value.shape)
    if value is None:
        return _ABSENT
    if isinstance(value, dict):
        return ()
    ranks = tuple(item.ndim for item in value) if isinstance(value, list) else (value.ndim,)
    return ranks[:1] if len(set(ranks)) == 1 else ranks


class Container:
    """An input that is a sequence, a map or an optional, in one layout or in any."""

    def __init__(
        self, name: str, declared: ValueType, layout: Sequence[int] | None, lists: Lists
    ) -> None:
        self._lists, self._layout = lists, None if layout is None else tuple(layout)
        self._is_optional = declared.kind == "optional"
        held = declared.inner if self._is_optional else declared
        tensor = held if held.kind == "tensor" else held.inner
        if held.kind == "optional" or tensor.kind != "tensor":
            raise UnsupportedError(f"input {name!r} is {declared}, which is not supported")
        if "?" in (tensor.dtype, held.dtype if held.kind == "map" else ""):
            raise InputError(f"input {name!r} has no type")
        if layout is None and tensor.shape is None and held.kind != "map":
            raise NeedsValues(f"the model leaves the rank of {name!r} open", shapes=[name])
        self._kind, self._keys, self._dtype = held.kind, held.dtype, tensor.dtype
        # Elements may differ in size, so the names of their dimensions tie nothing together.
        stated = tuple(size if isinstance(size, int) else None for size in tensor.shape or ())
        ranks = [len(stated)] if layout is None else [] if self._layout == _ABSENT else layout
        shapes = [stated if rank == len(stated) else (None,) * rank for rank in ranks]
        self._elements = [TensorType(shape, held_as(tensor.dtype)) for shape in shapes]
        if held.kind == "seq" and len(shapes) == 1:
            held = replace(held, element=replace(tensor, shape=shapes[0]))
        self.value_type = replace(declared, element=held) if self._is_optional else held

    @property
    def parameter_type(self) -> Type:
        inner: Type
        if self._layout == _ABSENT:
            inner = TupleType(())
        elif self._kind == "map":
            dtypes = self._keys, self._dtype
            inner = TupleType(tuple(TensorType([ANY], held_as(dtype)) for dtype in dtypes))
        elif self._kind == "tensor":
            (inner,) = self._elements
        elif len(self._elements) == 1:
            inner = self._lists.bare_type(self._elements[0])
        else:
            inner = TupleType(tuple(self._elements))
        return TupleType((TensorType((), "bool"), inner)) if self._is_optional else inner

    def value(self, parameter: ir.Node) -> ir.Node:
        if not self._is_optional:
            return self._held(parameter)
        if self._layout == _ABSENT:
            return OPTIONAL.wrap(constant(False), make_tuple(()))
        flag, inner = fields(parameter)
        return OPTIONAL.wrap(flag if self._layout is None else constant(True), self._held(inner))

    def _held(self, bare: ir.Node) -> ir.Node:
        if self._kind == "map":
            return MAP.wrap(*map(typed, fields(bare), (self._keys, self._dtype)))
        if self._kind == "seq" and len(self._elements) == 1:
            bare = self._lists.from_bare(bare, self._elements[0])
        return typed(bare, self._dtype)


def typed(value: ir.Node, dtype: str | None) -> ir.Node:
    return STRINGS.wrap(value) if dtype == STRING else value


def lowered(result: ir.Node, declared: ValueType) -> tuple[ir.Node, ValueType]:
    """An output in the form that a program gives, and the type that it turned out to have."""
    if declared.kind == "optional" or (tag_of(result) is OPTIONAL and str(declared) == "?"):
        flag, inner = parts_of(result)
        held = declared.element or declared
        if isinstance(flag, ir.Constant) and not flag.array:
            return make_tuple([flag, make_tuple(())]), ValueType("optional", element=held)
        inner, held = lowered(inner, held)
        return make_tuple([flag, inner]), ValueType("optional", element=held)
    result = element_of(result)
    if isinstance(tag := tag_of(result), Maps):
        key = STRING if isinstance(tag.keys[0], str) else "int64"
        each = ValueType("map", key, element=ValueType("tensor", "float32"), keys=tag.keys)
        return fields(result)[0], ValueType("seq", element=each)
    if tag is MAP:
        keys, values, _ = fields(result)
        type_ = ValueType("map", _dtype_in(keys), element=ValueType("tensor", _dtype_in(values)))
        return make_tuple(map(codes_of, (keys, values))), type_
    bare = codes_of(result)
    if not is_sequence(bare):
        return bare, ValueType("tensor", _dtype_in(result))
    dtypes = [STRING] if tag is STRINGS else [type_.dtype for type_ in element_types(bare)]
    dtype = dtypes[0] if dtypes else (declared.element or declared).dtype
    type_ = ValueType("seq", element=ValueType("tensor", dtype))
    return make_tuple(fields(bare)[:2]) if is_list(bare) else bare, type_


def _dtype_in(value: ir.Node) -> str:
    return STRING if tag_of(value) is STRINGS else value.dtype


def fits(made: ValueType | None, declared: ValueType | None) -> bool:
    """Shapes are not compared: exporters often leave stale ones on outputs."""
    if made is None or declared is None or (declared.kind, declared.dtype) == ("tensor", "?"):
        return True
    alike = made.kind == declared.kind and declared.dtype in ("?", made.dtype)
    return alike and fits(made.element, declared.element)
