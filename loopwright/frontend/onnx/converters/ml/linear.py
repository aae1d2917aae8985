"""Linear models and support vector machines."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright.errors import InputError
from loopwright.frontend.onnx.converters.ml.common import (
    both_classes,
    class_labels,
    labelled,
    matrix,
    ml_converter,
    numbers,
    rows_of,
    sized,
    transform_of,
    transformed,
)
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.graph import ir, ops
from loopwright.graph.ops.routines.pairwise import couple_pairs, one_versus_one
from loopwright.graph.tracing.builder import require
from loopwright.graph.tracing.values import view

_LEAST_PROBABILITY = 1e-7  # of one class against another, as in LIBSVM


def _samples(node: OnnxNode, features: int) -> ir.Node:
    x = rows_of(ops.cast(node[0], "float32"))
    require(x.shape[1] == features, "it takes {} features, but got {}", features, x.shape[1])
    return view(x, (x.shape[0], features))


def _products(node: OnnxNode, weights: np.ndarray) -> Any:
    return _samples(node, weights.shape[1]) @ np.ascontiguousarray(weights.T)


def _linear(node: OnnxNode, count: int) -> Any:
    scores = _products(node, matrix(node, "coefficients", count))
    return scores + sized(node, "intercepts", count) if node.attr("intercepts") else scores


@ml_converter("LinearRegressor")
def linear_regressor(node: OnnxNode) -> Any:
    return transformed(_linear(node, node.attr("targets")), transform_of(node))


@ml_converter("LinearClassifier")
def linear_classifier(node: OnnxNode) -> list[Any]:
    labels, transform = class_labels(node), transform_of(node)
    count = numbers(node, "intercepts").size or len(labels)
    scores = _linear(node, count)
    if (count, len(labels)) == (1, 2):
        return [labelled(node, labels, scores[:, 0] > 0), both_classes(scores, transform, True)]
    if count != len(labels):
        raise InputError(f"it has {count} intercepts, but {len(labels)} class labels")
    return [labelled(node, labels, ops.argmax(scores, 1)), transformed(scores, transform)]


def _kernels(node: OnnxNode, count: int) -> Any:
    """The kernel's value for each sample and each support vector."""
    vectors = matrix(node, "support_vectors", count)
    kind = node.choice("kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"))
    given = sized(node, "kernel_params", 3).tolist() if node.attr("kernel_params") else [0.0] * 3
    gamma, offset, degree = given
    if kind == "RBF":  # from the differences, since expanding the square would cancel digits
        differences = ops.expand_dims(_samples(node, vectors.shape[1]), 2) - vectors.T.copy()
        return ops.exp(-gamma * ops.sum(ops.square(differences), 1))
    products = _products(node, vectors)
    if kind == "LINEAR":
        return products
    scaled = gamma * products + offset
    return ops.tanh(scaled) if kind == "SIGMOID" else scaled**degree


@ml_converter("SVMRegressor")
def svm_regressor(node: OnnxNode) -> Any:
    if (count := node.attr("n_supports")) > 0:
        scores = _kernels(node, count) @ sized(node, "coefficients", count)[:, None]
    else:
        scores = _products(node, matrix(node, "coefficients", 1))
    scores = scores + sized(node, "rho", 1)
    if node.attr("one_class"):
        return ops.where(scores > 0, np.float32(1), np.float32(-1))
    return transformed(scores, transform_of(node))


@ml_converter("SVMClassifier")
def svm_classifier(node: OnnxNode) -> list[Any]:
    labels, transform = class_labels(node), transform_of(node)
    classes, pairs = len(labels), len(labels) * (len(labels) - 1) // 2
    if not numbers(node, "vectors_per_class", "int64").any():
        scores = _products(node, matrix(node, "coefficients", classes))
        scores = scores + sized(node, "rho", classes if len(node.attr("rho", [])) > 1 else 1)
        return [labelled(node, labels, ops.argmax(scores, 1)), transformed(scores, transform)]
    counts = sized(node, "vectors_per_class", classes, "int64")
    if classes < 2 or counts.min() < 0:
        raise InputError(f"classes cannot have {counts.tolist()} support vectors")
    total = sum(counts.tolist())
    coefficients = sized(node, "coefficients", (classes - 1) * total).reshape(-1, total)
    starts, offsets = np.append(0, counts.cumsum()), sized(node, "rho", pairs)
    scores, winner = one_versus_one(_kernels(node, total), coefficients, starts, offsets)
    if node.attr("prob_a"):
        wins = ops.sigmoid(-(scores * sized(node, "prob_a", pairs) + sized(node, "prob_b", pairs)))
        wins = ops.clip(wins, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        scores = transformed(couple_pairs(wins, classes=classes), transform)
    elif classes == 2:
        scores = both_classes(scores, transform, is_probability=transform != "NONE")
    else:
        scores = transformed(scores, transform)
    return [labelled(node, labels, winner), scores]
