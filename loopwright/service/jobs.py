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
from loopwright.service.measurements import since_first_job, summarize_kernels
from loopwright.service.settings import Limits
from loopwright.service.tables import jobs, kernels, lanes, points, specs, workers

ACTIVE = ("queued", "running")
MAX_LANES = 16  # workers that one job can use at once
DEFAULT_SECONDS = {"model": 60.0, "dag": 10.0}
MAX_POINTS = 120
MAX_LAYERS = 3  # of each kernel, by name: every event of a job repeats them


class ConflictError(InputError):
    """The request contradicts one that came before."""


class QueueFullError(ResourceError):
    """Too many jobs are waiting."""


class Jobs:
    def __init__(self, database: Database, limits: Limits) -> None:
        self._database = database
        self._engine = database.engine
        self._limits = limits

    def submitted_as(self, key: str | None, request: schemas.Budget) -> str | None:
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

    def submit(self, request: schemas.JobRequest, spec: Mapping[str, Any], key: str | None) -> str:
        """`spec` is what `handlers.check_job` made of the request."""
        job = uuid.uuid4().hex[:16]
        try:
            with self._engine.begin() as connection:
                row = _job_row(request, spec) | {"id": job, "idempotency_key": key}
                connection.execute(insert(jobs).values(row))
                self._check_room(connection, extra=0)
                self._enqueue(connection, job, spec, request.priority)
        except exc.IntegrityError:  # the same key arrived twice at once
            if (earlier := self.submitted_as(key, request)) is None:
                raise
            return earlier
        return job

    def _enqueue(
        self, connection: Connection, job: str, spec: Mapping[str, Any], priority: int
    ) -> None:
        connection.execute(update(jobs).where(jobs.c.id == job).values(created=now(connection)))
        connection.execute(insert(specs).values(job=job, spec=spec["tuning"]))
        insert_kernels(connection, job, spec["kernels"])
        # Preparing may give a job other kernels than it has now.
        lane_count = min(max(len(spec["kernels"]), bool(spec["preparation"])), MAX_LANES)
        for number in range(lane_count):
            lane = f"{job}-{number}"
            connection.execute(insert(lanes).values(id=lane, job=job, closed=False, **NO_ROUND))
            self._database.queue.enqueue(connection, lane, spec["target"], priority)
        if not lane_count:
            end_job(connection, job, "succeeded")

    def sequel(
        self, job: str, budget: schemas.Budget
    ) -> tuple[schemas.JobRequest, dict[str, Any]] | None:
        """The request and the spec of a job that goes on from this one, with its times so far."""
        with self._engine.connect() as connection:
            if (row := connection.execute(select(jobs).where(jobs.c.id == job)).first()) is None:
                return None
            tuning = connection.scalar(select(specs.c.spec).where(specs.c.job == job))
            own = _by_job(connection, kernels, "place", [job])[job]
        if row.state in ACTIVE:
            raise ConflictError(f"the job {job} is still {row.state}; cancel it, or wait for it")
        limits = budget.model_dump(exclude_none=True)
        limits = limits or {"seconds": row.seconds_limit, "trials": row.trials_limit}
        # `workload` names the job that is continued, so that the request's hash does too.
        request = schemas.JobRequest.model_construct(
            workload={"job": job}, model=row.model, priority=row.priority, **limits
        )
        kept = ("workload_key", "name", "timings", "labels")
        copied = [{name: getattr(kernel, name) for name in kept} for kernel in own]
        return request, row._asdict() | {"tuning": tuning, "kernels": copied}

    def profile(self, model: str, preferred: str | None) -> schemas.Profile | None:
        """From the `preferred` job or else the latest, of those that have measured something."""
        theirs = (jobs.c.model == model) & jobs.c.started.is_not(None)
        latest = select(jobs).where(theirs, jobs.c.seconds > 0, jobs.c.state != "failed")
        latest = latest.order_by((jobs.c.id == (preferred or "")).desc(), jobs.c.number.desc())
        with self._engine.connect() as connection:
            if (row := connection.execute(latest.limit(1)).first()) is None:
                return None
            (job,) = self._describe(connection, [row])
            alike = (jobs.c.target == job.target) & (jobs.c.threads == job.threads)
            history = (
                select(kernels.c.workload_key, kernels.c.timings)
                .join_from(kernels, jobs, kernels.c.job == jobs.c.id)
                .where(theirs, alike)
                .order_by(jobs.c.started)
            )
            earlier = [each._asdict() for each in connection.execute(history)]
        fields = job.model_dump()
        own = since_first_job(fields["kernels"], earlier)
        fields |= summarize_kernels(job.dims, own) | {"job": job.id, "kernels": own}
        return schemas.Profile.model_validate(fields)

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

    def page(
        self, state: str | None, model: str | None, after: str | None, limit: int
    ) -> schemas.JobPage:
        """Newest first."""
        query = select(jobs).order_by(jobs.c.number.desc()).limit(limit + 1)
        if state is not None:
            query = query.where(jobs.c.state == state)
        if model is not None:
            query = query.where(jobs.c.model == model)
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
            own = [
                {**k._asdict(), **(k.labels or {}), "worker": worker_of.get(k.lane)}
                for k in kernels_of[row.id]
            ]
            extra = {
                **summarize_kernels(row.dims, own),
                **(row.options or {}),
                "defaulted_dims": row.defaulted_dims or {},
                "preparing": row.preparation is not None,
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


def insert_kernels(connection: Connection, job: str, listed: Sequence[Mapping[str, Any]]) -> None:
    fresh = {"job": job, "trials": 0, "rounds": 0, "deaths": 0, "settled": False}
    for place, kernel in enumerate(listed):
        row = {**fresh, **kernel, "place": place, "name": storable(kernel["name"], 200)}
        if labels := kernel.get("labels"):
            row["labels"] = labels | {"layers": labels["layers"][:MAX_LAYERS]}
        connection.execute(insert(kernels).values(row))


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


def _job_row(request: schemas.JobRequest, spec: Mapping[str, Any]) -> dict[str, Any]:
    seconds = request.seconds
    if seconds is None and request.trials is None:
        seconds = DEFAULT_SECONDS["dag" if request.model is None else "model"]
    return {
        "request_hash": _hash(request),
        "revision": 0,
        "title": storable(spec["title"], 200),
        "model": request.model,
        "target": spec["target"],
        "threads": spec["threads"],
        "priority": request.priority,
        "dims": spec["dims"],
        "defaulted_dims": spec["defaulted_dims"],
        "options": spec["options"],
        "preparation": spec["preparation"],
        "plan": spec.get("plan"),
        "seconds_limit": seconds,
        "trials_limit": request.trials,
        "state": "queued",
        "seconds": 0.0,
        "trials": 0,
        "created": 0.0,
    }


def _hash(request: schemas.Budget) -> str:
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
