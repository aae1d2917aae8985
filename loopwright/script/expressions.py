"""Evaluates a script's expressions: by Python where it can, else into the loop IR."""

from __future__ import annotations

import ast
import builtins
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from loopwright.compute_dag import Expr
from loopwright.compute_dag.expr import scalar
from loopwright.errors import InputError
from loopwright.script import source, values
from loopwright.script.builder import Builder, NeedsUnrolling, Scope, Variable
from loopwright.script.lists import MAX_UNROLL, Aliases, Slice, Snapshot, Walk
from loopwright.script.values import Array, Range, as_scalar, is_dynamic, is_scalar, settle

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}


@dataclass(frozen=True, slots=True)
class Unavailable:
    """What a name holds where its value depends on a choice that is made at run time."""

    reason: str


@dataclass(eq=False)
class Frame:
    """One inlined call."""

    title: str
    file: str
    names: dict[str, Any]
    outer: Frame | Mapping[str, Any]  # where other names are found
    path: tuple[Hashable, ...] = ()  # the calls that lead here
    depth: int = 0  # of run-time branches and loops
    scope: Scope = field(default_factory=Scope)
    loops: list[Any] = field(default_factory=list)
    result: Any = None
    lists_at_return: Snapshot | None = None  # set by a run-time return


@dataclass(frozen=True, slots=True)
class Local:
    """A function that is defined inside a script."""

    node: source.Definition
    frame: Frame


