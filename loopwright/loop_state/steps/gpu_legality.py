"""The conditions that a schedule meets once it has a GPU step, whatever the device."""

import math

from loopwright.compute_dag import Axis, Expr
from loopwright.compute_dag.access import paired_axes
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.errors import ScheduleError
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.loops import LoopKind
from loopwright.loop_state.stage import Stage, Stages, readers_of
from loopwright.target.cuda import MAX_BLOCK_THREADS


def check_gpu(stages: Stages) -> None:
    for stage in stages.values():
        _check_bindings(stage, stages)
        if stage.definition.role == "winograd_products" and stage.definition.dtype in FLOATS:
            raise ScheduleError("a GPU does not compute float convolutions by Winograd's algorithm")
        if stage.staging is not None:
            _check_staging(stage, stages)
        if stage.epilogue is not None:
            _check_epilogue(stage, stages)
        if stage.resident > 1 and stage.attach_point is not None:
            raise ScheduleError(f"{stage.name} has no blocks of its own to keep resident")


def _check_bindings(stage: Stage, stages: Stages) -> None:
    kinds = [loop.kind for loop in stage.loops]
    if LoopKind.PARALLEL in kinds:
        raise ScheduleError(f"{stage.name} has a parallel loop; on a GPU, bind it instead")
    bounds = stage.bounds() if LoopKind.THREAD in kinds else {}
    for place, (name, reduces, kind) in enumerate(stage.loops):
        what = f"loop {name} of {stage.name} cannot be bound to {kind}s"
        if kind is LoopKind.THREAD and bounds[name] > MAX_BLOCK_THREADS:
            raise ScheduleError(f"{what}: split it by at most {MAX_BLOCK_THREADS} first")
        if kind is not LoopKind.BLOCK:
            continue
        if reduces:
            raise ScheduleError(f"{what}: they cannot combine their results; rfactor it first")
        if stage.attach_point is not None:
            raise ScheduleError(f"{what}: the stage is computed inside {stage.attach_point.stage}")
        if place and kinds[place - 1] is not LoopKind.BLOCK:
            raise ScheduleError(f"{what}: block loops must be the outermost")
    if stage.attach_point is not None:
        _check_inside_blocks(
            stages[stage.attach_point.stage], stage.attach_point.loop, f"compute {stage.name}"
        )


def _check_inside_blocks(stage: Stage, loop: str, action: str) -> None:
    if any(inner.kind is LoopKind.BLOCK for inner in stage.loops[stage.place_of(loop) + 1 :]):
        raise ScheduleError(f"cannot {action} at loop {loop} of {stage.name}: it spans blocks")


def _check_staging(stage: Stage, stages: Stages) -> None:
    assert stage.staging is not None
    loop, copies = stage.staging
    if all(own.name != loop for own in stage.loops):
        raise ScheduleError(f"loop {loop} of {stage.name} must stay: the stage is cached at it")
    place, what = stage.place_of(loop), f"cannot cache {stage.name} at loop {loop}"
    if stage.attach_point is not None or any(
        s.attach_point and s.attach_point.stage == stage.name for s in stages.values()
    ):
        raise ScheduleError(f"{what}: it must be a top-level stage, with no other computed in it")
    if any(own.kind in (LoopKind.UNROLLED, LoopKind.VECTOR) for own in stage.loops[: place + 1]):
        raise ScheduleError(f"{what}: that is in an unrolled or vector loop")
    if copies > 1 and stage.loops[place].kind is not LoopKind.SERIAL:
        raise ScheduleError(f"cannot double buffer {stage.name}: loop {loop} is not serial")
    _check_inside_blocks(stage, loop, "cache")
    bounds = stage.bounds()
    if any(math.isinf(bounds[inner.name]) for inner in stage.loops[place + 1 :]):
        raise ScheduleError(f"{what}: a loop inside has a run-time extent; split it first")


def _check_epilogue(stage: Stage, stages: Stages) -> None:
    what = f"{stage.epilogue} cannot be the epilogue of {stage.name}"
    if stage.definition.reduction is None or stage.attach_point is not None:
        raise ScheduleError(f"{what}, which is not a top-level reduction")
    readers = readers_of(stages, stage.name)
    if [reader.name for reader in readers] != [stage.epilogue]:
        raise ScheduleError(f"{what}: it must be its only reader")
    reader = readers[0]
    encloses = any(s.attach_point and s.attach_point.stage == reader.name for s in stages.values())
    shared = sum(other.epilogue == reader.name for other in stages.values()) > 1
    plain = reader._replace(layout=None, padding=0) == Stage.plain(reader.definition)
    if encloses or shared or not plain:
        raise ScheduleError(f"{what} and also be scheduled otherwise")
    if epilogue_axes(stage.definition, reader.definition) is None:
        raise ScheduleError(f"{what}: it does not read each element once, for one of its own")


def epilogue_axes(reduction: Definition, reader: Definition) -> dict[Axis, Expr] | None:
    """The reader's axes in terms of the reduction's, if their elements pair off."""
    loads = reader.reads.get(reduction.name, [])
    if reader.reduction is not None or len(loads) != 1:
        return None
    paired = paired_axes(reduction, reader, loads[0].args)
    if paired is None or sum(at is not index.ZERO for at in loads[0].args) != len(paired):
        return None
    return dict.fromkeys(reader.axes, index.ZERO) | {at: axis for axis, at in paired.items()}
