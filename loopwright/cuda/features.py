"""A GPU schedule as a row of numbers: how full the device is, and what each thread moves."""

import math
from collections.abc import Mapping

from loopwright.compute_dag import Extent
from loopwright.compute_dag.evaluate import size_of
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.cuda.launch_plan import LaunchPlan, plan_launches, span
from loopwright.loop_state import Schedule
from loopwright.loop_state.loops import LoopKind
from loopwright.loop_state.resolved import Access, ResolvedStage, resolve
from loopwright.target import CudaTarget, cuda

_DESCRIBED_LAUNCHES = 2  # the costliest; the others count only in the totals
_LAUNCH_CYCLES = 4000
_LANES = 128  # arithmetic units of one multiprocessor
_BYTES_PER_CYCLE = 32  # from L2 to one multiprocessor
_RESIDENT_BLOCKS = 32
_SECTOR = 32  # bytes: the least that a load from device memory moves


def describe(schedule: Schedule, sizes: Mapping[str, int], target: CudaTarget) -> dict[str, float]:
    """Like a CPU's row, it starts with the work, the estimated cycles and their ratio."""
    resolved = resolve(schedule, sizes)
    launches = [_Launch(plan, resolved, sizes, target) for plan in plan_launches(schedule)]
    launches.sort(key=lambda launch: -launch.cycles)
    cycles, work = sum(x.cycles for x in launches), sum(x.work for x in launches)
    row = {
        "log_work": _log(work),
        "log_cycles": _log(cycles),
        "cycles_per_operation": cycles * target.multiprocessors * _LANES / work,
        "launches": len(launches),
        "log_traffic": _log(sum(launch.traffic for launch in launches)),
    }
    for rank, launch in enumerate(launches[:_DESCRIBED_LAUNCHES]):
        row |= {f"launch{rank}.{name}": value for name, value in launch.describe(cycles).items()}
    return row


