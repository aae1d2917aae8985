"""Removing what no result needs. Guards and assignments stay, whether or not anything uses them."""

from __future__ import annotations

from dataclasses import replace

from loopwright.compute_dag import Dim
from loopwright.graph import ir
from loopwright.graph.ir import Block, Node
from loopwright.graph.ir.traversal import blocks_in, dims_used, functions_of, nodes_in, whole_of


def remove_dead_code(module: ir.Module, *, final: bool = False) -> ir.Module:
    """Trims the blocks of a module in place, so it is for a module that a pass has just made.

    Until the `final` time, the sizes of every live value stay bound: a later pass may use them.
    """
    functions = functions_of(module)
    binders: dict[Dim, list[Node]] = {}  # functions may each bind a Dim of the same name
    measures: dict[Node, list[Node]] = {}
    for function in functions:
        for node in nodes_in(function.body):
            for dim in node.binds:
                binders.setdefault(dim, []).append(node)
            if isinstance(node, ir.Measure) and not final:
                measures.setdefault(whole_of(node.args[0]), []).append(node)
    effects = _nodes_with_effects(functions)
    live: set[Node] = set()
    pending: list[Node] = [module.main]
    while pending:
        node = pending.pop()
        if node in live:
            continue
        live.add(node)
        pending += [*node.args, *measures.get(node, ())]
        for dim in dims_used(node):
            pending += binders.pop(dim, ())
        for block in (node.body,) if isinstance(node, ir.Function) else node.blocks:
            pending += [block.result, *block.parameters, *filter(effects.__contains__, block.nodes)]
    for function in functions:
        function.body = _trimmed(function.body, live)
    return module


def _nodes_with_effects(functions: list[ir.Function]) -> set[Node]:
    found: set[Node] = set()
    while True:
        before = len(found)
        for function in reversed(functions):
            for block in reversed(list(blocks_in(function.body))):
                found.update([node for node in block.nodes if _has_effect(node, found)])
            if any(node in found for node in function.body.nodes):
                found.add(function)
        if len(found) == before or len(functions) == 1:
            return found


def _has_effect(node: Node, found: set[Node]) -> bool:
    if isinstance(node, ir.Call):
        return node.args[0] in found or not isinstance(node.args[0], ir.Function)
    if isinstance(node, ir.Check | ir.Assign | ir.OnDevice):
        return True
    return any(inner in found for block in node.blocks for inner in block.nodes)


def _trimmed(block: Block, live: set[Node]) -> Block:
    nodes = tuple(node for node in block.nodes if node in live)
    for node in nodes:
        if isinstance(node, ir.If):
            node.then, node.otherwise = _trimmed(node.then, live), _trimmed(node.otherwise, live)
        elif isinstance(node, ir.Match):
            node.cases = tuple(_trimmed(case, live) for case in node.cases)
    return replace(block, nodes=nodes)
