"""The free choices that rules make, and who answers them."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

Value: TypeAlias = int | str | bool
_V = TypeVar("_V", bound=Value)


class Decision(NamedTuple):
    name: str  # the same in similar DAGs, so that they can borrow each other's values
    stage: int  # decisions about one stage share this number
    kind: str  # "sketch", "tile", "location", "parallel", "unroll", "pack", "prefetch" or "other"
    options: tuple[Value, ...]
    ordered: bool  # the options are sizes, so neighbours behave alike
    value: Value
    promising: tuple[Value, ...]  # the alternatives to try first


class Decider:
    def __init__(self, values: Mapping[str, Value], rng: random.Random | None) -> None:
        self.values, self.rng = values, rng
        self.made: dict[str, Decision] = {}
        self._subjects: dict[str, int] = {}

    def about(self, subject: str) -> Decide:
        return Decide(self, subject, self._subjects.setdefault(subject, len(self._subjects)))


class Decide(NamedTuple):
    decider: Decider
    subject: str
    number: int

    def __call__(
        self,
        what: str,
        kind: str,
        options: Iterable[_V],
        default: _V,
        *,
        ordered: bool = False,
        promising: Iterable[_V] = (),
    ) -> _V:
        """The default is always an option. A choice with no alternative is no decision."""
        unique = dict.fromkeys((*options, default))
        if len(unique) == 1:
            return default
        listed = tuple(sorted(unique) if ordered else unique)
        decider, name = self.decider, f"{self.subject}.{what}"
        wanted = decider.made[name].value if name in decider.made else decider.values.get(name)
        if wanted in unique:
            value = listed[listed.index(wanted)]
        elif ordered and isinstance(wanted, int) and 0 < wanted < 2**62:
            value = min(listed, key=lambda size: abs(math.log(max(int(size), 1) / wanted)))
        else:
            value = default if decider.rng is None else decider.rng.choice(listed)
        others = tuple(option for option in promising if option in unique and option != default)
        decider.made[name] = Decision(name, self.number, kind, listed, ordered, value, others)
        return value

    def switch(self, what: str, kind: str, default: bool, promising: bool = False) -> bool:
        return self(what, kind, (False, True), default, promising=[not default] * promising)
