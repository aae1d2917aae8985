"""Expression nodes.

Nodes are immutable and interned, so `a is b` is structural equality. Build them with Python's
operators and the functions in `scalar` and `index`, which keep int64 arithmetic in a canonical
polynomial form: `m + 1 is 1 + m`.

`a == b` builds a comparison. Its truth value is `a is b`, so tuples of extents compare as one
expects; but inside a `compute` body, a Python `if` on an index or an element is an error.
In a user's function that is being traced, it is the true answer for the sizes, or an error.
"""

from __future__ import annotations

import itertools
import math
import sys
import threading
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX, INTEGER_RANGE, wrap
from loopwright.compute_dag.expr.ranges import constant_bounds
from loopwright.errors import InputError
from loopwright.system import forking

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Expr | Number | np.generic"
Extent: TypeAlias = "int | Expr"  # a size: a plain int whenever it is known

in_compute_body: ContextVar[bool] = ContextVar("in_compute_body", default=False)
#: While a graph is traced: the value that a comparison of sizes is sure to have, or else None.
size_test: ContextVar[Callable[[Expr], bool | None] | None] = ContextVar("size_test", default=None)
# These compare expressions as keys and list items, and mean "the same expression" by it.
_LIBRARIES = sys.stdlib_module_names | {"loopwright", "numpy"}

_NO_VARS: frozenset[Var] = frozenset()
_interned: WeakValueDictionary[Any, Any] = WeakValueDictionary()
_intern_lock = threading.RLock()
forking.wait_for(_intern_lock)
_axis_serials = itertools.count(1)
_Node = TypeVar("_Node", bound="Expr")


