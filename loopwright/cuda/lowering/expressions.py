"""Expressions as NVPTX instructions. A thread is scalar, and indices are 32 bits where they fit."""

from __future__ import annotations

import math
from functools import reduce

from loopwright.compute_dag import Const, Expr, Op
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import INDEX, ITEM_BYTES, wrap
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.cuda.lowering import abi
from loopwright.lowering.ir import Buffer
from loopwright.lowering.llvm.arithmetic import Arithmetic, memory_type
from loopwright.lowering.llvm.expressions import Expressions, Known
from loopwright.lowering.llvm.scopes import ScopedText
from loopwright.lowering.llvm.text import Value, i32, i64
from loopwright.target.cuda import WARP

GLOBAL, SHARED = "ptr addrspace(1)", "ptr addrspace(3)"

_NARROW = 2**31
_SPARE = (
    f"@spare = addrspace(1) global [{abi.ALIGNMENT} x i8] zeroinitializer, align {abi.ALIGNMENT}"
)
_MAX_SPECULATED = 48  # operations on data in a side that is evaluated, chosen or not


class _Arithmetic(Arithmetic):
    def _require_half(self, dtype: str) -> None:
        """Every GPU converts float16."""

    def _extremum(self, op: str, a: Value, b: Value) -> Value:
        return self.intrinsic(f"{op}imum", a, b)


def _fits(e: Expr) -> bool:
    return not e.reads and e.lo > -_NARROW and e.hi < _NARROW


