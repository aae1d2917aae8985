"""Interleaved timing. A machine's speed drifts, so only ratios within a round are compared."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from loopwright.system.timing_lock import machine_lock
from loopwright.tools.bench.engine_process import EngineProcess


@dataclass(frozen=True, slots=True)
class Timings:
    rounds: dict[str, list[float]]  # for each engine, its seconds in each round

    def seconds(self, name: str) -> float:
        return statistics.median(self.rounds[name])

    def fastest(self, names: Iterable[str]) -> str:
        return min(names, key=self.seconds)

    def ratios(self, name: str, over: str) -> list[float]:
        return [b / a for a, b in zip(self.rounds[name], self.rounds[over], strict=True)]

    def speedup(self, name: str, over: str) -> float:
        """Above 1 where `name` is faster."""
        return statistics.median(self.ratios(name, over))

    def spread(self, name: str, over: str) -> tuple[float, float]:
        """The lower and upper quartiles of the speedup."""
        low, high = np.percentile(self.ratios(name, over), [25, 75])
        return float(low), float(high)


def _turns(names: Iterable[str], rounds: int) -> Iterator[tuple[int, str]]:
    """The order rotates, so that nobody always runs first."""
    order = list(names)
    for number in range(rounds):
        start = number % len(order)
        yield from ((number, name) for name in order[start:] + order[:start])


def interleave(
    engines: Mapping[str, EngineProcess], case: int = 0, *, rounds: int = 9, seconds: float = 0.2
) -> Timings:
    """Each engine's median call in each round, in which it gets about `seconds`."""
    found: dict[str, list[float]] = {name: [] for name in engines}
    with machine_lock():
        for engine in engines.values():  # some compile on their first call at a shape
            engine.repeat(case, seconds)
        for _, name in _turns(engines, rounds):
            found[name].append(statistics.median(engines[name].repeat(case, seconds)))
    return Timings(found)


def replay_traffic(
    engines: Mapping[str, EngineProcess], cases: Sequence[int], *, per_turn: int = 4
) -> dict[str, list[float]]:
    """The time of every request in a stream that each engine serves once, a few at a time."""
    found: dict[str, list[float]] = {name: [] for name in engines}
    with machine_lock():
        for number, name in _turns(engines, math.ceil(len(cases) / per_turn)):
            found[name] += engines[name].once(cases[number * per_turn :][:per_turn])
    return found


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst difference, as a share of its output's largest finite magnitude.

    It is infinite where shapes differ, or a NaN or an infinity is not matched.
    """
    if [a.shape for a in outputs] != [b.shape for b in expected]:
        return math.inf
    worst = 0.0
    for got, wanted in zip(outputs, expected, strict=True):
        a, b = got.astype(np.float64), wanted.astype(np.float64)
        finite = np.isfinite(a) & np.isfinite(b)
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return math.inf
        scale = np.abs(b[finite]).max(initial=0) or 1.0
        worst = max(worst, float(np.abs(a[finite] - b[finite]).max(initial=0) / scale))
    return worst
