"""Copies of the inputs that sessions are sent, kept only inside a `tuning` block."""

from __future__ import annotations

import copy
import random
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.system.forking import Lock

if TYPE_CHECKING:
    from loopwright.onnxruntime.engine import Engine

MAX_SAMPLES = 8  # for each session

Feed = dict[str, Any]


class Samples:
    """For each session, a uniform sample of its calls. The first calls alone would mislead: they
    are often a warm-up, or a decoder's shortest contexts."""

    def __init__(self) -> None:
        self.seconds: defaultdict[Engine, float] = defaultdict(float)
        self._calls: Counter[Engine] = Counter()
        self._feeds: dict[Engine, list[Feed]] = {}
        self._random, self._lock = random.Random(0), Lock()

    def add(self, engine: Engine, feed: Mapping[str, Any], seconds: float) -> None:
        with self._lock:
            self.seconds[engine] += seconds
            self._calls[engine] += 1
            count, kept = self._calls[engine], self._feeds.setdefault(engine, [])
            place = len(kept) if count <= MAX_SAMPLES else self._random.randrange(count)
            if place < MAX_SAMPLES:
                kept[place : place + 1] = [copy.deepcopy(dict(feed))]

    def of(self, engine: Engine) -> list[Feed]:
        """One for each combination of shapes, among the calls that feed the most usual inputs."""
        kept = self._feeds[engine]
        usual = max((feed.keys() for feed in kept), key=[feed.keys() for feed in kept].count)
        by_shapes = {
            tuple(_shape(feed[name]) for name in usual): feed
            for feed in kept
            if feed.keys() == usual
        }
        return list(by_shapes.values())


def _shape(value: Any) -> object:
    return value.shape if isinstance(value, np.ndarray) else id(value)


ACTIVE: list[Samples] = []
