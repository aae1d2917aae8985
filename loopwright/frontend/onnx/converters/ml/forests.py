"""The trees in a node's attributes, checked, and with every split as one test of `x <= t`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from loopwright.errors import InputError
from loopwright.frontend.onnx.converters.ml.common import numbers, sized
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.graph.ops.routines.trees import Forest, below

# In the order in which TreeEnsemble numbers them.
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(8)
_NAMES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
_MODES = {f"BRANCH_{name}".encode(): mode for mode, name in enumerate(_NAMES)} | {b"LEAF": _LEAF}


class _Splits(NamedTuple):
    """A child is a split's number, or `~n` for leaf n."""

    mode: np.ndarray
    feature: np.ndarray
    value: np.ndarray
    missing_true: np.ndarray
    true: np.ndarray
    false: np.ndarray


class _Weights(NamedTuple):
    leaves: int
    leaf: np.ndarray
    target: np.ndarray
    weight: np.ndarray


def _missing_true(node: OnnxNode, count: int) -> np.ndarray:
    name = "nodes_missing_value_tracks_true"
    given = name in node.attributes and len(node.attributes[name].ints)
    return np.asarray(sized(node, name, count, "int64") != 0) if given else np.zeros(count, bool)


def _within(values: np.ndarray, count: int, what: str) -> np.ndarray:
    if (strays := values[(values < 0) | (values >= count)]).size:
        raise InputError(f"{what} {strays[0]} is out of range: there are {count}")
    return values


def named_forest(node: OnnxNode, prefix: str, targets: int) -> Forest:
    """From TreeEnsembleRegressor or TreeEnsembleClassifier, whose nodes have ids within trees."""
    trees = numbers(node, "nodes_treeids", "int64")
    count, names = trees.size, ("nodeids", "featureids", "truenodeids", "falsenodeids")
    ids, feature, true, false = (sized(node, f"nodes_{name}", count, "int64") for name in names)
    texts = node.attributes["nodes_modes"].strings if "nodes_modes" in node.attributes else []
    if not count or len(texts) != count:
        raise InputError(f"it has {count} nodes, and {len(texts)} modes for them")
    try:
        mode = np.array([_MODES[text] for text in texts])
    except KeyError as error:
        raise InputError(f"{error.args[0].decode(errors='replace')!r} is not a mode") from None
    known_trees, firsts = np.unique(trees, return_index=True)
    known_ids = np.unique(ids)

    def key_of(tree: np.ndarray, id_: np.ndarray) -> np.ndarray:
        return np.searchsorted(known_trees, tree) * known_ids.size + np.searchsorted(known_ids, id_)

    keys, order = np.unique(key_of(trees, ids), return_index=True)
    if keys.size != count:
        raise InputError("two nodes of a tree have the same id")
    inner = mode != _LEAF
    number = np.where(inner, inner.cumsum() - 1, ~((~inner).cumsum() - 1))

    def find(tree: np.ndarray, id_: np.ndarray) -> np.ndarray:
        places = order[np.searchsorted(keys, key_of(tree, id_)).clip(max=count - 1)]
        if (lost := (trees[places] != tree) | (ids[places] != id_)).any():
            raise InputError(f"tree {tree[lost][0]} has no node {id_[lost][0]}")
        return np.asarray(number[places])

    values, missing = sized(node, "nodes_values", count), _missing_true(node, count)
    children = find(trees[inner], true[inner]), find(trees[inner], false[inner])
    splits = _Splits(mode[inner], feature[inner], values[inner], missing[inner], *children)
    weight = numbers(node, f"{prefix}_weights")
    tree, id_, target = (
        sized(node, f"{prefix}_{name}", weight.size, "int64")
        for name in ("treeids", "nodeids", "ids")
    )
    kept = (owner := find(tree, id_)) < 0  # some exporters give inner nodes weights too
    _within(target, targets, prefix)
    weights = _Weights(count - int(inner.sum()), ~owner[kept], target[kept], weight[kept])
    return _forest(node, number[np.sort(firsts)], splits, weights, [])


