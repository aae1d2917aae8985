"""Computations in which each step needs the one before: running sums, and elimination."""

from __future__ import annotations

from typing import Any

from loopwright.compute_dag import Tensor
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX
from loopwright.errors import InputError
from loopwright.graph.ir import Node
from loopwright.graph.ops.axes import normalize_axis
from loopwright.graph.ops.routines.defining import routine
from loopwright.graph.tracing.builder import require, same
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.graph.tracing.values import as_node
from loopwright.lowering import ir
from loopwright.script import Array, empty, parallel


def _scan_script(
    x: Array, out: Array, *, op: str, axis: int, exclusive: bool, reverse: bool
) -> None:
    x, out = x.around(axis), out.around(axis)
    outer, count, inner = x.shape
    running = empty(inner, "float64" if out.dtype in FLOATS else out.dtype)
    for o in range(outer):
        for i in range(inner):
            running[i] = int(op == "mul")
        for step in range(count):
            place = count - 1 - step if reverse else step
            for i in range(inner):
                before = running[i]
                running[i] = scalar.apply(op, before, x[o, place, i])
                out[o, place, i] = before if exclusive else running[i]


@operator(Pattern.OPAQUE, name="scan")
def _scan(x: Tensor, *, op: str, axis: int, exclusive: bool, reverse: bool) -> ir.Function:
    axis, results = (
        normalize_axis(axis, x.ndim),
        [(INDEX if x.dtype == "bool" else x.dtype, x.shape)],
    )
    return routine(
        _scan_script, [x], results, op=op, axis=axis, exclusive=exclusive, reverse=reverse
    )


def cumsum(x: Any, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Node:
    """Running sums along an axis. An `exclusive` one leaves out the element itself."""
    return as_node(_scan(x, op="add", axis=axis, exclusive=exclusive, reverse=reverse))


def cumprod(x: Any, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Node:
    return as_node(_scan(x, op="mul", axis=axis, exclusive=exclusive, reverse=reverse))


def _det_script(x: Array, out: Array) -> None:
    """Gaussian elimination with partial pivoting, in float64."""
    n = x.shape[-1]
    for line in parallel(out.size):
        source, a = x.reshape(out.size, index.product((n, n)))[line], empty((n, n), "float64")
        for i in range(source.size):
            a.flat[i] = source[i]
        product = 1.0
        for k in range(n):
            pivot = k
            for i in range(k + 1, n):
                if abs(a[i, k]) > abs(a[pivot, k]) or a[i, k] != a[i, k]:
                    pivot = i
            for j in range(k, n):
                a[k, j], a[pivot, j] = a[pivot, j], a[k, j]
            product *= a[k, k] if pivot == k else -a[k, k]
            for i in range(k + 1, n):
                factor = a[i, k] / a[k, k] if a[k, k] != 0 else 0.0
                for j in range(k + 1, n):
                    a[i, j] -= factor * a[k, j]
        out.flat[line] = product


@operator(Pattern.OPAQUE)
def det(x: Tensor) -> ir.Function:
    """The determinant of each matrix in the last two axes."""
    if x.dtype not in FLOATS:
        raise InputError(f"a determinant needs floats, not {x.dtype}")
    message = "a determinant needs square matrices, not the shape {}"
    require(x.ndim >= 2, message, x.shape)
    same(x.shape[-1], x.shape[-2], message, x.shape)
    return routine(_det_script, [x], [(x.dtype, x.shape[:-2])])
