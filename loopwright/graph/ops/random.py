"""Random numbers. Each is a hash of a key and its own position, so any schedule gives the same."""

from __future__ import annotations

import math
from collections.abc import Sequence

from loopwright.compute_dag import Const, Expr, Extent, Tensor, cast, compute
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.errors import InputError
from loopwright.graph.ops.numerics import accumulator
from loopwright.graph.tracing.operator import Pattern, operator

_MANTISSA_BITS = {"float16": 11, "float32": 24, "float64": 53}
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def _mix(z: Expr) -> Expr:
    """SplitMix64's output function."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def _unit(key: Tensor, stream: int, position: Expr, dtype: str) -> Expr:
    """Uniform in [0, 1), on a grid that `dtype` holds exactly."""
    start = _mix(_mix(cast(key[()], "uint64")) + Const(stream, "uint64"))
    bits = _mix(start + cast(position, "uint64") * _GOLDEN_RATIO)
    kept = _MANTISSA_BITS[dtype]
    return cast(cast(bits >> (64 - kept), "int64"), accumulator(dtype)) * 2.0**-kept


@operator(Pattern.INJECTIVE, fold=False)
def random(
    key: Tensor, *, shape: Sequence[Extent], dtype: str, normal: bool = False, stream: int = 0
) -> Tensor:
    """Uniform in [0, 1), or standard normal. Each `stream` of a scalar `key` is independent."""
    if dtype not in FLOATS:
        raise InputError(f"random numbers are floating-point, not {dtype}")

    def element(*at: Expr) -> Expr:
        position = index.flat_offset(at, shape)
        if not normal:
            return cast(_unit(key, stream, position, dtype), dtype)
        u, v = (_unit(key, stream, 2 * position + i, accumulator(dtype)) for i in (0, 1))
        return cast(fn.sqrt(-2 * fn.log(1 - u)) * fn.cos(math.tau * v), dtype)  # Box-Muller

    return compute(shape, element, "random")
