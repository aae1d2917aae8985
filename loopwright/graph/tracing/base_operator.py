"""How an operator is applied to graph values: type inference, folding and sharing of nodes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from loopwright.compute_dag import Axis, Const, Dim, Expr, Load, Tensor, compute, placeholder
from loopwright.compute_dag.dag import _in_order
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.rewrite import replace_loads, substitute
from loopwright.errors import InputError, LoopwrightError
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.types import TensorType, TupleType, dims_in
from loopwright.graph.tracing import builder, folding
from loopwright.lowering import ir as loop_ir


class Pattern(IntEnum):
    """How an operator reads its operands, which decides what it fuses with."""

    VIEW = 0  # the same bytes under another shape
    ELEMENTWISE = 1
    BROADCAST = 2
    INJECTIVE = 3  # any other operator without a reduction: transposes, slices, gathers
    REDUCTION = 4  # sums, softmax, norms: fuses with light producers and an epilogue
    HEAVY = 5  # matmuls, convolutions, attention: fuses an epilogue, reads strided views
    OPAQUE = 6  # always a kernel of its own


@dataclass(frozen=True, eq=False)
class Computation:
    """An operator's computation, for certain operand types and attributes."""

    layout: tuple[int | tuple[int, ...] | None, ...]  # each tensor parameter's places in `inputs`
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]  # placeholders, for a routine
    several: bool  # whether the result is a tuple
    routine: loop_ir.Function | None = None
    routine_sizes: tuple[Expr, ...] = ()  # one for each of the routine's dims

    @cached_property
    def stages(self) -> tuple[Tensor, ...]:
        return () if self.routine else _in_order(self.outputs, self.inputs)

    @cached_property
    def dims(self) -> tuple[Dim, ...]:
        places: list[Any] = [e for t in self.inputs + self.outputs for e in t.shape]
        for stage in self.stages:
            assert stage.body is not None
            places += [axis.extent for axis in stage.axes + stage.reduce_axes]
            places += sorted(stage.body.vars, key=lambda var: var.name)
        return tuple(dims_in([*places, *self.routine_sizes]))

    @cached_property
    def type(self) -> TensorType | TupleType:
        types = tuple(TensorType(tensor.shape, tensor.dtype) for tensor in self.outputs)
        return TupleType(types) if self.several else types[0]

    def with_sizes(self, rule: Callable[[Expr], Expr]) -> Computation:
        """The same computation, with `rule` applied to each Dim."""
        made: dict[Tensor, Tensor] = {}
        for old in dict.fromkeys(self.inputs + self.stages + self.outputs):
            shape = tuple(index.as_extent(rule(index.as_index(e))) for e in old.shape)
            axes = tuple(Axis.fresh(a.name, e) for a, e in zip(old.axes, shape, strict=False))
            body = old.body
            if body is not None:
                values: dict[Expr, Expr] = {dim: rule(dim) for dim in self.dims}
                body = substitute(body, values | dict(zip(old.axes, axes, strict=True)))
                body = replace_loads(body, lambda load: Load(made[load.source], load.args))
            made[old] = Tensor(old.name, shape, old.dtype, axes, body)
        inputs, outputs = (tuple(made[t] for t in part) for part in (self.inputs, self.outputs))
        sizes = tuple(map(rule, self.routine_sizes))
        return Computation(self.layout, inputs, outputs, self.several, self.routine, sizes)


