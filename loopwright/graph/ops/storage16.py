"""Float32 values that are stored in 16 bits, with no loss."""

from __future__ import annotations

import numpy as np

from loopwright.compute_dag import Expr, cast
from loopwright.compute_dag.expr.scalar import bitcast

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
    if element.dtype == "uint16":
        return bitcast(cast(element, "uint32") << 16, "float32")
    return cast(element, "float32")
