"""Building blocks of nodes. Whatever makes a node adds it to the scope that is open."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from loopwright.compute_dag import Const, Dim, Expr, Extent
from loopwright.compute_dag.expr import dtypes, index, scalar
from loopwright.compute_dag.expr.nodes import size_test
from loopwright.compute_dag.expr.prover import proves
from loopwright.errors import InputError, ShapeError
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.types import Shape, TensorType, TupleType
from loopwright.graph.tracing.shape_environment import ShapeEnv, is_provable, negation
from loopwright.lowering.abi import MAX_VALUES

SMALL = 64  # elements; tensors up to this size are compared by value and may hold sizes

_N = TypeVar("_N", bound=Node)
_open: ContextVar[Scope | None] = ContextVar("scope", default=None)
_label: ContextVar[str] = ContextVar("label", default="")
_subject: ContextVar[str] = ContextVar("subject", default="")
_small_constants: WeakValueDictionary[Hashable, ir.Constant] = WeakValueDictionary()
_serials: ContextVar[Iterator[int]] = ContextVar("serials")
_stray_serials = itertools.count(10**9)


class Scope:
    """A block under construction. `with scope:` makes it the one that receives new nodes."""

    def __init__(self, parent: Scope | None) -> None:
        self.home, self.parent = object(), parent
        self.visible: frozenset[object] = (parent.visible if parent else frozenset()) | {self.home}
        self.shape_env: ShapeEnv = ShapeEnv(parent.shape_env if parent else None)
        #: Earlier results, for common subexpression elimination. Their guards have already run.
        self.memo: ChainMap[Hashable, Any] = parent.memo.new_child() if parent else ChainMap()
        self.rewriting: bool = (
            parent.rewriting if parent else False
        )  # True in a pass, False in a trace
        self.parameters: list[ir.Parameter] = []
        self.nodes: list[Node] = []
        self._tokens: list[Any] = []

    def __enter__(self) -> Scope:
        self._tokens.append(_open.set(self))
        return self

    def __exit__(self, *error: object) -> None:
        _open.reset(self._tokens.pop())

    def owner_of(self, node: Node) -> Scope:
        """This scope or the one around it, whichever the node was made in."""
        scope = self
        while scope.home is not node.home and scope.parent is not None:
            scope = scope.parent
        return scope

    def check_visible(self, node: Node) -> None:
        if node.home is not None and node.home not in self.visible:
            raise InputError(
                f"{node!r} was made in another function or branch, and cannot be used here; "
                "return it from there, or pass it as an argument"
            )

    def emit(self, node: _N) -> _N:
        for arg in node.args:
            self.check_visible(arg)
        for e in node.exprs:
            if isinstance(e, Expr) and not self.shape_env.knows(e):
                name = min(v.name for v in e.vars if v not in self.shape_env.ages)
                raise InputError(f"{prefix()}no input here has the dimension {name!r}")
        node.home, node.name = self.home, node.name or _label.get()
        for dim in node.binds:
            self.shape_env.bind(dim)
        self.nodes.append(node)
        return node

    def parameter(self, parameter: ir.Parameter) -> ir.Parameter:
        parameter.home = self.home
        self.parameters.append(parameter)
        return parameter

    def finish(self, result: Node) -> ir.Block:
        self.check_visible(result)
        return ir.Block(tuple(self.parameters), tuple(self.nodes), result, self.home)


def open_scope() -> Scope | None:
    return _open.get()


def current() -> Scope:
    if (scope := _open.get()) is None:
        raise InputError("graph values are made inside a function that `trace` or `function` runs")
    return scope


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def named(name: str) -> Any:
    """`with named("encoder"):` gives the nodes made inside a name, which their errors show."""
    return _setting(_label, name)


def label() -> str:
    return _label.get()


def concerning(subject: str) -> Any:
    """Starts the messages of the guards inside with an operator's name."""
    return _setting(_subject, subject)


def prefix() -> str:
    subject, label = _subject.get(), _label.get()
    return f"{subject} at {label}: " if subject and label else f"{subject or label}: ".lstrip(": ")


def deciding_sizes() -> Any:
    """Inside, a user's `if m == n` gets the answer that the guards so far give, or an error."""

    def decide(test: Expr) -> bool | None:
        return True if holds(test) else False if holds(negation(test)) else None

    return _setting(size_test, decide)


def numbering(start: int) -> Any:
    """Numbers the unknown Dims of one module. Names order the terms of expressions, and through
    that the steps of proofs, so they must not depend on what else the process has built."""
    return _setting(_serials, itertools.count(start))


def serials() -> Iterator[int]:
    return _serials.get(_stray_serials)


def fresh_dim() -> Dim:
    return Dim(f"?{next(serials())}")


def constant(value: Any, dtype: Any = None) -> ir.Constant:
    """A fixed tensor. Python floats become float32. An array that could change is copied."""
    try:
        array = np.asarray(value, None if dtype is None else dtypes.as_dtype(dtype))
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{prefix()}cannot make a constant of {value!r:.80}: {error}") from None
    if dtype is None and array.dtype == np.float64 and not hasattr(value, "dtype"):
        array = array.astype(np.float32)
    type_ = TensorType(array.shape, array.dtype)
    if array.flags.writeable or array.size <= SMALL or not array.dtype.isnative:
        array = np.array(array, type_.dtype, order="C")
        array.flags.writeable = False
    node = ir.Constant(type=type_, array=array)
    if array.size > SMALL:
        return node
    return _small_constants.setdefault((type_, array.tobytes()), node)


