"""The debug executor's objects and sizes, and their conversion from and to Python values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from loopwright.compute_dag import Const, Dim, Expr, Extent, Op, Sum, Var
from loopwright.compute_dag.evaluate import apply_node
from loopwright.compute_dag.expr.dtypes import INDEX, INTEGER_RANGE, wrap
from loopwright.vm.boundary import build_object, read_object
from loopwright.vm.bytecode import HOST
from loopwright.vm.program import Program, Spec

_LOW, _HIGH = INTEGER_RANGE[INDEX]
_EXACT: dict[str, Callable[..., Any]] = {
    "product": lambda *factors: math.prod(factors),
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "where": lambda test, a, b: a if test else b,
    "min": min,
    "max": max,
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
}


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    memory: np.ndarray  # bytes
    shape: tuple[int, ...]
    device: int = HOST

    @staticmethod
    def over(array: np.ndarray, device: int = HOST) -> Tensor:
        return Tensor(array.reshape(-1).view(np.uint8), array.shape, device)

    def to_array(self, dtype: str) -> np.ndarray:
        return np.ndarray(self.shape, dtype, self.memory).copy()


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    tag: int
    fields: tuple[Object, ...]


Object: TypeAlias = Tensor | Record


def evaluate(e: Extent, sizes: Mapping[Var, int]) -> int:
    """As the bytecode defines it: arithmetic on Dims saturates, and any other wraps."""
    if not isinstance(e, Expr):
        return e
    if isinstance(e, Var):
        return sizes[e]
    done: dict[Expr, Any] = {}
    for node in e.walk():
        done[node] = _apply(node, [done[arg] for arg in node.args], sizes)
    return int(done[e])


def _apply(node: Expr, args: list[Any], sizes: Mapping[Var, int]) -> Any:
    if isinstance(node, Const | Var):
        return node.value if isinstance(node, Const) else sizes[node]
    if isinstance(node, Sum):
        value = node.constant + sum(map(operator.mul, args, node.coefficients))
    elif isinstance(node, Op) and node.op in _EXACT and node.args[-1].dtype == INDEX:
        value = _EXACT[node.op](*args)
    else:
        arrays = [np.array(value, arg.dtype) for value, arg in zip(args, node.args, strict=True)]
        with np.errstate(all="ignore"):
            return np.asarray(apply_node(node, arrays)).item()
    if _LOW <= value <= _HIGH:
        return value
    saturates = all(type(var) is Dim for var in node.vars)
    return min(max(value, _LOW), _HIGH) if saturates else wrap(value, INDEX)


def to_object(program: Program, value: Any, spec: Spec) -> Any:
    record: Callable[..., Object] = Record
    return build_object(program, value, spec, Tensor.over, record)


def to_python(program: Program, value: Any, spec: Spec) -> Any:
    record = operator.attrgetter("tag", "fields")
    return read_object(program, value, spec, lambda x, spec: x.to_array(spec.dtype), record)
