"""Float32 values that are stored in 16 bits, with no loss."""

from __future__ import annotations

import numpy as np

from loopwright.compute_dag import Expr, Tensor, cast, compute, reduce_axis
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr.scalar import from_bfloat16
from loopwright.graph.tracing.operator import Pattern, operator

_GLANCE = 64  # elements that are tried first, which is enough to rule out nearly any other array


def in_16_bits(values: np.ndarray) -> np.ndarray:
    """The values as bfloat16 (its bits, in uint16) or float16, if that is exact; else unchanged."""
    if values.dtype != np.float32:
        return values
    parts = values.flat[:_GLANCE], values
    if not any(part.view(np.uint32).astype(np.uint16).any() for part in parts):
        return np.right_shift(
            values.view(np.uint32), 16, out=np.empty(values.shape, np.uint16), casting="unsafe"
        )
    with np.errstate(all="ignore"):
        if all((part.astype(np.float16) == part).all() for part in parts):
            return values.astype(np.float16)
    return values


def stored_float(element: Expr) -> Expr:
    """An element of what `in_16_bits` gave, as float32."""
    return from_bfloat16(element) if element.dtype == "uint16" else cast(element, "float32")


@operator(Pattern.ELEMENTWISE)
def widen_16(x: Tensor) -> Tensor:
    return compute(x.shape, lambda *at: stored_float(x[at]), "widen")


@operator(Pattern.HEAVY, fold=False)
def matmul_16(a: Tensor, b: Tensor, *, transpose_b: bool = False) -> Tensor:
    """`a @ b` in float32, for a matrix `b` that `in_16_bits` gave. `a` may be bfloat16 too."""
    depth, columns = b.shape[::-1] if transpose_b else b.shape

    def total(*at: Expr) -> Expr:
        k = reduce_axis(depth)
        weight = b[at[-1], k] if transpose_b else b[k, at[-1]]
        return fn.sum(stored_float(a[*at[:-1], k]) * stored_float(weight), k)

    return compute((*a.shape[:-1], columns), total, "matmul")
