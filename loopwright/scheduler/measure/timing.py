"""Timing several kernels in turn, so that a change in the machine's speed affects all alike."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, stdev
from typing import Protocol

_SAMPLE_SECONDS = 3e-4  # long enough that the call from Python does not show
_HOPELESS_SECONDS = 0.1  # a first run this long, and ten times the best, is not repeated
_UNDISTURBED = 1.15  # a sample further than this above the lower quartile was disturbed
_USUAL_SPREAD = 0.05  # of undisturbed ratios, where there are too few to tell
_OVERTIME = 3  # at most this times `min_rounds` are run, to get two undisturbed rounds
_SHORT_SECONDS = 2e-3  # a shorter kernel gets a warm-up run after another has run

# After so many rounds, a kernel that is this much slower than the best has lost.
_LOST = ((24, 1.02), (12, 1.04), (6, 1.08), (3, 1.2), (2, 1.6), (1, 3.0))


class Timed(Protocol):
    def time(self, number: int) -> float: ...


@dataclass(frozen=True, slots=True)
class TimingLimits:
    seconds: float
    min_rounds: int = 3  # even if they take longer than `seconds`
    max_rounds: int = 1000
    drop_losers: bool = True
    bar: float = 1.0  # the best time known, as a multiple of the first kernel's


@dataclass(frozen=True, slots=True)
class Timings:
    """Seconds for one run, by kernel and round. The first kernel runs in every round."""

    samples: list[list[float]]

    @property
    def seconds(self) -> float:
        """The median time of the first kernel."""
        return median(first for _, first in self.undisturbed_pairs(0))

    def ratio(self, place: int) -> float:
        """A kernel's time over that of the first one beside it."""
        if pairs := self.undisturbed_pairs(place):
            return median(theirs / first for theirs, first in pairs)
        theirs = self.samples[place]
        return min(theirs) / min(self.samples[0][: len(theirs)])

    def standard_error(self, place: int) -> float:
        """The standard error of `ratio`, as a share of it."""
        logs = [math.log(theirs / first) for theirs, first in self.undisturbed_pairs(place)]
        spread = stdev(logs) if len(logs) > 2 else _USUAL_SPREAD
        return 1.25 * spread / math.sqrt(max(len(logs), 1))

    def undisturbed_pairs(self, place: int) -> list[tuple[float, float]]:
        """Its samples and the first kernel's, from the rounds in which neither was disturbed.

        A disturbance only adds time, and on a busy machine it affects most of the samples.
        """
        theirs = self.samples[place]
        first = self.samples[0][: len(theirs)]
        cutoffs = [_UNDISTURBED * sorted(side)[(len(side) - 1) // 4] for side in (theirs, first)]
        pairs = zip(theirs, first, strict=True)
        return [(a, b) for a, b in pairs if a <= cutoffs[0] and b <= cutoffs[1]]


def interleave(calls: Sequence[Timed], limits: TimingLimits) -> Timings:
    deadline = time.perf_counter() + limits.seconds
    once = [_calibrate(call) for call in calls]
    dropping = limits.drop_losers and len(calls) > 1
    hopeless = max(_HOPELESS_SECONDS, 10 * limits.bar * once[0]) if dropping else math.inf
    running = [place for place, seconds in enumerate(once) if not place or seconds <= hopeless]
    if dropping and len(running) == 1:
        return Timings([[seconds] for seconds in once])
    numbers = [math.ceil(_SAMPLE_SECONDS / seconds) for seconds in once]
    timings = Timings([[] if place in running else [once[place]] for place in range(len(calls))])
    for done in range(1, limits.max_rounds + 1):
        for place in running[:: 1 if done % 2 else -1]:
            if once[place] < _SHORT_SECONDS:
                calls[place].time(1)
            timings.samples[place].append(calls[place].time(numbers[place]) / numbers[place])
        if dropping and (done < 32 or done % 16 == 0):
            running = _survivors(timings, running, done, limits.bar, once)
            if len(running) == 1:
                break
        if done >= limits.min_rounds and time.perf_counter() > deadline:
            undisturbed = min(len(timings.undisturbed_pairs(place)) for place in running)
            if undisturbed >= min(limits.min_rounds, 2) or done >= _OVERTIME * limits.min_rounds:
                break
    return timings


def _calibrate(call: Timed) -> float:
    """Roughly one run's seconds. The very first also maps the workspace and wakes the threads."""
    seconds = call.time(1)
    if seconds < _SHORT_SECONDS:
        seconds = min(seconds, call.time(1))
    if seconds < _SAMPLE_SECONDS / 10:
        seconds = min(seconds, call.time(16) / 16)
    return max(seconds, 1e-9)


def _survivors(
    timings: Timings, running: list[int], rounds: int, bar: float, once: list[float]
) -> list[int]:
    ratios = {place: timings.ratio(place) for place in running[1:]}
    if rounds == 1:  # a single sample may have been disturbed
        ratios = {p: min(ratio, once[p] / timings.samples[0][0]) for p, ratio in ratios.items()}
    best = min(bar, *ratios.values()) if rounds > 2 else bar
    margin = next(margin for after, margin in _LOST if rounds >= after)
    return [0, *(place for place, ratio in ratios.items() if ratio <= margin * best)]
