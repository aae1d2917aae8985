"""What is known about one kernel: the schedules tried, and the best at each of its sizes."""

from __future__ import annotations

import hashlib
import json
import math
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from loopwright import __version__
from loopwright.errors import ScheduleError
from loopwright.loop_state import Schedule
from loopwright.options import DEFAULT_OPTIONS, Options
from loopwright.records import Record, Status, ranked
from loopwright.records.ranking import refuted
from loopwright.records.record import MAX_DRIFT
from loopwright.scheduler.cost_model import features
from loopwright.scheduler.cost_model.model import CostModel
from loopwright.scheduler.dispatch import first_usable
from loopwright.scheduler.measure.bench import Problem
from loopwright.scheduler.measure.binary import Binary
from loopwright.scheduler.measure.measurer import Failure, dag_json, unhurried_seconds
from loopwright.scheduler.rules.space import Space, Value
from loopwright.scheduler.task import KernelResult, Task
from loopwright.target import Target
from loopwright.target.backend import backend_of

ELITE = 24  # the fastest trials at each size are kept; others leave only a hash and features
_REPLAYED = 96  # stored schedules, beyond the fastest, that the cost model is shown
_REAL_GAIN = 0.99
_LONG_CYCLES = 20_000  # for each thread; sharing out a shorter kernel may cost more than it saves
_LEAST_BUSY = 0.88
_CREDIBLE = 0.5, 1000.0  # the range of a recorded time, as a multiple of the best one timed here


@dataclass(frozen=True, slots=True)
class Setting:
    target: Target
    threads: int
    options: Options = DEFAULT_OPTIONS


@dataclass(eq=False, slots=True)
class Trial:
    schedule: Schedule
    costs: list[float]  # drift-free seconds at each size; infinite if unknown
    binary: Binary | None = None
    checked: bool = False
    timed: set[int] = field(default_factory=set)  # the sizes at which this tuner measured it

    def set_cost(self, place: int, cost: float) -> None:
        """Take a cost that this tuner has measured."""
        self.costs[place] = cost
        self.timed.add(place)


class SizeState:
    """One kernel at one combination of sizes.

    Every timing is a ratio to the baseline, run beside it. The baseline seldom changes, so
    errors do not add up from one best to the next. Its cost is always this tuner's own timing:
    a record is only a claim, and never sets the scale.
    """

    def __init__(self, task: Task, place: int, setting: Setting) -> None:
        self.place, self.dims = place, task.named(task.points[place])
        self.flops = task.flops(task.points[place])
        self.problem = Problem(
            dag_json(task.dag), task.points[place], setting.threads, task.footprint
        )
        self._dag, self._setting = task.dag, setting
        self.best: Trial | None = None  # the fastest that passed the check
        self.baseline: Trial | None = None
        self.claims: list[Record] = []  # the records that may be the best, the best first
        self.stored: Record | None = None  # the first of them that can be used
        self.incumbent: Trial | None = None  # the trial of that record's schedule
        self.verified: set[str] = set()  # the ids of claims that this tuner's timing bears out
        self.pace = 1.0  # this tuner's costs over the recorded ones
        self.first_cost: float | None = None
        self.drift = 1.0

    @cached_property
    def space(self) -> Space:
        setting = self._setting
        return Space(self._dag, setting.target, setting.threads, self.dims, setting.options)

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
        return math.inf if self.best is None else self.best.costs[self.place]

    @property
    def best_seconds(self) -> float | None:
        return None if self.best is None else self.best_cost * self.drift

    @property
    def first_seconds(self) -> float | None:
        return self.best_seconds if self.first_cost is None else self.first_cost * self.drift

    @property
    def expected_seconds(self) -> float:
        measured = self.best_seconds if self.is_timed else None
        return measured or unhurried_seconds(self.flops)

    @property
    def is_timed(self) -> bool:
        """Whether the best's cost was measured by this tuner."""
        return self.best is not None and self.place in self.best.timed

    @property
    def unverified(self) -> Record | None:
        """The stored best, if it has yet to be timed here."""
        return None if self.stored is None or self.stored.id in self.verified else self.stored

    def claim(self, record: Record) -> None:
        """Take in a record that this tuner has made."""
        self.claims = ranked([*self.claims, record])
        self.verified.add(record.id)

    def believed(self, record: Record) -> float | None:
        """A recorded cost on this tuner's scale, and never ahead of the best; None if absurd."""
        pace = self.pace if 1 / MAX_DRIFT <= self.pace <= MAX_DRIFT else 1.0
        ratio = record.cost * pace / self.best_cost
        if ratio < 1 and self.pace > MAX_DRIFT and record in self.claims:
            return self.best_cost  # it ranked behind a false record, so it is remeasured
        return max(ratio, 1.0) * self.best_cost if _CREDIBLE[0] <= ratio <= _CREDIBLE[1] else None

    def wastes_threads(self, schedule: Schedule) -> bool:
        """Whether it leaves threads idle that the default keeps busy, in a kernel that is long.

        Such a schedule ties or wins only while the threads share a core, as a virtual machine's
        may for seconds on end. Timing it then would make a loser the best.
        """
        if not backend_of(self._setting.target).is_host or self._setting.threads == 1:
            return False
        busy, cycles = self._default_thread_use
        return cycles > _LONG_CYCLES and self._thread_use(schedule)[0] < _LEAST_BUSY * busy

    @cached_property
    def _default_thread_use(self) -> tuple[float, float]:
        return self._thread_use(self.default)

    def _thread_use(self, schedule: Schedule) -> tuple[float, float]:
        return features.thread_use(schedule, self.dims, self._setting.target, self._setting.threads)

    def features(self, schedule: Schedule) -> np.ndarray:
        return features.beside(
            self._extract(schedule), self._default_features, self.problem.footprint
        )

    @cached_property
    def _default_features(self) -> np.ndarray:
        return self._extract(self.default)

    def _extract(self, schedule: Schedule) -> np.ndarray:
        return backend_of(self._setting.target).features(schedule, self.dims, self._setting.threads)

    def record(
        self, schedule: Schedule, cost: float, status: Status, error: str | None = None
    ) -> Record:
        return Record.of(
            schedule,
            target=self._setting.target.name,
            threads=self._setting.threads,
            dims=self.dims,
            latency_seconds=None if error is not None else cost * self.drift,
            drift=self.drift,
            status=status,
            error=error,
        )


