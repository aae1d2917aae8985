"""Trials and their verdicts: timing, checking and recording candidates, and confirming the best."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping, Sequence

from loopwright.loop_state import Schedule
from loopwright.records import Record, Status, Store
from loopwright.records.record import MAX_REFUTED
from loopwright.scheduler.measure.binary import Binary
from loopwright.scheduler.measure.measurer import Measurer, unhurried_seconds
from loopwright.scheduler.measure.timing import Rules
from loopwright.scheduler.search.task_state import Ledger, Standing, Trial
from loopwright.scheduler.search.variant_selection import Entry, settle
from loopwright.system.processes import Failure

log = logging.getLogger("loopwright")

FINALISTS = 5
_TRIAL_SECONDS = 0.02  # for each contender; those that drop out leave theirs to the others
_HEAT_SECONDS = 0.1  # for one run of each contender, at every size
_TRIAL_ROUNDS = 25
_REPEATS = 32  # candidates in a row with known code, after which the space counts as exhausted
_MAX_FAILURES = 10
_AGREEMENT = 1.5  # a stored best that is further than this from its timing here is refuted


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
        """Verify the stored bests, check the yardsticks, and then take in the history."""
        while True:
            if claimed := next((s for s in ledger.standings if s.unverified), None):
                self._verify(ledger, claimed)
            elif stale := {
                s.yardstick for s in ledger.standings if s.yardstick and not s.yardstick.checked
            }:
                for trial in self._compiled(ledger, stale):
                    self._passes(ledger, trial)
            else:
                break
        ledger.recall()

    def _verify(self, ledger: Ledger, standing: Standing) -> None:
        """Check and time the stored best. If its time is false, ours takes its place."""
        claim, trial, place = standing.stored, standing.champion, standing.place
        assert claim is not None and trial is not None
        if not (self._compiled(ledger, [trial]) and self._passes(ledger, trial)):
            return
        if place not in trial.timed and not self._time_alone(ledger, standing, trial, claim.cost):
            return
        if not standing.is_timed or trial.costs[place] < standing.best_cost:
            standing.leader = trial
        if standing.yardstick is None or _outruns_yardstick(standing):
            standing.yardstick = standing.leader
        ours = standing.record(trial.schedule, trial.costs[place], claim.status)
        standing.pace = trial.costs[place] / claim.cost
        if _agree(ours, claim):
            standing.verified.add(claim.id)
        else:
            self._store_claim(standing, ours, [claim], f"it claims {claim.cost:.3g} s")
            ledger.unconfirmed = True
            ledger.adopt(standing)
        if not standing.unverified:
            standing.first_cost = standing.first_cost or standing.best_cost

    def _time_alone(self, ledger: Ledger, standing: Standing, trial: Trial, claimed: float) -> bool:
        """Not beside the yardstick, which may be the far slower schedule of another claim."""
        assert trial.binary is not None
        rules, cost = Rules(_TRIAL_SECONDS, 3, _TRIAL_ROUNDS), math.inf
        expected = unhurried_seconds(standing.flops)
        for _ in range(2):  # a disturbance only adds time, so a claim gets a second chance
            timings = self._measurer.race(standing.problem, [trial.binary], rules, expected)
            if isinstance(timings, Failure):
                self._fail(ledger, standing, trial, timings)
                return False
            if (cost := min(cost, timings.seconds / standing.drift)) <= _AGREEMENT * claimed:
                break
        trial.set_cost(standing.place, cost)
        return True

    def _store_claim(
        self, standing: Standing, record: Record, refuted: Sequence[Record], reason: str
    ) -> None:
        groups = [refuted[i : i + MAX_REFUTED] for i in range(0, len(refuted), MAX_REFUTED)]
        for made in [record.refuting(group, reason) for group in groups] or [record]:
            standing.claim(made)
            self._unsaved.append(made)

    def judge(self, ledger: Ledger, heat: Sequence[tuple[Schedule, Binary | Failure]]) -> None:
        """A trial for each candidate whose code is new. They share the runs of the yardstick."""
        runners: dict[bytes, Trial] = {}
        for schedule, binary in heat:
            trial = Trial(schedule, [math.inf] * len(ledger.standings))
            if isinstance(binary, Failure):
                self._fail(ledger, ledger.standings[-1], trial, binary)
                ledger.count(trial)
            elif binary.digest in ledger.binaries or binary.digest in runners:
                ledger.mark_tried(schedule)
                ledger.repeats += 1
                ledger.exhausted |= ledger.repeats >= _REPEATS
            else:
                trial.binary, runners[binary.digest] = binary, trial
        trials = list(runners.values())
        timed = [trial for trial in trials if ledger.has_best or self._passes(ledger, trial)]
        for standing in ledger.standings:
            timed = self._time(ledger, standing, timed)
        # The fastest go first, so that those which they beat need no check.
        for trial in sorted(trials, key=lambda trial: sum(map(math.log, trial.costs))):
            self._conclude(ledger, trial, trial in timed)
        if any(s.leader in trials and _outruns_yardstick(s) for s in ledger.standings):
            self.play_off(ledger, 4 * _TRIAL_SECONDS, finalists=1)

    def _time(self, ledger: Ledger, standing: Standing, trials: list[Trial]) -> list[Trial]:
        """Give the trials their costs at one size; the ones that did not fail."""
        if not trials:
            return []
        yardstick = standing.yardstick
        scale = yardstick.costs[standing.place] if yardstick else math.nan
        beside = [yardstick] if yardstick and yardstick.binary else []
        binaries = [trial.binary for trial in beside + trials if trial.binary]
        bar = standing.best_cost / scale if beside else 1.0
        rules = Rules(_TRIAL_SECONDS * len(binaries), 3, _TRIAL_ROUNDS, bar=bar)
        timings = self._measurer.race(standing.problem, binaries, rules, standing.expected_seconds)
        if isinstance(timings, Failure):
            if len(trials) > 1:  # only on its own does the one that is to blame show
                return [trial for trial in trials if self._time(ledger, standing, [trial])]
            self._fail(ledger, standing, trials[0], timings)
            return []
        if beside:
            standing.drift = timings.seconds / scale
        for place, trial in enumerate(trials, len(beside)):
            unit = scale if beside else timings.seconds
            trial.set_cost(standing.place, unit * timings.ratio(place))
        return trials

    def _conclude(self, ledger: Ledger, trial: Trial, timed: bool) -> None:
        leads = any(trial.costs[s.place] < s.best_cost for s in ledger.standings)
        if timed and (not leads or self._passes(ledger, trial)):
            status: Status = "checked" if trial.checked else "measured"
            for standing, cost in zip(ledger.standings, trial.costs, strict=True):
                self._unsaved.append(standing.record(trial.schedule, cost, status))
                standing.first_cost = standing.first_cost or cost
                standing.yardstick = standing.yardstick or trial
            ledger.unconfirmed = True
        else:
            trial.costs = [math.inf] * len(ledger.standings)
        ledger.count(trial)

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
            for each in ledger.standings:
                claims = ledger.claims_for(each, trial.schedule)
                if claims or each is standing:
                    record = each.record(trial.schedule, math.inf, "failed", failure.message)
                    # A time limit may be missed only because the machine is busy.
                    refuted = claims if failure.kind in ("bug", "illegal") else []
                    self._store_claim(each, record, refuted, failure.message)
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
    ) -> dict[Standing, dict[Trial, float]]:
        """Time the best few again, interleaved: the lowest of many noisy timings is a lucky one.

        The result has each size's contenders, and the standard error of their new costs.
        """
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
                trial.set_cost(standing.place, scale * timings.ratio(place))
            doubts = {trial: timings.doubt(place) for place, trial in enumerate(field)}
            field.sort(key=lambda trial: trial.costs[standing.place])
            if leader := next((trial for trial in field if self._passes(ledger, trial)), None):
                standing.leader, raced[standing] = leader, doubts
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
            self._crown(ledger, standing, winner)
        ledger.unconfirmed = False
        self.save()

    def _crown(self, ledger: Ledger, standing: Standing, winner: Trial) -> None:
        stored = standing.stored
        standing.leader = standing.yardstick = winner
        record = standing.record(winner.schedule, winner.costs[standing.place], "confirmed")
        holds = winner is standing.champion and stored is not None and _agree(record, stored)
        if holds and stored is not None and stored.status == "confirmed":
            return
        # The store keeps the lowest cost, which may be that of a slower schedule on a faster day.
        ahead = [r for r in standing.claims if r.rank[:2] <= record.rank[:2] and ledger.usable(r)]
        self._store_claim(standing, record, ahead, "this won when it was timed beside the best")
        ledger.adopt(standing)


def _agree(ours: Record, claim: Record) -> bool:
    return 1 / _AGREEMENT <= ours.cost / claim.cost <= _AGREEMENT


def heat_size(ledger: Ledger) -> int:
    """How many candidates to time together. A heat that the budget cuts short is lost whole."""
    if not ledger.has_best:
        return 1
    return max(int(_HEAT_SECONDS / sum(s.expected_seconds for s in ledger.standings)), 1)


def _outruns_yardstick(standing: Standing) -> bool:
    """A far slower yardstick wastes time, and feels the machine's moods differently."""
    yardstick = standing.yardstick
    return yardstick is not None and 1.5 * standing.best_cost < yardstick.costs[standing.place]


def _field(ledger: Ledger, standing: Standing, finalists: int) -> list[Trial]:
    """The yardstick, the stored best, the best few, and what could be shared with other sizes."""
    ranked = ledger.ranked(standing)
    field = [standing.yardstick, standing.champion, standing.leader, *ranked[:finalists]]
    if finalists > 1:  # a record's word must not keep the default out
        field += [trial for trial in ranked if ledger.is_untimed_default(trial)]
    for other in ledger.standings:
        if other.leader in ranked and other.leader and (theirs := other.leader.binary):
            alike = (t for t in ranked if t.binary and t.binary.packing == theirs.packing)
            rivals = (other.leader, next(alike))
            field += [t for t in rivals if t.costs[standing.place] < 1.15 * standing.best_cost]
    return [trial for trial in dict.fromkeys(field) if trial is not None]


def _entries(ledger: Ledger, standing: Standing, field: dict[Trial, float]) -> list[Entry[Trial]]:
    holder = standing.champion or standing.yardstick
    return [
        Entry(trial, trial.costs[standing.place], trial.binary.packing, trial is holder, doubt)
        for trial, doubt in field.items()
        if trial.binary is not None and trial in ledger.elite
    ]
