"""Versions of one model that tuning compiles in order to time them whole, in turns."""

from __future__ import annotations

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from loopwright.api.accuracy import Sample, typical_sizes
from loopwright.api.compiling import program_for
from loopwright.api.request import Request
from loopwright.api.tasks import Work
from loopwright.graph import ir
from loopwright.graph.estimates import Estimates
from loopwright.graph.ir.traversal import functions_of, nodes_in
from loopwright.graph.ir.types import TensorType
from loopwright.scheduler.sizes import default_size
from loopwright.vm.model import Model
from loopwright.vm.stream import first_arguments

_TURN_SECONDS = 0.02
_TURN_RUNS = 2, 30  # at least, and at most


class TrialModel:
    def __init__(
        self, prepared: ir.Module, sizes: Sequence[Mapping[str, int]], request: Request
    ) -> None:
        self._calls = kernel_calls(prepared)
        program = program_for(prepared, sizes, request.targets[0], request)
        self.model = Model([program], request.threads)

    def run(self, feeds: Sample) -> list[Any]:
        if self.model.program.states:
            self.model.reset()
        return self.model.run(feeds)

    def seconds(self, feeds: Sample) -> float:
        """Of the fastest run in a turn, since other work on the machine only ever adds time."""
        executor, values = self.model.require_runnable(), first_arguments(self.model.program, feeds)
        times: list[float] = []
        for _ in _turn():
            start = time.perf_counter()
            executor.run(values)
            times.append(time.perf_counter() - start)
        return min(times)

    def seconds_by_name(self, feeds: Sample, idle: Collection[str]) -> dict[str, float]:
        """Calls of one kernel share its time equally. The calls named `idle` do not run."""
        spent: dict[str, float] = {}
        for timing in (t for _ in _turn() for t in self.model.profile(feeds, repeat=1)):
            key = timing.kernel.workload_key or ""
            spent[key] = min(spent.get(key, math.inf), timing.seconds)
        active = {call: count for call, count in self._calls.items() if call[0] not in idle}
        callers = Counter[str]()
        for (_, key), count in active.items():
            callers[key] += count
        found = defaultdict[str, float](float)
        for (name, key), count in active.items():
            found[name] += spent.get(key, 0.0) * count / callers[key]
        return found


def kernel_calls(prepared: ir.Module) -> Counter[tuple[str, str]]:
    """How many calls have each name and workload key."""
    nodes = (node for function in functions_of(prepared) for node in nodes_in(function.body))
    return Counter(
        (n.name, n.kernel.dag.workload_key) for n in nodes if isinstance(n, ir.KernelCall)
    )


def _turn() -> Iterator[int]:
    """The runs of one model's turn. The first refills the caches."""
    start, (least, most) = time.monotonic(), _TURN_RUNS
    for number in range(most):
        if number >= least and time.monotonic() - start > _TURN_SECONDS:
            return
        yield number


def speedups(
    models: Sequence[TrialModel], samples: Sequence[Sample], rounds: Iterable[object]
) -> list[list[float]]:
    """For each model but the first, its speed over the first one's in each round.

    That is the geometric mean over the samples.
    """
    found: list[list[float]] = [[] for _ in models[1:]]
    for _ in rounds:
        first, *others = (statistics.geometric_mean(map(m.seconds, samples)) for m in models)
        for own, seconds in zip(found, others, strict=True):
            own.append(first / seconds)
    return found


def timing_samples(work: Work) -> list[Sample]:
    """The user's, or else made-up ones. A model with loops gets none, since it might never end."""
    if work.samples:
        return typical_sizes(work.samples)
    module = work.prepared
    assert module is not None
    is_plain = all(isinstance(port.type, TensorType) for port in module.inputs)
    if not is_plain or functions_of(module)[1:]:
        return []
    ends = work.dims[:1] + work.dims[1:][-1:]
    estimates = [Estimates(module, sizes, default_size) for sizes in ends]
    return [_made_up(module, size) for size in estimates]


def _made_up(module: ir.Module, size: Estimates) -> Sample:
    """Carried tensors are given as a stream would start from them, without spare capacity."""
    carry = module.attributes.get("carry", {"tensors": (), "counts": ()})
    ports = module.inputs[: len(module.inputs) - len(carry["counts"])]
    lengths = [size(marker.shape[0]) for marker in module.inputs[len(ports) :]]
    shapes = [list(map(size, port.shape)) for port in ports]
    for shape, tensor in zip(shapes[::-1], carry["tensors"][::-1], strict=False):
        for place, axis in enumerate(tensor["axes"]):
            if isinstance(axis, int):
                shape[place] = axis
            elif axis is None and tensor["group"] is not None:
                shape[place] = lengths[tensor["group"]]
    return {port.name: _array(shape, port.dtype) for port, shape in zip(ports, shapes, strict=True)}


def _array(shape: Sequence[int], dtype: str) -> np.ndarray:
    if np.dtype(dtype).kind == "f":
        return np.asarray(np.random.default_rng(0).standard_normal(shape), dtype)
    return np.ones(shape, dtype)