class _Launch:
    def __init__(
        self,
        plan: LaunchPlan,
        resolved: Mapping[str, ResolvedStage],
        sizes: Mapping[str, int],
        target: CudaTarget,
    ) -> None:
        self.plan, self.target, self.sizes = plan, target, sizes
        self.members = [resolved[member.stage.name] for member in plan.members]
        self.root = self.members[0]
        self.blocks = self._extent(LoopKind.BLOCK)
        self.points = sum(max(m.runs * math.prod(m.region), 1) for m in self.members)
        self.work = sum(
            max(m.runs * math.prod(m.region), 1) * (m.work.operations + 8 * m.work.costly_calls + 1)
            for m in self.members
        )
        spans = math.prod(self._size(plan.root.spans[loop.name]) for loop in self.root.loops)
        self.padding = spans / max(math.prod(self.root.region), 1)
        self.sums = math.prod(map(span, plan.accumulators(plan.root)))
        self.resident = min(
            target.resident_threads // plan.threads,
            cuda.PROCESSOR_REGISTERS // (plan.registers * plan.threads),
            target.shared_bytes // max(plan.shared_bytes, 1),
            _RESIDENT_BLOCKS,
        )
        self.rounds = -(-self.blocks // target.multiprocessors)
        self.warps = min(self.resident, self.rounds) * plan.threads / cuda.WARP
        self.traffic = self._traffic()
        shared_reads = 4 / math.sqrt(self.sums) if plan.tiles else 0
        arithmetic = self.work * self.padding * (1 + shared_reads) / 3 / _LANES
        per_block = max(arithmetic, self.traffic / _BYTES_PER_CYCLE) / self.blocks
        self.cycles = _LAUNCH_CYCLES + self.rounds * per_block * (1 + 4 / max(self.warps, 1))

    def describe(self, all_cycles: float) -> dict[str, float]:
        plan, root, staging = self.plan, self.root, self.root.stage.staging
        team = max(
            sum(field.bits for field in plan.own_fields(m.stage, reduces=True))
            for m in self.members
        )
        inside = root.loops[root.stage.place_of(staging.loop) + 1 :] if staging else ()
        tiles = [tile.elements / plan.threads for tile in plan.tiles] or [0]
        return {
            "share_of_cycles": self.cycles / all_cycles,
            "log_points": _log(self.points),
            "work_per_point": self.work / self.points,
            "log_blocks_per_processor": _log(self.blocks / self.target.multiprocessors),
            "balance": self.blocks / (self.rounds * self.target.multiprocessors),
            "last_wave": self.blocks / (max(self.resident, 1) * self.target.multiprocessors) % 1,
            "log_threads": _log(plan.threads),
            "thread_use": self._extent(LoopKind.THREAD) / plan.threads,
            "resident_blocks": self.resident,
            "resident_warps": self.warps,
            "registers": plan.registers,
            "shared_memory_use": plan.shared_bytes / cuda.MAX_SHARED_BYTES,
            "tail_waste": self.padding,
            "log_accumulators": _log(self.sums),
            "vector_width": self._extent(LoopKind.VECTOR),
            "log_unrolled": _log(self._extent(LoopKind.UNROLLED)),
            "log_serial": _log(self._extent(LoopKind.SERIAL)),
            "log_points_per_thread": _log(self.points / (self.blocks * plan.threads)),
            "log_traffic_per_point": _log(16 * self.traffic / self.points),
            "shared_copies": staging.copies if staging else 0,
            "log_depth": _log(math.prod(loop.extent for loop in inside if loop.reduces)),
            "log_largest_tile": _log(max(tiles)),
            "log_smallest_tile": _log(min(tiles)),
            "reducing_thread_bits": team,
            "reduces_across_warps": float(
                any(plan.spans_warps(member.stage) for member in self.members)
            ),
            "stages": len(self.members),
            "has_epilogue": float(root.stage.epilogue is not None),
            "log_write_stride": _log(self._lane_stride(root, root.work.write)),
            "log_read_stride": _log(
                max((self._lane_stride(root, read) for read in root.work.reads), default=0)
            ),
            "branches": root.work.branches,
            "wanted_resident": root.stage.resident,
        }

    def _size(self, extent: Extent) -> int:
        return max(size_of(extent, self.sizes), 1)

    def _extent(self, kind: LoopKind) -> int:
        spans = self.plan.root.spans
        return math.prod(self._size(spans[x.name]) for x in self.root.loops if x.kind is kind)

    def _traffic(self) -> float:
        """Bytes from L2: each block fetches what it touches, and scattered reads waste sectors."""
        root = self.root
        inside = [loop for loop in root.loops if loop.kind is not LoopKind.BLOCK]
        tile = inside[0].tile if inside else (1,) * len(root.region)
        total = 0.0
        for access in (*root.work.reads, root.work.write):
            stride = 1 if self.plan.tiles else self._lane_stride(root, access)
            waste = min(max(stride / self._extent(LoopKind.VECTOR), 1), _SECTOR / access.item_bytes)
            total += self.blocks * access.footprint(tile) * waste
        for member in self.members[1:]:  # most of what these read is found in L1
            item = ITEM_BYTES[member.stage.definition.dtype]
            total += member.runs * math.prod(member.region) * item / 4
        return total

    @staticmethod
    def _lane_stride(stage: ResolvedStage, access: Access) -> float:
        """The elements between what two neighbouring threads touch."""
        threads = [x for x in stage.loops if x.kind is LoopKind.THREAD and x.extent > 1]
        if not threads:
            return 0
        axis = threads[-1].axis
        step, moved = 1.0, 0.0
        for extent, rates, _ in reversed(access.dimensions):
            moved += step * sum(rate for along, rate, _ in rates if along == axis)
            step *= extent
        vectors = [x.extent for x in stage.loops if x.kind is LoopKind.VECTOR and x.axis == axis]
        return moved * math.prod(vectors)


def _log(value: float) -> float:
    return math.log2(1 + value)
