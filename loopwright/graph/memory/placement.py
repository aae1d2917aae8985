"""Device placement: an operator's operands share a device, and `on_device` says which.

Placement never moves data between devices by itself, with three exceptions: a model's inputs and
outputs, which callers hold on the host; constants; and the data that decides a size or a branch.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from loopwright.errors import InputError, UnsupportedError
from loopwright.graph import ir
from loopwright.graph.ir import Block, Node
from loopwright.graph.ir.pytree import leaves, map_leaves, pytree_of
from loopwright.graph.ir.traversal import functions_of, nodes_in, users_of
from loopwright.graph.ir.types import Constructor, DataType, FunctionType, Type

HOST_NAME = "cpu"


@dataclass(eq=False)
class Domain:
    """A set of values that share a device, in a union-find forest."""

    parent: Domain | None = None
    device: str | None = None
    reason: str = ""

    def root(self) -> Domain:
        root = self
        while root.parent is not None:
            root = root.parent
        node = self
        while node.parent is not None:
            node.parent, node = root, node.parent
        return root


@dataclass(eq=False)
class _Signature:
    parameters: tuple[Any, ...]
    result: Any


@dataclass
class Placement:
    """The device of each value, as an index into `devices`. The default is 0, the host."""

    devices: list[str] = field(default_factory=lambda: [HOST_NAME])
    values: dict[Node, Any] = field(default_factory=dict)  # a pytree of devices
    constants: dict[tuple[Node | Block, int], int] = field(default_factory=dict)  # by use
    states: dict[ir.State, int] = field(default_factory=dict)
    #: Where kernels and routines run. One that is not listed runs where its results live.
    calls: dict[Node, int] = field(default_factory=dict)

    def of(self, node: Node) -> Any:
        return self.values.get(node) or pytree_of(node.type, lambda _: 0)


def place(module: ir.Module) -> Placement:
    functions = functions_of(module)
    marks = ir.OnDevice | ir.DeviceCopy
    if not any(isinstance(node, marks) for f in functions for node in nodes_in(f.body)):
        return Placement()
    return Analysis(module, functions).solve(Placement())


class Analysis:
    def __init__(self, module: ir.Module, functions: list[ir.Function]) -> None:
        self.module, self.functions, self.users = module, functions, users_of(module)
        self.domains: dict[Node, Any] = {}
        self.constants: dict[tuple[Node | Block, int], Domain] = {}
        self.shared: dict[Constructor | ir.State, Any] = {}

    def solve(self, placement: Placement) -> Placement:
        for function in self.functions:
            signature = self.domain(function)
            self.block(function.body, signature.parameters, signature.result, function)
        self.pin_boundary()
        self.settle()

        def number(domain: Any) -> int:
            name = isinstance(domain, Domain) and domain.root().device
            if name and name not in placement.devices:
                placement.devices.append(name)
            return placement.devices.index(name or HOST_NAME)

        placement.values = {node: map_leaves(number, d) for node, d in self.domains.items()}
        placement.constants = {use: number(domain) for use, domain in self.constants.items()}
        placement.states = {s: number(d) for s, d in self.shared.items() if type(s) is ir.State}
        return placement

    def settle(self) -> None:
        """Gives a device to the domains that have none, unless the host will do."""

    def fresh(self, type_: Type) -> Any:
        def leaf(inner: Type) -> Any:
            if isinstance(inner, FunctionType):
                return _Signature(
                    tuple(map(self.fresh, inner.parameters)), self.fresh(inner.result)
                )
            return None if isinstance(inner, DataType) else Domain()

        return pytree_of(type_, leaf)

    def domain(self, node: Node) -> Any:
        if node not in self.domains:
            self.domains[node] = self.fresh(node.type)
        return self.domains[node]

    def operand(self, user: Node | Block, position: int = 0) -> Any:
        node = user.result if isinstance(user, Block) else user.args[position]
        if isinstance(node, ir.Constant):
            return self.constants.setdefault((user, position), Domain())
        return self.domain(node)

    def fields(self, constructor: Constructor) -> Any:
        """All values of a data type keep each field on the same device."""
        return self.shared.setdefault(constructor, tuple(map(self.fresh, constructor.fields)))

    def block(self, block: Block, parameters: Any, result: Any, owner: Node) -> None:
        self.unify(tuple(map(self.domain, block.parameters)), parameters, owner)
        for node in block.nodes:
            self.visit(node)
        self.unify(self.operand(block), result, owner)

    def visit(self, node: Node) -> None:
        own = self.domain(node)
        args = tuple(self.operand(node, position) for position in range(len(node.args)))
        match node:
            case ir.RoutineCall() if self.only_gives_sizes(node):
                self.pin(own, HOST_NAME, "as a shape function is", node)
            case ir.KernelCall() | ir.RoutineCall() | ir.View():
                first, *others = leaves((own, args))
                for other in others:
                    self.unify(first, other, node)
            case ir.Tuple():
                self.unify(own, args, node)
            case ir.Field():
                self.unify(own, args[0][node.position], node)
            case ir.If():
                for branch in node.blocks:
                    self.block(branch, (), own, node)
            case ir.Match(args=[Node(type=DataType() as data_type)]):
                for constructor, case in zip(data_type.constructors, node.cases, strict=True):
                    self.block(case, self.fields(constructor), own, node)
            case ir.Construct():
                self.unify(args, self.fields(node.constructor), node)
            case ir.Call():
                self.unify(args[0], _Signature(args[1:], own), node)
            case ir.Fetch() | ir.Assign():
                self.unify(self.shared.setdefault(node.state, Domain()), (*args, own)[0], node)
            case ir.OnDevice():
                self.unify(own, args[0], node)
                self.pin(own, node.device, f"by on_device of {_label(node.args[0])}", node)
            case ir.DeviceCopy():
                copy = f"device_copy of {_label(node.args[0])}"
                self.pin(own, node.target, f"as the result of a {copy}", node)
                if node.source is not None:
                    self.pin(args[0], node.source, f"as the source of a {copy}", node)

    def only_gives_sizes(self, node: Node) -> bool:
        return all(
            isinstance(user, ir.Read) or (type(user) is ir.Field and self.only_gives_sizes(user))
            for user in self.users[node]
        )

    def pin_boundary(self) -> None:
        """Tensors are copied in and out, but the inside of a caller's list or tree is not."""
        main = self.module.main
        types = [node.type for node in (*main.body.parameters, main.body.result)]
        for type_ in types:
            for inner in leaves(pytree_of(type_, lambda leaf: leaf)):
                for constructor in inner.constructors if isinstance(inner, DataType) else ():
                    reason = f"as a field of {constructor}, which the model takes or returns"
                    self.pin(self.fields(constructor), HOST_NAME, reason, main)
                    types += [field for field in constructor.fields if field not in types]

    def device_named(self, device: str) -> str:
        if not re.fullmatch(r"cpu(:[0-9]{1,2})?", device):
            raise UnsupportedError(
                f"there is no device {device!r}; the host is 'cpu', and 'cpu:1' is a second CPU "
                "device with memory of its own; 'cuda' needs a CUDA target"
            )
        number = int(device[4:] or 0)
        return f"cpu:{number}" if number else HOST_NAME

    def pin(self, pytree: Any, device: str, reason: str, at: Node) -> None:
        name = self.device_named(device)
        for domain in leaves(pytree):
            if isinstance(domain, Domain):
                self.unify(domain, Domain(None, name, reason), at)

    def unify(self, left: Any, right: Any, at: Node) -> None:
        for a, b in zip(leaves(left), leaves(right), strict=True):
            if isinstance(a, _Signature):
                self.unify((a.parameters, a.result), (b.parameters, b.result), at)
            elif a is not None and (a := a.root()) is not (b := b.root()):
                if a.device and b.device and a.device != b.device:
                    raise InputError(
                        f"devices conflict at {_label(at)}: one side is on {a.device!r} "
                        f"({a.reason}) and the other on {b.device!r} ({b.reason}); "
                        "move one with device_copy"
                    )
                kept, joined = (a, b) if a.device else (b, a)
                joined.parent = kept


def _label(node: Node) -> str:
    if isinstance(node, ir.KernelCall):
        return node.name or node.kernel.name
    return node.name or f"{type(node).__name__} {node.type}"
