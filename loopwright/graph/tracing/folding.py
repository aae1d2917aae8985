"""Evaluating operators while the graph is built: on constants, and on tensors of sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from loopwright.compute_dag import Axis, ComputeDAG, Const, Expr, Load, Reduce, Tensor
from loopwright.compute_dag.evaluate import apply_node, evaluate
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.numerics import NUMPY_REDUCTIONS
from loopwright.compute_dag.expr.rewrite import rebuild
from loopwright.errors import ShapeError
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.builder import SMALL
from loopwright.graph.tracing.overflow import wrapping

if TYPE_CHECKING:
    from loopwright.graph.tracing.base_operator import BaseOperator, Computation

_MAX_GROWTH = 1 << 14  # elements that folding may add to what the model stores
_MAX_WORK = 1 << 24  # terms of a reduction that NumPy evaluates; a kernel does larger ones


def fold_constants(
    op: BaseOperator, computation: Computation, args: Sequence[Node], attrs: Mapping[str, Any]
) -> list[np.ndarray] | None:
    """The results, if every operand is constant and they are worth storing."""
    arrays = [arg.array for arg in args if isinstance(arg, ir.Constant)]
    if len(arrays) < len(args) or computation.dims:
        return None
    stored = sum(array.size for array in arrays)
    if sum(math.prod(_fixed(t.shape)) for t in computation.outputs) > stored + _MAX_GROWTH:
        return None
    try:
        with np.errstate(all="ignore"):
            if callable(op.fold):
                result = op.invoke(op.fold, computation.layout, arrays, attrs)
                results = list(result) if computation.several else [result]
            elif any(_work(stage) > max(_MAX_WORK, stored) for stage in computation.stages):
                return None
            else:
                results = _evaluate(computation, arrays)
    except (ShapeError, IndexError):
        return None  # an index out of range is an error only if this code runs
    pairs = zip(results, computation.outputs, strict=True)
    return [_frozen(np.asarray(result, tensor.dtype)) for result, tensor in pairs]


def _frozen(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _fixed(extents: Sequence[Any]) -> tuple[int, ...]:
    return tuple(e.value if isinstance(e, Const) else e for e in extents)


def _work(stage: Tensor) -> int:
    return math.prod(_fixed([axis.extent for axis in stage.axes + stage.reduce_axes]))


def _evaluate(computation: Computation, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    known = dict(zip(computation.inputs, arrays, strict=True))
    for stage in computation.stages:
        if (value := _evaluate_strided(stage, known)) is None:
            computed = dict.fromkeys(t for t in computation.outputs if t.body is not None)
            dag = ComputeDAG([*computation.inputs, *computed], stray_reads="check")
            known.update(zip(computed, evaluate(dag, arrays), strict=True))
            break
        known[stage] = value
    return [known[output] for output in computation.outputs]


def _evaluate_strided(stage: Tensor, known: Mapping[Tensor, np.ndarray]) -> np.ndarray | None:
    """A stage whose reads are all strided views, at NumPy's speed; a transpose copies nothing."""
    assert stage.body is not None
    axes = stage.axes + stage.reduce_axes
    space = _fixed([axis.extent for axis in axes])
    term = stage.body.args[0] if isinstance(stage.body, Reduce) else stage.body
    if 0 in space or any(is_op(node, "checked") for node in term.walk()):
        return None
    done: dict[Expr, Any] = {
        load: _strided(known[load.source], load, axes, space) for load in term.loads()
    }
    if any(view is None for view in done.values()):
        return None

    def value_of(node: Expr) -> Any:
        if node not in done:
            if isinstance(node, Axis):
                shape = [
                    size if axis is node else 1 for axis, size in zip(axes, space, strict=True)
                ]
                done[node] = np.arange(math.prod(shape)).reshape(shape)
            else:
                done[node] = np.asarray(apply_node(node, [value_of(a) for a in node.args]))
        return done[node]

    values = np.broadcast_to(value_of(term), space)
    if isinstance(stage.body, Reduce):
        over = tuple(range(stage.ndim, len(axes)))
        # NumPy keeps one running total unless it sums along the last axis.
        wide = "float64" if stage.dtype in FLOATS else stage.dtype
        values = NUMPY_REDUCTIONS[stage.body.op].reduce(values, over, wide)
    return np.asarray(values, stage.dtype)


