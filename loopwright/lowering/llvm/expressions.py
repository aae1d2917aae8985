"""Expressions as instructions. Inside a vector loop, whatever depends on its variable is a vector.

The variables of unrolled loops are Python ints here, so what depends on them alone is folded.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, reduce
from typing import TypeAlias, cast

from loopwright.compute_dag import Const, Expr, Load, Op, Sum, Var
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX, ITEM_BYTES, SIGNED, wrap
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.numerics import DOTS
from loopwright.lowering import abi
from loopwright.lowering.ir import Buffer, Store
from loopwright.lowering.llvm.arithmetic import (
    Arithmetic,
    constant_vector,
    literal,
    memory_type,
    register_type,
    suffix,
)
from loopwright.lowering.llvm.memory import Memory, Predicate
from loopwright.lowering.llvm.scopes import ScopedText
from loopwright.lowering.llvm.text import Value, element_of, i32, i64, vector_of
from loopwright.lowering.llvm.watching import Watcher

Known: TypeAlias = Value | int  # an int is a folded int64 or bool

_FOLDS: dict[str, Callable[..., int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    **{op: getattr(operator, op) for op in scalar.COMPARISONS},
}
_SMALL = 1 << 20
_split_by = lru_cache(4096)(index.split_by)


class Expressions:
    def __init__(self, text: ScopedText, context: Value) -> None:
        self.text, self.context = text, context
        self.math = Arithmetic(text)
        self.memory = Memory(self.math)
        self.watcher = Watcher(self.memory)
        self.variables: dict[Expr, Known] = {}
        self.pointers: dict[Buffer, Value] = {}
        self.registers: dict[Buffer, bool] = {}  # and whether their spare lanes may be overwritten
        # The unrolled loops, with their extents, whose iterations all make the same accesses.
        self.steady: dict[Var, int] = {}
        self.lane: Var | None = None
        self.lanes = 1
        self.predicate = Predicate()
        self._memo: dict[Expr, Known] = {}

    def value(self, e: Expr) -> Value:
        return self._typed(self.known(e), e.dtype)

    def known(self, e: Expr) -> Known:
        """Evaluate one of a statement's expressions."""
        self._memo = {}
        return self._evaluate(e)

    @contextmanager
    def under(self, predicate: Predicate) -> Iterator[None]:
        saved = self.predicate, self._memo
        self.predicate, self._memo = predicate, dict(self._memo)
        yield
        self.predicate, self._memo = saved

    def first_lanes(self, count: Value) -> Value:
        """The mask of the lanes below `count`."""
        return self._lanes_below(count, 1)

    def fail(self, message: str, values: list[Value]) -> None:
        with self.text.region():
            self.text.fail(self.context, abi.Status.SHAPE, message, values)
            self.text.ret(i32(abi.Status.SHAPE))
        self.text.may_leave()

    def _typed(self, known: Known, dtype: str) -> Value:
        return known if isinstance(known, Value) else literal(known, register_type(dtype))

    def _operand(self, e: Expr) -> Value:
        return self._typed(self._evaluate(e), e.dtype)

    def _evaluate(self, root: Expr) -> Known:
        memo, stack = self._memo, [root]
        while stack:
            node = stack[-1]
            if node in memo:
                stack.pop()
            elif not isinstance(node, Op) or self._is_lazy(node):
                memo[stack.pop()] = self._special(node)
            elif waiting := [arg for arg in node.args if arg not in memo]:
                stack += reversed(waiting)
            else:
                memo[stack.pop()] = self._operation(node, [memo[arg] for arg in node.args])
        return memo[root]

    def _is_lazy(self, node: Op) -> bool:
        """Whether the node decides for itself how its operands are evaluated."""
        if node.op in ("lt", "le"):
            return self.lane in node.vars and index.can_subtract(node)
        return node.op in ("where", "select", "checked", "watch") or node.op.startswith("across_")

    def _special(self, node: Expr) -> Known:
        if isinstance(node, Const):
            folds = node.dtype in (INDEX, "bool")
            return int(node.value) if folds else literal(node.value, register_type(node.dtype))
        if isinstance(node, Var):
            is_lane = node is self.lane
            return constant_vector("i64", range(self.lanes)) if is_lane else self.variables[node]
        if isinstance(node, Sum):
            parts, constant = self._terms(node)
            if not parts:
                return constant
            return reduce(self._add, parts + [i64(constant)] * (constant != 0))
        if isinstance(node, Load):
            return self._load(node.source, node.args[0])
        assert isinstance(node, Op)
        if node.op in ("lt", "le"):
            return self._compare_lanes(node)
        if node.op == "checked":
            return self._checked(*node.args)
        if node.op == "watch":
            value, flag = self._operand(node.args[0]), self.pointers[node.args[1].loads()[0].source]
            self.watcher.watch(value, node.dtype, self.predicate, flag)
            return value
        return self._across(node) if node.op.startswith("across_") else self._choose(node)

    def _add(self, a: Value, b: Value) -> Value:
        return self.text.binary("add", *self.math.alike(a, b))

    def _operation(self, node: Op, args: list[Known]) -> Known:
        if node.op == "product":
            return self._product(args)
        folded = [arg for arg in args if isinstance(arg, int)]
        if len(folded) == len(args) and node.op in _FOLDS:
            return int(_FOLDS[node.op](*folded))
        if folded and node.dtype == "bool" and node.op in ("and", "or", "not"):
            if node.op == "not":
                return 1 - folded[0]
            other = args[1] if isinstance(args[0], int) else args[0]
            return other if folded[0] == (node.op == "and") else folded[0]
        typed = [self._typed(arg, e.dtype) for arg, e in zip(args, node.args, strict=True)]
        if node.op.endswith("int8_pair") and self.lane is not None:
            typed[0] = self.math.widen(typed[0], self.lanes)  # the load itself can broadcast
        if node.op == "dot_i8_i8" and (word := self._as_element(node.args[1])) is not None:
            typed[1] = word
        return self.math.apply(node, typed)

    def _as_element(self, word: Expr) -> Value | None:
        """A word that all lanes share, taken from a vector of it and its three neighbours.

        AArch64's sdot can name an element of a register, so four words then cost one load.
        """
        if not isinstance(word, Load) or self.predicate != Predicate(4) or self.lane in word.vars:
            return None
        buffer, offset = word.source, word.args[0]
        terms, constant = index.terms_of(offset)
        whole = (*terms.values(), *buffer.shape[-1:])
        if not buffer.shape or not all(isinstance(n, int) and n % 4 == 0 for n in whole):
            return None
        first = self.address(buffer, offset - constant % 4)
        quad = self.memory.load(buffer, first, 4, self.predicate)
        return self.math.shuffle(quad, quad, [constant % 4] * 4)

    def _product(self, factors: list[Known]) -> Known:
        scale = wrap(reduce(operator.mul, (f for f in factors if isinstance(f, int)), 1), INDEX)
        values = sorted((f for f in factors if isinstance(f, Value)), key=self.text.depth_of)
        if not values or not scale:
            return scale
        values = [i64(scale)] * (scale != 1) + values
        return reduce(lambda a, b: self.text.binary("mul", *self.math.alike(b, a)), values)

    def _terms(self, e: Expr) -> tuple[list[Value], int]:
        """The terms of a sum, those that change least often first so that they can be hoisted."""
        terms, constant = index.terms_of(e)
        parts = []
        for term, coefficient in terms.items():
            part = self._product([coefficient, *map(self._evaluate, index.factors_of(term))])
            if isinstance(part, int):
                constant += part
            else:
                parts.append(part)
        parts.sort(key=lambda part: (part.type != "i64", self.text.depth_of(part)))
        return parts, wrap(constant, INDEX)

    def _compare_lanes(self, node: Op) -> Known:
        """A comparison that is linear in the lane is one scalar bound and a 32-bit test."""
        assert self.lane is not None
        a, b = node.args
        match _split_by(a - b - int(node.op == "le"), self.lane):
            case (Const() as stride, rest) if abs(stride.value) < _SMALL:
                return self._lanes_below(self._operand(-rest), stride.value)
        return self._operation(node, [self._evaluate(a), self._evaluate(b)])

    def _lanes_below(self, bound: Value, stride: int) -> Value:
        bound = self.math.intrinsic("smin", bound, i64(_SMALL << 10))
        bound = self.math.intrinsic("smax", bound, i64(-_SMALL << 10))
        narrow = self.math.widen(self.text.convert("trunc", bound, "i32"), self.lanes)
        steps = constant_vector("i32", [lane * stride for lane in range(self.lanes)])
        return self.text.compare("icmp slt", steps, narrow)

    def _choose(self, node: Op) -> Known:
        test, yes, no = node.args
        condition = self._evaluate(test)
        if isinstance(condition, int):
            return self._evaluate(yes if condition else no)
        if node.op == "select":
            return self.math.select(condition, self._operand(yes), self._operand(no))
        if condition.type == "i1" and not _is_light(node):
            lanes = self.lanes if self.lane in node.vars else None
            return self._branch(
                condition,
                lambda: self.math.widen(self._operand(yes), lanes),
                lambda: self.math.widen(self._operand(no), lanes),
            )
        with self.under(self.memory.restrict(self.predicate, condition)):
            first = self._operand(yes)
        if isinstance(yes, Load) and no is Const(0, no.dtype) and self._reads_zero(yes, condition):
            return first
        opposite = self.math.operate("not", "bool", condition)
        with self.under(self.memory.restrict(self.predicate, opposite)):
            return self.math.select(condition, first, self._operand(no))

    def _reads_zero(self, load: Load, condition: Value) -> bool:
        """Whether the load, made under the condition, is zero wherever that is false."""
        plain = load not in self._memo and load.source not in self.registers
        return plain and (condition.type == "i1" or self._stride(load.args[0]) is index.ONE)

    def _branch(self, condition: Value, *sides: Callable[[], Value]) -> Value:
        text, arms = self.text, []
        labels, join = (text.fresh(), text.fresh()), text.fresh()
        text.branch(condition, *labels)
        for label, side in zip(labels, sides, strict=True):
            text.start(label)
            with text.region(), self.under(self.predicate):
                value = side()
            arms.append(f"[{value.ref}, %{text.block}]")
            text.jump(join)
        text.start(join)
        return text.emit(value.type, f"phi {value.type} {', '.join(arms)}")

    def _checked(self, position: Expr, extent: Expr, value: Expr) -> Known:
        text = self.text
        at, size = self._operand(position), self._operand(extent)
        limit = self.math.intrinsic("smax", size, i64(0))
        wrong = text.compare("icmp uge", *self.math.alike(at, limit))
        if wrong.type != "i1":
            wrong = text.binary("and", wrong, self.memory.mask_of(self.predicate, self.lanes))
        elif (enabled := self.memory.any_of(self.predicate)) is not None:
            wrong = text.binary("and", wrong, enabled)
        if text.first_time(("checked", wrong)):
            with text.when(self.math.any_lane(wrong)), text.region():
                if wrong.type != "i1":
                    at = self.math.select(wrong, at, i64(0))
                    at = self.math.call("i64", f"llvm.vector.reduce.umax.{suffix(at.type)}", at)
                self.fail("index {} is out of range for an axis of size {}", [at, size])
        return self._evaluate(value)

    def _across(self, node: Op) -> Value:
        """Reduce a row of a register tile to one value."""
        row, width = node.args
        assert isinstance(row, Load) and isinstance(width, Const)
        buffer, op = row.source, node.op.removeprefix("across_")
        op = scalar.ON_BOOLS[op] if row.dtype == "bool" else op
        lanes = min(self.text.module.target.lanes(max(ITEM_BYTES[buffer.dtype], 4)), width.value)
        parts = [
            self.memory.load(
                buffer, self.address(buffer, row.args[0] + at), lanes, Predicate(lanes)
            )
            for at in range(0, width.value, lanes)
        ]
        while len(parts) > 1:
            parts.append(self.math.operate(op, row.dtype, parts.pop(0), parts.pop(0)))
        value = parts[0]
        if row.dtype not in FLOATS:
            # LLVM 22 takes the halving shuffles below for a dot product of bytes, and then drops
            # all but four of its terms. Its own intrinsic it gets right.
            sign = ("s" if row.dtype in SIGNED else "u") if op in ("min", "max") else ""
            name = f"llvm.vector.reduce.{sign}{op}.{suffix(value.type)}"
            return self.math.call(element_of(value.type), name, value)
        while (lanes := lanes // 2) > 0:
            halves = [self.math.shuffle(value, value, range(at, at + lanes)) for at in (0, lanes)]
            value = self.math.operate(op, row.dtype, *halves)
        return self.math.lane(value, 0)

    def address(self, buffer: Buffer, offset: Expr) -> Value:
        """A pointer, or a vector of them."""
        pointer, element = self.pointers[buffer], memory_type(buffer.dtype)
        if offset.reads or self.lane in offset.vars:
            pointer, constant = self._advance(pointer, element, offset)
        else:
            # The copies of an unrolled body differ in a constant only, and share all the rest.
            variables = self.variables
            unrolled = tuple([v for v in _plain_terms(offset) if isinstance(variables[v], int)])
            rest, constant, strides = _apart(offset, unrolled)
            key = (pointer, element, rest, *[variables[var] for var in rest.vars])
            if (base := self.text.recall(key)) is None:
                base = self.text.keep(key, *self._advance(pointer, element, rest))
            pointer, constant = base[0], constant + base[1]
            for var, stride in zip(unrolled, strides, strict=True):
                constant += stride * cast(int, variables[var])
        constant = wrap(constant, INDEX)
        return self._step(pointer, element, i64(constant)) if constant else pointer

    def _advance(self, pointer: Value, element: str, offset: Expr) -> tuple[Value, int]:
        """The pointer moved by all of the offset but its constant, and that constant."""
        parts, constant = self._terms(offset)
        for part in parts:
            pointer = self._step(pointer, element, part)
        return pointer, constant

    def _step(self, pointer: Value, element: str, count: Value) -> Value:
        wide = count.type != "i64" or pointer.type != "ptr"
        type_ = vector_of("ptr", self.lanes if wide else None)
        return self.text.pure(type_, f"getelementptr {element}, {pointer}, {count}")

    def _stride(self, offset: Expr) -> Expr | None:
        parts = (index.ZERO, offset) if self.lane is None else _split_by(offset, self.lane)
        return None if parts is None else parts[0]

    def _lane_addresses(self, buffer: Buffer, offset: Expr, count: int) -> list[Value]:
        """The addresses of the first lanes, each computed as a scalar."""
        lane, memo, addresses = self.lane, self._memo, []
        assert lane is not None
        self.lane = None
        for self.variables[lane] in range(count):
            self._memo = {node: value for node, value in memo.items() if lane not in node.vars}
            addresses.append(self.address(buffer, offset))
        self.lane, self._memo = lane, memo
        return addresses

    def _load(self, buffer: Buffer, offset: Expr) -> Value:
        memory, predicate, lanes = self.memory, self.predicate, self.lanes
        if buffer in self.registers:
            predicate = Predicate(lanes)
        stride = self._stride(offset)
        if stride is index.ZERO:
            return memory.load(buffer, self.address(buffer, offset), None, predicate)
        if stride is index.ONE:
            return memory.load(buffer, self._first_address(buffer, offset), lanes, predicate)

        def gather() -> Value:
            return memory.gather(
                buffer, self.math.widen(self.address(buffer, offset), lanes), predicate
            )

        if offset.reads and stride is None:
            return gather()
        if predicate.mask is None:
            return self._load_apart(buffer, offset, predicate)
        # A masked gather is slow, and only the few vectors at an edge need one.
        whole = self.math.all_lanes(memory.mask_of(predicate, lanes))
        return self._branch(
            whole, lambda: self._load_apart(buffer, offset, Predicate(lanes)), gather
        )

    def _load_apart(self, buffer: Buffer, offset: Expr, predicate: Predicate) -> Value:
        """Elements that are not neighbours, with no mask."""
        memory, lanes, stride = self.memory, self.lanes, self._stride(offset)
        if stride is Const(2) and predicate.active == lanes:
            # The second half starts early, so that it ends at the last element that is wanted.
            starts = [self._first_address(buffer, offset + at) for at in (0, lanes - 1)]
            low, high = (memory.load(buffer, start, lanes, predicate) for start in starts)
            return self.math.shuffle(
                low, high, [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)]
            )
        if predicate == Predicate(lanes) and lanes >= 4 and ITEM_BYTES[buffer.dtype] == 4:
            for var, count in self.steady.items():
                position = self.variables[var]
                assert isinstance(position, int)
                neighbours = _split_by(offset, var)
                if neighbours and neighbours[0] is index.ONE and position < count - count % 4:
                    rows = self._lane_addresses(buffer, offset - position % 4, lanes)
                    return memory.load_column(buffer, rows, position % 4)
        addresses_by_lane = self._lane_addresses(buffer, offset, predicate.active)
        elements = [memory.load(buffer, at, None, predicate) for at in addresses_by_lane]
        return self.math.from_lanes(elements, lanes)

    def _first_address(self, buffer: Buffer, offset: Expr) -> Value:
        parts = _split_by(offset, self.lane)
        assert parts is not None
        return self.address(buffer, parts[1])

    def store(self, stmt: Store) -> None:
        buffer, (offset,), predicate = stmt.buffer, stmt.indices, self.predicate
        value = self.value(stmt.value)
        if self.lane is None:
            self.memory.store(buffer, self.address(buffer, offset), value, predicate)
            return
        value, stride = self.math.widen(value, self.lanes), self._stride(offset)
        if buffer in self.registers and predicate != Predicate(self.lanes):
            if not self.registers[buffer]:
                mask = self.memory.mask_of(predicate, self.lanes)
                value = self.text.select(mask, value, self._load(buffer, offset))
            predicate = Predicate(self.lanes)
        if buffer in self.registers and _is_multiply_add(stmt.value):
            self.math.keep_in_order(value)
        if stride is index.ONE:
            self.memory.store(buffer, self._first_address(buffer, offset), value, predicate)
        elif predicate.mask is None and not offset.reads:
            self.memory.store_lanes(
                buffer, self._lane_addresses(buffer, offset, predicate.active), value
            )
        else:
            addresses = self.math.widen(self.address(buffer, offset), self.lanes)
            self.memory.store(buffer, addresses, value, predicate)


def _is_multiply_add(e: Expr) -> bool:
    if is_op(e, "add"):
        return any(is_op(term, "mul") for term in e.args)
    return is_op(e, "fma", "dot_bf16", *DOTS)


@lru_cache(4096)
def _plain_terms(e: Expr) -> tuple[Var, ...]:
    return tuple(term for term in index.terms_of(e)[0] if isinstance(term, Var))


@lru_cache(4096)
def _apart(e: Expr, variables: tuple[Var, ...]) -> tuple[Expr, int, tuple[int, ...]]:
    """A sum without its constant and these terms; its constant; and their coefficients."""
    terms, constant = index.terms_of(e)
    coefficients = tuple([terms.pop(var) for var in variables])
    return index.linear(terms, 0), constant, coefficients


@lru_cache(4096)
def _is_light(where: Op) -> bool:
    """Whether evaluating both sides costs less than a branch, which also ends value numbering."""
    nodes = {node for side in where.args[1:] for node in side.walk() if node.reads}
    loads = sum(isinstance(node, Load) for node in nodes)
    return loads <= 1 and len(nodes) <= 6 and not any(is_op(node, "checked") for node in nodes)
