"""Divides a functional ATen graph into regions that we compile, and nodes that PyTorch runs.

A view is not the property of one region. Each region converts the views that it reads, and PyTorch
makes those that it needs from their base. So a region returns only new tensors, and values that
share memory in eager mode still do.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from loopwright.errors import UnsupportedError
from loopwright.frontend.torch.importer import Importer, converter_of, is_number, traced
from loopwright.frontend.torch.sizes import expression_of, symbols_in
from loopwright.graph import ir


@dataclass(frozen=True)
class Region:
    """A part of a graph. Its nodes are in order, and read only each other and the inputs."""

    inputs: list[fx.Node]
    nodes: list[fx.Node]
    outputs: list[fx.Node]


class Partition:
    """`steps` are regions and single nodes, in an order in which they can run."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.reasons: dict[str, None] = {}  # why nodes are left to PyTorch, in order
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._sources = _sources_of_symbols(graph)
        self._verdicts: dict[str, str | None] = {}
        self._views: set[fx.Node] = set()  # and numbers, which are as cheap to compute twice
        self._compiled: set[fx.Node] = set()
        for node in graph.nodes:
            self._classify(node)
        groups = self._groups()
        regions = [self._region(g) if isinstance(g, list) else g for g in groups]
        wanted = {
            base
            for step in regions
            for node in (step.inputs if isinstance(step, Region) else step.all_input_nodes)
            for base in self._bases(node)
        }
        self.steps: list[Region | fx.Node] = regions
        for step in regions:
            if isinstance(step, Region):
                step.outputs.extend(n for n in step.nodes if n in wanted and n in self._compiled)

    def _classify(self, node: fx.Node) -> None:
        if node.op != "call_function":
            return
        if is_number(node):
            if symbols_in(traced(node)) <= self._sources.keys() and not _reads_data(node):
                self._views.add(node)
        elif node.target is operator.getitem:
            for kind in (self._views, self._compiled):
                if node.args[0] in kind:
                    kind.add(node)
        elif node.target is torch.ops.aten._assert_scalar.default:
            pass  # it checks numbers only, so Python runs it as fast
        elif (reason := self._why_not(node)) is not None:
            self.reasons[reason] = None
        else:
            (self._views if node.target.is_view else self._compiled).add(node)

    def _why_not(self, node: fx.Node) -> str | None:
        """Converts the node by itself. Layers repeat, so each kind of call is tried once."""
        items = [user for user in node.users if user.target is operator.getitem]
        arguments = fx.node.map_arg((node.args, node.kwargs), lambda n: _described(traced(n)))
        key = repr((node.target, arguments, [item.args[1] for item in items if item.users]))
        if key not in self._verdicts:
            self._verdicts[key] = None
            try:
                converter_of(node)
                import_region(self._around([node, *items]), lambda importer: ())
            except UnsupportedError as error:
                named = str(error).startswith(str(node.target))
                self._verdicts[key] = str(error) if named else f"{node.target}: {error}"
        return self._verdicts[key]

    def _groups(self) -> list[list[fx.Node] | fx.Node]:
        """A region grows until PyTorch needs one of its values. PyTorch's nodes keep their order,
        so random operators draw what they would in eager mode."""
        groups: list[list[fx.Node] | fx.Node] = []
        growing: dict[fx.Node, None] = {}
        for node in self.graph.nodes:
            if node in self._compiled:
                growing[node] = None
            elif node not in self._views:
                bases = (base for read in node.all_input_nodes for base in self._bases(read))
                if growing and (node.op == "output" or any(base in growing for base in bases)):
                    groups.append(list(growing))
                    growing = {}
                groups.append(node)
        return groups

    def _bases(self, node: fx.Node) -> set[fx.Node]:
        """The values from which PyTorch can make this one with nothing but views."""
        return {n for n in self._through_views([node], lambda _: True) if n not in self._views}

    def _through_views(
        self, starts: Iterable[fx.Node], follow: Callable[[fx.Node], bool]
    ) -> set[fx.Node]:
        found, pending = set(), list(starts)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += node.all_input_nodes if node in self._views and follow(node) else []
        return found

    def _region(self, members: Sequence[fx.Node]) -> Region:
        read = (source for node in members for source in node.all_input_nodes)
        views = self._through_views(read, lambda node: not is_number(node)) & self._views
        tensors = [view for view in views if not is_number(view)]
        return self._around(sorted([*members, *tensors], key=self._places.__getitem__))

    def _around(self, nodes: list[fx.Node]) -> Region:
        """The region of these nodes, with inputs that give every symbol that they mention."""
        read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
        inside = set(nodes)
        inputs = [node for node in read if node not in inside and not is_number(node)]
        given = {expression_of(size) for node in inputs for size in _shape_of(node)}
        for symbol in sorted(symbols_in([traced(n) for n in (*nodes, *read)]) - given, key=str):
            if symbol not in self._sources:
                raise UnsupportedError("a size or a number depends on a tensor's data")
            inputs.append(self._sources[symbol])
        return Region(list(dict.fromkeys(inputs)), nodes, [])


def import_region(
    region: Region, results: Callable[[Importer], Sequence[ir.Node]], constants: Any = None
) -> ir.Module:
    """`constants` maps some of the region's inputs to arrays. The module takes the others."""
    importer, constants = Importer(), constants or {}

    def body() -> Sequence[ir.Node]:
        for node, array in constants.items():
            importer.set_constant(node, array)
        for node in region.nodes:
            importer.convert(node)
        return results(importer)

    return importer.trace({n.name: n for n in region.inputs if n not in constants}, body)


def _sources_of_symbols(graph: fx.Graph) -> dict[Any, fx.Node]:
    """For each symbol, an input of the graph that gives it: a number, or else a tensor's size."""
    inputs = graph.find_nodes(op="placeholder")
    sources = {expression_of(size): node for node in inputs for size in _shape_of(node)}
    sources |= {expression_of(traced(n)): n for n in inputs if isinstance(traced(n), torch.SymInt)}
    return {symbol: node for symbol, node in sources.items() if getattr(symbol, "is_Symbol", False)}


def _shape_of(node: fx.Node) -> Sequence[Any]:
    return value.shape if isinstance(value := traced(node), torch.Tensor) else ()


def _reads_data(node: fx.Node) -> bool:
    """Whether a number comes from anything but numbers and sizes."""
    reads_tensor = not all(map(is_number, node.all_input_nodes))
    return reads_tensor and not str(node.target).startswith("aten.sym_")


def _described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {value.device} {value.layout} {value.shape}"
    return f"{type(value).__name__} {value}"
