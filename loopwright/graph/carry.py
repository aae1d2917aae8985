"""Turns pairs of an input and an output into state that a stream carries from call to call.

The module stays a function of its inputs, and the stream owns the memory. Afterwards the inputs are
the caller's, then the carried tensors, then one empty tensor for each group of caches, whose first
extent is their length. The outputs are the caller's, then the carried tensors that are not caches.

A cache is a carried tensor to which the model only appends. It has spare capacity along its growing
axis, and is written in place. Every other carried tensor is replaced by its output after each call.
The attribute "carry" tells the stream all this; `vm/carry.py` describes it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from loopwright.compute_dag import Dim, Expr, Extent
from loopwright.errors import InputError, UnsupportedError, suggest
from loopwright.graph import ir
from loopwright.graph.estimates import Estimates
from loopwright.graph.ir import Block, Node
from loopwright.graph.ir.traversal import nodes_in, users_of
from loopwright.graph.ir.types import FunctionType, TensorType, TupleType, dims_of
from loopwright.graph.ops.axes import replaced
from loopwright.graph.ops.caches import append_in_place
from loopwright.graph.ops.elementwise import cast
from loopwright.graph.ops.slicing import leading_part
from loopwright.graph.passes.inlining import inline_functions
from loopwright.graph.passes.rewriter import Rewriter
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.shape_environment import ShapeEnv
from loopwright.graph.tracing.type_check import alike, bind_and_check, erased

#: What exporters call a cache on its way in, and on its way out.
_USUAL_NAMES = (("past_key_values", "present"), ("past", "present"))
_PROBE = 2  # the size that every dimension is given, to see which axes come out longer

Pairs = Sequence[tuple[str, str]]


@dataclass(eq=False)
class _Carried:
    parameter: ir.Parameter
    output: str
    result: Node
    axes: list[Any]  # as the attribute has them
    count: Extent | None = None  # the positions that a call appends, if it is a cache

    @property
    def update(self) -> Node:
        """The node that makes the next value. A float16 model rounds it from float32."""
        return _before_cast(self.result, "float32", "float16")

    @property
    def axis(self) -> int:
        return self.axes.index(None)

    @property
    def group(self) -> tuple[Extent, Extent | None]:
        """Caches with the same length and count share a capacity."""
        return self.parameter.shape[self.axis], self.count


def _before_cast(node: Node, source: str, target: str) -> Node:
    converts = is_apply(node, "cast") and (node.args[0].dtype, node.dtype) == (source, target)
    return node.args[0] if converts else node


def carry_state(module: ir.Module, carry: bool | Pairs, *, in_place: bool = True) -> ir.Module:
    """`carry` has pairs of an input's and an output's name; True finds them by the usual names."""
    if carry is False:
        return module
    if "interface" in module.attributes:
        raise UnsupportedError("carry= is only for models that take and give numbers in tensors")
    module = _WithResults(inline_functions(module)).run()
    pairs = _require_usual_pairs(module) if carry is True else carry
    analysis = _Analysis(module, pairs)
    carried = [analysis.carried(*pair) for pair in pairs]
    if in_place and not any(isinstance(n, ir.OnDevice | ir.DeviceCopy) for n in analysis.nodes):
        analysis.find_caches(carried)
    rewriter = _Carrier(module, analysis.fed, carried)
    groups = list(rewriter.lengths)
    description = {
        "tensors": [
            {"axes": c.axes, "group": None if c.count is None else groups.index(c.group)}
            for c in carried
        ],
        "counts": [analysis.source_of(count) for _, count in groups],
    }
    return replace(
        rewriter.run(),
        output_names=tuple(name for name, _ in rewriter.outputs),
        attributes={**module.attributes, "carry": description},
    )


def usual_pairs(inputs: Sequence[str], outputs: Sequence[str]) -> Pairs:
    pairs = []
    for name in inputs:
        guesses = [name.replace(old, new, 1) for old, new in _USUAL_NAMES if old in name]
        pairs += [(name, guess) for guess in guesses if guess in outputs][:1]
    return pairs


def _require_usual_pairs(module: ir.Module) -> Pairs:
    inputs, outputs = [node.name for node in module.inputs], list(module.output_names)
    if not (pairs := usual_pairs(inputs, outputs)):
        source, output = next(reversed(inputs), "input"), next(reversed(outputs), "output")
        raise InputError(
            "carry=True found no input and output with the usual names, such as "
            f"past_key_values.0.key and present.0.key, among the inputs {inputs} and the outputs "
            f"{outputs}. Name the pairs, as in carry={{{source!r}: {output!r}}}, or on the command "
            f"line --carry {source}={output}"
        )
    return pairs


class _WithResults(Rewriter):
    """Makes the result of `main` a Tuple node, whose operands are the outputs."""

    def copy_nodes(self, block: Block) -> Node:
        result = super().copy_nodes(block)
        if block is not self.module.main.body:
            return result
        args = builder.fields(result) if isinstance(result.type, TupleType) else (result,)
        return _returned(self.made[self.module.main], args)


def _returned(main: Node, args: Sequence[Node]) -> Node:
    """The result of `main`, which is given the type that follows from it."""
    assert isinstance(main, ir.Function)
    scope = builder.current()
    types = [
        TensorType(builder.shape_now(arg), arg.dtype) if type(arg.type) is TensorType else arg.type
        for arg in args
    ]
    main.signature = tuple(parameter.type for parameter in scope.parameters)
    main.generic = frozenset(dims_of(TupleType(main.signature)))
    main.returns = TupleType(tuple(types))
    main.type = erased(FunctionType(main.signature, main.returns))
    return scope.emit(ir.Tuple(type=TupleType(tuple(a.type for a in args)), args=tuple(args)))


class _Analysis:
    """How each carried tensor starts and grows, from its type and the model's guards."""

    def __init__(self, module: ir.Module, pairs: Pairs) -> None:
        body = module.main.body
        self.body, self.nodes, self.users = body, list(nodes_in(body)), users_of(module)
        self.inputs = {node.name: node for node in module.inputs}
        self.outputs = dict(zip(module.output_names, body.result.args, strict=True))
        self.fed = [node for node in module.inputs if node.name not in dict(pairs)]
        self.probe = Estimates(module, {}, lambda _: _PROBE)
        self.shape_env = ShapeEnv()
        for node in body.nodes:
            for dim in node.binds:
                self.shape_env.bind(dim)
            if isinstance(node, ir.Check):
                self.shape_env.learn(node.condition)
        self.fed_axes = [
            (self.shape_env.simplify(extent), [place, axis])
            for place, node in enumerate(self.fed)
            if isinstance(node.type, TensorType)
            for axis, extent in enumerate(node.shape)
        ]

    def carried(self, source: str, output: str) -> _Carried:
        for kind, name, known in (("input", source, self.inputs), ("output", output, self.outputs)):
            if name not in known:
                raise InputError(f"there is no {kind} {name!r} to carry; {suggest(name, known)}")
        parameter, result = self.inputs[source], self.outputs[output]
        fits = isinstance(result.type, TensorType) and alike(parameter.type, result.type)
        if not fits or any(
            isinstance(a, int) and isinstance(b, int) and a != b
            for a, b in zip(parameter.shape, result.shape, strict=True)
        ):
            raise InputError(
                f"output {output!r} is {result.type}, so it cannot be carried to input {source!r}, "
                f"which is {parameter.type}"
            )
        axes = [self._start_of(parameter, result, axis) for axis in range(parameter.ndim)]
        return _Carried(parameter, output, result, axes)

    def source_of(self, extent: Extent | None) -> int | list[int] | None:
        """A fixed size, or else the place and the axis of a fed input that has this size."""
        extent = self.shape_env.simplify(extent) if isinstance(extent, Expr) else extent
        if not isinstance(extent, Expr):
            return extent
        return next((source for known, source in self.fed_axes if known is extent), None)

    def _start_of(self, parameter: Node, result: Node, axis: int) -> int | list[int] | None:
        """The source of an axis's first size, or None if the axis grows."""
        before, after = parameter.shape[axis], result.shape[axis]
        if (source := self.source_of(before)) is not None:
            return source
        appends = is_apply(_before_cast(result, "float32", "float16"), "extend_cache") and axis == 2
        if appends or self.probe(after) > self.probe(before) or "past" in str(before).lower():
            return None
        # The model ties this axis to no input. It is broadcast against one, or else is the batch.
        related = sorted(after.vars, key=str) if isinstance(after, Expr) else [after]
        sources = [*map(self.source_of, related), *(source for _, source in self.fed_axes), 1]
        return next(source for source in sources if source is not None)

    def find_caches(self, carried: Sequence[_Carried]) -> None:
        for item in carried:
            if sum(other.update is item.update for other in carried) == 1:
                item.count = self._appended(item)

    def _appended(self, item: _Carried) -> Extent | None:
        """How many positions a call appends, if the output is the input with those appended."""
        node, past = item.update, item.parameter
        if item.axes.count(None) != 1 or not isinstance(node, ir.Apply):
            return None
        if is_apply(node, "extend_cache"):
            # It may write over the padding of the past, which nothing else may then read.
            uses = [*self.users[past], *self.users[node.args[0]]]
            readers = {user for user in uses if not isinstance(user, ir.Measure)}
            appends = item.axis == 2 and readers <= {node, node.args[0]}
        else:
            joins = is_apply(node, "concatenate") and len(node.args) == 2
            appends = joins and node.attrs["axis"] == item.axis
        is_read = bool(
            {*self.users[node], *self.users[item.result]} - {self.body.result, item.result}
        )
        if not (appends and is_read and _before_cast(node.args[0], "float16", "float32") is past):
            return None
        count = self.shape_env.simplify(node.args[1].shape[item.axis])
        has_own_length = isinstance(past.shape[item.axis], Dim)
        return count if has_own_length and self.source_of(count) is not None else None


