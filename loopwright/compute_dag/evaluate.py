"""Evaluation with NumPy: slow, simple, and independent of schedules and of LLVM."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.compute_dag.expr import scalar
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.compute_dag.expr.nodes import Const, Dim, Expr, Extent, Load, Op, Reduce, Sum, Var
from loopwright.compute_dag.expr.numerics import NUMPY_OPS, NUMPY_REDUCTIONS
from loopwright.compute_dag.expr.rewrite import substitute_extent
from loopwright.compute_dag.tensor import Tensor
from loopwright.errors import InputError, ShapeError

if TYPE_CHECKING:
    from loopwright.compute_dag.dag import ComputeDAG

Reader = Callable[[Any, tuple[np.ndarray, ...]], np.ndarray]

_CHUNK = 1 << 20  # terms held at once


def size_of(extent: Extent, sizes: Mapping[str, int]) -> int:
    """The value of an extent, given each dimension by name."""
    if not isinstance(extent, Expr):
        return extent
    if type(extent) is Dim and extent.name in sizes:
        return sizes[extent.name]
    if missing := sorted(v.name for v in extent.vars if v.name not in sizes):
        raise InputError(f"no size is known for dimension {', '.join(missing)}")
    value = substitute_extent(extent, {v: sizes[v.name] for v in extent.vars})
    assert isinstance(value, int)
    return value


def evaluate_expr(e: Expr, values: Mapping[Any, Any], read: Reader | None = None) -> np.ndarray:
    """`e` (with no reduction) for arrays of variable values that broadcast against each other.

    Both sides of a `where` are evaluated, so `read` must tolerate indices that are out of range.
    """
    done: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for node in e.walk():
            args = [done[arg] for arg in node.args]
            if isinstance(node, Load):
                assert read is not None
                done[node] = read(node.source, tuple(args))
            elif isinstance(node, Var):
                done[node] = np.asarray(values[node], node.dtype)
            else:
                done[node] = np.asarray(apply_node(node, args))
    return np.asarray(done[e])


def apply_node(node: Expr, args: list[Any]) -> Any:
    """A constant, a sum or an operation, from the values of its operands."""
    if isinstance(node, Const):
        return np.array(node.value, node.dtype)
    if isinstance(node, Sum):
        pairs = zip(args, node.coefficients, strict=True)
        return sum(
            (arg * np.array(c).astype(np.int64) for arg, c in pairs), np.int64(node.constant)
        )
    assert isinstance(node, Op)
    match node.op:
        case "product":
            return math.prod(args)
        case "where":
            return np.where(*args)
        case "cast":
            return args[0].astype(node.dtype)
        case "bitcast":
            return args[0].view(node.dtype)
        case "checked":
            return args[2]
    return NUMPY_OPS[node.op](*args)


def clamped_read(array: np.ndarray, indices: tuple[np.ndarray, ...]) -> np.ndarray:
    if array.size == 0:
        return np.zeros(np.broadcast_shapes(*(i.shape for i in indices)), array.dtype)
    pairs = zip(indices, array.shape, strict=True)
    return np.asarray(array[tuple(np.clip(i, 0, extent - 1) for i, extent in pairs)])


def evaluate(
    dag: ComputeDAG, inputs: Sequence[np.ndarray], sizes: Mapping[str, int] | None = None
) -> list[np.ndarray]:
    """The DAG's outputs, from one array for each placeholder. A stray read is a ShapeError."""
    bound = dag.bind_sizes(dict(zip(dag.inputs, (a.shape for a in inputs), strict=True)), sizes)
    arrays = dict(zip(dag.inputs, inputs, strict=True))
    for tensor in dag.computed:
        arrays[tensor] = _evaluate_tensor(tensor, dag.bodies[tensor], arrays, bound)
    return [arrays[tensor] for tensor in dag.outputs]


def _evaluate_tensor(
    tensor: Tensor, body: Expr, arrays: Mapping[Tensor, np.ndarray], sizes: Mapping[str, int]
) -> np.ndarray:
    shape = tuple(size_of(extent, sizes) for extent in tensor.shape)
    span = tuple(max(size_of(axis.extent, sizes), 0) for axis in tensor.reduce_axes)
    values: dict[Expr, Any] = {Dim(name): size for name, size in sizes.items()}
    terms = math.prod(span)
    grid = np.indices(span).reshape(len(span), 1, terms)
    values.update(zip(tensor.reduce_axes, grid, strict=True))
    term = body.args[0] if isinstance(body, Reduce) else body
    strays = _stray_conditions(term)
    result = np.empty(math.prod(shape), tensor.dtype)
    step = max(_CHUNK // max(terms, 1), 1)

    def over_chunk(e: Expr, rows: int) -> np.ndarray:
        value = evaluate_expr(e, values, lambda source, at: clamped_read(arrays[source], at))
        return np.broadcast_to(value, (rows, terms))

    for start in range(0, result.size, step):
        points = np.arange(start, min(start + step, result.size))
        places = np.unravel_index(points, shape) if shape else ()
        values.update(zip(tensor.axes, (place[:, None] for place in places), strict=True))
        for stray, check in strays:
            if (wrong := over_chunk(stray, len(points))).any():
                position, extent = (over_chunk(a, len(points))[wrong][0] for a in check.args[:2])
                raise ShapeError(f"index {position} is out of range for an axis of size {extent}")
        chunk = over_chunk(term, len(points))
        if isinstance(body, Reduce):
            initial = scalar.identity_of(body.op, body.dtype).value
            with np.errstate(all="ignore"):
                wide = "float64" if body.dtype in FLOATS else body.dtype
                chunk = NUMPY_REDUCTIONS[body.op].reduce(chunk, 1, wide, initial=initial)
                chunk = chunk.astype(body.dtype)
        result[start : start + step] = chunk.reshape(-1)
    return result.reshape(shape)


def _stray_conditions(e: Expr) -> list[tuple[Expr, Expr]]:
    """For each run-time check in `e`: when it is reached and fails."""
    return [
        (scalar.all_of([*guards, (node.args[0] < 0) | (node.args[0] >= node.args[1])]), node)
        for node, guards in guarded_nodes(e)
        if isinstance(node, Op) and node.op == "checked"
    ]


def guarded_nodes(e: Expr) -> list[tuple[Expr, tuple[Expr, ...]]]:
    """Each node that touches data, with the `where` conditions under which it is evaluated."""
    found = []
    seen: set[tuple[Expr, tuple[Expr, ...]]] = set()
    stack: list[tuple[Expr, tuple[Expr, ...]]] = [(e, ())]
    while stack:
        node, guards = item = stack.pop()
        if not node.reads or item in seen:
            continue
        seen.add(item)
        found.append(item)
        if isinstance(node, Op) and node.op == "where":
            test, yes, no = node.args
            stack += [(no, (*guards, ~test)), (yes, (*guards, test)), (test, guards)]
        else:
            stack += [(arg, guards) for arg in reversed(node.args)]
    return found
