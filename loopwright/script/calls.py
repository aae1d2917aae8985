"""A script's calls: its own functions are inlined, and Python's are run or given their meaning."""

from __future__ import annotations

import ast
import functools
import math
from collections import Counter
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from loopwright.compute_dag import Expr
from loopwright.errors import InputError
from loopwright.script import source, values
from loopwright.script.builder import NeedsUnrolling
from loopwright.script.expressions import Evaluator, Local, positions_of
from loopwright.script.lists import Slice, Walk
from loopwright.script.values import Array, Range, is_dynamic, parts

_FOLDS: dict[Any, tuple[ast.operator, int]] = {sum: (ast.Add(), 0), math.prod: (ast.Mult(), 1)}
_TAKE_ITEMS = (tuple, list, zip, enumerate, reversed, min, max, all, any, *_FOLDS)
# To Python, two run-time values are equal only if they are the same expression.
_COMPARING = (set, frozenset, Counter, filter)
_COMPARING_METHODS = ("index", "count", "remove", "get")
_READING_METHODS = ("index", "count", "copy", "get", "items", "values", "keys")


class Caller(Evaluator):
    def call(self, fn: Any, args: tuple[Any, ...], named: dict[str, Any], site: Any) -> Any:
        if isinstance(fn, functools.partial):
            return self.call(fn.func, (*fn.args, *args), {**fn.keywords, **named}, site)
        if fn is range:
            span = values.make_range(*args)
            self.builder.check(span.step != 0, ["the step of a range cannot be 0"])
            return span
        if fn is values.parallel:
            return Range(0, args[0], 1, parallel=True)
        if fn is values.empty or fn is values.zeros:
            return self.builder.new_array(*args, **named, cleared=fn is values.zeros)
        if fn is reversed and isinstance(span := args[0], Range):
            return Range(self.item(span, span.count - 1), span.count, -span.step)
        if fn is reversed and isinstance(args[0], Array | Slice):
            return self.subscript(args[0], slice(None, None, -1))
        if isinstance(fn, Local):
            return self.inline(fn, args, named, site)
        if isinstance(fn, MethodType) and not isinstance(fn.__self__, Array | Expr):
            return self.call(fn.__func__, (fn.__self__, *args), named, site)
        if _is_script(fn):
            seen = (args, tuple(named.values()), tuple(source.closure_of(fn).values()))
            is_ours = any(isinstance(part, Local) or part in self.aliases for part in parts(seen))
            varies = site is None or is_dynamic(seen) or is_ours
            return self.inline(fn, args, named, site) if varies else fn(*args, **named)
        if isinstance(getattr(fn, "__self__", None), list | tuple | dict | set | Array):
            return self._call_method(fn, self.builder.hold(args), named)
        return self._call_python(fn, args, named)

    def _call_method(self, fn: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        owner, name = fn.__self__, fn.__name__
        if isinstance(owner, Array):
            view = fn(*args, **named)
            message = ["cannot reshape ", owner.shape, " to ", view.shape]
            self.builder.check(view.size == owner.size, message)
            return view
        if name in _COMPARING_METHODS and is_dynamic((owner, args[:1])):
            raise NeedsUnrolling(f"{name}() needs values that are known when compiling")
        if isinstance(owner, dict | set) and name not in _READING_METHODS:
            raise InputError("a dict or set cannot be changed in a compiled function")
        if isinstance(owner, list) and name not in _READING_METHODS:
            self.aliases.require_changeable(owner, self.named_lists())
        return fn(*args, **named)

    def _call_python(self, fn: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if isinstance(fn, type):  # what it makes may keep its arguments
            args = self.builder.hold(args)
            named = {key: self.builder.hold(value) for key, value in named.items()}
        given = args
        if fn in _TAKE_ITEMS:
            args = tuple(self._items_for(fn, argument) for argument in args)
        if is_dynamic(args):
            _require_traceable(fn, [*args, *named.values()])
            if fn in _FOLDS:
                return self._fold(fn, *args, **named)
            if fn in values.DYNAMIC_FUNCTIONS:
                return values.DYNAMIC_FUNCTIONS[fn](*args, **named)
        result = fn(*args, **named)
        if fn in (zip, enumerate, reversed):
            (result := Walk(result)).again = lambda: fn(*map(self.walk, given), **named)
        return list(result) if isinstance(result, Iterator) else result

    def _items_for(self, fn: Any, value: Any) -> Any:
        if isinstance(value, Array) and not isinstance(fn, type):  # used at once, so not held
            return [self.subscript(value, place) for place in positions_of(value)]
        return self.items(value) if isinstance(value, Array | Range | Walk) else value

    def _fold(self, fn: Any, items: Any, start: Any = None) -> Any:
        op, identity = _FOLDS[fn]
        step = functools.partial(self.operate, op)
        return functools.reduce(step, items, identity if start is None else start)


def _is_script(fn: Any) -> bool:
    return isinstance(fn, FunctionType) and not source.is_library(fn)


def _require_traceable(fn: Any, arguments: list[Any]) -> None:
    """Refuses a call of one of Python's functions that would mishandle run-time values."""
    name = getattr(fn, "__name__", repr(fn))
    if fn in _COMPARING:
        raise NeedsUnrolling(f"{name}() needs values that are known when compiling")
    if fn is not functools.partial and any(
        _is_script(a) or isinstance(a, Local) for a in arguments
    ):
        raise InputError(f"{name}() cannot call a compiled function; write a comprehension or loop")
