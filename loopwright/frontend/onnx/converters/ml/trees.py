"""Tree ensembles: random forests and gradient boosting."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright.errors import InputError
from loopwright.frontend.onnx.converters.ml.common import (
    TRANSFORMS,
    both_classes,
    class_labels,
    labelled,
    ml_converter,
    numbers,
    rows_of,
    transform_of,
    transformed,
)
from loopwright.frontend.onnx.converters.ml.forests import indexed_forest, named_forest
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.graph import ops
from loopwright.graph.ops.routines.trees import forest_scores

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # in the order in which TreeEnsemble numbers them
_MOST_TARGETS = 1 << 24


def _targets(node: OnnxNode) -> int:
    if not 1 <= (count := node.attr("n_targets", 1)) <= _MOST_TARGETS:
        raise InputError(f"it cannot have {count} targets")
    return int(count)


def _base(node: OnnxNode, targets: int) -> np.ndarray:
    if (base := numbers(node, "base_values")).size > targets:
        raise InputError(f"it has {base.size} base values, for {targets} scores")
    return np.pad(base, (0, targets - base.size))


def _numbered(node: OnnxNode, name: str, options: tuple[str, ...]) -> str:
    if not 0 <= (number := node.attr(name)) < len(options):
        raise InputError(f"attribute {name!r} is {number}, not from 0 to {len(options) - 1}")
    return str(options[number])


@ml_converter("TreeEnsemble")
def tree_ensemble(node: OnnxNode) -> Any:
    targets, aggregate = _targets(node), _numbered(node, "aggregate_function", _AGGREGATES).lower()
    forest = indexed_forest(node, targets)
    scores = forest_scores(rows_of(node[0]), forest, np.zeros(targets), aggregate, node.dtype(0))
    return transformed(scores, _numbered(node, "post_transform", TRANSFORMS))


@ml_converter("TreeEnsembleRegressor")
def tree_regressor(node: OnnxNode) -> Any:
    targets, aggregate = _targets(node), node.choice("aggregate_function", _AGGREGATES).lower()
    forest = named_forest(node, "target", targets)
    scores = forest_scores(rows_of(node[0]), forest, _base(node, targets), aggregate, "float32")
    return transformed(scores, transform_of(node))


@ml_converter("TreeEnsembleClassifier")
def tree_classifier(node: OnnxNode) -> list[Any]:
    """For two classes, exporters give one score. It is the second's, though its class id is 0."""
    x, labels, transform = rows_of(node[0]), class_labels(node), transform_of(node)
    forest, base = named_forest(node, "class", len(labels)), _base(node, len(labels))
    if len(labels) != 2 or forest.target.any() or numbers(node, "base_values").size == 2:
        scores = forest_scores(x, forest, base, "sum", "float32")
        return [labelled(node, labels, ops.argmax(scores, 1)), transformed(scores, transform)]
    score = forest_scores(x, forest, base[:1], "sum", "float32")
    is_probability = transform != "LOGISTIC" and not (forest.weight < 0).any()
    is_second = score[:, 0] > (0.5 if is_probability else 0.0)
    return [labelled(node, labels, is_second), both_classes(score, transform, is_probability)]
