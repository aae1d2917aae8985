"""New sets of decisions from old ones."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from loopwright.scheduler.rules.space import Candidate, Decision, Value

Values: TypeAlias = Mapping[str, "Value"]

_ODDS = {"tile": 4, "location": 2, "parallel": 2, "pack": 2, "sketch": 1}


def mutate(parent: Candidate, rng: random.Random) -> Values:
    """Change one decision, or less often a few: some only pay off together."""
    values = dict(parent.values)
    free = [decision for decision in parent.decisions.values() if len(decision.options) > 1]
    odds = [_ODDS.get(decision.kind, 1.5) for decision in free]
    for decision in rng.choices(free, odds, k=rng.choice((1, 1, 1, 2, 2, 3))) if free else ():
        values[decision.name] = rng.choice(_alternatives(decision, rng.random() < 0.7))
    return values


def crossover(mother: Candidate, father: Candidate, rng: random.Random) -> Values:
    """Each stage's decisions come from one parent; with one stage, each kind of decision does."""
    decisions = [*father.decisions.values(), *mother.decisions.values()]
    several = len({decision.stage for decision in decisions if len(decision.options) > 1}) > 1
    parent_of: dict[object, Candidate] = {}
    values = {}
    for decision in decisions:
        gene = decision.stage if several else decision.kind
        source = parent_of.setdefault(gene, rng.choice((mother, father)))
        values[decision.name] = source.decisions.get(decision.name, decision).value
    return values


def neighbours(candidate: Candidate, *, adjacent_only: bool) -> Iterator[Values]:
    for decision in candidate.decisions.values():
        for option in _alternatives(decision, adjacent_only):
            yield {**candidate.values, decision.name: option}


def _alternatives(decision: Decision, adjacent_only: bool) -> list[Value]:
    at = decision.options.index(decision.value)
    reach = 1 if decision.ordered and adjacent_only else len(decision.options)
    return [option for i, option in enumerate(decision.options) if 0 < abs(i - at) <= reach]


def departures(values: Values, defaults: Values) -> dict[str, Value]:
    """The decisions that the search changed. The rules fit the others to a new setting better."""
    return {name: value for name, value in values.items() if defaults.get(name) != value}


def sketch_of(candidate: Candidate) -> tuple[tuple[str, Value], ...]:
    return tuple((d.name, d.value) for d in candidate.decisions.values() if d.kind == "sketch")
