"""Choosing a form for each site: the most time saved for the error that a tolerance allows."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

#: For each site, the place of its form among its options. The first option is the exact form.
Mixture: TypeAlias = tuple[int, ...]

_LEAST_GAIN = 0.03  # of a site's time; a smaller one may be noise, and is not worth any error
_BISECTIONS = 9
_DEVIATIONS = 3.0  # and more for few samples, whose spread is itself uncertain
_MOST_SURPRISE = 2.5  # times the worst sample's error


class Option(NamedTuple):
    """One form of one site, as measured."""

    time: float  # as a share of one run of the exact model
    error: float  # of the whole model, with every other site exact


def is_faster(time: float, than: float) -> bool:
    return time < (1 - _LEAST_GAIN) * than


def best_within(sites: Sequence[Sequence[Option]], allowance: float) -> Mixture:
    """A greedy knapsack. Independent errors add as squares, so those are what a form costs."""
    chosen, left = [0] * len(sites), allowance**2
    while True:
        moves = []
        for site, options in enumerate(sites):
            now = options[chosen[site]]
            for place, option in enumerate(options):
                cost = option.error**2 - now.error**2
                if is_faster(option.time, now.time) and cost <= left and math.isfinite(cost):
                    moves.append(((now.time - option.time) / max(cost, 1e-30), cost, site, place))
        if not moves:
            return tuple(chosen)
        _, cost, site, chosen[site] = max(moves)
        left -= cost


def expected_error(sites: Sequence[Sequence[Option]], mixture: Mixture) -> float:
    return math.hypot(*(own[place].error for own, place in zip(sites, mixture, strict=True)))


def likely_worst(errors: Sequence[float]) -> float:
    """What the error may reach on inputs like those that gave these, by how much it varies.

    Errors are taken to be log-normal. Samples of different kinds are not, hence the upper limit.
    """
    if not 0 < min(errors) <= max(errors) < math.inf:
        return max(errors)
    logs = list(map(math.log, errors))
    reach = _DEVIATIONS * (1 + 2 / len(logs)) * statistics.stdev(logs)
    logarithm = min(statistics.mean(logs) + reach, max(logs) + math.log(_MOST_SURPRISE))
    return max(math.exp(logarithm), *errors)


def fastest_that_holds(
    sites: Sequence[Sequence[Option]], holds: Callable[[Mixture], bool], allowance: float = math.inf
) -> Mixture:
    """Bisects the allowance, since only a run of the whole model shows how its errors combine."""
    boldest, safe = best_within(sites, allowance), (0,) * len(sites)
    if boldest == safe or holds(boldest):
        return boldest
    errors = [option.error for options in sites for option in options[1:]]
    low, high = max(min(errors), 1e-12) / 2, expected_error(sites, boldest)
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        if not any(mixture := best_within(sites, middle)) or holds(mixture):
            safe, low = mixture, middle
        else:
            high = middle
    return safe