class ThreadExpressions(Expressions):
    """`context` is the status of `abi`."""

    def __init__(self, text: ScopedText, context: Value) -> None:
        super().__init__(text, context)
        self.math = _Arithmetic(text)

    def write(self, buffer: Buffer, offset: Expr, value: Value) -> None:
        self.known(index.ZERO)
        address, align = self._access(buffer, offset)
        self.text.store(self.math.to_memory(value, buffer.dtype), address, align)
        self.text.wrote(buffer)

    def _load(self, buffer: Buffer, offset: Expr) -> Value:
        address, align = self._access(buffer, offset, self.predicate.enabled)
        type_ = memory_type(buffer.dtype)
        raw = self.text.read(type_, f"load {type_}, {address}, align {align}", buffer)
        return self.math.from_memory(raw, buffer.dtype)

    def _access(
        self, buffer: Buffer, offset: Expr, enabled: Value | None = None
    ) -> tuple[Value, int]:
        """An element's address, and the alignment that its index proves.

        Neighbours differ in the last, constant step alone, which lets LLVM join them into vectors.
        A load that is not `enabled` goes somewhere harmless, so that it needs no branch.
        """
        parts, constant = self._terms(offset)
        size, item = index.as_index(buffer.nbytes), ITEM_BYTES[buffer.dtype]
        if size.hi + abs(constant) < _NARROW and not offset.reads:
            parts, constant = self._narrow_terms(offset)
        start, lanes = self.pointers[buffer], abi.ALIGNMENT // item
        pointer = self._moved(start, buffer, reduce(self._add, parts)) if parts else start
        align = item * math.gcd(lanes, constant, self._grain(offset))
        if enabled is None or (not parts and 0 <= constant * item < size.lo):
            return self._moved(pointer, buffer, i64(constant)), align
        pointer = self._moved(pointer, buffer, i64(constant - constant % lanes))
        pointer = self.text.select(enabled, pointer, self._harmless(start))
        return self._moved(pointer, buffer, i64(constant % lanes)), align

    def _moved(self, pointer: Value, buffer: Buffer, count: Value) -> Value:
        step = f"getelementptr {memory_type(buffer.dtype)}, {pointer}, {count}"
        return pointer if count.ref == "0" else self.text.pure(pointer.type, step)

    def _harmless(self, start: Value) -> Value:
        """ALIGNMENT bytes that can be read. Memory on the chip always has that many."""
        if start.type != GLOBAL:
            return start
        if _SPARE not in self.text.module.globals:
            self.text.module.globals.append(_SPARE)
        return Value(GLOBAL, "@spare")

    def _terms(self, e: Expr) -> tuple[list[Value], int]:
        parts, constant = super()._terms(e)
        return self._ordered(parts), constant

    def _ordered(self, parts: list[Value]) -> list[Value]:
        """By value rather than by name, so that stages that read one element share the load."""
        return sorted(parts, key=lambda part: (self.text.depth_of(part), len(part.ref), part.ref))

    def _grain(self, offset: Expr) -> int:
        """A divisor of each of the terms that are not constant here."""
        terms = index.terms_of(offset)[0].items()
        return math.gcd(*(c for term, c in terms if not self._is_folded(term)))

    def _is_folded(self, e: Expr) -> bool:
        return isinstance(self._evaluate(e), int)

    def _narrow_terms(self, e: Expr) -> tuple[list[Value], int]:
        """Modulo 2^32, which is exact whenever the whole sum is small."""
        terms, constant = index.terms_of(e)
        parts = []
        for term, coefficient in terms.items():
            value = self._evaluate(term)
            if isinstance(value, int):
                constant += coefficient * value
            else:
                low = self.text.convert("trunc", value, "i32")
                parts.append(self.text.binary("mul", low, i32(wrap(coefficient, "int32"))))
        return self._ordered(parts), constant

    def _narrow(self, e: Expr) -> Value:
        parts, constant = self._narrow_terms(e)
        return reduce(self._add, [*parts, i32(wrap(constant, "int32"))])

    def _operation(self, node: Op, args: list[Known]) -> Known:
        if node.op == "shuffle":
            distance = node.args[1]
            assert isinstance(distance, Const)
            return self._shuffle(self._typed(args[0], node.dtype), distance.value)
        a, b = node.args[0], node.args[-1]
        if a.dtype == INDEX and _fits(a) and _fits(b) and not all(type(x) is int for x in args):
            if node.op in ("lt", "le", "eq", "ne"):
                return self.math.operate(node.op, "int32", self._narrow(a), self._narrow(b))
            if node.op in ("floordiv", "mod") and a.lo >= 0 and b.lo > 0:
                op = "udiv" if node.op == "floordiv" else "urem"
                result = self.text.binary(op, self._narrow(a), self._narrow(b))
                return self.text.convert("zext", result, "i64")
        return super()._operation(node, args)

    def _shuffle(self, value: Value, distance: int) -> Value:
        """The value of the thread whose number differs by these bits, a word at a time."""
        text = self.text

        def exchanged(word: Value) -> Value:
            options = (i32(distance), i32(WARP - 1))
            return text.call("i32", "llvm.nvvm.shfl.sync.bfly.i32", i32(-1), word, *options)

        if value.type in ("i1", "i8", "i16"):
            return text.convert("trunc", exchanged(text.convert("zext", value, "i32")), value.type)
        if value.type in ("i32", "float"):
            moved = exchanged(self.math.retype("bitcast", value, "i32"))
        else:
            moved = self.math.by_lane(exchanged, text.convert("bitcast", value, "<2 x i32>"))
        return text.convert("bitcast", moved, value.type)

    def _choose(self, node: Op) -> Known:
        test, yes, no = node.args
        condition = self._evaluate(test)
        if isinstance(condition, int):
            return self._evaluate(yes if condition else no)
        if is_op(node, "select"):
            return self.math.select(condition, self._operand(yes), self._operand(no))
        if sum(part.reads for side in (yes, no) for part in side.walk()) > _MAX_SPECULATED:
            return self._branch(condition, lambda: self._operand(yes), lambda: self._operand(no))
        opposite = self.math.operate("not", "bool", condition)
        return self.math.select(
            condition, self._only_if(condition, yes), self._only_if(opposite, no)
        )

    def _only_if(self, condition: Value, e: Expr) -> Value:
        with self.under(self.memory.restrict(self.predicate, condition)):
            return self._operand(e)

    def _checked(self, position: Expr, extent: Expr, value: Expr) -> Known:
        """A thread that fails goes on, since the others may be waiting for it at a barrier."""
        text = self.text
        at, size = self._operand(position), self._operand(extent)
        inside = text.compare("icmp ult", at, self.math.intrinsic("smax", size, i64(0)))
        wrong = self.math.operate("not", "bool", inside)
        if self.predicate.enabled is not None:
            wrong = text.binary("and", wrong, self.predicate.enabled)
        if text.first_time(("checked", wrong)):
            with text.when(wrong), text.region():
                self._report(at, size)
        return self._only_if(inside, value)

    def _report(self, *words: Value) -> None:
        text, status = self.text, self.context
        swap = text.emit("{i64, i1}", f"cmpxchg {status}, i64 0, i64 1 monotonic monotonic")
        with text.when(text.emit("i1", f"extractvalue {swap}, 1")), text.region():
            for place, word in enumerate(words, 1):
                text.store(word, text.pure(GLOBAL, f"getelementptr i64, {status}, i64 {place}"))
