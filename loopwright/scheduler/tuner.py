"""The tuning loop: pick a kernel, propose a batch, compile it, time it; at the end, confirm."""

from __future__ import annotations

import contextlib
import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Self

from loopwright.errors import InputError
from loopwright.loop_state import Schedule
from loopwright.options import DEFAULT_OPTIONS, Options
from loopwright.records import Store
from loopwright.scheduler.cost_model.model import CostModel
from loopwright.scheduler.measure.measurer import Failure, Measurer, as_error
from loopwright.scheduler.search import task_scheduler
from loopwright.scheduler.search.budget import Budget, OutOfBudget
from loopwright.scheduler.search.evaluator import FINALISTS, Evaluator, batch_size
from loopwright.scheduler.search.policy import SearchPolicy, Strategy
from loopwright.scheduler.search.task_state import Setting, TaskState
from loopwright.scheduler.task import Progress, Stop, Task, TuneResult
from loopwright.system.timing_lock import machine_lock
from loopwright.target import Target, threads_for
from loopwright.target.backend import backend_of

log = logging.getLogger("loopwright")

_LONG_WAIT_SECONDS = 2.0
_WAITED = "another process is timing kernels on this machine; waiting for it counts as tuning time"
_BATCH_PER_CORE = 4
_USUAL_TRIAL_SECONDS = 0.15
_VERIFY_SHARE = 0.25  # of the time, to time the stored bests before the search picks kernels
_CONFIRM_SHARE = 0.1  # of the time
_CONFIRM_SECONDS = 2.0  # the most that one kernel at one size gets
_CLOSING_SHARE = 0.2  # of the search, for coordinate descent
_REMEASURE_TRIALS = 64
_OVERRUN = 0.06  # of the time, to finish confirming
_INTERRUPTED_SECONDS = 3.0
_UNHURRIED_SECONDS = 30.0
_MODEL_NEEDS = 3.0, 16  # seconds and trials left: importing XGBoost costs several trials


