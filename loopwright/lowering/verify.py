"""The invariants of the loop IR. A violation is a bug in whatever built or rewrote it."""

from __future__ import annotations

from loopwright.compute_dag import Axis, Expr, Var
from loopwright.compute_dag.expr.dtypes import INDEX
from loopwright.errors import InternalError
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering import ir


def verify(function: ir.Function, after: str, flat: bool) -> None:
    checker = _Checker(flat)
    try:
        checker.block(function.body, frozenset(function.dims), frozenset(function.buffers), ())
    except InternalError as error:
        raise InternalError(f"bad loop IR after {after}: {error}\n{function}") from None


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise InternalError(problem)


class _Checker:
    def __init__(self, flat: bool) -> None:
        self.flat = flat
        self.sources: dict[Expr, set[ir.Buffer]] = {}

    def block(
        self,
        block: ir.Block,
        bound: frozenset[Var],
        live: frozenset[ir.Buffer],
        kinds: tuple[LoopKind, ...],
    ) -> None:
        for stmt in block:
            for e in ir.exprs_of(stmt):
                if not e.vars <= bound:
                    raise InternalError(f"{e} uses the unbound {set(e.vars - bound)}")
                _require(self._sources(e) <= live, "a buffer is read outside its allocation")
            self._statement(stmt, live, kinds)
            inside = bound | {stmt.var} if isinstance(stmt, ir.For | ir.Let) else bound
            buffers = live | {stmt.buffer} if isinstance(stmt, ir.Allocate) else live
            kind = stmt.kind if isinstance(stmt, ir.For) else LoopKind.SERIAL
            loops = (*kinds, kind) if isinstance(stmt, ir.For | ir.While) else kinds
            for inner in ir.blocks_of(stmt):
                self.block(inner, inside, buffers, loops)

    def _sources(self, e: Expr) -> set[ir.Buffer]:
        if e not in self.sources:
            loads = e.loads()
            for load in loads:
                self._access(load.source, load.args)
            self.sources[e] = {load.source for load in loads}
        return self.sources[e]

    def _access(self, buffer: ir.Buffer, indices: tuple[Expr, ...]) -> None:
        _require(isinstance(buffer, ir.Buffer), f"{buffer.name} is not a buffer")
        rank = 1 if self.flat else len(buffer.shape)
        _require(len(indices) == rank, f"{buffer.name} needs {rank} indices")
        _require(all(i.dtype == INDEX for i in indices), f"an index of {buffer.name} is not int64")

    def _statement(
        self, stmt: ir.Stmt, live: frozenset[ir.Buffer], kinds: tuple[LoopKind, ...]
    ) -> None:
        if LoopKind.VECTOR in kinds:
            plain = isinstance(stmt, ir.Store) or (isinstance(stmt, ir.If) and not stmt.otherwise)
            _require(plain, "a vector loop can hold only stores, perhaps guarded")
        match stmt:
            case ir.Store(buffer, indices, value):
                self._access(buffer, indices)
                _require(buffer in live, f"{buffer.name} is written outside its allocation")
                _require(value.dtype == buffer.dtype, f"{value.dtype} is stored in {buffer.name}")
            case ir.If(condition) | ir.While(condition):
                _require(condition.dtype == "bool", "a condition is not a bool")
            case ir.Let(var, value):
                _require(var.dtype == value.dtype, f"{var.name} is bound to a {value.dtype}")
            case ir.For(var, extent, _, kind):
                _require(extent.dtype == INDEX, f"the extent of {var.name} is not int64")
                _require(kind is not LoopKind.PARALLEL or kind not in kinds, "parallel loops nest")
                if kind is LoopKind.UNROLLED or kind is LoopKind.VECTOR:
                    _require(isinstance(var, Axis), f"{kind} loop {var.name} has no known range")
            case ir.Jump("return"):
                _require(LoopKind.PARALLEL not in kinds, "return inside a parallel loop")
            case ir.Jump(jump):
                _require(kinds[-1:] == (LoopKind.SERIAL,), f"{jump} outside a serial loop")
            case ir.Fail(_, values):
                _require(all(v.dtype == INDEX for v in values), "a reported value is not int64")
