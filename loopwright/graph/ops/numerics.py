"""Conventions that the operators with long reductions share."""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.compute_dag import Expr, Extent, cast, reduce_axis
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.compute_dag.expr.index import ZERO
from loopwright.compute_dag.tensor import Tensor, compute
from loopwright.errors import InputError

_ACCUMULATORS = {"float16": "float32"} | dict.fromkeys(("int8", "uint8", "int16"), "int32")


def accumulator(dtype: str) -> str:
    """The dtype in which sums of `dtype` are taken."""
    return _ACCUMULATORS.get(dtype, dtype)


def widen(value: Expr) -> Expr:
    return cast(value, accumulator(value.dtype))


def double(value: Extent) -> Expr:
    """In float64, where the square of any float32 neither overflows nor underflows."""
    return cast(value, "float64")


def narrow(tensor: Tensor, dtype: str) -> Tensor:
    """An accumulated tensor, rounded once to `dtype`."""
    if tensor.dtype == dtype:
        return tensor
    return compute(tensor.shape, lambda *i: cast(tensor[i], dtype), f"{tensor.name}_{dtype}")


def is_one(extent: Extent) -> bool:
    return isinstance(extent, int) and extent == 1


def reduction_over(extents: Sequence[Extent], name: str = "r") -> tuple[list[Expr], list[Expr]]:
    """An index for each extent, and those of them that need a loop."""
    indices = [
        ZERO if is_one(extent) else reduce_axis(extent, f"{name}{place}")
        for place, extent in enumerate(extents)
    ]
    return indices, [position for position in indices if position is not ZERO]


def check_floats(op: str, *tensors: Tensor) -> None:
    check_same_dtype(op, *tensors)
    if tensors[0].dtype not in FLOATS:
        raise InputError(f"{op} needs floating-point operands, not {tensors[0].dtype}")


def check_same_dtype(op: str, *tensors: Tensor) -> None:
    if len(dtypes := list(dict.fromkeys(t.dtype for t in tensors))) > 1:
        raise InputError(f"the operands of {op} must have one dtype, not {' and '.join(dtypes)}")
