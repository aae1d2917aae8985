"""What is known about one kernel: the schedules tried, and the leader at each of its sizes."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from loopwright import __version__
from loopwright.errors import ScheduleError
from loopwright.loop_state import Schedule
from loopwright.records import Record, Status
from loopwright.scheduler import features
from loopwright.scheduler.chooser import first_usable
from loopwright.scheduler.cost_model import CostModel
from loopwright.scheduler.measure.bench import Problem
from loopwright.scheduler.measure.binary import Binary
from loopwright.scheduler.measure.measurer import dag_json, unhurried_seconds
from loopwright.scheduler.measure.process import Failure
from loopwright.scheduler.space import Space, Value
from loopwright.scheduler.task import KernelResult, Task
from loopwright.target import Target

ELITE = 24  # trials kept whole for each size; the others leave a hash and a row of features
_REPLAYED = 96  # of the history, for the elite and the cost model
_REAL_GAIN = 0.99


@dataclass(frozen=True, slots=True)
class Setting:
    target: Target
    threads: int
    winograd: bool = True


@dataclass(eq=False, slots=True)
class Trial:
    schedule: Schedule
    costs: list[float]  # drift-free seconds at each size; infinite if unknown
    binary: Binary | None = None
    checked: bool = False


class Standing:
    """One kernel at one combination of sizes.

    Every timing is a ratio to the yardstick, run beside it. The yardstick seldom changes, so
    errors do not add up from one leader to the next.
    """

    def __init__(self, task: Task, place: int, setting: Setting) -> None:
        self.place, self.sizes = place, task.named(task.points[place])
        self.flops = task.flops(task.points[place])
        self.problem = Problem(
            dag_json(task.dag), task.points[place], setting.threads, task.footprint
        )
        self._dag, self._setting = task.dag, setting
        self.leader: Trial | None = None  # the fastest that passed the check
        self.yardstick: Trial | None = None
        self.stored: Record | None = None  # the best in the records
        self.champion: Trial | None = None  # its schedule, unless that is unusable
        self.first_cost: float | None = None
        self.drift = 1.0

    @cached_property
    def space(self) -> Space:
        setting = self._setting
        return Space(
            self._dag, setting.target, setting.threads, self.sizes, winograd=setting.winograd
        )

    @cached_property
    def default(self) -> Schedule:
        try:
            return self.space.realize({}).schedule
        except ScheduleError:
            return Schedule(self._dag)

    @property
    def defaults(self) -> Mapping[str, Value]:
        return self.default.origin

    @property
    def best_cost(self) -> float:
        return math.inf if self.leader is None else self.leader.costs[self.place]

    @property
    def best_seconds(self) -> float | None:
        return None if self.leader is None else self.best_cost * self.drift

    @property
    def first_seconds(self) -> float | None:
        return None if self.first_cost is None else self.first_cost * self.drift

    @property
    def expected_seconds(self) -> float:
        return self.best_seconds or unhurried_seconds(self.flops)

    def features(self, schedule: Schedule) -> np.ndarray:
        return features.beside(self._extract(schedule), self._default_features)

    @cached_property
    def _default_features(self) -> np.ndarray:
        return self._extract(self.default)

    def _extract(self, schedule: Schedule) -> np.ndarray:
        return features.extract(schedule, self.sizes, self._setting.target, self._setting.threads)

    def record(
        self, schedule: Schedule, cost: float, status: Status, error: str | None = None
    ) -> Record:
        return Record.of(
            schedule,
            target=self._setting.target.name,
            threads=self._setting.threads,
            dims=self.sizes,
            latency_seconds=None if error is not None else cost * self.drift,
            drift=self.drift,
            status=status,
            error=error,
        )


class Ledger:
    def __init__(self, task: Task, setting: Setting, model: CostModel) -> None:
        self.task, self.setting, self._model = task, setting, model
        self.standings = [Standing(task, place, setting) for place in range(len(task.points))]
        self.elite: list[Trial] = []
        self.binaries: set[bytes] = set()  # digests of what was timed
        self.trials = 0
        self.seconds = 0.0  # spent on those trials
        self.stale = 0  # trials since a leader was clearly beaten
        self.repeats = 0  # candidates in a row whose code had been timed before
        self.exhausted = False
        self.unconfirmed = False
        self.failure: Failure | None = None  # the first
        self._tried: set[bytes] = set()

    @property
    def has_best(self) -> bool:
        return all(standing.leader is not None for standing in self.standings)

    def is_new(self, schedule: Schedule) -> bool:
        return _identity(schedule.steps) not in self._tried

    def mark_tried(self, schedule: Schedule) -> None:
        self._tried.add(_identity(schedule.steps))

    def ranked(self, standing: Standing) -> list[Trial]:
        known = [trial for trial in self.elite if trial.costs[standing.place] < math.inf]
        return sorted(known, key=lambda trial: trial.costs[standing.place])

    def count(self, trial: Trial) -> None:
        """Add a trial that this run has made."""
        self.mark_tried(trial.schedule)
        if trial.binary is not None:
            self.binaries.add(trial.binary.digest)
        self.trials, self.stale, self.repeats = self.trials + 1, self.stale + 1, 0
        self.enter(trial)

    def enter(self, trial: Trial) -> None:
        """Add a measured trial, which leads wherever it is the fastest if it was checked."""
        for standing in self.standings:
            cost = trial.costs[standing.place]
            self._model.observe(standing, standing.features(trial.schedule), cost)
            if trial.checked and cost < standing.best_cost:
                if cost < _REAL_GAIN * standing.best_cost:
                    self.stale = 0
                standing.leader = trial
        self.elite.append(trial)
        if len(self.elite) > 2 * ELITE * len(self.standings):
            kept = {trial for s in self.standings for trial in self.ranked(s)[:ELITE]}
            kept.update(t for s in self.standings for t in (s.leader, s.champion) if t is not None)
            self.elite = [trial for trial in self.elite if trial in kept]

    def discard(self, trial: Trial) -> None:
        """Forget a trial that failed after it was entered."""
        self.elite = [other for other in self.elite if other is not trial]
        for standing in self.standings:
            runner_up = next((other for other in self.ranked(standing) if other.checked), None)
            standing.leader = runner_up if standing.leader is trial else standing.leader
            standing.yardstick = runner_up if standing.yardstick is trial else standing.yardstick
            standing.champion = None if standing.champion is trial else standing.champion

    def resume(self, history: Iterable[Record]) -> None:
        """Take in the records that are new to this ledger, its own earlier runs' or others'."""
        places = {sizes: place for place, sizes in enumerate(self.task.points)}
        costs: dict[bytes, dict[int, Record]] = {}
        trusted: list[list[Record]] = [[] for _ in places]
        for record in history:
            if (place := places.get(record.sizes)) is None:
                continue
            if record.status == "failed" and record.version != __version__:
                continue  # the bug may be gone
            if record.is_trusted:
                trusted[place].append(record)
            if (key := _stored_identity(record)) not in self._tried:
                known = costs.setdefault(key, {}).setdefault(place, record)
                costs[key][place] = min(
                    known, record, key=lambda r: (r.status != "confirmed", r.cost)
                )
        complete = []
        for key, records in costs.items():
            if any(record.status == "failed" for record in records.values()):
                self._tried.add(key)
            elif len(records) == len(places):
                self._tried.add(key)
                complete.append([records[place] for place in range(len(places))])
        self._replay(complete)
        for standing, candidates in zip(self.standings, trusted, strict=True):
            self._adopt(standing, sorted(candidates, key=lambda record: record.rank))

    def _replay(self, history: list[list[Record]]) -> None:
        """The best at each size, and a spread of the rest so that the model sees slow ones too."""
        chosen = dict.fromkeys(range(0, len(history), len(history) // _REPLAYED + 1))
        for place in range(len(self.standings)):
            by_cost = sorted(range(len(history)), key=lambda row: history[row][place].cost)
            chosen.update(dict.fromkeys(by_cost[:ELITE]))
        for records in (history[row] for row in chosen):
            if found := first_usable(self.task.dag, records[:1], winograd=self.setting.winograd):
                self.enter(Trial(found[1], [record.cost for record in records]))

    def _adopt(self, standing: Standing, ranked: list[Record]) -> None:
        """Make the stored best the leader and the yardstick, which puts new costs on its scale."""
        if not ranked or (standing.stored is not None and standing.stored.id == ranked[0].id):
            return
        usable = first_usable(self.task.dag, ranked, winograd=self.setting.winograd)
        if usable is None:
            return
        record, schedule = usable
        trial = next((known for known in self.elite if known.schedule == schedule), None)
        if trial is None:
            self.elite.append(trial := Trial(schedule, [math.inf] * len(self.standings)))
        trial.costs[standing.place] = record.cost
        standing.stored, standing.drift = record, record.drift
        standing.champion = standing.leader = standing.yardstick = trial
        standing.first_cost = standing.first_cost or record.cost
        self.unconfirmed |= record.status != "confirmed"

    def results(self) -> list[KernelResult]:
        task, rows = self.task, []
        for standing, sizes in zip(self.standings, task.points, strict=True):
            failed = standing.leader is None and self.failure is not None
            rows.append(
                KernelResult(
                    name=task.name,
                    workload_key=task.dag.workload_key,
                    dims=standing.sizes,
                    weight=max(use.calls for use in task.uses if use.sizes == sizes),
                    flops=standing.flops,
                    trials=self.trials,
                    first_seconds=standing.first_seconds,
                    best_seconds=standing.best_seconds,
                    schedule=standing.leader.schedule if standing.leader else None,
                    exhausted=self.exhausted,
                    error=self.failure.message if failed and self.failure else None,
                )
            )
        return rows


def _identity(steps: object) -> bytes:
    return hashlib.blake2b(json.dumps(steps).encode(), digest_size=12).digest()


def _stored_identity(record: Record) -> bytes:
    stored = json.loads(record.schedule_json)
    return _identity(stored.get("steps") if isinstance(stored, dict) else stored)
