"""Ensembles of decision trees. The nodes are data, so one routine serves any number of trees.

A walk has no branch to mispredict: each step adds the result of one comparison to an address.
Several trees are walked side by side, so that the wait for one's loads overlaps the others'.
Features and thresholds are compared as *ranks*: integers that have the order of the floats.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.compute_dag import Tensor
from loopwright.compute_dag.expr import scalar
from loopwright.compute_dag.functions import maximum, minimum
from loopwright.graph.ir import Node
from loopwright.graph.ops.routines.defining import routine
from loopwright.graph.tracing.builder import constant, require
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.graph.tracing.values import as_node
from loopwright.lowering import ir
from loopwright.script import Array, empty, parallel

_LANES = tuple(range(8))  # the trees that are walked side by side
_COLUMN, _VALUE, _CHILDREN, _WORDS = range(4)  # the words of a node's record
_MOST_ROWS = 256  # in a block. Its rows all pass through some trees while those are in the cache
_BLOCK_ELEMENTS = 32 << 10
_FEWEST_BLOCKS = 32  # so that a small batch is still shared between the threads
_NAN = float("nan")


@dataclass(frozen=True)
class Forest:
    """Trees without cycles, which may share subtrees.

    Split i takes `yes[i]` if `x[feature[i]] <= threshold[i]`, and `no[i]` otherwise. For a NaN it
    takes `yes[i]` if `missing_yes[i]`. A child or a root is a split's number, or `~n` for leaf n.
    """

    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray  # float32 or float64: the type in which features are compared
    missing_yes: np.ndarray
    yes: np.ndarray
    no: np.ndarray
    leaves: int
    #: One entry for each weight. A leaf may have any number of them.
    leaf: np.ndarray
    target: np.ndarray
    weight: np.ndarray


def below(bounds: np.ndarray) -> np.ndarray:
    """The thresholds t for which `x <= t` means `x < bounds`. Nothing is at most NaN."""
    with np.errstate(over="ignore"):
        lower = np.nextafter(bounds, -np.inf)
    return np.where(bounds == -np.inf, np.nan, lower).astype(bounds.dtype)


def _descend(row: Array, records: Array, roots: Array, at: Array) -> None:
    """Leaves in `at` the records of the leaves that the row reaches."""
    for lane in _LANES:
        at[lane] = roots[lane]
    while True:
        columns = 0
        for lane in _LANES:
            here = at[lane]
            columns |= records[here + _COLUMN]
            passes = row[records[here + _COLUMN]] <= records[here + _VALUE]
            at[lane] = records[here + _CHILDREN] + _WORDS * int(passes)
        if columns == 0:
            break


def _rank(value: Any, negated: Any, dtype: str) -> Any:
    """A float's magnitude as an integer, with its sign. NaN comes last, negated or not."""
    bits, last = scalar.bitcast(value, dtype), int(np.iinfo(dtype).max)
    signed = scalar.where((bits < 0) != negated, -(bits & last), bits & last)
    return scalar.where(value != value, last, signed)


def _combined(total: Any, weight: Any, how: str) -> Any:
    """For a least or greatest weight, a total of NaN means that there has been none yet."""
    if how == "add":
        return total + weight
    return scalar.where(total != total, weight, scalar.apply(how, total, weight))


