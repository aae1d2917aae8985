"""Branches, loops, data types, state and device marks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loopwright.compute_dag import Const, Extent
from loopwright.errors import InputError, ShapeError
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.types import (
    ANY,
    Constructor,
    DataType,
    TensorType,
    TupleType,
    Type,
    as_type,
    dims_of,
)
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.builder import Scope, current
from loopwright.graph.tracing.functions import Traceable, as_result
from loopwright.graph.tracing.retracing import LoopSite
from loopwright.graph.tracing.shape_environment import negation
from loopwright.graph.tracing.type_check import alike, bind_new, check_type, instantiate
from loopwright.graph.tracing.values import as_condition, as_node
from loopwright.runtime.values import DataValue


def let(name: str, value: Any) -> Node:
    """The value, under a name that the printer shows. It is computed once however it is used."""
    node = as_node(value)
    if node.home is not None and not isinstance(node, ir.Parameter):
        node.name = name
    return node


def if_(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Node:
    """Runs one of two functions without parameters. Extents in which they differ become unknown."""
    if not (callable(then) and callable(otherwise)) or isinstance(then, Node):
        raise InputError("if_ takes each branch as a function: if_(c, lambda: a, lambda: b)")
    return branches(condition, then, otherwise)


def branches(
    condition: Any,
    then: Callable[[], Any],
    otherwise: Callable[[], Any],
    reconcile: Callable[[Sequence[Scope], Sequence[Node]], Sequence[Node]] | None = None,
) -> Node:
    """`if_`, where `reconcile` may add to the branches' scopes to give their results one type."""
    outer = current()
    test = outer.shape_env.simplify_expr(as_condition(condition))
    if isinstance(test, Const):
        return as_result((then if test.value else otherwise)(), "a branch")
    scopes, results = [], []
    for branch, premise in ((then, test), (otherwise, negation(test))):
        with Scope(outer) as scope:
            scope.shape_env.learn(premise)
            results.append(as_result(branch(), "a branch"))
            scopes.append(scope)
    blocks = list(map(Scope.finish, scopes, reconcile(scopes, results) if reconcile else results))
    type_ = _join([block.result.type for block in blocks], scopes, "the branches of if_")
    node = ir.If(type=instantiate(type_), condition=test, then=blocks[0], otherwise=blocks[1])
    return bind_new(outer.emit(node))


def _join(types: Sequence[Type], scopes: Sequence[Scope], what: str) -> Type:
    """What can be said, outside the branches, of a value that comes from one of them."""
    first = types[0]
    if odd := [t for t in types if not (alike(t, first) and alike(first, t))]:
        raise ShapeError(f"{builder.prefix()}{what} have different types: {first} and {odd[0]}")
    if isinstance(first, TupleType):
        columns = zip(*(t.fields for t in types if isinstance(t, TupleType)), strict=True)
        return TupleType(tuple(_join(column, scopes, what) for column in columns))
    if not isinstance(first, TensorType):
        return first
    axes = zip(*(t.shape for t in types if isinstance(t, TensorType)), strict=True)
    return TensorType([_join_extents(extents, scopes) for extents in axes], first.dtype)


def _join_extents(extents: Sequence[Extent], scopes: Sequence[Scope]) -> Extent:
    actual = [scope.shape_env.simplify(e) for scope, e in zip(scopes, extents, strict=True)]
    for guess in (*extents, *actual):
        if (
            current().shape_env.knows(guess)
            and [s.shape_env.simplify(guess) for s in scopes] == actual
        ):
            return guess
    return ANY


