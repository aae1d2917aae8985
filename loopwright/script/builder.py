"""Collects a script's statements: blocks, variables, array accesses and jumps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from loopwright.compute_dag import Const, Dim, Expr, Var
from loopwright.compute_dag.expr import dtypes, index, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX
from loopwright.errors import InputError, ShapeError
from loopwright.lowering import abi, ir
from loopwright.script.scalars import allocated
from loopwright.script.values import Array, Range, as_scalar, settle

_FEW_BUFFERS = 64  # up to here, all are allocated at the top


class Retry(Exception):
    """The script must be compiled again, with the hint that was just added."""


class NeedsUnrolling(InputError):
    """Something that only compile-time values allow; unrolling a loop may provide them."""


@dataclass
class Hints:
    """What earlier attempts to compile the script found out, by position in the script."""

    dtypes: dict[Hashable, str] = field(default_factory=dict)
    unrolled: set[Hashable] = field(default_factory=set)
    left_at_run_time: set[Hashable] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class Variable:
    """A scalar that is assigned more than once. Its dtype widens to fit all of its values."""

    buffer: ir.Buffer
    place: Hashable


@dataclass(eq=False)
class Scope:
    """A loop of the IR. A jump out of several loops sets a flag, and leaves them one at a time."""

    parallel: bool = False
    jumped_to: bool = False
    broken: bool = False  # whether a `break` of its own ends it
    passing: list[tuple[ir.Buffer, Scope, str]] = field(default_factory=list)


class Builder:
    def __init__(self, hints: Hints, checked: bool, inputs: Sequence[ir.Buffer]) -> None:
        self.hints, self.checked, self._inputs = hints, checked, inputs
        self.block: list[ir.Stmt] = []
        self.scopes: list[Scope] = []
        self._owned: list[ir.Buffer] = []  # allocated at the top of the function or parallel loop
        self._stable: set[ir.Buffer] = set()  # not written again while an expression holds them
        self._serials = itertools.count()

    def emit(self, stmt: ir.Stmt) -> None:
        self.block.append(stmt)

    @contextmanager
    def into(self, block: list[ir.Stmt]) -> Iterator[list[ir.Stmt]]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    @contextmanager
    def owning_block(self) -> Iterator[list[ir.Stmt]]:
        """A new block that allocates, around itself, every buffer that is made inside."""
        outer, self._owned = self._owned, []
        with self.into([]) as block:
            yield block
        if len(self._owned) > _FEW_BUFFERS:
            block[:] = allocated(tuple(block), [b for b in self._owned if not b.shape])
            self._owned = [buffer for buffer in self._owned if buffer.shape]
        for buffer in reversed(self._owned):
            block[:] = [ir.Allocate(buffer, tuple(block))]
        self._owned = outer

    def allocate(self, name: str, dtype: str, shape: tuple[Any, ...] = ()) -> ir.Buffer:
        self._owned.append(ir.Buffer(f"{name}.{next(self._serials)}", dtype, shape))
        return self._owned[-1]

    def counter(self, name: str) -> Var:
        return Var(f"{name}.{next(self._serials)}")

    def store(self, buffer: ir.Buffer, indices: tuple[Expr, ...], value: Any) -> None:
        if buffer in self._inputs:
            raise InputError(f"{buffer.name} is an input, so it cannot be written")
        self.emit(ir.Store(buffer, indices, scalar.cast(as_scalar(value), buffer.dtype)))

    def hold(self, value: Any, name: str = "t") -> Any:
        """A snapshot of the value, which later stores do not change."""
        if type(value) is tuple:
            return tuple(self.hold(item, name) for item in value)
        if isinstance(value, Array) and self._may_change(value.offset):
            return replace(value, offset=self.hold(value.offset, name))
        if isinstance(value, Range):
            start, count, step = self.hold((value.start, value.count, value.step), name)
            return Range(start, count, step, value.parallel)
        if not self._may_change(value):
            return value
        buffer = self.allocate(name, value.dtype)
        self.store(buffer, (), value)
        return self.finished(buffer)

    def _may_change(self, value: Any) -> bool:
        return isinstance(value, Expr) and any(n.source not in self._stable for n in value.loads())

    def finished(self, buffer: ir.Buffer) -> Expr:
        """The value of a scalar that has had its last assignment."""
        self._stable.add(buffer)
        return buffer[()]

    def variable(self, name: str, place: Hashable, first: Any) -> Variable:
        dtype = self.hints.dtypes.get(place) or as_scalar(first).dtype
        variable = Variable(self.allocate(name, dtype), place)
        self.assign(variable, first)
        return variable

    def assign(self, variable: Variable, value: Any) -> None:
        if variable.buffer not in self._owned:
            raise InputError("a parallel loop cannot assign a variable from outside it")
        dtype = variable.buffer.dtype
        needed = scalar.unify(variable.buffer[()], value)[0].dtype
        if type(value) is float and dtype not in FLOATS:
            needed = "float64"
        if needed != dtype:
            self.hints.dtypes[variable.place] = needed
            raise Retry
        self.store(variable.buffer, (), value)

    def new_array(self, shape: Any, dtype: Any = INDEX, *, cleared: bool) -> Array:
        extents = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        size = index.product(scalar.apply("max", extent, 0) for extent in extents)
        if isinstance(size, Expr) and (size.reads or any(type(v) is not Dim for v in size.vars)):
            raise InputError("a local array's shape can depend on sizes, but not on data")
        buffer = self.allocate("array", dtypes.as_dtype(dtype), (size,))
        if cleared:
            i = self.counter("i")
            self.emit(ir.For(i, as_scalar(size), (ir.Store(buffer, (i,), Const(0, buffer.dtype)),)))
        return Array(buffer, extents)

    def locate(self, array: Array, key: Any) -> Array:
        """The part of the array at some leading indices."""
        positions = tuple(key) if isinstance(key, tuple | list) else (key,)
        if len(positions) > array.ndim:
            raise InputError(f"{array!r} has {array.ndim} axes, but got {len(positions)} indices")
        offset = index.ZERO
        for position, extent in zip(positions, array.shape, strict=False):
            offset = offset * extent + self.position(position, extent, array.buffer.name)
        rest = array.shape[len(positions) :]
        return Array(array.buffer, rest, offset * index.product(rest) + array.offset)

    def position(self, position: Any, extent: Any, name: str) -> Expr:
        """An index, counted from the end if it is a negative constant, and checked."""
        if isinstance(position, slice) or as_scalar(position).dtype in FLOATS:
            raise InputError(f"an index of {name} must be an integer, not {position!r}")
        place = scalar.cast(position, INDEX)
        if isinstance(place, Const) and place.value < 0:
            place = place + extent
        message = ["index ", position, f" is out of range for {name}, of size ", extent]
        self.check((place >= 0) & (place < extent), message)
        return place

    def check(self, condition: Any, message: list[Any]) -> None:
        if self.checked and settle(condition) is not True:
            self.emit(ir.If(~as_scalar(condition), (failure(message),)))

    @contextmanager
    def scope(self, close: Callable[[Scope, ir.Block], ir.Block]) -> Iterator[Scope]:
        """A new block; `close` makes the statements that stand for it."""
        scope = Scope()
        self.scopes.append(scope)
        with self.into([]) as block:
            yield scope
        self.scopes.pop()
        for flag, target, _ in scope.passing:
            if target is self.scopes[-1]:
                self.store(flag, (), False)
        self.block += close(scope, tuple(block))
        for flag, target, kind in scope.passing:
            self.emit(ir.If(flag[()], (ir.Jump(kind if target is self.scopes[-1] else "break"),)))

    def jump(self, target: Scope, kind: str) -> None:
        crossed = self.scopes[self.scopes.index(target) :]
        if any(scope.parallel for scope in crossed):
            raise InputError("a parallel loop cannot be left by break, continue or return")
        for scope in crossed:
            scope.jumped_to = True
        if len(crossed) > 1:
            flag = self.allocate("leaving", "bool")
            self.store(flag, (), True)
            for scope in crossed[1:]:
                scope.passing.append((flag, target, kind))
        self.emit(ir.Jump(kind if len(crossed) == 1 else "break"))


def run_once(scope: Scope, body: ir.Block) -> ir.Block:
    """The block, as something that `break` can leave."""
    return (ir.While(scalar.TRUE, (*body, ir.Jump("break"))),) if scope.jumped_to else body


def failure(pieces: list[Any]) -> ir.Fail:
    """A failure whose message is the pieces, run-time integers among them, joined."""
    values: list[Expr] = []

    def show(piece: Any) -> str:
        if isinstance(piece, Array) and piece.ndim <= 1 and isinstance(piece.size, int):
            shown = range(min(piece.size, abi.MAX_VALUES + 1))
            return show([piece.element(i) for i in shown])
        if isinstance(piece, tuple | list):
            return f"({', '.join(map(show, piece))})"
        if not isinstance(piece, Expr):
            return str(piece).replace("{}", "{ }")
        if len(values) == abi.MAX_VALUES:
            return "..."
        values.append(scalar.cast(piece, INDEX))
        return "about {}" if piece.dtype in FLOATS else "{}"

    return ir.Fail("".join(map(show, pieces)), tuple(values))


def fail_now(fail: ir.Fail) -> ShapeError:
    """The error for a failure that is certain while compiling."""
    message = fail.message
    for value in fail.values:
        message = message.replace("{}", str(value), 1)
    return ShapeError(message)
