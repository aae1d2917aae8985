"""Stand-in weights that are as cold as a model's are when their kernel is called."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from loopwright.runtime import buffers
from loopwright.runtime.function import BoundCall
from loopwright.scheduler.measure.inputs import fill_periodically

# A last-level cache keeps a part of a ring that is several times its size, so this is far more.
_MAX_RING_BYTES = 384 << 20


class WeightRing:
    """Memory that stands in for weights, whose values do not change a kernel's speed.

    Every run, of any kernel, gets the next part. So each finds its weights as far
    down the caches as a model with `footprint` bytes of weights would have left them.
    """

    def __init__(self) -> None:
        self.memory = buffers.empty((0,), np.uint8)
        self._position = 0

    def starts(self, nbytes: int, footprint: int) -> np.ndarray:
        """Where in `memory` each part of `nbytes` begins."""
        slots = max(min(footprint, _MAX_RING_BYTES) // nbytes, 1)
        if self.memory.size < slots * nbytes:
            self.memory = buffers.empty((slots * nbytes,), np.uint8)
            block = np.random.default_rng(2).uniform(-0.05, 0.05, 1 << 16).astype(np.float32)
            fill_periodically(self.memory.view(np.float32), block)
        return np.arange(slots) * nbytes

    def take(self, count: int, nbytes: int, slots: int) -> int:
        """The first of `count` successive parts, which have waited the longest."""
        first = -(-self._position // nbytes) % slots
        self._position = (first + count) % slots * nbytes
        return first


@dataclass(frozen=True, slots=True)
class ColdCall:
    """A call that was told to rotate through `slots` parts of the ring, each of `nbytes`."""

    call: BoundCall
    ring: WeightRing
    nbytes: int
    slots: int

    def time(self, number: int) -> float:
        return self.call.time(number, self.ring.take(number, self.nbytes, self.slots))
