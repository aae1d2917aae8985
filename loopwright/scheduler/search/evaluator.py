"""Timing, checking and recording candidates, and confirming the best of them."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping, Sequence

from loopwright.loop_state import Schedule
from loopwright.records import Record, Status, Store
from loopwright.records.record import MAX_REFUTED
from loopwright.scheduler.measure.binary import Binary
from loopwright.scheduler.measure.measurer import Failure, Measurer, unhurried_seconds
from loopwright.scheduler.measure.timing import TimingLimits, Timings
from loopwright.scheduler.search.task_state import SizeState, TaskState, Trial
from loopwright.scheduler.search.variant_selection import Entry, select_variants

log = logging.getLogger("loopwright")

FINALISTS = 5
_TRIAL_SECONDS = 0.02  # for each kernel; those that drop out leave theirs to the others
_BATCH_SECONDS = 0.1  # for one run of each kernel, at every size
_TRIAL_ROUNDS = 25
_REPEATS = 32  # candidates in a row with known code, after which the space counts as exhausted
_MAX_FAILURES = 10
_AGREEMENT = 1.5  # a stored best that is further than this from its timing here is refuted


class Evaluator:
    """Turns measurements into trials of a `TaskState`, and into records for the store."""

    def __init__(self, measurer: Measurer, store: Store, origin: str) -> None:
        self._measurer, self._store, self._origin = measurer, store, origin
        self._unsaved: list[Record] = []
        self.failures: dict[str, None] = {}

    def save(self) -> None:
        if self._unsaved:
            self._store.add(self._unsaved, self._origin)
            self._unsaved = []

    def prepare(self, state: TaskState) -> None:
        """Verify the stored bests, check the baselines, and then take in the history."""
        while True:
            if claimed := next((s for s in state.size_states if s.unverified), None):
                self._verify(state, claimed)
            elif stale := {
                s.baseline for s in state.size_states if s.baseline and not s.baseline.checked
            }:
                for trial in self._compiled(state, stale):
                    self._passes(state, trial)
            else:
                break
        state.recall()

    def _verify(self, state: TaskState, size: SizeState) -> None:
        """Check and time the stored best. If its time is false, ours takes its place."""
        claim, trial, place = size.stored, size.incumbent, size.place
        assert claim is not None and trial is not None
        if not (self._compiled(state, [trial]) and self._passes(state, trial)):
            return
        if place not in trial.timed and not self._time_alone(state, size, trial, claim.cost):
            return
        if not size.is_timed or trial.costs[place] < size.best_cost:
            size.best = trial
        if size.baseline is None or _outruns_baseline(size):
            size.baseline = size.best
        ours = size.record(trial.schedule, trial.costs[place], claim.status)
        size.pace = trial.costs[place] / claim.cost
        if _agree(ours, claim):
            size.verified.add(claim.id)
        else:
            self._store_claim(size, ours, [claim], f"it claims {claim.cost:.3g} s")
            state.unconfirmed = True
            state.adopt(size)
        if not size.unverified:
            size.first_cost = size.first_cost or size.best_cost

    def _time_alone(self, state: TaskState, size: SizeState, trial: Trial, claimed: float) -> bool:
        """Time a stored best without the baseline, which may be a far slower stored schedule."""
        limits, cost = TimingLimits(_TRIAL_SECONDS, 3, _TRIAL_ROUNDS), math.inf
        for _ in range(2):  # a disturbance only adds time, so a claim gets a second chance
            timings = self._timings(size, [trial], limits, unhurried_seconds(size.flops))
            if isinstance(timings, Failure):
                self._fail(state, size, trial, timings)
                return False
            if (cost := min(cost, timings.seconds / size.drift)) <= _AGREEMENT * claimed:
                break
        trial.set_cost(size.place, cost)
        return True

    def _timings(
        self, size: SizeState, trials: Sequence[Trial], limits: TimingLimits, expected: float
    ) -> Timings | Failure:
        binaries = [trial.binary for trial in trials if trial.binary]
        return self._measurer.time_interleaved(size.problem, binaries, limits, expected)

    def _store_claim(
        self, size: SizeState, record: Record, refuted: Sequence[Record], reason: str
    ) -> None:
        groups = [refuted[i : i + MAX_REFUTED] for i in range(0, len(refuted), MAX_REFUTED)]
        for made in [record.refuting(group, reason) for group in groups] or [record]:
            size.claim(made)
            self._unsaved.append(made)

    def evaluate(
        self, state: TaskState, batch: Sequence[tuple[Schedule, Binary | Failure]]
    ) -> None:
        """A trial for each candidate whose code is new. They share the runs of the baseline."""
        distinct: dict[bytes, Trial] = {}
        for schedule, binary in batch:
            trial = Trial(schedule, [math.inf] * len(state.size_states))
            if isinstance(binary, Failure):
                self._fail(state, state.size_states[-1], trial, binary)
                state.count(trial)
            elif binary.digest in state.binaries or binary.digest in distinct:
                state.mark_tried(schedule)
                state.repeats += 1
                state.exhausted |= state.repeats >= _REPEATS
            else:
                trial.binary, distinct[binary.digest] = binary, trial
        trials = list(distinct.values())
        timed = [trial for trial in trials if state.has_best or self._passes(state, trial)]
        for size in state.size_states:
            timed = self._time(state, size, timed)
        # Fastest first: a trial that has already been beaten needs no correctness check.
        for trial in sorted(trials, key=lambda trial: sum(map(math.log, trial.costs))):
            self._conclude(state, trial, trial in timed)
        if any(s.best in trials and _outruns_baseline(s) for s in state.size_states):
            self.remeasure(state, 4 * _TRIAL_SECONDS, finalists=1)

    def _time(self, state: TaskState, size: SizeState, trials: list[Trial]) -> list[Trial]:
        """Set the trials' costs at one size, and return those that did not fail."""
        if not trials:
            return []
        baseline = size.baseline
        scale = baseline.costs[size.place] if baseline else math.nan
        beside = [baseline] if baseline and baseline.binary else []
        bar = size.best_cost / scale if beside else 1.0
        limits = TimingLimits(_TRIAL_SECONDS * len(beside + trials), 3, _TRIAL_ROUNDS, bar=bar)
        timings = self._timings(size, beside + trials, limits, size.expected_seconds)
        if isinstance(timings, Failure):
            if len(trials) > 1:  # time each alone, to find the one that failed
                return [trial for trial in trials if self._time(state, size, [trial])]
            self._fail(state, size, trials[0], timings)
            return []
        if beside:
            size.drift = timings.seconds / scale
        for place, trial in enumerate(trials, len(beside)):
            unit = scale if beside else timings.seconds
            trial.set_cost(size.place, unit * timings.ratio(place))
        return trials

    def _conclude(self, state: TaskState, trial: Trial, timed: bool) -> None:
        leads = any(trial.costs[s.place] < s.best_cost for s in state.size_states)
        if timed and (not leads or self._passes(state, trial)):
            status: Status = "checked" if trial.checked else "measured"
            for size, cost in zip(state.size_states, trial.costs, strict=True):
                self._unsaved.append(size.record(trial.schedule, cost, status))
                size.first_cost = size.first_cost or cost
                size.baseline = size.baseline or trial
            state.unconfirmed = True
        else:
            trial.costs = [math.inf] * len(state.size_states)
        state.count(trial)

    def _passes(self, state: TaskState, trial: Trial) -> bool:
        """The correctness check, at every size: a best may be run at any of them."""
        assert trial.binary is not None
        for size in () if trial.checked else state.size_states:
            if failure := self._measurer.check(size.problem, trial.binary, size.expected_seconds):
                self._fail(state, size, trial, failure)
                return False
        trial.checked = True
        return True

    def _fail(self, state: TaskState, size: SizeState, trial: Trial, failure: Failure) -> None:
        if failure.kind != "resources":  # a lack of memory says nothing about the schedule
            for each in state.size_states:
                claims = state.claims_for(each, trial.schedule)
                if claims or each is size:
                    record = each.record(trial.schedule, math.inf, "failed", failure.message)
                    # A time limit may be missed only because the machine is busy.
                    refuted = claims if failure.kind in ("bug", "illegal") else []
                    self._store_claim(each, record, refuted, failure.message)
        state.failure = state.failure or failure
        state.discard(trial)
        summary = f"{state.task.name}: {failure.message.splitlines()[0]}"
        is_full = len(self.failures) >= _MAX_FAILURES
        if failure.kind == "illegal" or summary in self.failures or is_full:
            return
        self.failures[summary] = None
        if failure.kind == "bug":
            log.warning(
                "a schedule of %s hit a bug in Loopwright and is left out: %s\nThe schedule: %s",
                state.task.name,
                failure.message,
                trial.schedule.to_json(),
            )

    def _compiled(self, state: TaskState, trials: Iterable[Trial]) -> list[Trial]:
        trials = list(trials)
        missing = [trial for trial in trials if trial.binary is None]
        binaries = self._measurer.compile([trial.schedule for trial in missing])
        for trial, binary in zip(missing, binaries, strict=True):
            if isinstance(binary, Failure):
                self._fail(state, state.size_states[-1], trial, binary)
            else:
                trial.binary = binary
                if math.inf not in trial.costs:
                    state.binaries.add(binary.digest)
        return [trial for trial in trials if trial.binary is not None]

    def remeasure(
        self, state: TaskState, seconds: float, finalists: int = FINALISTS
    ) -> dict[SizeState, dict[Trial, float]]:
        """Time the best few again, interleaved: the lowest of many noisy timings is a lucky one.

        The result has each size's finalists, and the standard error of their new costs.
        """
        self.prepare(state)
        remeasured = {}
        for size in state.size_states:
            if (baseline := size.baseline) is None:
                continue
            shortlist = self._compiled(state, _shortlist(state, size, finalists))
            rounds = 1000 if len(shortlist) > 1 else 15
            limits = TimingLimits(seconds / len(state.size_states), 4, rounds)
            timings = self._timings(size, shortlist, limits, size.expected_seconds)
            if isinstance(timings, Failure):
                log.warning("could not time %s again: %s", state.task.name, timings.message)
                continue
            scale = baseline.costs[size.place]
            size.drift = timings.seconds / scale
            for place, trial in enumerate(shortlist):
                trial.set_cost(size.place, scale * timings.ratio(place))
            errors = {trial: timings.standard_error(place) for place, trial in enumerate(shortlist)}
            shortlist.sort(key=lambda trial: trial.costs[size.place])
            if best := next((trial for trial in shortlist if self._passes(state, trial)), None):
                size.best, remeasured[size] = best, errors
                size.baseline = best if _outruns_baseline(size) else size.baseline
        return remeasured

    def confirm(
        self,
        state: TaskState,
        seconds: float,
        weights: Mapping[SizeState, float],
        finalists: int = FINALISTS,
    ) -> None:
        """After a remeasurement, store the winner at each size as the best."""
        remeasured = self.remeasure(state, seconds, finalists)
        winners: Sequence[Trial] = []
        while remeasured and not (winners and all(self._passes(state, trial) for trial in winners)):
            shortlists = [_entries(state, size, errors) for size, errors in remeasured.items()]
            if not all(shortlists):
                return
            winners = select_variants(shortlists, [weights[size] for size in remeasured])
        for size, winner in zip(remeasured, winners, strict=True):
            self._commit_best(state, size, winner)
        state.unconfirmed = False
        self.save()

    def _commit_best(self, state: TaskState, size: SizeState, winner: Trial) -> None:
        stored = size.stored
        size.best = size.baseline = winner
        record = size.record(winner.schedule, winner.costs[size.place], "confirmed")
        holds = winner is size.incumbent and stored is not None and _agree(record, stored)
        if holds and stored is not None and stored.status == "confirmed":
            return
        # The store keeps the lowest cost, which may be that of a slower schedule on a faster day.
        ahead = [r for r in size.claims if r.rank[:2] <= record.rank[:2] and state.usable(r)]
        self._store_claim(size, record, ahead, "this won when it was timed beside the best")
        state.adopt(size)


