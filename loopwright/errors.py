"""The exception types. Each takes one message, so all of them survive pickling."""

from collections.abc import Iterable
from difflib import get_close_matches


class LoopwrightError(Exception):
    """The base of every error that a user can cause."""


class InputError(LoopwrightError, ValueError):
    """An argument, array, model or file is malformed."""


class ShapeError(InputError):
    """Sizes disagree, or an index lies outside its tensor."""


class ScheduleError(InputError):
    """A schedule step is illegal for the loops that it is applied to."""


class UnsupportedError(LoopwrightError):
    """The input is valid, but needs an operator, type or machine feature that is missing."""


class ResourceError(LoopwrightError):
    """Memory, disk, time, a database or a service ran out or could not be reached."""


class InternalError(Exception):
    """A bug in Loopwright. Deliberately not a LoopwrightError, so it never poses as bad input."""


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest right one, or else the choices."""
    names = list(known)
    for fold in (str, str.casefold):
        folded = {fold(each): each for each in names}
        if nearest := get_close_matches(fold(str(name)), folded, n=1):
            return f"did you mean {folded[nearest[0]]!r}?"
    if not names:
        return "there are none"
    return "the choices are " + ", ".join(map(repr, names[:12])) + (", ..." * (len(names) > 12))
