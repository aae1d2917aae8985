"""What one launch needs: which threads run which iterations, and its memory, without lowering.

Each thread loop is a field of bits in the thread's number, so its extent is rounded up to a power
of two. Threads that are left over repeat the work of others, and store nothing that others see.
"""

import math
from typing import NamedTuple

from loopwright.compute_dag import Axis, Expr
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.errors import ScheduleError
from loopwright.loop_state.bounds import BoundStage, infer_bounds
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.loops import Fuse, LoopKind
from loopwright.loop_state.stage import AttachPoint, Stage, Stages, enclosing
from loopwright.loop_state.state import LoopState
from loopwright.loop_state.steps.gpu_legality import check_gpu
from loopwright.target import cuda

TILE_PADDING = 4  # the most unused elements after each row of a shared tile
_MAX_PRIVATE_BYTES = 16384  # of one thread; beyond its registers, this is slow local memory
_ADDRESS_REGISTERS = 24  # a guess at what a thread needs besides its data


class Field(NamedTuple):
    shift: int
    bits: int

    @property
    def mask(self) -> int:
        return ((1 << self.bits) - 1) << self.shift


class SharedTile(NamedTuple):
    """An operand, with the loops that move within one tile of it, grouped by the axes they walk."""

    operand: Expr
    groups: tuple[tuple[Axis, ...], ...]  # in each, the loop of the longest steps comes first

    @property
    def dtype(self) -> str:
        return held_as(self.operand.dtype)

    @property
    def elements(self) -> int:
        return math.prod(span(var) for group in self.groups for var in group)

    @property
    def most_bytes(self) -> int:
        """Padding is never more than TILE_PADDING in 16 elements."""
        return (self.elements + self.elements * TILE_PADDING // 16) * ITEM_BYTES[self.dtype]


def held_as(dtype: str) -> str:
    return "float32" if dtype == "float16" else dtype


def span(var: Axis) -> int:
    return max(int(var.extent.hi), 1)


def operands_of(definition: Definition) -> tuple[Expr, ...]:
    term = definition.term
    return term.args if definition.reduction and is_op(term, "mul") else (term,)


class LaunchPlan:
    """A top-level stage and the stages computed in it. ScheduleError if no device can hold it."""

    def __init__(self, root: str, stages: Stages, bound: dict[str, BoundStage]) -> None:
        self.root, self._stages, self._bound = bound[root], stages, bound
        self.fields: dict[AttachPoint, Field] = {}  # by thread loop
        self.members: list[BoundStage] = []
        self.threads = max(1 << self._assign_fields(stages[root]), cuda.WARP)
        self._limit("threads in a block", self.threads, cuda.MAX_BLOCK_THREADS)
        self.tiles = _shared_tiles(self.root)
        self.shared_bytes = self._shared_bytes()
        self._limit("bytes of shared memory", self.shared_bytes, cuda.MAX_SHARED_BYTES)
        private = sum(self._bytes(m) for m in self.members[1:] if not self.is_shared(m.stage))
        self._limit("bytes for each thread", private, _MAX_PRIVATE_BYTES)
        self.registers = self._registers()
        together = self.threads * stages[root].resident
        self._limit("threads on a multiprocessor", together, cuda.LEAST_RESIDENT_THREADS)
        most = min(cuda.MAX_THREAD_REGISTERS, cuda.PROCESSOR_REGISTERS // together)
        self._limit(f"registers for each of {together} threads", self.registers, most)

    def attached(self, attach_point: AttachPoint) -> list[Stage]:
        return [stage for stage in self._stages.values() if stage.attach_point == attach_point]

    def own_fields(self, stage: Stage, reduces: bool) -> list[Field]:
        loops = [x for x in stage.loops if x.kind is LoopKind.THREAD and x.reduces == reduces]
        return [self.fields[AttachPoint(stage.name, loop.name)] for loop in loops]

    def outer_fields(self, stage: Stage) -> list[Field]:
        """The fields of the thread loops around a stage; each value has its own copy of it."""
        found = []
        for name, loop in enclosing(self._stages, stage):
            around = self._stages[name].loops[: self._stages[name].place_of(loop) + 1]
            found += [
                self.fields[AttachPoint(name, x.name)] for x in around if x.kind is LoopKind.THREAD
            ]
        return found

    def is_shared(self, stage: Stage) -> bool:
        return stage.attach_point is not None and bool(self.own_fields(stage, reduces=False))

    def shape(self, own: BoundStage) -> tuple[int, ...]:
        """The shape of one copy of a stage that is computed inside another."""
        sizes = [own.regions[axis].size.hi for axis in own.stage.storage_order]
        if math.inf in sizes:
            raise ScheduleError(
                f"the part of {own.stage.name} that is computed at one time has a run-time size, "
                "which a GPU cannot hold on the chip"
            )
        shape = [max(int(size), 1) for size in sizes]
        return (*shape[:-1], shape[-1] + own.stage.padding) if shape else ()

    def accumulators(self, own: BoundStage) -> list[Axis]:
        """The spatial loops that one thread runs inside the reduction: its register tile."""
        first = next((i for i, b in enumerate(own.loops) if b.loop.reduces), len(own.loops))
        inside = [b for b in own.loops[first:] if not b.loop.reduces]
        found = [b.var for b in inside if b.var is not None and b.loop.kind is not LoopKind.THREAD]
        if any(math.isinf(var.extent.hi) for var in found):
            raise ScheduleError(f"the register tile of {own.stage.name} has a run-time size")
        return found

    def spans_warps(self, stage: Stage) -> bool:
        """Whether partial results must meet in shared memory, since shuffles stay in one warp."""
        return any(field.mask >= cuda.WARP for field in self.own_fields(stage, reduces=True))

    def _assign_fields(self, stage: Stage) -> int:
        """From the innermost loop outwards; the number of bits that the stage needs."""
        self.members.append(self._bound[stage.name])
        bounds, used = stage.bounds(), 0
        for loop in reversed(stage.loops):
            attach_point = AttachPoint(stage.name, loop.name)
            used = max([used, *map(self._assign_fields, self.attached(attach_point))])
            if loop.kind is LoopKind.THREAD:
                _require_fixed(self._bound[stage.name], loop.name, "be bound to threads")
                bits = (max(int(bounds[loop.name]), 1) - 1).bit_length()
                self.fields[attach_point], used = Field(used, bits), used + bits
        return used

    def _bytes(self, own: BoundStage) -> int:
        return math.prod(self.shape(own)) * ITEM_BYTES[own.stage.definition.dtype]

    def _sum_bytes(self, own: BoundStage) -> int:
        item = ITEM_BYTES[held_as(own.stage.definition.dtype)]
        return math.prod(map(span, self.accumulators(own))) * item

    def _shared_bytes(self) -> int:
        staging = self.root.stage.staging
        parts = [tile.most_bytes * staging.copies for tile in self.tiles] if staging else []
        for own in self.members:
            if self.is_shared(own.stage):
                parts.append(self._bytes(own) << sum(f.bits for f in self.outer_fields(own.stage)))
            if self.spans_warps(own.stage):
                parts.append(self._sum_bytes(own) * self.threads)
        return sum(-(-part // 16) * 16 for part in parts)

    def _registers(self) -> int:
        sums = max(self._sum_bytes(own) for own in self.members) // 4
        staging = self.root.stage.staging
        ahead = sum(t.elements for t in self.tiles) if staging and staging.copies > 1 else 0
        operands = 2 * math.isqrt(sums) if self.tiles else 0
        return sums + operands + ahead // self.threads + _ADDRESS_REGISTERS

    def _limit(self, what: str, needed: int, most: int) -> None:
        if needed > most:
            name = self.root.stage.name
            raise ScheduleError(f"{name} needs {needed} {what}, and a GPU has {most}")


def _require_fixed(own: BoundStage, loop: str, action: str) -> None:
    extent = own.spans[loop]
    if not 0 < extent.lo == extent.hi:
        raise ScheduleError(
            f"loop {loop} of {own.stage.name} cannot {action}: its extent, {extent}, is not a "
            "positive constant; split it first"
        )


def _shared_tiles(own: BoundStage) -> list[SharedTile]:
    stage = own.stage
    if stage.staging is None:
        return []
    depth, family = stage.place_of(stage.staging.loop), families(stage)
    moving: dict[str, list[Axis]] = {}
    for place, (loop, var, _, _) in sorted(enumerate(own.loops), key=lambda x: x[1].loop.name):
        if var is not None and (place > depth or loop.kind is LoopKind.THREAD):
            _require_fixed(own, loop.name, "move within a shared tile")
            moving.setdefault(family[loop.name], []).append(var)
    tiles = []
    for operand in dict.fromkeys(operands_of(stage.definition)):
        if operand.reads:
            walked = {family[var.name] for var in operand.vars if isinstance(var, Axis)}
            groups = tuple(tuple(group) for name, group in moving.items() if name in walked)
            tiles.append(SharedTile(operand, groups))
    return tiles


def families(stage: Stage) -> dict[str, str]:
    """For each axis and loop, one axis that stands for all those it was split from or fused to."""
    family = {name: name for name in stage.definition.all_axes}
    for relation in stage.relations:
        if isinstance(relation, Fuse):
            kept, merged = family[relation.outer], family[relation.inner]
            family = {name: kept if head == merged else head for name, head in family.items()}
            family[relation.fused] = kept
        else:
            family[relation.outer] = family[relation.inner] = family[relation.parent]
    return family


def for_device(schedule: LoopState) -> Stages:
    """The stages, with plain loops for those that the host computes once from constants."""
    check_gpu(schedule._stages)
    early = schedule._precomputed()
    return {
        name: Stage.plain(stage.definition)._replace(layout=stage.layout, padding=stage.padding)
        if name in early
        else stage
        for name, stage in schedule._stages.items()
    }


def plan_launches(schedule: LoopState) -> list[LaunchPlan]:
    """Raises ScheduleError for a schedule that is over a device's limits."""
    stages = for_device(schedule)
    skipped = schedule._precomputed() | {stage.epilogue for stage in stages.values()}
    bound = infer_bounds(stages)
    roots = [name for name, stage in stages.items() if stage.attach_point is None]
    return [LaunchPlan(name, stages, bound) for name in roots if name not in skipped]
