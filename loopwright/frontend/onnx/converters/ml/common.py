"""What the operators of ai.onnx.ml share: their attributes, labels and transforms of scores."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from loopwright.errors import InputError, ShapeError
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.frontend.onnx.schemas import ML
from loopwright.frontend.onnx.tagged import STRINGS
from loopwright.graph import ir, ops
from loopwright.graph.tracing.builder import constant

ml_converter = partial(converter, domain=ML)

#: In the order in which TreeEnsemble numbers them.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_NEARLY_ZERO = 1e-7
_WINITZKI = 0.147


def numbers(node: OnnxNode, name: str, dtype: str = "float32") -> np.ndarray:
    """A list attribute, or the tensor that may stand for it with more digits. Empty if absent."""
    tensor = f"{name}_as_tensor"
    value = node.attr(tensor) if tensor in node.attributes else node.attr(name, [])
    return value.ravel() if isinstance(value, np.ndarray) else np.array(value, dtype)


def matrix(node: OnnxNode, name: str, rows: int) -> np.ndarray:
    values = numbers(node, name)
    if rows < 1 or not values.size or values.size % rows:
        raise InputError(f"attribute {name!r} has {values.size} numbers, for {rows} rows")
    return values.reshape(rows, -1)


def sized(node: OnnxNode, name: str, count: int, dtype: str = "float32") -> np.ndarray:
    if (values := numbers(node, name, dtype)).size != count:
        raise InputError(f"attribute {name!r} needs {count} entries, not {values.size}")
    return values


def rows_of(x: ir.Node) -> ir.Node:
    """A matrix with a row for each sample. A vector is one sample."""
    if x.ndim not in (1, 2):
        raise ShapeError(f"its input must be a vector or a matrix, not {x.type}")
    return x if x.ndim == 2 else ops.expand_dims(x, 0)


def class_labels(node: OnnxNode) -> list[Any]:
    names = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")
    if len(given := [labels for name in names if (labels := node.attr(name))]) != 1:
        raise InputError("it needs class labels, as either strings or integers")
    return list(given[0])


def labelled(node: OnnxNode, labels: list[Any], classes: ir.Node) -> ir.Node:
    """The label for each number of a class."""
    classes = ops.cast(classes, "int64")
    if isinstance(labels[0], str):
        return STRINGS.wrap(ops.take(node.namespace.model.strings.encode(labels), classes, 0))
    if labels == list(range(len(labels))):
        return classes
    return ops.take(constant(labels, "int64"), classes, 0)


def transform_of(node: OnnxNode) -> str:
    return node.choice("post_transform", TRANSFORMS)


def transformed(scores: ir.Node, transform: str) -> Any:
    match transform:
        case "SOFTMAX":
            return ops.softmax(scores, axis=1)
        case "SOFTMAX_ZERO":  # scores of zero stay zero
            is_zero = ops.abs(scores) <= _NEARLY_ZERO
            return ops.where(is_zero, 0, ops.softmax(ops.where(is_zero, -math.inf, scores), axis=1))
        case "LOGISTIC":
            return ops.sigmoid(scores)
        case "PROBIT":
            return _probit(scores)
    return scores


def _probit(p: ir.Node) -> Any:
    """By Winitzki's formula for the inverse of erf, with which ONNX's reference defines it."""
    x = 2 * p - 1
    logarithm = ops.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    square = ops.sqrt(middle * middle - logarithm / _WINITZKI) - middle
    return ops.sign(x) * ops.sqrt(2 * ops.maximum(square, 0))


def both_classes(score: ir.Node, transform: str, is_probability: bool) -> Any:
    """The scores of two classes, from a column with that of the second."""
    is_second = constant([False, True])
    if transform == "LOGISTIC":
        return ops.sigmoid(ops.where(is_second, score, -score))
    pair = ops.where(is_second, score, 1 - score if is_probability else -score)
    return _probit(pair) if transform == "PROBIT" else pair