def while_loop(
    condition: Callable[..., Any],
    body: Callable[..., Any],
    initial: Sequence[Any],
    types: Sequence[Any] | None = None,
) -> tuple[Node, ...]:
    """`while condition(*state): state = body(*state)`, as a function that tail-calls itself.

    Without `types`, an extent that the body changes becomes unknown, and the body is then traced
    again.
    """
    if not isinstance(initial, tuple | list):
        raise InputError("while_loop takes its initial state as a tuple of values")

    def step(*state: Node) -> tuple[Any, ...]:
        result = body(*state)
        if isinstance(result, Node) and len(state) != 1 and isinstance(result.type, TupleType):
            result = builder.fields(result)
        values = tuple(result) if isinstance(result, tuple | list) else (result,)
        if len(values) != len(state):
            raise InputError(f"a loop of {len(state)} variables got {len(values)} from its body")
        return values

    if types is not None:
        return builder.fields(_loop(condition, step, list(map(as_type, types)))(*initial))
    start = tuple(as_node(value) for value in initial)
    site = LoopSite.find((getattr(body, "__code__", None), builder.label()))
    return builder.fields(_widest_loop(condition, step, start, site)(*start))


_Step = Callable[..., tuple[Any, ...]]


def _loop(condition: Callable[..., Any], step: _Step, types: Sequence[Type]) -> Traceable:
    def iterate(*state: Node) -> Node:
        return if_(condition(*state), lambda: loop(*step(*state)), lambda: state)

    names = [f"state{place}" for place in range(len(types))]
    loop: Traceable = Traceable(iterate, types, tuple(types), names, "while_loop")
    return loop


class _Widened(Exception):
    """The body changes an extent that this trace of it took to be fixed."""

    def __init__(self, types: list[Type]) -> None:
        self.types = types


def _widest_loop(
    condition: Callable[..., Any], step: _Step, start: Sequence[Node], site: LoopSite
) -> ir.Function:
    """The loop, traced with ever wider types until its body keeps them."""
    types = [_as_open_as(node.type, site.types.get(place)) for place, node in enumerate(start)]

    def checked_step(*state: Node) -> tuple[Node, ...]:
        dtypes = [t.dtype if isinstance(t, TensorType) else None for t in types]
        after = tuple(map(as_node, step(*state), dtypes))
        wider = [
            _widen(type_, node.type, f"variable {place} of while_loop")
            for place, (type_, node) in enumerate(zip(types, after, strict=True))
        ]
        if wider != types:
            raise _Widened(wider)
        return after

    while True:
        try:
            with site.tracing():
                return _loop(condition, checked_step, types).as_node()
        except _Widened as found:
            types = found.types
        except ShapeError:
            # The body may index a variable that starts empty, where it is sure to have grown.
            if (filled := list(map(_maybe_filled, types))) == types:
                raise
            types = filled
        site.types = dict(enumerate(types))


def _as_open_as(type_: Type, earlier: Type | None) -> Type:
    """The type, without the extents that an earlier trace of its loop found to change."""
    if earlier is None or not alike(type_, earlier):
        return type_
    if isinstance(type_, TupleType) and isinstance(earlier, TupleType):
        return TupleType(tuple(map(_as_open_as, type_.fields, earlier.fields)))
    if isinstance(type_, TensorType) and isinstance(earlier, TensorType):
        extents = zip(type_.shape, earlier.shape, strict=True)
        return TensorType([ANY if old is ANY else new for new, old in extents], type_.dtype)
    return type_


def _maybe_filled(type_: Type) -> Type:
    if not isinstance(type_, TensorType):
        return type_
    return TensorType([ANY if extent == 0 else extent for extent in type_.shape], type_.dtype)


def _widen(before: Type, after: Type, what: str) -> Type:
    if not alike(after, before):
        raise ShapeError(f"{builder.prefix()}{what} starts as {before}, but becomes {after}")
    if isinstance(before, TupleType) and isinstance(after, TupleType):
        pairs = zip(before.fields, after.fields, strict=True)
        return TupleType(tuple(_widen(b, a, what) for b, a in pairs))
    if isinstance(before, TensorType) and isinstance(after, TensorType):
        extents = zip(before.shape, after.shape, strict=True)
        shape = [b if builder.simplify(b) == builder.simplify(a) else ANY for b, a in extents]
        return TensorType(shape, before.dtype)
    return before


