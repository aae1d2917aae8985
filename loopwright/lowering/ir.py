"""The loop IR: statements over buffers, with the expressions of `compute_dag` inside them.

Schedules lower to it, and what loops over tensors cannot express is written in it directly.
Nothing here is bounds-checked unless it says so with `checked` or `Fail`. A mutable scalar is an
allocated buffer of shape (); it ends up in a register.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from loopwright.compute_dag import Const, Dim, Expr, Extent, Load, Var
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import INDEX, ITEM_BYTES
from loopwright.loop_state.loops import LoopKind


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """Contiguous, row-major memory. Buffers that one function writes never overlap its others."""

    name: str
    dtype: str
    shape: tuple[Extent, ...]

    def __getitem__(self, key: Extent | tuple[Extent, ...]) -> Load:
        positions = key if isinstance(key, tuple) else (key,)
        return Load(self, tuple(scalar.cast(position, INDEX) for position in positions))

    @property
    def nbytes(self) -> Extent:
        return index.product((*self.shape, ITEM_BYTES[self.dtype]))


@dataclass(frozen=True, slots=True)
class Store:
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True, slots=True)
class For:
    """`for var in range(extent)`; the extent is evaluated once, and may be negative.

    An unrolled or vector loop runs over an Axis, whose constant extent bounds `extent`. A loop
    whose extent is data runs over a plain Var.
    """

    var: Var
    extent: Expr
    body: Block
    kind: LoopKind = LoopKind.SERIAL
    resident: int = 1  # of a GPU's block loop: the iterations that share a multiprocessor


@dataclass(frozen=True, slots=True)
class While:
    condition: Expr
    body: Block


@dataclass(frozen=True, slots=True)
class Jump:
    """`break` or `continue` of the innermost serial loop, or `return` outside parallel loops."""

    kind: str


@dataclass(frozen=True, slots=True)
class If:
    condition: Expr
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True, slots=True)
class Let:
    """Evaluates `value` once, now; `var` holds it throughout the body."""

    var: Var
    value: Expr
    body: Block


@dataclass(frozen=True, slots=True)
class Allocate:
    """Uninitialised memory for the body. Its shape depends on the function's dimensions only.

    `offset` is set by the storage pass for a buffer that lives in the workspace: its place in the
    shared part, or in the running thread's part when inside a parallel loop.
    """

    buffer: Buffer
    body: Block
    offset: Extent | None = None
    in_registers: bool = False  # a register tile: whole vectors, at indices that unrolling fixes
    shared: bool = False  # on a GPU: one for the block, rather than one for each thread
    spare_lanes: bool = False  # in registers: lanes that a vector loop leaves out are never used
    view_of: Buffer | None = None  # no new memory, but that of a buffer which is never written


@dataclass(frozen=True, slots=True)
class Prefetch:
    """A hint to fetch the cache line `ahead` bytes past an element. It never faults."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    ahead: int


@dataclass(frozen=True, slots=True)
class Fail:
    """Ends the call with a ShapeError. Each `{}` in the message shows the next int64 value."""

    message: str
    values: tuple[Expr, ...] = ()


@dataclass(frozen=True, slots=True)
class Barrier:
    """Every thread of a GPU block waits here for all the others, and then sees their stores."""


Stmt: TypeAlias = Store | For | While | Jump | If | Let | Allocate | Prefetch | Fail | Barrier
Block: TypeAlias = tuple[Stmt, ...]


@dataclass(frozen=True, slots=True)
class Function:
    """See `abi` for how it is called. The storage pass sets the two workspace sizes, in bytes."""

    name: str
    buffers: tuple[Buffer, ...]
    dims: tuple[Dim, ...]
    body: Block
    shared_workspace: Extent = 0
    thread_workspace: Extent = 0

    def __str__(self) -> str:
        parameters = ", ".join([*map(_declaration, self.buffers), *(d.name for d in self.dims)])
        return "\n".join([f"def {self.name}({parameters}):", *_lines(self.body, "  ")])


def guarded(condition: Expr, body: Block, otherwise: Block = ()) -> Block:
    if isinstance(condition, Const):
        return body if condition.value else otherwise
    return (If(condition, body, otherwise),)


