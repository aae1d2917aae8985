"""Trials and their verdicts: timing, checking and recording candidates, and confirming the best."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping, Sequence

from loopwright.loop_state import Schedule
from loopwright.records import Record, Status, Store
from loopwright.scheduler.ledger import Ledger, Standing, Trial
from loopwright.scheduler.measure.binary import Binary
from loopwright.scheduler.measure.measurer import Measurer
from loopwright.scheduler.measure.process import Failure
from loopwright.scheduler.measure.race import Rules
from loopwright.scheduler.settling import Entry, settle

log = logging.getLogger("loopwright")

FINALISTS = 5
_TRIAL_SECONDS = 0.05  # for a candidate that stays close to the leader
_TRIAL_ROUNDS = 25
_REPEATS = 32  # candidates in a row with known code, after which the space counts as exhausted
_MAX_FAILURES = 10


class Referee:
    def __init__(self, measurer: Measurer, store: Store, origin: str) -> None:
        self._measurer, self._store, self._origin = measurer, store, origin
        self._unsaved: list[Record] = []
        self.failures: dict[str, None] = {}

    def save(self) -> None:
        if self._unsaved:
            self._store.add(self._unsaved, self._origin)
            self._unsaved = []

    def prepare(self, ledger: Ledger) -> None:
        """Compile and check the yardsticks that came from the records."""
        while stale := {
            s.yardstick for s in ledger.standings if s.yardstick and not s.yardstick.checked
        }:
            for trial in self._compiled(ledger, stale):
                self._passes(ledger, trial)

    def judge(self, ledger: Ledger, schedule: Schedule, binary: Binary | Failure) -> None:
        """One trial, unless the same code was timed before."""
        if isinstance(binary, Binary) and binary.digest in ledger.binaries:
            ledger.mark_tried(schedule)
            ledger.repeats += 1
            ledger.exhausted |= ledger.repeats >= _REPEATS
            return
        trial = Trial(schedule, [math.inf] * len(ledger.standings))
        if isinstance(binary, Failure):
            self._fail(ledger, ledger.standings[-1], trial, binary)
        else:
            trial.binary = binary
            if self._measure(ledger, trial):
                status: Status = "checked" if trial.checked else "measured"
                for standing, cost in zip(ledger.standings, trial.costs, strict=True):
                    self._unsaved.append(standing.record(schedule, cost, status))
                    standing.first_cost = standing.first_cost or cost
                    standing.yardstick = standing.yardstick or trial
                ledger.unconfirmed = True
            else:
                trial.costs = [math.inf] * len(ledger.standings)
            ledger.binaries.add(binary.digest)
        ledger.mark_tried(schedule)
        ledger.trials, ledger.stale, ledger.repeats = ledger.trials + 1, ledger.stale + 1, 0
        ledger.enter(trial)
        if any(s.leader is trial and _outruns_yardstick(s) for s in ledger.standings):
            self.play_off(ledger, 2 * _TRIAL_SECONDS, finalists=1)

    def _measure(self, ledger: Ledger, trial: Trial) -> bool:
        assert trial.binary is not None
        if not ledger.has_best and not self._passes(ledger, trial):
            return False
        for standing in ledger.standings:
            yardstick = standing.yardstick
            scale = yardstick.costs[standing.place] if yardstick else math.nan
            beside = [yardstick.binary] if yardstick and yardstick.binary else []
            bar = standing.best_cost / scale if beside else 1.0
            rules = Rules(
                _TRIAL_SECONDS if beside else _TRIAL_SECONDS / 4, 3, _TRIAL_ROUNDS, bar=bar
            )
            timings = self._measurer.race(
                standing.problem, [*beside, trial.binary], rules, standing.expected_seconds
            )
            if isinstance(timings, Failure):
                self._fail(ledger, standing, trial, timings)
                return False
            if beside:
                standing.drift = timings.seconds / scale
            trial.costs[standing.place] = scale * timings.ratio(1) if beside else timings.seconds
        leads = any(trial.costs[s.place] < s.best_cost for s in ledger.standings)
        return not leads or self._passes(ledger, trial)

    def _passes(self, ledger: Ledger, trial: Trial) -> bool:
        """The correctness check, at every size: a leader may be run at any of them."""
        assert trial.binary is not None
        for standing in () if trial.checked else ledger.standings:
            if failure := self._measurer.check(
                standing.problem, trial.binary, standing.expected_seconds
            ):
                self._fail(ledger, standing, trial, failure)
                return False
        trial.checked = True
        return True

    def _fail(self, ledger: Ledger, standing: Standing, trial: Trial, failure: Failure) -> None:
        if failure.kind != "resources":  # which says nothing about the schedule
            record = standing.record(trial.schedule, math.inf, "failed", failure.message)
            self._unsaved.append(record)
        ledger.failure = ledger.failure or failure
        ledger.discard(trial)
        summary = f"{ledger.task.name}: {failure.message.splitlines()[0]}"
        if (
            failure.kind == "illegal"
            or summary in self.failures
            or len(self.failures) >= _MAX_FAILURES
        ):
            return
        self.failures[summary] = None
        if failure.kind == "bug":
            log.warning(
                "a schedule of %s hit a bug in Loopwright and is left out: %s\nThe schedule: %s",
                ledger.task.name,
                failure.message,
                trial.schedule.to_json(),
            )

    def _compiled(self, ledger: Ledger, trials: Iterable[Trial]) -> list[Trial]:
        trials = list(trials)
        missing = [trial for trial in trials if trial.binary is None]
        binaries = self._measurer.compile([trial.schedule for trial in missing])
        for trial, binary in zip(missing, binaries, strict=True):
            if isinstance(binary, Failure):
                self._fail(ledger, ledger.standings[-1], trial, binary)
            else:
                trial.binary = binary
                if math.inf not in trial.costs:
                    ledger.binaries.add(binary.digest)
        return [trial for trial in trials if trial.binary is not None]

    def play_off(
        self, ledger: Ledger, seconds: float, finalists: int = FINALISTS
    ) -> dict[Standing, list[Trial]]:
        """Time the best few again, interleaved: the lowest of many noisy timings is a lucky one."""
        self.prepare(ledger)
        raced = {}
        for standing in ledger.standings:
            if (yardstick := standing.yardstick) is None:
                continue
            field = self._compiled(ledger, _field(ledger, standing, finalists))
            rules = Rules(seconds / len(ledger.standings), 4, 1000 if len(field) > 1 else 15)
            binaries = [trial.binary for trial in field if trial.binary]
            timings = self._measurer.race(
                standing.problem, binaries, rules, standing.expected_seconds
            )
            if isinstance(timings, Failure):
                log.warning("could not time %s again: %s", ledger.task.name, timings.message)
                continue
            scale = yardstick.costs[standing.place]
            standing.drift = timings.seconds / scale
            for place, trial in enumerate(field):
                trial.costs[standing.place] = scale * timings.ratio(place)
            field.sort(key=lambda trial: trial.costs[standing.place])
            if leader := next((trial for trial in field if self._passes(ledger, trial)), None):
                standing.leader, raced[standing] = leader, field
                standing.yardstick = leader if _outruns_yardstick(standing) else standing.yardstick
        return raced

    def confirm(
        self,
        ledger: Ledger,
        seconds: float,
        weights: Mapping[Standing, float],
        finalists: int = FINALISTS,
    ) -> None:
        """After a play-off, store the winner at each size as the best."""
        raced = self.play_off(ledger, seconds, finalists)
        winners: Sequence[Trial] = []
        while raced and not (winners and all(self._passes(ledger, trial) for trial in winners)):
            fields = [_entries(ledger, standing, field) for standing, field in raced.items()]
            winners = (
                settle(fields, [weights[standing] for standing in raced]) if all(fields) else []
            )
            if not winners:
                return
        for standing, winner in zip(raced, winners, strict=True):
            self._crown(standing, winner)
        ledger.unconfirmed = False
        self.save()

    def _crown(self, standing: Standing, winner: Trial) -> None:
        stored, place = standing.stored, standing.place
        standing.leader = standing.yardstick = winner
        if stored is not None and stored.status == "confirmed":
            if winner is standing.champion:
                return
            # The store keeps the lowest cost, and a winner may have been preferred to a rival
            # that is no slower. Moving the scale leaves the measured time as it is.
            cost = min(winner.costs[place], stored.cost * 0.999)
            standing.drift *= winner.costs[place] / cost
            winner.costs[place] = cost
        standing.stored = standing.record(winner.schedule, winner.costs[place], "confirmed")
        standing.champion = winner
        self._unsaved.append(standing.stored)


def _outruns_yardstick(standing: Standing) -> bool:
    """A far slower yardstick wastes time, and feels the machine's moods differently."""
    yardstick = standing.yardstick
    return yardstick is not None and 1.5 * standing.best_cost < yardstick.costs[standing.place]


def _field(ledger: Ledger, standing: Standing, finalists: int) -> list[Trial]:
    """The yardstick, the stored best, the best few, and what could be shared with other sizes."""
    ranked = ledger.ranked(standing)
    field = [standing.yardstick, standing.champion, standing.leader, *ranked[:finalists]]
    for other in ledger.standings:
        if other.leader in ranked and other.leader and (theirs := other.leader.binary):
            alike = (t for t in ranked if t.binary and t.binary.packing == theirs.packing)
            rivals = (other.leader, next(alike))
            field += [t for t in rivals if t.costs[standing.place] < 1.15 * standing.best_cost]
    return [trial for trial in dict.fromkeys(field) if trial is not None]


def _entries(ledger: Ledger, standing: Standing, field: list[Trial]) -> list[Entry[Trial]]:
    holder = standing.champion or standing.yardstick
    return [
        Entry(trial, trial.costs[standing.place], trial.binary.packing, trial is holder)
        for trial in field
        if trial.binary is not None and trial in ledger.elite
    ]