class Evaluator(ABC):
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.frames: list[Frame] = []
        self.aliases = Aliases()

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    def named_lists(self, frames: list[Frame] | None = None) -> list[list[Any]]:
        """The lists that the script can still reach."""
        held = [[*frame.names.values()] for frame in (self.frames if frames is None else frames)]
        found = (part for names in held for value in names for part in values.parts(value))
        return list({id(part): part for part in found if isinstance(part, list)}.values())

    @abstractmethod
    def call(self, fn: Any, args: tuple[Any, ...], named: dict[str, Any], site: Any) -> Any: ...
    @abstractmethod
    def inline(self, fn: Any, args: tuple[Any, ...], named: dict[str, Any], site: Any) -> Any: ...
    @abstractmethod
    def bind(self, target: ast.expr, value: Any) -> None: ...
    @abstractmethod
    def choose(self, test: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any: ...

    def evaluate(self, node: ast.expr) -> Any:
        method = getattr(self, f"_{type(node).__name__}", None)
        if method is None:
            raise InputError(f"`{ast.unparse(node)}` cannot be compiled")
        return settle(method(node))

    def condition(self, node: ast.expr) -> Any:
        return self.truth(self.evaluate(node))

    def truth(self, value: Any) -> Any:
        if isinstance(value, Array):
            raise InputError(f"{value!r} is an array, not a condition; index it")
        return settle(scalar.cast(value, "bool")) if isinstance(value, Expr) else bool(value)

    def in_order(self, nodes: list[ast.expr]) -> list[Any]:
        """Evaluates left to right, with a snapshot of each value that a later call could change."""
        found: list[Any] = []
        for node in nodes:
            if any(isinstance(inner, ast.Call) for inner in ast.walk(node)):
                found = [self.builder.hold(value) for value in found]
            starred = isinstance(node, ast.Starred)
            value = self.evaluate(node.value if isinstance(node, ast.Starred) else node)
            found += self.items(value) if starred else [value]
        return found

    def items(self, value: Any) -> list[Any]:
        """The elements of something whose length is known while compiling."""
        return list(self.walk(value))

    def walk(self, value: Any) -> Iterable[Any]:
        """As `items`, but each is read when its turn comes, so a loop sees what it has written."""
        if isinstance(value, Slice):
            return (self.item(value.array, place) for place in value.positions)
        if isinstance(value, Array | Range):
            return (self.item(value, place) for place in positions_of(value))
        return value.again() if isinstance(value, Walk) else value

    def item(self, value: Array | Range, position: Any) -> Any:
        if isinstance(value, Range):
            return settle(value.start + position * value.step)
        return self.builder.hold(self.subscript(value, position))

    def subscript(self, base: Any, key: Any) -> Any:
        if isinstance(key, slice) and isinstance(base, Array | Slice):
            made = Slice()
            made.array = self.builder.hold(base) if isinstance(base, Array) else base.array
            made.positions = (positions_of(base) if isinstance(base, Array) else base.positions)[
                key
            ]
            made += self.walk(made)
            return made
        if isinstance(base, Array):
            part = self.builder.locate(base, key)
            return part if part.ndim else part.element()
        if not isinstance(key, Expr):
            return base[key]
        if not len(base) or not all(map(is_scalar, base)):
            raise NeedsUnrolling("only numbers can be picked by an index that varies at run time")
        position = self.builder.position(key, len(base), "a sequence")
        result = as_scalar(base[-1])
        for place in range(len(base) - 1):
            result = scalar.where(position == place, *values.unified(base[place], result))
        return result

    def operate(self, op: ast.AST, a: Any, b: Any) -> Any:
        if isinstance(op, ast.In | ast.NotIn):
            found = a in b if not is_dynamic((a, b)) else self._any_equal(a, self.items(b))
            return found if isinstance(op, ast.In) else self._negate(found)
        if isinstance(op, ast.Eq | ast.NotEq) and is_dynamic((a, b)) and not is_scalar(a):
            same = self._equal(a, b)
            return same if isinstance(op, ast.Eq) else self._negate(same)
        if not isinstance(op, ast.Is | ast.IsNot):
            _require_plain(op, a, b)
        if is_scalar(a) and is_scalar(b):
            a, b = values.widened((a, b), divides=isinstance(op, ast.Div))
            if isinstance(op, ast.Add | ast.Sub) and is_dynamic((a, b)):  # True + True is 2
                a, b = (v.astype("int64") if _is_condition(v) else v for v in (a, b))
        if type(op) not in OPERATORS:
            raise InputError(f"the operator {type(op).__name__} cannot be compiled")
        return settle(OPERATORS[type(op)](a, b))

    def _equal(self, a: Any, b: Any) -> Any:
        if is_scalar(a) or is_scalar(b):
            return a == b
        left, right = self.items(a), self.items(b)
        if len(left) != len(right):
            return False
        return settle(scalar.all_of(list(map(self._equal, left, right))))

    def _any_equal(self, a: Any, items: list[Any]) -> Any:
        return settle(values.DYNAMIC_FUNCTIONS[any](self._equal(a, item) for item in items))

    def _negate(self, test: Any) -> Any:
        return ~test if isinstance(test, Expr) else not test

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        place: Frame | Mapping[str, Any] = self.frame
        while isinstance(place, Frame) and node.id not in place.names:
            place = place.outer
        names = place.names if isinstance(place, Frame) else place
        if node.id not in names and not hasattr(builtins, node.id):
            raise InputError(f"{node.id} is not defined")
        value = names[node.id] if node.id in names else getattr(builtins, node.id)
        if isinstance(value, Unavailable):
            raise NeedsUnrolling(f"{node.id} {value.reason}")
        return value.buffer[()] if isinstance(value, Variable) else value

    def _Attribute(self, node: ast.Attribute) -> Any:
        return getattr(self.evaluate(node.value), node.attr)

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.in_order(node.elts))

    def _List(self, node: ast.List) -> Any:
        return [self.builder.hold(value) for value in self.in_order(node.elts)]

    def _Slice(self, node: ast.Slice) -> Any:
        bounds = [part and self.evaluate(part) for part in (node.lower, node.upper, node.step)]
        if is_dynamic(bounds):
            raise NeedsUnrolling("a slice's bounds must be known when compiling")
        return slice(*bounds)

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.subscript(*self.in_order([node.value, node.slice]))

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self.operate(node.op, *self.in_order([node.left, node.right]))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self._negate(self.condition(node.operand))
        return OPERATORS[type(node.op)](self.evaluate(node.operand))

    def _Compare(self, node: ast.Compare) -> Any:
        def rest(left: Any, position: int) -> Any:
            right = self.builder.hold(self.evaluate(node.comparators[position]))
            test = self.operate(node.ops[position], left, right)
            if position == len(node.ops) - 1:
                return test
            return self.choose(self.truth(test), lambda: rest(right, position + 1), lambda: False)

        if len(node.ops) == 1:
            return self.operate(node.ops[0], *self.in_order([node.left, *node.comparators]))
        return rest(self.builder.hold(self.evaluate(node.left)), 0)

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        def rest(position: int) -> Any:
            first = self.evaluate(node.values[position])
            if position == len(node.values) - 1:
                return first
            first = self.builder.hold(first)
            sides = (lambda: rest(position + 1), lambda: first)
            return self.choose(
                self.truth(first), *sides[:: 1 if isinstance(node.op, ast.And) else -1]
            )

        return rest(0)

    def _IfExp(self, node: ast.IfExp) -> Any:
        test = self.condition(node.test)
        return self.choose(
            test, lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse)
        )

    def _Lambda(self, node: ast.Lambda) -> Any:
        return Local(node, self.frame)

    def _Call(self, node: ast.Call) -> Any:
        fn = self.evaluate(node.func)
        found = self.in_order([*node.args, *(keyword.value for keyword in node.keywords)])
        split = len(found) - len(node.keywords)
        named: dict[str, Any] = {}
        for keyword, value in zip(node.keywords, found[split:], strict=True):
            named.update({keyword.arg: value} if keyword.arg else value)
        return self.call(fn, tuple(found[:split]), named, node)

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        found: list[Any] = []

        def expand(clauses: list[ast.comprehension]) -> None:
            if not clauses:
                found.append(self.builder.hold(self.evaluate(node.elt)))
                return
            for item in self.walk(self.builder.hold(self.evaluate(clauses[0].iter))):
                self.bind(clauses[0].target, item)
                if all(self._known(test) for test in clauses[0].ifs):
                    expand(clauses[1:])

        outer = self.frame
        self.frames.append(Frame(outer.title, outer.file, {}, outer, outer.path, outer.depth))
        expand(node.generators)
        self.frames.pop()
        return found

    _GeneratorExp = _ListComp

    def _known(self, node: ast.expr) -> bool:
        if isinstance(test := self.condition(node), Expr):
            raise NeedsUnrolling(f"a list's length cannot depend on `{ast.unparse(node)}`")
        return bool(test)

    def pieces(self, node: ast.expr) -> list[Any]:
        """A message, as text and the values between it."""
        if isinstance(node, ast.JoinedStr):
            return [piece for part in node.values for piece in self.pieces(part)]
        return [self.evaluate(node.value if isinstance(node, ast.FormattedValue) else node)]


def positions_of(value: Array | Range) -> range:
    count = value.count if isinstance(value, Range) else value.shape[0]
    if not isinstance(count, int) or count > MAX_UNROLL:
        raise NeedsUnrolling(f"this needs a short, fixed number of items, not {count}")
    return range(count)


def _require_plain(op: ast.AST, a: Any, b: Any) -> None:
    """Refuses an operation on sequences that Python would get wrong for run-time elements."""
    if isinstance(a, Slice) or isinstance(b, Slice):
        raise InputError("a slice of an array has no arithmetic; loop over it, or use list()")
    if isinstance(op, ast.cmpop) and isinstance(a, tuple | list) and is_dynamic((a, b)):
        raise NeedsUnrolling("sequences of run-time values have no order; compare their items")


def _is_condition(value: Any) -> bool:
    return isinstance(value, Expr) and value.dtype == "bool"
