"""Which schedules to measure next: seeds first, then evolution, and at last coordinate descent."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np

from loopwright.errors import ScheduleError
from loopwright.loop_state import Schedule
from loopwright.records import Record
from loopwright.scheduler.cost_model.model import CostModel
from loopwright.scheduler.rules.mutation import (
    Values,
    crossover,
    departures,
    mutate,
    neighbours,
    sketch_of,
)
from loopwright.scheduler.rules.space import Candidate, Space, Value
from loopwright.scheduler.search.task_state import ELITE, Ledger, Standing
from loopwright.scheduler.transfer import adapt, nearest_records, structure

Strategy: TypeAlias = Literal["full", "no_model", "random"]  # the last two are for comparisons

_SEEDS = 7  # borrowed and constructed schedules, for each size
_BORROWED = 3
_POOL_PER_PICK = 8  # scoring them all takes about a fifth as long as measuring the pick
_CONTENDER = 1.3  # another sketch whose best is within this of the leader is still bred from
_CROSSOVER_ODDS = 0.15
_RANDOM_ODDS = 0.05
_SCRAMBLED_SHARE = 0.3
_REFIT_ODDS = 0.5  # that the decisions left at their defaults follow a mutation
_STALL = 24  # trials without a gain, after which every other batch is a descent
_SURVEY_GAP = 16  # a survey costs several trials' time, so each comes this many times later
_SURVEY_GENERATIONS, _SURVEY_PARENTS, _SURVEY_CHILDREN = 4, 8, 60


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
        self._peers, self._hurried, self._closing = peers, False, False
        self._model: CostModel | None = None
        self._ledger, self._rng, self._strategy = ledger, rng, strategy
        self._openers = self._first_schedules(initial)
        self._seeds = self._later_seeds(recorded) if strategy != "random" else iter(())
        self._batches = 0
        self._hinted: set[object] = set()
        self._survey_due = dict.fromkeys(ledger.standings, _SEEDS)  # in trials
        self._picked: dict[Schedule, None] = {}
        self._decisions = lru_cache(maxsize=2 * ELITE * len(ledger.standings))(_realize_origin)

    def propose(
        self, count: int, model: CostModel | None, *, closing: bool = False, hurried: bool = False
    ) -> list[Schedule]:
        """Up to `count` new schedules; none if the space is exhausted."""
        self._picked, self._hurried, self._closing = {}, hurried, closing
        self._model = model if self._strategy == "full" else None
        self._batches += 1
        self._take(self._openers, count)
        self._take(self._seeds, count)
        standing = self._ledger.standings[-self._batches % len(self._ledger.standings)]
        if len(self._picked) < count and self._strategy != "random":
            sources = (
                (self._from_peers, 8),
                (self._combined, 4),
                (self._survey, 2),
                (self._hints, 2),
            )
            for source, share in sources:
                room = len(self._picked) + max(count // share, 1)
                self._take(source(standing), min(room, count))
            if closing or (self._ledger.stale > _STALL and self._rng.random() < 0.5):
                self._take(self._descend(standing, count), count)
            elif count > 3 and self._rng.random() < 0.5:  # what the model would never choose
                self._take(self._scrambled(standing, 4), len(self._picked) + 1)
            if len(self._picked) < count:
                self._take(self._evolve(standing, count - len(self._picked)), count)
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
            borrowed = [candidate.schedule for candidate in adapt(standing.space, near)]
            made = [candidate.schedule for candidate in standing.space.constructed()[1:]]
            lists.append([*borrowed, *made][:_SEEDS])
        for row in itertools.zip_longest(*lists):
            yield from (schedule for schedule in row if schedule is not None)

    def _from_peers(self, standing: Standing) -> Iterator[Schedule]:
        """What this run has found for the model's other kernels of the same structure."""
        ours = structure(self._ledger.task.dag)
        alike = [x for x in self._peers if x is not self._ledger and structure(x.task.dag) == ours]
        improved = [s for x in alike for s in x.standings if s.best_cost < (s.first_cost or 0)]
        improved.sort(key=lambda other: abs(math.log((other.flops + 1) / (standing.flops + 1))))
        changes = [departures(s.leader.schedule.origin, s.defaults) for s in improved if s.leader]
        return _realized(standing.space, changes[:_BORROWED])

    def _combined(self, standing: Standing) -> Iterator[Schedule]:
        """The changes of the best few trials together: gains that were found apart often add up."""
        changes: dict[str, Value] = {}
        for trial in self._ledger.ranked(standing)[:4]:
            if trial.costs[standing.place] < (standing.first_cost or 0):
                changes = departures(trial.schedule.origin, standing.defaults) | changes
                yield from _realized(standing.space, [changes])

    def _survey(self, standing: Standing) -> Iterator[Schedule]:
        """Now and then, generations that only the model judges, from the rules' ideas and the best
        trials. They reach gains that need several changes, none of which pays on its own."""
        model, trials = self._model, self._ledger.trials
        if model is None or self._closing or trials < self._survey_due[standing]:
            return
        self._survey_due[standing] = _SURVEY_GAP * trials
        ideas = [candidate.schedule for candidate in standing.space.constructed()]
        scores = _scores(standing, [*self._parents(standing), *ideas], model)
        for _ in range(_SURVEY_GENERATIONS):
            liked = _varied(scores)[:_SURVEY_PARENTS]
            parents = list(filter(None, (self._decisions(standing.space, s) for s in liked)))
            picks = self._rng.choices(parents, k=_SURVEY_CHILDREN) if parents else []
            changes = [departures(mutate(pick, self._rng), standing.defaults) for pick in picks]
            children = dict.fromkeys(_realized(standing.space, changes))
            scores |= _scores(standing, [s for s in children if s not in scores], model)
        yield from _varied(scores)

    def _hints(self, standing: Standing) -> Iterator[Schedule]:
        """The leader with each change that the rules think promising, once for each sketch."""
        if (leader := self._leader(standing)) is None:
            return
        changes = departures(leader.values, standing.defaults)
        for name, option in leader.hints():
            if (key := (standing, sketch_of(leader), name, option)) not in self._hinted:
                self._hinted.add(key)
                yield from _realized(standing.space, [changes | {name: option}])

    def _leader(self, standing: Standing) -> Candidate | None:
        leader = standing.leader
        return None if leader is None else self._decisions(standing.space, leader.schedule)

    def _parents(self, standing: Standing) -> list[Schedule]:
        """Best first, but each close sketch's best comes early: it has had fewer trials."""
        ranked = self._ledger.ranked(standing)[:ELITE]
        heads: dict[object, Schedule] = {}
        for trial in ranked:
            close = trial.costs[standing.place] < _CONTENDER * standing.best_cost
            if close and (candidate := self._decisions(standing.space, trial.schedule)):
                heads.setdefault(sketch_of(candidate), trial.schedule)
        schedules = [trial.schedule for trial in ranked]
        return list(dict.fromkeys([*schedules[:3], *list(heads.values())[:3], *schedules]))

    def _evolve(self, standing: Standing, count: int) -> list[Schedule]:
        """Two generations, the second bred from those of the first that the model likes."""
        ranked, model = self._parents(standing), self._model
        if model is None:
            return self._breed(standing, ranked, count)
        first = self._breed(standing, ranked, count * _POOL_PER_PICK * 5 // 8)
        scores = _scores(standing, first, model)
        liked = sorted(first, key=lambda schedule: -scores[schedule])
        second = self._breed(standing, liked[:count], count * _POOL_PER_PICK * 3 // 8)
        scores |= _scores(standing, second, model)
        return _varied(scores)

    def _breed(self, standing: Standing, parents: Sequence[Schedule], count: int) -> list[Schedule]:
        """Parents come best first, and the earlier ones are chosen more often."""
        space = standing.space

        def parent() -> Candidate | None:
            rank = int(self._rng.expovariate(1 / 3)) % len(parents)
            return self._decisions(space, parents[rank])

        children: dict[Schedule, None] = {}
        for _ in range(3 * count):
            luck = self._rng.random()
            if not parents or luck < _RANDOM_ODDS or (mother := parent()) is None:
                found = self._scrambled(standing, 1)
            elif luck < _RANDOM_ODDS + _CROSSOVER_ODDS and (father := parent()):
                found = _realized(space, [crossover(mother, father, self._rng)])
            else:
                values = mutate(mother, self._rng)
                if self._rng.random() < _REFIT_ODDS:
                    values = departures(values, standing.defaults)
                found = _realized(space, [values])
            children.update(dict.fromkeys(filter(self._is_new, found)))
            if len(children) >= count:
                break
        return list(children)

    def _descend(self, standing: Standing, count: int) -> list[Schedule]:
        """The untried schedules that are one step along one decision from the leader."""
        leader = self._leader(standing)
        steps = list(neighbours(leader, adjacent_only=True)) if leader else []
        self._rng.shuffle(steps)
        fresh = filter(self._is_new, _realized(standing.space, steps))
        if self._model is None:
            return list(itertools.islice(fresh, count))
        pool = list(itertools.islice(fresh, count * _POOL_PER_PICK))
        return _varied(_scores(standing, pool, self._model))

    def _scrambled(self, standing: Standing, count: int) -> Iterator[Schedule]:
        """The leader with some decisions drawn afresh. Drawing all gives far slower schedules."""
        values = standing.leader.schedule.origin if standing.leader else {}
        for _ in range(count):
            kept = {name: v for name, v in values.items() if self._rng.random() > _SCRAMBLED_SHARE}
            yield from _realized(standing.space, [kept], self._rng)

    def _random(self, space: Space, count: int) -> Iterator[Schedule]:
        return _realized(space, [{}] * count, self._rng)

    def _remaining(self, standing: Standing, count: int) -> Iterator[Schedule]:
        """A thorough look for anything untried, before the space is called exhausted."""
        yield from self._seeds
        yield from self._random(standing.space, 16 * count + 64)
        for trial in self._ledger.ranked(standing):
            if candidate := self._decisions(standing.space, trial.schedule):
                yield from _realized(standing.space, neighbours(candidate, adjacent_only=False))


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
