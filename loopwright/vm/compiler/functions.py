"""One function's bytecode: allocation, kernel calls, branches, and loops made from tail calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from loopwright.compute_dag.expr import scalar
from loopwright.compute_dag.expr.dtypes import INDEX, INTEGER_RANGE
from loopwright.errors import InternalError
from loopwright.graph import ir
from loopwright.graph.ir.pytree import leaves, map_leaves
from loopwright.graph.ir.types import TensorType
from loopwright.graph.memory.plan import Arena, plan_block
from loopwright.graph.memory.storage import Storage, lifetimes_of, update_of
from loopwright.vm import bytecode as code
from loopwright.vm.bytecode import HOST, Place, Reg
from loopwright.vm.compiler.values import Assembler, Held, Unit, offset

_LARGEST = INTEGER_RANGE[INDEX][1]
_START = 0  # the label to which a function's tail calls of itself jump


class FunctionCompiler(Assembler):
    def __init__(self, unit: Unit, function: ir.Function) -> None:
        super().__init__(unit)
        self.function = function
        self.lifetimes = lifetimes_of(function, unit.captures, unit.where)
        self.owners: dict[Storage | Arena, Reg] = {}
        self.parameters: tuple[Reg, ...] = ()
        self.labels = _START

    def run(self) -> code.Function:
        body = self.function.body
        if self.unit.functions[self.function] == 0:
            count = self._enter_main(body)
            self.block(body, self._leave_main)
        else:
            self.parameters = self.objects(tuple(self.define(p) for p in body.parameters))
            self.emit(*self.receive_environment(self.function), code.Label(_START))
            count = self.registers
            self.block(body, None)
        return code.Function(self.function.name, count, self.registers, tuple(self.code))

    def _enter_main(self, body: ir.Block) -> int:
        registers = [self.register() for _ in body.parameters]
        for node, register in zip(body.parameters, registers, strict=True):
            devices = self.unit.where.of(node)
            given = devices if self.unit.has_gpu else map_leaves(lambda _: HOST, devices)
            value = self.unpack(register, node.type, given)
            self.define(node, map_leaves(self._on_device, value, devices))
        return len(registers)

    def _leave_main(self, value: Any) -> None:
        if not self.unit.has_gpu:
            value = map_leaves(lambda leaf: self._on_device(leaf, HOST), value)
        outputs = value if isinstance(value, tuple) else (value,)
        self.emit(code.Return(tuple([self.object(output) for output in outputs])))

    def _on_device(self, value: Any, device: int) -> Any:
        return self.moved(value, device, temporary=False) if isinstance(value, Held) else value

    def define(self, node: ir.Node, value: Any = None) -> Any:
        """Gives a node a value in registers of its own, which are released when it dies."""
        self.values[node] = value = self.receive(node) if value is None else value
        storages = leaves(self.lifetimes.values[node])
        self.owners.update(zip(storages, self.objects(value), strict=True))
        return value

    def label(self) -> int:
        self.labels += 1
        return self.labels

    def block(self, block: ir.Block, deliver: Callable[[Any], None] | None) -> None:
        """Hands the result to `deliver`; without one, the block ends its function."""
        nodes = self.lifetimes.order[block]
        arenas = plan_block(self.lifetimes, block, self.unit.typical, self.size_names("offset"))
        born: defaultdict[int, list[Arena]] = defaultdict(list)
        dying: defaultdict[int, list[Storage | Arena]] = defaultdict(list)
        for arena in arenas:
            born[arena.born].append(arena)
            dying[arena.dies].append(arena)
        for storage in self.lifetimes.storages[block]:
            dying[storage.dies].append(storage)
        tail = _tail_of(block, nodes) if deliver is None else None
        self._release(dying[-1])
        for position, node in enumerate(nodes):
            for arena in born.get(position, ()):
                self._open(arena)
            if node is tail:
                self._tail(node)
                self.temporaries = []
                return
            self.visit(node)
            self._release(dying.get(position, []))
        result = self.operand(block)
        if deliver is None:
            self.emit(code.Return(self.objects(result)))
        else:
            deliver(result)
        if isinstance(self.code[-1], code.Return):
            self.temporaries = []
        else:
            self._release(dying[len(nodes)])

    def _open(self, arena: Arena) -> None:
        self.owners[arena] = register = self.register()
        self.emit(*(code.Let(dim, value) for dim, value in arena.offsets))
        self.emit(code.Alloc(register, "uint8", (arena.nbytes,), arena.device, arena=True))

    def _release(self, dead: list[Storage | Arena]) -> None:
        registers = [self.owners.pop(item) for item in dead if item in self.owners]
        if registers := registers + self.temporaries:
            self.emit(code.Drop(tuple(registers)))
        self.temporaries = []

    def visit(self, node: ir.Node) -> None:
        if isinstance(node, ir.KernelCall):
            return self._kernel(node)
        args = [self.operand(node, position) for position in range(len(node.args))]
        match node:
            case ir.Check():
                self.emit(code.Guard(node.condition, node.message, node.values))
            case ir.Define():
                self.emit(code.Let(node.dim, node.value))
            case ir.Measure() if args[0].whole:
                self.emit(code.Size(node.dim, args[0].place, node.axis))
            case ir.Measure():
                self.emit(code.Let(node.dim, args[0].type.shape[node.axis]))
            case ir.Read():
                self._read(node, args[0])
            case ir.Tuple():
                self.values[node] = tuple(args)
            case ir.Field():
                self.values[node] = args[0][node.position]
            case ir.View():
                self.values[node] = args[0].viewed(node.tensor_type)
            case ir.OnDevice():
                self.values[node] = args[0]
            case ir.RoutineCall():
                self._routine(node, args)
            case ir.DeviceCopy():
                self._copy(self._allocate(node), args[0])
            case ir.If() | ir.Match():
                results = self.objects(self.define(node))
                self._branch(node, lambda value: self.emit(code.Move(results, self.objects(value))))
            case ir.Call():
                callee, arguments = self._call(args)
                self.emit(code.Call(self.objects(self.define(node)), callee, arguments))
            case ir.Construct():
                fields = tuple([self.object(arg) for arg in args])
                self.emit(code.Pack(self.define(node), node.constructor.tag, fields))
            case ir.Fetch():
                self.emit(code.LoadState(self.define(node).place, self.unit.state(node.state)))
            case ir.Assign():
                if self.lifetimes.in_place.get(node.args[0]) is not node.state:
                    self.emit(code.StoreState(self.unit.state(node.state), self.object(args[0])))
            case _:
                raise InternalError(f"{node!r} is left in a graph that is being compiled")
        if isinstance(node, ir.Check | ir.Assign):
            self.values[node] = ()
        return None

    def _read(self, node: ir.Read, source: Held) -> None:
        element = self.element(source, node.position)
        if source.type.dtype == "uint64":
            value = scalar.where(element < 0, _LARGEST, element) if node.sign > 0 else element * 0
        else:  # the most negative number has no opposite
            signed = element if node.sign > 0 else -scalar.apply("max", element, -_LARGEST)
            value = scalar.apply("max", signed, 0)
        self.emit(code.Let(node.dim, value))

    def _allocate(self, node: ir.Node) -> Any:
        """Memory for each result: its planned place in an arena, or an object of its own."""

        def leaf(storage: Storage) -> Held:
            type_ = storage.type
            assert isinstance(type_, TensorType)
            if storage.offset is not None:
                arena, start = storage.offset
                return Held(offset(self.owners[arena], start), type_, storage.device)
            self.owners[storage] = register = self.register()
            self.emit(code.Alloc(register, type_.dtype, type_.shape, storage.device))
            return Held(register, type_, storage.device, whole=True)

        self.values[node] = map_leaves(leaf, self.lifetimes.values[node])
        return self.values[node]

    def _copy(self, target: Held, source: Held) -> None:
        places = self.place(target), self.place(source)
        self.emit(code.Copy(*places, target.type.nbytes, target.device, source.device))

    def _kernel(self, node: ir.KernelCall) -> None:
        homes = list(leaves(self._allocate(node)))
        table, (device, results) = self.unit.table, self._where_it_runs(node, homes)
        kernel = table.kernel(node.kernel, device)
        buffers: list[Place | None] = [
            None if position in kernel.unused else self._input(node, position, device)
            for position in range(len(node.args))
        ]
        inputs = zip(node.args, node.kernel.dag.inputs, strict=True)
        constants = [arg for arg, tensor in inputs if tensor.constant and type(arg) is ir.Constant]
        for constant in table.prepared(kernel, constants):
            array = table.constants[constant.number]
            held = Held(constant, TensorType(array.shape, array.dtype))
            buffers.append(self.place(self.moved(held, device)))
        buffers += map(self.place, results)
        self.emit(code.Invoke(kernel.place, tuple(buffers), node.sizes))
        self._send_home(homes, results)

    def _where_it_runs(self, node: ir.Node, homes: list[Held]) -> tuple[int, list[Held]]:
        """A call's device, and memory there for each result: its home, if that is there too."""
        device, results = self.unit.where.calls.get(node, homes[0].device), []
        for held in homes:
            if held.device != device:
                register = self.register(temporary=True)
                self.emit(code.Alloc(register, held.type.dtype, held.type.shape, device))
                held = Held(register, held.type, device, whole=True)
            results.append(held)
        return device, results

    def _send_home(self, homes: list[Held], results: list[Held]) -> None:
        for home, result in zip(homes, results, strict=True):
            if home is not result:
                self._copy(home, result)

    def _input(self, node: ir.Node, position: int, device: int) -> Place:
        arg = node.args[position]
        held = Held(arg, arg.tensor_type) if isinstance(arg, ir.Constant) else self.values[arg]
        return self.place(self.moved(held, device))

    def _routine(self, node: ir.RoutineCall, args: list[Held]) -> None:
        update = update_of(node)
        if node not in self.lifetimes.in_place:
            result = self._allocate(node)
        elif (state := self.lifetimes.in_place[node]) is None:
            result = self.values[node] = args[0].viewed(node.tensor_type)
        else:  # the fetched value must go first, or the state would be copied to preserve it
            self._release([self.lifetimes.values[node.args[0]]])
            result = self.define(node)
            self.emit(code.LoadState(result.place, self.unit.state(state), writable=True))
        homes = list(leaves(result))
        device, results = self._where_it_runs(node, homes)
        if update is not None and node not in self.lifetimes.in_place:
            self._copy(results[0], args[0])
        buffers: list[Place | None] = [None] * (update is not None)
        buffers += [self.place(self.moved(arg, device)) for arg in args[len(buffers) :]]
        buffers += map(self.place, results)
        kernel = self.unit.table.routine(update or node.routine, device)
        self.emit(code.Invoke(kernel.place, tuple(buffers), node.sizes))
        self._send_home(homes, results)

    def _call(self, args: list[Any]) -> tuple[int | Reg, tuple[Reg, ...]]:
        callee, arguments = args[0], self.objects(tuple(args[1:]))
        if isinstance(callee, ir.Function):
            return self.unit.functions[callee], arguments + self.environment(callee)
        return callee, arguments

    def _tail(self, node: ir.Node) -> None:
        if not isinstance(node, ir.Call):
            self._branch(node, None)
            return
        args = [self.operand(node, position) for position in range(len(node.args))]
        if args[0] is not self.function:
            self.emit(code.TailCall(*self._call(args)))
            return
        sources = self.objects(tuple(args[1:]))
        self.emit(code.Move(self.parameters, sources))
        kept = {*self.parameters}
        if stale := [r for r in (*self.owners.values(), *self.temporaries) if r not in kept]:
            self.emit(code.Drop(tuple(dict.fromkeys(stale))))
        self.emit(code.Jump(_START))

    def _branch(self, node: ir.Node, deliver: Callable[[Any], None] | None) -> None:
        labels, end = [self.label() for _ in node.blocks], self.label()
        if isinstance(node, ir.If):
            self.emit(code.Jump(labels[1], ~node.condition))
        else:
            subject, tag = self.operand(node), self.scratch()
            self.emit(code.Tag(tag, subject))
            self.emit(*(code.Jump(label, tag == case) for case, label in enumerate(labels) if case))
        outer = self.owners
        for label, block in zip(labels, node.blocks, strict=True):
            self.owners = dict(outer)
            if label != labels[0]:
                self.emit(code.Label(label))
            if block.parameters:
                types = [parameter.type for parameter in block.parameters]
                fields = self.fields(subject, types, [*map(self.unit.where.of, block.parameters)])
                for parameter, value in zip(block.parameters, fields, strict=True):
                    self.define(parameter, value)
            self.block(block, deliver)
            if deliver is not None and label != labels[-1]:
                self.emit(code.Jump(end))
        self.owners = outer
        if deliver is not None:
            self.emit(code.Label(end))


def _tail_of(block: ir.Block, nodes: list[ir.Node]) -> ir.Node | None:
    """The call or branch that gives the block's result, if nothing is left to do after it."""
    for node in reversed(nodes):
        if not isinstance(node, ir.Field | ir.Measure | ir.Define):
            jumps = isinstance(node, ir.Call | ir.If | ir.Match)
            return node if jumps and node is block.result else None
    return None
