"""How values are held in bytecode, and the instructions that move them between those forms.

Inside a function a tensor is only a place, and a tuple is a Python tuple of values; neither costs
anything at run time. They become objects in registers when they are handed on. Functions are
lifted: each takes its parameters, then what it captures, then one tensor of the sizes it captures.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from loopwright.compute_dag import Dim, Extent, Var
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import INDEX, ITEM_BYTES
from loopwright.graph import ir
from loopwright.graph.ir.pytree import leaves, map_leaves, pytree_of
from loopwright.graph.ir.types import TensorType, TupleType, Type
from loopwright.graph.memory.placement import Placement
from loopwright.vm import bytecode as code
from loopwright.vm.bytecode import HOST, Place, Reg
from loopwright.vm.compiler.kernel_table import KernelTable


@dataclass
class Unit:
    """What the functions of one program share."""

    table: KernelTable
    where: Placement
    captures: Mapping[ir.Function, Sequence[ir.Node | Dim]]
    typical: Callable[[Extent], int]
    states: dict[ir.State, int] = field(default_factory=dict)
    #: If so, the executor keeps constants on both sides, and moves the inputs and outputs itself.
    has_gpu: bool = False

    def __post_init__(self) -> None:
        self.functions = {function: place for place, function in enumerate(self.captures)}

    def state(self, state: ir.State) -> int:
        return self.states.setdefault(state, len(self.states))


@dataclass(frozen=True, slots=True)
class Held:
    """A tensor. If `whole`, its place is a register whose object has this very shape."""

    place: Place | ir.Constant  # a constant joins the program only when its place is asked for
    type: TensorType
    device: int = HOST
    whole: bool = False

    def viewed(self, type_: TensorType) -> Held:
        return Held(self.place, type_, self.device, self.whole and type_ == self.type)


class Assembler:
    """A value is a Held, a tuple of values, an ir.Function, or the register of a record."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.code: list[code.Instruction] = []
        self.values: dict[ir.Node, Any] = {}
        self.registers = 0
        self.temporaries: list[Reg] = []  # released after the node that is being compiled
        self.serials = itertools.count()

    def emit(self, *instructions: code.Instruction) -> None:
        self.code += instructions

    def register(self, temporary: bool = False) -> Reg:
        self.registers += 1
        made = Reg(self.registers - 1)
        self.temporaries += [made] * temporary
        return made

    def size_names(self, prefix: str) -> Iterator[Dim]:
        """Names that no user's dimension has, as those that start with "?" are the compiler's."""
        return (Dim(f"?{prefix}{serial}") for serial in self.serials)

    def scratch(self) -> Var:
        return Var("?element")

    def receive(self, node: ir.Node) -> Any:
        """A value of the node's type, in new registers that are yet to be filled."""
        types = pytree_of(node.type, lambda type_: type_)
        return map_leaves(
            lambda type_, device: self.holding(self.register(), type_, device),
            types,
            self.unit.where.of(node),
        )

    def holding(self, register: Reg, type_: Type, device: int = HOST) -> Any:
        return Held(register, type_, device, True) if isinstance(type_, TensorType) else register

    def operand(self, user: ir.Node | ir.Block, position: int = 0) -> Any:
        node = user.result if isinstance(user, ir.Block) else user.args[position]
        if isinstance(node, ir.Constant):
            device = self.unit.where.constants.get((user, position), HOST)
            held = Held(node, node.tensor_type)
            return self.moved(held, device, temporary=False) if device != HOST else held
        return node if isinstance(node, ir.Function) else self.values[node]

    def place(self, held: Held) -> Place:
        if isinstance(held.place, ir.Constant):
            return self.unit.table.constant(held.place)
        return held.place

    def shape(self, held: Held) -> tuple[Extent, ...]:
        """From the object where there is one: its type may name sizes that are not bound here."""
        if not held.whole:
            return held.type.shape
        assert isinstance(held.place, Reg)
        names = self.size_names("extent")
        extents = tuple(e if isinstance(e, int) else next(names) for e in held.type.shape)
        self.emit(*(code.Size(e, held.place, i) for i, e in enumerate(extents) if type(e) is Dim))
        return extents

    def moved(self, held: Held, device: int, temporary: bool = True) -> Held:
        """The tensor on a device; a copy unless it is there already."""
        if held.device == device:
            return held
        if self.unit.has_gpu and isinstance(held.place, ir.Constant | code.Constant):
            return Held(held.place, held.type, device)
        type_, register = TensorType(self.shape(held), held.type.dtype), self.register(temporary)
        self.emit(code.Alloc(register, type_.dtype, type_.shape, device))
        self.emit(code.Copy(register, self.place(held), type_.nbytes, device, held.device))
        return Held(register, type_, device, whole=True)

    def element(self, held: Held, position: int) -> Var:
        """One element as an int64. It alone is copied back from another device."""
        dtype = held.type.dtype
        source = offset(self.place(held), position * ITEM_BYTES[dtype])
        if held.device != HOST:
            source = self.place(self.moved(Held(source, TensorType((), dtype), held.device), HOST))
        self.emit(code.Read(self.scratch(), source, dtype))
        return self.scratch()

    def object(self, value: Any) -> Reg:
        """A register that holds the value."""
        if isinstance(value, Reg):
            return value
        if isinstance(value, Held) and value.whole:
            assert isinstance(value.place, Reg)
            return value.place
        result = self.register(temporary=True)
        if isinstance(value, Held):
            self.emit(code.View(result, self.place(value), value.type.dtype, value.type.shape))
        elif isinstance(value, ir.Function):
            self.emit(code.Pack(result, self.unit.functions[value], self.environment(value)))
        else:
            self.emit(code.Pack(result, 0, tuple([self.object(item) for item in value])))
        return result

    def objects(self, value: Any) -> tuple[Reg, ...]:
        """Tuples travel between functions as their leaves, so they are never built."""
        return tuple([self.object(leaf) for leaf in leaves(value)])

    def unpack(self, register: Reg, type_: Type, devices: Any) -> Any:
        if not isinstance(type_, TupleType):
            return self.holding(register, type_, devices)
        return self.fields(register, type_.fields, devices)

    def fields(self, record: Reg, types: Sequence[Type], devices: Sequence[Any]) -> tuple[Any, ...]:
        found = []
        for position, (type_, device) in enumerate(zip(types, devices, strict=True)):
            register = self.register(temporary=isinstance(type_, TupleType))
            self.emit(code.Field(register, record, position))
            found.append(self.unpack(register, type_, device))
        return tuple(found)

    def environment(self, function: ir.Function) -> tuple[Reg, ...]:
        """What a function captures, as the last of its arguments."""
        nodes, dims = self.captured(function)
        found = self.objects(tuple(self.values[node] for node in nodes))
        if not dims:
            return found
        sizes = self.register(temporary=True)
        self.emit(code.Alloc(sizes, INDEX, (len(dims),)), code.Write(sizes, INDEX, tuple(dims)))
        return (*found, sizes)

    def receive_environment(self, function: ir.Function) -> list[code.Instruction]:
        """Takes the registers that `environment` fills, and says how to bind the sizes."""
        nodes, dims = self.captured(function)
        self.values.update({node: self.receive(node) for node in nodes})
        sizes = self.register() if dims else Reg(0)
        return [
            code.Read(d, offset(sizes, i * ITEM_BYTES[INDEX]), INDEX) for i, d in enumerate(dims)
        ]

    def captured(self, function: ir.Function) -> tuple[list[ir.Node], list[Dim]]:
        items = self.unit.captures[function]
        nodes = [item for item in items if isinstance(item, ir.Node)]
        return nodes, [item for item in items if isinstance(item, Dim)]


def offset(place: Place, nbytes: Extent) -> Place:
    if isinstance(place, code.At):
        return offset(place.base, index.as_extent(place.offset + nbytes))
    return place if isinstance(nbytes, int) and nbytes == 0 else code.At(place, nbytes)
