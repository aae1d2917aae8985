"""Tuning on the inputs that a program really sends."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from loopwright.errors import InputError, LoopwrightError
from loopwright.onnxruntime import sampling
from loopwright.onnxruntime.engine import Engine
from loopwright.onnxruntime.sampling import Feed, Samples

if TYPE_CHECKING:
    from loopwright.scheduler.task import TuneResult

_EVEN_SHARE = 0.3  # of the time, so that no model's part is too short to measure anything


@contextmanager
def tuning(seconds: float = 60.0) -> Iterator[list[TuneResult]]:
    """Keep some inputs of each session that runs in the block, and tune on them when it ends.

    The models share `seconds` by the time that they took. What is found goes to the default
    records, and the sessions use it at once. The list then holds each model's result.
    """
    from loopwright.scheduler.search.budget import Budget

    Budget(seconds, None)  # refuses a bad number now, and not after the program has run
    samples = Samples()
    results: list[TuneResult] = []
    sampling.ACTIVE.append(samples)
    try:
        yield results
    finally:
        sampling.ACTIVE.remove(samples)
    if not samples.seconds:
        warnings.warn("no session ran in Loopwright, so nothing was tuned", stacklevel=3)
    total = sum(samples.seconds.values())
    shares = {
        engine: _EVEN_SHARE / len(samples.seconds) + (1 - _EVEN_SHARE) * spent / total
        for engine, spent in samples.seconds.items()
    }
    deadline = time.monotonic() + seconds
    # The smallest first, so that the time which they do not need passes to the larger.
    for engine in sorted(shares, key=shares.__getitem__):
        part = max((deadline - time.monotonic()) / sum(shares.values()), seconds / 2)
        try:
            results.append(_tune(engine, samples.of(engine), part * shares.pop(engine)))
        except LoopwrightError as error:  # the other models can still be tuned
            warnings.warn(f"{engine.name} was not tuned: {error}", stacklevel=3)
    for engine in samples.seconds:
        if engine.is_unchanged():
            engine.compile()


def _tune(engine: Engine, feeds: list[Feed], seconds: float) -> TuneResult:
    from loopwright.api.tuning import tune

    if not engine.is_unchanged():
        raise InputError("its file has changed since the session was made")
    return tune(engine.source, inputs=feeds, seconds=seconds, threads=engine.threads)
