"""A job's rounds: who tunes which kernels, and how much of the budget is left.

A round is a lease on some kernels and a part of the budget. Every change happens with the job
locked, and can be repeated safely, since a step may run twice.
"""

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from sqlalchemy import Connection, delete, exists, func, insert, select, update

from loopwright.service.database import Database, Row, now, storable
from loopwright.service.jobs import ACTIVE, NO_ROUND, end_job, insert_kernels, lock_job
from loopwright.service.settings import Limits
from loopwright.service.tables import jobs, kernels, lanes, points, specs, workers

SHORTEST_SHARE = 3.0  # seconds: a shorter round goes mostly on confirming its winners
ROUND_SECONDS = (10.0, 30.0)  # a sixth of the budget, within these bounds
FEWEST_TRIALS = 4  # rounds grow past those bounds to hold this many of a slow kernel
OVERTIME_SECONDS = 60.0
LEAST_SEARCH = 0.25  # of the budget, however long preparing has taken
NEGLIGIBLE = 0.1  # of the budget, or of ten seconds if that is less: not worth another round


class Idle(Enum):
    WAIT = auto()  # another lane holds kernels that it will share when its round ends
    LEAVE = auto()  # the job has nothing more for this lane


@dataclass(frozen=True, slots=True)
class Round:
    id: str
    job: str
    lane: str
    threads: int
    seconds: float
    trials: int | None
    trials_before: Mapping[int, int]  # of each kernel in the round, by its place
    preparation: Mapping[str, Any] | None = None  # if set, the round does that and tunes nothing


