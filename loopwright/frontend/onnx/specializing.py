"""Axes and ranks that depend on a model's inputs, and so are known only once it is called."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any

from loopwright.compute_dag import Dim
from loopwright.errors import UnsupportedError
from loopwright.graph import ir
from loopwright.graph.ir.traversal import dims_used
from loopwright.graph.ir.types import TensorType
from loopwright.graph.tracing.builder import Scope

_MOST_ELEMENTS = 1024  # a larger input is data, and would be compiled anew for every call


class NeedsValues(UnsupportedError):
    """The import can go on once it has the values of the inputs `names` and the shapes of the
    inputs `shapes`, in `import_model`'s `values=` and `shapes=`."""

    def __init__(self, message: str, names: Sequence[str] = (), shapes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names, self.shapes = tuple(names), tuple(shapes)

    def __reduce__(self) -> tuple[Any, ...]:
        return NeedsValues, (str(self), self.names, self.shapes)


def demand(
    what: str, wanted: Iterable[ir.Node | Dim], main: Scope, shaped: Container[str]
) -> UnsupportedError:
    """The error for something that must be known now, and depends on these values and sizes."""
    found = _inputs_behind(wanted, main)
    if found is not None:
        values, shapes = found
        names = [p.name for p in main.parameters if p in values]
        sized = [p.name for p in main.parameters if p in shapes and p.name not in shaped]
        if (names or sized) and all(map(_is_small, values)):
            parts = [f"the value of {n!r}" for n in names] + [f"the shape of {n!r}" for n in sized]
            return NeedsValues(f"{what} depends on {' and '.join(parts)}", names, sized)
    return UnsupportedError(f"{what} must be known when the model is compiled, but is computed")


def _inputs_behind(
    wanted: Iterable[ir.Node | Dim], main: Scope
) -> tuple[set[ir.Node], set[ir.Node]] | None:
    """The inputs whose data and whose shapes are used; None if a loop's variable is, too."""
    binders = {dim: node for node in main.nodes for dim in node.binds}
    values: set[ir.Node] = set()
    shapes: set[ir.Node] = set()
    seen: set[ir.Node] = set()
    pending = list(wanted)
    while pending:
        item = pending.pop()
        node = binders.get(item) if isinstance(item, Dim) else item
        if node is None or (isinstance(node, ir.Parameter) and node.home is not main.home):
            return None
        if node in seen:
            continue
        seen.add(node)
        if isinstance(node, ir.Parameter):
            (values if isinstance(node.type, TensorType) else shapes).add(node)
        elif isinstance(node, ir.Measure) and isinstance(node.args[0], ir.Parameter):
            shapes.add(node.args[0])
        else:
            pending += [*node.args, *dims_used(node)]
    return values, shapes


def _is_small(node: ir.Node) -> bool:
    size = node.tensor_type.size
    return size <= _MOST_ELEMENTS if isinstance(size, int) else node.ndim == 1
