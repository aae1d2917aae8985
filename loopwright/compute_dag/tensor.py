"""Tensors, and the functions with which users define them."""

from __future__ import annotations

import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from loopwright.compute_dag.expr import dtypes, index, scalar
from loopwright.compute_dag.expr.dtypes import INDEX, INTEGERS
from loopwright.compute_dag.expr.nodes import (
    Axis,
    Dim,
    Expr,
    Extent,
    Load,
    Operand,
    Reduce,
    in_compute_body,
)
from loopwright.compute_dag.expr.rewrite import rebuild, substitute
from loopwright.errors import InputError, ResourceError, ShapeError

MAX_BYTES = 2**62


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A placeholder, or an array whose element at `axes` is `body`.

    A reduction is always a whole body: `compute` gives a nested one a tensor of its own.
    """

    name: str
    shape: tuple[Extent, ...]
    dtype: str
    axes: tuple[Axis, ...] = ()
    body: Expr | None = None
    constant: bool = False  # a placeholder whose values are known when the kernel is built
    _serial: int = field(default_factory=itertools.count().__next__)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InputError(f"a tensor's name must be a non-empty string, not {self.name!r}")
        known = index.product(extent for extent in self.shape if isinstance(extent, int))
        if known * dtypes.ITEM_BYTES[self.dtype] > MAX_BYTES:
            raise ResourceError(f"{self!r} is too large: its bytes cannot be addressed in 64 bits")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def reduce_axes(self) -> tuple[Axis, ...]:
        return self.body.axes if isinstance(self.body, Reduce) else ()

    @property
    def reduction(self) -> str | None:
        return self.body.op if isinstance(self.body, Reduce) else None

    @property
    def term(self) -> Expr | None:
        """The body, without its reduction."""
        return self.body.args[0] if isinstance(self.body, Reduce) else self.body

    @property
    def loads(self) -> list[Load]:
        return [] if self.body is None else self.body.loads()

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that the body reads."""
        loads = self.loads
        sources = list(dict.fromkeys(load.source for load in loads))
        if any(load.dtype not in dtypes.FLOATS for load in loads):
            # The index algebra orders terms by their names, which must not reach a workload key.
            sources.sort(key=lambda tensor: tensor._serial)
        return tuple(sources)

    def __getitem__(self, key: Any) -> Expr:
        positions = tuple(key) if isinstance(key, tuple | list) else (key,)
        if len(positions) != self.ndim:
            raise ShapeError(f"{self!r} takes {self.ndim} indices, but got {len(positions)}")
        indices = []
        for position in positions:
            if isinstance(position, slice):
                raise InputError(f"{self.name} is read one element at a time, not by slices")
            node = scalar.as_expr(position)
            if node.dtype not in INTEGERS:
                raise InputError(f"an index of {self.name} must be an integer, not {node.dtype}")
            indices.append(scalar.cast(node, INDEX))
        return Load(self, tuple(indices))

    def __iter__(self) -> NoReturn:
        raise InputError(f"{self.name} is symbolic and cannot be iterated; index it instead")

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


def dim(name: str) -> Dim:
    """A size that is known only at run time. Equal names mean equal sizes."""
    if not isinstance(name, str) or not name:
        raise InputError(f"a dimension's name must be a non-empty string, not {name!r}")
    return Dim(name)


def _as_size(value: Any, what: str) -> Extent:
    if isinstance(value, Expr):
        if value.dtype != INDEX or value.reads or not all(type(v) is Dim for v in value.vars):
            raise InputError(
                f"{what} can depend only on lw.dim sizes, not `{value}`; "
                "use the largest size and select with lw.where"
            )
        return index.as_extent(value)
    try:
        size = operator.index(value)
    except TypeError:
        raise InputError(f"{what} must be an integer or lw.dim(name), not {value!r}") from None
    if abs(size) > MAX_BYTES:
        raise ResourceError(f"{what} is too large: {size}")
    return size


def _as_shape(shape: Any, name: str) -> tuple[Extent, ...]:
    sizes = shape if isinstance(shape, Iterable) and not isinstance(shape, str) else (shape,)
    extents = tuple(_as_size(size, f"an extent of {name}") for size in sizes)
    if any(isinstance(extent, int) and extent < 0 for extent in extents):
        raise ShapeError(f"{name} has the negative extent in {extents}; use lw.dim for unknowns")
    return extents


