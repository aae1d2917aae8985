"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.compute_dag import Expr, Extent, Tensor, compute, reduce_axis
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.errors import InputError, ShapeError
from loopwright.graph.ops.numerics import check_same_dtype, narrow, widen
from loopwright.graph.tracing.broadcasting import broadcast_indices, broadcast_shapes
from loopwright.graph.tracing.builder import require
from loopwright.graph.tracing.operator import Pattern, operator

_QUANTIZED = ("int8", "uint8", "int16")


@operator(Pattern.HEAVY)
def matmul(a: Tensor, b: Tensor, *, transpose_b: bool = False) -> Tensor:
    """NumPy's `a @ b`, except that integers narrower than 32 bits give int32.

    The operands have one dtype, or are both such integers, or are float32 and float16.
    """
    quantized = a.dtype in _QUANTIZED and b.dtype in _QUANTIZED
    if not quantized and (a.dtype, b.dtype) != ("float32", "float16"):
        check_same_dtype("matmul", a, b)
    if a.dtype == "bool":
        raise InputError("matmul needs numbers, not bool")
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul takes no scalars, but got shapes {a.shape} and {b.shape}")
    flipped = transpose_b or b.ndim == 1
    rows, depth = a.shape[-2:-1], a.shape[-1]
    columns, other_depth = (b.shape[-2:-1], b.shape[-1]) if flipped else (b.shape[-1:], b.shape[-2])
    require(depth == other_depth, "the operands {} and {} must agree in depth", a.shape, b.shape)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def total(*at: Expr) -> Expr:
        k = reduce_axis(depth)
        outer, i, j = at[: len(batch)], at[len(batch) :][: len(rows)], at[len(batch) + len(rows) :]
        left = a[*broadcast_indices(a.shape[:-2], outer, batch), *i, k]
        right = b[
            *broadcast_indices(b.shape[:-2], outer, batch), *((*j, k) if flipped else (k, *j))
        ]
        return fn.sum(widen(left) * widen(right), k)

    product = compute((*batch, *rows, *columns), total, "matmul")
    return narrow(product, a.dtype) if a.dtype in FLOATS else product


@operator(Pattern.HEAVY)
def contract(*operands: Tensor, labels: Sequence[Sequence[int]], result: Sequence[int]) -> Tensor:
    """One step of an Einstein sum: the product of the operands, summed over unkept labels."""
    check_same_dtype("einsum", *operands)
    sizes: dict[int, tuple[Extent, ...]] = {}
    for operand, own in zip(operands, labels, strict=True):
        for label, extent in zip(own, operand.shape, strict=True):
            sizes[label] = broadcast_shapes(sizes.get(label, ()), (extent,))

    def total(*at: Expr) -> Expr:
        summed = {label: reduce_axis(n) for label, (n,) in sizes.items() if label not in result}
        position = dict(zip(result, at, strict=True)) | summed
        product: Expr | int = 1
        for operand, own in zip(operands, labels, strict=True):
            full = [sizes[label][0] for label in own]
            indices = broadcast_indices(operand.shape, [position[label] for label in own], full)
            product = product * widen(operand[indices])
        return fn.sum(product, list(summed.values()))

    shape = [sizes[label][0] for label in result]
    return narrow(compute(shape, total, "einsum"), operands[0].dtype)
