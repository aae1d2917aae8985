"""Timing a tuned model against the untuned one, since a kernel that wins alone may lose in it."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from loopwright.api.request import Request
from loopwright.api.tasks import Work
from loopwright.api.trial_models import TrialModel, timing_samples
from loopwright.compute_dag import ComputeDAG
from loopwright.errors import LoopwrightError
from loopwright.loop_state import Schedule
from loopwright.records import Record, Store, ranked
from loopwright.records.record import MAX_REFUTED
from loopwright.scheduler.search.budget import Budget
from loopwright.system.timing_lock import machine_lock
from loopwright.vm.model import KernelTiming, Model

_ROUNDS = 5
_TURN_SECONDS = 0.02
_LOSS = 1.02  # a smaller one may be noise
_MOST_RESERVED = 0.25  # of the time that is left
_REASON = "in its model, the default schedule is faster"


class ModelCheck:
    """Made before the search, which must then leave it `seconds`."""

    def __init__(self, work: Work, request: Request, budget: Budget) -> None:
        assert work.prepared is not None
        self._prepared, self._dims, self._request = work.prepared, work.dims, request
        self._samples = timing_samples(work)
        self.seconds = 0.0
        if not self._samples:
            return
        start = time.monotonic()
        self._untuned = self._compile(False)
        try:
            self._repeats = list(map(self._repeat_for, self._samples))
        except LoopwrightError:  # made-up inputs need not suit the model
            return
        compiled = time.monotonic()
        for sample, repeat in zip(self._samples, self._repeats, strict=True):
            self._untuned.profile(sample, repeat)
        needed = compiled - start + 3 * _ROUNDS * (time.monotonic() - compiled)
        self.seconds = needed if needed < _MOST_RESERVED * budget.left else 0.0

    def _compile(self, records: Any) -> Model:
        request = replace(self._request, records=records)
        return TrialModel(self._prepared, self._dims, request).model

    def _repeat_for(self, sample: Mapping[str, Any]) -> int:
        seconds = sum(timing.seconds for timing in self._untuned.profile(sample, 1))
        return min(int(_TURN_SECONDS / max(seconds, 1e-9)) + 1, 100)

    def run(self, store: Store) -> list[str]:
        """Where the tuned model is the slower, makes the default the best of the kernels that lose.

        Returns a note for each of them.
        """
        tuned, notes = self._compile(store), []
        for sample, repeat in zip(self._samples, self._repeats, strict=True):
            with machine_lock():
                rounds = [
                    [_timed(model, sample, repeat) for model in (tuned, self._untuned)]
                    for _ in range(_ROUNDS)
                ]
            for default in losers(*zip(*rounds, strict=True)):
                if store.add(self._refutations(default, store)):
                    notes.append(f"{default.kernel.name} is not changed: {_REASON}")
        return list(dict.fromkeys(notes))

    def _refutations(self, default: KernelTiming, store: Store) -> Iterator[Record]:
        """Records of the default with its time in the model, which refute all other schedules."""
        dag = ComputeDAG.from_json(default.kernel.notes["dag"])
        schedule = Schedule.from_json(dag, json.loads(default.kernel.notes["variants"])[-1][0])
        where: dict[str, Any] = {
            "target": self._request.targets[0].name,
            "threads": self._request.threads,
        }
        bests = [r for r in store.bests([dag.workload_key], **where) if r.sizes in default.sizes]
        total = sum(best.cost * default.sizes[best.sizes] for best in bests)
        for best in bests if total else ():
            seconds = default.seconds * best.cost / total
            own = Record.of(
                schedule,
                dims=best.dims_for(dag),
                latency_seconds=seconds,
                status="confirmed",
                **where,
            )
            history = ranked(store.find(dag.workload_key, sizes=best.sizes, **where))
            others = [record for record in history if record.schedule_json != own.schedule_json]
            if best.schedule_json != own.schedule_json:
                for start in range(0, len(others), MAX_REFUTED):
                    yield own.refuting(others[start : start + MAX_REFUTED], _REASON)


def losers(
    tuned: Sequence[Sequence[KernelTiming]], untuned: Sequence[Sequence[KernelTiming]]
) -> list[KernelTiming]:
    """The untuned timings of the kernels to blame, if the tuned model lost every round."""
    ours, theirs = ([sum(t.seconds for t in run) for run in runs] for runs in (tuned, untuned))
    if any(a <= b for a, b in zip(ours, theirs, strict=True)) or min(ours) < _LOSS * min(theirs):
        return []
    best, default = _fastest(tuned), _fastest(untuned)
    return [timing for key, timing in default.items() if timing.seconds < best[key].seconds]


def _fastest(runs: Sequence[Sequence[KernelTiming]]) -> dict[str, KernelTiming]:
    timings = sorted((t for run in runs for t in run), key=lambda t: t.seconds, reverse=True)
    return {t.kernel.workload_key: t for t in timings if t.kernel.workload_key}


def _timed(model: Model, sample: Mapping[str, Any], repeat: int) -> list[KernelTiming]:
    if repeat > 1:  # a short run depends on what the other model has left in the caches
        model.profile(sample, 1)
    return model.profile(sample, repeat)
