"""A worker: takes lanes from its target's queue, and runs each round as one DBOS step.

Tuning happens in a child process, so the heartbeat never waits for it, a round that will not
stop can be killed, and a crash has a reason that someone is left to report.
"""

import contextlib
import logging
import os
import platform
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from os import PathLike
from typing import Any, TypeVar

from dbos import DBOS

from loopwright import __version__
from loopwright.errors import InternalError, LoopwrightError
from loopwright.records.database import reporting
from loopwright.service.database import OUTAGES, Database, log
from loopwright.service.fleet import Fleet
from loopwright.service.models import Models
from loopwright.service.queue import WORKFLOW
from loopwright.service.rounds import Idle, Round, Rounds
from loopwright.service.sandbox import Sandbox, naming_limits
from loopwright.service.settings import LimitError, Limits
from loopwright.system.process_main import STOP
from loopwright.system.processes import ChildDiedError, ChildTimeoutError
from loopwright.target import Target, host_target, resolve_target, resolve_threads, threads_for

T = TypeVar("T")

TUNING = "loopwright.service.tuning"
PREPARING = "loopwright.service.preparing"
RETRY_SECONDS = 0.5


class _Leaving(BaseException):
    """Leaves a workflow unfinished, for another worker: DBOS would record an Exception."""


def new_worker_id() -> str:
    return f"{platform.node()[:100]}-{uuid.uuid4().hex[:8]}"