def construct(constructor: Constructor, values: Sequence[Any]) -> Node | DataValue:
    if len(values) != len(constructor.fields):
        raise InputError(f"{constructor} has {len(constructor.fields)} fields, not {len(values)}")
    if builder.open_scope() is None:
        return DataValue(constructor.name, tuple(values))
    args = tuple(
        check_type(value, type_, f"field {place} of {constructor}")
        for place, (value, type_) in enumerate(zip(values, constructor.fields, strict=True))
    )
    node = ir.Construct(type=constructor.data_type, args=args, constructor=constructor)
    return current().emit(node)


def match(value: Any, cases: Mapping[Any, Callable[..., Any]]) -> Node:
    """Runs the function given for the value's constructor, on its fields.

    A case is keyed by a constructor or its name. `...` stands for all others, and takes no fields.
    """
    subject, outer = as_node(value), current()
    if not isinstance(data_type := subject.type, DataType):
        raise InputError(f"match takes a value of a data type, not one of type {subject.type}")
    arms = {data_type[key] if isinstance(key, str) else key: arm for key, arm in cases.items()}
    if foreign := [key for key in arms if key is not ... and key not in data_type.constructors]:
        raise InputError(f"{foreign[0]} is not a constructor of {data_type}")
    if ... not in arms and (missing := [c for c in data_type.constructors if c not in arms]):
        raise InputError(f"match has no case for {', '.join(map(repr, missing))}")
    if not data_type.constructors:
        raise InputError(f"{data_type} has no constructors; add them with its `case` method")
    scopes, blocks = [], []
    for constructor in data_type.constructors:
        with Scope(outer) as scope:
            fields = [
                bind_new(scope.parameter(ir.Parameter(type=instantiate(type_))))
                for type_ in constructor.fields
            ]
            result = arms[constructor](*fields) if constructor in arms else arms[...]()
            blocks.append(scope.finish(as_result(result, f"the case for {constructor}")))
            scopes.append(scope)
    type_ = _join([block.result.type for block in blocks], scopes, "the cases of match")
    node = ir.Match(type=instantiate(type_), args=(subject,), cases=tuple(blocks))
    return bind_new(outer.emit(node))


def state(initial: Any, type: TensorType | None = None, name: str = "state") -> ir.State:
    """A variable that lives across calls of a model. With Any in its `type` it can change size."""
    if type is not None and (not isinstance(type, TensorType) or dims_of(type)):
        raise InputError(f"the type of {name} must be a tensor of fixed or Any extents: {type}")
    value = builder.constant(initial, type.dtype if type else None)
    with Scope(None):
        check_type(value, type or value.type, f"the initial value of {name}")
    return ir.State(name, type or value.tensor_type, value.array)


def _as_state(variable: Any) -> ir.State:
    if not isinstance(variable, ir.State):
        raise InputError(f"expected a variable made by `state`, not {variable!r:.80}")
    return variable


def fetch(variable: ir.State) -> Node:
    """The value that a state variable has at this point."""
    node = ir.Fetch(type=instantiate(_as_state(variable).type), state=variable)
    return bind_new(current().emit(node))


def assign(variable: ir.State, value: Any) -> Node:
    """Updates a state variable, and returns the new value."""
    node = check_type(value, _as_state(variable).type, f"the new value of {variable.name}")
    current().emit(ir.Assign(args=(node,), state=variable))
    return node


def _as_device(device: Any) -> str:
    if not isinstance(device, str) or not device:
        raise InputError(f"a device is named by a string such as 'cpu' or 'cpu:1', not {device!r}")
    return device


def on_device(value: Any, device: str) -> Node:
    """Claims that a value lives on a device. Placement spreads the claim, and never copies."""
    node = as_node(value)
    return current().emit(ir.OnDevice(type=node.type, args=(node,), device=_as_device(device)))


def device_copy(value: Any, target: str, source: str | None = None) -> Node:
    """A copy of a tensor on the `target` device."""
    node = as_node(value)
    source = None if source is None else _as_device(source)
    copy = ir.DeviceCopy(
        type=node.tensor_type, args=(node,), source=source, target=_as_device(target)
    )
    return current().emit(copy)
