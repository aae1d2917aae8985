"""What the standard says of an operator: its signature, its defaults and its function body."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import AttributeProto, defs

from loopwright.errors import InputError, UnsupportedError, suggest
from loopwright.frontend.onnx.extensions import extension_schema
from loopwright.frontend.onnx.tensors import DTYPES
from loopwright.graph.ir.types import TensorType, Type

OLDEST_OPSET, NEWEST_OPSET = 7, 29
ML, NEWEST_ML_OPSET = "ai.onnx.ml", 5

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_SPELLINGS = {
    dtype: f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"
    for code, dtype in DTYPES.items()
}
_Option = defs.OpSchema.FormalParameterOption


@dataclass(frozen=True)
class _Input:
    name: str
    variable: str | None  # inputs that share one must share their dtype
    dtypes: tuple[str, ...]
    required: bool


class Schema:
    """One version of a standard operator, read once, since each access to it crosses into C++."""

    def __init__(self, native: defs.OpSchema, is_standard: bool = True) -> None:
        self.native, self.is_standard = native, is_standard
        attributes: Mapping[str, Any] = native.attributes
        self.kinds = {name: int(a.type) for name, a in attributes.items()}
        self.required = [name for name, a in native.attributes.items() if a.required]
        self.defaults: dict[str, AttributeProto] = {
            name: a.default_value for name, a in native.attributes.items() if a.default_value.type
        }
        self.inputs = [
            _Input(
                formal.name,
                formal.type_str if formal.is_homogeneous else None,
                tuple(dtype for dtype, text in _SPELLINGS.items() if text in formal.types),
                formal.option != _Option.Optional and formal.min_arity > 0,
            )
            for formal in native.inputs
        ]
        self.most_inputs, self.most_outputs = native.max_input, native.max_output
        self.output_variables = [formal.type_str for formal in native.outputs]
        self.gives_bool = any("bool" in text for out in native.outputs[:1] for text in out.types)

    def inputs_typed_like(self, output: int) -> list[int]:
        """The places of the inputs that share their type with an output."""
        variable = self.output_variables[min(output, len(self.output_variables) - 1)]
        return [place for place, formal in enumerate(self.inputs) if formal.variable == variable]

    @property
    def has_function(self) -> bool:
        native: Any = self.native
        return bool(native.has_function or native.has_context_dependent_function)

    def check(
        self, types: Sequence[Type | None], outputs: int, attributes: Mapping[str, AttributeProto]
    ) -> None:
        """Refuses a node with the wrong inputs, outputs or attributes."""
        for what, count, most in (
            ("inputs", len(types), self.most_inputs),
            ("outputs", outputs, self.most_outputs),
        ):
            if count > most:
                raise InputError(f"it has {count} {what}, but the operator has at most {most}")
        self._check_attributes(attributes)
        bound: dict[str, str] = {}
        for place in range(max(len(types), len(self.inputs))):
            formal = self.inputs[min(place, len(self.inputs) - 1)]
            type_ = types[place] if place < len(types) else None
            what = f"input {place} ({formal.name})"
            if type_ is None and formal.required:
                raise InputError(f"{what} is missing")
            if isinstance(type_, TensorType):
                if type_.dtype not in formal.dtypes:
                    allowed = ", ".join(formal.dtypes) or "no plain tensor"
                    raise InputError(f"{what} is {type_.dtype}, but the operator takes {allowed}")
                first = bound.setdefault(formal.variable or what, type_.dtype)
                if first != type_.dtype:
                    raise InputError(f"{what} is {type_.dtype}, but must be {first} like another")

    def _check_attributes(self, attributes: Mapping[str, AttributeProto]) -> None:
        for name, attribute in attributes.items():
            if name.startswith("_"):  # reserved for tools' own notes
                continue
            if name not in self.kinds:
                raise InputError(f"unknown attribute {name!r}; {suggest(name, self.kinds)}")
            if attribute.type != self.kinds[name]:
                got, wanted = map(_kind_name, (attribute.type, self.kinds[name]))
                raise InputError(f"attribute {name!r} has type {got}, but must have {wanted}")
        if missing := [name for name in self.required if name not in attributes]:
            raise InputError(f"attribute {missing[0]!r} is missing")

    def function(
        self, node: onnx.NodeProto, types: Sequence[Type | None], opset: int
    ) -> onnx.FunctionProto:
        """The body that the standard gives for this node."""
        native: Any = self.native
        if native.has_context_dependent_function:
            version = _nearest(native.context_dependent_function_opset_versions, opset)
            protos = [type_proto(type_).SerializeToString() for type_ in types]
            try:
                text = native.get_context_dependent_function_with_opset_version(
                    version, node.SerializeToString(), protos
                )
            except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
                raise InputError(str(error)) from None
        else:
            version = _nearest(native.function_opset_versions, opset)
            text = native.get_function_with_opset_version(version)
        body: onnx.FunctionProto = onnx.FunctionProto.FromString(text)
        if not body.node:
            raise UnsupportedError("the standard gives no function for these attributes and types")
        return body

    def objection(self, node: onnx.NodeProto, types: Sequence[Type | None]) -> str | None:
        """The error that ONNX's own shape inference gives for the node, if any."""
        known = dict(zip(node.input, map(type_proto, types), strict=False))
        try:
            onnx.shape_inference.infer_node_outputs(self.native, node, known)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            return str(error)
        return None


def _kind_name(kind: Any) -> str:
    return str(AttributeProto.AttributeType.Name(kind)).lower()


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((v for v in versions if v <= opset), default=min(versions))


def type_proto(type_: Type | None) -> onnx.TypeProto:
    if not isinstance(type_, TensorType):
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else str(extent) for extent in type_.shape]
    return onnx.helper.make_tensor_type_proto(_CODES[type_.dtype], shape)


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, name: str, opset: int) -> Schema | None:
    try:
        return Schema(defs.get_schema(name, opset, domain))
    except (defs.SchemaError, TypeError):  # the second for text or numbers that C++ cannot hold
        native = extension_schema(domain, name)
        return None if native is None else Schema(native, is_standard=False)


def find_function(domain: str, name: str, opset: int) -> Schema | None:
    """The version whose function defines the operator.

    Many operators were given a function only later. That serves for an earlier version too, as
    long as the two have the same inputs, attributes and defaults.
    """
    schema = find_schema(domain, name, opset)
    if schema is None or schema.has_function:
        return schema
    for version in range(opset + 1, NEWEST_OPSET + 1):
        later = find_schema(domain, name, version)
        assert later is not None
        if later.has_function:
            same = (schema.kinds, schema.defaults, len(schema.inputs))
            return later if same == (later.kinds, later.defaults, len(later.inputs)) else None
    return None


def is_current(domain: str, name: str, opset: int) -> bool:
    """Whether the operator means, in this opset, what it does in one that is supported."""
    if domain == ML:
        return opset <= NEWEST_ML_OPSET
    if domain or OLDEST_OPSET <= opset <= NEWEST_OPSET:
        return True
    if opset > defs.onnx_opset_version():
        return False
    nearest = min(max(opset, OLDEST_OPSET), NEWEST_OPSET)
    ours, theirs = find_schema("", name, nearest), find_schema("", name, opset)
    return bool(ours and theirs and ours.native.since_version == theirs.native.since_version)
