"""A whole computation: its tensors in order, its sizes, its cost and its identity."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from loopwright.compute_dag import identity, serialize
from loopwright.compute_dag.access import AccessAnalyzer
from loopwright.compute_dag.evaluate import evaluate_expr, size_of
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX
from loopwright.compute_dag.expr.nodes import Const, Dim, Expr, Extent, Op, Reduce
from loopwright.compute_dag.expr.rewrite import substitute
from loopwright.compute_dag.safety import guard_reads
from loopwright.compute_dag.tensor import Tensor
from loopwright.errors import InputError, ShapeError


class ComputeDAG:
    """The computation from the placeholders in `tensors` to the computed tensors in it.

    `requires` are conditions on the dimensions, which a kernel checks on entry. A read that can
    leave its tensor is refused, or with `stray_reads="check"` checked at run time, as a read at
    an index that is data always is.
    """

    def __init__(
        self,
        tensors: Iterable[Tensor],
        *,
        requires: Iterable[Expr | bool] = (),
        stray_reads: Literal["refuse", "check"] = "refuse",
    ) -> None:
        listed = _as_tensor_list(tensors)
        if stray_reads not in ("refuse", "check"):
            raise InputError(f"stray_reads must be 'refuse' or 'check', not {stray_reads!r}")
        self.inputs = tuple(t for t in listed if t.body is None)
        self.outputs = tuple(t for t in listed if t.body is not None)
        if not self.outputs:
            raise InputError("a ComputeDAG needs at least one computed tensor as its output")
        self.computed = _in_order(self.outputs, self.inputs)
        self.tensors = self.inputs + self.computed  # producers before their consumers
        self.requires = _as_requirements(requires)
        self.stray_reads = stray_reads
        #: Each computed tensor's body, with the run-time checks that its reads need.
        self.bodies = {
            t: guard_reads(t, self.requires, stray_reads == "refuse") for t in self.computed
        }

    @cached_property
    def names(self) -> dict[Tensor, str]:
        """A distinct name for each tensor: its own, with a number added where two collide."""
        return dict(
            zip(self.tensors, serialize.distinct(t.name for t in self.tensors), strict=True)
        )

    @cached_property
    def dims(self) -> tuple[Dim, ...]:
        """The run-time sizes, in an order that does not depend on their names."""
        return identity.ordered_dims(self)

    @cached_property
    def flops(self) -> Extent:
        """Arithmetic operations on data; an expression where the DAG has dimensions."""
        total: Extent = 0
        for tensor in self.computed:
            points = index.product(axis.extent for axis in tensor.axes + tensor.reduce_axes)
            total = total + points * count_operations(self.bodies[tensor])
        return index.as_extent(total)

    @cached_property
    def access(self) -> AccessAnalyzer[Tensor]:
        return AccessAnalyzer(self.tensors, self.outputs)

    @cached_property
    def workload_key(self) -> str:
        """A URL-safe hash of structure, shapes, dtypes and which inputs are constant."""
        return identity.workload_key(self)

    def to_json(self) -> str:
        return json.dumps(serialize.encode_dag(self), separators=(",", ":"))

    @staticmethod
    def from_json(text: str | bytes | Mapping[str, Any]) -> ComputeDAG:
        tensors, options = serialize.decode_dag(text)
        return ComputeDAG(tensors, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return ComputeDAG.from_json, (self.to_json(),)

    def bind_sizes(
        self, shapes: Mapping[Tensor, Sequence[int]], given: Mapping[str, int] | None = None
    ) -> dict[str, int]:
        """Every dimension's size, from the shapes of actual arrays, which are checked."""
        sizes = dict(given or {})
        pending = []
        for tensor, shape in shapes.items():
            if len(shape) != tensor.ndim:
                raise ShapeError(f"{tensor!r} has {tensor.ndim} axes, but got shape {tuple(shape)}")
            pending += [(tensor, place, size) for place, size in enumerate(shape)]
        while any(_solve(t.shape[place], size, sizes) for t, place, size in pending):
            pass
        if missing := [d.name for d in self.dims if d.name not in sizes]:
            raise InputError(f"the inputs do not determine dimension {missing[0]!r}; give its size")
        at = ", ".join(f"{name} = {size}" for name, size in sizes.items())
        for tensor, place, size in pending:
            if (expected := size_of(tensor.shape[place], sizes)) != size:
                raise ShapeError(
                    f"{tensor!r} needs size {expected} on axis {place}{at and f' (as {at})'}, "
                    f"but got shape {tuple(shapes[tensor])}"
                )
        for condition in self.preconditions:
            if not evaluate_expr(condition, {d: sizes[d.name] for d in self.dims}):
                raise ShapeError(f"the computation requires {condition}, but {at}")
        return sizes

    @cached_property
    def preconditions(self) -> tuple[Expr, ...]:
        """`requires`, and that no extent is negative."""
        extents = [extent for t in self.tensors for extent in t.shape]
        extents += [axis.extent for t in self.computed for axis in t.reduce_axes]
        signs = [e >= 0 for e in extents if isinstance(e, Expr) and e.lo < 0]
        return tuple(dict.fromkeys([*self.requires, *signs]))

    def __str__(self) -> str:
        lines = [f"{t!r}{'  # constant' * t.constant}" for t in self.inputs]
        for tensor in self.computed:
            at = ", ".join(axis.name for axis in tensor.axes) or "()"
            lines += [repr(tensor), f"  {tensor.name}[{at}] = {tensor.body}"]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"ComputeDAG({list(self.inputs)} -> {list(self.outputs)})"


