"""Python's operators on graph values, such as `a + b`, `a[i]` and `f(a)`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from loopwright.errors import InputError

if TYPE_CHECKING:
    from loopwright.graph.ir.nodes import Node

#: The functions behind the operators, by name. They build on the IR, so overloads.py adds them.
OVERLOADS: dict[str, Callable[..., Any]] = {}


def _operator(name: str, flip: bool = False) -> Callable[..., Node]:
    return lambda *operands: OVERLOADS[name](*(operands[::-1] if flip else operands))


class Sugar:
    __hash__ = object.__hash__
    __array_ufunc__ = None  # makes NumPy arrays defer to the reflected operators

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("invert")
    __getitem__, __call__ = _operator("subscript"), _operator("call")

    def __eq__(self, other: object) -> Any:
        return _compare(self, other, True)

    def __ne__(self, other: object) -> Any:
        return _compare(self, other, False)

    def astype(self, dtype: Any) -> Node:
        result: Node = OVERLOADS["cast"](self, dtype=dtype)
        return result

    def __iter__(self) -> Iterator[Node]:
        fields: tuple[Node, ...] = OVERLOADS["fields"](self)
        return iter(fields)

    def __bool__(self) -> NoReturn:
        raise InputError(
            "a graph value is known only at run time, so Python cannot branch on it; "
            "use if_, while_loop or where (or `is`, to ask whether two values are the same one)"
        )


def _compare(left: Sugar, right: object, equal: bool) -> Any:
    """In a traced function it compares elements, as in NumPy, and `if` then refuses the result."""
    if right is None or isinstance(right, str):
        return NotImplemented
    comparison, scope = _Comparison(left, right, equal), OVERLOADS["open_scope"]()
    return comparison if scope is None or scope.rewriting else comparison.as_node()


class _Comparison(Sugar):
    """`a == b` in the compiler's passes, which keep nodes in lists and tuples: to `if` and `in` it
    is `a is b`. Used as a value, it still compares elements."""

    def __init__(self, left: object, right: object, equal: bool) -> None:
        self.left, self.right, self.equal = left, right, equal

    def __bool__(self) -> bool:  # type: ignore[override]
        return (self.left is self.right) == self.equal

    def as_node(self) -> Node:
        return _operator("equal" if self.equal else "not_equal")(self.left, self.right)
