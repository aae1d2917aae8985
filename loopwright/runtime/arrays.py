"""From whatever a user passes as a tensor to an array that generated code can read."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright.errors import InputError

_SIGNIFICANT_BITS = {2: 11, 4: 24, 8: 53}  # of a float, by its size in bytes


def as_array(value: Any, dtype: str, what: str) -> np.ndarray:
    """A contiguous, aligned array of the dtype. It is a copy only where it has to be.

    An array converts when its dtype's every value survives. Python numbers have no width of their
    own, so they convert when they are of a fitting kind and in range.
    """
    wanted = np.dtype(dtype)
    if type(value) is np.ndarray and value.dtype is wanted:
        flags = value.flags
        if flags.c_contiguous and flags.aligned:
            return value
    array = _view_of(value, what)
    if _is_plain_python(value):
        array = _narrow(array, wanted, what)
    elif not _is_lossless(array.dtype, wanted):
        raise InputError(
            f"{what} must be {dtype}, but it is {array.dtype}, which does not convert without "
            f'loss; pass array.astype("{dtype}") if that is what you want'
        )
    return np.require(array, wanted, ["C", "A"]).view(wanted)


def _view_of(value: Any, what: str) -> np.ndarray:
    # Naming `np.ma` would import it, and a child that is forked during an import hangs on it.
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise InputError(f"{what} is a masked array; pass array.filled(value)")
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return np.from_dlpack(value)
        array = np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{what} cannot be read as an array in CPU memory: {error}") from None
    if array.dtype.kind in "OSU":
        held = f" of {array.dtype}" if isinstance(value, np.ndarray | list | tuple) else ""
        raise InputError(f"{what} must be an array of numbers, not {type(value).__name__}{held}")
    return array


def _is_plain_python(value: Any) -> bool:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, list | tuple):
            pending += item
        elif type(item) not in (bool, int, float):
            return False
    return True


def _is_lossless(source: np.dtype, wanted: np.dtype) -> bool:
    if source.kind in "iu" and wanted.kind == "f":  # NumPy calls int64 to float64 safe
        return source.itemsize * 8 <= _SIGNIFICANT_BITS[wanted.itemsize]
    return bool(np.can_cast(source, wanted, "safe"))


def _narrow(array: np.ndarray, wanted: np.dtype, what: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        result = array.astype(wanted)
    if array.dtype.kind == wanted.kind == "f":
        fits = np.array_equal(np.isfinite(result), np.isfinite(array))
    else:
        fits = result.tolist() == array.tolist()
    if not fits:
        raise InputError(f"{what} must be {wanted}, but it holds numbers that {wanted} cannot")
    return result
