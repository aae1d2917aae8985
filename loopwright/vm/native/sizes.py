"""Size expressions as native code, with the meanings that `compute_dag.numerics` gives them.

Every value is a word: an integer extended to 64 bits, a condition as 0 or 1, and a float (which a
scale factor can bring into a size) as the bits of a double.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable
from functools import reduce

from loopwright.compute_dag import Const, Expr, Extent, Op, Sum, Var
from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX, ITEM_BYTES, SIGNED, wrap
from loopwright.errors import UnsupportedError
from loopwright.lowering.llvm.text import Value
from loopwright.runtime.ir_builder import IRBuilder, Operand, Word

_WRAPPING: dict[str, Callable[[Word, Operand], Word]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "eq": Word.equals,
    "ne": Word.differs,
}
_FLOAT_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_FLOAT_INTRINSICS = {"abs": "fabs"} | {op: op for op in ("floor", "ceil", "trunc", "rint", "sqrt")}
_SMALLEST, _LARGEST = -(2**63), 2**63 - 1


class Sizes:
    """Evaluates expressions in straight-line code, each shared operand once."""

    def __init__(self, code: IRBuilder, variable: Callable[[Var], Word]) -> None:
        self._code, self._variable = code, variable
        self._known: dict[Expr, Word] = {}

    def assigned(self, var: Var) -> None:
        if var in self._known:
            self._known = {e: word for e, word in self._known.items() if var not in e.vars}

    def __call__(self, e: Extent) -> Word:
        if not isinstance(e, Expr):
            return self._code.word(max(_SMALLEST, min(int(e), _LARGEST)))
        known = self._known
        if e not in known:
            for node in e.walk():
                if node not in known:
                    known[node] = self._node(node, [known[arg] for arg in node.args])
        return known[e]

    def _node(self, node: Expr, args: list[Word]) -> Word:
        code = self._code
        if isinstance(node, Const):
            if node.dtype in FLOATS:
                return code.word(struct.unpack("q", struct.pack("d", node.value))[0])
            return code.word(wrap(int(node.value), INDEX))
        if isinstance(node, Var):
            return self._variable(node)
        if isinstance(node, Sum):
            pairs = zip(args, node.coefficients, strict=True)
            terms = [a if c == 1 else self._combine("mul", node, a, c) for a, c in pairs]
            # The constant comes last: it may be huge, as the end of a slice is.
            terms += [code.word(node.constant)] * bool(node.constant)
            return reduce(lambda a, b: self._combine("add", node, a, b), terms)
        if not isinstance(node, Op):
            raise _unsupported(node)
        if node.op == "product":
            return reduce(lambda a, b: self._combine("mul", node, a, b), args)
        if node.op == "where":
            return code.select(*args)
        if node.op == "cast":
            return _cast(code, args[0], node.args[0].dtype, node.dtype)
        if node.args[0].dtype in FLOATS:
            return _float_op(code, node, args)
        result = _integer_op(code, node, args)
        return result if node.dtype == "bool" else _narrow(result, node.dtype)

    def _combine(self, op: str, node: Expr, a: Word, b: Operand) -> Word:
        if node.reads:
            return _WRAPPING[op](a, wrap(b, INDEX) if isinstance(b, int) else b)
        return self._code.saturating(op, a, self(b) if isinstance(b, int) else b)


def _unsupported(node: Expr) -> UnsupportedError:
    return UnsupportedError(f"a size cannot be computed as `{node}`; compute it in a tensor")


def _narrow(value: Word, dtype: str) -> Word:
    spare = 64 - 8 * ITEM_BYTES[dtype]
    if not spare:
        return value
    return (value << spare) >> spare if dtype in SIGNED else value & (2 ** (64 - spare) - 1)


def _integer_op(code: IRBuilder, node: Op, args: list[Word]) -> Word:
    op, a, b, dtype = node.op, args[0], args[-1], node.args[0].dtype
    if op in _WRAPPING:
        return _WRAPPING[op](a, b)
    if op == "not":
        return a.equals(0) if dtype == "bool" else a ^ -1
    if dtype == "uint64" and op not in ("lt", "le", "min", "max"):
        raise _unsupported(node)
    x, y = (a ^ _SMALLEST, b ^ _SMALLEST) if dtype == "uint64" else (a, b)
    match op:
        case "lt":
            return x < y
        case "le":
            return x <= y
        case "min":
            return code.select(x < y, a, b)
        case "max":
            return code.select(x > y, a, b)
        case "neg":
            return a * -1
        case "abs":
            return code.select(a < 0, a * -1, a)
        case "shl":
            return code.select((b & -64).equals(0), a << (b & 63), 0)
        case "shr":
            return a >> code.select((b & -64).equals(0), b, 63)
        case "floordiv" | "mod" | "truncdiv" | "fmod":
            return _divide(code, node, a, b)
    raise _unsupported(node)


def _divide(code: IRBuilder, node: Op, a: Word, b: Word) -> Word:
    """The machine traps on a divisor of 0, and of -1 for the smallest integer."""
    is_safe = node.args[1].lo > 0
    divisor = b if is_safe else code.select(b.equals(0) | b.equals(-1), 1, b)
    is_quotient = node.op in ("floordiv", "truncdiv")
    result = a // divisor if is_quotient else a % divisor
    if node.op in ("floordiv", "mod") and not (is_safe and node.args[0].lo >= 0):
        rest = a % divisor
        rounded_up = rest.differs(0) & ((rest ^ divisor) < 0)
        result = code.select(rounded_up, result - 1 if is_quotient else result + b, result)
    if is_quotient and not is_safe:
        result = code.select(b.equals(0) | b.equals(-1), a * b, result)
    return result


def _as_double(code: IRBuilder, word: Word) -> Value:
    return code.text.convert("bitcast", word.value, "double")


def _rounded(code: IRBuilder, value: Value, dtype: str) -> Word:
    text = code.text
    if dtype == "float32" and value.type == "double":
        value = text.convert("fptrunc", value, "float")
    if value.type == "float":
        value = text.convert("fpext", value, "double")
    return Word(code, text.convert("bitcast", value, "i64"))


def _cast(code: IRBuilder, word: Word, source: str, dtype: str) -> Word:
    text = code.text
    if dtype == "float16":
        raise UnsupportedError("a size cannot be computed in float16")
    if source in FLOATS:
        value = _as_double(code, word)
        if dtype in FLOATS:
            return _rounded(code, value, dtype)
        if dtype == "bool":
            return Word(code, text.compare("fcmp une", value, Value("double", "0.0")))
        word = Word(code, text.call("i64", "llvm.fptosi.sat.i64.f64", value))
    elif dtype in FLOATS:
        op = "uitofp" if source == "uint64" else "sitofp"
        wide = "float" if dtype == "float32" else "double"
        return _rounded(code, text.convert(op, code.number(word), wide), dtype)
    return word.differs(0) if dtype == "bool" else _narrow(word + 0, dtype)


def _float_op(code: IRBuilder, node: Op, args: list[Word]) -> Word:
    text, op = code.text, node.op
    a, b = _as_double(code, args[0]), _as_double(code, args[-1])
    if op in _FLOAT_COMPARISONS:
        return Word(code, text.compare(f"fcmp {_FLOAT_COMPARISONS[op]}", a, b))
    if node.dtype == "float16":
        raise _unsupported(node)
    if op in ("add", "sub", "mul", "div"):
        result = text.binary(f"f{op}", a, b)
    elif op in ("min", "max"):
        result = text.call("double", f"llvm.{op}imum.f64", a, b)
    elif op in _FLOAT_INTRINSICS:
        result = text.call("double", f"llvm.{_FLOAT_INTRINSICS[op]}.f64", a)
    elif op == "neg":
        result = text.emit("double", f"fneg {a}")
    else:
        raise _unsupported(node)
    return _rounded(code, result, node.dtype)
