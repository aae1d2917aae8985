"""Running binaries on made-up data. The functions here are called in a worker process."""

from __future__ import annotations

import math
import os
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from loopwright.compute_dag.expr.dtypes import FLOATS, ITEM_BYTES
from loopwright.errors import InternalError, ResourceError, ShapeError
from loopwright.loop_state import Schedule
from loopwright.lowering.native import NativeFunction
from loopwright.records.record import decode_dag
from loopwright.runtime import buffers
from loopwright.runtime.function import LoadedFunction
from loopwright.runtime.kernel import prepare_constants
from loopwright.scheduler.measure.binary import Binary
from loopwright.scheduler.measure.inputs import (
    HARD_INPUTS,
    bytes_at,
    index_checks,
    random_inputs,
    shape_at,
)
from loopwright.scheduler.measure.reference import Reference
from loopwright.scheduler.measure.timing import Timed, TimingLimits, Timings, interleave
from loopwright.scheduler.measure.weights import ColdCall, WeightRing
from loopwright.target.backend import backend_of

_KEPT_BYTES = 256 << 20  # of benches that are not in use
_COLD_BYTES = 16 << 10  # a smaller constant is fetched in no time, wherever it is


@dataclass(frozen=True, slots=True)
class Problem:
    dag_json: str
    sizes: tuple[int, ...]
    threads: int
    footprint: int = 0  # bytes of weights that pass through the caches between two calls


def check(problem: Problem, binary: Binary) -> None:
    """Raises InternalError if the binary computes something else than its DAG."""
    _bench(problem, binary).check(binary)


def time_interleaved(problem: Problem, binaries: Sequence[Binary], limits: TimingLimits) -> Timings:
    return _bench(problem, binaries[0]).time_interleaved(binaries, limits)


