"""The parent's side of measuring: compile on every core, then time with nothing else running."""

from __future__ import annotations

import gc
import math
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import median
from typing import TYPE_CHECKING, Any, Literal, Self

from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError, InternalError, ResourceError, ScheduleError
from loopwright.scheduler.measure import bench
from loopwright.scheduler.measure.bench import Problem
from loopwright.scheduler.measure.binary import Binary, build
from loopwright.scheduler.measure.timing import TimingLimits, Timings
from loopwright.system.processes import (
    CallError,
    ChildDiedError,
    ChildKilledError,
    ChildProcess,
    ChildTimeoutError,
    compiler_process,
    first_done,
)
from loopwright.target import Target, default_threads
from loopwright.target.backend import backend_of

if TYPE_CHECKING:
    from loopwright.loop_state import Schedule

COMPILE_SECONDS = 30.0
RUN_SECONDS = 5.0  # on top of what a run is expected to take
_MAX_COMPILERS = 8  # each takes about 120 MB, and more than this outrun the search


_Kind = Literal["illegal", "input", "resources", "timeout", "bug"]
_KINDS: dict[str, _Kind] = {  # by the name of the exception's class
    "ScheduleError": "illegal",
    "WatchdogError": "timeout",
    "ResourceError": "resources",
    "MemoryError": "resources",
    "LoopwrightError": "input",
}


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a measurement gave no result. Only a "bug" is Loopwright's fault."""

    kind: _Kind
    message: str


class Measurer:
    """Compiles, checks and times schedules in worker processes.

    `while_waiting` is called every few hundredths of a second, and may raise to give up.
    """

    def __init__(self, target: Target, threads: int) -> None:
        self._target = target
        cores = min(max(threads, default_threads()), _MAX_COMPILERS)
        self._compilers = [compiler_process(_prepare_worker) for _ in range(cores)]
        self._timer = compiler_process(_prepare_worker)
        self._compile_seconds: dict[str, deque[float]] = {}
        self.while_waiting: Callable[[], None] = lambda: None

    @property
    def cores(self) -> int:
        return len(self._compilers)

    def start(self) -> None:
        for worker in (self._timer, *self._compilers):
            worker.start()

    def close(self) -> None:
        for worker in (self._timer, *self._compilers):
            worker.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def compile(
        self, schedules: Sequence[Schedule], impatient: bool = False
    ) -> list[Binary | Failure]:
        """If `impatient`, one that takes far longer than its DAG's others is given up."""
        waiting = deque(enumerate(schedules))
        running: dict[ChildProcess, int] = {}
        results: dict[int, Binary | Failure] = {}
        try:
            while waiting or running:
                for worker in self._compilers:
                    if waiting and worker not in running:
                        running[worker], schedule = waiting.popleft()
                        job = dag_json(schedule.dag), schedule.to_json(), self._target
                        limit = self._compile_limit(schedule, impatient)
                        worker.submit(build, job, seconds=limit)
                worker = first_done(list(running), self.while_waiting)
                results[place := running.pop(worker)] = _outcome(worker)
                key = schedules[place].dag.workload_key
                self._compile_seconds.setdefault(key, deque(maxlen=15)).append(worker.seconds)
        finally:
            for worker in running:  # or it would disturb whatever is timed next
                worker.close()
        return [results[place] for place in range(len(schedules))]

    def _compile_limit(self, schedule: Schedule, impatient: bool) -> float:
        """The whole batch waits for its slowest member."""
        earlier = self._compile_seconds.get(schedule.dag.workload_key, ())
        if not impatient or len(earlier) < 4:
            return COMPILE_SECONDS
        return min(1.5 + 6 * median(earlier), COMPILE_SECONDS)

    def check(self, problem: Problem, binary: Binary, expected: float) -> Failure | None:
        """`expected` is a generous guess at the seconds of one run."""
        result: Failure | None = self._run(
            bench.check, (problem, binary), COMPILE_SECONDS + 20 * expected, self._timer
        )
        return result

    def time_interleaved(
        self, problem: Problem, binaries: Sequence[Binary], limits: TimingLimits, expected: float
    ) -> Timings | Failure:
        limit = RUN_SECONDS + limits.seconds + 20 * expected * len(binaries)
        result: Timings | Failure = self._run(
            bench.time_interleaved, (problem, binaries, limits), limit, self._timer
        )
        return result

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run the cost model in a worker, where the budget can cut it short like anything else."""
        result = self._run(function, args, math.inf, self._compilers[0])
        if isinstance(result, Failure):
            raise as_error(result, "the cost model failed")
        return result

    def _run(
        self, function: Callable[..., Any], args: Sequence[Any], limit: float, worker: ChildProcess
    ) -> Any:
        worker.submit(function, args, seconds=limit)
        try:
            result = _outcome(first_done([worker], self.while_waiting))
        finally:
            if worker.is_busy:
                worker.close()
        # A wrong kernel may have written anywhere, and many errors spoil a GPU's context for good.
        on_gpu = worker is self._timer and not backend_of(self._target).is_host
        if isinstance(result, Failure) and (result.kind == "bug" or on_gpu):
            worker.close()
        return result


def _prepare_worker() -> None:
    # XGBoost imports scikit-learn if it can, for wrappers that are not used here. That would take
    # three times as long as the rest of XGBoost.
    sys.modules["sklearn"] = None  # type: ignore[assignment]
    gc.freeze()
    gc.set_threshold(50_000)  # compiling makes many small objects, and few cycles


def _outcome(worker: ChildProcess) -> Any:
    """The result of the call that has just ended, or a Failure."""
    try:
        return worker.result()
    except CallError as error:
        if kind := next((_KINDS[name] for name in error.kinds if name in _KINDS), None):
            return Failure(kind, error.message or "out of memory")
        return Failure("bug", f"{error}\n{''.join(error.frames[-3:])}")
    except ChildKilledError as error:
        return Failure("resources", f"its process {error}")
    except ChildTimeoutError as error:
        if not worker.is_ready:
            raise ResourceError(f"a measuring process {error}") from None
        return Failure("timeout", f"it {error}")
    except ChildDiedError as error:
        if not worker.is_ready:  # no candidate is to blame
            raise InternalError(f"a measuring process could not start: it {error}") from None
        return Failure("bug", f"its process {error}")


@lru_cache(maxsize=512)
def dag_json(dag: ComputeDAG) -> str:
    return dag.to_json()


def unhurried_seconds(flops: int) -> float:
    """What even a plain scalar loop nest should stay under, for a kernel never timed before."""
    return 1.0 + flops / 2e9


def as_error(failure: Failure, context: str) -> Exception:
    kinds = {"illegal": ScheduleError, "input": InputError, "bug": InternalError}
    return kinds.get(failure.kind, ResourceError)(f"{context}: {failure.message}")
