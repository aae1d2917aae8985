"""A schedule as a fixed row of numbers, read from its loop state without lowering it.

The numbers are ratios to the target's sizes and to the work done wherever they can be, so that
what the cost model learns on one workload or machine carries over to another.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Set

import numpy as np

from loopwright.loop_state import Schedule
from loopwright.loop_state.loops import LoopKind
from loopwright.loop_state.resolved import Access, Coverage, ResolvedLoop, ResolvedStage, resolve
from loopwright.target import Target

#: Stored with a trained model. Raise it whenever a feature changes its meaning or its place.
VERSION = 3

_DESCRIBED_STAGES = 3  # the costliest; the others count only in the totals
_PER_STAGE = 44
_TOTALS = 24
WIDTH = _TOTALS + _DESCRIBED_STAGES * _PER_STAGE
MODEL_WIDTH = 2 * WIDTH + 1  # see `beside`

Named = dict[str, float]


def extract(
    schedule: Schedule, sizes: Mapping[str, int], target: Target, threads: int
) -> np.ndarray:
    return as_row(describe(schedule, sizes, target, threads))


def as_row(named: Mapping[str, float]) -> np.ndarray:
    return np.array([*named.values()] + [0.0] * (WIDTH - len(named)), np.float32)


def describe(schedule: Schedule, sizes: Mapping[str, int], target: Target, threads: int) -> Named:
    """A CPU schedule's features by name, in the order of the row."""
    resolved = resolve(schedule, sizes)
    stages = _running(schedule, resolved, target, threads)
    cycles = sum(stage.cycles for stage in stages)
    work = sum(stage.work for stage in stages)
    inner = [stage for stage in stages if stage.own.stage.attach_point is not None]
    roots = [stage for stage in stages if stage.own.stage.attach_point is None]
    row = {
        "log_work": _log(work),
        "log_cycles": _log(cycles),
        "cycles_per_operation": cycles * threads * target.lanes(4) / work,
        "root_stages": len(roots),
        "attached_stages": len(inner),
        "precomputed_stages": len(resolved) - len(stages),
        "serial_share": sum(stage.cycles for stage in stages if stage.speedup == 1) / cycles,
        "scalar_share": sum(stage.cycles for stage in stages if stage.lanes == 1) / cycles,
        "attached_bytes_in_l1": sum(stage.buffer_bytes for stage in inner) / target.l1_bytes,
        "root_bytes_in_l2": sum(stage.buffer_bytes for stage in roots) / target.l2_bytes,
        "winograd_tile": next((step[2] for step in schedule.steps if step[0] == "winograd"), 0),
        "threads": threads,
        **_over_all_stages(stages, target),
    }
    for rank, stage in enumerate(stages[:_DESCRIBED_STAGES]):
        row |= {f"stage{rank}.{name}": value for name, value in stage.describe(cycles).items()}
    return row


def thread_use(
    schedule: Schedule, sizes: Mapping[str, int], target: Target, threads: int
) -> tuple[float, float]:
    """About how many threads it keeps busy on average, and for how many cycles."""
    stages = _running(schedule, resolve(schedule, sizes), target, threads)
    cycles = sum(stage.cycles for stage in stages)
    return sum(stage.cycles * stage.speedup for stage in stages) / cycles, cycles


def _running(
    schedule: Schedule, resolved: Mapping[str, ResolvedStage], target: Target, threads: int
) -> list[_Stage]:
    """The stages that take time in a call, the costliest first."""
    weights = {name for name, tensor in schedule._inputs.items() if tensor.constant}
    weights |= {name for name, stage in resolved.items() if stage.precomputed}
    idle = weights | schedule._views()
    running = [stage for name, stage in resolved.items() if name not in idle]
    stages = [_Stage(stage, resolved, weights, target, threads) for stage in running]
    return sorted(stages, key=lambda stage: -stage.cycles)


