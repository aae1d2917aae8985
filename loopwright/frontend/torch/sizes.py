"""PyTorch's symbolic numbers, which are SymPy expressions, as expressions over Dims."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from loopwright.compute_dag import Expr, functions
from loopwright.compute_dag.expr import index, scalar
from loopwright.errors import UnsupportedError
from loopwright.graph import ops
from loopwright.graph.ir import Node
from loopwright.graph.tracing.builder import constant, simplify
from loopwright.graph.tracing.values import as_node, sizes_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Both tables are by the name of the SymPy class.
_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": functions.maximum,
    "Min": functions.minimum,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: functools.reduce(ops.add, terms),
    "Mul": lambda *factors: functools.reduce(ops.multiply, factors),
    "ToFloat": lambda x: x,
    "IntTrueDiv": ops.divide,
    "FloatTrueDiv": ops.divide,
    "FloatPow": ops.power,
    "OpaqueUnaryFn_sqrt": ops.sqrt,
}
_ROUNDINGS = {"TruncToInt": ops.trunc, "FloorToInt": ops.floor, "CeilToInt": ops.ceil}


def expression_of(number: Any) -> Any:
    """The SymPy expression of a symbolic number, or else the Python number."""
    if not isinstance(number, SYMBOLIC):
        return number
    expression = number.node.expr
    return int(expression) if expression.is_Integer else expression


def symbols_in(value: Any) -> set[Any]:
    """The SymPy symbols in a traced value: a number, a tensor's shape, or a list of those."""
    if isinstance(value, torch.Tensor):
        return symbols_in(tuple(value.shape))
    if isinstance(value, tuple | list):
        return {symbol for item in value for symbol in symbols_in(item)}
    return set(value.node.expr.free_symbols) if isinstance(value, SYMBOLIC) else set()


class Sizes:
    """The value, in the function being traced, of each SymPy expression that an input gave."""

    def __init__(self) -> None:
        self.bound: dict[Any, Any] = {}

    def value(self, number: Any) -> Any:
        """An int, an Expr over Dims, or for a symbolic float a scalar tensor."""
        if not isinstance(number, SYMBOLIC):
            return number
        if isinstance(number, torch.SymFloat):
            return self._float(number.node.expr)
        return simplify(self.size(number.node.expr))

    def size(self, e: Any) -> Any:
        kind = type(e).__name__
        if e in self.bound:
            return self.bound[e]
        if e.is_Integer:
            return int(e)
        if kind in ("BooleanTrue", "BooleanFalse"):
            return bool(e)
        if e.is_Symbol:
            raise UnsupportedError("a size or a number depends on a tensor's data")
        if kind == "Pow" and e.exp.is_Integer and e.exp > 0:
            return index.product([self.size(e.base)] * int(e.exp))
        if kind in _ROUNDINGS:
            return sizes_of(ops.cast(_ROUNDINGS[kind](self._float(e.args[0])), "int64"))
        if kind not in _ON_SIZES:
            raise UnsupportedError(f"there is no converter for the size {e}")
        first, *others = map(self.size, e.args)
        result: Expr = functools.reduce(_ON_SIZES[kind], others, scalar.as_expr(first))
        return result

    def _float(self, e: Any) -> Node:
        if e.is_Number:
            return constant(float(e), "float64")
        if e.is_integer or e.is_Symbol:
            return ops.cast(as_node(self.size(e)), "float64")
        if (rule := _ON_FLOATS.get(type(e).__name__)) is None:
            raise UnsupportedError(f"there is no converter for the number {e}")
        return as_node(rule(*map(self._float, e.args)))
