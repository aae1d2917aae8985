"""Jobs as their users see them: submitting, reading and cancelling."""

import hashlib
import json
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Table, exc, func, insert, select, update

from loopwright.errors import InputError, ResourceError
from loopwright.service import schemas
from loopwright.service.database import Database, Row, now, storable
from loopwright.service.settings import Limits
from loopwright.service.tables import jobs, kernels, lanes, plans, points, workers

ACTIVE = ("queued", "running")
MAX_LANES = 16  # workers that one job can use at once
DEFAULT_SECONDS = {"model": 60.0, "dag": 10.0}
MAX_POINTS = 120


class ConflictError(InputError):
    """The request contradicts one that came before."""


class QueueFullError(ResourceError):
    """Too many jobs are waiting."""


class Jobs:
    def __init__(self, database: Database, limits: Limits) -> None:
        self._database = database
        self._engine = database.engine
        self._limits = limits

    def submitted_as(self, key: str | None, request: schemas.JobRequest) -> str | None:
        """The job that an idempotency key already stands for."""
        if key is None:
            return None
        with self._engine.connect() as connection:
            job = connection.execute(select(jobs).where(jobs.c.idempotency_key == key)).first()
        if job is not None and job.request_hash != _hash(request):
            raise ConflictError(f"the Idempotency-Key was used for another request, job {job.id}")
        return None if job is None else str(job.id)

    def check_room(self) -> None:
        with self._engine.connect() as connection:
            self._check_room(connection, extra=1)

    def _check_room(self, connection: Connection, extra: int) -> None:
        queued = select(func.count()).where(jobs.c.state == "queued")
        if connection.execute(queued).scalar_one() + extra > self._limits.queued_jobs:
            raise QueueFullError(f"the queue of jobs is at {self._limits.describe('queued_jobs')}")

    def submit(self, request: schemas.JobRequest, plan: Mapping[str, Any], key: str | None) -> str:
        """`plan` is what `handlers.plan_job` made of the request."""
        job = uuid.uuid4().hex[:16]
        try:
            with self._engine.begin() as connection:
                row = _job_row(request, plan) | {"id": job, "idempotency_key": key}
                connection.execute(insert(jobs).values(row))
                self._check_room(connection, extra=0)
                self._enqueue(connection, job, plan, request.priority)
        except exc.IntegrityError:  # the same key arrived twice at once
            if (earlier := self.submitted_as(key, request)) is None:
                raise
            return earlier
        return job

    def _enqueue(
        self, connection: Connection, job: str, plan: Mapping[str, Any], priority: int
    ) -> None:
        connection.execute(update(jobs).where(jobs.c.id == job).values(created=now(connection)))
        connection.execute(insert(plans).values(job=job, plan=plan["tuning"]))
        fresh = {"job": job, "trials": 0, "rounds": 0, "deaths": 0, "settled": False}
        for place, kernel in enumerate(plan["kernels"]):
            row = fresh | kernel | {"place": place, "name": storable(kernel["name"], 200)}
            connection.execute(insert(kernels).values(row))
        for number in range(min(len(plan["kernels"]), MAX_LANES)):
            lane = f"{job}-{number}"
            connection.execute(insert(lanes).values(id=lane, job=job, closed=False, **NO_ROUND))
            self._database.queue.enqueue(connection, lane, plan["target"], priority)
        if not plan["kernels"]:
            end_job(connection, job, "succeeded")

    def cancel(self, job: str) -> None:
        """A job that has already ended stays as it is. Its workers notice within a second."""
        with self._engine.begin() as connection:
            row = lock_job(connection, job)
            active = row is not None and row.state in ACTIVE
            leftover = end_job(connection, job, "cancelled") if active else []
        self._database.queue.drop(leftover)

    def get(self, job: str) -> schemas.JobDetail | None:
        with self._engine.connect() as connection:
            rows = connection.execute(select(jobs).where(jobs.c.id == job)).all()
            return next(iter(self._describe(connection, rows)), None)

    def page(self, state: str | None, after: str | None, limit: int) -> schemas.JobPage:
        """Newest first."""
        query = select(jobs).order_by(jobs.c.number.desc()).limit(limit + 1)
        if state is not None:
            query = query.where(jobs.c.state == state)
        if after is not None:
            last = select(jobs.c.number).where(jobs.c.id == after).scalar_subquery()
            query = query.where(jobs.c.number < last)
        with self._engine.connect() as connection:
            rows = connection.execute(query).all()
            items: list[schemas.Job] = list(self._describe(connection, rows[:limit]))
        return schemas.JobPage(items=items, next=items[-1].id if len(rows) > limit else None)

    def _describe(self, connection: Connection, rows: Sequence[Row]) -> list[schemas.JobDetail]:
        ids = [row.id for row in rows]
        kernels_of = _by_job(connection, kernels, "place", ids)
        lanes_of = _by_job(connection, lanes, "id", ids)
        points_of = _by_job(connection, points, "revision", ids)
        alive = workers.c.heartbeat > now(connection) - self._limits.silence_seconds
        targets = set(connection.scalars(select(workers.c.target).where(alive)))
        described = []
        for row in rows:
            worker_of = {lane.id: lane.worker for lane in lanes_of[row.id]}
            own = [{**k._asdict(), "worker": worker_of.get(k.lane)} for k in kernels_of[row.id]]
            extra = {
                "kernels": own,
                "workload_keys": [kernel["workload_key"] for kernel in own],
                "curve": [point._asdict() for point in _thin(points_of[row.id])],
                "waiting": _waiting(row, row.target in targets, any(worker_of.values())),
            }
            described.append(schemas.JobDetail.model_validate(row._asdict() | extra))
        return described


