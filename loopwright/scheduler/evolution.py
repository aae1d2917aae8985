"""Which schedules to measure next: seeds first, then evolution, and at last coordinate descent."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np

from loopwright.errors import ScheduleError
from loopwright.loop_state import Schedule
from loopwright.records import Record
from loopwright.scheduler.borrowing import adapt, nearest_records, structure
from loopwright.scheduler.cost_model import CostModel
from loopwright.scheduler.ledger import Ledger, Standing
from loopwright.scheduler.space import Candidate, Decision, Space

Strategy: TypeAlias = Literal["full", "no_model", "random"]  # the last two are for comparisons
Values: TypeAlias = Mapping[str, Any]

_SEEDS_FIRST = 12  # after these, seeds get a quarter of each batch
_BORROWED = 3
_POOL_PER_PICK = 8  # scoring them all takes about a fifth as long as measuring the pick
_MUTATION_ODDS = {"tile": 4, "location": 2, "parallel": 2, "pack": 2, "sketch": 1}
_CROSSOVER_ODDS = 0.15
_RANDOM_ODDS = 0.08
_STALL = 24  # trials without a gain, after which every other batch is a descent


class Explorer:
    def __init__(
        self,
        ledger: Ledger,
        rng: random.Random,
        initial: Sequence[Schedule],
        recorded: Callable[[], Sequence[Record]],
        peers: Sequence[Ledger] = (),
        strategy: Strategy = "full",
    ) -> None:
        self._peers, self._hurried = peers, False
        self._ledger, self._rng, self._strategy = ledger, rng, strategy
        self._openers = self._first_schedules(initial)
        self._seeds = self._later_seeds(recorded) if strategy != "random" else iter(())
        self._seeded = self._batches = 0
        self._picked: dict[Schedule, None] = {}
        self._decisions = lru_cache(maxsize=64)(_realize_origin)

    def propose(
        self, count: int, model: CostModel | None, *, closing: bool = False, hurried: bool = False
    ) -> list[Schedule]:
        """Up to `count` new schedules; none if the space is exhausted."""
        self._picked, self._hurried = {}, hurried
        self._batches += 1
        self._take(self._openers, count)
        before = len(self._picked)
        room = count if self._seeded < _SEEDS_FIRST else min(before + max(count // 4, 1), count)
        self._take(self._seeds, room)
        self._seeded += len(self._picked) - before
        standing = self._ledger.standings[-self._batches % len(self._ledger.standings)]
        if len(self._picked) < count and self._strategy != "random":
            model = model if self._strategy == "full" else None
            self._take(self._from_peers(standing), min(len(self._picked) + 1, count))
            if closing or (self._ledger.stale > _STALL and self._rng.random() < 0.5):
                self._take(self._descend(standing, count, model), count)
            elif count > 3 and self._rng.random() < 0.5:  # what the model would never choose
                self._take(self._random(standing.space, 4), len(self._picked) + 1)
            if len(self._picked) < count:
                self._take(self._evolve(standing, count - len(self._picked), model), count)
        for other in (standing, *self._ledger.standings):
            self._take(self._remaining(other, count), count)
        return list(self._picked)

    def _take(self, source: Iterable[Schedule], until: int) -> None:
        fresh = filter(self._is_new, source)
        while len(self._picked) < until and (schedule := next(fresh, None)) is not None:
            self._picked[schedule] = None

    def _is_new(self, schedule: Schedule) -> bool:
        return schedule not in self._picked and self._ledger.is_new(schedule)

    def _first_schedules(self, initial: Sequence[Schedule]) -> Iterator[Schedule]:
        """The default comes first: it becomes the yardstick, and gains are stated against it."""
        standings = self._ledger.standings[::-1]
        yield from _realized(standings[0].space, [{}])
        yield from initial
        yield from (standing.champion.schedule for standing in standings if standing.champion)
        for standing in standings[1:]:
            yield from _realized(standing.space, [{}])

    def _later_seeds(self, recorded: Callable[[], Sequence[Record]]) -> Iterator[Schedule]:
        dag, setting = self._ledger.task.dag, self._ledger.setting
        lists = []
        for standing in self._ledger.standings[::-1]:
            others = [record for record in recorded() if record != standing.stored]
            near = nearest_records(
                dag,
                standing.sizes,
                setting.target,
                setting.threads,
                others,
                count=_BORROWED,
                close_only=False,
                hurried=self._hurried,
            )
            borrowed = adapt(standing.space, setting.threads, near)
            lists.append([*borrowed, *standing.space.constructed()])
        for row in itertools.zip_longest(*lists):
            yield from (candidate.schedule for candidate in row if candidate is not None)

    def _from_peers(self, standing: Standing) -> Iterator[Schedule]:
        """What this run has found for the model's other kernels of the same structure."""
        ours = structure(self._ledger.task.dag)
        alike = [x for x in self._peers if x is not self._ledger and structure(x.task.dag) == ours]
        improved = [s for x in alike for s in x.standings if s.best_cost < (s.first_cost or 0)]
        improved.sort(key=lambda other: abs(math.log((other.flops + 1) / (standing.flops + 1))))
        leaders = [other.leader for other in improved[:_BORROWED] if other.leader]
        return _realized(standing.space, [leader.schedule.origin for leader in leaders])

    def _evolve(self, standing: Standing, count: int, model: CostModel | None) -> list[Schedule]:
        """Two generations, the second bred from those of the first that the model likes."""
        space = standing.space
        ranked = [trial.schedule for trial in self._ledger.ranked(standing)]
        if model is None:
            return self._breed(space, ranked, count)
        first = self._breed(space, ranked, count * _POOL_PER_PICK * 5 // 8)
        scores = _scores(standing, first, model)
        liked = sorted(first, key=lambda schedule: -scores[schedule])
        second = self._breed(space, liked[:count], count * _POOL_PER_PICK * 3 // 8)
        scores |= _scores(standing, second, model)
        return _varied(scores)

    def _breed(self, space: Space, parents: Sequence[Schedule], count: int) -> list[Schedule]:
        """Parents come best first, and the earlier ones are chosen more often."""

        def parent() -> Candidate | None:
            rank = int(self._rng.expovariate(1 / 3)) % len(parents)
            return self._decisions(space, parents[rank])

        children: dict[Schedule, None] = {}
        for _ in range(3 * count):
            luck = self._rng.random()
            if not parents or luck < _RANDOM_ODDS or (mother := parent()) is None:
                found = self._random(space, 1)
            elif luck < _RANDOM_ODDS + _CROSSOVER_ODDS and (father := parent()):
                found = _realized(space, [crossover(mother, father, self._rng)])
            else:
                found = _realized(space, [mutate(mother, self._rng)])
            children.update(dict.fromkeys(filter(self._is_new, found)))
            if len(children) >= count:
                break
        return list(children)

    def _descend(self, standing: Standing, count: int, model: CostModel | None) -> list[Schedule]:
        """The untried schedules that are one step along one decision from the leader."""
        leader = standing.leader and self._decisions(standing.space, standing.leader.schedule)
        steps = list(neighbours(leader, adjacent_only=True)) if leader else []
        self._rng.shuffle(steps)
        fresh = filter(self._is_new, _realized(standing.space, steps))
        if model is None:
            return list(itertools.islice(fresh, count))
        return _varied(
            _scores(standing, list(itertools.islice(fresh, count * _POOL_PER_PICK)), model)
        )

    def _random(self, space: Space, count: int) -> Iterator[Schedule]:
        return _realized(space, [{}] * count, self._rng)

    def _remaining(self, standing: Standing, count: int) -> Iterator[Schedule]:
        """A thorough look for anything untried, before the space is called exhausted."""
        yield from self._seeds
        yield from self._random(standing.space, 16 * count + 64)
        for trial in self._ledger.ranked(standing):
            if candidate := self._decisions(standing.space, trial.schedule):
                yield from _realized(standing.space, neighbours(candidate, adjacent_only=False))


def mutate(parent: Candidate, rng: random.Random) -> Values:
    """Change one decision, or less often a few: some only pay off together."""
    values = dict(parent.values)
    free = [decision for decision in parent.decisions.values() if len(decision.options) > 1]
    odds = [_MUTATION_ODDS.get(decision.kind, 1.5) for decision in free]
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


def _alternatives(decision: Decision, adjacent_only: bool) -> list[Any]:
    at = decision.options.index(decision.value)
    reach = 1 if decision.ordered and adjacent_only else len(decision.options)
    return [option for i, option in enumerate(decision.options) if 0 < abs(i - at) <= reach]


def _realized(
    space: Space, choices: Iterable[Values], rng: random.Random | None = None
) -> Iterator[Schedule]:
    for values in choices:
        try:
            yield space.realize(values, rng).schedule
        except ScheduleError:
            continue


def _realize_origin(space: Space, schedule: Schedule) -> Candidate | None:
    """The decisions behind a schedule. One that was written by hand gets the defaults."""
    try:
        return space.realize(schedule.origin)
    except ScheduleError:
        return None


def _scores(
    standing: Standing, pool: Sequence[Schedule], model: CostModel
) -> dict[Schedule, float]:
    rows = [standing.features(schedule) for schedule in pool]
    return dict(zip(pool, np.asarray(model.predict(rows)).tolist(), strict=True)) if pool else {}


def _varied(scores: Mapping[Schedule, float]) -> list[Schedule]:
    """Best first, but a schedule that the model cannot tell from an earlier one waits."""
    repeats: dict[float, int] = {}
    keys = {}
    for schedule, score in scores.items():
        repeats[score] = repeats.get(score, -1) + 1
        keys[schedule] = 0.01 * repeats[score] - score
    return sorted(keys, key=keys.__getitem__)
