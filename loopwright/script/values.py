"""What a script computes with: arrays, run-time scalars and Python's own values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.compute_dag import Const, Expr, Extent, Load, functions
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX
from loopwright.errors import InputError
from loopwright.lowering.ir import Buffer


@dataclass(frozen=True, eq=False)
class Array:
    """A row-major view of a buffer. `a[i]` of a matrix is its row, as in NumPy."""

    buffer: Buffer
    shape: tuple[Any, ...]
    offset: Extent = 0

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return index.product(self.shape)

    @property
    def flat(self) -> Array:
        return self.reshape(self.size)

    def element(self, position: Extent = 0) -> Load:
        """The last index carries the whole offset, so that a view needs no division."""
        rank = len(self.buffer.shape)
        return self.buffer[(*[0] * (rank - 1), self.offset + position)[:rank]]

    def reshape(self, *shape: Any) -> Array:
        extents = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        if any(isinstance(extent, int) and extent < 0 for extent in extents):
            raise InputError(f"reshape needs every size spelled out, not {tuple(extents)}")
        return Array(self.buffer, tuple(extents), self.offset)

    def around(self, axis: int) -> Array:
        """The view of shape (everything before, that axis, everything after)."""
        before, after = self.shape[:axis], self.shape[axis:][1:]
        return self.reshape(index.product(before), self.shape[axis], index.product(after))

    def __getitem__(self, key: Any) -> Any:
        raise InputError("an array can be read only in a function whose source is in a file")

    def __iter__(self) -> Iterator[Any]:
        yield self[0]

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key]

    def __repr__(self) -> str:
        return f"{self.buffer.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, slots=True)
class Range:
    start: Any
    count: Extent
    step: Any
    parallel: bool = False


def empty(shape: Any, dtype: str = INDEX) -> Any:
    """A local array, whose shape may depend on sizes but not on data."""
    return np.empty(shape, dtype)


def zeros(shape: Any, dtype: str = INDEX) -> Any:
    return np.zeros(shape, dtype)


def parallel(count: Any) -> range:
    """`range`, for iterations that may run at once. Arrays made inside are each thread's own."""
    return range(count)


def make_range(*bounds: Any) -> Range:
    if not 1 <= len(bounds) <= 3 or any(as_scalar(b).dtype in FLOATS for b in bounds):
        raise InputError(f"range takes one to three integers, not {bounds}")
    if not any(isinstance(bound, Expr) for bound in bounds):
        known = range(*bounds)
        return Range(known.start, len(known), known.step)
    wide: list[Any] = [scalar.cast(bound, INDEX) for bound in bounds]
    start, stop, step = (0, wide[0], 1) if len(wide) == 1 else (*wide, 1)[:3]
    return Range(start, index.as_extent(-((start - stop) // step)), step)


def is_scalar(value: Any) -> bool:
    return isinstance(value, Expr | int | float | np.generic)


def as_scalar(value: Any) -> Expr:
    """A Python float is a float64, as it is in Python."""
    if not is_scalar(value):
        raise InputError(f"expected a number, got {value!r}")
    return Const(value, "float64") if type(value) is float else scalar.as_expr(value)


def settle(value: Any) -> Any:
    """A size or condition that turned out to be known, as a Python value."""
    return value.value if isinstance(value, Const) and value.dtype in (INDEX, "bool") else value


def widened(operands: tuple[Any, ...], divides: bool = False) -> tuple[Any, ...]:
    """Integers that meet a Python float, or a true division, become float64."""
    typed = [v.dtype for v in operands if isinstance(v, Expr)]
    inexact = divides or any(isinstance(v, float) for v in operands)
    if not inexact or any(dtype in FLOATS for dtype in typed):
        return operands
    return tuple(v.astype("float64") if isinstance(v, Expr) else v for v in operands)


def unified(a: Any, b: Any) -> tuple[Expr, ...]:
    """Two numbers in one dtype. Python's own floats lose no digits."""
    typed = isinstance(a, Expr) or isinstance(b, Expr)
    return scalar.unify(*(widened((a, b)) if typed else map(as_scalar, (a, b))))


def is_dynamic(value: Any) -> bool:
    return any(isinstance(part, Expr | Array | Range) for part in parts(value))


def parts(value: Any) -> Iterator[Any]:
    """The value, and everything inside its tuples and lists."""
    yield value
    if isinstance(value, tuple | list):
        for item in value:
            yield from parts(item)


def _extremum(fn: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        result, *rest = operands[0] if len(operands) == 1 else operands
        for operand in rest:
            pair = result, operand
            result = scalar.apply(fn.__name__, *widened(pair)) if is_dynamic(pair) else fn(pair)
        return result

    return apply


def _inexact(fn: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: fn(*widened(operands, divides=True))


#: What Python's functions mean for run-time values.
DYNAMIC_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    min: _extremum(min),
    max: _extremum(max),
    int: lambda x: scalar.cast(x, INDEX),
    float: lambda x: scalar.cast(x, "float64"),
    bool: lambda x: scalar.cast(x, "bool"),
    len: lambda x: x.shape[0] if isinstance(x, Array) else len(x),
    round: lambda x: scalar.cast(functions.rint(x), INDEX),
    divmod: lambda *pair: (operator.floordiv(*widened(pair)), operator.mod(*widened(pair))),
    all: lambda tests: scalar.all_of([scalar.cast(test, "bool") for test in tests]),
    any: lambda tests: ~scalar.all_of([~scalar.cast(test, "bool") for test in tests]),
    math.floor: lambda x: scalar.cast(functions.floor(x), INDEX),
    math.ceil: lambda x: scalar.cast(functions.ceil(x), INDEX),
    math.isnan: functions.isnan,
    math.isinf: functions.isinf,
    math.isfinite: functions.isfinite,
    **{
        getattr(math, name): _inexact(getattr(functions, name))
        for name in ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tanh", "erf")
    },
}