def _strided(
    array: np.ndarray, load: Load, axes: Sequence[Axis], space: Sequence[int]
) -> np.ndarray | None:
    strides = dict.fromkeys(axes, 0)
    corner: list[Any] = []
    for position, size, stride in zip(load.args, array.shape, array.strides, strict=True):
        terms, start = index.terms_of(position)
        if position.lo < 0 or position.hi >= size:
            return None
        for axis, factor in terms.items():
            if not isinstance(axis, Axis):
                return None
            strides[axis] += factor * stride
        corner.append(slice(start, start + 1))
    shape = [size if strides[axis] else 1 for axis, size in zip(axes, space, strict=True)]
    return as_strided(array[(*corner, ...)], shape, list(strides.values()), writeable=False)


class _Unknown(Exception):
    """An element depends on data, or its index on a size."""


def fold_sizes(computation: Computation, args: Sequence[Node]) -> list[np.ndarray] | None:
    """The results' elements as expressions, if they are few and depend on sizes alone."""
    if not all(
        isinstance(a, ir.Constant) or getattr(a, "elements", None) is not None for a in args
    ):
        return None
    for stage in computation.stages:
        extents = [axis.extent for axis in stage.axes + stage.reduce_axes]
        if not all(isinstance(e, Const) for e in extents) or _work(stage) > SMALL:
            return None
    known = {
        tensor: arg.array if isinstance(arg, ir.Constant) else getattr(arg, "elements")  # noqa: B009
        for tensor, arg in zip(computation.inputs, args, strict=True)
    }
    try:
        for stage in computation.stages:
            shape = _fixed(stage.shape)
            flat = [_element(stage, at, known) for at in np.ndindex(shape)]
            known[stage] = object_array(flat, shape)
    except _Unknown:
        return None
    return [known[output] for output in computation.outputs]


def object_array(items: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _element(stage: Tensor, at: Sequence[int], known: Mapping[Tensor, np.ndarray]) -> Expr:
    assert stage.body is not None
    place: dict[Expr, Expr] = dict(zip(stage.axes, map(Const, at), strict=True))
    if not isinstance(stage.body, Reduce):
        result = _symbolic(stage.body, place, known)
    else:
        result = scalar.identity_of(stage.body.op, stage.dtype)
        for point in np.ndindex(_fixed([axis.extent for axis in stage.reduce_axes])):
            inner = place | dict(zip(stage.reduce_axes, map(Const, point), strict=True))
            term = _symbolic(stage.body.args[0], inner, known)
            result = scalar.apply(scalar.COMBINERS[stage.body.op], result, term)
    # Expressions keep float16 in wider registers, and a long chain would grow without bound.
    if stage.dtype == "float16" or sum(1 for _ in result.walk()) > SMALL:
        raise _Unknown
    return wrapping(result)


def _symbolic(node: Expr, done: dict[Expr, Expr], known: Mapping[Tensor, np.ndarray]) -> Expr:
    if node in done:
        return done[node]
    if is_op(node, "where") and isinstance(test := _symbolic(node.args[0], done, known), Const):
        return _symbolic(node.args[1 if test.value else 2], done, known)
    args = tuple(_symbolic(arg, done, known) for arg in node.args)
    if isinstance(node, Load):
        at = tuple(arg.value if isinstance(arg, Const) else -1 for arg in args)
        source = known[node.source]
        if not all(0 <= i < size for i, size in zip(at, source.shape, strict=True)):
            raise _Unknown
        result = scalar.as_expr(source[at])
    else:
        result = _without_round_trip(rebuild(node, args))
    if result.reads:
        raise _Unknown
    done[node] = result
    return result


def _without_round_trip(e: Expr) -> Expr:
    """Exporters pass sizes through int32. A guard that they fit keeps them symbolic."""
    inner = e.args[0] if is_op(e, "cast") and e.dtype == INDEX else e
    if is_op(inner, "cast") and inner is not e and inner.dtype == "int32":
        size = inner.args[0]
        if size.dtype == INDEX and size.lo >= 0:
            builder.require(size < 2**31, "the size {} does not fit in int32", size)
            return size
    return e