def indexed_forest(node: OnnxNode, targets: int) -> Forest:
    """From TreeEnsemble, whose nodes refer to each other by place."""
    mode, weight = numbers(node, "nodes_modes").astype("int64"), numbers(node, "leaf_weights")
    count = _within(mode, _LEAF, "mode").size

    def children(side: str) -> np.ndarray:
        places = sized(node, f"nodes_{side}nodeids", count, "int64")
        is_leaf = sized(node, f"nodes_{side}leafs", count, "int64") != 0
        _within(places[is_leaf], weight.size, "leaf")
        _within(places[~is_leaf], count, "node")
        return np.where(is_leaf, ~places, places)

    feature, values = (
        sized(node, "nodes_featureids", count, "int64"),
        sized(node, "nodes_splits", count),
    )
    missing = _missing_true(node, count)
    splits = _Splits(mode, feature, values, missing, children("true"), children("false"))
    target = _within(sized(node, "leaf_targetids", weight.size, "int64"), targets, "target")
    members = numbers(node, "membership_values")
    sets = [part[~np.isnan(part)] for part in np.split(members, np.flatnonzero(np.isnan(members)))]
    if len(sets) < (needed := int((mode == _MEMBER).sum())):
        raise InputError(f"it has {needed} tests of membership, but {len(sets)} sets")
    if not (roots := _within(numbers(node, "tree_roots", "int64"), count, "root")).size:
        raise InputError("it has no trees")
    weights = _Weights(weight.size, np.arange(weight.size), target, weight)
    return _forest(node, roots, splits, weights, sets)


def _forest(
    node: OnnxNode, roots: np.ndarray, splits: _Splits, weights: _Weights, sets: list[np.ndarray]
) -> Forest:
    mode, feature, value, missing_true, true, false = splits
    if feature.min(initial=0) < 0:
        raise InputError(f"a tree reads feature {feature.min()}")
    _require_acyclic(true, false)
    is_wide = "float64" in (node.dtype(0), value.dtype.name, weights.weight.dtype.name)
    value = value.astype("float64" if is_wide else "float32")
    # Every comparison with NaN is false, except for NEQ, so a threshold of NaN decides by itself.
    swapped = (np.isin(mode, (_GTE, _GT)) & ~np.isnan(value)) | (mode == _NEQ)
    threshold = np.where(np.isin(mode, (_LT, _GTE)), below(value), value)
    missing_yes = (missing_true | (mode == _NEQ)) != swapped
    columns = [feature, threshold, missing_yes, *np.where(swapped, [false, true], [true, false])]
    members = iter(sets)
    tests = {
        place: next(members).astype(value.dtype) if mode[place] == _MEMBER else value[place, None]
        for place in np.flatnonzero(mode >= _EQ).tolist()
    }
    feature, threshold, missing_yes, yes, no = _with_searches(columns, tests)
    return Forest(roots, feature, threshold, missing_yes, yes, no, *weights)


def _with_searches(columns: list[np.ndarray], tests: dict[int, np.ndarray]) -> list[np.ndarray]:
    """The splits, with a binary search in the place of each test whether x is in a set."""
    if not tests:
        return columns
    rows = list(zip(*(column.tolist() for column in columns), strict=True))

    def search(test: int, bounds: list[float], low: int, high: int, is_root: bool = False) -> int:
        """The odd ones of the intervals between the bounds hold one member each."""
        feature, _, missing_yes, yes, no = (column[test] for column in columns)
        if low == high:
            return int(yes if low % 2 else no)
        middle = (low + high) // 2
        # NaN is sent to interval 1 or 0, so it goes left unless only interval 0 lies there.
        left, right = search(test, bounds, low, middle), search(test, bounds, middle + 1, high)
        row = feature, bounds[middle], middle >= missing_yes, left, right
        if is_root:
            rows[test] = row
        else:
            rows.append(row)
        return len(rows) - 1

    for test, members in tests.items():
        members = np.unique(members) if members.size else np.full(1, np.nan, members.dtype)
        bounds = np.stack([below(members), members], 1).ravel().tolist()
        search(test, bounds, 0, len(bounds), is_root=True)
    pairs = zip(zip(*rows, strict=True), columns, strict=True)
    return [np.array(values, column.dtype) for values, column in pairs]


def _require_acyclic(true: np.ndarray, false: np.ndarray) -> None:
    """Removes the splits that have no parent left, until none remain."""
    children = np.stack([true, false], 1)
    parents = np.bincount(children[children >= 0], minlength=len(children))
    free = np.flatnonzero(parents == 0)
    while free.size:
        reached, times = np.unique(children[free][children[free] >= 0], return_counts=True)
        parents[reached] -= times
        free = reached[parents[reached] == 0]
    if parents.any():
        raise InputError("a tree has a cycle")