class Worker:
    """`tuning` names the module whose functions the child process runs."""

    def __init__(
        self,
        database: Database,
        target: Target,
        threads: int,
        name: str | None = None,
        tuning: str = TUNING,
    ) -> None:
        self.id = name or new_worker_id()
        self._database = database
        self._threads = threads
        self._target = target.name
        self._limits = Limits.from_environment()
        self._rounds = Rounds(database, self._limits)
        self._fleet = Fleet(database, self._limits)
        self._tuner = Sandbox(tuning, max_bytes=self._limits.memory_bytes)
        self._in_step = threading.Lock()
        self._wants_peak = target == host_target()  # only this CPU's peak can be measured
        self.stopping = threading.Event()

    def run(self) -> None:
        """Work until `stopping` is set; then finish the round early and hand the job on."""
        step = DBOS.step(name="round")(lambda lane: self._step(lane))

        @DBOS.workflow(name=WORKFLOW, max_recovery_attempts=None)  # `Rounds` counts attempts
        def run_lane(lane: str) -> None:
            while step(lane):
                pass

        me = {"id": self.id, "machine": platform.node()[:255], "pid": os.getpid()}
        me |= {"target": self._target, "threads": self._threads, "version": __version__}
        self._tuner.start()
        self._fleet.beat(me)
        stopped = threading.Event()
        heart = threading.Thread(target=self._fleet.watch, args=(stopped, me), daemon=True)
        heart.start()
        try:
            self._database.queue.listen(self.id, self._target)
            log.info("worker %s takes jobs for %s", self.id, self._target)
            self.stopping.wait()
        finally:
            self.stopping.set()
            with self._in_step:
                self._tuner.close()
            DBOS.destroy(destroy_registry=True)
            stopped.set()
            heart.join()
            with contextlib.suppress(*OUTAGES):  # the missing heartbeats will show it instead
                self._fleet.leave(self.id)

    def _step(self, lane: str) -> bool:
        """One round; whether the lane has more to do."""
        with self._in_step:
            try:
                goes_on = self._next_round(lane)
            except Exception as error:  # DBOS would end the lane, and leave its job running
                log.exception("the lane %s failed", lane)
                reason = f"the worker met a bug in Loopwright: {error!r}"
                self.stopping.wait(RETRY_SECONDS)
                goes_on = self._persist(partial(self._rounds.abandon, lane, self.id, reason))
            # DBOS would keep this thread, and so the process, until the lane's new owner is done.
            if not self._persist(partial(self._database.queue.is_with, lane, self.id)):
                raise _Leaving
            return goes_on

    def _next_round(self, lane: str) -> bool:
        while not self.stopping.is_set():
            leased = self._persist(partial(self._rounds.begin, lane, self.id, self._threads))
            if isinstance(leased, Round):
                (self._tune if leased.preparation is None else self._prepare)(leased)
                return True
            if leased is Idle.LEAVE:
                with contextlib.suppress(ChildDiedError, ChildTimeoutError):
                    self._tuner.run("release", {}, seconds=self._limits.parse_seconds)
                return False
            self.stopping.wait(RETRY_SECONDS)
        raise _Leaving

    def _prepare(self, leased: Round) -> None:
        """In a process of its own, which has a limit on memory and keeps no sample afterwards."""
        limits, doing = self._limits, "running the model on its samples"
        arguments = {
            "database": self._database.url,
            "limits": asdict(limits),
            "job": leased.job,
            "threads": leased.threads,
            "seconds": min(leased.seconds, limits.sample_seconds / 2),  # planning may overrun
            "preparation": leased.preparation,
        }
        fail = partial(self._rounds.fail, leased, whole_job=True)
        outcome: Callable[[], object]
        try:
            with (
                contextlib.closing(Sandbox(PREPARING, limits.memory_bytes)) as sandbox,
                naming_limits(limits, doing, "sample_seconds"),
            ):
                prepared = sandbox.run(
                    "prepare_job",
                    arguments,
                    seconds=limits.sample_seconds,
                    should_stop=partial(self._should_stop, leased),
                )
            outcome = partial(self._adopt, leased, prepared)
        except LimitError as error:
            was_stopped = self._should_stop(leased)
            outcome = (
                partial(self._rounds.give_back, leased)
                if was_stopped
                else partial(fail, str(error))
            )
        except OUTAGES as error:
            self.stopping.wait(RETRY_SECONDS)
            outcome = partial(self._rounds.abandon, leased.lane, self.id, str(error))
        except LoopwrightError as error:
            outcome = partial(fail, f"{doing} failed: {error}")
        except InternalError as error:
            outcome = partial(fail, f"a bug in Loopwright: {error}")
        self._persist(outcome)

    def _adopt(self, leased: Round, prepared: dict[str, Any]) -> None:
        assert leased.preparation is not None
        Models(self._database).note_kernels(leased.preparation["model"], prepared["kernels"])
        self._rounds.adopt(leased, prepared)

    def _tune(self, leased: Round) -> None:
        arguments = {
            "database": self._database.url,
            "job": leased.job,
            "places": list(leased.trials_before),
            "threads": leased.threads,
            "seconds": leased.seconds,
            "trials": leased.trials,
        }
        outcome: Callable[[], object]
        try:
            self._measure_peak(leased)
            progress = self._call("run_round", arguments, leased)
            outcome = partial(self._rounds.report, leased, progress, is_last=True)
        except (ChildDiedError, ChildTimeoutError, MemoryError) as error:
            if self._should_stop(leased):
                return self._persist(partial(self._rounds.give_back, leased))
            cause = "ran out of memory" if isinstance(error, MemoryError) else error
            reason = f"the tuning process of the worker {self.id} {cause}"
            log.warning("job %s: %s", leased.job, reason)
            outcome = partial(self._rounds.abandon, leased.lane, self.id, reason)
        except OUTAGES as error:  # it is tried again once the database can be reached
            log.warning("job %s: %s", leased.job, error)
            self.stopping.wait(RETRY_SECONDS)
            outcome = partial(self._rounds.abandon, leased.lane, self.id, str(error))
        except LoopwrightError as error:
            outcome = partial(self._rounds.fail, leased, str(error), whole_job=False)
        except InternalError as error:
            reason = f"a bug in Loopwright: {error}"
            outcome = partial(self._rounds.fail, leased, reason, whole_job=True)
        self._persist(outcome)
        return None

    def _measure_peak(self, leased: Round) -> None:
        """Before the first round, so that a worker disturbs nothing until it has a job."""
        if self._wants_peak:
            self._fleet.record_peak(self._target, self._call("core_peak", {}, leased))
            self._wants_peak = False

    def _call(self, function: str, arguments: dict[str, Any], leased: Round) -> Any:
        def on_note(progress: Any) -> None:
            with contextlib.suppress(*OUTAGES):  # the next note repeats it
                self._rounds.report(leased, progress, is_last=False)

        return self._tuner.run(
            function,
            arguments,
            seconds=leased.seconds + self._limits.compile_seconds,
            should_stop=partial(self._should_stop, leased),
            on_note=on_note,
        )

    def _should_stop(self, leased: Round) -> bool:
        try:
            return self.stopping.is_set() or not self._rounds.is_current(leased)
        except OUTAGES:
            return False

    def _persist(self, action: Callable[[], T]) -> T:
        """Wait out an outage of the database."""
        while True:
            try:
                return action()
            except OUTAGES:
                if self.stopping.is_set():
                    raise _Leaving from None
                time.sleep(RETRY_SECONDS)


@contextlib.contextmanager
def on_termination(action: Callable[[], object]) -> Iterator[None]:
    """Within the block, SIGINT and SIGTERM call `action`. Only the main thread gets signals."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, lambda *_: action()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def start_logging() -> None:
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)


def run_worker(
    records: str | PathLike[str] | None,
    threads: int | None,
    tuning: str = TUNING,
    target: str | None = None,
) -> None:
    machine, threads = resolve_target(target), resolve_threads(threads)
    if machine != host_target():
        from loopwright.api.schedules import require_hardware

        require_hardware(machine)
    start_logging()
    with Database(records) as database:
        worker = Worker(database, machine, threads_for(machine, threads), tuning=tuning)
        with on_termination(worker.stopping.set), reporting(database.store.location):
            worker.run()


def run_for_server(url: str, name: str) -> None:
    """One of the server's own workers. This runs in a `ChildProcess`, and stops when that does."""
    start_logging()
    with Database(url) as database:
        worker = Worker(database, host_target(), resolve_threads(None), name)
        worker.stopping = STOP
        with on_termination(STOP.set):
            worker.run()
