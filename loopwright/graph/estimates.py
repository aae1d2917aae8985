"""Likely values of a program's sizes, given those of its inputs. Only speed depends on them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from loopwright.compute_dag import Dim, Expr, Extent
from loopwright.compute_dag.evaluate import size_of
from loopwright.graph import ir
from loopwright.graph.ir.traversal import functions_of
from loopwright.graph.ir.types import TupleType, Type, dims_of, tensors_of

# What the importer and exporters call an axis to which the user gave no name.
_UNNAMED = re.compile(r".*_dim0|unk__\d+|.*DynamicDimension.*|.*_dynamic_axes_1|s\d+")


def named_dims(module: ir.Module) -> list[str]:
    """The dimensions of the inputs that have names, and so can be given in `dims=`."""
    found = dims_of(TupleType(module.main.signature))
    return [dim.name for dim in found if not dim.name.startswith("?")]


def batch_dims(module: ir.Module) -> list[str]:
    """The dimensions that are a batch by their place: the first axes of images, of rank 4 or 5.

    Unless some name says "batch", so is an unnamed first axis of any other input with several.
    """
    shapes = [tensor.shape for tensor in tensors_of(TupleType(module.main.signature))]
    inner = {var for shape in shapes for e in shape[1:] if isinstance(e, Expr) for var in e.vars}
    leading = [shape[0] for shape in shapes if len(shape) in (4, 5)]
    if not any("batch" in str(extent).lower() for shape in shapes for extent in shape):
        leading += [s[0] for s in shapes if len(s) > 1 and _UNNAMED.fullmatch(str(s[0]))]
    return [dim.name for dim in leading if isinstance(dim, Dim) and dim not in inner]


class Estimates:
    """Calling it evaluates an extent. A size that data decides is taken to be `default(name)`."""

    def __init__(
        self, module: ir.Module, given: Mapping[str, int], default: Callable[[str], int]
    ) -> None:
        self._sizes, self._default = dict.fromkeys(batch_dims(module), 1) | dict(given), default
        self._known: dict[Expr, int] = {}
        for function in functions_of(module):
            self._visit(function.body)

    def __call__(self, extent: Extent) -> int:
        if not isinstance(extent, Expr):
            return extent
        if extent not in self._known:
            for var in extent.vars:
                self._sizes.setdefault(var.name, self._default(var.name))
            self._known[extent] = max(size_of(extent, self._sizes), 0)
        return self._known[extent]

    def _visit(self, block: ir.Block) -> None:
        for node in block.nodes:
            match node:
                case ir.Define():
                    self._learn(node.dim, node.value)
                case ir.Measure() if node.args[0].shape[node.axis] is not node.dim:
                    self._learn(node.dim, node.args[0].shape[node.axis])
                case ir.Read() if node.sign < 0:
                    self._learn(node.dim, 0)
                case ir.Call(args=[ir.Function(body=body), *args]):
                    self._match([p.type for p in body.parameters], [arg.type for arg in args])
            for inner in node.blocks:
                self._visit(inner)
                self._match([node.type], [inner.result.type])

    def _match(self, declared: list[Type], actual: list[Type]) -> None:
        tensors = [tensors_of(TupleType(tuple(types))) for types in (declared, actual)]
        for formal, given in zip(*tensors, strict=True):
            for dim, extent in zip(formal.shape, given.shape, strict=True):
                if isinstance(dim, Dim):
                    self._learn(dim, extent)

    def _learn(self, dim: Dim, value: Extent) -> None:
        self._sizes.setdefault(dim.name, self(value))