def _agree(ours: Record, claim: Record) -> bool:
    return 1 / _AGREEMENT <= ours.cost / claim.cost <= _AGREEMENT


def batch_size(state: TaskState) -> int:
    """How many candidates to time together. A batch that the budget cuts short is lost whole."""
    if not state.has_best:
        return 1
    return max(int(_BATCH_SECONDS / sum(s.expected_seconds for s in state.size_states)), 1)


def _outruns_baseline(size: SizeState) -> bool:
    """A far slower baseline wastes time, and drifts differently with the machine's load."""
    baseline = size.baseline
    return baseline is not None and 1.5 * size.best_cost < baseline.costs[size.place]


def _shortlist(state: TaskState, size: SizeState, finalists: int) -> list[Trial]:
    """The baseline, the stored best, the best few, and what could be shared with other sizes."""
    ranked = state.ranked(size)
    shortlist = [size.baseline, size.incumbent, size.best, *ranked[:finalists]]
    if finalists > 1:  # the default takes part if only a record has timed it
        shortlist += [trial for trial in ranked if state.is_untimed_default(trial)]
    for other in state.size_states:
        if other.best in ranked and other.best and (theirs := other.best.binary):
            alike = (t for t in ranked if t.binary and t.binary.packing == theirs.packing)
            shared = (other.best, next(alike))
            shortlist += [t for t in shared if t.costs[size.place] < 1.15 * size.best_cost]
    return [trial for trial in dict.fromkeys(shortlist) if trial is not None]


def _entries(state: TaskState, size: SizeState, errors: dict[Trial, float]) -> list[Entry[Trial]]:
    incumbent = size.incumbent or size.baseline
    return [
        Entry(trial, trial.costs[size.place], trial.binary.packing, trial is incumbent, error)
        for trial, error in errors.items()
        if trial.binary is not None and trial in state.elite
    ]
