"""Element types. A dtype is its NumPy name."""

from typing import Any

import numpy as np

from loopwright.errors import InputError, UnsupportedError, suggest

INDEX = "int64"
FLOATS = ("float16", "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
ALL = (*FLOATS, *INTEGERS, "bool")
ITEM_BYTES = {name: np.dtype(name).itemsize for name in ALL}
INTEGER_RANGE = {name: (int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in INTEGERS}


def as_dtype(value: Any) -> str:
    if isinstance(value, str) and value in ALL:
        return value
    try:
        name = str(np.dtype(value).name) if value is not None else None
    except (TypeError, ValueError, SyntaxError):
        name = None
    if name is None:
        raise InputError(f"unknown dtype {value!r}; {suggest(value, ALL)}")
    if name not in ALL:
        raise UnsupportedError(f"dtype {name} is not supported; use one of {', '.join(ALL)}")
    return name


def promote(a: str, b: str) -> str:
    """As in NumPy, except that an integer never widens a float: a mean stays float32."""
    if a == b:
        return a
    if (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    return np.promote_types(a, b).name


def wrap(value: int, dtype: str) -> int:
    """`value` modulo the range of an integer dtype."""
    low, high = INTEGER_RANGE[dtype]
    return (value - low) % (high - low + 1) + low
