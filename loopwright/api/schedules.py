"""Looking into the search space, and timing schedules."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError, ScheduleError, UnsupportedError
from loopwright.loop_state import Schedule
from loopwright.options import Options
from loopwright.scheduler.search.budget import Budget
from loopwright.scheduler.sizes import Dims, expand_dims
from loopwright.scheduler.task import Task
from loopwright.target import Target, host_target, resolve_target, resolve_threads
from loopwright.target.backend import backend_of

if TYPE_CHECKING:
    from loopwright.scheduler.measure.binary import Binary
    from loopwright.scheduler.measure.measurer import Measurer
    from loopwright.scheduler.rules.space import Space

_ATTEMPTS = 50  # random draws for one sample, before the default stands in


@dataclass(frozen=True, slots=True)
class Timing:
    """One schedule at one combination of sizes."""

    schedule: Schedule = field(repr=False)
    dims: dict[str, int]
    seconds: float  # the median of one run
    spread: float  # the distance between the quartiles, as a share of the median
    samples: int

    def __str__(self) -> str:
        at = "".join(f" {name}={size}" for name, size in self.dims.items())
        return f"{self.seconds * 1e6:.2f} us +- {self.spread / 2:.1%}{at and ' at'}{at}"


def sketches(
    dag: ComputeDAG,
    *,
    dims: Dims = None,
    target: str | Target | None = None,
    threads: int | None = None,
    winograd: bool = True,
) -> list[Schedule]:
    """The loop structures that the search fills in, each with its default tile sizes."""
    space = _space(dag, dims, target, threads, Options(winograd=winograd))
    return [candidate.schedule for candidate in space.sketches()]


def sample_schedules(
    dag: ComputeDAG,
    count: int,
    seed: int = 0,
    *,
    dims: Dims = None,
    target: str | Target | None = None,
    threads: int | None = None,
    winograd: bool = True,
) -> list[Schedule]:
    """`count` random points of the search space. They repeat only where it is that small."""
    if not isinstance(count, int | np.integer) or isinstance(count, bool) or count < 0:
        raise InputError(f"count must be a whole number, not {count!r}")
    space, rng = (
        _space(dag, dims, target, threads, Options(winograd=winograd)),
        random.Random(as_seed(seed)),
    )
    found: dict[Schedule, None] = {}
    misses = 0
    while len(found) < count and misses < _ATTEMPTS:
        before = len(found)
        try:
            found.setdefault(space.realize({}, rng).schedule)
        except ScheduleError:
            misses += 1
            continue
        misses = misses + 1 if len(found) == before else 0
    distinct = list(found) or [space.realize({}).schedule]
    return [distinct[place % len(distinct)] for place in range(count)]


def measure(
    dag: ComputeDAG,
    schedules: Schedule | Iterable[Schedule],
    dims: Dims = None,
    *,
    target: str | Target | None = None,
    threads: int | None = None,
    seconds: float | None = None,
) -> list[Timing]:
    """Check each schedule against the float64 reference, then time them all in turn.

    There is one timing for each schedule, in order, repeated for each combination of `dims`.
    `seconds` is the time spent on one combination.
    """
    from loopwright.scheduler.measure.measurer import Measurer
    from loopwright.system.timing_lock import machine_lock

    combinations = expand_dims(dims, [dim.name for dim in _as_dag(dag).dims])
    task, listed = Task.of(dag, combinations), as_schedules(schedules, "schedules")
    for place, schedule in enumerate(listed):
        if schedule.dag.workload_key != dag.workload_key:
            raise InputError(f"schedule {place} is for another computation: {schedule.dag!r}")
    time = Budget(min(0.2 + 0.05 * len(listed), 5) if seconds is None else seconds, None).seconds
    threads = resolve_threads(threads)
    if not listed:
        return []
    require_hardware(machine := resolve_target(target))
    with Measurer(machine, threads) as measurer, machine_lock():
        binaries = [_result(b, f"schedule {i}") for i, b in enumerate(measurer.compile(listed))]
        return [
            Timing(schedule, task.named(use.sizes), *statistics)
            for use in task.uses
            for schedule, statistics in zip(
                listed, _time(measurer, task, use.sizes, threads, binaries, time), strict=True
            )
        ]


def require_hardware(target: Target) -> None:
    """A generic level such as x86-64-v3 may be timed on any machine that can run it."""
    backend = backend_of(target)
    if not (reason := backend.why_untimeable()):
        return
    if not backend.is_host:
        raise UnsupportedError(f"kernels cannot be timed here: {reason}")
    raise UnsupportedError(
        f"tuning for {target} needs a machine that can run it, and this one is {host_target()}; "
        "give records= the URL of a service that has such a worker"
    )


def _time(
    measurer: Measurer,
    task: Task,
    sizes: tuple[int, ...],
    threads: int,
    binaries: list[Binary],
    seconds: float,
) -> list[tuple[float, float, int]]:
    from loopwright.scheduler.measure.bench import Problem
    from loopwright.scheduler.measure.measurer import dag_json, unhurried_seconds
    from loopwright.scheduler.measure.timing import TimingLimits

    problem = Problem(dag_json(task.dag), sizes, threads)
    expected = unhurried_seconds(task.flops(sizes))
    for place, binary in enumerate(binaries):
        _result(measurer.check(problem, binary, expected), f"schedule {place}")
    timings = measurer.time_interleaved(
        problem, binaries, TimingLimits(seconds, drop_losers=False), expected
    )
    rows = []
    for samples in _result(timings, "timing the schedules").samples:
        low, middle, high = map(float, np.percentile(samples, [25, 50, 75]))
        rows.append((middle, (high - low) / middle if middle else math.inf, len(samples)))
    return rows


def _result(value: Any, context: str) -> Any:
    from loopwright.scheduler.measure.measurer import Failure, as_error

    if isinstance(value, Failure):
        raise as_error(value, context)
    return value


def as_schedules(schedules: Schedule | Iterable[Schedule] | None, what: str) -> list[Schedule]:
    if schedules is None:
        return []
    several = isinstance(schedules, Iterable) and not isinstance(schedules, str | bytes)
    listed: list[Any] = list(schedules) if several else [schedules]  # type: ignore[arg-type]
    for item in listed:
        if not isinstance(item, Schedule):
            raise InputError(f"{what} takes lw.Schedule objects, not {type(item).__name__}")
    return listed


def as_seed(seed: int | None) -> int:
    if seed is None:
        return random.SystemRandom().getrandbits(31)
    if not isinstance(seed, int | np.integer):
        raise InputError(f"seed must be a whole number, not {seed!r}")
    return int(seed)


def _as_dag(dag: ComputeDAG) -> ComputeDAG:
    if not isinstance(dag, ComputeDAG):
        raise InputError(f"expected a ComputeDAG, not {type(dag).__name__}")
    return dag


def _space(
    dag: ComputeDAG, dims: Dims, target: str | Target | None, threads: int | None, options: Options
) -> Space:
    from loopwright.scheduler.rules.space import Space

    task = Task.of(_as_dag(dag), expand_dims(dims, [dim.name for dim in _as_dag(dag).dims]))
    sizes = task.named(task.points[-1])
    return Space(dag, resolve_target(target), resolve_threads(threads), sizes, options)
