"""Scalar operations as instructions, on scalars and vectors alike. None of them can trap."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache

from loopwright.compute_dag import Const, Expr, Op
from loopwright.compute_dag.expr import dtypes
from loopwright.compute_dag.expr.dtypes import FLOATS, SIGNED
from loopwright.errors import InternalError, UnsupportedError
from loopwright.lowering.llvm.scopes import ScopedText
from loopwright.lowering.llvm.text import Value, element_of, i64, lanes_of, vector_of

_FLOAT_TYPES = {"float16": "half", "float32": "float", "float64": "double"}
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_FLOAT_INTRINSICS = {"abs": "fabs", "fma": "fmuladd"} | {
    op: op for op in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")
}
_PAIRS = {"dot_i16": "i16", "dot_bf16": "bfloat"}  # the other dot products take four bytes
_PMADDWD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
_PMADDUBSW = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}


@cache
def memory_type(dtype: str) -> str:
    return _FLOAT_TYPES.get(dtype) or f"i{8 * dtypes.ITEM_BYTES[dtype]}"


@cache
def register_type(dtype: str) -> str:
    return {"bool": "i1", "float16": "float"}.get(dtype) or memory_type(dtype)


@cache
def suffix(type_: str) -> str:
    """How a type is spelled in the name of an intrinsic."""
    element, lanes = element_of(type_), lanes_of(type_)
    name = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return name if lanes is None else f"v{lanes}{name}"


def literal(value: float, type_: str) -> Value:
    element = element_of(type_)
    if element in ("float", "double"):
        text = "0x" + struct.pack(">d", value).hex().upper()
    else:
        text = str(int(value) if element == "i1" else dtypes.wrap(int(value), f"int{element[1:]}"))
    return Value(type_, text if element == type_ else f"splat ({element} {text})")


def constant_vector(element: str, values: Sequence[int]) -> Value:
    return Value(
        vector_of(element, len(values)), f"<{', '.join(f'{element} {v}' for v in values)}>"
    )


@cache
def _first_lane(lanes: int) -> Value:
    return constant_vector("i32", [0] * lanes)


class Arithmetic:
    def __init__(self, text: ScopedText) -> None:
        self.text = text
        self.target = text.module.target

    def call(self, result: str, name: str, *args: Value) -> Value:
        """A call with no side effects."""
        self.text.module.declare(name, result, [arg.type for arg in args])
        return self.text.pure(result, f"call {result} @{name}({', '.join(map(str, args))})")

    def intrinsic(self, name: str, *args: Value) -> Value:
        return self.call(args[0].type, f"llvm.{name}.{suffix(args[0].type)}", *args)

    def widen(self, value: Value, lanes: int | None) -> Value:
        if lanes is None or value.type[0] == "<":
            return value
        type_ = vector_of(value.type, lanes)
        if value.ref[0] != "%":
            return Value(type_, f"splat ({value})")
        first = self.text.pure(type_, f"insertelement {type_} poison, {value}, i64 0")
        return self.text.pure(type_, f"shufflevector {first}, {first}, {_first_lane(lanes)}")

    def alike(self, *values: Value) -> list[Value]:
        """All as vectors, if any is one."""
        for value in values:
            if value.type[0] == "<":
                lanes = lanes_of(value.type)
                return [self.widen(other, lanes) for other in values]
        return list(values)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        type_ = vector_of(element_of(a.type), len(picks))
        return self.text.pure(type_, f"shufflevector {a}, {b}, {constant_vector('i32', picks)}")

    def lane(self, value: Value, place: int) -> Value:
        if value.type[0] != "<":
            return value
        return self.text.pure(element_of(value.type), f"extractelement {value}, i64 {place}")

    def from_lanes(self, values: Sequence[Value], lanes: int) -> Value:
        type_ = vector_of(values[0].type, lanes)
        result = Value(type_, "zeroinitializer")
        for place, value in enumerate(values):
            result = self.text.pure(type_, f"insertelement {result}, {value}, i64 {place}")
        return result

    def by_lane(self, function: Callable[..., Value], *args: Value) -> Value:
        lanes = lanes_of(args[0].type)
        if lanes is None:
            return function(*args)
        results = [function(*(self.lane(arg, place) for arg in args)) for place in range(lanes)]
        return self.from_lanes(results, lanes)

    def any_lane(self, mask: Value) -> Value:
        if mask.type == "i1":
            return mask
        return self.call("i1", f"llvm.vector.reduce.or.{suffix(mask.type)}", mask)

    def all_lanes(self, mask: Value) -> Value:
        return self.call("i1", f"llvm.vector.reduce.and.{suffix(mask.type)}", mask)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        if condition.type == "i1":
            return self.text.select(condition, *self.alike(a, b))
        return self.text.select(*self.alike(condition, a, b))

    def retype(self, op: str, value: Value, element: str) -> Value:
        type_ = vector_of(element, lanes_of(value.type))
        return value if value.type == type_ else self.text.convert(op, value, type_)

    def to_memory(self, value: Value, dtype: str) -> Value:
        self._require_half(dtype)
        return self.retype("zext" if dtype == "bool" else "fptrunc", value, memory_type(dtype))

    def from_memory(self, value: Value, dtype: str) -> Value:
        if dtype == "float16" and not self._has_half:
            return self._decode_half(value)
        if dtype == "bool":
            return self.text.compare("icmp ne", value, literal(0, value.type))
        return self.retype("fpext", value, register_type(dtype))

    @property
    def _has_half(self) -> bool:
        return not {"f16c", "neon"}.isdisjoint(self.target.features)

    def _decode_half(self, value: Value) -> Value:
        """float16 as float32 with integer instructions, so that any CPU reads narrow weights."""
        text = self.text
        bits = self.retype("sext", self.retype("bitcast", value, "i16"), "i32")

        def integer(op: str, a: Value, b: int) -> Value:
            return text.binary(op, a, literal(b, a.type))

        moved = integer("shl", integer("and", bits, 0x7FFF), 13)
        small = self.retype("bitcast", moved, "float")  # the value, with an exponent 112 too low
        finite = self.retype(
            "bitcast", text.binary("fmul", small, literal(2.0**112, small.type)), "i32"
        )
        special = text.compare("icmp uge", moved, literal(0x7C00 << 13, moved.type))
        magnitude = text.select(special, integer("or", moved, 0x7F800000), finite)
        signed = text.binary("or", magnitude, integer("and", bits, 1 << 31))
        return self.retype("bitcast", signed, "float")

    def _require_half(self, dtype: str) -> None:
        if dtype == "float16" and not self._has_half:
            raise UnsupportedError(
                f"float16 needs the F16C instructions, which {self.target} lacks"
            )

    def cast(self, value: Value, old: str, new: str) -> Value:
        element = register_type(new)
        if new == "bool":
            test = "fcmp une" if old in FLOATS else "icmp ne"
            return self.text.compare(test, value, literal(0, value.type))
        if new == "float16":
            return self.from_memory(self.to_memory(self.cast(value, old, "float32"), new), new)
        if new in FLOATS:
            widen = "fpext" if new == "float64" else "fptrunc"
            op = widen if old in FLOATS else "sitofp" if old in SIGNED else "uitofp"
            return self.retype(op, value, element)
        if old in FLOATS:
            # Out of range, the result is arbitrary but fixed; narrow types wrap, as in NumPy.
            via = "int32" if dtypes.ITEM_BYTES[new] < 4 else "int64" if new == "uint32" else new
            whole = self.retype("fptosi" if via in SIGNED else "fptoui", value, register_type(via))
            return self.retype("trunc", self.text.pure(whole.type, f"freeze {whole}"), element)
        if old != "bool" and dtypes.ITEM_BYTES[new] < dtypes.ITEM_BYTES[old]:
            return self.retype("trunc", value, element)
        return self.retype("sext" if old in SIGNED else "zext", value, element)

    def apply(self, node: Op, args: list[Value]) -> Value:
        op, dtype = node.op, node.args[0].dtype
        if op == "cast":
            return self.cast(args[0], dtype, node.dtype)
        if op == "bitcast":
            bits = self.retype("bitcast", self.to_memory(args[0], dtype), memory_type(node.dtype))
            return self.from_memory(bits, node.dtype)
        if op in ("widen_int8_pair", "widen_uint8_pair"):
            return self._widen_pair(args[0], signed=op == "widen_int8_pair")
        args = self.alike(*args)
        if op.startswith("dot_"):
            return self._dot(op, *args)
        if op in ("floordiv", "mod", "truncdiv", "fmod") and dtype not in FLOATS:
            return self._divide(op, node.args[0], node.args[1], *args)
        if op in ("min", "max") and dtype in FLOATS:
            for known, other in ((0, 1), (1, 0)):
                if isinstance(bound := node.args[known], Const) and bound.value == bound.value:
                    test = "fcmp ogt" if op == "max" else "fcmp olt"
                    wins = self.text.compare(test, args[known], args[other])
                    return self.text.select(wins, args[known], args[other])
        return self.operate(op, dtype, *args)

    def operate(self, op: str, dtype: str, *args: Value) -> Value:
        return (
            self._on_floats(op, *args) if dtype in FLOATS else self._on_integers(op, dtype, *args)
        )

    def _on_floats(self, op: str, *args: Value) -> Value:
        text, a, b = self.text, args[0], args[-1]
        if op in _FLOAT_OPS:
            return text.binary(_FLOAT_OPS[op], a, b)
        if op in _FLOAT_TESTS:
            return text.compare(f"fcmp {_FLOAT_TESTS[op]}", a, b)
        if op in _FLOAT_INTRINSICS:
            return self.intrinsic(_FLOAT_INTRINSICS[op], *args)
        if op == "neg":
            return text.pure(a.type, f"fneg {a}")
        if op in ("min", "max"):
            return self._extremum(op, a, b)
        element = element_of(a.type)
        name = op + "f" * (element == "float")  # the rest have the names of C's functions
        return self.by_lane(lambda *lanes: self.call(element, name, *lanes), *args)

    def _extremum(self, op: str, a: Value, b: Value) -> Value:
        """NaN if either is NaN."""
        if self.target.architecture == "aarch64":
            return self.intrinsic(f"{op}imum", a, b)
        text = self.text
        picked = text.select(text.compare("fcmp ogt" if op == "max" else "fcmp olt", b, a), b, a)
        # That keeps a NaN in `a`. One in `b` sets every bit, which is cheaper than a blend.
        bits = "i32" if element_of(a.type) == "float" else "i64"
        invalid = self.retype("sext", text.compare("fcmp uno", b, b), bits)
        merged = text.binary("or", self.retype("bitcast", picked, bits), invalid)
        return self.retype("bitcast", merged, element_of(a.type))

    def _on_integers(self, op: str, dtype: str, *args: Value) -> Value:
        text, a, b = self.text, args[0], args[-1]
        sign = "s" if dtype in SIGNED else "u"
        match op:
            case "add" | "sub" | "mul" | "and" | "or" | "xor":
                return text.binary(op, a, b)
            case "lt" | "le" | "eq" | "ne":
                return text.compare(f"icmp {sign * (op[0] == 'l')}{op}", a, b)
            case "min" | "max":
                return self.intrinsic(sign + op, a, b)
            case "neg":
                return text.binary("sub", literal(0, a.type), a)
            case "not":
                return text.binary("xor", a, literal(1 if dtype == "bool" else -1, a.type))
            case "abs":
                return self.intrinsic("abs", a, Value("i1", "false"))
            case "shl" | "shr":
                last = literal(8 * dtypes.ITEM_BYTES[dtype] - 1, a.type)
                if op == "shr" and sign == "s":
                    return text.binary("ashr", a, self.intrinsic("umin", b, last))
                moved = text.binary("shl" if op == "shl" else "lshr", a, b)
                return text.select(text.compare("icmp ule", b, last), moved, literal(0, a.type))
            case "pow":
                wide = [self.cast(arg, dtype, "int64") for arg in args]
                power = self.by_lane(lambda x, y: self._power(x, y, sign == "s"), *wide)
                return self.cast(power, "int64", dtype)
        raise InternalError(f"no instruction for {op} on {dtype}")

    def _divide(self, op: str, top: Expr, bottom: Expr, a: Value, b: Value) -> Value:
        """Division by 0 gives 0, and the one overflow, MIN / -1, wraps."""
        text, zero, one = self.text, literal(0, a.type), literal(1, a.type)
        quotient, floors = op.endswith("div"), op in ("floordiv", "mod")
        if (
            floors
            and isinstance(bottom, Const)
            and bottom.value > 0
            and bottom.value.bit_count() == 1
        ):
            if not quotient:
                return text.binary("and", a, literal(bottom.value - 1, a.type))
            shift = "ashr" if top.dtype in SIGNED else "lshr"
            return text.binary(shift, a, literal(bottom.value.bit_length() - 1, a.type))
        is_zero = text.compare("icmp eq", b, zero)
        safe = b if bottom.lo > 0 else text.select(is_zero, one, b)
        if top.lo >= 0 and bottom.lo >= 0:
            # Inactive lanes and skipped iterations may break these bounds, but cannot trap here.
            result = text.binary("udiv" if quotient else "urem", a, self._nonzero(bottom, safe))
        else:
            flips = text.compare("icmp eq", b, literal(-1, a.type))
            safe = self._nonzero(bottom, text.select(flips, one, safe))
            whole = text.select(flips, text.binary("sub", zero, a), text.binary("sdiv", a, safe))
            left = text.binary("srem", a, safe)
            result = whole if quotient else left
            if floors:
                opposed = text.compare("icmp slt", text.binary("xor", left, b), zero)
                inexact = text.binary("and", opposed, text.compare("icmp ne", left, zero))
                moved = text.binary("sub", whole, one) if quotient else text.binary("add", left, b)
                result = text.select(inexact, moved, result)
        return result if bottom.lo > 0 else text.select(is_zero, zero, result)

    def _nonzero(self, bottom: Expr, value: Value) -> Value:
        return (
            value
            if isinstance(bottom, Const)
            else self.intrinsic("umax", value, literal(1, value.type))
        )

    def _power(self, base: Value, exponent: Value, signed: bool) -> Value:
        module, text = self.text.module, self.text
        if not any(function.name == "power" for function in module.functions):
            helper = module.define("power", "i64", ["i64", "i64"], "internal")
            cells = result, square = helper.alloca("i64"), helper.alloca("i64")
            helper.store(i64(1), result)
            helper.store(helper.parameters[0], square)
            with helper.loop(i64(0), i64(64)) as loop:
                so_far, factor = (helper.load("i64", cell) for cell in cells)
                bit = helper.binary("lshr", helper.parameters[1], loop.counter)
                used = helper.select(helper.convert("trunc", bit, "i1"), factor, i64(1))
                helper.store(helper.binary("mul", so_far, used), result)
                helper.store(helper.binary("mul", factor, factor), square)
            helper.ret(helper.load("i64", result))
        power = self.call("i64", "power", base, exponent)
        if not signed:
            return power
        # A negative exponent gives a fraction, which truncates to 0 unless the base is 1 or -1.
        unit = text.compare("icmp eq", self.operate("abs", "int64", base), i64(1))
        whole = text.binary("or", unit, text.compare("icmp sge", exponent, i64(0)))
        return text.select(whole, power, i64(0))

    def keep_in_order(self, value: Value) -> None:
        """Have a vector computed here: after the loads before it, and before those that follow.

        The emitter orders a register tile's terms so that they fit the registers. LLVM's schedulers
        would load many operands ahead and spill them, but move nothing across empty assembly.
        """
        if element_of(value.type) in ("float", "i32", "double"):
            bits = (lanes_of(value.type) or 1) * (64 if "double" in value.type else 32)
            if 128 <= bits <= 8 * self.target.vector_bytes:
                register = "w" if self.target.architecture == "aarch64" else "v"
                self.text.do(f'call void asm sideeffect "", "{register}"({value}) nounwind')

    def _widen_pair(self, pair: Value, signed: bool) -> Value:
        """The two bytes of an int16, as the two halves of an int32."""
        lanes = lanes_of(pair.type)
        parts = self.text.convert("bitcast", pair, vector_of("i8", 2 * (lanes or 1)))
        halves = self.retype("sext" if signed else "zext", parts, "i16")
        return self.text.convert("bitcast", halves, vector_of("i32", lanes))

    def _dot(self, op: str, a: Value, b: Value, total: Value) -> Value:
        """`expand_math` leaves only the dot products that the target has an instruction for."""
        lanes = lanes_of(a.type)
        if lanes is None or lanes < 4:
            wide = [
                self.from_lanes([self.lane(v, i) for i in range(lanes or 1)], 4)
                for v in (a, b, total)
            ]
            result = self._dot(op, *wide)
            return (
                self.lane(result, 0)
                if lanes is None
                else self.shuffle(result, result, range(lanes))
            )
        parts = vector_of(_PAIRS[op], 2 * lanes) if op in _PAIRS else vector_of("i8", 4 * lanes)
        left, right = (self.text.convert("bitcast", value, parts) for value in (a, b))
        bits = 32 * lanes
        if self.target.architecture == "aarch64":
            name = "sdot" if op == "dot_i8_i8" else "udot"
            return self.call(a.type, f"llvm.aarch64.neon.{name}.v4i32.v16i8", total, left, right)
        if op == "dot_bf16":
            name = f"llvm.x86.avx512bf16.dpbf16ps.{bits}"
            return self.call(total.type, name, total, left, right)
        if op == "dot_u8_i8":
            return self.call(a.type, f"llvm.x86.avx512.vpdpbusd.{bits}", total, left, right)
        if op == "dot_pairs":  # two int16 sums in each word
            halves = vector_of("i16", 2 * lanes)
            pairs = self.call(halves, f"llvm.x86.{_PMADDUBSW[bits]}", left, right)
            pairs = self.text.binary("add", self.text.convert("bitcast", total, halves), pairs)
            total = self.text.convert("bitcast", pairs, a.type)
        else:
            products = self.call(a.type, f"llvm.x86.{_PMADDWD[bits]}", left, right)
            total = self.text.binary("add", total, products)
        # Empty assembly hides the sum. LLVM would regroup an unrolled loop's integer additions into
        # trees, whose partial sums push the register tile onto the stack.
        return self.text.pure(a.type, f'call {a.type} asm "", "=v,0"({total}) nounwind readnone')
