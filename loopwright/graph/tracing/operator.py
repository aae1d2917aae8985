"""Defining operators. One function is the type rule, the shape function and the computation.

    @operator(Pattern.INJECTIVE, values=("count",))
    def head(x: Tensor, count: Extent, *, step: int = 1) -> Tensor:
        require(count * step <= x.shape[0], "cannot take {} rows of {}", count, x.shape)
        return compute((count, *x.shape[1:]), lambda i, *rest: x[(i * step, *rest)])

Positional parameters are tensors, lists of tensors or None; the function sees their shapes only.
It sees the data of those named in `values`, as sizes or tuples of sizes. Keyword-only parameters
are attributes. It returns a tensor, a tuple of them, or a function of the loop IR whose buffers are
the tensor operands and then the results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import update_wrapper
from typing import TYPE_CHECKING, Any

from loopwright.errors import InputError
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.base_operator import BaseOperator, Pattern
from loopwright.graph.tracing.values import as_operands, sizes_of

if TYPE_CHECKING:
    from loopwright.graph.ops.shape_functions import ShapeFunction

__all__ = ["OPERATORS", "OVERRIDES", "SHAPE_FUNCTIONS", "Operator", "Pattern", "operator"]


class Operator(BaseOperator):
    """Calling it adds a node to the open function, and returns the node or a tuple of nodes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        update_wrapper(self, self.function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if builder.current().rewriting:  # users' replacements do not apply inside a pass
            return self.apply(*self.bind(args, kwargs))
        if (chosen := OVERRIDES.get(self.name, self)).priority > self.priority:
            return chosen(*args, **kwargs)
        if (shaper := SHAPE_FUNCTIONS.get(self.name)) is not None:
            return shaper.apply(self, *self.bind(args, kwargs))
        return self.apply(*self.bind(args, kwargs))

    def bind(self, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        """The operands and the attributes among the arguments of a call."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"{builder.prefix()}{self.name}: {error}") from None
        bound.apply_defaults()
        attrs = dict(bound.arguments)
        for parameter in self.signature.parameters.values():
            if parameter.kind == parameter.VAR_KEYWORD:
                attrs.update(attrs.pop(parameter.name))
        with builder.concerning(self.name):
            operands = as_operands([attrs.pop(p.name) for p in self.operands])
            attrs.update({name: sizes_of(attrs[name]) for name in self.values})
        return operands, attrs


OPERATORS: dict[str, Operator] = {}  # the built-in ones
OVERRIDES: dict[str, Operator] = {}  # users', each with the highest priority for its name
SHAPE_FUNCTIONS: dict[str, ShapeFunction] = {}  # likewise


def operator(
    pattern: Pattern,
    *,
    name: str | None = None,
    values: Sequence[str] = (),
    fold: Callable[..., Any] | bool = True,
) -> Callable[[Callable[..., Any]], Operator]:
    """Defines a built-in operator; see the top of this module."""

    def register(function: Callable[..., Any]) -> Operator:
        made = Operator(name or function.__name__, function, pattern, tuple(values), fold)
        OPERATORS.setdefault(made.name, made)
        return made

    return register