def _over_all_stages(stages: Sequence[_Stage], target: Target) -> Named:
    """Totals that a change to any stage moves, be it described or not."""
    cycles = sum(stage.cycles for stage in stages)
    weights = sum(stage.weight_bytes for stage in stages)
    roots = [stage for stage in stages if stage.own.stage.attach_point is None]
    passed = sum(
        s.buffer_bytes for s in roots if any(s.own.stage.name in x.sources for x in stages)
    )
    packs = [stage for stage in stages if stage.own.stage.definition.role == "pack"]
    return {
        "cold_weight_cycles": target.machine.traffic_cycles(memory=weights) / cycles,
        "log_weights_in_l2": _log(16 * weights / target.l2_bytes),
        "weights_prefetched": sum(s.weight_bytes for s in stages if s.own.stage.prefetches)
        / max(weights, 1),
        "parallel_regions": sum(stage.tasks > 1 for stage in roots),
        "bytes_between_threads": passed / cycles,
        "pack_share": sum(stage.cycles for stage in packs) / cycles,
        "undescribed_share": sum(stage.cycles for stage in stages[_DESCRIBED_STAGES:]) / cycles,
        "log_code_size": _log(sum(stage.statements for stage in stages)),
        "worst_register_pressure": max(stage.register_pressure for stage in stages),
        **{
            f"misses_l{n + 1}_per_cycle": sum(stage.traffic[n] for stage in stages) / cycles
            for n in range(3)
        },
    }


def beside(row: np.ndarray, default: np.ndarray, footprint: int) -> np.ndarray:
    """What the cost model sees. A change from the default carries over better than a level.

    `footprint`, the bytes of all the model's weights, says how cold the kernel finds its own.
    """
    return np.concatenate([row, row - default, [_log(footprint / 2**20)]], dtype=np.float32)


