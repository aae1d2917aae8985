"""A misspelt keyword argument gets the nearest right name."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from loopwright.errors import InputError, KeywordError, suggest

_Class = TypeVar("_Class", bound=type)


def check_keywords(name: str, signature: inspect.Signature, keywords: Iterable[str]) -> None:
    parameters = signature.parameters.values()
    if all(p.kind is not p.VAR_KEYWORD for p in parameters):
        known = [
            p.name
            for p in parameters
            if p.kind is not p.VAR_POSITIONAL and p.name not in ("self", "cls")
        ]
        require_known(name, known, keywords)


def require_known(name: str, known: list[str], keywords: Iterable[str]) -> None:
    """For a function too hot to wrap, which collects the keywords that it lacks in `**unknown`."""
    for keyword in keywords:
        if keyword not in known:
            message = f"{name} has no option {keyword!r}; {suggest(keyword, known)}"
            raise KeywordError(message) from None


def require_flag(name: str, value: Any) -> None:
    """Any text is true to Python, even "no"."""
    if type(value).__name__ not in ("bool", "bool_"):  # NumPy's too, which is not imported for it
        raise InputError(f"{name} must be True or False, not {value!r:.80}")


def with_checked_keywords(value: Any, module: str) -> Any:
    """The form of `value` that `module` exports. Only a function can be changed."""
    if not inspect.isfunction(value) or not _names_parameters(value, beyond=0):
        return value
    checked = _checked(value, value.__name__)
    checked.__module__ = module  # where pickle looks for it
    return checked


def checking_keywords(cls: _Class) -> _Class:
    """A decorator for a class: its own public methods and its constructor check their keywords."""
    for name, member in {"__init__": inspect.getattr_static(cls, "__init__"), **vars(cls)}.items():
        kind = type(member) if isinstance(member, staticmethod | classmethod) else None
        function = member.__func__ if kind else member
        is_public = name == "__init__" or not name.startswith("_")
        implicit = 0 if kind is staticmethod else 1
        if is_public and inspect.isfunction(function) and _names_parameters(function, implicit):
            checked = _checked(function, f"{cls.__name__}.{name}".removesuffix(".__init__"))
            setattr(cls, name, kind(checked) if kind else checked)
    return cls


def _names_parameters(function: Callable[..., Any], beyond: int) -> bool:
    code = inspect.unwrap(function).__code__
    takes_any = code.co_flags & inspect.CO_VARKEYWORDS
    return code.co_argcount + code.co_kwonlyargcount > beyond and not takes_any


def _checked(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        try:  # looking only after Python has objected keeps a right call cheap
            return function(*arguments, **keywords)
        except TypeError:
            check_keywords(name, inspect.signature(function), keywords)
            raise

    return checked