def array_of(node: Node | None) -> np.ndarray | None:
    """The value of a tensor, if it is a constant."""
    return node.array if isinstance(node, ir.Constant) else None


def make_tuple(items: Any) -> Node:
    args = tuple(items)
    first = args[0].args[0] if args and isinstance(args[0], ir.Field) else None
    if first is not None and isinstance(first.type, TupleType):
        whole = len(first.type.fields) == len(args) and not isinstance(first, ir.Apply)
        if whole and all(_is_field(arg, first, place) for place, arg in enumerate(args)):
            current().check_visible(first)
            return first  # so that a call whose result is taken apart can still be a tail call
    return current().emit(ir.Tuple(type=TupleType(tuple(a.type for a in args)), args=args))


def _is_field(node: Node, of: Node, position: int) -> bool:
    return isinstance(node, ir.Field) and node.args[0] is of and node.position == position


def field(node: Node, position: int) -> Node:
    if not isinstance(node.type, TupleType):
        raise InputError(f"{prefix()}only a tuple has fields, not a value of type {node.type}")
    count = len(node.type.fields)
    if not -count <= position < count:
        raise InputError(f"{prefix()}a tuple of type {node.type} has no field {position}")
    position %= count
    if isinstance(node, ir.Tuple):
        return node.args[position]
    scope, key = current(), ("field", node, position)
    if key not in scope.memo:
        type_ = node.type.fields[position]
        scope.memo[key] = scope.emit(ir.Field(type=type_, args=(node,), position=position))
    found: Node = scope.memo[key]
    return found


def fields(node: Node) -> tuple[Node, ...]:
    if not isinstance(node.type, TupleType):
        raise InputError(f"{prefix()}only a tuple can be unpacked, not a value of type {node.type}")
    return tuple(field(node, position) for position in range(len(node.type.fields)))


def simplify(extent: Extent) -> Extent:
    """The extent in canonical form, so that extents which guards have equated compare equal."""
    return current().shape_env.simplify(extent)


def shape_now(node: Node) -> Shape:
    """The tensor's shape, simplified by the guards that have come since it was made."""
    shape_env = current().shape_env
    return tuple([shape_env.simplify(extent) for extent in node.shape])


def holds(condition: Expr | bool) -> bool:
    """Whether a condition on sizes is sure to hold here."""
    return current().shape_env.holds(condition)


def require(condition: Expr | bool, message: str, *values: Any) -> None:
    """A guard on sizes: an error now if it cannot hold, a run-time check if it may not.

    Each `{}` in the message shows the next value: a size, a shape, or anything else as text.
    """
    scope = current()
    test = scope.shape_env.simplify_expr(scalar.as_expr(condition))
    if scope.shape_env.holds(test):
        return
    if test is scalar.FALSE or (is_provable(test) and proves(negation(test))):
        raise ShapeError(prefix() + "".join(map(str, _pieces(message, values))))
    text = [_plain(prefix())]
    shown: list[Expr] = []
    for piece in _pieces(message, values):
        if isinstance(piece, Expr) and len(shown) < MAX_VALUES:
            shown.append(scalar.cast(piece, dtypes.INDEX))
            text.append("{}")
        else:
            text.append(_plain(str(piece)))
    scope.emit(ir.Check(condition=test, message="".join(text), values=tuple(shown)))
    scope.shape_env.learn(test)


def _plain(text: str) -> str:
    return text.replace("{}", "{ }").replace("\0", " ")


def _pieces(message: str, values: tuple[Any, ...]) -> Iterator[Any]:
    texts = message.split("{}", len(values))
    for text, value in zip(texts, values, strict=False):
        yield text
        if isinstance(value, tuple | list):
            slots = ", ".join(["{}"] * len(value)) + "," * (len(value) == 1)
            yield from _pieces(f"({slots})", tuple(value))
        else:
            yield value.value if isinstance(value, Const) else value
    yield from texts[len(values) :]


def same(a: Extent, b: Extent, message: str, *values: Any) -> Extent:
    """Requires two extents to be equal, and returns the simpler one."""
    require(a == b, message, *values)
    return b if isinstance(b, int) else simplify(a)


def name_size(value: Extent) -> Extent:
    """A Dim that stands for a long expression, which must not be negative.

    It keeps later shapes short, but hides the expression from proofs.
    """
    value = simplify(value)
    if not isinstance(value, Expr) or isinstance(value, Dim):
        return value
    scope, key = current(), ("define", value)
    if key not in scope.memo:
        require(value >= 0, "a size cannot be {}", value)
        scope.memo[key] = scope.emit(ir.Define(dim=fresh_dim(), value=value)).dim
    return simplify(scope.memo[key])


def read(node: Node, position: int, sign: int) -> Expr:
    scope, key = current(), ("read", node, position, sign)
    if key not in scope.memo:
        made = ir.Read(args=(node,), dim=fresh_dim(), position=position, sign=sign)
        scope.memo[key] = scope.emit(made).dim
    return index.as_index(simplify(scope.memo[key]))
