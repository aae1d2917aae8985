"""What a loop learns about its variables, kept for when a loop around it is traced again.

A loop is traced again whenever its variables turn out to need wider types. If the loops inside it
then started from nothing, the work would double with each level of nesting.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from loopwright.graph.ir.types import Type

_enclosing: ContextVar[LoopSite | None] = ContextVar("loop site", default=None)


class LoopSite:
    """One loop of the traced program, over all the times that it is traced."""

    def __init__(self) -> None:
        #: By the place of a variable. They are guesses: a wrong one costs only static knowledge.
        self.types: dict[int, Type] = {}
        self._inner: dict[Hashable, LoopSite] = {}
        self._met: Counter[Hashable] = Counter()

    @staticmethod
    def find(key: Hashable) -> LoopSite:
        """The site of the next loop with this key, inside the loop that is being traced."""
        if (outer := _enclosing.get()) is None:
            return LoopSite()
        outer._met[key] += 1
        return outer._inner.setdefault((key, outer._met[key]), LoopSite())

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Encloses one attempt to trace the loop."""
        self._met.clear()
        token = _enclosing.set(self)
        try:
            yield
        finally:
            _enclosing.reset(token)
