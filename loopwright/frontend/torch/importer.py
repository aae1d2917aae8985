"""From a functional FX graph of ATen operators to graph nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from loopwright.errors import LoopwrightError, UnsupportedError
from loopwright.frontend.torch import converters  # noqa: F401
from loopwright.frontend.torch.registry import CONVERTERS, Call, as_dtype
from loopwright.frontend.torch.sizes import SYMBOLIC, Sizes, expression_of
from loopwright.frontend.torch.tensors import dtype_of
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.types import TensorType
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.functions import trace
from loopwright.graph.tracing.values import as_node, sizes_of


def traced(node: fx.Node) -> Any:
    """What PyTorch saw of a value: a fake tensor, a number, or a list of those."""
    return node.meta.get("val")


def is_number(node: fx.Node) -> bool:
    """Whether a node computes a number. Its traced value is a formula, so it needs no converter."""
    return isinstance(traced(node), (*SYMBOLIC, int, float))


def converter_of(node: fx.Node) -> Callable[..., Any]:
    if (convert := CONVERTERS.get(str(node.target))) is None:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        raise UnsupportedError("it is random" if is_random else "there is no converter for it")
    return convert


class Importer:
    """Converts nodes, in order, inside the function that is being traced."""

    def __init__(self) -> None:
        self.values: dict[fx.Node, Any] = {}
        self.sizes = Sizes()

    def trace(
        self,
        inputs: Mapping[str, fx.Node],
        body: Callable[[], Sequence[Node]],
        outputs: Sequence[str] | None = None,
        names: Mapping[Any, str] | None = None,
    ) -> ir.Module:
        """The module that binds the inputs, and returns `body()`. `names` are by SymPy symbol."""
        types = {name: _input_type(traced(node), names or {}) for name, node in inputs.items()}

        def main(*parameters: Node) -> tuple[Node, ...]:
            self._bind(dict(zip(inputs.values(), parameters, strict=True)))
            return tuple(body())

        return trace(main, types, outputs=outputs)

    def _bind(self, parameters: Mapping[fx.Node, Node]) -> None:
        self.values.update(parameters)
        bound, numbers = self.sizes.bound, {}
        for node, parameter in parameters.items():
            if isinstance(value := traced(node), torch.Tensor):
                for size, extent in zip(value.shape, parameter.shape, strict=True):
                    if not isinstance(expression := expression_of(size), int):
                        bound[expression] = extent
            else:
                numbers[expression_of(value)] = parameter
        for expression, parameter in numbers.items():
            if expression not in bound and not isinstance(expression, int):
                bound[expression] = sizes_of(parameter)
        for expression in [e for e in bound if not e.is_Symbol]:
            self._relate(expression)

    def _relate(self, expression: Any) -> None:
        """Ties an input's size, such as `2*s0 + 1`, to the symbols in it."""
        bound = self.sizes.bound
        unknown = [symbol for symbol in expression.free_symbols if symbol not in bound]
        if len(unknown) == 1:
            offset, term = expression.as_coeff_Add()
            factor, rest = term.as_coeff_Mul()
            if rest == unknown[0]:
                bound[unknown.pop()] = (bound[expression] - int(offset)) // int(factor)
        if not unknown:
            given = bound.pop(expression)
            wanted = self.sizes.size(expression)
            builder.require(given == wanted, "an input has a size of {}, not {}", given, wanted)
            bound[expression] = given

    def set_constant(self, node: fx.Node, array: np.ndarray) -> None:
        self.values[node] = builder.constant(array)

    def value(self, node: fx.Node) -> Any:
        return self.sizes.value(traced(node)) if is_number(node) else self.values[node]

    def tensor(self, value: Any) -> Node:
        """A result of the graph, which may be a plain number."""
        return as_node(self.value(value) if isinstance(value, fx.Node) else np.array(value))

    def convert(self, node: fx.Node) -> None:
        """An UnsupportedError names the operator, and says what is missing."""
        if node.op != "call_function" or is_number(node):
            return
        if node.target is operator.getitem:
            source, place = node.args
            if (item := self.values[source][place]) is None and node.users:
                raise UnsupportedError(f"{source.target}: its result {place} has no converter")
            self.values[node] = item
            return
        try:
            with builder.named(_layer_of(node)):
                self.values[node] = self._call(node)
        except LoopwrightError as error:
            raise UnsupportedError(f"{_name_of(node.target)}: {error}") from None

    def _call(self, node: fx.Node) -> Any:
        convert = converter_of(node)
        arguments, result = _in_schema_order(node), traced(node)
        is_list = isinstance(result, tuple | list)
        results = tuple(result) if is_list else (result,)
        for value in (*map(traced, node.all_input_nodes), *results):
            if isinstance(value, torch.Tensor):
                dtype_of(value)
        if any(isinstance(argument, complex) for argument in arguments):
            raise UnsupportedError("a number is complex")
        call = Call(fx.node.map_arg(arguments, traced), results, self.sizes)
        made = convert(call, *fx.node.map_arg(arguments, self.value))
        if is_list:
            return [self._conform(*pair) for pair in zip(made, results, strict=True)]
        return self._conform(made, result)

    def _conform(self, made: Node | None, wanted: Any) -> Node | None:
        """The result in its traced dtype. Later operators learn that it has the traced shape."""
        if made is None:
            return None
        shape = tuple(map(self.sizes.value, wanted.shape))
        message = "the result has the shape {}, where PyTorch's has {}"
        builder.require(made.ndim == len(shape), message, made.shape, shape)
        for ours, theirs in zip(builder.shape_now(made), shape, strict=True):
            builder.require(ours == theirs, message, made.shape, shape)
        return as_dtype(made, dtype_of(wanted))


def dim_name(expression: Any, names: Mapping[Any, str]) -> str:
    symbols = {s: type(s)(names[s]) for s in expression.free_symbols if s in names}
    return str(expression.xreplace(symbols))


def _input_type(value: Any, names: Mapping[Any, str]) -> TensorType:
    if isinstance(value, torch.SymInt):
        return TensorType((), "int64")
    if not isinstance(value, torch.Tensor):
        raise UnsupportedError(f"an input is a {type(value).__name__}")
    sizes = map(expression_of, value.shape)
    shape = [size if isinstance(size, int) else dim_name(size, names) for size in sizes]
    return TensorType(shape, dtype_of(value))


def _in_schema_order(node: fx.Node) -> tuple[Any, ...]:
    omitted = node.target._schema.arguments[len(node.args) :]
    return (*node.args, *(node.kwargs.get(each.name, each.default_value) for each in omitted))


def _name_of(target: Any) -> str:
    return str(target if isinstance(target, torch._ops.OperatorBase) else target.__name__)


def _layer_of(node: fx.Node) -> str:
    """The innermost module's path, such as `encoder.layer.0.output`, for errors and profiles."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1] if paths and paths[-1] else node.name)
