"""Users' own operators and shape functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, overload

from loopwright import script
from loopwright.compute_dag import Tensor
from loopwright.compute_dag.expr import dtypes
from loopwright.errors import InputError, suggest
from loopwright.graph.ops.shape_functions import ShapeFunction
from loopwright.graph.tracing.operator import (
    OPERATORS,
    OVERRIDES,
    SHAPE_FUNCTIONS,
    Operator,
    Pattern,
)
from loopwright.lowering import ir as loop_ir

#: The name of the operator for each ONNX (domain, op_type); see `onnx_operator`.
_ONNX_NAMES: dict[tuple[str, str], str] = {}
_PATTERNS = {pattern.name.lower(): pattern for pattern in Pattern if pattern is not Pattern.VIEW}

Decorated = Callable[..., Any]


@overload
def register_op(function: Decorated, /, **options: Any) -> Operator: ...
@overload
def register_op(**options: Any) -> Callable[[Decorated], Operator]: ...
def register_op(function: Decorated | None = None, /, **options: Any) -> Any:
    """Makes a graph operator of a function; usable as a decorator, with or without options.

    The function takes tensors, then keyword-only attributes, and returns what `lw.compute` makes.
    One with a keyword parameter `out` is instead a loop in plain Python that fills that array.

    name: by default, the function's. With that of another operator, this one replaces it wherever
        its `priority` is higher; the built-in ones have 0.
    pattern: "elementwise", "broadcast", "injective", "reduction", "heavy" or "opaque" (default).
    values: parameters that arrive as sizes, read from their tensor's data.
    shape: a shape function, whose result arrives in the keyword parameter `shape` (or as the
        shape of `out`). It sees the `data` of the parameters named there, and the others' shapes.
    dtype: that of `out`; by default, the first tensor's.
    domain, op_type: the ONNX operator that it implements. `op_type` defaults to `name`.
    """
    if function is None:
        return lambda decorated: _register(decorated, **options)
    return _register(function, **options)


def _register(
    function: Decorated,
    *,
    name: str | None = None,
    pattern: str = "opaque",
    values: Sequence[str] = (),
    shape: Decorated | None = None,
    data: Sequence[str] = (),
    dtype: Any = None,
    priority: int = 1,
    domain: str | None = None,
    op_type: str | None = None,
    **unknown: Any,
) -> Operator:
    if unknown:
        known = list(inspect.signature(_register).parameters)[1:-1]
        raise InputError(
            f"register_op has no option {min(unknown)!r}; {suggest(min(unknown), known)}"
        )
    if not callable(function):
        raise InputError(f"register_op takes a function, not {function!r}; a name goes in name=")
    if pattern not in _PATTERNS:
        raise InputError(f"there is no pattern {pattern!r}; {suggest(pattern, _PATTERNS)}")
    _check_priority(priority)
    name = name or function.__name__
    parameters = inspect.signature(function).parameters
    if "out" in parameters:
        function, pattern = _as_routine(function, name, dtype), "opaque"
    if shape is None and "out" in parameters:
        raise InputError(f"{name} fills `out`, so it needs a shape function in shape=")
    op = Operator(
        name, function, _PATTERNS[pattern], _names(values, parameters, name), True, priority
    )
    shaper = shape and _shape_function(op, shape, data, priority)
    if OVERRIDES.get(name, op).priority <= priority:
        OVERRIDES[name] = op
        SHAPE_FUNCTIONS.pop(name, None)
        if shaper:
            SHAPE_FUNCTIONS[name] = shaper
    if domain is not None or op_type is not None:
        _ONNX_NAMES[_domain(domain or ""), op_type or name] = name
    return op


def _check_priority(priority: Any) -> None:
    if type(priority) is not int or priority < 1:
        raise InputError(f"a priority is an integer above 0, the built-in one, not {priority!r}")


def _names(given: Sequence[str], known: Any, op: str) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(given)
    for name in names:
        if name not in known:
            raise InputError(f"{op} has no tensor parameter {name!r}; {suggest(name, known)}")
    return names


def _with_optional_shape(signature: inspect.Signature) -> inspect.Signature:
    """Callers do not pass `shape`: the shape function does."""
    parameters = signature.parameters.values()
    if signature.parameters["shape"].kind != inspect.Parameter.KEYWORD_ONLY:
        raise InputError("the parameter `shape` must be keyword-only: write `*, shape`")
    return signature.replace(
        parameters=[p.replace(default=None) if p.name == "shape" else p for p in parameters]
    )


def _as_routine(function: Decorated, name: str, dtype: Any) -> Decorated:
    """An operator's function, with `shape` for `out`, that compiles a Python loop."""
    signature = inspect.signature(function)
    if signature.parameters["out"].kind != inspect.Parameter.KEYWORD_ONLY:
        raise InputError(f"the parameter `out` of {name} must be keyword-only: write `*, out`")
    dtype = dtype and dtypes.as_dtype(dtype)

    def routine(*args: Any, shape: Any, **attrs: Any) -> loop_ir.Function:
        buffers: list[loop_ir.Buffer] = []

        def convert(arg: Any) -> Any:
            if isinstance(arg, Tensor):
                buffers.append(loop_ir.Buffer(arg.name, arg.dtype, arg.shape))
                return buffers[-1]
            return [convert(item) for item in arg] if isinstance(arg, list) else arg

        converted = [convert(arg) for arg in args]
        out = loop_ir.Buffer("out", dtype or (buffers[0].dtype if buffers else "float32"), shape)
        keywords = {**attrs, "out": out}
        return script.function(
            function, [*buffers, out], *converted, keywords=keywords, inputs=buffers, name=name
        )

    parameters = [
        p.replace(name="shape") if p.name == "out" else p for p in signature.parameters.values()
    ]
    routine.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    routine.__doc__ = function.__doc__
    return routine


