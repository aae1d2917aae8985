"""The task scheduler: which kernel's next trials should cut the model's latency the most."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from loopwright.scheduler.search.task_state import SizeState, TaskState

PATIENCE = 320  # trials without a gain, after which a kernel has converged
_HOPELESS = 16  # trials, all of them failures


def is_open(state: TaskState, patient: bool) -> bool:
    """Whether it is worth another trial. With a `patient` budget, nothing counts as converged."""
    if state.exhausted or (not state.has_best and state.trials >= _HOPELESS):
        return False
    return patient or state.stale < PATIENCE


def _scenarios(states: Sequence[TaskState]) -> list[list[tuple[SizeState, int]]]:
    """For each combination of the model's sizes, what one run calls and how often."""
    found: dict[int, list[tuple[SizeState, int]]] = defaultdict(list)
    for state in states:
        for use in state.task.uses:
            size = state.size_states[state.task.points.index(use.sizes)]
            found[use.scenario].append((size, use.calls))
    return [found[scenario] for scenario in range(max(found, default=-1) + 1)]


def estimates(
    states: Sequence[TaskState], seconds: Callable[[SizeState], float | None]
) -> tuple[float | None, ...]:
    """One run of the model at each combination of sizes; None until all its kernels are timed."""
    totals = [
        sum(calls * (seconds(size) or math.inf) for size, calls in scenario)
        for scenario in _scenarios(states)
    ]
    return tuple(total if total < math.inf else None for total in totals)


def shares(states: Sequence[TaskState]) -> dict[SizeState, float]:
    """The share of the latency of each kernel at each size. Every scenario counts alike."""
    scenarios = _scenarios(states)
    found: dict[SizeState, float] = defaultdict(float)
    for scenario in scenarios:
        parts = [(size, calls * (size.best_seconds or 0)) for size, calls in scenario]
        total = sum(seconds for _, seconds in parts) or 1.0
        for size, seconds in parts:
            found[size] += seconds / total / len(scenarios)
    return found


def expected_gains(states: Sequence[TaskState]) -> dict[TaskState, float]:
    """The relative gain in latency that a second of tuning each kernel should bring."""
    share = shares(states)
    rates = {s: s.flops / s.best_seconds for s in share if s.best_seconds}
    fastest = max(rates.values(), default=0.0) or 1.0
    usual = sum(x.seconds for x in states) / max(sum(x.trials for x in states), 1) or 0.1
    gains = {}
    for state in states:
        # A kernel that already computes as fast as any other has less left to give.
        headroom = sum(share[s] * (1 - 0.6 * rates.get(s, 0) / fastest) for s in state.size_states)
        # Gains thin out with every trial, and sooner when the last ones brought none.
        odds = 1 / (6 + state.trials / 2 + state.stale)
        gains[state] = headroom * odds * (state.trials + 4) / (state.seconds + 4 * usual)
    return gains


def most_promising(states: Sequence[TaskState], among: Sequence[TaskState]) -> TaskState:
    """Kernels that have no best come first, the largest first; then the largest expected gain."""
    if missing := [state for state in among if not state.has_best]:
        return max(missing, key=lambda state: (-state.trials, total_flops(state)))
    return max(among, key=expected_gains(states).__getitem__)


def total_flops(state: TaskState) -> int:
    return sum(use.calls * state.task.flops(use.sizes) for use in state.task.uses)
