"""The conditions that every schedule meets. Lowering relies on them and checks no others."""

import math

from loopwright.errors import ScheduleError
from loopwright.loop_state.loops import LoopKind
from loopwright.loop_state.stage import AttachPoint, Stage, Stages, enclosing, readers_of

MAX_COPIES = 256  # of a stage's body, made by unrolling
MAX_TILE_WIDTH = 128  # a vector loop up to this long can keep its sums in registers
MAX_LOOPS = 64
MAX_FACTOR = 1 << 24


def check_loops(stage: Stage) -> None:
    """The kinds of a stage's loops, in their order."""
    kinds = [loop.kind for loop in stage.loops]
    if len(kinds) > MAX_LOOPS:
        raise ScheduleError(f"{stage.name} would have more than {MAX_LOOPS} loops")
    if LoopKind.VECTOR in kinds[:-1]:
        name = stage.loops[kinds.index(LoopKind.VECTOR)].name
        raise ScheduleError(f"vector loop {name} must be the innermost loop of {stage.name}")
    if kinds.count(LoopKind.PARALLEL) > 1:
        raise ScheduleError(f"{stage.name} can have one parallel loop; fuse its loops first")
    if LoopKind.PARALLEL in kinds and LoopKind.UNROLLED in kinds[: kinds.index(LoopKind.PARALLEL)]:
        raise ScheduleError(f"the parallel loop of {stage.name} cannot be in an unrolled one")
    sums_lanes = bool(kinds) and kinds[-1] is LoopKind.VECTOR and stage.loops[-1].reduces
    if LoopKind.UNROLLED not in kinds and not sums_lanes:
        return
    bounds = stage.bounds()
    if sums_lanes and bounds[stage.loops[-1].name] > MAX_TILE_WIDTH:
        raise ScheduleError(
            f"cannot vectorize reduce loop {stage.loops[-1].name} of {stage.name}: each iteration "
            f"needs a partial result, so split it by at most {MAX_TILE_WIDTH} first"
        )
    unrolled = [loop.name for loop in stage.loops if loop.kind is LoopKind.UNROLLED]
    if math.prod(max(bounds[name], 1) for name in unrolled) > MAX_COPIES:
        raise ScheduleError(
            f"unrolling {', '.join(unrolled)} of {stage.name} could make more than {MAX_COPIES} "
            "copies of its body; split first, and unroll the inner loop"
        )


def check_attach_points(stages: Stages) -> None:
    """Each attached stage is computed around all of its readers, and no parallel loops nest."""
    for stage in stages.values():
        if (attach_point := stage.attach_point) is None:
            continue
        consumer = stages[attach_point.stage]
        depth = consumer.place_of(attach_point.loop)
        for loop in consumer.loops[: depth + 1]:
            if loop.kind is LoopKind.VECTOR or loop.kind is LoopKind.UNROLLED:
                raise ScheduleError(
                    f"cannot compute {stage.name} inside {loop.kind} loop {loop.name} "
                    f"of {consumer.name}"
                )
        for reader in readers_of(stages, stage.name):
            if reader is not consumer and not _lies_within(stages, reader, attach_point, depth):
                raise ScheduleError(
                    f"cannot compute {stage.name} at loop {attach_point.loop} of {consumer.name}: "
                    f"{reader.name} reads it outside that loop; move {reader.name} there first"
                )
        if stage.first(LoopKind.PARALLEL) is not None and runs_in_parallel(stages, stage):
            raise ScheduleError(f"{stage.name} cannot be parallel: it is inside a parallel loop")


def _lies_within(stages: Stages, reader: Stage, attach_point: AttachPoint, depth: int) -> bool:
    return any(
        around.stage == attach_point.stage
        and stages[attach_point.stage].place_of(around.loop) >= depth
        for around in enclosing(stages, reader)
    )


def runs_in_parallel(stages: Stages, stage: Stage) -> bool:
    """Whether a parallel loop of another stage surrounds this one."""
    for attach_point in enclosing(stages, stage):
        consumer = stages[attach_point.stage]
        place = consumer.first(LoopKind.PARALLEL)
        if place is not None and place <= consumer.place_of(attach_point.loop):
            return True
    return False