def _shape_function(
    op: Operator, function: Decorated, data: Sequence[str], priority: int
) -> ShapeFunction:
    if not callable(function):
        raise InputError(f"the shape function of {op.name} must be a function, not {function!r}")
    if op.priority and "shape" in op.signature.parameters:
        op.signature = _with_optional_shape(op.signature)
    return ShapeFunction(function, _names(data, [p.name for p in op.operands], op.name), priority)


def register_shape_function(
    op: str | Operator, *, data: Sequence[str] = (), priority: int = 1
) -> Callable[[Decorated], Decorated]:
    """A decorator that gives an operator a shape function, unless it has one of higher priority.

    The function takes the operator's arguments: the data of the tensors named in `data`, and the
    shape of each other. It may loop, branch and assert, and is compiled to native code. An operator
    that does not take a `shape` gives the leading part of its usual result.
    """
    known = OPERATORS | OVERRIDES
    name = op if isinstance(op, str) else getattr(op, "name", getattr(op, "__name__", repr(op)))
    if name not in known:
        raise InputError(f"there is no operator {name!r}; {suggest(name, sorted(known))}")
    _check_priority(priority)

    def register(function: Decorated) -> Decorated:
        made = _shape_function(known[name], function, data, priority)
        if SHAPE_FUNCTIONS.get(name, made).priority <= priority:
            SHAPE_FUNCTIONS[name] = made
        return function

    return register


def unregister(name: str) -> None:
    """Forgets the operator and the shape function that were registered under a name."""
    if name not in OVERRIDES and name not in SHAPE_FUNCTIONS:
        known = [*OVERRIDES, *SHAPE_FUNCTIONS]
        raise InputError(f"nothing is registered as {name!r}; {suggest(name, known)}")
    OVERRIDES.pop(name, None)
    SHAPE_FUNCTIONS.pop(name, None)


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def onnx_operator(domain: str, op_type: str) -> Operator | None:
    """The user's operator for an ONNX node, which takes its inputs and then its attributes."""
    return OVERRIDES.get(_ONNX_NAMES.get((_domain(domain), op_type), ""))
