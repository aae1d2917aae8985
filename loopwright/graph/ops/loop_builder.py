"""Writes loop IR with `with` blocks, for routines that need vectors, which scripts lack."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from loopwright.compute_dag import Axis, Dim, Expr, Extent, Load, Var
from loopwright.compute_dag.expr import index, scalar
from loopwright.graph.ir.types import dims_in
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering import ir

#: The lanes of a vector statement. Lowering cuts it into as many registers as the target needs.
LANES = 16

_Wrapper = Callable[[ir.Block], ir.Stmt]


class LoopBuilder:
    """Variables and buffers last until the end of the block in which they are made."""

    def __init__(self) -> None:
        self._items: list[ir.Stmt | _Wrapper] = []
        self._serials = itertools.count()

    def function(self, name: str, buffers: Sequence[ir.Buffer]) -> ir.Function:
        body = _nested(self._items)
        places: list[Any] = [extent for buffer in buffers for extent in buffer.shape]
        for stmt in ir.walk(body):
            places += stmt.buffer.shape if isinstance(stmt, ir.Allocate) else ir.exprs_of(stmt)
        dims: list[Dim] = dims_in(places)
        return ir.Function(name, tuple(buffers), tuple(dims), body)

    def emit(self, stmt: ir.Stmt) -> None:
        self._items.append(stmt)

    def store(self, element: Load, value: Any) -> None:
        self.emit(ir.Store(element.source, element.args, scalar.cast(value, element.dtype)))

    def let(self, name: str, value: Any) -> Expr:
        value = scalar.as_expr(value)
        var = Var(self._name(name), value.dtype)
        self._items.append(lambda body: ir.Let(var, value, body))
        return var

    def allocate(self, name: str, *shape: Extent, in_registers: bool = False) -> ir.Buffer:
        """Memory for float32. A buffer in registers must be indexed by constants and lanes."""
        buffer = ir.Buffer(self._name(name), "float32", shape)
        self._items.append(lambda body: ir.Allocate(buffer, body, in_registers=in_registers))
        return buffer

    @contextmanager
    def loop(self, name: str, extent: Extent, parallel: bool = False) -> Iterator[Expr]:
        var, kind = Var(self._name(name)), LoopKind.PARALLEL if parallel else LoopKind.SERIAL
        with self._block(lambda body: ir.For(var, index.as_index(extent), body, kind)):
            yield var

    @contextmanager
    def lanes(self, count: Extent = LANES) -> Iterator[Expr]:
        """The stores inside are made for the first `count` lanes, or for all if there are fewer."""
        lane, extent = Axis("lane", LANES), scalar.apply("min", index.as_index(count), LANES)
        with self._block(lambda body: ir.For(lane, extent, body, LoopKind.VECTOR)):
            yield lane

    @contextmanager
    def vectors(self, extent: Extent) -> Iterator[Expr]:
        """A loop over `extent` elements, a vector at a time."""
        whole = isinstance(extent, int) and extent % LANES == 0
        with (
            self.loop("vector", (extent + (LANES - 1)) // LANES) as vector,
            self.lanes(LANES if whole else extent - vector * LANES) as lane,
        ):
            yield vector * LANES + lane

    @contextmanager
    def when(self, condition: Any) -> Iterator[None]:
        with self._block(lambda body: ir.If(scalar.as_expr(condition), body)):
            yield

    @contextmanager
    def _block(self, wrap: _Wrapper) -> Iterator[None]:
        outer, self._items = self._items, []
        yield
        outer.append(wrap(_nested(self._items)))
        self._items = outer

    def _name(self, stem: str) -> str:
        return f"{stem}.{next(self._serials)}"


def _nested(items: Sequence[ir.Stmt | _Wrapper]) -> ir.Block:
    block: ir.Block = ()
    for item in reversed(items):
        block = (item(block),) if callable(item) else (item, *block)
    return block
