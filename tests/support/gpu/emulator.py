"""Runs a GPU function's loop IR with NumPy, and reports what would go wrong on a device.

All threads take each statement together, as one array with a mask of those that are active. That
is one legal order of execution, and `shadow` shows that no other order could give another result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.compute_dag import Const, Expr, Load, Op, Var
from loopwright.compute_dag.evaluate import apply_node, size_of
from loopwright.cuda.launch_plan import held_as
from loopwright.cuda.lowering import abi
from loopwright.cuda.lowering.program import Entry, Launches, static
from loopwright.errors import InternalError
from loopwright.lowering import ir
from loopwright.target import resolve_target
from loopwright.target.cuda import WARP
from tests.support.gpu.shadow import Mask, Memory, Private, Visible

Arrays = Sequence[np.ndarray | None]

_THREADS_AT_ONCE = 1 << 15


class Emulator:
    """A race, a stray access, a read of unwritten memory or a divergent barrier is a bug in the
    compiler, and raises InternalError."""

    def __init__(self, function: ir.Function, symbol: str = "kernel") -> None:
        self._program = Launches(function, resolve_target("cuda:sm_80"), symbol)
        self.buffers = function.buffers

    def __call__(self, arrays: Arrays, sizes: Sequence[int] = ()) -> None:
        function = self._program.compiled("")
        workspace = np.full(function.workspace_bytes(sizes), 0xFF, np.uint8)
        status = np.zeros(abi.STATUS_WORDS, np.int64)
        for launch, blocks in function.plan(sizes):
            self.launch(launch.entry, blocks, arrays, sizes, workspace, status)
        if error := abi.status_error(status.tolist()):
            raise error

    def launch(
        self,
        entry: str,
        blocks: int,
        arrays: Arrays,
        sizes: Sequence[int],
        workspace: np.ndarray | None,
        status: np.ndarray | None,
    ) -> None:
        """The arrays are contiguous, and are taken as bytes."""
        program = self._program
        found = next(own for own in program.entries if own.launch.entry == entry)
        named = {dim.name: int(size) for dim, size in zip(program.dims, sizes, strict=True)}
        held = {b: _bytes(array) for b, array in zip(self.buffers, arrays, strict=True)}
        held |= {b: _bytes(workspace)[size_of(at, named) :] for b, at in found.workspace.items()}
        written = {stmt.buffer for stmt in ir.walk(found.body) if isinstance(stmt, ir.Store)}
        memories: dict[ir.Buffer, Memory] = {
            buffer: Visible.over(buffer, [size_of(e, named) for e in buffer.shape], raw, written)
            for buffer, raw in held.items()
        }
        step = max(_THREADS_AT_ONCE // found.launch.threads, 1)
        for first in range(0, blocks, step):
            threads = _Threads(found, range(first, min(first + step, blocks)), memories, status)
            threads.variables |= {dim: np.int64(named[dim.name]) for dim in program.dims}
            with np.errstate(all="ignore"):
                threads.run(found.body, None)


def _bytes(array: np.ndarray | None) -> np.ndarray:
    if array is not None and not array.flags.c_contiguous:
        raise InternalError("generated code is given an array that is not contiguous")
    return np.zeros(0, np.uint8) if array is None else array.reshape(-1).view(np.uint8)


def _both(mask: Mask, condition: Any) -> Mask:
    return condition if mask is None else mask & condition


class _Threads:
    """The threads of some blocks. A value is an array over them, or a scalar where they agree."""

    def __init__(
        self,
        entry: Entry,
        blocks: range,
        memories: dict[ir.Buffer, Memory],
        status: np.ndarray | None,
    ) -> None:
        self.blocks, self.width, self.status = len(blocks), entry.launch.threads, status
        self.ids = np.arange(blocks.start * self.width, blocks.stop * self.width)
        self.memories = dict(memories)
        self.shared: list[Visible] = []
        self.variables: dict[Expr, Any] = {
            entry.block: self.ids // self.width,
            entry.thread: self.ids % self.width,
        }
        # The values of index expressions, kept for as long as their variables stay the same.
        self._indices: dict[Expr, Any] = {}
        self._users: dict[Expr, list[Expr]] = {}

    def run(self, block: ir.Block, mask: Mask) -> None:
        for stmt in block:
            match stmt:
                case ir.Store(buffer, indices, value):
                    memo: dict[Expr, Any] = {}
                    result, *at = (self._value(e, mask, memo) for e in (value, *indices))
                    self.memories[buffer].write(at, result, self.ids, mask)
                case ir.For(var, extent, body):
                    count = self._value(extent, mask, {})
                    for position in range(int(np.max(count))):
                        self._assign(var, np.int64(position))
                        self._run_if(position < count, body, mask)
                case ir.If(condition, body, otherwise):
                    holds = self._value(condition, mask, {})
                    self._run_if(holds, body, mask)
                    self._run_if(~holds, otherwise, mask)
                case ir.Let(var, value, body):
                    self._assign(var, self._value(value, mask, {}))
                    self.run(body, mask)
                case ir.Allocate():
                    self._allocate(stmt, mask)
                case ir.Barrier():
                    self._require_together(mask, self.width, "a barrier")
                    for memory in self.shared:
                        memory.synchronize(None if mask is None else mask[:: self.width])
                case _:
                    raise InternalError(f"{type(stmt).__name__} cannot run on a GPU")

    def _assign(self, var: Var, value: Any) -> None:
        self.variables[var] = value
        for user in self._users.pop(var, ()):
            self._indices.pop(user, None)
        if np.min(value) < var.lo or np.max(value) > var.hi:
            raise InternalError(f"{var.name} leaves the range that its uses rely on")

    def _run_if(self, condition: Any, block: ir.Block, mask: Mask) -> None:
        if block and condition.all():
            self.run(block, mask)
        elif block and condition.any() and (inside := _both(mask, condition)).any():
            self.run(block, inside)

    def _allocate(self, stmt: ir.Allocate, mask: Mask) -> None:
        buffer, shape = stmt.buffer, [static(extent) for extent in stmt.buffer.shape]
        if not stmt.shared:
            self.memories[buffer] = Private(buffer, shape, len(self.ids))
        elif buffer not in self.memories:  # it lasts the whole launch, and so do its races
            self.shared.append(Visible.for_blocks(buffer, shape, self.blocks, self.width))
            self.memories[buffer] = self.shared[-1]
        self.run(stmt.body, mask)

    def _require_together(self, mask: Mask, group: int, what: str) -> None:
        if mask is not None and (mask.reshape(-1, group) != mask[::group, None]).any():
            raise InternalError(f"only some of {group} threads reach {what}")

    def _value(self, root: Expr, mask: Mask, memo: dict[Expr, Any]) -> Any:
        indices, stack = self._indices, [root]
        while stack:
            node = stack[-1]
            if node in memo:
                stack.pop()
            elif node in indices:
                memo[stack.pop()] = indices[node]
            elif isinstance(node, Op) and node.op in ("where", "checked") and node.reads:
                memo[stack.pop()] = self._guarded(node, mask, memo)
            elif waiting := [arg for arg in node.args if arg not in memo]:
                stack += waiting
            else:
                memo[stack.pop()] = value = self._apply(node, [memo[a] for a in node.args], mask)
                if not node.reads:
                    indices[node] = value
                    for var in node.vars:
                        self._users.setdefault(var, []).append(node)
        return memo[root]

    def _guarded(self, node: Op, mask: Mask, memo: dict[Expr, Any]) -> Any:
        """Each side is evaluated only by the threads that choose it."""
        if node.op == "where":
            holds, yes, no = self._value(node.args[0], mask, memo), node.args[1], node.args[2]
        else:
            position, size = (self._value(arg, mask, memo) for arg in node.args[:2])
            holds, yes, no = (position >= 0) & (position < size), node.args[2], Const(0, node.dtype)
            self._report(position, size, _both(mask, np.broadcast_to(~holds, self.ids.shape)))
        if holds.all() or not holds.any():
            return self._value(yes if holds.any() else no, mask, memo)
        first = self._value(yes, _both(mask, holds), dict(memo))
        return np.where(holds, first, self._value(no, _both(mask, ~holds), dict(memo)))

    def _report(self, position: Any, size: Any, wrong: np.ndarray) -> None:
        if wrong.any():
            if self.status is None:
                raise InternalError("an index check failed, and the launch has no status")
            if not self.status[0]:
                values = (np.broadcast_to(v, wrong.shape)[wrong][0] for v in (position, size))
                self.status[: abi.STATUS_WORDS] = 1, *values

    def _apply(self, node: Expr, args: list[Any], mask: Mask) -> Any:
        if isinstance(node, Var):
            return self.variables[node]
        op = node.op if isinstance(node, Op) else None
        if isinstance(node, Load):
            value = self.memories[node.source].read(args, self.ids, mask)
        elif op == "fma":
            value = (np.multiply(*args[:2], dtype=np.float64) + args[2]).astype(node.dtype)
        elif op == "select":
            value = np.where(*args)
        elif op == "copysign":
            value = np.copysign(*args)
        elif op == "shuffle":
            self._require_together(mask, WARP, "a shuffle")
            value = np.broadcast_to(args[0], self.ids.shape)[np.arange(len(self.ids)) ^ args[1]]
        elif op == "bitcast":
            value = np.asarray(args[0], node.args[0].dtype).view(node.dtype)
        else:
            value = apply_node(node, args)
        return np.asarray(value, held_as(node.dtype))