def count_operations(body: Expr) -> int:
    """Arithmetic on data for one point of a body; computing indices is not counted."""
    addressing = {n for load in body.loads() for i in load.args for n in i.walk()}
    count = 0
    for node in body.walk():
        if isinstance(node, Reduce):
            count += 1
        elif node.reads and node not in addressing and node.args:
            if isinstance(node, Op):
                count += node.op not in ("where", "cast", "bitcast", "checked", "watch")
            elif node.dtype == INDEX and not hasattr(node, "source"):
                count += len(node.args)
        elif isinstance(node, Op) and node.dtype in FLOATS and node.op not in ("where", "cast"):
            count += 1
    return count


def _solve(extent: Extent, size: int, sizes: dict[str, int]) -> bool:
    """Bind the one unknown dimension of a linear extent; whether that was possible."""
    if not isinstance(extent, Expr):
        return False
    unknown = [v for v in extent.vars if v.name not in sizes]
    if len(unknown) != 1:
        return False
    partial = substitute(extent, {v: sizes[v.name] for v in extent.vars if v.name in sizes})
    match index.split_by(partial, unknown[0]):
        case (Const() as stride, Const() as rest) if stride.value:
            sizes[unknown[0].name] = max((size - rest.value) // stride.value, 0)
            return True
    return False


def _as_tensor_list(tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        raise InputError("ComputeDAG takes a list of tensors: the inputs, then the outputs")
    listed: dict[Tensor, None] = {}
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise InputError(f"ComputeDAG takes tensors, not {type(tensor).__name__}")
        if tensor in listed:
            raise InputError(f"{tensor.name} is listed twice in the ComputeDAG")
        listed[tensor] = None
    return list(listed)


def _as_requirements(conditions: Iterable[Expr | bool]) -> tuple[Expr, ...]:
    parts = [part for c in conditions for part in scalar.conjuncts(scalar.as_expr(c))]
    for part in parts:
        if part.dtype != "bool" or part.reads or any(type(v) is not Dim for v in part.vars):
            raise InputError(f"requires= takes conditions on lw.dim sizes, not `{part}`")
    return tuple(dict.fromkeys(part for part in parts if part is not scalar.TRUE))


def _in_order(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The computed tensors, each after those that it reads."""
    order: list[Tensor] = []
    seen = set(inputs)
    stack = [(tensor, False) for tensor in reversed(outputs)]
    while stack:
        tensor, expanded = stack.pop()
        if expanded:
            order.append(tensor)
        elif tensor not in seen:
            if tensor.body is None:
                raise InputError(f"placeholder {tensor!r} is read, but is not in the DAG's list")
            seen.add(tensor)
            stack.append((tensor, True))
            stack.extend((source, False) for source in reversed(tensor.inputs))
    return tuple(order)