class TaskState:
    """One kernel's search so far: its trials, its stored history, and a state for each size."""

    def __init__(self, task: Task, setting: Setting, model: CostModel) -> None:
        setting = replace(setting, options=setting.options.for_kernel(winograd_safe=task.winograd))
        self.task, self.setting, self._model = task, setting, model
        self.size_states = [SizeState(task, place, setting) for place in range(len(task.points))]
        self.elite: list[Trial] = []
        self.binaries: set[bytes] = set()  # digests of what was timed
        self.trials = 0
        self.seconds = 0.0  # spent on those trials
        self.stale = 0  # trials since a best was clearly beaten
        self.repeats = 0  # candidates in a row whose code had been timed before
        self.exhausted = False
        self.unconfirmed = False
        self.failure: Failure | None = None  # the first that occurred
        self._tried: set[bytes] = set()
        self._discarded: set[Schedule] = set()
        self._history: dict[bytes, list[Record]] = {}  # a schedule's record at each size

    @property
    def has_best(self) -> bool:
        return all(size.best is not None for size in self.size_states)

    def is_new(self, schedule: Schedule) -> bool:
        return _identity(schedule.steps) not in self._tried

    def mark_tried(self, schedule: Schedule) -> None:
        self._tried.add(_identity(schedule.steps))

    def ranked(self, size: SizeState) -> list[Trial]:
        known = [trial for trial in self.elite if trial.costs[size.place] < math.inf]
        return sorted(known, key=lambda trial: trial.costs[size.place])

    def count(self, trial: Trial) -> None:
        """Add a trial that this run has made."""
        self.mark_tried(trial.schedule)
        if trial.binary is not None:
            self.binaries.add(trial.binary.digest)
        self.trials, self.stale, self.repeats = self.trials + 1, self.stale + 1, 0
        self.enter(trial)

    def enter(self, trial: Trial) -> None:
        """Add a measured trial. If it was checked, it is the best wherever it is the fastest."""
        for size in self.size_states:
            cost = trial.costs[size.place]
            self._model.observe(size, size.features(trial.schedule), cost)
            if trial.checked and cost < size.best_cost:
                if cost < _REAL_GAIN * size.best_cost:
                    self.stale = 0
                size.best = trial
        self.elite.append(trial)
        if len(self.elite) > 2 * ELITE * len(self.size_states):
            kept = {trial for s in self.size_states for trial in self.ranked(s)[:ELITE]}
            kept.update(t for s in self.size_states for t in (s.best, s.incumbent) if t is not None)
            kept.update(t for t in self.elite if self.is_untimed_default(t))
            self.elite = [trial for trial in self.elite if trial in kept]

    def is_untimed_default(self, trial: Trial) -> bool:
        return any(
            s.place not in trial.timed and trial.schedule.steps == s.default.steps
            for s in self.size_states
        )

    def discard(self, trial: Trial) -> None:
        """Forget a trial that failed after it was entered."""
        self.elite = [other for other in self.elite if other is not trial]
        self._discarded.add(trial.schedule)
        for size in self.size_states:
            sound = (t for t in self.ranked(size) if t.checked and size.place in t.timed)
            runner_up = next(sound, None)
            size.best = runner_up if size.best is trial else size.best
            size.baseline = runner_up if size.baseline is trial else size.baseline
            if size.incumbent is trial:
                self.adopt(size)

    def resume(self, history: Iterable[Record]) -> None:
        """Take in the records not seen before, whether from an earlier run or another tuner."""
        places = {sizes: place for place, sizes in enumerate(self.task.points)}
        records = [record for record in history if record.sizes in places]
        for size, sizes in zip(self.size_states, places, strict=True):
            size.claims = ranked(record for record in records if record.sizes == sizes)
            self.adopt(size)
        false, here = refuted(records), (__version__, platform.node())
        found: dict[bytes, dict[int, Record]] = {}
        for record in records:
            if record.status == "failed" and (record.version, record.machine) != here:
                continue  # the bug may be gone, or may be that machine's
            if (key := _stored_identity(record)) not in self._tried:
                known = found.setdefault(key, {}).setdefault(place := places[record.sizes], record)
                found[key][place] = min(
                    known, record, key=lambda r: (r in false, r.status != "confirmed", r.cost)
                )
        for key, by_place in found.items():
            if any(record.status == "failed" for record in by_place.values()):
                # With no best to fall back on, a record must not rule out the default.
                if self.has_best or key not in self._default_keys():
                    self._tried.add(key)
            elif len(by_place) == len(places):
                self._tried.add(key)
                self._history[key] = [by_place[place] for place in range(len(places))]

    def adopt(self, size: SizeState) -> None:
        """Find the incumbent. Until something is timed here, it is the best, at its stored cost."""
        size.stored = size.incumbent = None
        while size.claims and size.incumbent is None:
            if (schedule := self.usable(size.claims[0])) and schedule not in self._discarded:
                size.stored, size.incumbent = size.claims[0], self._trial_of(schedule)
            else:
                del size.claims[0]
        if not size.is_timed:
            size.best = size.incumbent
        if (record := size.stored) is not None and (trial := size.incumbent) is not None:
            self.unconfirmed |= record.status != "confirmed"
            if size.place not in trial.timed:
                trial.costs[size.place] = record.cost

    def usable(self, record: Record) -> Schedule | None:
        found = first_usable(self.task.dag, [record], self.setting.options)
        return None if found is None else found[1]

    def claims_for(self, size: SizeState, schedule: Schedule) -> list[Record]:
        key = _identity(schedule.steps)
        stored = [size.stored] if size.incumbent and size.incumbent.schedule == schedule else []
        return [r for r in size.claims if r in stored or _stored_identity(r) == key]

    def recall(self) -> None:
        """Enter the history, once there are timings of our own to compare it with.

        That is the best at each size, the defaults, and a spread of the rest so that the model
        sees slow ones too. A schedule whose recorded time is absurd may be tried again.
        """
        if not self._history or not all(size.is_timed for size in self.size_states):
            return
        history, self._history = self._history, {}
        costs: dict[bytes, list[float]] = {}
        for key, records in history.items():
            believed = [s.believed(r) for s, r in zip(self.size_states, records, strict=True)]
            if None in believed:
                self._tried.discard(key)
            else:
                costs[key] = [cost for cost in believed if cost is not None]
        chosen: list[bytes] = []
        for place in range(len(self.size_states)):
            chosen += sorted(costs, key=lambda key: history[key][place].cost)[:ELITE]
        chosen += list(costs)[:: len(costs) // _REPLAYED + 1]
        chosen += [key for key in self._default_keys() if key in costs]
        for key in dict.fromkeys(chosen):
            if (schedule := self.usable(history[key][0])) and schedule not in self._discarded:
                self.elite.remove(trial := self._trial_of(schedule))
                for place, cost in enumerate(costs[key]):
                    trial.costs[place] = trial.costs[place] if place in trial.timed else cost
                self.binaries.update([trial.binary.digest] if trial.binary else [])
                self.enter(trial)

    def _default_keys(self) -> list[bytes]:
        return [_identity(size.default.steps) for size in self.size_states]

    def _trial_of(self, schedule: Schedule) -> Trial:
        """The schedule's trial, which joins the elite if it is not there."""
        baselines = [s.baseline for s in self.size_states if s.baseline]
        trial = next((t for t in self.elite + baselines if t.schedule == schedule), None)
        trial = trial or Trial(schedule, [math.inf] * len(self.size_states))
        if trial not in self.elite:
            self.elite.append(trial)
        return trial

    def results(self) -> list[KernelResult]:
        task, rows = self.task, []
        for size, sizes in zip(self.size_states, task.points, strict=True):
            failed = size.best is None and self.failure is not None
            rows.append(
                KernelResult(
                    name=task.name,
                    workload_key=task.dag.workload_key,
                    dims=size.dims,
                    weight=max(use.calls for use in task.uses if use.sizes == sizes),
                    flops=size.flops,
                    trials=self.trials,
                    first_seconds=size.first_seconds,
                    best_seconds=size.best_seconds,
                    schedule=size.best.schedule if size.best else None,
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
