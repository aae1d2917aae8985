"""The operators that map between labels, numbers and maps."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.errors import InputError, UnsupportedError
from loopwright.frontend.onnx.converters.ml.common import class_labels, ml_converter, rows_of
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.ports import typed
from loopwright.frontend.onnx.tagged import MAP, STRINGS, Maps, codes_of, tag_of
from loopwright.graph import ir, ops
from loopwright.graph.ops.routines.lookup import lookup
from loopwright.graph.tracing.builder import constant, fields, require
from loopwright.graph.tracing.values import as_condition, view
from loopwright.vm.interface import STRING


class _Column(NamedTuple):
    """The keys or the values of a table, with strings as their codes."""

    array: np.ndarray
    dtype: str


def _dtype(value: ir.Node) -> str:
    return STRING if tag_of(value) is STRINGS else value.dtype


def _column(node: OnnxNode, *names: str) -> _Column:
    """The one of these attributes that the node has."""
    given = [name for name in names if name in node.attributes]
    given = [name for name in given if name.endswith("tensor") or node.attr(name)] or given[:1]
    if len(given) != 1:
        raise InputError(f"it needs exactly one of the attributes {', '.join(names)}")
    (name,), strings = given, node.namespace.model.strings
    if node.attributes[name].t.data_type == TensorProto.STRING:
        return _Column(strings.read(node.attributes[name].t).ravel(), STRING)
    if "string" in name:
        return _Column(strings.encode(node.attr(name)), STRING)
    dtype = None if name.endswith("tensor") else "float32" if "float" in name else "int64"
    array = np.asarray(node.attr(name), dtype).ravel()
    return _Column(array, array.dtype.name)


def _places(column: _Column) -> _Column:
    return _Column(np.arange(column.array.size), "int64")


def _mapped(x: ir.Node, keys: _Column, values: _Column, default: Any) -> ir.Node:
    if _dtype(x) != keys.dtype:
        raise InputError(f"its input is {_dtype(x)}, but its keys are {keys.dtype}")
    if keys.array.size != values.array.size:
        raise InputError(f"it has {keys.array.size} keys, but {values.array.size} values")
    return typed(lookup(codes_of(x), keys.array, values.array, default), values.dtype)


def _default(node: OnnxNode, dtype: str) -> Any:
    if "default_tensor" in node.attributes:
        array, given = _column(node, "default_tensor")
        if array.size != 1 or given != dtype:
            raise InputError(f"its default must be one {dtype}, not {array.size} of {given}")
        return array[0]
    if dtype == STRING:
        return node.namespace.model.strings.encode([node.attr("default_string")])[0]
    return np.array(node.attr("default_float" if dtype in FLOATS else "default_int64")).astype(
        dtype
    )


def _either_way(node: OnnxNode, texts: _Column, integers: _Column) -> ir.Node:
    keys, values = (texts, integers) if _dtype(node[0]) == STRING else (integers, texts)
    return _mapped(node[0], keys, values, _default(node, values.dtype))


@ml_converter("CategoryMapper")
def category_mapper(node: OnnxNode) -> ir.Node:
    return _either_way(node, _column(node, "cats_strings"), _column(node, "cats_int64s"))


@ml_converter("LabelEncoder")
def label_encoder(node: OnnxNode) -> ir.Node:
    if node.opset < 2:
        classes = _column(node, "classes_strings")
        return _either_way(node, classes, _places(classes))
    kinds = ("strings", "int64s", "floats", "tensor")
    keys, values = (_column(node, *(f"{side}_{k}" for k in kinds)) for side in ("keys", "values"))
    return _mapped(node[0], keys, values, _default(node, values.dtype))


@ml_converter("OneHotEncoder")
def one_hot_encoder(node: OnnxNode) -> ir.Node:
    x, categories = node[0], _column(node, "cats_strings", "cats_int64s")
    integers = x if _dtype(x) == STRING else ops.cast(x, "int64")
    places = _mapped(integers, categories, _places(categories), -1)
    if _dtype(x) in FLOATS:
        places = ops.where(ops.isfinite(x), places, -1)
    if not node.attr("zeros"):
        require(as_condition(ops.all(places >= 0)), "a value is in none of the categories")
    hot = ops.equal(ops.expand_dims(places, -1), _places(categories).array)
    return ops.cast(hot, "float32")


@ml_converter("ZipMap")
def zip_map(node: OnnxNode) -> ir.Node:
    labels, scores = class_labels(node), rows_of(node[0])
    count = scores.shape[1]
    require(count == len(labels), "it has {} class labels, but {} scores", len(labels), count)
    if labels != sorted(labels):  # onnxruntime's dicts are in the order of their keys
        scores = ops.take(scores, constant(sorted(range(len(labels)), key=labels.__getitem__)), 1)
    return Maps(sorted(labels)).wrap(scores)


def _entries(node: OnnxNode) -> tuple[ir.Node, ir.Node]:
    if tag_of(node[0]) is not MAP:
        raise InputError(f"its input must be a map, not {node[0].type}")
    keys, values, _ = fields(node[0])
    return keys, values


def _spread(node: OnnxNode, places: ir.Node, values: ir.Node, size: int) -> ir.Node:
    """A row with each value at its place, and zeros or "" elsewhere. Place `size` is dropped."""
    bare = codes_of(values)
    blank = node.namespace.model.strings.encode([""])[0] if _dtype(values) == STRING else 0
    row = ops.broadcast_to(constant(blank, bare.dtype), (size + 1,))
    require(places.shape[0] == bare.shape[0], "a map needs a value for each key")
    return ops.scatter_elements(row, places, view(bare, places.shape), axis=0)[None, :size]


@ml_converter("DictVectorizer")
def dict_vectorizer(node: OnnxNode) -> ir.Node:
    (keys, values), names = _entries(node), _column(node, "string_vocabulary", "int64_vocabulary")
    distinct, columns = np.unique(names.array, return_inverse=True)
    names = names._replace(array=distinct)
    row = _spread(node, _mapped(keys, names, _places(names), distinct.size), values, distinct.size)
    return typed(ops.take(row, columns, 1), _dtype(values))


@ml_converter("CastMap")
def cast_map(node: OnnxNode) -> ir.Node:
    keys, values = _entries(node)
    dtypes = {"TO_FLOAT": "float32", "TO_INT64": "int64", "TO_STRING": STRING}
    dtype = dtypes[node.choice("cast_to", list(dtypes))]
    if (dtype == STRING) != (_dtype(values) == STRING):
        raise UnsupportedError("a cast between strings and numbers is not supported")
    if node.choice("map_form", ("DENSE", "SPARSE")) == "DENSE":
        row = ops.expand_dims(codes_of(values), 0)
    elif (size := node.attr("max_map")) < 1:
        raise InputError(f"attribute 'max_map' must be positive, not {size}")
    else:
        require(as_condition(ops.all(keys >= 0)), "a key is negative")
        row = _spread(node, ops.minimum(keys, size), values, size)
    return typed(row, dtype) if dtype == STRING else ops.cast(row, dtype)