def placeholder(
    shape: Any, dtype: Any = "float32", name: str = "input", constant: bool = False
) -> Tensor:
    """An input. A `constant` one is given when the kernel is built, and may be packed then."""
    return Tensor(name, _as_shape(shape, name), dtypes.as_dtype(dtype), constant=bool(constant))


def reduce_axis(extent: Any, name: str = "k") -> Expr:
    """An index to reduce over: from 0 to `extent`, or over a (start, stop) range."""
    bounds = tuple(extent) if isinstance(extent, tuple | list) else (0, extent)
    if len(bounds) != 2:
        raise InputError(f"reduce axis {name} takes an extent or (start, stop), not {extent!r}")
    start, stop = (_as_size(bound, f"the range of reduce axis {name}") for bound in bounds)
    (length,) = _as_shape((stop - start,), f"reduce axis {name}")
    return Axis.fresh(name, length, reduces=True) + start


def reduce(op: str, body: Operand, axis: Expr | Sequence[Expr]) -> Expr:
    """The "sum", "prod", "max" or "min" of `body` over one reduce axis or a list of them."""
    axes: dict[Axis, None] = {}
    for item in axis if isinstance(axis, list | tuple) else (axis,):
        found = [v for v in item.vars if isinstance(v, Axis)] if isinstance(item, Expr) else []
        if len(found) != 1 or not found[0].reduces:
            raise InputError(f"axis= of {op} takes values made by lw.reduce_axis, not {item!r}")
        if found[0] in axes:
            raise InputError(f"reduce axis {found[0].name} is listed twice in one {op}")
        axes[found[0]] = None
    value = scalar.as_expr(body)
    if value.dtype == "bool" and op in ("sum", "prod"):
        value = value.astype(INDEX)
    return Reduce(op, value, tuple(axes)) if axes else value


def compute(shape: Any, fn: Callable[..., Operand], name: str = "compute") -> Tensor:
    """The tensor whose element at each index is `fn(*index)`."""
    extents = _as_shape(shape, name)
    names = _axis_names(fn, len(extents), name)
    axes = tuple(Axis.fresh(*pair) for pair in zip(names, extents, strict=True))
    token = in_compute_body.set(True)
    try:
        value = fn(*axes)
    finally:
        in_compute_body.reset(token)
    return define(name, axes, scalar.as_expr(value))


def define(name: str, axes: tuple[Axis, ...], body: Expr) -> Tensor:
    """`compute`, for a body that is already written in terms of its axes."""
    for var in body.vars.difference(axes):
        if type(var) is not Dim:
            raise InputError(
                f"{name} uses the index {var.name}, which is neither one of its own nor reduced; "
                "pass it as axis= to lw.sum, lw.max, lw.min or lw.prod"
            )
    done: dict[Expr, Expr] = {}
    for node in body.walk():
        new = rebuild(node, tuple([done[arg] for arg in node.args]))
        nested = isinstance(new, Reduce) and node is not body
        done[node] = _lift(new, name, axes) if nested else new
    shape = tuple(index.as_extent(axis.extent) for axis in axes)
    return Tensor(name, shape, body.dtype, axes, done[body])


def _lift(reduction: Expr, name: str, axes: tuple[Axis, ...]) -> Expr:
    """A read of a new tensor that holds the reduction."""
    assert isinstance(reduction, Reduce)
    enclosing = [v for v in reduction.vars.difference(axes) if isinstance(v, Axis)]
    free = [a for a in axes if a in reduction.vars] + sorted(enclosing, key=lambda a: a.serial)
    own = tuple(Axis.fresh(axis.name, axis.extent) for axis in free)
    body = substitute(reduction, dict(zip(free, own, strict=True)))
    return define(f"{name}_{reduction.op}", own, body)[tuple(free)]


def _axis_names(fn: Callable[..., Operand], rank: int, name: str) -> list[str]:
    if not callable(fn):
        raise InputError(f"{name} needs a function from indices to a value, not {fn!r}")
    signature = inspect.signature(fn)
    try:
        signature.bind(*range(rank))
    except TypeError:
        raise ShapeError(f"{name} has {rank} axes, but its function takes {signature}") from None
    named = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    return [named[i] if i < len(named) else f"i{i}" for i in range(rank)]
