"""Selecting, scaling and filling in features."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.errors import InputError, ShapeError
from loopwright.frontend.onnx.converters.ml.common import ml_converter, numbers, rows_of, sized
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.graph import ir, ops
from loopwright.graph.tracing.builder import constant, require
from loopwright.graph.tracing.values import view


def _as_float(x: ir.Node) -> ir.Node:
    return x if x.dtype in FLOATS else ops.cast(x, "float32")


def _per_feature(node: OnnxNode, name: str, values: np.ndarray) -> ir.Node:
    """One number for all features, or one for each."""
    if values.size == 1:
        return constant(values[0])
    features = node.shape(0)[-1] if node.rank(0) else 1
    message = "attribute {} has {} entries, but there are {} features"
    require(features == values.size, message, repr(name), values.size, features)
    return constant(values)


@ml_converter("ArrayFeatureExtractor")
def array_feature_extractor(node: OnnxNode) -> ir.Node:
    x = rows_of(node[0]) if node.rank(0) < 2 else node[0]
    return ops.take(x, ops.flatten(node[1]), -1)


@ml_converter("Binarizer")
def binarizer(node: OnnxNode) -> ir.Node:
    x = node[0] if node.dtype(0) in FLOATS else ops.cast(node[0], "float64")
    return ops.cast(x > node.attr("threshold"), node.dtype(0))


@ml_converter("Scaler")
def scaler(node: OnnxNode) -> ir.Node:
    x = _as_float(node[0])
    offset, scale = (
        _per_feature(node, name, np.array(node.attr(name) or [neutral], x.dtype))
        for name, neutral in (("offset", 0), ("scale", 1))
    )
    return ops.cast((x - offset) * scale, "float32")


@ml_converter("Imputer")
def imputer(node: OnnxNode) -> Any:
    x, kind = node[0], "float" if node.dtype(0) in FLOATS else "int64"
    name, replaced = f"imputed_value_{kind}s", node.attr(f"replaced_value_{kind}")
    if not (values := numbers(node, name, x.dtype if kind == "float" else "int64")).size:
        raise InputError(f"its input is {x.dtype}, so it needs the attribute {name!r}")
    compared = x if kind == "float" else ops.cast(x, "int64")
    missing = ops.isnan(x) if np.isnan(replaced) else ops.equal(compared, replaced)
    return ops.where(missing, _per_feature(node, name, values.astype(x.dtype)), x)


@ml_converter("Normalizer")
def normalizer(node: OnnxNode) -> ir.Node:
    """A row whose norm is 0 stays as it is."""
    x, norm = _as_float(node[0]), node.choice("norm", ("MAX", "L1", "L2"))
    if x.ndim not in (1, 2):
        raise ShapeError(f"its input must be a vector or a matrix, not {x.type}")
    if norm == "MAX":
        size = ops.max(x, -1, keepdims=True)
    elif norm == "L1":
        size = ops.sum(ops.abs(x), -1, keepdims=True)
    else:
        size = ops.sqrt(ops.sum(ops.square(x), -1, keepdims=True))
    return ops.cast(x / ops.where(ops.equal(size, 0), 1, size), "float32")


@ml_converter("FeatureVectorizer")
def feature_vectorizer(node: OnnxNode) -> ir.Node:
    """Each input is cut, or padded with zeros, to its stated number of features."""
    widths, parts = sized(node, "inputdimensions", len(node.inputs), "int64").tolist(), []
    for x, width in zip(node.operands(), widths, strict=True):
        if width < 0:
            raise InputError(f"an input cannot have {width} features")
        rows = ops.cast(rows_of(x) if x.ndim < 2 else ops.reshape(x, (0, -1)), "float32")
        padded = ops.concatenate([rows, ops.zeros((rows.shape[0], width), "float32")], 1)
        parts.append(view(padded[:, :width], (rows.shape[0], width)))
    return ops.concatenate(parts, 1)
