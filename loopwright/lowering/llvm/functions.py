"""Statements and whole functions as LLVM IR, called as `abi` describes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial

from loopwright.compute_dag import Axis, Expr
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.errors import InternalError
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering import abi, ir
from loopwright.lowering.code_size import MAX_INSTRUCTIONS, CodeTooLargeError
from loopwright.lowering.llvm.expressions import Expressions
from loopwright.lowering.llvm.memory import Predicate
from loopwright.lowering.llvm.scopes import ScopedText
from loopwright.lowering.llvm.text import NULL, ModuleText, Value, i32, i64


def emit_function(module: ModuleText, function: ir.Function, symbol: str) -> None:
    """`function` has been through `passes.finish`."""
    text = ScopedText(module, symbol, ["ptr", "ptr"], "")
    arguments, context = text.parameters
    body = _Statements(text, context, function)
    for place, buffer in enumerate(function.buffers):
        body.exprs.pointers[buffer] = text.load("ptr", text.offset(arguments, place))
    for place, dim in enumerate(function.dims, len(function.buffers)):
        body.exprs.variables[dim] = text.load("i64", text.offset(arguments, place))
    body.workspace = text.load("ptr", text.offset(arguments, len(function.buffers + function.dims)))
    body.block(function.body)
    text.ret(i32(0))


def written_in(block: ir.Block) -> frozenset[Hashable]:
    return frozenset(s.buffer for s in ir.walk(block) if isinstance(s, ir.Store | ir.Allocate))


def _decides_by(block: ir.Block, var: Expr) -> bool:
    """Whether a variable has a say in which loads of the block are made."""
    for stmt in ir.walk(block):
        for e in ir.exprs_of(stmt):
            if var not in e.vars:
                continue
            tests = (node.args[0] for node in e.walk() if is_op(node, "where", "select", "checked"))
            if not isinstance(stmt, ir.Store) or any(var in test.vars for test in tests):
                return True
    return False


class StatementEmitter:
    """Emits the statements that every backend treats alike. A subclass adds the others."""

    def __init__(self, text: ScopedText, exprs: Expressions) -> None:
        self.text, self.exprs = text, exprs
        self.exits: list[dict[str, str]] = []  # where `break` and `continue` go

    def block(self, block: ir.Block) -> None:
        for stmt in block:
            self.statement(stmt)

    def statement(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.For(kind=LoopKind.SERIAL):
                self.serial(stmt, i64(0), self.exprs.value(stmt.extent))
            case ir.If():
                self.conditional(stmt, self.exprs.known(stmt.condition))
            case ir.Let(var, value, body):
                self.with_variable(var, self.exprs.known(value), body)
            case _:
                raise InternalError(
                    f"{type(stmt).__name__} cannot run on {self.text.module.target}"
                )

    def with_variable(self, var: Expr, value: Value | int, body: ir.Block) -> None:
        variables = self.exprs.variables
        outer = variables.get(var)
        variables[var] = value
        self.block(body)
        if outer is None:
            del variables[var]
        else:
            variables[var] = outer

    def serial(self, stmt: ir.For, begin: Value, end: Value) -> None:
        with self.text.counted(begin, end, written_in(stmt.body)) as loop:
            self.exits.append({"break": loop.after, "continue": loop.latch})
            self.with_variable(stmt.var, loop.counter, stmt.body)
            self.exits.pop()

    def conditional(self, stmt: ir.If, condition: Value | int) -> None:
        if isinstance(condition, int):
            self.block(stmt.body if condition else stmt.otherwise)
        else:
            then, otherwise = (partial(self.block, side) for side in (stmt.body, stmt.otherwise))
            self.text.either(condition, then, otherwise)


class _Statements(StatementEmitter):
    def __init__(self, text: ScopedText, context: Value, function: ir.Function) -> None:
        super().__init__(text, Expressions(text, context))
        self.context, self.function = context, function
        self.workspace = NULL  # the shared part, or in a parallel task the thread's own
        self.flat_depth = 0  # how many unrolled and vector loops are open

    def statement(self, stmt: ir.Stmt) -> None:
        text, exprs = self.text, self.exprs
        match stmt:
            case ir.Store():
                self.store(stmt)
            case ir.For(kind=LoopKind.UNROLLED):
                with self.straight_line():
                    self.unrolled(stmt)
            case ir.For(kind=LoopKind.VECTOR):
                with self.straight_line():
                    self.vector(stmt)
            case ir.For(kind=LoopKind.PARALLEL):
                self.parallel(stmt)
            case ir.While():
                self.repeat(stmt)
            case ir.Allocate():
                self.allocate(stmt)
            case ir.Prefetch(buffer, (offset,), ahead):
                exprs.known(index.ZERO)
                address = text.offset(exprs.address(buffer, offset), ahead, "i8")
                text.call("void", "llvm.prefetch.p0", address, i32(0), i32(2), i32(1))
            case ir.Fail(message, values):
                exprs.fail(message, [exprs.value(value) for value in values])
            case ir.Jump("return"):
                text.ret(i32(0))
                text.may_leave()
            case ir.Jump(jump):
                text.jump(self.exits[-1][jump])
                text.may_leave()
            case _:
                super().statement(stmt)

    def store(self, stmt: ir.Store) -> None:
        before, counts = self.text.size, self.text.module.flat_code
        self.exprs.store(stmt)
        if not self.flat_depth:
            self.exprs.watcher.report()
            return
        counts[stmt.buffer] += self.text.size - before
        if counts[stmt.buffer] > MAX_INSTRUCTIONS:
            raise CodeTooLargeError(stmt.buffer)

    @contextmanager
    def straight_line(self) -> Iterator[None]:
        self.flat_depth += 1
        yield
        self.flat_depth -= 1
        if not self.flat_depth:
            self.exprs.watcher.report()

    def unrolled(self, stmt: ir.For) -> None:
        extent = self.exprs.known(stmt.extent)
        if isinstance(extent, int):
            if extent >= 4 and not _decides_by(stmt.body, stmt.var):
                self.exprs.steady[stmt.var] = extent
            for position in range(extent):
                self.with_variable(stmt.var, position, stmt.body)
            self.exprs.steady.pop(stmt.var, None)
            return
        for position in range(int(stmt.var.hi) + 1):
            with (
                self.text.when(self.text.compare("icmp sgt", extent, i64(position))),
                self.text.region(),
            ):
                self.with_variable(stmt.var, position, stmt.body)

    def vector(self, stmt: ir.For) -> None:
        assert isinstance(stmt.var, Axis)
        exprs, count = self.exprs, self.exprs.known(stmt.extent)
        if isinstance(count, int) and count <= 0:
            return
        exprs.lane, exprs.lanes = stmt.var, int(stmt.var.extent.hi)
        known = isinstance(count, int)
        mask = None if isinstance(count, int) else exprs.first_lanes(count)
        with exprs.under(Predicate(count if known else exprs.lanes, mask)):  # type: ignore[arg-type]
            self.block(stmt.body)
        exprs.variables.pop(stmt.var, None)
        exprs.lane, exprs.lanes = None, 1

    def conditional(self, stmt: ir.If, condition: Value | int) -> None:
        """A condition that differs between the lanes of a vector masks the body."""
        if isinstance(condition, int) or condition.type == "i1":
            super().conditional(stmt, condition)
            return
        with self.exprs.under(self.exprs.memory.restrict(self.exprs.predicate, condition)):
            self.block(stmt.body)

    def repeat(self, stmt: ir.While) -> None:
        text = self.text
        top, inside, after = text.fresh(), text.fresh(), text.fresh()
        for buffer in written_in(stmt.body):
            text.wrote(buffer)
        text.start(top)
        with text.region():
            text.branch(self.exprs.value(stmt.condition), inside, after)
            text.start(inside)
            self.exits.append({"break": after, "continue": top})
            self.block(stmt.body)
            self.exits.pop()
            text.jump(top)
        text.start(after)

    def allocate(self, stmt: ir.Allocate) -> None:
        text, exprs, buffer = self.text, self.exprs, stmt.buffer
        if stmt.view_of is not None:
            pointer = exprs.pointers[stmt.view_of]
        elif stmt.offset is None:
            assert isinstance(buffer.nbytes, int)
            align = 8 if buffer.nbytes <= 8 else text.module.target.vector_bytes
            pointer = text.alloca(f"[{max(buffer.nbytes, 1)} x i8]", align)
        else:
            pointer = text.offset(self.workspace, exprs.value(index.as_index(stmt.offset)), "i8")
        exprs.pointers[buffer] = pointer
        if stmt.in_registers:
            exprs.registers[buffer] = stmt.spare_lanes
        text.wrote(buffer)
        self.block(stmt.body)
        del exprs.pointers[buffer]

    def parallel(self, stmt: ir.For) -> None:
        """The body becomes a task; what it can see travels in a closure of 64-bit slots."""
        text, exprs, function = self.text, self.exprs, self.function
        shared, per_thread = map(
            index.as_index, (function.shared_workspace, function.thread_workspace)
        )
        scratch = text.offset(self.workspace, exprs.value(shared), "i8")
        variables = {v: known for v, known in exprs.variables.items() if isinstance(known, Value)}
        captured = [scratch, exprs.value(per_thread), *exprs.pointers.values(), *variables.values()]
        closure = text.alloca(f"[{len(captured)} x i64]")
        for place, value in enumerate(captured):
            text.store(value, text.offset(closure, place))

        name = f"{text.name}.task{len(text.module.functions)}"
        task = ScopedText(text.module, name, ["ptr", "ptr", "i64", "i64", "i64"], "internal")
        context, slots, begin, end, worker = task.parameters
        base, size, *seen = (
            task.load(v.type, task.offset(slots, i)) for i, v in enumerate(captured)
        )
        inner = _Statements(task, context, function)
        inner.workspace = task.offset(base, task.binary("mul", worker, size), "i8")
        inner.exprs.pointers = dict(zip(exprs.pointers, seen, strict=False))
        inner.exprs.variables = exprs.variables | dict(
            zip(variables, seen[len(exprs.pointers) :], strict=True)
        )
        inner.serial(stmt, begin, end)
        task.ret(i32(0))

        count = exprs.value(stmt.extent)
        with text.when(text.compare("icmp sgt", count, i64(0))), text.region():
            run = text.load("ptr", text.offset(self.context, abi.PARALLEL_FOR))
            text.call("void", run, self.context, task.address, closure, count)
            status = text.load("i64", text.offset(self.context, abi.STATUS))
            with text.when(text.compare("icmp ne", status, i64(0))), text.region():
                text.ret(text.convert("trunc", status, "i32"))
        text.may_leave()
        for buffer in written_in(stmt.body):
            text.wrote(buffer)
