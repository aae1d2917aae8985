"""Walking programs. Only the nesting of branches is recursed over, never a chain of nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from loopwright.compute_dag import Dim
from loopwright.graph.ir import nodes as ir
from loopwright.graph.ir.nodes import Block, Node
from loopwright.graph.ir.types import dims_in, dims_of

if TYPE_CHECKING:
    from loopwright.graph.ir.module import Module


def blocks_in(block: Block) -> Iterator[Block]:
    """The block and the branches inside it, but not the functions that it refers to."""
    yield block
    for node in block.nodes:
        for inner in node.blocks:
            yield from blocks_in(inner)


def nodes_in(block: Block) -> Iterator[Node]:
    return (node for inner in blocks_in(block) for node in inner.nodes)


def used_in(block: Block) -> Iterator[Node]:
    """Every use of a value, as an operand or as the result of a block."""
    for inner in blocks_in(block):
        for node in inner.nodes:
            yield from node.args
        yield inner.result


def functions_of(module: Module) -> list[ir.Function]:
    """`main` first, then every function that it reaches."""
    found, seen = [module.main], {module.main}
    for function in found:
        for node in used_in(function.body):
            if isinstance(node, ir.Function) and node not in seen:
                seen.add(node)
                found.append(node)
    return found


def users_of(module: Module) -> defaultdict[Node, list[Node | Block]]:
    """For each value, the nodes that use it and the blocks that return it, once for each use."""
    users: defaultdict[Node, list[Node | Block]] = defaultdict(list)
    for function in functions_of(module):
        for block in blocks_in(function.body):
            for node in block.nodes:
                for arg in node.args:
                    users[arg].append(node)
            users[block.result].append(block)
    return users


def whole_of(node: Node) -> Node:
    """The outermost tuple that a value was taken from, or the value itself."""
    while isinstance(node, ir.Field):
        node = node.args[0]
    return node


def dims_used(node: Node) -> list[Dim]:
    """The Dims that must be bound before the node runs."""
    if isinstance(node, ir.Apply):
        return list(node.computation.dims)
    allocates = isinstance(node, ir.KernelCall | ir.RoutineCall | ir.View)
    return dims_in([*node.exprs, *(dims_of(node.type) if allocates else ())])


def captures(module: Module) -> dict[ir.Function, list[Node | Dim]]:
    """The nodes and Dims that each function takes from outside, for itself or for its callees."""
    own: dict[ir.Function, set[Node | Dim]] = {}
    free: dict[ir.Function, dict[Node | Dim, None]] = {}
    referred: dict[ir.Function, list[ir.Function]] = {}
    for function in functions_of(module):
        blocks, nodes = list(blocks_in(function.body)), list(nodes_in(function.body))
        own[function] = {*nodes, *(p for b in blocks for p in b.parameters)}
        own[function].update(dim for node in nodes for dim in node.binds)
        values = list(dict.fromkeys(used_in(function.body)))
        referred[function] = [value for value in values if isinstance(value, ir.Function)]
        wanted: list[Node | Dim] = [value for value in values if value.home is not None]
        wanted += [dim for node in nodes for dim in dims_used(node)]
        free[function] = {item: None for item in wanted if item not in own[function]}
    changed = True
    while changed:
        changed = False
        for function, callees in reversed(referred.items()):
            before = len(free[function])
            for callee in callees:
                free[function] |= {i: None for i in free[callee] if i not in own[function]}
            changed |= len(free[function]) > before
    return {function: list(items) for function, items in free.items()}
