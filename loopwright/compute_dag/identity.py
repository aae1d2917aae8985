"""What makes two DAGs the same workload: the order of their dimensions, and their key.

Sizes are passed and stored by place, so DAGs with one key must agree on what each place means.
The operands of a sum, a product, a minimum or a maximum are sorted by a digest that depends on
names and on what else the process has built. Nothing here may look at that order.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from loopwright.compute_dag.expr import dtypes, index
from loopwright.compute_dag.expr.nodes import Axis, Dim, Expr, Extent, Op, Sum, is_op
from loopwright.compute_dag.serialize import describe, encode_node

if TYPE_CHECKING:
    from loopwright.compute_dag.dag import ComputeDAG

_UNORDERED = ("min", "max", "product")


def ordered_dims(dag: ComputeDAG) -> tuple[Dim, ...]:
    """Those that are a whole extent, then the others as they first appear."""
    parts: list[Any] = [extent for t in dag.tensors for extent in t.shape]
    parts += [axis.extent for t in dag.computed for axis in t.reduce_axes]
    parts += [*(t.body for t in dag.computed), *dag.requires]
    places = {d: at for at, d in enumerate(dict.fromkeys(e for e in parts if isinstance(e, Dim)))}

    def role(dim: Dim) -> tuple[str, str]:
        """Names decide only between dimensions that the DAG uses alike."""
        return _fingerprint(dag, places | {dim: len(places)}), dim.name

    for group in _groups([e for e in parts if isinstance(e, Expr)]):
        while waiting := [dim for dim in group if dim not in places]:
            places[min(waiting, key=role) if waiting[1:] else waiting[0]] = len(places)
    return tuple(places)


def _groups(exprs: Sequence[Expr]) -> Iterator[list[Dim]]:
    """The dimensions from left to right; those under one unordered node come together."""
    seen: set[Expr] = set()
    stack = list(reversed(exprs))
    while stack:
        if (node := stack.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(node, Dim | Sum) or is_op(node, *_UNORDERED):
            yield [var for var in node.vars if isinstance(var, Dim)]
        else:
            stack += reversed(node.args)


def workload_key(dag: ComputeDAG) -> str:
    return _fingerprint(dag, {dim: place for place, dim in enumerate(dag.dims)})


def _fingerprint(dag: ComputeDAG, dims: Mapping[Dim, int]) -> str:
    """Dimensions that have no place in `dims` all look the same."""
    tensors = {tensor: place for place, tensor in enumerate(dag.tensors)}

    def of_expr(e: Extent, axes: Sequence[Axis]) -> Any:
        if not isinstance(e, Expr):
            return e
        hashes: dict[Expr, str] = {}
        for node in e.walk():
            args = [hashes[arg] for arg in node.args]
            if isinstance(node, Dim):
                item: list[Any] = ["dim", dims.get(node)]
            elif isinstance(node, Sum):
                item = ["sum", sorted(zip(args, node.coefficients, strict=True)), node.constant]
            elif isinstance(node, Op) and node.op in _UNORDERED:
                if node.dtype == dtypes.INDEX:
                    args = [hashes[leaf] for leaf in index.operands_of(node.op, node)]
                item = [node.op, node.dtype, sorted(args)]
            else:
                item = encode_node(node, args, axes, tensors)
            hashes[node] = _hash(item)
        return hashes[e]

    return _hash(describe(dag, of_expr, named=False))


def _hash(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, separators=(",", ":")).encode()).hexdigest()[:24]