@dataclass(eq=False, repr=False)
class BaseOperator:
    """An operator that takes graph values only. `Operator` adds calls with Python's values."""

    name: str
    function: Callable[..., Any]
    pattern: Pattern
    values: tuple[str, ...] = ()
    #: NumPy's way to the result, from arrays and the same attributes, where the general one is
    #: slow. False keeps the operator out of constant folding.
    fold: Callable[..., Any] | bool = True
    priority: int = 0  # above 0 for a user's

    def __post_init__(self) -> None:
        self.signature = inspect.signature(self.function)
        self.operands = [
            p
            for p in self.signature.parameters.values()
            if p.kind < p.KEYWORD_ONLY and p.name not in self.values
        ]

    def apply(self, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """`operands` has a node, a list of nodes or None for each tensor parameter."""
        scope = builder.current()
        args, layout = flatten(operands)
        attrs = {name: map_attribute(value, builder.simplify) for name, value in attrs.items()}
        with builder.concerning(self.name):
            types = tuple((builder.shape_now(arg), arg.dtype) for arg in args)
            key = (self, layout, types, _key(attrs))
            if (computation := scope.memo.get(key)) is None:
                computation = scope.memo[key] = self._define(args, layout, attrs)
            return self.emit(args, attrs, computation)

    def invoke(self, function: Any, layout: Any, items: Sequence[Any], attrs: Any) -> Any:
        """Calls `function` with the signature of this operator, on one item for each tensor."""
        given = dict(attrs)
        given.update(zip((p.name for p in self.operands), unflatten(layout, items), strict=True))
        positional = []
        for parameter in self.signature.parameters.values():
            if parameter.kind == parameter.VAR_POSITIONAL:
                positional += given.pop(parameter.name)
            elif parameter.kind < parameter.KEYWORD_ONLY:
                positional.append(given.pop(parameter.name))
        return function(*positional, **given)

    def _define(self, args: Sequence[Node], layout: Any, attrs: Mapping[str, Any]) -> Computation:
        inputs = tuple(
            placeholder(builder.shape_now(arg), arg.dtype, f"operand{place}")
            for place, arg in enumerate(args)
        )
        try:
            result = self.invoke(self.function, layout, inputs, attrs)
        except LoopwrightError as error:
            if str(error).startswith(builder.prefix()):
                raise
            raise type(error)(f"{builder.prefix()}{error}") from None
        if isinstance(result, loop_ir.Function):
            made = result.buffers[len(inputs) :]
            outputs = tuple(placeholder(b.shape, b.dtype, b.name) for b in made)
            computation = Computation(
                layout, inputs, outputs, len(outputs) != 1, result, result.dims
            )
        else:
            several = isinstance(result, tuple | list)
            outputs = tuple(result) if several else (result,)
            if not outputs or not all(isinstance(output, Tensor) for output in outputs):
                raise InputError(f"{self.name} must return tensors made by compute, not {result!r}")
            computation = Computation(layout, inputs, outputs, several)
        for stage in computation.stages + outputs:
            for extent in stage.shape:
                builder.require(extent >= 0, "the result would have the shape {}", stage.shape)
        return computation

    def emit(
        self, args: tuple[Node, ...], attrs: Mapping[str, Any], computation: Computation
    ) -> Any:
        """The result, as constants or sizes if it can be, and an earlier node if one is equal."""
        scope, key = builder.current(), (computation, args)
        if (result := scope.memo.get(key)) is None:
            result = self._results(args, attrs, computation)
            if not isinstance(result[0], ir.Constant):  # large ones must not be kept alive
                scope.memo[key] = result
        return result if computation.several else result[0]

    def _results(
        self, args: tuple[Node, ...], attrs: Mapping[str, Any], computation: Computation
    ) -> tuple[Node, ...]:
        passed = dict(zip(computation.inputs, args, strict=True))
        if all(output in passed for output in computation.outputs):
            return tuple(passed[output] for output in computation.outputs)
        if self.fold is not False and computation.routine is None:
            if (arrays := folding.fold_constants(self, computation, args, attrs)) is not None:
                return tuple(builder.constant(array) for array in arrays)
            if (elements := folding.fold_sizes(computation, args)) is not None:
                dtypes = [output.dtype for output in computation.outputs]
                return tuple(map(from_elements, elements, dtypes))
        node = ir.Apply(
            type=computation.type, args=args, op=self, attrs=attrs, computation=computation
        )
        builder.current().emit(node)
        if not computation.several:
            return (node,)
        outputs = computation.outputs
        return tuple(
            passed[t] if t in passed else builder.field(node, outputs.index(t)) for t in outputs
        )

    def __repr__(self) -> str:
        return f"<operator {self.name}>"


def is_apply(node: Node | None, *names: str) -> bool:
    """Whether the node applies one of the built-in operators with these names."""
    return isinstance(node, ir.Apply) and node.op.name in names and not node.op.priority


def operands_of(node: ir.Apply) -> list[Any]:
    """The node's args, arranged as its operator's tensor parameters are."""
    return unflatten(node.computation.layout, node.args)


def flatten(operands: Sequence[Any]) -> tuple[tuple[Node, ...], Any]:
    args: list[Node] = []
    layout: list[Any] = []
    for operand in operands:
        start = len(args)
        if isinstance(operand, tuple | list):
            args += operand
            layout.append(tuple(range(start, len(args))))
        else:
            args += [] if operand is None else [operand]
            layout.append(None if operand is None else start)
    return tuple(args), tuple(layout)


def unflatten(layout: Any, items: Sequence[Any]) -> list[Any]:
    return [
        at if at is None else items[at] if isinstance(at, int) else [items[i] for i in at]
        for at in layout
    ]


def map_attribute(value: Any, rule: Callable[[Expr], Any]) -> Any:
    """An attribute with `rule` applied to the sizes in it, and with tuples for lists."""
    if isinstance(value, Expr):
        return value if isinstance(value, Const) or value.dtype != "int64" else rule(value)
    if type(value) in (tuple, list):
        return tuple([map_attribute(item, rule) for item in value])
    if isinstance(value, Node):
        raise InputError(f"{builder.prefix()}an attribute must be known now, but got {value!r}")
    return int(value) if isinstance(value, np.int64) else value


def _key(value: Any) -> Hashable:
    """Tells apart what `==` does not: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if isinstance(value, Mapping):
        return tuple((name, _key(value[name])) for name in sorted(value, key=str))
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, float | bool | np.generic):
        return type(value).__name__, repr(value)
    return value if isinstance(value, Hashable) else object()


def _sizes(*, elements: tuple[Any, ...], shape: tuple[int, ...], dtype: str) -> Tensor:
    def element(*at: Expr) -> Expr:
        offset, result = index.flat_offset(at, shape), scalar.cast(elements[-1], dtype)
        for place in reversed(range(len(elements) - 1)):
            result = scalar.where(offset <= place, scalar.cast(elements[place], dtype), result)
        return result

    return compute(shape, element, "sizes")


_SIZES = BaseOperator("sizes", _sizes, Pattern.INJECTIVE, fold=False)


def from_elements(elements: np.ndarray, dtype: str) -> Node:
    """The tensor with these expressions over sizes as its elements."""
    shape_env = builder.current().shape_env
    flat = [shape_env.simplify_expr(scalar.cast(e, dtype)) for e in elements.flat]
    if all(isinstance(e, Const) for e in flat):
        numbers = [e.value for e in flat if isinstance(e, Const)]
        return builder.constant(np.array(numbers, dtype).reshape(elements.shape))
    attrs = {"elements": tuple(flat), "shape": elements.shape, "dtype": dtype}
    node: ir.Apply = _SIZES.apply([], attrs)
    node.elements = folding.object_array(flat, elements.shape)
    return node