class Tuner:
    """Owns the worker processes and the cost model, so successive runs build on each other."""

    def __init__(
        self,
        tasks: Sequence[Task],
        store: Store,
        target: Target,
        threads: int,
        *,
        seed: int = 0,
        initial: Sequence[Schedule] = (),
        options: Options = DEFAULT_OPTIONS,
        origin: str = "local",
        strategy: Strategy = "full",
        pretrained: bool = True,
        measurer: Measurer | None = None,
    ) -> None:
        threads = threads_for(target, threads)
        if not backend_of(target).is_host:  # the shipped model knows only CPUs
            pretrained = False
        self._store, self._setting = store, Setting(target, threads, options)
        self._measurer = measurer or Measurer(target, threads)
        self._model = CostModel(seed, pretrained=pretrained, call=self._measurer.call)
        self._states = [TaskState(task, self._setting, self._model) for task in tasks]
        starts = _starts_by_task(tasks, initial, options)
        recorded = cache(store.bests)
        self._policies = {
            state: SearchPolicy(
                state, random.Random(f"{seed} {i}"), starts[i], recorded, self._states, strategy
            )
            for i, state in enumerate(self._states)
        }
        self._evaluator = Evaluator(self._measurer, store, origin)
        self._waited: tuple[str, ...] = ()

    def __enter__(self) -> Self:
        self._measurer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._measurer.close()

    def run(
        self,
        seconds: float | None = None,
        trials: int | None = None,
        among: Sequence[int] | None = None,
        should_stop: Callable[[], bool] | None = None,
        progress: Progress | None = None,
    ) -> TuneResult:
        """One round, which starts from the records and ends with its winners stored."""
        return self.spend(Budget(seconds, trials, should_stop), among, progress)

    def spend(
        self, budget: Budget, among: Sequence[int] | None = None, progress: Progress | None = None
    ) -> TuneResult:
        states = self._states if among is None else [self._states[index] for index in among]
        before = self._trials()

        def report(stopped: Stop = "running") -> TuneResult:
            result = self._result(self._trials() - before, budget.elapsed, stopped)
            if progress is not None:
                progress(result)
            return result

        self._reread(states)
        try:
            stopped = self._search(states, budget, report)
            if stopped == "cancelled":
                self._confirm_briefly(states)
            else:
                self._confirm(states, budget)
        except KeyboardInterrupt:
            self._evaluator.save()
            self._confirm_briefly(states)
            raise
        finally:
            self._evaluator.save()
        if stopped != "cancelled" and not any(state.has_best for state in self._states):
            self._raise_first_failure(states)
        return report(stopped)

    def _search(
        self, states: list[TaskState], budget: Budget, report: Callable[[], object]
    ) -> Stop:
        before = self._trials()
        try:
            self._verify(states, budget)
            while (trials_left := budget.trials - (self._trials() - before)) > 0:
                candidates = [
                    x for x in states if task_scheduler.is_open(x, budget.trials < math.inf)
                ]
                if not candidates:
                    return "exhausted" if all(x.exhausted for x in states) else "converged"
                reserve = self._reserve(states, budget)
                budget.check(reserve)
                # A measurement that is under way may use up part of the reserve.
                with self._machine(budget, reserve / 3):
                    self._batch(candidates, budget, trials_left, reserve)
                self._evaluator.save()
                report()
        except OutOfBudget as stop:
            return stop.reason
        return "trials"

    def _verify(self, states: list[TaskState], budget: Budget) -> None:
        """Time the stored bests. One that claims too short a time would never get a trial."""

        def claimed_rate(state: TaskState) -> float:
            claims = [(s, s.unverified) for s in state.size_states]
            return max(((s.flops + 1) / claim.cost for s, claim in claims if claim), default=0.0)

        for state in sorted(filter(claimed_rate, states), key=claimed_rate, reverse=True):
            with self._machine(budget, 0):
                budget.check(0)
                self._evaluator.prepare(state)
            self._evaluator.save()
            if budget.elapsed > _VERIFY_SHARE * budget.seconds:
                return

    @contextlib.contextmanager
    def _machine(self, budget: Budget, reserve: float) -> Iterator[None]:
        """Hold the timing lock. Any wait ends when only `reserve` seconds are left."""
        self._measurer.while_waiting = lambda: budget.check(reserve)
        start = time.monotonic()

        def wait() -> None:
            if time.monotonic() - start > _LONG_WAIT_SECONDS and not self._waited:
                self._waited = (_WAITED,)
                log.warning("%s", _WAITED)
            budget.check(reserve)

        with machine_lock(wait):
            yield

    def _batch(
        self, candidates: list[TaskState], budget: Budget, trials_left: float, reserve: float
    ) -> None:
        start = time.monotonic()
        jobs = self._propose(candidates, budget, trials_left, reserve)
        schedules = [schedule for own in jobs.values() for schedule in own]
        binaries = iter(self._measurer.compile(schedules, impatient=True))
        shared = (time.monotonic() - start) / max(len(schedules), 1)
        for state, own in jobs.items():
            waiting = [(schedule, next(binaries)) for schedule in own]
            state.seconds += shared * len(own)
            while waiting:
                budget.check(reserve if state.has_best else 0)
                start, before = time.monotonic(), state.trials // _REMEASURE_TRIALS
                self._evaluator.prepare(state)
                count = batch_size(state)
                batch, waiting = waiting[:count], waiting[count:]
                self._evaluator.evaluate(state, batch)
                if state.trials // _REMEASURE_TRIALS > before and budget.left > 2 * reserve:
                    self._evaluator.remeasure(state, min(0.3, reserve / 3))
                state.seconds += time.monotonic() - start

    def _propose(
        self, candidates: list[TaskState], budget: Budget, trials_left: float, reserve: float
    ) -> dict[TaskState, list[Schedule]]:
        seconds_left = budget.left - reserve
        options = {
            "closing": budget.share_left(trials_left, reserve) < _CLOSING_SHARE,
            "hurried": seconds_left < _UNHURRIED_SECONDS,
        }
        worthwhile = seconds_left > _MODEL_NEEDS[0] and trials_left > _MODEL_NEEDS[1]
        model = self._model if worthwhile or self._model.is_loaded else None
        jobs = {}
        for state, count in self._allot(candidates, seconds_left, trials_left).items():
            self._evaluator.prepare(state)
            schedules = self._policies[state].propose(count, model, **options)
            if not schedules:
                state.exhausted = True
                state.failure = state.failure or _NO_SCHEDULE
            jobs[state] = schedules
        return jobs

    def _allot(
        self, candidates: list[TaskState], seconds: float, trials: float
    ) -> dict[TaskState, int]:
        """How many trials each kernel gets in the next batch."""
        cores = self._measurer.cores
        if untimed := [x for x in candidates if not x.has_best and not x.trials]:
            # One each, so that every kernel has a record as soon as can be.
            untimed.sort(key=task_scheduler.total_flops, reverse=True)
            return dict.fromkeys(untimed[: int(min(2 * cores, trials))], 1)
        state = task_scheduler.most_promising(self._states, candidates)
        each = state.seconds / state.trials if state.trials > 1 else _USUAL_TRIAL_SECONDS
        return {state: int(min(_BATCH_PER_CORE * cores, max(seconds / each, cores), trials))}

    def _reserve(self, states: Sequence[TaskState], budget: Budget) -> float:
        """The seconds to keep for confirming."""
        sizes = [s for x in states if x.unconfirmed for s in x.size_states]
        least = sum(0.02 + 6 * FINALISTS * (s.best_seconds or 0) for s in sizes)
        wanted = min(_CONFIRM_SHARE * budget.seconds, _CONFIRM_SECONDS * len(sizes))
        return min(max(least, wanted), budget.seconds / 4)

    def _confirm(
        self, states: Sequence[TaskState], budget: Budget, finalists: int = FINALISTS
    ) -> None:
        """Remeasure and store the bests. Kernels get time by their share of the latency."""
        shares = task_scheduler.shares(self._states)
        weights = {x: sum(shares[s] for s in x.size_states) + 1e-3 for x in states if x.unconfirmed}
        # With no time limit, a short search is not followed by a long confirmation.
        spare = min(budget.left, max(_CONFIRM_SHARE * budget.elapsed, 0.3))
        spare = spare if budget.left > 2 * spare else budget.left
        deadline = time.monotonic() + spare
        with contextlib.suppress(OutOfBudget):  # the bests are stored as checked already
            for state in sorted(weights, key=weights.__getitem__, reverse=True):
                part = weights[state] / sum(weights.values())
                seconds = 0.85 * part * (deadline - time.monotonic())
                seconds = min(seconds, _CONFIRM_SECONDS * len(state.size_states))
                with self._machine(budget, -_OVERRUN * budget.seconds):
                    self._evaluator.confirm(state, seconds, shares, finalists)
                del weights[state]

    def _confirm_briefly(self, states: Sequence[TaskState]) -> None:
        """Confirm the bests that beat an incumbent, or the store would still rank that first."""
        beaten = [
            state
            for state in states
            if any(s.stored is not None and s.best is not s.incumbent for s in state.size_states)
        ]
        self._confirm(beaten, Budget(_INTERRUPTED_SECONDS, None), finalists=1)

    def _reread(self, states: Sequence[TaskState]) -> None:
        """Load the whole history of these kernels, and the stored bests of the others."""
        target, threads = self._setting.target.name, self._setting.threads
        others = [state for state in self._states if state not in states]
        keys = {state.task.dag.workload_key for state in others}
        bests = self._store.bests(keys, target=target, threads=threads) if keys else []
        for state in others:
            state.resume(r for r in bests if r.workload_key == state.task.dag.workload_key)
        for state in states:
            key = state.task.dag.workload_key
            state.resume(self._store.find(key, target=target, threads=threads))

    def _trials(self) -> int:
        return sum(state.trials for state in self._states)

    def _result(self, trials: int, seconds: float, stopped: Stop) -> TuneResult:
        return TuneResult(
            trials,
            seconds,
            tuple(row for state in self._states for row in state.results()),
            stopped,
            task_scheduler.estimates(self._states, lambda size: size.best_seconds),
            task_scheduler.estimates(self._states, lambda size: size.first_seconds),
            failures=tuple(self._evaluator.failures),
            notes=self._waited,
        )

    def _raise_first_failure(self, states: Sequence[TaskState]) -> None:
        if len(states) == len(self._states):
            for state in states:
                if state.failure is not None:
                    raise as_error(state.failure, f"every trial of {state.task.name} failed")


_NO_SCHEDULE = Failure("input", "its schedules are all illegal, or are recorded as having failed")


def _starts_by_task(
    tasks: Sequence[Task], initial: Sequence[Schedule], options: Options
) -> list[list[Schedule]]:
    keys = [task.dag.workload_key for task in tasks]
    starts: list[list[Schedule]] = [[] for _ in tasks]
    for schedule in initial:
        if schedule.dag.workload_key not in keys:
            raise InputError(f"an initial schedule is for another computation: {schedule.dag!r}")
        if schedule.uses_winograd and not options.winograd:
            raise InputError("an initial schedule uses Winograd, but winograd=False")
        place = keys.index(schedule.dag.workload_key)
        starts[place].append(Schedule.from_json(tasks[place].dag, schedule.to_json()))
    return starts