class Source(Protocol):
    """What a load reads: a tensor, a stage or a buffer."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...


def _operator(name: str, flip: bool = False) -> Callable[[Expr, Operand], Expr]:
    def method(self: Expr, other: Operand) -> Expr:
        if not isinstance(other, Expr | int | float | np.generic):
            return NotImplemented
        return scalar.apply(name, other, self) if flip else scalar.apply(name, self, other)

    return method


def _is_user(caller: dict[str, Any]) -> bool:
    """Whether these are the globals of a module outside the compiler and its libraries."""
    return str(caller.get("__name__")).partition(".")[0] not in _LIBRARIES


class Expr:
    __slots__ = ("__weakref__", "args", "digest", "dtype", "hi", "lo", "reads", "vars")
    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators

    dtype: str
    args: tuple[Expr, ...]
    vars: frozenset[Var]  # the free variables
    reads: bool  # whether the value depends on data, rather than on axes and sizes alone
    lo: float  # constant bounds, inclusive: ints, or infinite
    hi: float
    digest: int  # a structural hash that is the same in every process; it orders terms

    if TYPE_CHECKING:

        def __eq__(self, other: object) -> Expr: ...  # type: ignore[override]
        def __ne__(self, other: object) -> Expr: ...  # type: ignore[override]
    else:
        __eq__, __ne__ = _operator("eq"), _operator("ne")
    __hash__ = object.__hash__
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __neg__(self) -> Expr:
        return scalar.apply("neg", self)

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return scalar.apply("abs", self)

    def __invert__(self) -> Expr:
        return scalar.apply("not", self)

    def astype(self, dtype: Any) -> Expr:
        return scalar.cast(self, dtype)

    def __bool__(self) -> bool:
        if isinstance(self, Const):
            return bool(self.value)
        varies = self.reads or any(isinstance(v, Axis) for v in self.vars)
        is_equality = isinstance(self, Op) and self.op in ("eq", "ne")
        if is_equality and (decide := size_test.get()) and _is_user(sys._getframe(1).f_globals):
            if not varies and (answer := decide(self)) is not None:
                return answer
            if not varies or in_compute_body.get():
                raise InputError(
                    f"`{self}` is known only at run time, so Python cannot branch on it. Use if_, "
                    "where or require; `is` asks whether two sizes are the same expression."
                )
        if is_equality and not (varies and in_compute_body.get()):
            assert isinstance(self, Op)
            return (self.args[0] is self.args[1]) == (self.op == "eq")
        raise InputError(
            f"`{self}` is known only at run time, so Python cannot branch on it. Use "
            "lw.where(condition, a, b), lw.maximum or lw.minimum; join conditions with &, | and ~."
        )

    def __repr__(self) -> str:
        return printer.show(self)

    def __copy__(self) -> Expr:
        return self

    def __deepcopy__(self, memo: object) -> Expr:
        return self

    def walk(self) -> Iterator[Expr]:
        """Every distinct node, operands before their users, left to right."""
        seen: set[Expr] = set()
        stack: list[tuple[Expr, bool]] = [(self, False)]
        while stack:
            node, expanded = stack.pop()
            if expanded:
                yield node
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                stack.extend((arg, False) for arg in reversed(node.args))

    def loads(self) -> list[Load]:
        return [node for node in self.walk() if isinstance(node, Load)] if self.reads else []


def _blank(kind: type[_Node], dtype: str, args: tuple[Expr, ...], *salt: int) -> _Node:
    node = object.__new__(kind)
    node.dtype, node.args = dtype, args
    free, reads = _NO_VARS, False
    for arg in args:
        if not arg.vars <= free:
            free = free | arg.vars if free else arg.vars
        reads = reads or arg.reads
    node.vars, node.reads = free, reads
    node.digest = hash((*salt, *[arg.digest for arg in args]))
    node.lo, node.hi = INTEGER_RANGE.get(dtype, (-math.inf, math.inf))
    if dtype == INDEX:
        node.lo, node.hi = -math.inf, math.inf
    return node


def _publish(key: object, node: _Node) -> _Node:
    with _intern_lock:
        winner: _Node = _interned.setdefault(key, node)
    return winner


def _crc(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


class Const(Expr):
    __slots__ = ("value",)
    value: Any  # a Python bool, int or float

    def __new__(cls, value: Any, dtype: str = INDEX) -> Const:
        if dtype in FLOATS:
            with np.errstate(over="ignore"):
                value = float(np.dtype(dtype).type(value))
            key: Hashable = (dtype, value.hex())
        else:
            value = bool(value) if dtype == "bool" else wrap(int(value), dtype)
            key = (dtype, value)
        if (known := _interned.get(key)) is not None:
            return known  # type: ignore[no-any-return]
        node = _blank(cls, dtype, (), _crc(str(key)))
        node.value = value
        if dtype not in FLOATS:
            node.lo = node.hi = int(value)
        return _publish(key, node)

    def __reduce__(self) -> tuple[Any, ...]:
        return Const, (self.value, self.dtype)


class Var(Expr):
    """A named scalar with no known range. Equal names are the same variable."""

    __slots__ = ("name",)
    name: str

    def __new__(cls: type[_VarT], name: str, dtype: str = INDEX) -> _VarT:
        key = (cls, name, dtype)
        if (known := _interned.get(key)) is not None:
            return known  # type: ignore[no-any-return]
        node = _blank(cls, dtype, (), _crc(cls.__name__ + name))
        node.name, node.vars = name, frozenset((node,))
        if cls is Dim:
            node.lo = 0
        else:
            node.reads = True
        return _publish(key, node)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.dtype)


_VarT = TypeVar("_VarT", bound=Var)


class Dim(Var):
    """A size that is known only at run time; never negative."""

    __slots__ = ()


class Axis(Var):
    """A loop index, in [0, extent). The simplifier relies on that range."""

    __slots__ = ("extent", "reduces", "serial")
    extent: Expr
    reduces: bool
    serial: int  # tells apart axes that users gave the same name

    def __new__(cls, name: str, extent: Extent, reduces: bool = False, serial: int = 0) -> Axis:
        size = extent if isinstance(extent, Expr) else Const(extent)
        key = (cls, name, size, reduces, serial)
        if (known := _interned.get(key)) is not None:
            return known  # type: ignore[no-any-return]
        node = _blank(cls, INDEX, (), _crc(name), size.digest, serial)
        node.name, node.extent, node.reduces, node.serial = name, size, reduces, serial
        node.vars, node.lo, node.hi = frozenset((node,)), 0, max(size.hi - 1, 0)
        return _publish(key, node)

    @staticmethod
    def fresh(name: str, extent: Extent, reduces: bool = False) -> Axis:
        return Axis(name, extent, reduces, next(_axis_serials))

    def __reduce__(self) -> tuple[Any, ...]:
        return Axis, (self.name, self.extent, self.reduces, self.serial)


class Sum(Expr):
    """`constant + sum(coefficient * term)` in int64. Made only by `index.linear`."""

    __slots__ = ("coefficients", "constant")
    coefficients: tuple[int, ...]  # one for each of args
    constant: int

    def __new__(cls, terms: tuple[Expr, ...], coefficients: tuple[int, ...], constant: int) -> Sum:
        key = (cls, terms, coefficients, constant)
        if (known := _interned.get(key)) is not None:
            return known  # type: ignore[no-any-return]
        node = _blank(cls, INDEX, terms, *coefficients, constant)
        node.coefficients, node.constant = coefficients, constant
        lo: float = constant
        hi: float = constant
        for term, factor in zip(terms, coefficients, strict=True):
            lo += factor * (term.lo if factor > 0 else term.hi)
            hi += factor * (term.hi if factor > 0 else term.lo)
        node.lo, node.hi = _unless_wrapped(node, lo, hi)
        return _publish(key, node)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sum, (self.args, self.coefficients, self.constant)


class Op(Expr):
    """An operation; `scalar` lists them."""

    __slots__ = ("op",)
    op: str

    def __new__(cls, op: str, args: tuple[Expr, ...], dtype: str) -> Op:
        key = (op, args, dtype)
        if (known := _interned.get(key)) is not None:
            return known  # type: ignore[no-any-return]
        node = _blank(cls, dtype, args, _crc(op + dtype))
        node.op = op
        if dtype == INDEX:
            node.lo, node.hi = _unless_wrapped(node, *constant_bounds(op, args))
        if op == "checked":
            node.reads = True  # it can fail, so it stays where it was written
        return _publish(key, node)

    def __reduce__(self) -> tuple[Any, ...]:
        return Op, (self.op, self.args, self.dtype)


class Load(Expr):
    """`source[args]`."""

    __slots__ = ("source",)
    source: Any  # a Source; which kind depends on the level of the IR

    def __new__(cls, source: Source, indices: tuple[Expr, ...]) -> Load:
        key = (cls, source, indices)
        if (known := _interned.get(key)) is not None:
            return known  # type: ignore[no-any-return]
        node = _blank(cls, source.dtype, indices, _crc(source.name))
        node.source, node.reads = source, True
        return _publish(key, node)

    def __reduce__(self) -> tuple[Any, ...]:
        return Load, (self.source, self.args)


class Reduce(Expr):
    """`op` ("sum", "prod", "max" or "min") of args[0] over `axes`."""

    __slots__ = ("axes", "op")
    op: str
    axes: tuple[Axis, ...]

    def __new__(cls, op: str, body: Expr, axes: tuple[Axis, ...]) -> Reduce:
        key = (cls, op, body, axes)
        if (known := _interned.get(key)) is not None:
            return known  # type: ignore[no-any-return]
        node = _blank(cls, body.dtype, (body,), _crc(op), *[axis.digest for axis in axes])
        node.op, node.axes, node.reads = op, axes, True
        node.vars = body.vars.difference(axes).union(*[axis.extent.vars for axis in axes])
        return _publish(key, node)

    def __reduce__(self) -> tuple[Any, ...]:
        return Reduce, (self.op, self.args[0], self.axes)


def _unless_wrapped(node: Expr, lo: float, hi: float) -> tuple[float, float]:
    """Arithmetic on data may wrap around, which voids its bounds; sizes and axes never do."""
    can_wrap = isinstance(node, Sum) or (isinstance(node, Op) and node.op == "product")
    if node.reads and can_wrap and not -(2**63) <= lo <= hi < 2**63:
        return -math.inf, math.inf
    return lo, hi


def is_op(node: Expr, *names: str) -> bool:
    return isinstance(node, Op) and node.op in names


# These two need the classes above, whose operators and `repr` call them in turn.
from loopwright.compute_dag.expr import printer, scalar  # noqa: E402
