"""A small typed emitter of LLVM IR as text, which is 30 times quicker than `llvmlite.ir`.

Registers and labels are numbered, and strings are escaped, so no user's name reaches the text.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from loopwright.errors import InternalError
from loopwright.lowering import abi
from loopwright.target import Target

Lines: TypeAlias = list["str | Lines"]


class Value(NamedTuple):
    type: str
    ref: str

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"


def i64(value: int) -> Value:
    return Value("i64", str(value))


def i32(value: int) -> Value:
    return Value("i32", str(value))


NULL = Value("ptr", "null")


def lanes_of(type_: str) -> int | None:
    return int(type_[1 : type_.index(" ")]) if type_[0] == "<" else None


def element_of(type_: str) -> str:
    return type_[type_.rindex(" ") + 1 : -1] if type_[0] == "<" else type_


def vector_of(element: str, lanes: int | None) -> str:
    return element if lanes is None else f"<{lanes} x {element}>"


class ModuleText:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.globals: list[str] = []
        self.functions: list[FunctionText] = []
        self._declarations: dict[str, str] = {}
        self._strings: dict[str, Value] = {}
        self.flat_code: Counter[Hashable] = Counter()  # instructions in unrolled and vector loops

    def define(
        self, name: str, result: str, parameters: Sequence[str], linkage: str = ""
    ) -> FunctionText:
        """A parameter is a type, perhaps followed by attributes: "ptr noalias"."""
        if not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
            raise InternalError(f"{name!r} is not a plain symbol")
        self.functions.append(FunctionText(self, name, result, parameters, linkage))
        return self.functions[-1]

    def declare(self, name: str, result: str, parameters: Sequence[str]) -> None:
        """Ignored if the module also defines the name."""
        if name not in self._declarations:
            self._declarations[name] = f"declare {result} @{name}({', '.join(parameters)})"

    def string(self, text: str) -> Value:
        """The address of a NUL-terminated UTF-8 constant."""
        if text not in self._strings:
            data = text.replace("\0", " ").encode(errors="replace") + b"\0"
            name = f"@.text{len(self._strings)}"
            escaped = "".join(f"\\{byte:02X}" for byte in data)
            self.globals.append(f'{name} = private constant [{len(data)} x i8] c"{escaped}"')
            self._strings[text] = Value("ptr", name)
        return self._strings[text]

    def render(self) -> str:
        target, defined = self.target, {function.name for function in self.functions}
        return "\n".join(
            [
                f'target triple = "{target.triple}"',
                *self.globals,
                *(text for name, text in self._declarations.items() if name not in defined),
                *(function.render() for function in self.functions),
                f"attributes #0 = {{ {self._attributes()} }}\n",
            ]
        )

    def _attributes(self) -> str:
        target, bits = self.target, self.target.vector_bytes * 8
        features = ",".join(f"+{feature}" for feature in target.features)
        return (
            f'nounwind "target-features"="{features}" '
            f'"tune-cpu"="{target.cpu if target.cpu != "armv8-a" else "generic"}" '
            f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        )


class FunctionText:
    def __init__(
        self, module: ModuleText, name: str, result: str, parameters: Sequence[str], linkage: str
    ) -> None:
        self.module, self.name, self.result = module, name, result
        self.parameters = [Value(p.split()[0], f"%p{i}") for i, p in enumerate(parameters)]
        listed = ", ".join(f"{p} %p{i}" for i, p in enumerate(parameters))
        self._header = f"define {linkage} {result} @{name}({listed}) #0 {{\nentry:"
        self._allocas: Lines = []
        self._all: Lines = [self._allocas]
        self.lines = self._all  # where instructions go
        self.block = "entry"  # the label of the current block
        self.terminated = False
        self.size = 0  # about how many machine instructions it has
        self._count = 0

    @property
    def address(self) -> Value:
        return Value("ptr", f"@{self.name}")

    def fresh(self, prefix: str = "b") -> str:
        """A new label, or with the prefix "%v", a new register."""
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, type_: str, instruction: str) -> Value:
        ref = self.fresh("%v")
        self.do(f"{ref} = {instruction}")
        return Value(type_, ref)

    def pure(self, type_: str, instruction: str) -> Value:
        """An instruction that has no effect but its value, and cannot trap."""
        return self.emit(type_, instruction)

    def do(self, instruction: str) -> None:
        if self.terminated:
            self.start(self.fresh())  # unreachable, but the text must still be well formed
        self.lines.append(f"  {instruction}")
        self.size += 1

    def reserve(self) -> Lines:
        """A place in the current block that can be filled later."""
        if self.terminated:
            self.start(self.fresh())
        gap: Lines = []
        self.lines.append(gap)
        return gap

    def alloca(self, type_: str, align: int = 8) -> Value:
        pointer = Value("ptr", self.fresh("%v"))
        self._allocas.append(f"  {pointer.ref} = alloca {type_}, align {align}")
        return pointer

    def variable(self, initial: Value) -> Value:
        """A place for one value, which holds `initial` when the function starts."""
        pointer = self.alloca(initial.type)
        self._allocas.append(f"  store {initial}, {pointer}, align 8")
        return pointer

    def binary(self, op: str, a: Value, b: Value) -> Value:
        return self.pure(a.type, f"{op} {a}, {b.ref}")

    def compare(self, op: str, a: Value, b: Value) -> Value:
        """`op` is an instruction with its predicate: "icmp slt"."""
        return self.pure(vector_of("i1", lanes_of(a.type)), f"{op} {a}, {b.ref}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.pure(a.type, f"select {condition}, {a}, {b}")

    def convert(self, op: str, value: Value, type_: str) -> Value:
        return self.pure(type_, f"{op} {value} to {type_}")

    def offset(self, pointer: Value, count: Value | int, element: str = "i64") -> Value:
        step = i64(count) if isinstance(count, int) else count
        if step.ref == "0":
            return pointer
        return self.pure("ptr", f"getelementptr {element}, {pointer}, {step}")

    def load(self, type_: str, pointer: Value, align: int = 8) -> Value:
        return self.emit(type_, f"load {type_}, {pointer}, align {align}")

    def store(self, value: Value, pointer: Value, align: int = 8) -> None:
        self.do(f"store {value}, {pointer}, align {align}")

    def call(self, result: str, callee: str | Value, *args: Value) -> Value:
        """Call a function pointer, or a symbol, which is declared from these arguments."""
        if isinstance(callee, str):
            self.module.declare(callee, result, [arg.type for arg in args])
        name = f"@{callee}" if isinstance(callee, str) else callee.ref
        text = f"call {result} {name}({', '.join(map(str, args))})"
        if result != "void":
            return self.emit(result, text)
        self.do(text)
        return Value("void", "")

    def start(self, label: str) -> None:
        """Begin a block, falling through from the current one if that is still open."""
        if not self.terminated:
            self.jump(label)
        self.lines.append(f"{label}:")
        self.block, self.terminated = label, False

    def end(self, terminator: str) -> None:
        self.do(terminator)
        self.terminated = True

    def jump(self, label: str) -> None:
        self.end(f"br label %{label}")

    def branch(self, condition: Value, yes: str, no: str) -> None:
        self.end(f"br {condition}, label %{yes}, label %{no}")

    def ret(self, value: Value | None = None) -> None:
        self.end(f"ret {value or 'void'}")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self.fresh(), self.fresh()
        self.branch(condition, inside, after)
        self.start(inside)
        yield
        self.start(after)

    @contextmanager
    def loop(self, begin: Value, end: Value) -> Iterator[CountedLoop]:
        """`for index in range(begin, end)`, tested at the bottom after one test on entry."""
        before, top, latch, after = (self.fresh() for _ in range(4))
        self.branch(self.compare("icmp slt", begin, end), before, after)
        self.start(before)
        preheader = self.reserve()
        self.start(top)
        following = self.fresh("%v")
        counter = self.emit("i64", f"phi i64 [{begin.ref}, %{before}], [{following}, %{latch}]")
        yield CountedLoop(counter, preheader, latch, after)
        self.start(latch)
        self.do(f"{following} = add nsw {counter}, 1")
        self.branch(self.emit("i1", f"icmp slt i64 {following}, {end.ref}"), top, after)
        self.start(after)

    def fail(
        self, context: Value, status: abi.Status, message: str, values: Sequence[Value] = ()
    ) -> None:
        """Record an error in the call's context, unless one is there already."""
        slot = self.offset(context, abi.STATUS)
        swap = f"cmpxchg {slot}, i64 0, i64 {status.value} acq_rel acquire"
        with self.when(self.emit("i1", f"extractvalue {self.emit('{i64, i1}', swap)}, 1")):
            self.store(self.module.string(message), self.offset(context, abi.MESSAGE))
            for place, value in enumerate(values[: abi.MAX_VALUES]):
                self.store(value, self.offset(context, abi.VALUES + place))

    def render(self) -> str:
        flat = [self._header]
        stack = [iter(self._all)]
        while stack:
            for line in stack[-1]:
                if isinstance(line, list):
                    stack.append(iter(line))
                    break
                flat.append(line)
            else:
                stack.pop()
        return "\n".join([*flat, "}" if self.terminated else "  unreachable\n}"])


class CountedLoop(NamedTuple):
    counter: Value
    preheader: Lines  # runs once, if the loop runs at all
    latch: str  # where `continue` goes
    after: str  # where `break` goes
