"""Tracing Python functions into graph functions, and calling those."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from loopwright.compute_dag import Dim, Expr, Extent
from loopwright.compute_dag.expr.rewrite import substitute_extent
from loopwright.errors import InputError
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.traversal import captures
from loopwright.graph.ir.types import (
    ANY,
    FunctionType,
    TupleType,
    Type,
    as_type,
    dims_of,
    map_extents,
    tensors_of,
)
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.builder import Scope
from loopwright.graph.tracing.dead_code import remove_dead_code
from loopwright.graph.tracing.type_check import (
    bind_and_check,
    bind_new,
    check_type,
    erased,
    instantiate,
)
from loopwright.graph.tracing.values import as_node


class Traceable:
    """A Python function that is traced when a module first uses it, so it can call later ones."""

    def __init__(
        self,
        body: Callable[..., Any],
        types: Sequence[Any],
        returns: Any = None,
        names: Sequence[str] | None = None,
        name: str | None = None,
    ) -> None:
        if not callable(body):
            raise InputError(f"expected a Python function to trace, not {body!r:.80}")
        self.body, self.parent = body, builder.open_scope()
        self.name = name or getattr(body, "__name__", "function").strip("<>")
        self.types = tuple(map(as_type, types))
        self.returns = None if returns is None else as_type(returns)
        self.names = list(_parameter_names(body, len(self.types)) if names is None else names)
        self.kind = "argument"
        self._function: ir.Function | None = None
        self._module: object = None  # each module traces the function anew, with Dims of its own

    def __call__(self, *args: Any) -> Node:
        return call(self, *args)

    def as_node(self) -> ir.Function:
        if self._function is None or self._module is not builder.serials():
            self._module = builder.serials()
            try:
                with builder.concerning(""):
                    self._trace()
            except BaseException:
                self._function = None
                raise
        assert self._function is not None
        if self._function.returns is None:
            raise InputError(f"{self.name} calls itself, so it must declare its type in returns=")
        return self._function

    def _trace(self) -> None:
        with Scope(self.parent) as scope:
            outer = scope.shape_env.knows
            generic = frozenset(d for d in dims_of(TupleType(self.types)) if not outer(d))
            known = generic.union(scope.shape_env.ages)
            function = self._function = ir.Function(
                name=self.name, signature=self.types, returns=None, generic=generic
            )
            function.outer = self.parent and self.parent.home
            if self.returns is not None:
                if stray := [d.name for d in dims_of(self.returns) if d not in known]:
                    raise InputError(
                        f"{self.name} returns the dimension {stray[0]!r}, which none of its "
                        "parameters has; use Any for a size that the body decides"
                    )
                _set_result(function, self.returns)
            parameters = [
                scope.parameter(ir.Parameter(type=instantiate(type_), name=name))
                for name, type_ in zip(self.names, self.types, strict=True)
            ]
            where = "" if self.kind == "input" else f" of {self.name}"
            bind_and_check({f"{self.kind} {p.name!r}{where}": p for p in parameters})
            value = self.body(*parameters)
            if self.returns is not None:
                result = check_type(value, self.returns, f"the result of {self.name}")
            else:
                result = as_result(value, self.name)
                type_ = map_extents(result.type, scope.shape_env.simplify)
                _set_result(function, map_extents(type_, lambda e: e if e.vars <= known else ANY))
            function.body = scope.finish(result)


def as_result(value: Any, of: str) -> Node:
    """What a traced function or branch returned; a list of graph values is a tuple."""
    if value is None:
        raise InputError(f"{of} returned nothing; return a value, or () for none")
    if isinstance(value, list) and (not value or any(isinstance(v, Node) for v in value)):
        value = tuple(value)
    return as_node(value)


def _set_result(function: ir.Function, returns: Type) -> None:
    function.returns = returns
    function.type = erased(FunctionType(function.signature, returns))


def _parameter_names(body: Callable[..., Any], count: int) -> list[str]:
    signature = inspect.signature(body)
    try:
        signature.bind(*range(count))
    except TypeError:
        name = getattr(body, "__name__", "the function")
        raise InputError(f"{name} takes {signature}, but {count} types were given") from None
    named = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    return [named[i] if i < len(named) else f"input{i}" for i in range(count)]


def function(*types: Any, returns: Any = None) -> Callable[[Callable[..., Any]], Traceable]:
    """Makes a graph function of a Python function, given the type of each parameter.

    Inside another function it is local, and may capture values from there. One that calls itself,
    even through others, must declare what it `returns`.
    """
    return lambda body: Traceable(body, types, returns)


def trace(body: Callable[..., Any], *types: Any, outputs: Sequence[str] | None = None) -> ir.Module:
    """The module that computes `body` from inputs of these types.

    Inputs are named after the parameters of `body`, or by a dict from names to types that is given
    in place of the types. A result that is a tuple gives one output for each field.
    """
    names = None
    if isinstance(body, Traceable) and not types:
        types, names = body.types, body.names
    elif len(types) == 1 and isinstance(types[0], Mapping):
        types, names = tuple(types[0].values()), list(types[0])
    main = Traceable(body, types, names=names, name="main")
    main.parent, main.kind = None, "input"
    with builder.named(""), builder.numbering(0), builder.deciding_sizes():
        made = main.as_node()
        unknowns = next(builder.serials())
    result = made.body.result.type
    count = len(result.fields) if isinstance(result, TupleType) else 1
    outputs = [f"output{i}" for i in range(count)] if outputs is None else outputs
    if isinstance(outputs, str) or len(outputs) != count:
        raise InputError(f"outputs= takes a list of {count} names, not {outputs!r}")
    module = ir.Module(made, tuple(outputs), unknowns)
    if strays := captures(module)[made]:
        raise InputError(f"a function uses {strays[0]!r}, but is called where that does not exist")
    return remove_dead_code(module)


def call(callee: Any, *values: Any) -> Node:
    callee = as_node(callee)
    if not isinstance(callee.type, FunctionType):
        raise InputError(f"{builder.prefix()}a value of type {callee.type} cannot be called")
    name, wanted = callee.name or "a function", callee.type.parameters
    if len(values) != len(wanted):
        raise InputError(f"{name} takes {len(wanted)} arguments, but got {len(values)}")
    args = [
        check_type(value, type_, f"argument {place} of {name}")
        for place, (value, type_) in enumerate(zip(values, wanted, strict=True))
    ]
    result = callee.type.result
    if isinstance(callee, ir.Function) and callee.returns is not None:
        sizes = generic_sizes(callee, args)
        for place, (arg, type_) in enumerate(zip(args, callee.signature, strict=True)):
            check_type(arg, _specialised(type_, callee, sizes), f"argument {place} of {name}")
        result = _specialised(callee.returns, callee, sizes)
    node = ir.Call(type=instantiate(result), args=(callee, *args))
    return bind_new(builder.current().emit(node))


def generic_sizes(callee: ir.Function, args: Sequence[Node]) -> dict[Dim, Extent]:
    """What the arguments make of the Dims in the callee's signature."""
    sizes: dict[Dim, Extent] = {}
    for declared, actual in _paired(TupleType(callee.signature), [arg.type for arg in args]):
        if isinstance(declared, Dim) and declared in callee.generic:
            sizes.setdefault(declared, actual)
    return sizes


def _paired(declared: Type, actual: Sequence[Type]) -> Iterator[tuple[Extent, Extent]]:
    for left, right in zip(tensors_of(declared), tensors_of(TupleType(tuple(actual))), strict=True):
        yield from zip(left.shape, right.shape, strict=True)


def _specialised(type_: Type, callee: ir.Function, sizes: Mapping[Dim, Extent]) -> Type:
    def rule(extent: Expr) -> Extent:
        unknown = any(var in callee.generic and var not in sizes for var in extent.vars)
        return ANY if unknown else substitute_extent(extent, sizes)

    return map_extents(type_, rule)
