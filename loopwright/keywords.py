"""A misspelt keyword argument gets the nearest right name."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

from loopwright.errors import KeywordError, suggest


def check_keywords(name: str, signature: inspect.Signature, keywords: Iterable[str]) -> None:
    known = signature.parameters
    for keyword in keywords:
        if keyword not in known and all(p.kind is not p.VAR_KEYWORD for p in known.values()):
            raise KeywordError(f"{name} has no option {keyword!r}; {suggest(keyword, known)}")


def with_checked_keywords(value: Any, module: str) -> Any:
    """The form of `value` that `module` exports. Only a function that has options is changed."""
    if not inspect.isfunction(value) or not (value.__defaults__ or value.__kwdefaults__):
        return value
    signature = inspect.signature(value)

    @functools.wraps(value)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        check_keywords(value.__name__, signature, keywords)
        return value(*arguments, **keywords)

    checked.__module__ = module  # where pickle looks for it
    return checked