NO_ROUND: dict[str, Any] = {
    "round": None,
    "seconds_granted": 0.0,
    "seconds_used": 0.0,
    "trials_granted": 0,
    "trials_used": 0,
}


def lock_job(connection: Connection, job: str) -> Row | None:
    """The first statement of every transaction that changes a job, its kernels or its lanes."""
    if connection.dialect.name == "postgresql":  # so that a paused process lets go of the lock
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10s'")
    touch = update(jobs).where(jobs.c.id == job).values(revision=jobs.c.revision + 1)
    return connection.execute(touch.returning(jobs)).first()


def end_job(connection: Connection, job: str, state: str, error: str | None = None) -> list[str]:
    """Returns the lanes that no worker has, for the caller to drop from the queue."""
    ended = {"state": state, "error": error and storable(error), "finished": now(connection)}
    connection.execute(update(jobs).where(jobs.c.id == job).values(ended))
    unused = (lanes.c.job == job) & lanes.c.worker.is_(None) & ~lanes.c.closed
    leftover = list(connection.scalars(select(lanes.c.id).where(unused)))
    connection.execute(update(lanes).where(lanes.c.job == job).values(closed=True, worker=None))
    connection.execute(update(kernels).where(kernels.c.job == job).values(lane=None))
    return leftover


def _job_row(request: schemas.JobRequest, plan: Mapping[str, Any]) -> dict[str, Any]:
    seconds = request.seconds
    if seconds is None and request.trials is None:
        seconds = DEFAULT_SECONDS["dag" if request.model is None else "model"]
    return {
        "request_hash": _hash(request),
        "revision": 0,
        "title": storable(plan["title"], 200),
        "model": request.model,
        "target": plan["target"],
        "threads": plan["threads"],
        "priority": request.priority,
        "dims": plan["dims"],
        "seconds_limit": seconds,
        "trials_limit": request.trials,
        "state": "queued",
        "seconds": 0.0,
        "trials": 0,
        "created": 0.0,
    }


def _hash(request: schemas.JobRequest) -> str:
    given = request.model_dump(exclude_defaults=True)
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()


def _by_job(
    connection: Connection, table: Table, order: str, ids: Sequence[str]
) -> dict[str, list[Row]]:
    found = defaultdict(list)
    query = select(table).where(table.c.job.in_(ids)).order_by(table.c[order])
    for row in connection.execute(query):
        found[row.job].append(row)
    return found


def _thin(curve: list[Row]) -> list[Row]:
    stride = len(curve) // MAX_POINTS + 1
    return curve[:-1:stride] + curve[-1:]


def _waiting(job: Row, has_workers: bool, is_taken: bool) -> str | None:
    if job.state not in ACTIVE:
        return None
    if not has_workers:
        return f"no worker for {job.target} is running; start one on such a machine"
    return None if is_taken else f"waiting for a free worker for {job.target}"