class Rounds:
    def __init__(self, database: Database, limits: Limits) -> None:
        self._engine = database.engine
        self._queue = database.queue
        self._limits = limits

    def begin(self, lane: str, worker: str, threads: int) -> Round | Idle:
        """Lease the lane's next round, or end the job if nothing is left of it."""
        with self._engine.begin() as connection:
            job = lock_job(connection, job_of(lane))
            if job is None or job.state not in ACTIVE:
                return Idle.LEAVE
            _release(connection, lane, worker=worker, closed=False)
            started, threads = job.started or now(connection), job.threads or threads
            _set_job(connection, job.id, state="running", started=started, threads=threads)
            outcome = self._lease(connection, job, lane, threads)
            leftover = _leave(connection, job, lane) if outcome is Idle.LEAVE else []
        self._queue.drop(leftover)
        return outcome

    def _lease(self, connection: Connection, job: Row, lane: str, threads: int) -> Round | Idle:
        others = [row for row in _lanes(connection, job.id) if row.id != lane and not row.closed]
        busy = [row for row in others if row.round]
        unsettled = [kernel for kernel in _kernels(connection, job.id) if not kernel.settled]
        budget = job.seconds_limit or float(self._limits.job_seconds)
        if job.preparation is not None:
            return Idle.WAIT if busy else _lease_preparation(connection, job, lane, threads, budget)
        seconds, trials = _left(job, budget, busy, len(unsettled))
        if trials < 1 or not seconds:
            return Idle.LEAVE
        if not (free := [kernel for kernel in unsettled if kernel.lane is None]):
            return Idle.WAIT if len(unsettled) > len(busy) else Idle.LEAVE

        waiting = sum(row.worker is not None for row in others) - len(busy)
        coming = min(self._idle_workers(connection, job), sum(not row.worker for row in others))
        shares = max(1, int(min(1 + waiting + coming, len(free), seconds / SHORTEST_SHARE, trials)))
        seconds /= shares
        usual = min(max(budget / 6, ROUND_SECONDS[0]), ROUND_SECONDS[1])
        seconds /= math.ceil(seconds / max(usual, FEWEST_TRIALS * job.seconds / (job.trials + 1)))
        leased = Round(
            id=uuid.uuid4().hex,
            job=job.id,
            lane=lane,
            threads=threads,
            seconds=seconds,
            trials=None if trials == math.inf else math.ceil(trials / shares),
            trials_before={kernel.place: kernel.trials for kernel in _share(free, shares)},
        )
        grant = {
            "round": leased.id,
            "seconds_granted": seconds,
            "trials_granted": leased.trials or 0,
        }
        connection.execute(update(lanes).where(lanes.c.id == lane).values(grant))
        mine = (kernels.c.job == job.id) & kernels.c.place.in_(leased.trials_before)
        connection.execute(update(kernels).where(mine).values(lane=lane))
        return leased

    def _idle_workers(self, connection: Connection, job: Row) -> int:
        alive = workers.c.heartbeat > now(connection) - self._limits.silence_seconds
        idle = ~exists().where(lanes.c.worker == workers.c.id)
        query = select(func.count()).where(workers.c.target == job.target, alive, idle)
        return connection.execute(query).scalar_one()

    def is_current(self, leased: Round) -> bool:
        """False once the job is cancelled, or the lane has gone to another worker."""
        with self._engine.connect() as connection:
            lane = _lane(connection, leased.lane)
        return lane.round == leased.id and not lane.closed

    def report(self, leased: Round, progress: Mapping[str, Any], *, is_last: bool) -> None:
        """`progress` counts from the start of the round (see `tuning._Session._describe`)."""
        with self._engine.begin() as connection:
            job = lock_job(connection, leased.job)
            lane = _lane(connection, leased.lane)
            if job is None or lane.round != leased.id or job.state not in ACTIVE:
                return
            used = {"seconds_used": progress["seconds"], "trials_used": progress["trials"]}
            connection.execute(update(lanes).where(lanes.c.id == lane.id).values(used))
            spent = {
                "seconds": job.seconds + progress["seconds"] - lane.seconds_used,
                "trials": job.trials + progress["trials"] - lane.trials_used,
            }
            _set_job(connection, job.id, **spent)
            _update_kernels(connection, leased, progress["kernels"], is_last)
            _add_point(connection, job, spent, always=is_last)
            if is_last:
                _release(connection, lane.id)

    def adopt(self, leased: Round, prepared: Mapping[str, Any]) -> None:
        """End the round that prepared its job, with what `preparing.prepare_job` returned."""
        with self._engine.begin() as connection:
            job = lock_job(connection, leased.job)
            if job is None or job.state not in ACTIVE:
                return
            if _lane(connection, leased.lane).round != leased.id:
                return
            _release(connection, leased.lane)
            connection.execute(delete(kernels).where(kernels.c.job == job.id))
            insert_kernels(connection, job.id, prepared["kernels"])
            its_spec = specs.c.job == job.id
            spec = connection.execute(select(specs.c.spec).where(its_spec)).scalar_one()
            spec["tasks"] = prepared["tasks"]
            connection.execute(update(specs).where(its_spec).values(spec=spec))
            values = {
                name: prepared[name] for name in ("dims", "defaulted_dims", "plan", "seconds")
            }
            if limit := job.seconds_limit:
                values["seconds_limit"] = max(limit, prepared["seconds"] + LEAST_SEARCH * limit)
            _set_job(connection, job.id, preparation=None, **values)
            leftover = [] if prepared["kernels"] else end_job(connection, job.id, "succeeded")
        self._queue.drop(leftover)

    def give_back(self, leased: Round) -> None:
        """End a round that was cut short through no fault of its job."""
        with self._engine.begin() as connection:
            lock_job(connection, leased.job)
            if _lane(connection, leased.lane).round == leased.id:
                _release(connection, leased.lane)

    def fail(self, leased: Round, reason: str, *, whole_job: bool) -> None:
        """The round's kernels cannot be tuned. Unless `whole_job`, the others go on."""
        with self._engine.begin() as connection:
            job = lock_job(connection, leased.job)
            if job is None or job.state not in ACTIVE:
                return
            if _lane(connection, leased.lane).round != leased.id:
                return
            if leased.preparation is None:  # or else no kernel is to blame
                given_up = {"settled": True, "error": storable(reason)}
                connection.execute(update(kernels).where(_held_by(leased.lane)).values(given_up))
            _release(connection, leased.lane)
            leftover = end_job(connection, job.id, "failed", reason) if whole_job else []
        self._queue.drop(leftover)

    def abandon(self, lane: str, worker: str, reason: str) -> bool:
        """Free what a worker held when it, or its tuner, died. Whether the job goes on."""
        with self._engine.begin() as connection:
            job = lock_job(connection, job_of(lane))
            if job is None or job.state not in ACTIVE:
                return False
            if _lane(connection, lane).worker != worker:
                return True
            count = update(kernels).where(_held_by(lane))
            count = count.values(deaths=kernels.c.deaths + 1, error=storable(reason))
            deaths = max(connection.scalars(count.returning(kernels.c.deaths)), default=0)
            _release(connection, lane, worker=None)
            if deaths < self._limits.attempts:
                return True
            why = f"the job was given up after {deaths} attempts in a row; in the last, {reason}"
            leftover = end_job(connection, job.id, "failed", why)
        self._queue.drop(leftover)
        return False


def _lease_preparation(
    connection: Connection, job: Row, lane: str, threads: int, seconds: float
) -> Round:
    """It holds every kernel, so that its deaths are counted like those of any round."""
    leased = Round(uuid.uuid4().hex, job.id, lane, threads, seconds, None, {}, job.preparation)
    connection.execute(update(lanes).where(lanes.c.id == lane).values(round=leased.id))
    connection.execute(update(kernels).where(kernels.c.job == job.id).values(lane=lane))
    return leased


