"""A whole kernel: its variants, and the part of it that runs once on the constants."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from loopwright.compute_dag import ComputeDAG, Const
from loopwright.compute_dag.expr import scalar
from loopwright.errors import InputError, ScheduleError, UnsupportedError
from loopwright.loop_state import Choice, Schedule, Variant
from loopwright.lowering.ir import (
    Allocate,
    Block,
    Buffer,
    Function,
    If,
    Store,
    exprs_of,
    guarded,
    walk,
)
from loopwright.lowering.stages import SPOILED, NestBuilder
from loopwright.lowering.winograd_fallback import direct_schedule
from loopwright.system import dump
from loopwright.target import Target

# Lowering nests an allocation for each stage that is live. Fusion stays far below this number, so
# only a user's operator or DAG can reach Python's limit that way.
_MANY_STAGES = 100


@dataclass(frozen=True, slots=True)
class Lowered:
    """`main` checks neither shapes nor the DAG's preconditions: its caller does."""

    main: Function  # its buffers: the DAG's inputs, `prepared`, the DAG's outputs
    prepare: Function | None  # its buffers: the DAG's constant inputs, `prepared`
    prepared: tuple[Buffer, ...]  # packed or transformed constants
    unused: frozenset[int]  # the places of the inputs that `main` does not read


@contextmanager
def refusing_depth(dag: ComputeDAG) -> Iterator[None]:
    """Around lowering the DAG and compiling the result."""
    try:
        yield
    except RecursionError:
        if len(stages := dag.computed) <= _MANY_STAGES:
            raise
        raise UnsupportedError(
            f"a kernel of {len(stages)} stages, the last of them {stages[-1].name!r}, is too "
            "deep to compile; divide its operator or DAG into several"
        ) from None


def lower(
    what: Schedule | Choice, target: Target, nests: type[NestBuilder] = NestBuilder
) -> Lowered:
    """`nests` turns stages into loops: by default for a CPU. Other backends pass their own."""
    variants = what.variants if isinstance(what, Choice) else (Variant(what),)
    dag = variants[0].schedule.dag
    if any(v.schedule.dag is not dag for v in variants):
        raise InputError("the variants of one kernel must be schedules of one ComputeDAG")
    if nests is NestBuilder and any(variant.schedule._for_gpu for variant in variants):
        raise ScheduleError(f"the schedule has steps for a GPU, so it cannot be built for {target}")
    name = dag.outputs[-1].name
    for variant in variants:
        dump.write("schedule", name, variant.schedule.__str__)
    given = {dag.names[t]: Buffer(dag.names[t], t.dtype, t.shape) for t in dag.inputs + dag.outputs}
    constants = _Constants()
    body: Block = ()
    watches = False
    for place, variant in enumerate(reversed(variants)):
        builder = nests(variant.schedule, target, given)
        block = builder.with_views(builder.compute(constants.take_from(builder), (), ()))
        body = guarded(variant.when if place else scalar.TRUE, block, body)
        watches |= builder.watches
    if watches:
        builder = nests(direct_schedule(dag), target, given)
        plain = builder.with_views(builder.compute(constants.take_from(builder), (), ()))
        again = If(SPOILED[()] != 0, plain)
        body = (Allocate(SPOILED, (Store(SPOILED, (), Const(0, SPOILED.dtype)), *body, again)),)
    lowered = _assemble(dag, given, constants, body)
    dump.write("loops", name, lowered.main.__str__)
    return lowered


class _Constants:
    """The precomputed stages of all variants. Variants that pack alike share one copy."""

    def __init__(self) -> None:
        self.buffers: dict[Hashable, Buffer] = {}
        self.body: Block = ()

    def take_from(self, builder: NestBuilder) -> list[str]:
        """Move a variant's precomputed stages here; the top-level stages that are left."""
        schedule = builder.schedule
        stages, early = schedule._stages, schedule._precomputed()
        late = [name for name in stages if name not in early]
        wanted = {source for name in late for source in stages[name].definition.reads} & early
        identity: dict[str, Hashable] = {}
        for name, stage in stages.items():
            if name in early:
                d = stage.definition
                sources = tuple(identity.get(source, source) for source in d.reads)
                identity[name] = (
                    d.axes,
                    d.term,
                    d.reduce_axes,
                    d.reduction,
                    sources,
                    stage.layout,
                    stage.padding,
                )
        needed = set()
        for name in (name for name in stages if name in wanted):
            if identity[name] not in self.buffers:
                self.buffers[identity[name]] = builder.buffers[name]
                needed.add(name)
            builder.adopt(name, self.buffers[identity[name]])
        for name in reversed(stages):
            if name in needed:
                needed |= early.intersection(stages[name].definition.reads) - wanted
        self.body += builder.compute(
            [n for n in stages if n in needed and not stages[n].attach_point], (), ()
        )
        return [name for name in late if stages[name].attach_point is None]


def _assemble(dag: ComputeDAG, given: dict[str, Buffer], early: _Constants, body: Block) -> Lowered:
    inputs, outputs = ([given[dag.names[t]] for t in part] for part in (dag.inputs, dag.outputs))
    prepared = tuple(early.buffers.values())
    main = Function("main", (*inputs, *prepared, *outputs), dag.dims, body)
    constant = [buffer for buffer, t in zip(inputs, dag.inputs, strict=True) if t.constant]
    prepare = Function("prepare", (*constant, *prepared), (), early.body) if prepared else None
    read = {load.source for stmt in walk(body) for e in exprs_of(stmt) for load in e.loads()}
    read |= {stmt.buffer for stmt in walk(body) if hasattr(stmt, "buffer")}
    read |= {stmt.view_of for stmt in walk(body) if isinstance(stmt, Allocate)}
    unused = frozenset(place for place, buffer in enumerate(inputs) if buffer not in read)
    return Lowered(main, prepare, prepared, unused)
