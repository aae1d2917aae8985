"""A schedule as a fixed row of numbers, read from its loop state without lowering it.

The numbers are ratios to the target's sizes and to the work done wherever they can be, so that
what the cost model learns on one workload or machine carries over to another.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from loopwright.loop_state import Schedule
from loopwright.loop_state.loops import LoopKind
from loopwright.loop_state.resolved import Access, NestLoop, NestStage, Tile, resolve
from loopwright.target import Target

#: Stored with a trained model. Raise it whenever a feature changes its meaning or its place.
VERSION = 2

_DESCRIBED_STAGES = 2  # the costliest; the others count only in the totals
_PER_STAGE = 36
_TOTALS = 12
WIDTH = _TOTALS + _DESCRIBED_STAGES * _PER_STAGE


def extract(
    schedule: Schedule, sizes: Mapping[str, int], target: Target, threads: int
) -> np.ndarray:
    nest = resolve(schedule, sizes)
    stages = [_Stage(s, nest, target, threads) for s in nest.values() if not s.precomputed]
    stages.sort(key=lambda stage: -stage.cycles)
    cycles = sum(stage.cycles for stage in stages)
    work = sum(stage.work for stage in stages)
    inner = [stage for stage in stages if stage.nest.stage.attach_point is not None]
    roots = [stage for stage in stages if stage.nest.stage.attach_point is None]
    row = [
        _log(work),
        _log(cycles),
        cycles * threads * target.lanes(4) / work,
        len(roots),
        len(inner),
        len(nest) - len(stages),
        sum(stage.cycles for stage in stages if stage.speedup == 1) / cycles,
        sum(stage.cycles for stage in stages if stage.lanes == 1) / cycles,
        sum(stage.buffer_bytes for stage in inner) / target.l1_bytes,
        sum(stage.buffer_bytes for stage in roots) / target.l2_bytes,
        next((step[2] for step in schedule.steps if step[0] == "winograd"), 0),
        threads,
    ]
    for stage in stages[:_DESCRIBED_STAGES]:
        row += stage.describe(cycles)
    return np.array(row + [0.0] * (WIDTH - len(row)), np.float32)


def beside(row: np.ndarray, default: np.ndarray) -> np.ndarray:
    """What the cost model sees. A change from the default carries over better than a level."""
    return np.concatenate([row, row - default])


class _Stage:
    """A stage's register tile, memory traffic and balance, and a rough count of its cycles."""

    def __init__(
        self, nest: NestStage, others: Mapping[str, NestStage], target: Target, threads: int
    ) -> None:
        self.nest, self._others, self._target = nest, others, target
        loops, work = nest.loops, nest.work
        self._accesses = (*work.reads, work.write)
        self._footprints: dict[Tile, int] = {}
        self._points = max(nest.runs * math.prod(nest.region), 1)
        self.work = self._points * (max(work.operations, 1) + 8 * work.costly_calls)
        self.buffer_bytes = math.prod(nest.buffer_shape) * work.write.item_bytes

        self._body = len(loops)  # where the straight-line code starts
        while self._body and loops[self._body - 1].kind in (LoopKind.VECTOR, LoopKind.UNROLLED):
            self._body -= 1
        self._tile = self._tile_at(self._body)
        self._vector = loops[-1] if loops and loops[-1].kind is LoopKind.VECTOR else None
        self.lanes = target.lanes(work.write.item_bytes) if self._vector else 1
        width = max(self._vector.extent, 1) if self._vector else 1
        self._statements = max(math.prod(self._tile) // width, 1) * -(-width // self.lanes)
        self._loads = sum(map(self._loads_of, work.reads))
        self._padding = max(math.prod([loop.extent for loop in loops]), 1) / max(
            math.prod(nest.region), 1
        )
        self._traffic = [self._bytes_past(size) for size in (target.l1_bytes, target.l2_bytes)]
        self._tasks = self._parallel_extent()
        self.speedup = self._tasks / math.ceil(self._tasks / threads)
        bodies = self._points / max(math.prod(self._tile), 1)
        arithmetic = self._statements * (max(work.operations, 2) / 4 + 6 * work.costly_calls)
        latency = 4 if nest.stage.definition.reduction else 1
        self._compute = bodies * max(arithmetic, self._loads / 2, latency)
        memory = self._traffic[0] / 32 + self._traffic[1] / 16
        self.cycles = (self._compute + memory / 2 + 8 * nest.runs) / self.speedup + 1

    def describe(self, all_cycles: float) -> list[float]:
        nest, target, loops = self.nest, self._target, self.nest.loops
        reducing = next((p for p in range(self._body, 0, -1) if not loops[p - 1].reduces), 0)
        spatial = [loop.extent for loop in loops[self._body :] if not loop.reduces]
        width = self._vector.extent if self._vector else 1
        in_lanes = self._vector is not None and not self._vector.reduces
        accumulators = math.prod(spatial) / (self.lanes if in_lanes else 1)
        depth = math.prod([loop.extent for loop in loops[reducing:] if loop.reduces])
        levels = [p for p in range(reducing, -1, -1) if p < len(loops) and loops[p].extent > 1]
        footprints = [self._footprint(self._tile_at(place)) for place in levels[:4]]
        footprints += [self._footprint(nest.region)] * (4 - len(footprints))
        strides = [self._stride(read, self._innermost_serial()) for read in nest.work.reads] or [0]
        prefetches = nest.stage.prefetches
        return [
            self.cycles / all_cycles,
            _log(self._points),
            nest.work.operations,
            self._points / max(math.prod(nest.work.extents), 1),  # recomputation
            _log(self._points / max(nest.runs, 1)),
            width / self.lanes,
            width / (math.ceil(width / self.lanes) * self.lanes or 1),
            float(self._vector is not None and self._vector.reduces),
            sum(abs(self._stride(a, self._vector)) > a.item_bytes for a in self._accesses),
            _log(self._statements),
            accumulators / target.vector_registers,
            self._loads / self._statements,
            _log(depth),
            math.prod([loop.extent for loop in loops[:reducing] if loop.reduces]),
            math.prod([loop.extent for loop in loops[self._body :] if loop.reduces]),
            _log(loops[self._body - 1].extent) if self._body else 0,
            self._padding,
            *(_log(footprint / target.l1_bytes * 16) for footprint in footprints),
            *(_log(16 * traffic / self._points) for traffic in self._traffic),
            self._compute * self.lanes / self.work,
            _log(self._tasks),
            self.speedup,
            _log(max(strides)),
            _log(min(strides)),
            sum(stride > 0 and stride % 2048 == 0 for stride in strides),  # cache set conflicts
            _log(self._stride(nest.work.write, loops[reducing - 1] if reducing else None)),
            sum(read.source in self._others for read in nest.work.reads),
            nest.work.branches,
            len(prefetches),
            _log(max([p.ahead for p in prefetches], default=0)),
            _log(self.buffer_bytes / target.l1_bytes * 16),
            nest.stage.padding,
        ]

    def _tile_at(self, place: int) -> Tile:
        loops = self.nest.loops
        return loops[place].tile if place < len(loops) else (1,) * len(self.nest.region)

    def _footprint(self, tile: Tile) -> int:
        if tile not in self._footprints:
            self._footprints[tile] = sum([access.footprint(tile) for access in self._accesses])
        return self._footprints[tile]

    def _innermost_serial(self) -> NestLoop | None:
        return next((x for x in reversed(self.nest.loops[: self._body]) if x.extent > 1), None)

    def _loads_of(self, read: Access) -> float:
        elements = read.footprint(self._tile) / read.item_bytes
        return (
            elements / self.lanes
            if self._stride(read, self._vector) == read.item_bytes
            else elements
        )

    def _stride(self, access: Access, loop: NestLoop | None) -> float:
        """The bytes by which an access moves for one step along a loop's axis."""
        if loop is None:
            return 0
        source = self._others.get(access.source)
        order: Sequence[int] = (
            source.stage.storage_order if source else range(len(access.dimensions))
        )
        step, moved = access.item_bytes, 0.0
        for axis in reversed(order):
            extent, rates, _ = access.dimensions[axis]
            moved += step * sum(
                [rate for along, rate, _ in rates if along == loop.axis and rate >= 1]
            )
            step *= source.region[axis] if source else extent
        return moved

    def _bytes_past(self, capacity: int) -> float:
        """The traffic through a cache: each tile that fits in it is fetched once."""
        repeats = self.nest.runs
        for place, loop in enumerate(self.nest.loops):
            # What a loop reuses stays in the cache as long as one of its iterations fits.
            if loop.extent > 1 and self._footprint(self._tile_at(place + 1)) <= capacity:
                return repeats * self._footprint(loop.tile)
            repeats *= loop.extent
        return repeats * self._footprint(self._tile_at(len(self.nest.loops)))

    def _parallel_extent(self) -> int:
        nest = self.nest
        while nest.in_parallel and nest.stage.attach_point is not None:
            nest = self._others[nest.stage.attach_point.stage]
        return max(math.prod([x.extent for x in nest.loops if x.kind is LoopKind.PARALLEL]), 1)


def _log(value: float) -> float:
    return math.log2(1 + value)