class _Carrier(Rewriter):
    def __init__(self, module: ir.Module, fed: Sequence[Node], carried: Sequence[_Carried]) -> None:
        super().__init__(module)
        self.order = [*fed, *(item.parameter for item in carried)]
        self.by_input: dict[Node, _Carried] = {
            item.parameter: item for item in carried if item.count is not None
        }
        self.by_result = {item.update: item for item in self.by_input.values()}
        self.lengths = {
            group: ir.Parameter(type=TensorType((group[0], 0), "uint8"), name=f"length {place}")
            for place, group in enumerate(dict.fromkeys(c.group for c in self.by_input.values()))
        }
        taken = {item.output for item in carried}
        named = zip(module.output_names, module.main.body.result.args, strict=True)
        self.outputs = [(name, node) for name, node in named if name not in taken]
        self.outputs += [(item.output, item.result) for item in carried if item.count is None]

    def copy_block(self, block: Block, scope: builder.Scope) -> Block:
        if block is not self.module.main.body:
            return super().copy_block(block, scope)
        scope.rewriting = True
        spare = {group: builder.fresh_dim() for group in self.lengths}
        with scope:
            for old in self.order:
                assert isinstance(old, ir.Parameter)
                type_ = old.type
                if (item := self.by_input.get(old)) and item.count is not None:
                    capacity = old.shape[item.axis] + item.count + spare[item.group]
                    type_ = TensorType(replaced(old.shape, item.axis, capacity), old.dtype)
                self.made[old] = scope.parameter(replace(old, type=type_))
            for length in self.lengths.values():
                scope.parameter(length)
            self.copy_nodes(replace(block, nodes=block.nodes[:-1], result=builder.constant(0)))
            results = [self.new(node) for _, node in self.outputs]
            return scope.finish(_returned(self.made[self.module.main], results))

    def new(self, old: Node) -> Node:
        """Whatever else reads a cache's input sees the positions that it had before the call."""
        if (item := self.by_input.get(old)) is None:
            return super().new(old)
        return leading_part(self._checked(item), item.axis, old.shape[item.axis])

    def visit(self, node: Node) -> Node | None:
        if isinstance(node, ir.Measure) and (item := self.by_input.get(node.args[0])):
            if node.axis == item.axis:
                measure = replace(node, args=(self.lengths[item.group],), axis=0)
            else:
                measure = replace(node, args=(self.made[item.parameter],))
            return builder.current().emit(measure)
        return self._append(self.by_result[node]) if node in self.by_result else None

    def _checked(self, item: _Carried) -> Node:
        """The memory of a cache, with its capacity bound."""
        cache, memo = self.made[item.parameter], builder.current().memo
        if ("capacity", cache) not in memo:
            bind_and_check({f"carried input {cache.name!r}": cache})
            memo["capacity", cache] = True
        return cache

    def _append(self, item: _Carried) -> Node:
        node, axis = item.update, item.axis
        past, count, length = item.parameter.shape[axis], item.count, node.shape[axis]
        assert count is not None
        message = (
            "the stream holds {} positions and {} are new, so the attention mask or the total "
            "length must cover exactly {}"
        )
        with builder.named(""):
            builder.require(length == past + count, message, past, count, past + count)
        new, *starts = map(self.new, node.args[1:])
        cache = append_in_place(
            self._checked(item),
            cast(new, item.parameter.dtype),
            next(iter(starts), None),
            axis=axis,
            length=past + count,
        )
        return cast(leading_part(cache, axis, length), node.dtype)
