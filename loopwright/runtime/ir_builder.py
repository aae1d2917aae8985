"""An LLVM IR builder for the runtime's own native code, so that it needs no C compiler.

Every value is one 64-bit word, which may be a number or an address: `w[i]` is the i-th word at
address `w`. Integers and pointers travel in the same registers on every supported ABI, so libc is
called with words too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from loopwright.lowering import abi
from loopwright.lowering.llvm.text import FunctionText, ModuleText, Value, i64

WORD = 8  # bytes

Operand: TypeAlias = "Word | int"


def _arithmetic(op: str) -> Callable[[Word, Operand], Word]:
    def method(self: Word, other: Operand) -> Word:
        code = self.code
        if op in ("and", "or", "xor") and _is_flag(self) and _is_flag(other):
            return Word(code, code.text.binary(op, self.value, code.flag(other)))
        return Word(code, code.text.binary(op, code.number(self), code.number(other)))

    return method


def _comparison(predicate: str) -> Callable[[Word, Operand], Word]:
    def method(self: Word, other: Operand) -> Word:
        code = self.code
        operands = code.number(self), code.number(other)
        return Word(code, code.text.compare(f"icmp {predicate}", *operands))

    return method


def _is_flag(operand: Operand) -> bool:
    return isinstance(operand, Word) and operand.value.type == "i1"


class Word:
    """A signed word, or the result of a comparison. `//` and `%` round towards zero."""

    __slots__ = ("code", "value")

    def __init__(self, code: IRBuilder, value: Value) -> None:
        self.code, self.value = code, value

    __add__, __sub__, __mul__ = _arithmetic("add"), _arithmetic("sub"), _arithmetic("mul")
    __floordiv__, __mod__ = _arithmetic("sdiv"), _arithmetic("srem")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__ = _comparison("slt"), _comparison("sle")
    __gt__, __ge__ = _comparison("sgt"), _comparison("sge")
    equals, differs = _comparison("eq"), _comparison("ne")

    def __bool__(self) -> bool:
        raise TypeError("a Word is known only at run time; use IRBuilder.when")

    def __getitem__(self, slot: Operand) -> Word:
        return Word(self.code, self.code.text.load("i64", self._slot(slot)))

    def __setitem__(self, slot: Operand, value: Operand) -> None:
        self.code.text.store(self.code.number(value), self._slot(slot))

    def at(self, slot: Operand) -> Word:
        """The address of `self[slot]`."""
        return self + slot * WORD

    def read(self, bits: int, signed: bool = True) -> Word:
        """The narrower integer at this address."""
        text = self.code.text
        value = text.load(f"i{bits}", self.pointer(), align=1)
        if bits < 64:
            value = text.convert("sext" if signed else "zext", value, "i64")
        return Word(self.code, value)

    def write(self, bits: int, value: Operand) -> None:
        text, number = self.code.text, self.code.number(value)
        narrow = text.convert("trunc", number, f"i{bits}") if bits < 64 else number
        text.store(narrow, self.pointer(), align=1)

    def atomic_load(self, slot: Operand) -> Word:
        return self.code.emit(f"load atomic i64, {self._slot(slot)} seq_cst, align 8")

    def atomic(self, op: str, slot: Operand, value: Operand) -> Word:
        """Apply "add", "and", "xchg", ... to a slot; the result is what it held before."""
        operand = self.code.number(value)
        return self.code.emit(f"atomicrmw {op} {self._slot(slot)}, {operand} seq_cst")

    def compare_and_swap(self, slot: Operand, expected: Operand, value: Operand) -> Word:
        """Whether the slot held `expected`, and so now holds `value`."""
        code = self.code
        operands = f"{self._slot(slot)}, {code.number(expected)}, {code.number(value)}"
        pair = code.text.emit("{i64, i1}", f"cmpxchg {operands} seq_cst seq_cst")
        return code.emit(f"extractvalue {pair}, 1", "i1")

    def pointer(self) -> Value:
        return self.code.text.convert("inttoptr", self.value, "ptr")

    def _slot(self, slot: Operand) -> Value:
        return self.code.text.offset(self.pointer(), self.code.number(slot))


class Local:
    """A variable that can be assigned."""

    def __init__(self, code: IRBuilder, initial: Operand) -> None:
        self._code, self._cell = code, code.text.alloca("i64")
        self.set(initial)

    def get(self) -> Word:
        return Word(self._code, self._code.text.load("i64", self._cell))

    def set(self, value: Operand) -> None:
        self._code.text.store(self._code.number(value), self._cell)


class IRBuilder:
    """Builds one function from words to a word."""

    def __init__(self, module: ModuleText, name: str, parameters: int, linkage: str = "") -> None:
        self.text: FunctionText = module.define(name, "i64", ["i64"] * parameters, linkage)
        self.parameters = [Word(self, value) for value in self.text.parameters]
        self._loops: list[tuple[str, str]] = []  # where `again` and `leave` go

    def number(self, operand: Operand) -> Value:
        if isinstance(operand, int):
            return i64(int(operand))
        if _is_flag(operand):
            return self.text.convert("zext", operand.value, "i64")
        return operand.value

    def flag(self, operand: Operand) -> Value:
        word = self.word(operand)
        return word.value if _is_flag(word) else word.differs(0).value

    def word(self, operand: Operand) -> Word:
        return operand if isinstance(operand, Word) else Word(self, self.number(operand))

    def emit(self, instruction: str, type_: str = "i64") -> Word:
        return Word(self, self.text.emit(type_, instruction))

    def address_of(self, symbol: str) -> Word:
        """Of a global or a function that the module defines or declares."""
        return self.emit(f"ptrtoint ptr @{symbol} to i64")

    def array(self, count: int) -> Word:
        """Words on the machine stack."""
        return self.emit(f"ptrtoint {self.text.alloca(f'[{max(count, 1)} x i64]')} to i64")

    def select(self, condition: Operand, a: Operand, b: Operand) -> Word:
        return Word(self, self.text.select(self.flag(condition), self.number(a), self.number(b)))

    def minimum(self, a: Word, b: Operand) -> Word:
        return self.select(a < b, a, b)

    def maximum(self, a: Word, b: Operand) -> Word:
        return self.select(a > b, a, b)

    def saturating(self, op: str, a: Operand, b: Operand) -> Word:
        """ "add" or "mul", giving the nearest int64 where the result does not fit."""
        x, y = self.word(a), self.word(b)
        name = f"llvm.s{op}.with.overflow.i64"
        pair = self.text.call("{i64, i1}", name, self.number(x), self.number(y))
        overflowed = self.emit(f"extractvalue {pair}, 1", "i1")
        limit = ((x ^ y if op == "mul" else x) >> 63) ^ (2**63 - 1)
        return self.select(overflowed, limit, self.emit(f"extractvalue {pair}, 0"))

    def call(self, callee: str | Word, *arguments: Operand) -> Word:
        """Call a symbol or an address. Mask the result with `as_int` if it is a C int."""
        target = callee if isinstance(callee, str) else callee.pointer()
        return Word(self, self.text.call("i64", target, *map(self.number, arguments)))

    def now(self) -> Word:
        """Monotonic time in nanoseconds."""
        moment = self.array(2)
        self.call("clock_gettime", 6 if "apple" in self.text.module.target.triple else 1, moment)
        return moment[0] * 10**9 + moment[1]

    def fail(self, context: Word, status: abi.Status, message: str, *values: Operand) -> None:
        self.text.fail(context.pointer(), status, message, [self.number(v) for v in values])

    def ret(self, value: Operand = 0) -> None:
        self.text.ret(self.number(value))

    def return_if(self, condition: Operand, value: Operand = 0) -> None:
        with self.when(condition):
            self.ret(value)

    def when(self, condition: Operand) -> AbstractContextManager[None]:
        return self.text.when(self.flag(condition))

    @contextmanager
    def each(self, begin: Operand, end: Operand) -> Iterator[Word]:
        with self.text.loop(self.number(begin), self.number(end)) as loop:
            self._loops.append((loop.latch, loop.after))
            yield Word(self, loop.counter)
            self._loops.pop()

    @contextmanager
    def forever(self) -> Iterator[None]:
        top, after = self.text.fresh(), self.text.fresh()
        self.text.start(top)
        self._loops.append((top, after))
        yield
        self._loops.pop()
        self.text.jump(top)
        self.text.start(after)

    def again(self) -> None:
        """`continue`."""
        self.text.jump(self._loops[-1][0])

    def leave_if(self, condition: Operand) -> None:
        """`break`."""
        with self.when(condition):
            self.text.jump(self._loops[-1][1])


def as_int(result: Word) -> Word:
    """A C int leaves the upper half of its register undefined."""
    return result & 0xFFFFFFFF
