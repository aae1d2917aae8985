"""Which workers are alive, and taking over from those that are not."""

import threading
import time
from collections.abc import Mapping
from typing import Any

from sqlalchemy import delete, exc, insert, select, update

from loopwright.service import schemas
from loopwright.service.database import OUTAGES, Database, log, now
from loopwright.service.rounds import Rounds
from loopwright.service.settings import Limits
from loopwright.service.tables import lanes, peaks, workers

BEATS_PER_SILENCE = 5


class Fleet:
    def __init__(self, database: Database, limits: Limits) -> None:
        self._engine = database.engine
        self._queue = database.queue
        self._rounds = Rounds(database, limits)
        self._silence = limits.silence_seconds

    def beat(self, worker: Mapping[str, Any]) -> None:
        """Also registers the worker, again if it was taken for dead."""
        with self._engine.connect() as connection:
            moment = now(connection)
        with self._engine.begin() as connection:
            touch = update(workers).where(workers.c.id == worker["id"]).values(heartbeat=moment)
            if not connection.execute(touch).rowcount:
                row = {**worker, "started": moment, "heartbeat": moment}
                connection.execute(insert(workers).values(row))

    def leave(self, worker: str, reason: str = "stopped") -> None:
        """The worker is known to be gone, so its lane need not wait for its silence."""
        with self._engine.begin() as connection:
            connection.execute(delete(workers).where(workers.c.id == worker))
        for lane, owner in self._queue.taken():
            if owner == worker:
                self._take_over(lane, worker, reason)

    def watch(self, stop: threading.Event, worker: Mapping[str, Any] | None = None) -> None:
        """Until `stop`: send the worker's heartbeats, if there is one, and look for the dead."""
        connected_since = time.monotonic()
        while not stop.wait(self._silence / BEATS_PER_SILENCE):
            try:
                if worker is not None:
                    self.beat(worker)
                silent = self._silent()
                # After an outage everybody looks silent: give them time to reconnect.
                if time.monotonic() - connected_since > self._silence:
                    self._remove_dead(silent)
            except OUTAGES as error:
                log.warning("cannot reach the database: %s", str(error).partition("\n")[0])
                connected_since = time.monotonic()
            except Exception:  # a bug must not stop the heartbeat
                log.exception("looking for dead workers failed")

    def _silent(self) -> float:
        """The heartbeat before which a worker counts as dead."""
        with self._engine.connect() as connection:
            return now(connection) - self._silence

    def _remove_dead(self, silent: float) -> None:
        taken = self._queue.taken()  # first, because a worker registers before it takes a lane
        with self._engine.connect() as connection:
            known = connection.execute(select(workers.c.id, workers.c.heartbeat)).all()
        alive = {worker for worker, heartbeat in known if heartbeat > silent}
        if len(alive) < len(known):
            with self._engine.begin() as connection:
                connection.execute(delete(workers).where(workers.c.heartbeat <= silent))
        for lane, worker in taken:
            if worker not in alive:
                self._take_over(lane, worker, "stopped answering")

    def _take_over(self, lane: str, worker: str, reason: str) -> None:
        # Two processes may do this at once. `Rounds` counts the death once, and a lane that
        # is queued a second time only costs its new worker the rest of a round.
        if self._rounds.abandon(lane, worker, f"the worker {worker} {reason}"):
            self._queue.requeue(lane)
        else:  # requeueing would revive a cancelled lane
            self._queue.drop([lane])

    def workers(self) -> list[schemas.Worker]:
        joined = workers.outerjoin(lanes, lanes.c.worker == workers.c.id).outerjoin(
            peaks, peaks.c.target == workers.c.target
        )
        with self._engine.connect() as connection:
            moment = now(connection)
            query = select(workers, lanes.c.job, peaks.c.core_flops).select_from(joined)
            query = query.where(workers.c.heartbeat > moment - self._silence)
            rows = connection.execute(query.order_by(workers.c.id)).all()
        return [
            schemas.Worker(
                **row._asdict(),
                silent_seconds=max(moment - row.heartbeat, 0.0),
                peak_flops=row.core_flops and row.core_flops * row.threads,
            )
            for row in rows
        ]

    def core_peaks(self) -> dict[str, float]:
        """For each target that has had a worker: float32 operations a second on one core."""
        with self._engine.connect() as connection:
            return {row.target: row.core_flops for row in connection.execute(select(peaks))}

    def record_peak(self, target: str, core_flops: float) -> None:
        """The highest measurement stays, since other load can only lower one."""
        try:
            with self._engine.begin() as connection:
                connection.execute(insert(peaks).values(target=target, core_flops=core_flops))
        except exc.IntegrityError:
            lower = (peaks.c.target == target) & (peaks.c.core_flops < core_flops)
            with self._engine.begin() as connection:
                connection.execute(update(peaks).where(lower).values(core_flops=core_flops))
