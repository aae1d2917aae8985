"""An ONNX node as its converter sees it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import AttributeProto

from loopwright.compute_dag import Extent
from loopwright.errors import InputError, ShapeError, UnsupportedError
from loopwright.frontend.onnx import schemas
from loopwright.frontend.onnx.extensions import MICROSOFT
from loopwright.frontend.onnx.precision import convert_promoted, convert_widened
from loopwright.frontend.onnx.source import domain_of
from loopwright.frontend.onnx.tensors import is_four_bit, read_four_bit, read_sparse, read_tensor
from loopwright.graph import ir
from loopwright.graph.ir.types import Shape, Type, dims_in
from loopwright.graph.ops.axes import integer_list, normalize_axis
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import array_of, constant, shape_now
from loopwright.graph.tracing.values import view

if TYPE_CHECKING:
    from loopwright.frontend.onnx.namespace import Namespace

#: These operators accept a 4-bit tensor widened to 8 bits. Others would wrap or saturate wrongly.
_TAKE_FOUR_BITS = {(MICROSOFT, "GatherBlockQuantized")} | {
    (domain, name) for domain in ("", MICROSOFT) for name in ("QuantizeLinear", "DequantizeLinear")
}


class OnnxNode:
    """An ONNX node with its inputs and attributes resolved. `node[i]` is the value of input i."""

    def __init__(self, proto: onnx.NodeProto, namespace: Namespace) -> None:
        self.proto, self.namespace = proto, namespace
        self.domain, self.op_type = domain_of(proto.domain), proto.op_type
        self.opset = namespace.opsets.get(self.domain, 1)
        self.schema = schemas.find_schema(self.domain, self.op_type, self.opset)
        self.outputs = tuple(proto.output)
        self.inputs = [self._input(name) if name else None for name in proto.input]
        self.attributes: dict[str, AttributeProto] = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                self.attributes[attribute.name] = attribute
            elif attribute.ref_attr_name in namespace.attributes:
                self.attributes[attribute.name] = namespace.attributes[attribute.ref_attr_name]

    def _input(self, name: str) -> ir.Node | None:
        stored = self.namespace.names[name]
        if is_four_bit(stored) and (self.domain, self.op_type) in _TAKE_FOUR_BITS:
            return constant(read_four_bit(stored, self.namespace.model.folder))
        return self.namespace.value(name)

    def with_inputs(self, inputs: Sequence[ir.Node | None]) -> OnnxNode:
        """The same node, on the same values in other types."""
        other = copy.copy(self)
        other.inputs = list(inputs)
        return other

    def __getitem__(self, place: int) -> ir.Node:
        if (value := self.optional(place)) is None:
            raise InputError(f"input {place} is missing")
        return value

    def optional(self, place: int) -> ir.Node | None:
        return self.inputs[place] if place < len(self.inputs) else None

    def operands(self, start: int = 0) -> list[ir.Node]:
        """The inputs from `start` on, of which none may be left out."""
        return [self[place] for place in range(start, len(self.inputs))]

    def wants(self, place: int) -> bool:
        """Whether the model names this output of the node."""
        return place < len(self.outputs) and bool(self.outputs[place])

    @property
    def types(self) -> list[Type | None]:
        return [None if value is None else value.type for value in self.inputs]

    def shape(self, place: int) -> Shape:
        return shape_now(self[place])

    def dtype(self, place: int) -> str:
        return self[place].dtype

    def rank(self, place: int) -> int:
        return self[place].ndim

    def axis(self, axis: int, rank: int) -> int:
        return normalize_axis(axis, rank)

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python value; if it is absent, `default` or else the standard's."""
        attribute = self.attributes.get(name)
        if attribute is None and default is None and self.schema is not None:
            attribute = self.schema.defaults.get(name)
        return default if attribute is None else self._decode(attribute)

    def _decode(self, attribute: AttributeProto) -> Any:
        folder = self.namespace.model.folder
        match attribute.type:
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.TENSOR:
                return read_tensor(attribute.t, folder)
            case AttributeProto.SPARSE_TENSOR:
                return read_sparse(attribute.sparse_tensor, folder)
        return onnx.helper.get_attribute_value(attribute)

    def choice(self, name: str, options: Sequence[str]) -> str:
        """A string attribute that must be one of the options."""
        if (value := self.attr(name)) not in options:
            raise InputError(f"attribute {name!r} is {value!r}, not one of {', '.join(options)}")
        return str(value)

    def known(self, place: int) -> np.ndarray | None:
        """The input's data, if it is a constant."""
        value = self.optional(place)
        if value is not None and is_apply(value, "widen_constant"):
            value = value.args[0].astype(value.dtype)
        return array_of(value)

    def constant(self, place: int) -> np.ndarray:
        """The input's data. If the model's inputs decide it, the model is specialised on them."""
        if (array := self.known(place)) is not None:
            return array
        if 0 in (shape := self.shape(place)) and not dims_in(shape):
            return np.zeros([int(e) for e in shape if isinstance(e, int)], self.dtype(place))
        raise self.namespace.model.demand(f"input {place}", [self[place]])

    def ints(self, place: int) -> list[int] | None:
        if self.optional(place) is None:
            return None
        if not np.isfinite(array := self.constant(place)).all():
            raise InputError(f"input {place} must hold integers, not {array}")
        return [int(number) for number in array.flat]

    def vector(self, place: int) -> ir.Node:
        """An input that lists sizes. Its length is a rank, so it must be known now."""
        shape = self.shape(place)
        if dims := dims_in(shape):
            raise self.namespace.model.demand(f"the length of input {place}", dims)
        if len(shape) > 1:
            raise ShapeError(f"input {place} must be a vector, but has the shape {shape}")
        return view(self[place], shape or (1,))

    def extents(self, place: int) -> list[Extent]:
        """The input's data as sizes: shape arithmetic, or else what is read at run time."""
        return list(integer_list(self.vector(place), f"input {place}"))

    def subgraph(self, name: str, *inputs: ir.Node) -> tuple[ir.Node, ...]:
        """The outputs of a graph attribute, whose nodes are added to the open scope."""
        return self.namespace.run_subgraph(self.attr(name), inputs)

    def resolved(self) -> onnx.NodeProto:
        """The node alone: with its caller's attributes filled in, and absent inputs unnamed."""
        names = ["" if value is None else f"input{i}" for i, value in enumerate(self.inputs)]
        proto = onnx.helper.make_node(self.op_type, names, self.outputs, domain=self.domain)
        for name, attribute in self.attributes.items():
            proto.attribute.append(attribute)
            proto.attribute[-1].name = name
        return proto

    def expand(self) -> list[ir.Node | None]:
        """The outputs, by the function with which the standard defines the operator."""
        return list(convert_widened(partial(convert_promoted, OnnxNode._call_function), self))

    def _call_function(self) -> list[ir.Node | None]:
        schema = schemas.find_function(self.domain, self.op_type, self.opset)
        if schema is None:
            raise UnsupportedError(f"this form of {self.op_type} is not supported")
        body = schema.function(self.resolved(), self.types, self.opset)
        results: list[ir.Node | None] = self.namespace.call(
            body, self, schema.defaults, standard=True
        )
        return results
