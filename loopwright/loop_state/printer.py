"""A schedule as the loop nest that it stands for."""

from collections.abc import Iterator, Set

from loopwright.compute_dag import Load
from loopwright.compute_dag.expr import scalar
from loopwright.compute_dag.expr.rewrite import substitute
from loopwright.loop_state.bounds import BoundStage, infer_bounds
from loopwright.loop_state.loops import LoopKind
from loopwright.loop_state.stage import AttachPoint, Stages

_UPDATES = {None: "=", "sum": "+=", "prod": "*=", "max": "max=", "min": "min="}


def show_nest(stages: Stages, precomputed: Set[str], views: Set[str]) -> str:
    bound = infer_bounds(stages)
    lines = []
    for name, stage in stages.items():
        if stage.attach_point is None:
            if name in views:
                lines.append(f"# {name} is read in place, so these loops do not run")
            if name in precomputed:
                lines.append(f"# {name} is computed once, when the kernel is built")
            if stage.epilogue is not None:
                lines.append(f"# {name} stays in registers, where {stage.epilogue} is computed")
            if stage.resident > 1:
                lines.append(f"# {stage.resident} blocks of {name} share a multiprocessor")
            lines += _stage_lines(bound[name], bound, "")
    return "\n".join(lines)


def _stage_lines(own: BoundStage, bound: dict[str, BoundStage], indent: str) -> Iterator[str]:
    stage, definition = own.stage, own.stage.definition
    if stage.layout or stage.padding:
        order = ", ".join(definition.axes[place].name for place in stage.storage_order)
        padding = f", rows padded by {stage.padding}" if stage.padding else ""
        yield f"{indent}# {stage.name} is stored as [{order}]{padding}"
    for loop, var, extent, guard in own.loops:
        if var is not None:
            kind = "" if loop.kind is LoopKind.SERIAL else f"{loop.kind} "
            yield f"{indent}{kind}for {var.name} in range({extent}):"
            indent += "  "
        if guard is not scalar.TRUE:
            yield f"{indent}if {guard}:"
            indent += "  "
        for source, at, ahead in stage.prefetches:
            if at == loop.name:
                yield f"{indent}prefetch {source}, {f'{ahead} bytes' if ahead else 'a panel'} ahead"
        if stage.staging is not None and stage.staging.loop == loop.name:
            doubled = ", double buffered" * (stage.staging.copies > 1)
            yield f"{indent}load {', '.join(definition.reads)} into shared memory{doubled}"
        for other in bound.values():
            if other.stage.attach_point == AttachPoint(stage.name, loop.name):
                yield from _stage_lines(other, bound, indent)
    target = Load(definition.ref, tuple(own.values[axis] for axis in definition.axes))
    value = substitute(definition.term, own.values)
    yield f"{indent}{target} {_UPDATES[definition.reduction]} {value}"
