"""The task scheduler: which kernel's next trials should cut the model's latency the most."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from loopwright.scheduler.search.task_state import Ledger, Standing

PATIENCE = 320  # trials without a gain, after which a kernel has converged
_HOPELESS = 16  # trials, all of them failures


def is_open(ledger: Ledger, patient: bool) -> bool:
    """Whether it is worth another trial. With a `patient` budget, nothing counts as converged."""
    if ledger.exhausted or (not ledger.has_best and ledger.trials >= _HOPELESS):
        return False
    return patient or ledger.stale < PATIENCE


def _scenarios(ledgers: Sequence[Ledger]) -> list[list[tuple[Standing, int]]]:
    """For each combination of the model's sizes, what one run calls and how often."""
    found: dict[int, list[tuple[Standing, int]]] = defaultdict(list)
    for ledger in ledgers:
        for use in ledger.task.uses:
            standing = ledger.standings[ledger.task.points.index(use.sizes)]
            found[use.scenario].append((standing, use.calls))
    return [found[scenario] for scenario in range(max(found, default=-1) + 1)]


def estimates(
    ledgers: Sequence[Ledger], seconds: Callable[[Standing], float | None]
) -> tuple[float | None, ...]:
    """One run of the model at each combination of sizes; None until all its kernels are timed."""
    totals = [
        sum(calls * (seconds(standing) or math.inf) for standing, calls in scenario)
        for scenario in _scenarios(ledgers)
    ]
    return tuple(total if total < math.inf else None for total in totals)


def shares(ledgers: Sequence[Ledger]) -> dict[Standing, float]:
    """Each kernel and size's part in the latency. Every combination of sizes counts alike."""
    scenarios = _scenarios(ledgers)
    found: dict[Standing, float] = defaultdict(float)
    for scenario in scenarios:
        parts = [(standing, calls * (standing.best_seconds or 0)) for standing, calls in scenario]
        total = sum(seconds for _, seconds in parts) or 1.0
        for standing, seconds in parts:
            found[standing] += seconds / total / len(scenarios)
    return found


def expected_gains(ledgers: Sequence[Ledger]) -> dict[Ledger, float]:
    """The relative gain in latency that a second of tuning each kernel should bring."""
    share = shares(ledgers)
    rates = {s: s.flops / s.best_seconds for s in share if s.best_seconds}
    fastest = max(rates.values(), default=0.0) or 1.0
    usual = sum(x.seconds for x in ledgers) / max(sum(x.trials for x in ledgers), 1) or 0.1
    gains = {}
    for ledger in ledgers:
        # A kernel that already computes as fast as any other has less left to give.
        headroom = sum(share[s] * (1 - 0.6 * rates.get(s, 0) / fastest) for s in ledger.standings)
        # Gains thin out with every trial, and sooner when the last ones brought none.
        odds = 1 / (6 + ledger.trials / 2 + ledger.stale)
        gains[ledger] = headroom * odds * (ledger.trials + 4) / (ledger.seconds + 4 * usual)
    return gains


def most_promising(ledgers: Sequence[Ledger], among: Sequence[Ledger]) -> Ledger:
    """Kernels that have no best come first, the largest first; then the largest expected gain."""
    if missing := [ledger for ledger in among if not ledger.has_best]:
        return max(missing, key=lambda ledger: (-ledger.trials, total_flops(ledger)))
    return max(among, key=expected_gains(ledgers).__getitem__)


def total_flops(ledger: Ledger) -> int:
    return sum(use.calls * ledger.task.flops(use.sizes) for use in ledger.task.uses)
