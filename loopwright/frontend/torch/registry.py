"""The table of converters, and what a converter is told about the call that it converts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from loopwright.compute_dag import Expr, Extent
from loopwright.compute_dag.expr.dtypes import FLOATS, INTEGERS
from loopwright.frontend.torch.sizes import Sizes
from loopwright.frontend.torch.tensors import dtype_of
from loopwright.graph import ops
from loopwright.graph.ir import Node
from loopwright.graph.tracing.builder import constant
from loopwright.graph.tracing.values import as_node

_F = TypeVar("_F", bound=Callable[..., Any])

#: By the overload's name, such as "aten.add.Tensor".
CONVERTERS: dict[str, Callable[..., Any]] = {}


def converter(overloads: str) -> Callable[[_F], _F]:
    """Registers a converter for ATen overloads, such as "relu add.Tensor".

    It is given a `Call` and then the schema's arguments in order, defaults included. The importer
    casts its result to the dtype that PyTorch traced. Of several results, those that it does not
    compute are None.
    """

    def register(function: _F) -> _F:
        for name in overloads.split():
            CONVERTERS[f"aten.{name}" if "." in name else f"aten.{name}.default"] = function
        return function

    return register


@dataclass(frozen=True, slots=True)
class Call:
    """One call of an operator, as PyTorch traced it, with fake tensors.

    `dtype` and `shape` are those of the first result.
    """

    arguments: tuple[Any, ...]
    results: tuple[Any, ...]
    sizes: Sizes

    @property
    def dtype(self) -> str:
        return dtype_of(self.results[0])

    @property
    def shape(self) -> tuple[Extent, ...]:
        return tuple(map(self.sizes.value, self.results[0].shape))

    @property
    def shapes(self) -> list[tuple[Extent, ...]]:
        return [tuple(map(self.sizes.value, result.shape)) for result in self.results]

    def operand(self, value: Any) -> Node:
        """A tensor or a number, in the dtype in which PyTorch computes this call's result."""
        wide = {"float16": "float32", "bool": "int32"}.get(self.dtype, self.dtype)
        return as_dtype(value, wide)


def as_dtype(value: Any, dtype: str) -> Node:
    """A tensor or a number, converted as PyTorch converts it."""
    if not isinstance(value, Node | Expr):
        with np.errstate(all="ignore"):
            return constant(np.array(value).astype(dtype))
    node = as_node(value)
    if node.dtype in FLOATS and dtype in INTEGERS and np.dtype(dtype).itemsize < 4:
        node = ops.cast(node, "int64")  # so that -1.0 wraps around to 255
    return ops.cast(node, dtype)
