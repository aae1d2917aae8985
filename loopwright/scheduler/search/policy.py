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
from loopwright.scheduler.search.task_state import ELITE, SizeState, TaskState
from loopwright.scheduler.transfer import adapt, nearest_records, structure

Strategy: TypeAlias = Literal["full", "no_model", "random"]  # the last two are for comparisons

_SEEDS = 7  # transferred and constructed schedules, for each size
_TRANSFERRED = 3
_TRUSTED = 2  # constructed seeds that are measured whatever the cost model thinks of them
_POOL_PER_PICK = 8  # scoring them all takes about a fifth as long as measuring the pick
_CLOSE_SKETCH = 1.3  # another sketch is still bred from if it is within this factor of the best
_CROSSOVER_ODDS = 0.15
_RANDOM_ODDS = 0.05
_SCRAMBLED_SHARE = 0.3
_REFIT_ODDS = 0.5  # that a mutation also recomputes the decisions left at their defaults
_STALL = 24  # trials without a gain, after which every other batch is a descent
_SURVEY_GAP = 16  # a survey costs several trials' time, so each comes this many times later
_SURVEY_GENERATIONS, _SURVEY_PARENTS, _SURVEY_CHILDREN = 4, 8, 60


class SearchPolicy:
    """Proposes one kernel's candidates. `peers` are the other kernels that are being tuned."""

    def __init__(
        self,
        state: TaskState,
        rng: random.Random,
        initial: Sequence[Schedule],
        recorded: Callable[[], Sequence[Record]],
        peers: Sequence[TaskState] = (),
        strategy: Strategy = "full",
    ) -> None:
        self._peers, self._hurried, self._closing = peers, False, False
        self._model: CostModel | None = None
        self._state, self._rng, self._strategy = state, rng, strategy
        self._openers = self._first_schedules(initial)
        self._seeds = self._later_seeds(recorded) if strategy != "random" else iter(())
        self._batches = 0
        self._hinted: set[object] = set()
        self._survey_due = dict.fromkeys(state.size_states, 1)  # in trials
        self._picked: dict[Schedule, None] = {}
        self._decisions = lru_cache(maxsize=2 * ELITE * len(state.size_states))(_realize_origin)

    def propose(
        self, count: int, model: CostModel | None, *, closing: bool = False, hurried: bool = False
    ) -> list[Schedule]:
        """Up to `count` new schedules; none if the space is exhausted."""
        self._picked, self._hurried, self._closing = {}, hurried, closing
        self._model = model if self._strategy == "full" else None
        self._batches += 1
        self._take(self._openers, count, given=True)
        # Half of each batch is the model's to choose, from the first on.
        seeds = count if self._model is None else min(len(self._picked) + count // 2, count)
        self._take(self._seeds, seeds, given=True)
        size = self._state.size_states[-self._batches % len(self._state.size_states)]
        if len(self._picked) < count and self._strategy != "random":
            sources = (
                (self._from_peers, 8),
                (self._combined, 4),
                (self._survey, 2),
                (self._hints, 2 if self._model is None else 8),
            )
            for source, share in sources:
                room = len(self._picked) + max(count // share, 1)
                self._take(source(size), min(room, count))
            if closing or (self._state.stale > _STALL and self._rng.random() < 0.5):
                self._take(self._descend(size, count), count)
            elif count > 3 and self._rng.random() < 0.5:  # what the model would never choose
                self._take(self._scrambled(size, 4), len(self._picked) + 1)
            if len(self._picked) < count:
                self._take(self._evolve(size, count - len(self._picked)), count)
        for other in (size, *self._state.size_states):
            self._take(self._remaining(other, count), count)
        return list(self._picked)

    def _take(self, source: Iterable[Schedule], until: int, given: bool = False) -> None:
        """Schedules that are `given`, by the user or the records, are taken whatever they are."""
        fresh = (s for s in source if self._is_new(s) and (given or self._uses_threads(s)))
        while len(self._picked) < until and (schedule := next(fresh, None)) is not None:
            self._picked[schedule] = None

    def _uses_threads(self, schedule: Schedule) -> bool:
        return not all(size.wastes_threads(schedule) for size in self._state.size_states)

    def _is_new(self, schedule: Schedule) -> bool:
        return schedule not in self._picked and self._state.is_new(schedule)

    def _first_schedules(self, initial: Sequence[Schedule]) -> Iterator[Schedule]:
        """The default comes first: it becomes the baseline, and gains are stated against it."""
        size_states = self._state.size_states[::-1]
        yield from _realized(size_states[0].space, [{}])
        yield from initial
        yield from (size.incumbent.schedule for size in size_states if size.incumbent)
        for size in size_states[1:]:
            yield from _realized(size.space, [{}])

    def _later_seeds(self, recorded: Callable[[], Sequence[Record]]) -> Iterator[Schedule]:
        dag, setting = self._state.task.dag, self._state.setting
        lists = []
        for size in self._state.size_states[::-1]:
            others = [record for record in recorded() if record != size.stored]
            near = nearest_records(
                dag,
                size.dims,
                setting.target,
                setting.threads,
                others,
                count=_TRANSFERRED,
                close_only=False,
                hurried=self._hurried,
            )
            transferred = [candidate.schedule for candidate in adapt(size.space, near)]
            made = [candidate.schedule for candidate in size.space.constructed()[1:]]
            made = list(filter(self._uses_threads, made))
            made[_TRUSTED:] = self._best_first(size, made[_TRUSTED:])
            lists.append([*transferred, *made][:_SEEDS])
        for row in itertools.zip_longest(*lists):
            yield from (schedule for schedule in row if schedule is not None)

    def _from_peers(self, size: SizeState) -> Iterator[Schedule]:
        """What this run has found for the model's other kernels of the same structure."""
        ours = structure(self._state.task.dag)
        alike = [x for x in self._peers if x is not self._state and structure(x.task.dag) == ours]
        improved = [s for x in alike for s in x.size_states if s.best_cost < (s.first_cost or 0)]
        improved.sort(key=lambda other: abs(math.log((other.flops + 1) / (size.flops + 1))))
        changes = [departures(s.best.schedule.origin, s.defaults) for s in improved if s.best]
        return _realized(size.space, changes[:_TRANSFERRED])

    def _combined(self, size: SizeState) -> Iterator[Schedule]:
        """The changes of the best few trials together: gains that were found apart often add up."""
        changes: dict[str, Value] = {}
        for trial in self._state.ranked(size)[:4]:
            if trial.costs[size.place] < (size.first_cost or 0):
                changes = departures(trial.schedule.origin, size.defaults) | changes
                yield from _realized(size.space, [changes])

    def _survey(self, size: SizeState) -> Iterator[Schedule]:
        """Now and then, evolve the best and the constructed schedules on the cost model alone.
        That reaches gains which need several changes, none of which pays on its own."""
        model, trials = self._model, self._state.trials
        if model is None or self._closing or trials < self._survey_due[size]:
            return
        self._survey_due[size] = _SURVEY_GAP * trials
        ideas = [candidate.schedule for candidate in size.space.constructed()]
        scores = _scores(size, [*self._parents(size), *ideas], model)
        for _ in range(_SURVEY_GENERATIONS):
            liked = _varied(scores)[:_SURVEY_PARENTS]
            parents = list(filter(None, (self._decisions(size.space, s) for s in liked)))
            picks = self._rng.choices(parents, k=_SURVEY_CHILDREN) if parents else []
            changes = [departures(mutate(pick, self._rng), size.defaults) for pick in picks]
            children = dict.fromkeys(_realized(size.space, changes))
            scores |= _scores(size, [s for s in children if s not in scores], model)
        yield from _varied(scores)

    def _hints(self, size: SizeState) -> Iterator[Schedule]:
        """The rules' suggestions in their own order, each offered once for each sketch."""
        for key, schedule in self._suggested(size):
            self._hinted.add(key)
            yield schedule

    def _suggested(self, size: SizeState) -> Iterator[tuple[object, Schedule]]:
        """The best schedule with each suggested change that `_hints` has not offered."""
        if (best := self._best(size)) is None:
            return
        changes = departures(best.values, size.defaults)
        for name, option in best.hints():
            if (key := (size, sketch_of(best), name, option)) not in self._hinted:
                yield from ((key, x) for x in _realized(size.space, [changes | {name: option}]))

    def _best_first(self, size: SizeState, pool: list[Schedule]) -> list[Schedule]:
        """In the cost model's order, if there is a model."""
        return pool if self._model is None else _varied(_scores(size, pool, self._model))

    def _best(self, size: SizeState) -> Candidate | None:
        best = size.best
        return None if best is None else self._decisions(size.space, best.schedule)

    def _parents(self, size: SizeState) -> list[Schedule]:
        """Fastest first, but each close sketch's best moves up, since it has had fewer trials."""
        ranked = self._state.ranked(size)[:ELITE]
        heads: dict[object, Schedule] = {}
        for trial in ranked:
            close = trial.costs[size.place] < _CLOSE_SKETCH * size.best_cost
            if close and (candidate := self._decisions(size.space, trial.schedule)):
                heads.setdefault(sketch_of(candidate), trial.schedule)
        schedules = [trial.schedule for trial in ranked]
        return list(dict.fromkeys([*schedules[:3], *list(heads.values())[:3], *schedules]))

    def _evolve(self, size: SizeState, count: int) -> list[Schedule]:
        """Two generations, the second bred from those of the first that the model likes.

        The rules' suggestions are part of the first, so the model decides which are measured.
        """
        ranked, model = self._parents(size), self._model
        if model is None:
            return self._breed(size, ranked, count)
        first = self._breed(size, ranked, count * _POOL_PER_PICK * 5 // 8)
        first += filter(self._is_new, (schedule for _, schedule in self._suggested(size)))
        scores = _scores(size, first, model)
        liked = sorted(first, key=lambda schedule: -scores[schedule])
        second = self._breed(size, liked[:count], count * _POOL_PER_PICK * 3 // 8)
        scores |= _scores(size, second, model)
        return _varied(scores)

    def _breed(self, size: SizeState, parents: Sequence[Schedule], count: int) -> list[Schedule]:
        """Parents come best first, and the earlier ones are chosen more often."""
        space = size.space

        def parent() -> Candidate | None:
            rank = int(self._rng.expovariate(1 / 3)) % len(parents)
            return self._decisions(space, parents[rank])

        children: dict[Schedule, None] = {}
        for _ in range(3 * count):
            luck = self._rng.random()
            if not parents or luck < _RANDOM_ODDS or (mother := parent()) is None:
                found = self._scrambled(size, 1)
            elif luck < _RANDOM_ODDS + _CROSSOVER_ODDS and (father := parent()):
                found = _realized(space, [crossover(mother, father, self._rng)])
            else:
                values = mutate(mother, self._rng)
                if self._rng.random() < _REFIT_ODDS:
                    values = departures(values, size.defaults)
                found = _realized(space, [values])
            children.update(dict.fromkeys(filter(self._is_new, found)))
            if len(children) >= count:
                break
        return list(children)

    def _descend(self, size: SizeState, count: int) -> list[Schedule]:
        """The untried schedules that are one step along one decision from the best one."""
        best = self._best(size)
        steps = list(neighbours(best, adjacent_only=True)) if best else []
        self._rng.shuffle(steps)
        fresh = filter(self._is_new, _realized(size.space, steps))
        if self._model is None:
            return list(itertools.islice(fresh, count))
        pool = list(itertools.islice(fresh, count * _POOL_PER_PICK))
        return _varied(_scores(size, pool, self._model))

    def _scrambled(self, size: SizeState, count: int) -> Iterator[Schedule]:
        """The best schedule with some decisions redrawn. Redrawing all gives far slower ones."""
        values = size.best.schedule.origin if size.best else {}
        for _ in range(count):
            kept = {name: v for name, v in values.items() if self._rng.random() > _SCRAMBLED_SHARE}
            yield from _realized(size.space, [kept], self._rng)

    def _remaining(self, size: SizeState, count: int) -> Iterator[Schedule]:
        """A thorough look for anything untried, before the space is called exhausted."""
        yield from self._seeds
        yield from _realized(size.space, [{}] * (16 * count + 64), self._rng)
        for trial in self._state.ranked(size):
            if candidate := self._decisions(size.space, trial.schedule):
                yield from _realized(size.space, neighbours(candidate, adjacent_only=False))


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


def _scores(size: SizeState, pool: Sequence[Schedule], model: CostModel) -> dict[Schedule, float]:
    rows = [size.features(schedule) for schedule in pool]
    return dict(zip(pool, np.asarray(model.predict(rows)).tolist(), strict=True)) if pool else {}


def _varied(scores: Mapping[Schedule, float]) -> list[Schedule]:
    """Highest score first, with a small penalty for each earlier schedule of the same score."""
    repeats: dict[float, int] = {}
    keys = {}
    for schedule, score in scores.items():
        repeats[score] = repeats.get(score, -1) + 1
        keys[schedule] = 0.01 * repeats[score] - score
    return sorted(keys, key=keys.__getitem__)
