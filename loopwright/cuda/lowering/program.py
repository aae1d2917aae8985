"""A lowered function taken apart into its launches, for the emitter and the emulator alike."""

from __future__ import annotations

from typing import NamedTuple

from loopwright.compute_dag import Axis, Expr, Extent
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.cuda.lowering import abi
from loopwright.cuda.lowering.math import expand_math
from loopwright.errors import InternalError
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering import ir
from loopwright.lowering.verify import verify
from loopwright.target import Target

_WORKSPACE_ALIGNMENT = 256  # whole memory transactions


class Entry(NamedTuple):
    launch: abi.Launch
    block: Axis
    thread: Axis
    body: ir.Block  # what each thread runs
    workspace: dict[ir.Buffer, Expr]  # the buffers that it holds meanwhile, with their offsets
    resident: int  # blocks that are to fit one multiprocessor


class Launches:
    def __init__(self, function: ir.Function, target: Target, symbol: str) -> None:
        function = expand_math(function, target)
        verify(function, after="it was built for a GPU", flat=False)
        self.buffers, self.dims, self.symbol = function.buffers, function.dims, symbol
        self.entries: list[Entry] = []
        self._peak: Expr = index.ZERO
        self._visit(function.body, scalar.TRUE, {}, index.ZERO)
        exprs = {e for stmt in ir.walk(function.body) for e in ir.exprs_of(stmt) if e.reads}
        self.checks = any(is_op(node, "checked") for e in exprs for node in e.walk())

    def compiled(self, ptx: str) -> abi.GpuFunction:
        launches = tuple(entry.launch for entry in self.entries)
        workspace = index.as_extent(self._peak)
        return abi.GpuFunction(self.symbol, ptx, self.dims, launches, workspace, self.checks)

    def _visit(self, block: ir.Block, when: Expr, held: dict[ir.Buffer, Expr], used: Expr) -> None:
        for stmt in block:
            match stmt:
                case ir.If(condition, body, otherwise):
                    self._visit(body, when & condition, held, used)
                    self._visit(otherwise, when & ~condition, held, used)
                case ir.Allocate(buffer, body):
                    size = scalar.apply("max", index.as_index(buffer.nbytes), 0)
                    end = used + index.ceildiv(size, _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
                    self._peak = scalar.apply("max", self._peak, end)
                    self._visit(body, when, held | {buffer: used}, end)
                case ir.For(
                    Axis() as grid, _, (ir.For(Axis() as thread, _, body),), LoopKind.BLOCK
                ):
                    launch = abi.Launch(
                        f"{self.symbol}_{len(self.entries)}",
                        index.as_extent(grid.extent),
                        int(thread.extent.hi),
                        _shared_bytes(body),
                        when,
                    )
                    self.entries.append(Entry(launch, grid, thread, body, held, stmt.resident))
                case _:
                    raise InternalError(f"{type(stmt).__name__} stands outside every launch")


def _shared_bytes(body: ir.Block) -> int:
    shared = [s.buffer for s in ir.walk(body) if isinstance(s, ir.Allocate) and s.shared]
    return sum(-(-static(buffer.nbytes) // abi.ALIGNMENT) * abi.ALIGNMENT for buffer in shared)


def static(extent: Extent) -> int:
    if not isinstance(extent, int):
        raise InternalError(f"memory on the chip has the run-time size {extent}")
    return extent
