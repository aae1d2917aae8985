"""From bytecode to object code. See `control` for pieces, and `layout` for the entry points."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

from loopwright.compute_dag import Extent, Var
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES, SIGNED
from loopwright.errors import InternalError
from loopwright.lowering import abi
from loopwright.lowering.llvm import codegen
from loopwright.lowering.llvm.text import ModuleText
from loopwright.runtime.ir_builder import IRBuilder, Operand, Word
from loopwright.target import Target
from loopwright.vm import bytecode as bc
from loopwright.vm.native import control
from loopwright.vm.native import layout as at
from loopwright.vm.native.heap import emit_heap, retain
from loopwright.vm.native.sizes import Sizes
from loopwright.vm.program import Program

# LLVM's time grows faster than a function's length, so no piece is longer than this.
_PIECE_LENGTH = 48


def host_code(program: Program) -> tuple[bytes, ...]:
    """The objects that, with those of the kernels, define `layout.ENTRY_POINTS`."""
    code = codegen.object_code(program_text(program), program.target, optimize=False)
    return _support_code(program.target), code


@cache
def _support_code(target: Target) -> bytes:
    return codegen.object_code(support_text(target), target)


def support_text(target: Target) -> str:
    module = ModuleText(target)
    emit_heap(module)
    control.emit_control(module)
    return module.render()


def program_text(program: Program) -> str:
    module = ModuleText(program.target)
    rows, profile_row = [], 0
    for place, function in enumerate(program.functions):
        translation = _Function(module, program, function, f"lw_function{place}", profile_row)
        profile_row = translation.profile_row
        rows.append(
            f"i64 ptrtoint (ptr @{translation.piece_name(0)} to i64), "
            f"i64 {function.registers}, i64 {translation.frame_words}"
        )
    table = f"[{len(rows) * control.ROW_WORDS} x i64] [{', '.join(rows)}]"
    module.globals.append(f"@lw_functions = internal constant {table}")
    _emit_entry_points(module, program)
    return module.render()


def _emit_entry_points(module: ModuleText, program: Program) -> None:
    returns = [i for f in program.functions for i in f.code if isinstance(i, bc.Return)]
    results = max([len(program.outputs), *(len(i.values) for i in returns)])
    code = IRBuilder(module, at.OPEN, 4)
    code.ret(code.call("lw_new_session", *code.parameters, len(program.states), results))
    code = IRBuilder(module, at.START, 2)
    session, inputs = code.parameters
    code.call(at.FINISH, session)
    main = code.address_of("lw_functions")
    session[at.NEXT_PIECE] = code.call("lw_push", session, main, len(program.inputs), inputs, 0, 0)
    code.ret(code.call(at.RESUME, session))


def _cuts(instructions: Sequence[bc.Instruction]) -> Iterator[int]:
    """Where pieces begin: at labels, after calls, and often enough in straight-line code."""
    last = 0
    yield 0
    for place in range(1, len(instructions)):
        follows_exit = isinstance(instructions[place - 1], bc.Call | bc.TailCall | bc.Return)
        if (
            follows_exit
            or isinstance(instructions[place], bc.Label)
            or place - last >= _PIECE_LENGTH
        ):
            yield (last := place)


class _Function:
    """Emits the pieces of one function, and lays out its frame."""

    def __init__(
        self,
        module: ModuleText,
        program: Program,
        function: bc.Function,
        name: str,
        profile_row: int,
    ) -> None:
        self.module, self.program, self.function, self._name = module, program, function, name
        self.profile_row = profile_row  # where that of the next Invoke begins
        code = function.code
        self.labels = {i.number: place for place, i in enumerate(code) if isinstance(i, bc.Label)}
        assigned = (i.var for i in code if isinstance(i, bc.Let | bc.Size | bc.Read | bc.Tag))
        first = at.BODY + function.registers
        self._slots = {var: first + place for place, var in enumerate(dict.fromkeys(assigned))}
        self.frame_words = first + len(self._slots)
        last = code[-1] if code else None
        is_jump = isinstance(last, bc.Jump) and last.when is None
        if not (is_jump or isinstance(last, bc.Return | bc.TailCall)):
            raise InternalError(f"control runs off the end of {function.name}")
        cuts = list(_cuts(code))
        for begin, end in zip(cuts, [*cuts[1:], len(code)], strict=True):
            _Piece(self, begin, end)

    def piece_name(self, begin: int) -> str:
        return f"{self._name}.{begin}"

    def slot(self, variable: Var | bc.Reg) -> int:
        if isinstance(variable, bc.Reg):
            if 0 <= variable.number < self.function.registers:
                return at.BODY + variable.number
        elif variable in self._slots:
            return self._slots[variable]
        raise InternalError(f"{self.function.name} uses {variable}, which it does not have")


class _Piece:
    """Straight-line code with exits. After an error it returns 0, and leaves the frames as they
    are for `lw_finish`."""

    def __init__(self, function: _Function, begin: int, end: int) -> None:
        self._function, self._program, self._end = function, function.program, end
        self._code = code = IRBuilder(function.module, function.piece_name(begin), 2, "internal")
        self._session, self._frame = code.parameters
        self._sizes = Sizes(code, lambda var: self._frame[function.slot(var)])
        self._addresses: dict[bc.Reg | bc.Constant, Word] = {}
        instructions = function.function.code
        if begin and isinstance(call := instructions[begin - 1], bc.Call):
            self._receive(call.results)
        for instruction in instructions[begin:end]:
            self._translate(instruction)
        if not code.text.terminated:
            code.ret(self._piece(end))

    def _translate(self, instruction: bc.Instruction) -> None:
        code, session, size = self._code, self._session, self._sizes
        match instruction:
            case bc.Let(var, value):
                self._let(var, size(value))
            case bc.Size(var, tensor, axis):
                self._let(var, self._get(tensor)[at.SHAPE + axis])
            case bc.Tag(var, record):
                self._let(var, self._get(record)[at.TAG])
            case bc.Read(var, source, dtype):
                word = self._address(source).read(8 * ITEM_BYTES[dtype], dtype in SIGNED)
                self._let(var, word.differs(0) if dtype == "bool" else word)
            case bc.Write():
                self._write(instruction)
            case bc.Guard(condition, message, values):
                shown = [size(value) for value in values]
                with code.when(size(condition).equals(0)):
                    code.fail(session, abi.Status.SHAPE, message, *shown)
                    code.ret()
            case bc.Alloc(result, dtype, shape, _, arena):
                tag = at.ARENA if arena else at.OWNED
                self._set(result, self._make("lw_tensor", *self._form(dtype, shape), tag))
            case bc.View(result, source, dtype, shape):
                base = source.base if isinstance(source, bc.At) else source
                memory = self._get(base) if isinstance(base, bc.Reg) else 0, self._address(source)
                self._set(result, self._make("lw_view", *self._form(dtype, shape), *memory))
            case bc.Copy(target, source, nbytes):
                code.call("memmove", self._address(target), self._address(source), size(nbytes))
            case bc.Invoke():
                self._invoke(instruction)
            case bc.Pack(result, tag, fields):
                self._set(result, self._make("lw_record", tag, *self._objects(fields)))
            case bc.Field(result, record, place):
                self._set(result, retain(self._get(record)[at.BODY + place]))
            case bc.Move(results, sources):
                items = [retain(self._get(source)) for source in sources]
                for result, item in zip(results, items, strict=True):
                    self._set(result, item)
            case bc.Drop(registers):
                for register in registers:
                    self._set(register, 0)
            case bc.LoadState():
                self._load_state(instruction)
            case bc.StoreState(state, tensor):
                self._store_state(state, self._get(tensor))
            case _:
                self._transfer(instruction)

    def _transfer(self, instruction: bc.Instruction) -> None:
        code, session = self._code, self._session
        match instruction:
            case bc.Label():
                pass
            case bc.Jump(label, when):
                with code.when(self._sizes(1 if when is None else when)):
                    code.ret(self._piece(self._function.labels[label]))
            case bc.Call(_, callee, arguments):
                back = self._piece(self._end)
                code.ret(code.call("lw_push", session, *self._callee(callee, arguments), back))
            case bc.TailCall(callee, arguments):
                code.ret(code.call("lw_replace", session, *self._callee(callee, arguments)))
            case bc.Return(values):
                results = session[at.RESULTS]
                for place, value in enumerate(values):
                    results[place] = retain(self._get(value))
                code.ret(code.call("lw_pop", session))
            case _:
                raise InternalError(f"{instruction!r} is not an instruction")

    def _piece(self, begin: int) -> Operand:
        if begin == len(self._function.function.code):
            return 0  # never reached: the last instruction has left already
        return self._code.address_of(self._function.piece_name(begin))

    def _get(self, register: bc.Reg) -> Word:
        return self._frame[self._function.slot(register)]

    def _set(self, register: bc.Reg, item: Operand) -> None:
        self._addresses.pop(register, None)
        slot = self._frame.at(self._function.slot(register))
        self._code.call("lw_assign", self._session, slot, item)

    def _let(self, var: Var, value: Word) -> None:
        self._frame[self._function.slot(var)] = value
        self._sizes.assigned(var)

    def _make(self, routine: str, *arguments: Operand) -> Word:
        item = self._code.call(routine, self._session, *arguments)
        self._code.return_if(item.equals(0))
        return item

    def _address(self, place: bc.Place) -> Word:
        if isinstance(place, bc.At):
            return self._address(place.base) + self._sizes(place.offset)
        if place not in self._addresses:
            self._addresses[place] = (
                self._get(place)[at.DATA]
                if isinstance(place, bc.Reg)
                else self._session[at.CONSTANTS][place.number]
            )
        return self._addresses[place]

    def _table(self, words: Sequence[Operand], spare: int = 0) -> Word:
        table = self._code.array(len(words) + spare)
        for place, word in enumerate(words):
            table[place] = word
        return table

    def _form(self, dtype: str, shape: Sequence[Extent]) -> tuple[int, int, Word]:
        return ITEM_BYTES[dtype], len(shape), self._table([self._sizes(e) for e in shape])

    def _objects(self, registers: Sequence[bc.Reg]) -> tuple[int, Word]:
        return len(registers), self._table([self._get(register) for register in registers])

    def _callee(self, callee: int | bc.Reg, arguments: Sequence[bc.Reg]) -> list[Operand]:
        closure = self._get(callee) if isinstance(callee, bc.Reg) else 0
        place = closure[at.TAG] if isinstance(closure, Word) else callee
        assert not isinstance(place, bc.Reg)
        row = self._code.address_of("lw_functions").at(place * control.ROW_WORDS)
        return [row, *self._objects(arguments), closure]

    def _receive(self, registers: Sequence[bc.Reg]) -> None:
        results = self._session[at.RESULTS]
        for place, register in enumerate(registers):
            self._set(register, results[place])
            results[place] = 0

    def _write(self, write: bc.Write) -> None:
        target, width = self._address(write.target), ITEM_BYTES[write.dtype]
        for place, value in enumerate(map(self._sizes, write.values)):
            element = value.differs(0) if write.dtype == "bool" else value
            (target + place * width).write(8 * width, element)

    def _invoke(self, invoke: bc.Invoke) -> None:
        code, native = self._code, self._program.kernels[invoke.kernel].machine_code
        sizes = [self._sizes(size) for size in invoke.sizes]
        words = [0 if place is None else self._address(place) for place in invoke.buffers]
        own = Sizes(code, dict[Var, Word](zip(native.dims, sizes, strict=True)).__getitem__)
        workspace = own(native.shared_workspace)
        if native.thread_workspace != 0:
            each = code.saturating("mul", own(native.thread_workspace), self._session[abi.THREADS])
            workspace = code.saturating("add", workspace, each)
        code.text.module.declare(native.symbol, "i32", ["ptr", "ptr"])
        entry, table = code.address_of(native.symbol), self._table([*words, *sizes], spare=1)
        row = self._function.profile_row
        self._function.profile_row += at.SIZES + len(sizes)
        arguments = entry, table, len(words) + len(sizes), workspace, row, len(sizes)
        code.return_if(code.call("lw_invoke", self._session, *arguments))

    def _load_state(self, load: bc.LoadState) -> None:
        code, state = self._code, self._program.states[load.state]
        slot = self._session[at.STATES].at(load.state)
        form = self._form(state.dtype, self._program.constants[state.initial].shape)
        initial = self._address(bc.Constant(state.initial))
        self._set(load.result, 0)  # it may hold this very tensor, which would force a copy
        with code.when(slot[0].equals(0)):
            slot[0] = self._make("lw_duplicate", *form, initial)
        if load.writable:
            with code.when(slot[0][at.REFS] > 1):
                self._store_copy(load.state, slot[0])
        self._set(load.result, retain(slot[0]))

    def _store_state(self, state: int, tensor: Word) -> None:
        code, is_owned = self._code, tensor[at.TAG].equals(at.OWNED)
        with code.when(is_owned):
            slot = self._session[at.STATES].at(state)
            code.call("lw_assign", self._session, slot, retain(tensor))
        with code.when(is_owned.equals(0)):
            self._store_copy(state, tensor)

    def _store_copy(self, place: int, tensor: Word) -> None:
        state = self._program.states[place]
        form = ITEM_BYTES[state.dtype], self._program.constants[state.initial].ndim
        copy = self._make("lw_duplicate", *form, tensor.at(at.SHAPE), tensor[at.DATA])
        self._code.call("lw_assign", self._session, self._session[at.STATES].at(place), copy)