class _Stage:
    """A stage's register tile, memory traffic and balance, and a rough count of its cycles."""

    def __init__(
        self,
        own: ResolvedStage,
        others: Mapping[str, ResolvedStage],
        weights: Set[str],
        target: Target,
        threads: int,
    ) -> None:
        self.own, self._others, self._target = own, others, target
        loops, work = own.loops, own.work
        self._accesses = (*work.reads, work.write)
        self._footprints: dict[Coverage, int] = {}
        self._points = max(own.runs * math.prod(own.region), 1)
        self.work = self._points * (max(work.operations, 1) + 8 * work.costly_calls)
        self.buffer_bytes = math.prod(own.region[: len(own.stage.definition.axes)])
        self.buffer_bytes *= work.write.item_bytes

        self._body = len(loops)  # where the straight-line code starts
        while self._body and loops[self._body - 1].kind in (LoopKind.VECTOR, LoopKind.UNROLLED):
            self._body -= 1
        self._tile = self._tile_at(self._body)
        self._vector = loops[-1] if loops and loops[-1].kind is LoopKind.VECTOR else None
        self.lanes = target.lanes(work.write.item_bytes) if self._vector else 1
        width = max(self._vector.extent, 1) if self._vector else 1
        self.statements = max(math.prod(self._tile) // width, 1) * -(-width // self.lanes)
        self._loads = sum(map(self._loads_of, work.reads))
        iterations = max(math.prod([loop.extent for loop in loops]), 1)
        self._padding = iterations / max(math.prod(own.region), 1)
        caches = target.l1_bytes, target.l2_bytes, target.l3_bytes // threads
        self.traffic = [self._bytes_past(size) for size in caches]
        self.sources = {read.source for read in work.reads}
        self._weights = [read for read in work.reads if read.source in weights]
        self.weight_bytes = sum(read.footprint(work.extents) for read in self._weights)
        self.register_pressure = self._registers() / target.vector_registers
        self.tasks = self._parallel_extent()
        self.speedup = self.tasks / math.ceil(self.tasks / threads)
        bodies = self._points / max(math.prod(self._tile), 1)
        machine = target.machine
        # A multiply and an add make one instruction, and a costly call about twelve.
        instructions = self.statements * (max(work.operations, 2) / 2 + 12 * work.costly_calls)
        arithmetic = machine.arithmetic_cycles(instructions)
        latency = machine.latency if own.stage.definition.reduction else 1
        self._compute = bodies * max(arithmetic, self._loads * machine.load_cycles(), latency)
        memory = machine.traffic_cycles(*self.traffic[:2])
        self.cycles = (self._compute + memory / 2 + 8 * own.runs) / self.speedup + 1

    def describe(self, all_cycles: float) -> Named:
        own, target, loops = self.own, self._target, self.own.loops
        reducing = next((p for p in range(self._body, 0, -1) if not loops[p - 1].reduces), 0)
        spatial = [loop.extent for loop in loops[self._body :] if not loop.reduces]
        width = self._vector.extent if self._vector else 1
        in_lanes = self._vector is not None and not self._vector.reduces
        accumulators = math.prod(spatial) / (self.lanes if in_lanes else 1)
        depth = math.prod([loop.extent for loop in loops[reducing:] if loop.reduces])
        levels = [p for p in range(reducing, -1, -1) if p < len(loops) and loops[p].extent > 1]
        footprints = [self._footprint(self._tile_at(place)) for place in levels[:4]]
        footprints += [self._footprint(own.region)] * (4 - len(footprints))
        strides = [self._stride(read, self._innermost_serial()) for read in own.work.reads] or [0]
        prefetches = own.stage.prefetches
        return {
            "share_of_cycles": self.cycles / all_cycles,
            "log_points": _log(self._points),
            "operations": own.work.operations,
            "recomputation": self._points / max(math.prod(own.work.extents), 1),
            "log_points_per_run": _log(self._points / max(own.runs, 1)),
            "vectors": width / self.lanes,
            "lane_use": width / (math.ceil(width / self.lanes) * self.lanes or 1),
            "vector_reduces": float(self._vector is not None and self._vector.reduces),
            "strided_accesses": sum(
                abs(self._stride(a, self._vector)) > a.item_bytes for a in self._accesses
            ),
            "log_statements": _log(self.statements),
            "register_use": accumulators / target.vector_registers,
            "loads_per_statement": self._loads / self.statements,
            "log_depth": _log(depth),
            "depth_blocks": math.prod([loop.extent for loop in loops[:reducing] if loop.reduces]),
            "unrolled_terms": math.prod(
                [loop.extent for loop in loops[self._body :] if loop.reduces]
            ),
            "log_inner_extent": _log(loops[self._body - 1].extent) if self._body else 0,
            "tail_waste": self._padding,
            **{
                f"log_footprint{n}": _log(footprint / target.l1_bytes * 16)
                for n, footprint in enumerate(footprints, 1)
            },
            **{
                f"log_misses_l{n}": _log(16 * traffic / self._points)
                for n, traffic in enumerate(self.traffic, 1)
            },
            "compute_per_operation": self._compute * self.lanes / self.work,
            "log_tasks": _log(self.tasks),
            "speedup": self.speedup,
            "log_max_stride": _log(max(strides)),
            "log_min_stride": _log(min(strides)),
            "set_conflicts": sum(stride > 0 and stride % 2048 == 0 for stride in strides),
            "log_write_stride": _log(
                self._stride(own.work.write, loops[reducing - 1] if reducing else None)
            ),
            "intermediates_read": sum(read.source in self._others for read in own.work.reads),
            "branches": own.work.branches,
            "prefetches": len(prefetches),
            "log_prefetch_distance": _log(max([p.ahead for p in prefetches], default=0)),
            "log_buffer_in_l1": _log(self.buffer_bytes / target.l1_bytes * 16),
            "row_padding": own.stage.padding,
            "register_pressure": self.register_pressure,
            "tile_rows": math.prod(spatial) / (width if in_lanes else 1),
            "log_weight_passes": _log(self._weight_passes(reducing)),
            "log_weight_panel_in_l2": _log(16 * self._weight_panel(reducing) / target.l2_bytes),
            "log_task_cycles": _log(self.cycles * self.speedup / self.tasks),
            "log_reads_per_run": _log(own.runs * self._footprint(own.region) / self._all_bytes()),
            "log_loop_overhead": _log(64 / max(self.statements * depth, 1)),
        }

    def _registers(self) -> float:
        """The sums, the operands that rows share, and those that an unrolled window reads again."""
        flat = self.own.loops[self._body :]
        if self._vector is None or self.own.stage.definition.reduction is None:
            return 0
        steps = math.prod([loop.extent for loop in flat[:-1] if loop.reduces])
        sums = self.statements / max(steps, 1)
        step = next((x.tile for x in flat if not x.reduces), self._vector.tile)
        live = sums + 1
        for read in self.own.work.reads:
            if self._stride(read, self._vector):
                vectors = read.footprint(step) / read.item_bytes / self.lanes
                slides = read.footprint(self._tile) < steps * read.footprint(step)
                live += vectors if slides or vectors < sums / 1.5 else 0
        return live

    def _weight_panel(self, reducing: int) -> int:
        """The bytes of weights that one register tile reads."""
        return sum(read.footprint(self._tile_at(reducing)) for read in self._weights)

    def _weight_passes(self, reducing: int) -> float:
        """How many register tiles read each weight."""
        tiles = self.own.runs * math.prod([loop.extent for loop in self.own.loops[:reducing]])
        return tiles * self._weight_panel(reducing) / max(self.weight_bytes, 1)

    def _all_bytes(self) -> int:
        return max(self._footprint(self.own.work.extents), 1)

    def _tile_at(self, place: int) -> Coverage:
        loops = self.own.loops
        return loops[place].tile if place < len(loops) else (1,) * len(self.own.region)

    def _footprint(self, tile: Coverage) -> int:
        if tile not in self._footprints:
            self._footprints[tile] = sum([access.footprint(tile) for access in self._accesses])
        return self._footprints[tile]

    def _innermost_serial(self) -> ResolvedLoop | None:
        return next((x for x in reversed(self.own.loops[: self._body]) if x.extent > 1), None)

    def _loads_of(self, read: Access) -> float:
        elements = read.footprint(self._tile) / read.item_bytes
        contiguous = self._stride(read, self._vector) == read.item_bytes
        return elements / self.lanes if contiguous else elements

    def _stride(self, access: Access, loop: ResolvedLoop | None) -> float:
        """The bytes by which an access moves for one step along a loop's axis."""
        if loop is None:
            return 0
        source = self._others.get(access.source)
        order = source.stage.storage_order if source else range(len(access.dimensions))
        step, moved = access.item_bytes, 0.0
        for axis in reversed(order):
            extent, rates, _ = access.dimensions[axis]
            moved += step * sum([r for along, r, _ in rates if along == loop.axis and r >= 1])
            step *= source.region[axis] if source else extent
        return moved

    def _bytes_past(self, capacity: int) -> float:
        """The traffic through a cache: each tile that fits in it is fetched once."""
        repeats = self.own.runs
        for place, loop in enumerate(self.own.loops):
            # What a loop reuses stays in the cache as long as one of its iterations fits.
            if loop.extent > 1 and self._footprint(self._tile_at(place + 1)) <= capacity:
                return repeats * self._footprint(loop.tile)
            repeats *= loop.extent
        return repeats * self._footprint(self._tile_at(len(self.own.loops)))

    def _parallel_extent(self) -> int:
        own = self.own
        while own.in_parallel and own.stage.attach_point is not None:
            own = self._others[own.stage.attach_point.stage]
        return max(math.prod([x.extent for x in own.loops if x.kind is LoopKind.PARALLEL]), 1)


def _log(value: float) -> float:
    return math.log2(1 + value)