def job_of(lane: str) -> str:
    return lane.rpartition("-")[0]


def _lane(connection: Connection, lane: str) -> Row:
    return connection.execute(select(lanes).where(lanes.c.id == lane)).one()


def _lanes(connection: Connection, job: str) -> Sequence[Row]:
    return connection.execute(select(lanes).where(lanes.c.job == job)).all()


def _kernels(connection: Connection, job: str) -> Sequence[Row]:
    query = select(kernels).where(kernels.c.job == job).order_by(kernels.c.place)
    return connection.execute(query).all()


def _held_by(lane: str) -> Any:
    return (kernels.c.job == job_of(lane)) & (kernels.c.lane == lane)


def _set_job(connection: Connection, job: str, **values: Any) -> None:
    connection.execute(update(jobs).where(jobs.c.id == job).values(values))


def _release(connection: Connection, lane: str, **values: Any) -> None:
    connection.execute(update(kernels).where(_held_by(lane)).values(lane=None))
    connection.execute(update(lanes).where(lanes.c.id == lane).values(NO_ROUND | values))


def _left(job: Row, budget: float, busy: Sequence[Row], kernel_count: int) -> tuple[float, float]:
    """The seconds and trials that are neither spent nor promised to a round."""
    seconds = budget - job.seconds
    seconds -= sum(max(row.seconds_granted - row.seconds_used, 0) for row in busy)
    trials = (job.trials_limit or math.inf) - job.trials
    trials -= sum(max(row.trials_granted - row.trials_used, 0) for row in busy)
    least = NEGLIGIBLE * min(budget, 10.0)
    if seconds < least and not job.trials and not busy:
        # A busy machine can use up a short budget before anything is measured.
        seconds, trials = seconds + OVERTIME_SECONDS, min(trials, kernel_count)
    return seconds if seconds >= least else 0.0, trials


def _leave(connection: Connection, job: Row, lane: str) -> list[str]:
    """The last lane to have a round ends the job."""
    _release(connection, lane, worker=None, closed=True)
    if any(row.round for row in _lanes(connection, job.id)):
        return []
    rows = _kernels(connection, job.id)
    tuned = any(timing.get("best_seconds") for row in rows for timing in row.timings)
    causes = (row.error for row in rows if row.error)
    error = None if tuned else next(causes, "no trial finished in the job's time; give it more")
    return end_job(connection, job.id, "failed" if error else "succeeded", error)


def _share(free: Sequence[Row], shares: int) -> list[Row]:
    """Split the kernels into groups of about equal running time; return the least tuned one."""
    measured = all(timing.get("best_seconds") for row in free for timing in row.timings)
    measure = "best_seconds" if measured else "flops"
    cost = {row.place: sum(t["weight"] * (t[measure] or 1) for t in row.timings) for row in free}
    groups: list[list[Row]] = [[] for _ in range(shares)]
    for row in sorted(free, key=lambda row: -cost[row.place]):
        min(groups, key=lambda group: (sum(cost[r.place] for r in group), len(group))).append(row)
    return min(groups, key=lambda group: min(row.rounds for row in group))


def _update_kernels(
    connection: Connection, leased: Round, reports: Sequence[Mapping[str, Any]], is_last: bool
) -> None:
    rows = _kernels(connection, leased.job)
    for report in reports:
        row = rows[report["place"]]
        timings = [
            old | {"first_seconds": first or best, "best_seconds": best} if best else old
            for old, (first, best) in zip(row.timings, report["timings"], strict=True)
        ]
        values = {"timings": timings, "trials": leased.trials_before[row.place] + report["trials"]}
        if is_last:
            values |= {"rounds": row.rounds + 1, "deaths": 0, "settled": report["settled"]}
            values["error"] = report["error"] and storable(report["error"])
        if any(getattr(row, name) != value for name, value in values.items()):
            this = (kernels.c.job == leased.job) & (kernels.c.place == row.place)
            connection.execute(update(kernels).where(this).values(values))


def _add_point(connection: Connection, job: Row, spent: Mapping[str, Any], always: bool) -> None:
    rows = _kernels(connection, job.id)
    timings = [timing for row in rows for timing in row.timings if timing.get("best_seconds")]
    if not timings:
        return
    first = sum(timing["weight"] * timing["first_seconds"] for timing in timings)
    best = sum(timing["weight"] * timing["best_seconds"] for timing in timings)
    speedup = round(first / best, 3) if best else 1.0
    latest = select(points.c.speedup).where(points.c.job == job.id)
    if always or speedup != connection.scalar(latest.order_by(points.c.revision.desc()).limit(1)):
        point = {"job": job.id, "revision": job.revision, "speedup": speedup, **spent}
        connection.execute(insert(points).values(point))
