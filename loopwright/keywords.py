"""A misspelt keyword argument gets the nearest right name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from loopwright.errors import KeywordError, suggest


def with_checked_keywords(value: Any, module: str) -> Any:
    """The form of `value` that `module` exports. Only a function that has options is changed."""
    if not inspect.isfunction(value):
        return value
    parameters = inspect.signature(value).parameters.values()
    if all(p.default is p.empty for p in parameters):
        return value
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return value
    checked = _checking(value, [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL])
    checked.__module__ = module  # where pickle looks for it
    return checked


def _checking(function: Callable[..., Any], known: list[str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords:
            if name not in known:
                raise KeywordError(
                    f"{function.__name__} has no option {name!r}; {suggest(name, known)}"
                )
        return function(*arguments, **keywords)

    return checked