class Bench:
    """The inputs and reference results of one problem, on which binaries are checked and timed."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._dag = problem, decode_dag(problem.dag_json)
        self._sizes = {d.name: n for d, n in zip(self._dag.dims, problem.sizes, strict=True)}
        fed = tuple(tensor for tensor in self._dag.inputs if not tensor.constant)
        held = self._dag.inputs + len(HARD_INPUTS) * fed + 2 * self._dag.outputs
        self.nbytes = sum(bytes_at(tensor, self._sizes) for tensor in held)
        if 2 * self.nbytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise ResourceError(
                f"its arrays take {self.nbytes / 2**30:.1f} GiB, too much to measure it on this "
                "machine; tune it at smaller sizes"
            )
        self._indexes_by_data = bool(index_checks(self._dag))
        self._zero_indices = False
        self._draw_inputs()
        self._outputs = self._fresh_outputs()

    def _draw_inputs(self, positive: bool = False) -> None:
        drawn = random_inputs(
            self._dag, self._sizes, positive=positive, zero_indices=self._zero_indices
        )
        self._inputs = [buffers.Guarded.holding(array) for array in drawn]

    def _fresh_outputs(self) -> list[buffers.Guarded]:
        return [buffers.Guarded(shape_at(t, self._sizes), t.dtype) for t in self._dag.outputs]

    @cached_property
    def _reference(self) -> Reference:
        reference = Reference(self._dag, [g.array for g in self._inputs], self._sizes)
        if reference.finite_share() < 0.75:  # a root or a logarithm of an input
            self._draw_inputs(positive=True)
            reference = Reference(self._dag, [g.array for g in self._inputs], self._sizes)
        return reference

    @cached_property
    def _hard_cases(self) -> dict[str, tuple[list[buffers.Guarded], Reference]]:
        """The ordinary inputs, with hard values in the floats that are given at each call."""
        fed = [t.dtype in FLOATS and not t.constant for t in self._dag.inputs]
        cases = {}
        for name, harden in HARD_INPUTS.items() if any(fed) else ():
            inputs = [
                buffers.Guarded.holding(harden(held.array)) if changes else held
                for held, changes in zip(self._inputs, fed, strict=True)
            ]
            cases[name] = inputs, Reference(self._dag, [g.array for g in inputs], self._sizes)
        return cases

    def check(self, binary: Binary) -> None:
        try:
            self._check(binary)
        except ShapeError:
            if self._zero_indices:
                raise
            # An index is computed from data in a way that took the made-up ones out of range.
            self._zero_indices = True
            self._draw_inputs()
            del self._reference
            self._check(binary)

    def _check(self, binary: Binary) -> None:
        reference = self._reference
        winograd = Schedule.from_json(self._dag, binary.schedule_json).uses_winograd
        prepared = [buffers.Guarded.holding(a) for a in self._prepared(binary)]
        results = self._run(binary, self._inputs, prepared)
        if problem := reference.mismatch(results, winograd=winograd):
            raise InternalError(f"the kernel gave a wrong result: {problem}")
        for name, (inputs, reference) in self._hard_cases.items():
            try:
                results = self._run(binary, inputs, prepared)
            except ShapeError:  # an index is computed from floats, and these put it out of range
                continue
            if problem := reference.mismatch(results, winograd=winograd):
                raise InternalError(f"the kernel gave a wrong result on {name} inputs: {problem}")

    def _run(
        self, binary: Binary, inputs: list[buffers.Guarded], prepared: list[buffers.Guarded]
    ) -> list[np.ndarray]:
        """The outputs of one call, which must write nowhere else."""
        outputs = self._fresh_outputs()
        given = [None if i in binary.unused else g.array for i, g in enumerate(inputs)]
        arrays = [*given, *(g.array for g in prepared + outputs)]
        call = _load(binary, self._problem.threads).bind(arrays, self._problem.sizes, guarded=True)
        call()
        if not call.workspace_intact():
            raise InternalError("the kernel wrote outside its workspace")
        _require_intact(inputs + prepared + outputs)
        return [output.array for output in outputs]

    def _prepared(self, binary: Binary) -> list[np.ndarray]:
        if not binary.packing:
            return []
        schedule = Schedule.from_json(self._dag, binary.schedule_json)
        lowered = backend_of(binary.target).lower(schedule)
        pairs = zip(self._dag.inputs, self._inputs, strict=True)
        return prepare_constants(lowered, [held.array for t, held in pairs if t.constant])

    def _arguments(self, binary: Binary, rest: list[np.ndarray]) -> list[np.ndarray | None]:
        inputs = [None if i in binary.unused else g.array for i, g in enumerate(self._inputs)]
        return [*inputs, *rest]

    def time_interleaved(self, binaries: Sequence[Binary], limits: TimingLimits) -> Timings:
        weights = [self._replaceable(binary) for binary in binaries]
        part = max(sum(sizes.values()) for sizes in weights)
        footprint = self._problem.footprint if part >= _COLD_BYTES else 0
        calls = [self._bind(*pair, part, footprint) for pair in zip(binaries, weights, strict=True)]
        timings = interleave(calls, limits)
        _require_intact(self._inputs + self._outputs)
        return timings

    def _replaceable(self, binary: Binary) -> dict[int, int]:
        """The bytes of each argument that the ring can stand in for, by its position."""
        if self._indexes_by_data:  # a constant may hold indices
            return {}
        sizes = {
            place: nbytes
            for place, tensor in enumerate(self._dag.inputs)
            if tensor.constant and place not in binary.unused
            if (nbytes := bytes_at(tensor, self._sizes)) >= _COLD_BYTES
        }
        for place, (dtype, shape) in enumerate(binary.packing, len(self._dag.inputs)):
            sizes[place] = math.prod(shape) * ITEM_BYTES[dtype]
        return {place: (nbytes // 64 + 1) * 64 for place, nbytes in sizes.items()}

    def _bind(self, binary: Binary, weights: dict[int, int], part: int, footprint: int) -> Timed:
        outputs = [output.array for output in self._outputs]
        function, sizes = _load(binary, self._problem.threads), self._problem.sizes
        if not weights:
            return function.bind(self._arguments(binary, self._prepared(binary) + outputs), sizes)
        starts = _ring.starts(part, footprint)
        arrays, start = self._arguments(binary, [_ring.memory] * len(binary.packing) + outputs), 0
        for place, nbytes in weights.items():
            arrays[place], start = _ring.memory[start : start + nbytes], start + nbytes
        call = function.bind(arrays, sizes)
        call.rotate(list(weights), starts)
        return ColdCall(call, _ring, part, len(starts))


def _require_intact(arrays: list[buffers.Guarded]) -> None:
    if not all(guarded.intact() for guarded in arrays):
        raise InternalError("the kernel wrote outside its arrays")


_ring = WeightRing()
_benches: OrderedDict[Problem, Bench] = OrderedDict()


def _bench(problem: Problem, sample: Binary) -> Bench:
    """A worker serves one target, so a problem's bench suits all its binaries."""
    bench = _benches.pop(problem, None)
    while sum(other.nbytes for other in _benches.values()) > _KEPT_BYTES:
        _benches.popitem(last=False)
    _benches[problem] = bench or backend_of(sample.target).bench_class()(problem)
    return _benches[problem]


@lru_cache(maxsize=16)
def _load(binary: Binary, threads: int) -> LoadedFunction:
    assert isinstance(binary.main, NativeFunction)
    return LoadedFunction(binary.main, threads)
