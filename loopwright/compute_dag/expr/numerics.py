"""What each scalar operation means, stated in NumPy."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

#: The dot products of two int32 words, with the types of the values packed in each.
DOTS = {
    "dot_i16": ("int16", "int16"),
    "dot_u8_i8": ("uint8", "int8"),
    "dot_i8_i8": ("int8", "int8"),
    "dot_u8_u8": ("uint8", "uint8"),
}


def _dot(left: str, right: str, a: Any, b: Any, total: Any) -> Any:
    for low in range(0, 32, 8 * np.dtype(left).itemsize):
        total = total + (a >> low).astype(left).astype(np.int32) * (b >> low).astype(right)
    return total


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x).astype(np.result_type(x))


def _truncdiv(a: Any, b: Any) -> Any:
    if np.result_type(a).kind == "f":
        return np.trunc(a / b)
    return (a - np.fmod(a, b)) // b


def _power(a: Any, b: Any) -> Any:
    if np.result_type(a).kind != "i":
        return np.power(a, b)
    # A negative exponent gives a fraction, which truncates to 0 unless the base is 1 or -1.
    whole = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b < 0) & (a != 1) & (a != -1), np.zeros_like(whole), whole)


_SAME_NAME = "fmod mod floor ceil trunc rint exp expm1 log log1p tanh sin cos tan asin acos atan"
_SAME_NAME += " sinh cosh asinh acosh atanh atan2 sqrt abs add"

NUMPY_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{name: partial(_dot, *types) for name, types in DOTS.items()},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "truncdiv": _truncdiv,
    "pow": _power,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "neg": np.negative,
    "erf": _erf,
}

NUMPY_REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
