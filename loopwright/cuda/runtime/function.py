"""Launching one compiled GPU function. Nothing here checks shapes: callers do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from loopwright.cuda.lowering.abi import GpuFunction
from loopwright.cuda.runtime.device import Device, Handle

_KEPT_SIZES = 256


class Grids(NamedTuple):
    """What a call does at one combination of sizes."""

    launches: list[tuple[Any, int, int]]  # the entry, its blocks, and the threads of each
    workspace: int
    sizes: tuple[int, ...]


class LoadedGpuFunction:
    """Loaded PTX. It is made and used with the device locked, and unloads when collected."""

    def __init__(self, device: Device, function: GpuFunction) -> None:
        self.device, self.function, driver = device, function, device.driver
        self._module = Handle(device, driver.load(function.ptx), driver.unload)
        names = {launch.entry for launch in function.launches}
        self._entries = {name: driver.entry(self._module.value, name) for name in names}
        self._grids: dict[tuple[int, ...], Grids] = {}

    def grids(self, sizes: tuple[int, ...]) -> Grids:
        if sizes not in self._grids:
            if len(self._grids) >= _KEPT_SIZES:
                self._grids.clear()
            plan = self.function.plan(sizes)
            launches = [(self._entries[x.entry], blocks, x.threads) for x, blocks in plan]
            self._grids[sizes] = Grids(launches, self.function.workspace_bytes(sizes), sizes)
        return self._grids[sizes]

    def launch(self, grids: Grids, addresses: Sequence[int]) -> None:
        """`addresses` are those of the buffers, then the workspace's. It does not wait."""
        device = self.device
        parameters = (*addresses[:-1], *grids.sizes, addresses[-1], device.status)
        device.status_pending |= self.function.checks
        for entry, blocks, threads in grids.launches:
            device.driver.launch(entry, blocks, threads, parameters)