def blocks_of(stmt: Stmt) -> tuple[Block, ...]:
    if isinstance(stmt, If):
        return stmt.body, stmt.otherwise
    return (stmt.body,) if isinstance(stmt, For | While | Let | Allocate) else ()


def exprs_of(stmt: Stmt) -> tuple[Expr, ...]:
    """The statement's own expressions, not those of the statements inside it."""
    match stmt:
        case Store():
            return (*stmt.indices, stmt.value)
        case For():
            return (stmt.extent,)
        case If() | While():
            return (stmt.condition,)
        case Let():
            return (stmt.value,)
        case Prefetch():
            return stmt.indices
        case Fail():
            return stmt.values
    return ()


def walk(block: Block) -> Iterator[Stmt]:
    """Every statement, in program order."""
    stack = list(reversed(block))
    while stack:
        stmt = stack.pop()
        yield stmt
        for inner in reversed(blocks_of(stmt)):
            stack += reversed(inner)


def map_blocks(stmt: Stmt, rule: Callable[[Block], Block]) -> Stmt:
    if isinstance(stmt, If):
        return If(stmt.condition, rule(stmt.body), rule(stmt.otherwise))
    if isinstance(stmt, For | While | Let | Allocate):
        return replace(stmt, body=rule(stmt.body))
    return stmt


def map_exprs(stmt: Stmt, rule: Callable[[Expr], Expr]) -> Stmt:
    """The statement with `rule` applied to its own expressions."""
    match stmt:
        case Store():
            return Store(stmt.buffer, tuple(map(rule, stmt.indices)), rule(stmt.value))
        case For():
            return For(stmt.var, rule(stmt.extent), stmt.body, stmt.kind, stmt.resident)
        case If() | While():
            return replace(stmt, condition=rule(stmt.condition))
        case Let():
            return Let(stmt.var, rule(stmt.value), stmt.body)
        case Prefetch():
            return Prefetch(stmt.buffer, tuple(map(rule, stmt.indices)), stmt.ahead)
        case Fail():
            return Fail(stmt.message, tuple(map(rule, stmt.values)))
    return stmt


def rewrite_statements(function: Function, rule: Callable[[Stmt], Stmt]) -> Function:
    """Apply `rule` to every statement, outer ones first."""

    def visit(block: Block) -> Block:
        return tuple([map_blocks(rule(stmt), visit) for stmt in block])

    return replace(function, body=visit(function.body))


def _declaration(buffer: Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype}[{', '.join(map(str, buffer.shape))}]"


def _lines(block: Block, indent: str) -> Iterator[str]:
    for stmt in block:
        yield indent + _header(stmt)
        if isinstance(stmt, Let | Allocate):
            yield from _lines(stmt.body, indent)
        elif isinstance(stmt, For | While | If):
            yield from _lines(stmt.body, indent + "  ")
        if isinstance(stmt, If) and stmt.otherwise:
            yield f"{indent}else:"
            yield from _lines(stmt.otherwise, indent + "  ")


def _header(stmt: Stmt) -> str:
    match stmt:
        case Store(buffer, indices, value):
            return f"{Load(buffer, indices)} = {value}"
        case For(var, extent, _, kind):
            return (
                f"{'' if kind is LoopKind.SERIAL else f'{kind} '}for {var.name} in range({extent}):"
            )
        case While(condition):
            return f"while {condition}:"
        case If(condition):
            return f"if {condition}:"
        case Let(var, value):
            return f"{var.name} = {value}"
        case Barrier():
            return "barrier"
        case Allocate(buffer, view_of=Buffer() as source):
            return f"{buffer.name}: {buffer.dtype} = view of {source.name}"
        case Allocate(buffer, shared=True):
            return f"shared {_declaration(buffer)}"
        case Allocate(buffer):
            return f"{'registers' if stmt.in_registers else 'allocate'} {_declaration(buffer)}"
        case Prefetch(buffer, indices, ahead):
            return f"prefetch {Load(buffer, indices)} + {ahead} bytes"
        case Fail(message, values):
            return f"fail({', '.join([repr(message), *map(str, values)])})"
        case Jump(jump):
            return jump
