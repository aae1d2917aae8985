"""Which values share memory, how long each piece is needed, and what can be updated in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from loopwright.compute_dag import Dim, Extent
from loopwright.errors import InternalError
from loopwright.graph import ir
from loopwright.graph.ir import Block, Node
from loopwright.graph.ir.pytree import leaves, map_leaves, pytree_of
from loopwright.graph.ir.traversal import dims_used
from loopwright.graph.ir.types import TensorType, Type
from loopwright.graph.memory.placement import Placement
from loopwright.graph.ops.caches import APPEND
from loopwright.graph.ops.routines.defining import copying
from loopwright.lowering import ir as loop_ir

_MAKERS = ir.KernelCall | ir.RoutineCall | ir.DeviceCopy


@dataclass(eq=False)
class Storage:
    """The memory of a tensor and its views, or a value of another type.

    Positions count the nodes of the block that it belongs to; a parameter is born at -1.
    """

    type: Type
    block: Block | None  # None for what a function captures, which it never releases
    born: int
    device: int
    made: bool  # whether this function allocates it
    dies: int = -1
    escapes: bool = False  # whether a call, a record, a state or a block's result may keep it
    offset: tuple[Any, Extent] | None = None  # set by the memory plan: an arena and a place in it


@dataclass
class Lifetimes:
    order: dict[Block, list[Node]] = field(default_factory=dict)
    values: dict[Node, Any] = field(default_factory=dict)  # a pytree of Storage; None for constants
    storages: dict[Block, list[Storage]] = field(default_factory=dict)
    #: Updates that write over their first operand: a dead tensor, a cache, or a state's memory.
    in_place: dict[Node, ir.State | None] = field(default_factory=dict)


def lifetimes_of(
    function: ir.Function, captures: Mapping[ir.Function, Sequence[Node | Dim]], where: Placement
) -> Lifetimes:
    analysis = _Analysis(captures, where)
    for node in captures[function]:
        if isinstance(node, Node):
            analysis.define(node, None)
    analysis.block(function.body)
    found = analysis.found
    for block, nodes in found.order.items():
        _update_in_place(found, block, nodes, where)
    return found


def sizes_first(block: Block) -> list[Node]:
    """The block's nodes, with each size bound and checked as soon as it can be.

    A call then fails before it does any work, and one arena can serve many kernels.
    """
    ranks: dict[Node | Dim, int] = {}
    for position, node in enumerate(block.nodes):
        fixed = isinstance(node, ir.Read) and isinstance(node.args[0].tensor_type.size, int)
        rank = position
        if fixed or isinstance(node, ir.Check | ir.Define | ir.Measure | ir.Field):
            needed: list[Any] = [*node.args, *dims_used(node)]
            rank = max((ranks.get(item, -1) for item in needed), default=-1)
        ranks.update(dict.fromkeys((node, *node.binds), rank))
    return sorted(block.nodes, key=ranks.__getitem__)


class _Analysis:
    def __init__(
        self, captures: Mapping[ir.Function, Sequence[Node | Dim]], where: Placement
    ) -> None:
        self.captures, self.where = captures, where
        self.found = Lifetimes()
        self.now: dict[Block | None, int] = {None: -1}

    def define(self, node: Node, block: Block | None) -> None:
        def leaf(type_: Type, device: int) -> Storage:
            made = block is not None and isinstance(node, _MAKERS)
            storage = Storage(type_, block, self.now[block], device, made, self.now[block])
            if block is not None:
                self.found.storages[block].append(storage)
            return storage

        types = pytree_of(node.type, lambda type_: type_)
        self.found.values[node] = map_leaves(leaf, types, self.where.of(node))

    def use(self, node: Node, escapes: bool) -> None:
        for storage in leaves(self.value(node)):
            if isinstance(storage, ir.Function):
                for captured in self.captures[storage]:
                    if isinstance(captured, Node):
                        self.use(captured, escapes=True)
            elif storage is not None:
                storage.dies = self.now[storage.block]
                storage.escapes |= escapes

    def value(self, node: Node) -> Any:
        return node if isinstance(node, ir.Function) else self.found.values.get(node)

    def block(self, block: Block) -> None:
        self.found.order[block], self.found.storages[block] = sizes_first(block), []
        self.now[block] = -1
        for parameter in block.parameters:
            self.define(parameter, block)
        for position, node in enumerate(self.found.order[block]):
            self.now[block] = position
            self.visit(node, block)
        self.now[block] = len(block.nodes)
        self.use(block.result, escapes=True)

    def visit(self, node: Node, block: Block) -> None:
        values = self.found.values
        if isinstance(node, ir.Tuple):
            values[node] = tuple(map(self.value, node.args))
        elif isinstance(node, ir.Field):
            values[node] = values[node.args[0]][node.position]
        elif isinstance(node, ir.View | ir.OnDevice):
            values[node] = self.value(node.args[0])
        else:
            for arg in node.args:
                self.use(arg, escapes=isinstance(node, ir.Call | ir.Construct | ir.Assign))
            for inner in node.blocks:
                self.block(inner)
            self.define(node, block)


def update_of(node: Node) -> loop_ir.Function | None:
    """A routine without its opening copy of operand 0 to its result; None if it has none."""
    if not isinstance(node, ir.RoutineCall) or not isinstance(node.type, TensorType):
        return None
    routine = node.routine
    source, target = routine.buffers[0], routine.buffers[-1]
    if source.shape != target.shape or routine.body[:1] != (copying(source, target),):
        return None
    rest = routine.body[1:]
    exprs = [e for stmt in loop_ir.walk(rest) for e in loop_ir.exprs_of(stmt)]
    if any(read.source is source for e in exprs for read in e.loads()):
        return None
    return replace(routine, body=rest)


def _update_in_place(found: Lifetimes, block: Block, nodes: list[Node], where: Placement) -> None:
    merged: dict[Storage, Storage] = {}
    for position, node in enumerate(nodes):
        if update_of(node) is None:
            continue
        operands: list[Any] = [found.values.get(arg) for arg in node.args]
        old, *others = (merged.get(storage, storage) for storage in operands)
        new = found.values[node]
        if isinstance(node, ir.RoutineCall) and node.routine.name == APPEND:
            if not isinstance(node.args[0], ir.Parameter) or new.escapes:
                raise InternalError(f"{node!r} cannot append to its cache in place")
            found.in_place[node] = None
            old.dies, merged[new] = max(old.dies, new.dies), old
            continue
        if old is None or old.block is not block or old.dies > position or old in others:
            continue
        if not old.device == new.device == where.calls.get(node, new.device):
            continue
        if old.made and not old.escapes:
            found.in_place[node] = None
            old.dies, old.escapes, merged[new] = new.dies, new.escapes, old
        elif (state := _state_updated(nodes, old.born, position)) is not None:
            found.in_place[node], new.made = state, False
    if merged:
        found.storages[block] = [s for s in found.storages[block] if s not in merged]
        for node, pytree in found.values.items():
            found.values[node] = map_leaves(lambda storage: merged.get(storage, storage), pytree)


def _state_updated(nodes: list[Node], fetched: int, updated: int) -> ir.State | None:
    """The state, if the nodes fetch it, update that value, and assign the result at once."""
    fetch, after = nodes[fetched], nodes[updated + 1 : updated + 2]
    if fetched < 0 or not isinstance(fetch, ir.Fetch) or nodes[updated].args[0] is not fetch:
        return None
    if any(isinstance(n, ir.Assign | ir.Call) or n.blocks for n in nodes[fetched:updated]):
        return None
    match after:
        case [ir.Assign(state=fetch.state, args=[value])] if value is nodes[updated]:
            return fetch.state
    return None
