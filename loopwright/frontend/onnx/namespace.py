"""Converting the nodes of a graph or function body in order, with the names that they can see."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from loopwright.compute_dag import Dim
from loopwright.errors import InputError, LoopwrightError, ResourceError, UnsupportedError
from loopwright.frontend.onnx import specializing
from loopwright.frontend.onnx.converters import find_converter
from loopwright.frontend.onnx.coverage import Functions, function_key, is_supported
from loopwright.frontend.onnx.lists import Lists
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.source import describe, needed_in_order, opsets_of
from loopwright.frontend.onnx.strings import Vocabulary, convert_with_strings
from loopwright.frontend.onnx.tensors import Folder, read_sparse, read_tensor
from loopwright.graph import ir
from loopwright.graph.ops.custom import onnx_operator
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.values import as_node

_DEEPEST = 48  # calls and subgraphs inside one another
_MOST_NODES = 2_000_000  # functions that each call the next one twice grow without bound

#: None is an optional input that a function's caller left out. Initializers are read when used.
Binding = ir.Node | onnx.TensorProto | onnx.SparseTensorProto | None


@dataclass
class Model:
    """What all the namespaces of one import share."""

    folder: Folder | None
    functions: Functions
    main: builder.Scope
    shaped: frozenset[str]  # the inputs whose shapes the caller fixed
    converted: int = 0
    #: The initializer that each constant was read from.
    read: dict[ir.Node, Binding] = field(default_factory=dict)
    lists: Lists = field(default_factory=Lists)
    strings: Vocabulary = field(default_factory=Vocabulary)

    def demand(self, what: str, wanted: Iterable[ir.Node | Dim]) -> UnsupportedError:
        return specializing.demand(what, wanted, self.main, self.shaped)


@dataclass(frozen=True)
class Namespace:
    """The values that one graph or function body can name, and the conversion of its nodes."""

    model: Model
    opsets: Mapping[str, int]
    names: ChainMap[str, Binding] = field(default_factory=ChainMap)
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)  # the caller's
    callers: tuple[object, ...] = ()
    label: str | None = None  # inside a standard function, the user's node that it stands for

    def value(self, name: str) -> ir.Node | None:
        found = self.names[name]
        if found is None or isinstance(found, ir.Node):
            return found
        if isinstance(found, onnx.TensorProto) and found.data_type == onnx.TensorProto.STRING:
            return self.model.strings.constant(found)
        if isinstance(found, onnx.TensorProto):
            array = read_tensor(found, self.model.folder)
        else:
            array = read_sparse(found, self.model.folder)
        array.flags.writeable = False  # so that it is not copied
        home = next(names for names in self.names.maps if name in names)
        home[name] = value = builder.constant(array)
        if array.size > builder.SMALL:
            self.model.read[value] = found
        return value

    def release(self, name: str) -> None:
        """Lets go of an initializer that has been copied. A later use reads it again."""
        if isinstance(value := self.names[name], ir.Node) and value in self.model.read:
            homes = (names for names in self.names.maps if name in names)
            next(homes)[name] = self.model.read.pop(value)

    def run_graph(self, graph: onnx.GraphProto, inputs: Mapping[str, ir.Node]) -> list[ir.Node]:
        local: dict[str, Binding] = {tensor.name: tensor for tensor in graph.initializer}
        local.update({sparse.values.name: sparse for sparse in graph.sparse_initializer})
        inner = replace(self, names=self.names.new_child(local | dict(inputs)))
        wanted = [output.name for output in graph.output]
        results = inner._run(graph.node, wanted)
        for name, result in zip(wanted, results, strict=True):
            if result is None:
                raise InputError(f"nothing produces the output {name!r}")
        return [result for result in results if result is not None]

    def run_subgraph(self, graph: onnx.GraphProto, args: Sequence[ir.Node]) -> tuple[ir.Node, ...]:
        preset = {tensor.name for tensor in graph.initializer}
        names = [value.name for value in graph.input]
        names = names if len(names) == len(args) else [n for n in names if n not in preset]
        if len(names) != len(args):
            raise InputError(f"graph {graph.name!r} has {len(names)} inputs, but gets {len(args)}")
        inner = replace(self, callers=self._entering(object()))
        return tuple(inner.run_graph(graph, dict(zip(names, args, strict=True))))

    def call(
        self,
        body: onnx.FunctionProto,
        node: OnnxNode,
        defaults: Mapping[str, onnx.AttributeProto],
        standard: bool = False,
    ) -> list[ir.Node | None]:
        """The outputs of a function, whose nodes take the place of the one that calls it."""
        if any(value is not None for value in node.inputs[len(body.input) :]):
            raise InputError(
                f"it has {len(node.inputs)} inputs; its function has {len(body.input)}"
            )
        args: dict[str, Binding] = {name: node.optional(i) for i, name in enumerate(body.input)}
        inner = Namespace(
            self.model,
            {**self.opsets, **opsets_of(body.opset_import)},
            ChainMap(args),
            {**defaults, **node.attributes},
            self._entering(object() if standard else function_key(node.proto)),
            self._label_of(node.proto) if standard else None,
        )
        wanted = [name if node.wants(place) else "" for place, name in enumerate(body.output)]
        return inner._run(body.node, wanted)

    def _entering(self, callee: object) -> tuple[object, ...]:
        if callee in self.callers:
            raise InputError("the function calls itself, which ONNX does not allow")
        if len(self.callers) >= _DEEPEST:
            raise UnsupportedError(f"functions and subgraphs nest more than {_DEEPEST} deep")
        return (*self.callers, callee)

    def _label_of(self, proto: onnx.NodeProto) -> str:
        return str(self.label or proto.name or next(filter(None, proto.output), proto.op_type))

    def _run(self, nodes: Sequence[onnx.NodeProto], wanted: Sequence[str]) -> list[ir.Node | None]:
        for proto in nodes:
            if taken := [name for name in proto.output if name and name in self.names.maps[0]]:
                raise InputError(f"{describe(proto)} writes {taken[0]!r}, which is an input")
        for proto in needed_in_order(nodes, wanted, self.names):
            label = self._label_of(proto)
            try:
                with builder.named(label):
                    self._convert(proto)
            except LoopwrightError as error:
                reason = str(error).replace(f" at {label}: ", ": ", 1).removeprefix(f"{label}: ")
                where = f"its {proto.op_type}" if self.label else describe(proto)
                error.args = (f"{where}: {reason}",)
                raise
        return [self.value(name) if name else None for name in wanted]

    def _convert(self, proto: onnx.NodeProto) -> None:
        self.model.converted += 1
        if self.model.converted > _MOST_NODES:
            raise ResourceError(f"the model expands to more than {_MOST_NODES:,} nodes")
        node = OnnxNode(proto, self)
        if (body := self.model.functions.get(function_key(proto))) is not None:
            result: Any = self.call(body, node, {a.name: a for a in body.attribute_proto})
        else:
            result = _apply(node)
        results = list(result) if isinstance(result, tuple | list) else [result]
        for place, name in enumerate(node.outputs):
            if name:
                if place >= len(results) or results[place] is None:
                    raise InputError(f"there is no value for its output {place}, {name!r}")
                self.names[name] = as_node(results[place])


def _apply(node: OnnxNode) -> Any:
    if (custom := onnx_operator(node.domain, node.op_type)) is not None:
        return custom(*node.inputs, **{name: node.attr(name) for name in node.attributes})
    if not is_supported(node.domain, node.op_type, node.opset):
        raise UnsupportedError(f"{node.op_type} is not supported")
    if node.schema is not None:
        node.schema.check(node.types, len(node.outputs), node.attributes)
    try:
        convert = find_converter(node.domain, node.op_type) or OnnxNode.expand
        return convert_with_strings(convert, node)
    except LoopwrightError:
        raise
    except (ValueError, LookupError, TypeError, ArithmeticError, AssertionError):
        # A converter may trip over a malformed node. If the node is sound, the bug is ours.
        if node.schema and (objection := node.schema.objection(node.resolved(), node.types)):
            raise InputError(objection) from None
        raise
