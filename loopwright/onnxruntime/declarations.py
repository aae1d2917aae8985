"""Reading a model's inputs, outputs and metadata as onnxruntime reports them."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Container
from typing import Any

import onnx

from loopwright.errors import InputError
from loopwright.frontend.onnx.source import read_model
from loopwright.onnxruntime.errors import InvalidProtobuf

_SHAPE_ELEMENTS = 64  # a larger constant is a weight, whose values decide no shape
_NO_VERSION = (1 << 63) - 1


def read_declarations(source: str | bytes, digest: str) -> dict[str, Any]:
    """As JSON values. `digest` is that of the bytes which the caller means."""

    def check(data: bytes) -> None:
        if hashlib.sha256(data).hexdigest() != digest:
            raise InputError(f"{source!s} changed while it was being opened")

    try:
        model = read_model(source, check)
    except InputError as error:
        raise InvalidProtobuf(str(error)) from None
    graph = model.graph
    preset = {t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    inputs = [value for value in graph.input if value.name not in preset]
    # Before version 4 of the format, every initializer had to be listed as an input.
    defaults = [value for value in graph.input if value.name in preset and model.ir_version >= 4]
    stated = (*graph.input, *graph.output, *graph.value_info)
    names = {size.dim_param for value in stated for size in _tensor_of(value.type).shape.dim}
    return {
        "values": [
            [(value.name, _type_name(value.type), _shape(value.type, names)) for value in values]
            for values in (inputs, defaults, _inferred_outputs(model))
        ],
        "metadata": {
            "producer_name": _text(model.producer_name),
            "graph_name": _text(graph.name),
            "graph_description": _text(graph.doc_string),
            "domain": _text(model.domain),
            "description": _text(model.doc_string),
            "version": model.model_version if model.HasField("model_version") else _NO_VERSION,
            "custom_metadata_map": {_text(e.key): _text(e.value) for e in model.metadata_props},
        },
    }


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def _inferred_outputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """onnxruntime adds what shape inference finds to what the file states. This drops the model's
    weights, which inference would copy several times."""
    constants = [a.t for node in model.graph.node for a in node.attribute if a.HasField("t")]
    for tensor in (*model.graph.initializer, *constants):
        if math.prod(tensor.dims) > _SHAPE_ELEMENTS:
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model)
    return list(model.graph.output)


def _type_name(kind: onnx.TypeProto) -> str:
    def element(number: int) -> str:
        return str(onnx.TensorProto.DataType.Name(number)).lower()

    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element(kind.sparse_tensor_type.elem_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"


def _tensor_of(kind: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    return (kind.optional_type.elem_type if kind.HasField("optional_type") else kind).tensor_type


def _shape(kind: onnx.TypeProto, names: Container[str]) -> list[int | str | None]:
    """Inference makes up a name for each size that it does not know, and those are left out."""

    def size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
        if dim.HasField("dim_value"):
            return dim.dim_value if dim.dim_value >= 0 else None
        return _text(dim.dim_param) if dim.dim_param and dim.dim_param in names else None

    return list(map(size, _tensor_of(kind).shape.dim))
