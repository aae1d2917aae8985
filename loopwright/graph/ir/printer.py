"""Modules as text. The text is stable: it does not depend on what else the process has built."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.graph.ir import nodes as ir
from loopwright.graph.ir.nodes import Block, Node
from loopwright.graph.ir.traversal import functions_of, nodes_in
from loopwright.graph.ir.types import DataType

if TYPE_CHECKING:
    from loopwright.graph.ir.module import Module

_SHOWN = 8  # elements of a constant


def show_module(module: Module) -> str:
    printer = _Printer()
    functions = functions_of(module)
    text = "\n\n".join("\n".join(printer.function(function)) for function in functions)
    nodes = (node for function in functions for node in nodes_in(function.body))
    states = dict.fromkeys(n.state for n in nodes if isinstance(n, ir.Fetch | ir.Assign))
    header = "".join(f"state {state.name}: {state.type}\n" for state in states)
    numbers: dict[str, int] = {}
    return re.sub(r"\?\d+", lambda m: f"?{numbers.setdefault(m[0], len(numbers))}", header + text)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Node, str] = {}
        self.counts: dict[str, int] = {}

    def name(self, node: Node) -> str:
        if isinstance(node, ir.Constant) and node.array.size <= _SHOWN:
            text = np.array2string(node.array, 10**6, separator=", ").replace("\n", "")
            text = re.sub(r"(?<=[ \[]) +| +(?=[,\]])", "", text.strip())
            return f"{node.dtype}({text})"
        if node not in self.names:
            mark = "@" if isinstance(node, ir.Function) else "%"
            base = "$" if isinstance(node, ir.Constant) else mark + node.name
            count = self.counts[base] = self.counts.get(base, -1) + 1
            suffix = str(count) if len(base) == 1 else f".{count}" if count else ""
            self.names[node] = base + suffix
        return self.names[node] + (f": {node.type}" if isinstance(node, ir.Constant) else "")

    def declare(self, nodes: Iterable[Node]) -> str:
        return ", ".join(f"{self.name(node)}: {node.type}" for node in nodes)

    def function(self, function: ir.Function) -> Iterator[str]:
        parameters = self.declare(function.body.parameters)
        yield f"def {self.name(function)}({parameters}) -> {function.returns}:"
        yield from self.block(function.body, "return")

    def block(self, block: Block, verb: str = "yield") -> Iterator[str]:
        for node in block.nodes:
            yield from (f"    {line}" for line in self.statement(node))
        yield f"    {verb} {self.name(block.result)}"

    def statement(self, node: Node) -> Iterator[str]:
        args = [self.name(arg) for arg in node.args]
        match node:
            case ir.Check():
                yield f"check {node.condition}"
            case ir.Define():
                yield f"{node.dim} = {node.value}"
            case ir.Measure():
                yield f"{node.dim} = {args[0]}.shape[{node.axis}]"
            case ir.Read():
                yield f"{node.dim} = max({'-' * (node.sign < 0)}{args[0]}.flat[{node.position}], 0)"
            case ir.Assign():
                yield f"{node.state.name} := {args[0]}"
            case ir.If():
                yield f"{self.declare([node])} = if {node.condition}:"
                yield from self.block(node.then)
                yield "else:"
                yield from self.block(node.otherwise)
            case ir.Match(args=[Node(type=DataType() as data_type)]):
                yield f"{self.declare([node])} = match {args[0]}:"
                for constructor, case in zip(data_type.constructors, node.cases, strict=False):
                    yield f"case {constructor.name}({self.declare(case.parameters)}):"
                    yield from self.block(case)
            case _:
                yield f"{self.declare([node])} = {_expression(node, args)}"


def _expression(node: Node, args: list[str]) -> str:
    match node:
        case ir.Apply():
            return _call(node.op.name, args, node.attrs.items())
        case ir.KernelCall():
            sizes = zip(node.kernel.dag.dims, node.sizes, strict=True)
            return _call(f"kernel {node.kernel.name}", args, sizes)
        case ir.RoutineCall():
            return _call(f"routine {node.routine.name}", args)
        case ir.Tuple():
            return f"({', '.join(args)}{',' * (len(args) == 1)})"
        case ir.Field():
            return f"{args[0]}[{node.position}]"
        case ir.Call():
            return _call(args[0], args[1:])
        case ir.Construct():
            return _call(repr(node.constructor), args)
        case ir.Fetch():
            return node.state.name
        case ir.OnDevice():
            return _call("on_device", [*args, repr(node.device)])
        case ir.DeviceCopy():
            return _call("device_copy", args, [("source", node.source), ("target", node.target)])
    return _call(type(node).__name__.lower(), args)


def _call(name: str, args: list[str], attrs: Iterable[tuple[Any, Any]] = ()) -> str:
    shown = [
        f"{key}={getattr(value, '__name__', None) or ' '.join(repr(value).split())}"
        for key, value in attrs
        if value is not None
    ]
    return f"{name}({', '.join(args + shown)})"