def _forest_script(
    x: Array,
    features: Array,
    records: Array,
    roots: Array,
    starts: Array,
    targets: Array,
    weights: Array,
    base: Array,
    out: Array,
    *,
    how: str,
    inline: bool,
    divisor: int,
) -> None:
    """With `inline`, a leaf's record holds its one weight, and `targets` has one for each group of
    trees. Otherwise the record holds the number of the leaf, whose weights `starts` delimits."""
    rows, count = out.shape
    width = features.size + 1
    most = max(min(_MOST_ROWS, _BLOCK_ELEMENTS // (width + count)), 1)
    step: Any = maximum(minimum(rows // _FEWEST_BLOCKS, most), 1)
    for block in parallel((rows + step - 1) // step):
        first = block * step
        size: Any = min(step, rows - first)
        table, totals = empty((step, width), records.dtype), empty((step, count), "float64")
        at = empty(len(_LANES))
        for i in range(size):
            table[i, 0] = int(np.iinfo(records.dtype).max)
            for column in range(features.size):
                feature = features[column]
                value = x[first + i, max(feature, -1 - feature)].astype(weights.dtype)
                table[i, column + 1] = _rank(value, feature < 0, records.dtype)
            for target in range(count):
                totals[i, target] = 0.0 if how == "add" else _NAN
        for group in range(roots.shape[0]):
            for i in range(size):
                _descend(table[i], records, roots[group], at)
                if inline:
                    found = [records[at[lane] + _VALUE] for lane in _LANES]
                    parts = [
                        scalar.bitcast(bits, weights.dtype).astype("float64") for bits in found
                    ]
                    totals[i, targets[group]] += sum(parts)
                else:
                    for lane in range(len(_LANES)):
                        leaf = records[at[lane] + _VALUE]
                        for k in range(starts[leaf], starts[leaf + 1]):
                            total = totals[i, targets[k]]
                            totals[i, targets[k]] = _combined(total, float(weights[k]), how)
        for i in range(size):
            for target in range(count):
                total = totals[i, target]
                if how != "add" and total != total:
                    total = 0.0
                out[first + i, target] = total / divisor + base[target]


@operator(Pattern.OPAQUE, name="forest")
def _forest(x: Tensor, *tables: Tensor, dtype: str, **attributes: Any) -> ir.Function:
    results = [(dtype, (x.shape[0], tables[-1].shape[0]))]
    return routine(_forest_script, [x, *tables], results, **attributes)


def forest_scores(x: Node, forest: Forest, base: np.ndarray, aggregate: str, dtype: str) -> Node:
    """For each row of a matrix and each target, `base` plus the "sum", "average", "min" or "max"
    of the weights at the leaves that the row reaches."""
    needed = int(forest.feature.max(initial=-1)) + 1
    require(x.shape[1] >= needed, "the trees read {} features, but got {}", needed, x.shape[1])
    kind, how = forest.threshold.dtype, aggregate if aggregate in ("min", "max") else "add"
    words = np.dtype(f"int{8 * kind.itemsize}")
    nothing = forest.leaves  # one more leaf, without weights, fills up the groups of trees
    adds = (forest.weight != 0) | (how != "add")
    order = np.flatnonzero(adds)[np.argsort(forest.leaf[adds], kind="stable")]
    leaf, targets, weights = forest.leaf[order], forest.target[order], forest.weight[order]
    starts = np.searchsorted(leaf, np.arange(nothing + 2))
    of_trees = _tree_targets(forest, leaf, targets) if how == "add" else None
    if of_trees is None:
        values, groups = np.arange(nothing + 1), _grouped(forest.roots, nothing)
    else:
        sums = np.bincount(leaf, weights, nothing + 1)
        values = (
            np.where(np.isnan(sums), _NAN, sums).astype(kind).view(words)
        )  # never the last rank
        used = np.unique(of_trees)
        parts = [_grouped(forest.roots[of_trees == target], nothing) for target in used]
        groups, targets = np.concatenate(parts), np.repeat(used, list(map(len, parts)))
        starts, weights = starts[:0], weights[:0]
    features, records, roots = _laid_out(forest, groups, values, words)
    tables = features, records, roots, starts, targets, weights.astype(kind), base.astype("float64")
    divisor = len(forest.roots) if aggregate == "average" else 1
    options = {"how": how, "inline": of_trees is not None, "divisor": divisor}
    return as_node(_forest(x, *map(constant, tables), dtype=dtype, **options))


def _grouped(roots: np.ndarray, nothing: int) -> np.ndarray:
    padding = np.full(-len(roots) % len(_LANES), ~nothing)
    return np.concatenate([roots, padding]).reshape(-1, len(_LANES))


def _tree_targets(forest: Forest, leaf: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
    """The target of each tree, if none adds to more than one, as in gradient boosting."""
    if targets.min(initial=targets.max(initial=0)) == targets.max(initial=0):
        return np.full(len(forest.roots), targets.max(initial=0))
    if (np.diff(leaf) == 0).any():
        return None
    of_leaves, found = np.full(forest.leaves, -1), np.full(len(forest.roots), -1)
    of_leaves[leaf] = targets
    trees, nodes = np.arange(len(forest.roots)), forest.roots
    while nodes.size:
        ends = nodes < 0
        tree, target = trees[ends], of_leaves[~nodes[ends]]
        tree, target = tree[target >= 0], target[target >= 0]
        earlier = found[tree]
        found[tree] = target
        if ((earlier >= 0) & (earlier != target)).any() or (found[tree] != target).any():
            return None
        # Without duplicates, or shared subtrees would double the work at each level.
        pairs = np.unique(trees[~ends] * len(forest.yes) + nodes[~ends])
        trees, splits = np.divmod(pairs, max(len(forest.yes), 1))
        trees, nodes = np.tile(trees, 2), np.concatenate([forest.yes[splits], forest.no[splits]])
    return found.clip(0)


def _laid_out(
    forest: Forest, roots: np.ndarray, values: np.ndarray, words: np.dtype
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The features that are read, the records of the nodes, and the places of the roots' records.

    The children of split i have the records 2i (for a comparison that fails) and 2i + 1. A NaN
    fails every comparison, so a split that sends NaN the other way tests the negated feature, `~f`.
    A leaf reads column 0, which is always NaN, and is its own first child, so a walk stays there.
    """
    flipped, threshold = forest.missing_yes, forest.threshold
    last = np.iinfo(words).max
    ranks = (threshold.view(words) & last) * np.where(np.signbit(threshold), -1, 1)
    ranks = np.where(np.isnan(threshold), -last, ranks)
    bits = np.where(flipped, ~ranks, ranks)  # x > t is -x <= -t - 1
    read = np.where(flipped, ~forest.feature, forest.feature)
    features, columns = np.unique(read, return_inverse=True)
    pairs = np.where(flipped, [forest.yes, forest.no], [forest.no, forest.yes]).T
    nodes = np.concatenate([pairs.ravel(), roots.ravel()])
    require(nodes.size * _WORDS <= np.iinfo(words).max, "the trees have too many nodes")
    records, inner = np.zeros((nodes.size, _WORDS), words), nodes >= 0
    splits = nodes[inner]
    records[inner] = np.stack([columns[splits] + 1, bits[splits], 2 * splits * _WORDS], 1)
    records[~inner, _VALUE] = values[~nodes[~inner]]
    records[~inner, _CHILDREN] = np.flatnonzero(~inner) * _WORDS
    places = (pairs.size + np.arange(roots.size).reshape(roots.shape)) * _WORDS
    return features, records.ravel(), places
