"""Partially evaluates a script's statements, and emits loop IR for what must wait for run time."""

from __future__ import annotations

import ast
import inspect
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from loopwright.compute_dag import Expr
from loopwright.compute_dag.expr import scalar
from loopwright.errors import InputError, LoopwrightError
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering import ir
from loopwright.script import source
from loopwright.script.assignments import Assigner
from loopwright.script.builder import (
    NeedsUnrolling,
    Retry,
    Scope,
    Variable,
    fail_now,
    failure,
    run_once,
)
from loopwright.script.expressions import Frame, Local, Unavailable
from loopwright.script.lists import (
    MAX_UNROLL,
    Snapshot,
    bounded,
    contents_in,
    require_unchanged,
    snapshot,
)
from loopwright.script.values import Array, Range, as_scalar, is_scalar, unified

MAX_CALL_DEPTH = 24
_MISTAKES = (LoopwrightError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

#: How a statement ended: None, "break", "continue" or "return" while compiling, or "left" for a
#: jump or failure that happens at run time.
Exit: TypeAlias = str | None


@dataclass(slots=True)
class _Loop:
    place: Hashable
    depth: int
    leave: tuple[Scope, str] | None = None  # None while unrolling with no run-time jumps
    skip: tuple[Scope, str] | None = None
    lists: Snapshot = field(default_factory=list)  # as this iteration found them


@dataclass(slots=True)
class _Branch:
    block: list[ir.Stmt]
    value: Any
    names: dict[str, Any]
    lists: Snapshot


class Interpreter(Assigner):
    def run(self, fn: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        return self.call(fn, args, named, None)

    def inline(self, fn: Any, args: tuple[Any, ...], named: dict[str, Any], site: Any) -> Any:
        node = fn.node if isinstance(fn, Local) else source.definition_of(fn)
        if node is None:  # without its source, it can still be traced if it never branches
            source.require_straight(fn)
            return fn(*args, **named)
        title = getattr(node, "name", "lambda")
        if len(self.frames) > MAX_CALL_DEPTH:
            raise InputError(f"{title} calls itself too deeply; write a loop instead")
        held = {key: self.builder.hold(value) for key, value in named.items()}
        names = self._arguments(fn, title, self.builder.hold(args), held)
        path = (*self.frame.path, site) if self.frames else ()
        if isinstance(fn, Local):
            frame = Frame(title, fn.frame.file, names, fn.frame, path)
        else:
            outer = ChainMap(source.closure_of(fn), fn.__globals__)
            frame = Frame(title, fn.__code__.co_filename, names, outer, path)
        self.frames.append(frame)
        with self.builder.scope(run_once) as frame.scope:
            if isinstance(node, ast.Lambda):
                frame.result = self.evaluate(node.body)
            elif self.execute(node.body) is None and frame.result is not None:
                raise InputError(f"{title} returns a value on some paths only")
        self.frames.pop()
        if frame.lists_at_return is None:
            return frame.result
        require_unchanged(frame.lists_at_return)
        return self._finish(frame.result)

    def _arguments(
        self, fn: Any, title: str, args: tuple[Any, ...], named: dict[str, Any]
    ) -> dict[str, Any]:
        signature = (
            source.plain_signature(fn.node)
            if isinstance(fn, Local)
            else inspect.signature(fn, follow_wrapped=False)
        )
        try:
            bound = signature.bind(*args, **named)
        except TypeError as error:
            raise InputError(f"{title}{signature} cannot take its arguments: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def execute(self, body: list[ast.stmt]) -> Exit:
        frame = self.frame
        for node in body:
            try:
                method = getattr(self, f"_do_{type(node).__name__}", None)
                if method is None:
                    raise InputError(f"a `{type(node).__name__}` statement cannot be compiled")
                ended: Exit = method(node)
            except _MISTAKES as error:
                if not self.builder.checked and not isinstance(error, LoopwrightError):
                    raise  # one of our own scripts is wrong
                raise _located(error, frame, node) from None
            if ended:
                return ended
        return None

    def _do_Pass(self, node: ast.Pass) -> None:
        pass

    def _do_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _do_FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            raise InputError(f"the local function {node.name} cannot have decorators")
        self.frame.names[node.name] = Local(node, self.frame)

    def _do_Assert(self, node: ast.Assert) -> Exit:
        def fail() -> Exit:
            if node.msg is not None:
                return self._fail(self.pieces(node.msg))
            pieces: list[Any] = [f"{self.frame.title} requires {ast.unparse(node.test)}"]
            sides = isinstance(node.test, ast.Compare) and [node.test.left, *node.test.comparators]
            for side in sides or []:
                if not isinstance(side, ast.Constant):
                    pieces += [f"; {ast.unparse(side)} is ", self.evaluate(side)]
            return self._fail(pieces)

        return self._either(self.condition(node.test), lambda: None, fail)

    def _do_Raise(self, node: ast.Raise) -> Exit:
        if isinstance(node.exc, ast.Call) and node.exc.args:
            return self._fail(self.pieces(node.exc.args[0]))
        return self._fail([f"{self.frame.title} ran `{ast.unparse(node)}`"])

    def _fail(self, pieces: list[Any]) -> Exit:
        if all(frame.depth == 0 and frame.lists_at_return is None for frame in self.frames):
            raise fail_now(failure(pieces))
        self.builder.emit(failure(pieces))
        return "left"

    def _do_Return(self, node: ast.Return) -> Exit:
        frame = self.frame
        value = self.builder.hold(node.value and self.evaluate(node.value))
        if frame.depth == 0 and frame.lists_at_return is None:
            frame.result = value
            return "return"
        if frame.lists_at_return is None:
            frame.lists_at_return = snapshot(self.named_lists(self.frames[:-1]))
            frame.result = self._variables(value, (*frame.path, "result"))
        else:
            require_unchanged(frame.lists_at_return)
            self._assign_all(frame.result, value)
        self.builder.jump(frame.scope, "break")
        return "left"

    def _variables(self, value: Any, place: tuple[Hashable, ...]) -> Any:
        if isinstance(value, tuple | list):
            items = (self._variables(v, (*place, i)) for i, v in enumerate(value))
            return self.aliases.copy(items, value)
        return self.builder.variable("result", place, value) if is_scalar(value) else value

    def _assign_all(self, result: Any, value: Any) -> None:
        sequences = isinstance(result, tuple | list) and isinstance(value, tuple | list)
        if sequences and len(result) == len(value):
            for pair in zip(result, value, strict=True):
                self._assign_all(*pair)
            if isinstance(result, list) and isinstance(value, list):
                self.aliases.join(result, value)
        elif isinstance(result, Variable) and is_scalar(value):
            self.builder.assign(result, value)
        elif result is not value:
            raise InputError(f"every return of {self.frame.title} must give as many numbers")

    def _finish(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return self.aliases.copy(map(self._finish, value), value)
        return self.builder.finished(value.buffer) if isinstance(value, Variable) else value

    def _do_If(self, node: ast.If) -> Exit:
        test = self.condition(node.test)
        return self._either(
            test, lambda: self.execute(node.body), lambda: self.execute(node.orelse)
        )

    def _either(self, test: Any, yes: Callable[[], Exit], no: Callable[[], Exit]) -> Exit:
        if not isinstance(test, Expr):
            return yes() if test else no()
        a, b = self._branch(yes), self._branch(no)
        if a.value or b.value:
            self._adopt(b if a.value else a)
        else:
            self._join(a, b)
        self.builder.emit(ir.If(test, tuple(a.block), tuple(b.block)))
        return "left" if a.value and b.value else None

    def choose(self, test: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        if not isinstance(test, Expr):
            return yes() if test else no()
        a, b = self._branch(yes), self._branch(no)
        self._join(a, b)
        if not a.block and not b.block and is_scalar(a.value) and is_scalar(b.value):
            return scalar.where(test, *unified(a.value, b.value))
        value = self._merge(a, b, a.value, b.value)
        if isinstance(value, Unavailable):
            raise NeedsUnrolling(f"the result {value.reason}")
        self.builder.emit(ir.If(test, tuple(a.block), tuple(b.block)))
        return value

    def _branch(self, body: Callable[[], Any]) -> _Branch:
        """Runs one side of a run-time choice, and undoes its effects on compile-time state."""
        frame = self.frame
        before = _Branch([], None, dict(frame.names), snapshot(self.named_lists()))
        frame.depth += 1
        with self.builder.into([]) as block:
            value = body()
        frame.depth -= 1
        after = _Branch(block, value, frame.names, snapshot(kept for kept, _ in before.lists))
        self._adopt(before)
        return after

    def _adopt(self, branch: _Branch) -> None:
        self.frame.names = branch.names
        for kept, contents in branch.lists:
            kept[:] = contents

    def _join(self, a: _Branch, b: _Branch) -> None:
        missing = Unavailable("is assigned on only one side of an `if`")
        self.frame.names = {
            name: self._merge(a, b, a.names.get(name, missing), b.names.get(name, missing))
            for name in {**a.names, **b.names}
        }
        for (kept, left), (_, right) in zip(a.lists, b.lists, strict=True):
            merged = self._merge(a, b, left, right)
            if isinstance(merged, Unavailable):
                raise NeedsUnrolling("a list's length cannot depend on a run-time condition")
            kept[:] = merged

    def _merge(self, a: _Branch, b: _Branch, left: Any, right: Any) -> Any:
        """The value that is `left` after branch a and `right` after branch b, as a phi node is."""
        if left is right or isinstance(left, Unavailable):
            return left
        if isinstance(right, Unavailable):
            return right
        if is_scalar(left) and is_scalar(right):
            sides = unified(left, right)
            if sides[0] is sides[1]:
                return left
            buffer = self.builder.allocate("chosen", sides[0].dtype)
            a.block.append(ir.Store(buffer, (), sides[0]))
            b.block.append(ir.Store(buffer, (), sides[1]))
            return self.builder.finished(buffer)
        alike = type(left) is type(right) or (isinstance(left, list) and isinstance(right, list))
        ours, theirs = contents_in(a.lists, left), contents_in(b.lists, right)
        if alike and isinstance(left, tuple | list) and len(ours) == len(theirs):
            items = [self._merge(a, b, *pair) for pair in zip(ours, theirs, strict=True)]
            if not any(isinstance(item, Unavailable) for item in items):
                return self.aliases.copy(items, left, right)
        return Unavailable("differs in more than its numbers between the two sides of an `if`")

    @contextmanager
    def _repeating(self, node: ast.For | ast.While) -> Iterator[None]:
        """Encloses a run-time loop, and turns the names that it assigns into run-time variables."""
        frame, made = self.frame, {}
        lost = Unavailable("changes in a loop, so must be a number that is assigned before it")
        counters = source.assigned_names(node.target) if isinstance(node, ast.For) else []
        names = [n for n in source.assigned_names(node) if not _is_variable(frame, n)]
        for name in names:
            if is_scalar(value := frame.names.get(name)) and name not in counters:
                made[name] = self.builder.variable(name, (*frame.path, node, name), value)
            frame.names[name] = made.get(name, lost)
        lists = snapshot(self.named_lists())
        frame.depth += 1
        yield
        frame.depth -= 1
        require_unchanged(lists)
        frame.names.update({name: self._finish(made.get(name, lost)) for name in names})

    def _iteration(self, node: ast.For | ast.While, loop: _Loop) -> Exit:
        if node.orelse:
            raise InputError("a loop's `else` cannot be compiled")
        frame, loop.lists = self.frame, snapshot(self.named_lists())
        frame.loops.append(loop)
        ended = self.execute(node.body)
        frame.loops.pop()
        return ended

    def _do_While(self, node: ast.While) -> Exit:
        with (
            self._repeating(node),
            self.builder.scope(lambda _, body: (ir.While(scalar.TRUE, body),)) as scope,
        ):
            test = self.condition(node.test)
            if test is not True:
                self.builder.emit(ir.If(~as_scalar(test), (ir.Jump("break"),)))
            loop = _Loop(node, 0, (scope, "break"), (scope, "continue"))
            self._iteration(node, loop)
        return "left" if test is True and not scope.broken else None

    def _do_For(self, node: ast.For) -> Exit:
        place, items = (*self.frame.path, node), self.builder.hold(self.evaluate(node.iter))
        if not isinstance(items, Array | Range) or place in self.builder.hints.unrolled:
            return self._unroll(node, place, bounded(self.walk(items), items))
        count = items.count if isinstance(items, Range) else items.shape[0]
        try:
            self._count(node, items, count)
        except NeedsUnrolling:
            if not isinstance(count, int) or count > MAX_UNROLL:
                raise
            self.builder.hints.unrolled.add(place)
            raise Retry from None
        return None

    def _count(self, node: ast.For, items: Array | Range, count: Any) -> None:
        builder = self.builder
        counter = builder.counter(getattr(node.target, "id", "i"))
        nested = any(scope.parallel for scope in builder.scopes)
        parallel = isinstance(items, Range) and items.parallel and not nested
        kind = LoopKind.PARALLEL if parallel else LoopKind.SERIAL
        extent = scalar.cast(count, "int64")
        with (
            self._repeating(node),
            builder.scope(lambda _, body: (ir.For(counter, extent, body, kind),)) as scope,
        ):
            scope.parallel = parallel
            with builder.owning_block() if parallel else builder.into([]) as body:
                self.bind(node.target, self.item(items, counter))
                self._iteration(node, _Loop(node, 0, (scope, "break"), (scope, "continue")))
            builder.block += body

    def _unroll(self, node: ast.For, place: Hashable, items: Iterable[Any]) -> Exit:
        if place in self.builder.hints.left_at_run_time:
            with self._repeating(node), self.builder.scope(run_once) as whole:
                for item in items:
                    with self.builder.scope(run_once) as once:
                        self.bind(node.target, item)
                        self._iteration(node, _Loop(place, 0, (whole, "break"), (once, "break")))
            return None
        for item in items:
            self.bind(node.target, item)
            ended = self._iteration(node, _Loop(place, self.frame.depth))
            if ended not in (None, "continue"):
                return None if ended == "break" else ended
        return None

    def _do_Break(self, node: ast.Break | ast.Continue) -> Exit:
        loop, leaving = self.frame.loops[-1], isinstance(node, ast.Break)
        if jump := loop.leave if leaving else loop.skip:
            require_unchanged(loop.lists)
            jump[0].broken |= leaving
            self.builder.jump(*jump)
            return "left"
        if self.frame.depth == loop.depth:
            return "break" if leaving else "continue"
        self.builder.hints.left_at_run_time.add(loop.place)
        raise Retry

    _do_Continue = _do_Break


def _is_variable(frame: Frame, name: str) -> bool:
    return isinstance(frame.names.get(name), Variable)


def _located(error: Exception, frame: Frame, node: ast.stmt) -> Exception:
    """The error, saying once where in the script it arose."""
    if getattr(error, "in_script", False):
        return error
    kind = type(error) if isinstance(error, LoopwrightError) else InputError
    located = kind(f"{error} (in {frame.title}, {frame.file}, line {node.lineno})")
    located.in_script = True  # type: ignore[attr-defined]
    return located
