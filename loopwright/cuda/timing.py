"""Checking and timing binaries on the GPU. A fault spoils the context, and ends the worker."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from loopwright.cuda.lowering.abi import GpuFunction
from loopwright.cuda.runtime.device import Handle, the_device
from loopwright.cuda.runtime.function import LoadedGpuFunction
from loopwright.errors import InternalError
from loopwright.runtime.buffers import Guarded
from loopwright.scheduler.measure.bench import Bench
from loopwright.scheduler.measure.binary import Binary
from loopwright.scheduler.measure.timing import TimingLimits, Timings, interleave

_GUARD_BYTES = 4096
_POISON = 0xFF  # NaN in every float type


class _Guarded:
    """Device memory between two bands of guard bytes; all of it starts as poison."""

    def __init__(self, nbytes: int) -> None:
        self._device, self._nbytes = the_device(), nbytes
        self._block = self._device.allocate(nbytes + 2 * _GUARD_BYTES)
        self._device.driver.fill(self._block.address, _POISON, nbytes + 2 * _GUARD_BYTES)
        self.address = self._block.address + _GUARD_BYTES

    @staticmethod
    def holding(array: np.ndarray) -> _Guarded:
        guarded = _Guarded(array.nbytes)
        guarded._device.driver.upload(guarded.address, array)
        guarded._device.driver.wait()
        return guarded

    def intact(self) -> bool:
        bands = np.empty((2, _GUARD_BYTES), np.uint8)
        self._device.driver.download(bands[0], self._block.address)
        self._device.driver.download(bands[1], self.address + self._nbytes)
        return bool((bands == _POISON).all())


class _Call:
    """A binary with its arguments in place."""

    def __init__(
        self, binary: Binary, buffers: Sequence[_Guarded | None], sizes: tuple[int, ...]
    ) -> None:
        self._function = _load(binary)
        self._grids = self._function.grids(sizes)
        self._buffers = [*buffers, _Guarded(self._grids.workspace)]
        self._addresses = [buffer.address if buffer else 0 for buffer in self._buffers]
        self._graphs: dict[int, Handle | None] = {}

    def launch(self, number: int = 1) -> None:
        for _ in range(number):
            self._function.launch(self._grids, self._addresses)

    def time(self, number: int) -> float:
        """As one graph, or a short kernel would show only how fast Python can launch it."""
        device = self._function.device
        if not self._grids.launches:
            return 1e-6 * number
        if number not in self._graphs:
            self._graphs[number] = device.graph(lambda: self.launch(number))
        graph = self._graphs[number]
        assert graph is not None  # a worker has no other thread to spoil a capture
        return device.driver.time(lambda: device.driver.replay(graph.value))

    def require_intact(self) -> None:
        if not all(buffer.intact() for buffer in self._buffers if buffer):
            raise InternalError("the kernel wrote outside its arrays or its workspace")


class GpuBench(Bench):
    def _draw_inputs(self, positive: bool = False) -> None:
        super()._draw_inputs(positive)
        with the_device().locked():
            self._uploaded = [_Guarded.holding(guarded.array) for guarded in self._inputs]

    def _call(self, binary: Binary, outputs: list[_Guarded]) -> _Call:
        inputs = [None if i in binary.unused else held for i, held in enumerate(self._uploaded)]
        prepared = [_Guarded.holding(array) for array in self._prepared(binary)]
        return _Call(binary, [*inputs, *prepared, *outputs], self._problem.sizes)

    def _run(
        self, binary: Binary, inputs: list[Guarded], prepared: list[Guarded]
    ) -> list[np.ndarray]:
        device, results = the_device(), [guarded.array for guarded in self._fresh_outputs()]
        with device.locked():
            outputs = [_Guarded.holding(array) for array in results]
            held = [_Guarded.holding(guarded.array) for guarded in inputs + prepared]
            given = [None if i in binary.unused else each for i, each in enumerate(held)]
            call = _Call(binary, [*given, *outputs], self._problem.sizes)
            call.launch()
            call.require_intact()
            for array, output in zip(results, outputs, strict=True):
                device.driver.download(array, output.address)
        return results

    def time_interleaved(self, binaries: Sequence[Binary], limits: TimingLimits) -> Timings:
        with the_device().locked():
            outputs = [_Guarded(guarded.array.nbytes) for guarded in self._outputs]
            calls = [self._call(binary, outputs) for binary in binaries]
            timings = interleave(calls, limits)
            for call in calls:
                call.require_intact()
        return timings


@lru_cache(maxsize=16)
def _load(binary: Binary) -> LoadedGpuFunction:
    assert isinstance(binary.main, GpuFunction)
    return LoadedGpuFunction(the_device(), binary.main)
