"""Schedules and their steps. Each step checks that it is legal and returns a new schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from loopwright.compute_dag import ComputeDAG
from loopwright.compute_dag.expr.dtypes import as_dtype
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.errors import ScheduleError, suggest
from loopwright.loop_state.algorithms import dot_product, rewrites, winograd
from loopwright.loop_state.loops import Fuse, Loop, LoopKind, Split
from loopwright.loop_state.stage import AttachPoint, Prefetching, Stage
from loopwright.loop_state.state import StageName
from loopwright.loop_state.steps import trace
from loopwright.loop_state.steps.gpu import GpuSteps
from loopwright.loop_state.steps.legality import MAX_FACTOR, check_loops
from loopwright.loop_state.steps.trace import Step, variadic_step

_Mark = Literal["parallel", "vectorize", "unroll"]


class Schedule(GpuSteps):
    """How a DAG's loops are arranged. `Schedule(dag)` is the plain loop nest; print it to see.

    A stage is named by its tensor or its name, and a loop by its name.
    """

    @property
    def stages(self) -> list[str]:
        return list(self._stages)

    def loops(self, stage: StageName) -> list[str]:
        """The names of a stage's loops, outermost first."""
        return [loop.name for loop in self._stage(stage).loops]

    @property
    def uses_winograd(self) -> bool:
        return any(step[0] == "winograd" for step in self.steps)

    @property
    def multiplies_bfloat16(self) -> bool:
        return any(is_op(stage.definition.term, "dot_bf16") for stage in self._stages.values())

    def to_json(self) -> str:
        return trace.encode(self)

    @staticmethod
    def from_json(dag: ComputeDAG, text: str | bytes | Mapping[str, Any]) -> Schedule:
        """Replay the stored steps, with all their checks, on any DAG of the same workload key."""
        return trace.replay(Schedule(dag), text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule.from_json, (self.dag, self.to_json())

    def split(self, stage: StageName, loop: str, *factors: int) -> Schedule:
        """for i < n  ->  for i.0 < ceil(n / f): for i.1 < f

        Each further factor adds an inner loop. No factor needs to divide the extent.
        """
        own = self._stage(stage)
        place = self._free_loop(own, loop, "split")
        if not factors:
            raise ScheduleError(f"splitting {loop} of {own.name} needs at least one factor")
        relations, whole = list(own.relations), loop
        for level in range(len(factors), 0, -1):
            factor = _whole_number(factors[level - 1], "a split factor", 1)
            outer = f"{loop}.0" if level == 1 else f"{loop}.<{level}"
            relations.append(Split(whole, outer, f"{loop}.{level}", factor))
            whole = outer
        reduces = own.loops[place].reduces
        new = [Loop(f"{loop}.{level}", reduces) for level in range(len(factors) + 1)]
        loops = (*own.loops[:place], *new, *own.loops[place + 1 :])
        step = variadic_step("split", self._place(own.name), place, *factors)
        return self._relooped(step, own._replace(loops=loops, relations=tuple(relations)), new)

    def fuse(self, stage: StageName, *loops: str) -> Schedule:
        """for i < m: for j < n  ->  for i@j < m * n"""
        own = self._stage(stage)
        places = [self._free_loop(own, loop, "fuse") for loop in loops]
        if len(places) < 2 or places != list(range(places[0], places[0] + len(places))):
            raise ScheduleError(f"fuse takes two or more adjacent loops of {own.name}, in order")
        if len({own.loops[place].reduces for place in places}) > 1:
            raise ScheduleError(f"cannot fuse a reduce loop of {own.name} with a spatial one")
        relations, fused = list(own.relations), loops[0]
        for loop in loops[1:]:
            relations.append(Fuse(fused, loop, f"{fused}@{loop}"))
            fused = f"{fused}@{loop}"
        new = Loop(fused, own.loops[places[0]].reduces)
        arranged = (*own.loops[: places[0]], new, *own.loops[places[-1] + 1 :])
        step = variadic_step("fuse", self._place(own.name), *places)
        return self._relooped(step, own._replace(loops=arranged, relations=tuple(relations)), [new])

    def reorder(self, stage: StageName, *loops: str) -> Schedule:
        """Put these loops in this order, in the places that they occupy together."""
        own = self._stage(stage)
        places = [own.place_of(loop) for loop in loops]
        if len(set(places)) < len(places):
            raise ScheduleError(f"a loop of {own.name} is listed twice in {list(loops)}")
        arranged = list(own.loops)
        for slot, place in zip(sorted(places), places, strict=True):
            arranged[slot] = own.loops[place]
        own = own._replace(loops=tuple(arranged))
        check_loops(own)
        step = variadic_step("reorder", self._place(own.name), *places)
        return self._updated(step, own, attach_points_changed=bool(self._attached_to(own.name)))

    def parallel(self, stage: StageName, loop: str) -> Schedule:
        """Share a spatial loop's iterations between threads."""
        own = self._stage(stage)
        if own.loops[own.place_of(loop)].reduces:
            raise ScheduleError(
                f"cannot run loop {loop} of {own.name} in parallel: its iterations add into the "
                f"same elements. To divide the reduction itself, apply rfactor to {loop} first."
            )
        return self._marked("parallel", own, loop, LoopKind.PARALLEL)

    def vectorize(self, stage: StageName, loop: str) -> Schedule:
        """Run the innermost loop on the vector unit; a reduce loop keeps a result per lane."""
        return self._marked("vectorize", self._stage(stage), loop, LoopKind.VECTOR)

    def unroll(self, stage: StageName, loop: str) -> Schedule:
        """Repeat the body. Unrolled and vector loops inside a reduction are its register tile."""
        return self._marked("unroll", self._stage(stage), loop, LoopKind.UNROLLED)

    def inline(self, stage: StageName) -> Schedule:
        """Put a stage's expression wherever it is read, and store nothing."""
        own = self._movable(stage, "inline")
        if own.definition.reduction is not None:
            raise ScheduleError(f"cannot inline {own.name}: it is a reduction; use compute_at")
        self._require_none_attached(own, "inline")
        stages = dict(self._stages)
        del stages[own.name]
        for reader in self._readers(own.name):
            stages[reader.name] = reader._replace(
                definition=rewrites.inlined(reader.definition, own.definition),
                prefetches=tuple(p for p in reader.prefetches if p.source != own.name),
            )
        return self._next(("inline", self._place(own.name)), stages)

    def compute_at(self, stage: StageName, host: StageName, loop: str) -> Schedule:
        """Compute, in each iteration of a later stage's loop, just the part that is read there."""
        own, around = self._movable(stage, "move"), self._stage(host)
        place, consumer, at = self._place(own.name), self._place(around.name), around.place_of(loop)
        if consumer <= place:
            raise ScheduleError(
                f"cannot compute {own.name} in {around.name}, which does not use it"
            )
        own = own._replace(attach_point=AttachPoint(around.name, loop))
        return self._updated(("compute_at", place, consumer, at), own, attach_points_changed=True)

    def cache_write(self, stage: StageName) -> Schedule:
        """Compute into a new stage, NAME.local, and copy from it."""
        own = self._untouched(stage, "cache_write")
        local, copy = rewrites.cached(own.definition, self._new_name(f"{own.name}.local"))
        return self._expanded(("cache_write", self._place(own.name)), [local], Stage.plain(copy))

    def pack(
        self,
        stage: StageName,
        source: StageName,
        layout: Sequence[str | tuple[str, int]],
        dtype: str | None = None,
    ) -> Schedule:
        """Read `source` from a copy, SOURCE.packed, laid out by the reading stage's own axes.

        ["j", "k", ("j", 16)] turns w[k, j] into packed[j // 16, k, j % 16], padded with zeros.
        The copy of a constant is made when the kernel is built. `dtype` widens the elements.
        """
        own, name = self._stage(stage), self._source(stage, source)
        pieces = tuple(map(_piece, layout))
        dtype = None if dtype is None else as_dtype(dtype)
        new_name = self._new_name(f"{name}.packed")
        pack, reader = rewrites.packed(
            own.definition, name, self._shape_of(name), pieces, dtype, new_name
        )
        axes = list(own.definition.all_axes)
        stored = tuple((axes.index(axis), block) for axis, block in pieces)
        prefetches = tuple(
            p._replace(source=new_name) if p.source == name else p for p in own.prefetches
        )
        step: Step = ("pack", self._place(own.name), self._place(name), stored, dtype)
        return self._expanded(step, [pack], own._replace(definition=reader, prefetches=prefetches))

    def store_as(self, stage: StageName, *axes: str, padding: int = 0) -> Schedule:
        """Lay out an intermediate with its axes in this order, and unused elements after rows."""
        own = self._movable(stage, "lay out")
        names = [axis.name for axis in own.definition.axes]
        if sorted(map(str, axes)) != sorted(names):
            raise ScheduleError(f"store_as must list each axis of {own.name} once: {names}")
        layout = tuple(names.index(axis) for axis in axes)
        padding = _whole_number(padding, "padding", 0)
        step: Step = ("store_as", self._place(own.name), layout, padding)
        return self._updated(step, own._replace(layout=layout, padding=padding))

    def prefetch(self, stage: StageName, source: StageName, loop: str, ahead: int = 0) -> Schedule:
        """In each iteration of a loop, fetch `source` that many bytes past what it reads.

        With `ahead=0`, the next panel is fetched bit by bit while the present one is reused.
        """
        own, name = self._stage(stage), self._source(stage, source)
        request = Prefetching(name, loop, _whole_number(ahead, "a prefetch distance", 0))
        at = own.place_of(loop)
        step: Step = ("prefetch", self._place(own.name), self._place(name), at, ahead)
        return self._updated(step, own._replace(prefetches=(*own.prefetches, request)))

    def rfactor(self, stage: StageName, loop: str) -> Schedule:
        """Keep a partial result for each iteration of a reduce loop, in NAME.partial.

        Both stages start again from plain loops.
        """
        own = self._stage(stage)
        if not own.loops[own.place_of(loop)].reduces:
            raise ScheduleError(f"rfactor needs a reduce loop, but {loop} of {own.name} is spatial")
        self._require_none_attached(own, "rfactor")
        partial, total = rewrites.factored(own, loop, self._new_name(f"{own.name}.partial"))
        step: Step = ("rfactor", self._place(own.name), own.place_of(loop))
        return self._expanded(step, [partial], Stage.plain(total))

    def winograd(self, stage: StageName, tile: int = 4) -> Schedule:
        """Compute a 3x3 convolution by Winograd's F(tile, 3), in four new stages."""
        own = self._untouched(stage, "winograd")
        if own.name in self._precomputed():
            raise ScheduleError(f"{own.name} is computed once, from constants, so it stays direct")
        parts = ("filters", "inputs", "products", "outputs")
        names = tuple(self._new_name(f"{own.name}.{part}") for part in parts)
        *added, view = winograd.transformed(own.definition, _whole_number(tile, "a tile", 2), names)
        return self._expanded(("winograd", self._place(own.name), tile), added, Stage.plain(view))

    def dot_product(self, stage: StageName, axis: str, width: int) -> Schedule:
        """Multiply and add `width` (2 or 4) narrow numbers along a reduce axis at once."""
        own = self._untouched(stage, "dot_product")
        operands = dot_product.narrow_operands(own.definition)
        if operands is None:
            raise ScheduleError(f"{own.name} is no sum of products of narrow integers or bfloat16")
        loop, width = own.place_of(axis), _whole_number(width, "a width", 2)
        step: Step = ("dot_product", self._place(own.name), loop, width)
        names = (self._new_name(f"{own.name}.left"), self._new_name(f"{own.name}.right"))
        shapes = tuple(self._shape_of(load.source.name) for load in operands)
        known = self._precomputed().union(n for n, t in self._inputs.items() if t.constant)
        constant = tuple(load.source.name in known for load in operands)
        *added, total = dot_product.as_words(own.definition, axis, width, names, shapes, constant)
        return self._expanded(step, added, Stage.plain(total))

    def make_unsigned(self, stage: StageName) -> Schedule:
        """sum(a * b)  ->  sum((a + 128) * b) - 128 * sum(b), for int8 operands: x86 multiplies
        unsigned by signed bytes. The contraction moves to NAME.shifted."""
        own = self._untouched(stage, "make_unsigned")
        operands = dot_product.narrow_operands(own.definition)
        if operands is None or any(load.dtype != "int8" for load in operands):
            raise ScheduleError(f"{own.name} is not an int32 sum of products of int8 values")
        parts = ("unsigned", "totals", "shifted")
        names = tuple(self._new_name(f"{own.name}.{part}") for part in parts)
        shapes = tuple(self._shape_of(load.source.name) for load in operands)
        *added, result = dot_product.with_unsigned_left(own.definition, names, shapes)
        return self._expanded(("make_unsigned", self._place(own.name)), added, Stage.plain(result))

    def _relooped(self, step: Step, own: Stage, new: list[Loop]) -> Schedule:
        made = [r.fused if isinstance(r, Fuse) else r.inner for r in own.relations]
        made += [r.outer for r in own.relations if isinstance(r, Split)]
        if len(set(made)) < len(made):
            raise ScheduleError(f"{own.name} has had a loop named {new[0].name} already")
        check_loops(own)
        return self._updated(step, own)

    def _marked(self, action: _Mark, own: Stage, loop: str, kind: LoopKind) -> Schedule:
        place = own.place_of(loop)
        old = own.loops[place]
        if old.kind is not LoopKind.SERIAL:
            raise ScheduleError(f"cannot {action} loop {loop} of {own.name}: it is {old.kind}")
        loops = (*own.loops[:place], Loop(loop, old.reduces, kind), *own.loops[place + 1 :])
        own = own._replace(loops=loops)
        check_loops(own)
        nested = kind is LoopKind.PARALLEL and own.attach_point is not None
        step: Step = (action, self._place(own.name), place)
        return self._updated(step, own, nested or bool(self._attached_to(own.name)))

    def _free_loop(self, own: Stage, loop: str, action: str) -> int:
        place = own.place_of(loop)
        if (kind := own.loops[place].kind) is not LoopKind.SERIAL:
            raise ScheduleError(f"cannot {action} loop {loop} of {own.name}: it is {kind}")
        users = [s.name for s in self._stages.values() if s.attach_point == (own.name, loop)]
        if users := users + [f"a prefetch of {p.source}" for p in own.prefetches if p.loop == loop]:
            raise ScheduleError(f"cannot {action} loop {loop} of {own.name}: {users[0]} is in it")
        return place

    def _movable(self, stage: StageName, action: str) -> Stage:
        own = self._stage(stage)
        if own.name in self._outputs:
            raise ScheduleError(
                f"cannot {action} {own.name}: it is an output; cache_write it first"
            )
        return own

    def _untouched(self, stage: StageName, action: str) -> Stage:
        own = self._stage(stage)
        if own != Stage.plain(own.definition):
            raise ScheduleError(f"{action} must come before the other steps on {own.name}")
        self._require_none_attached(own, action)
        return own

    def _require_none_attached(self, own: Stage, action: str) -> None:
        if attached := self._attached_to(own.name):
            raise ScheduleError(f"cannot {action} {own.name}: {attached[0].name} is computed in it")

    def _source(self, stage: StageName, source: StageName) -> str:
        reader, name = self._stage(stage).definition, self._name(source)
        if name not in reader.reads:
            raise ScheduleError(
                f"{reader.name} does not read {name!r}; {suggest(name, reader.reads)}"
            )
        return name


def _whole_number(value: Any, what: str, least: int) -> int:
    if type(value) is not int or not least <= value <= MAX_FACTOR:
        raise ScheduleError(f"{what} must be an int from {least} to {MAX_FACTOR}, not {value!r}")
    return value


def _piece(item: Any) -> rewrites.Piece:
    match item:
        case str():
            return item, 0
        case (str(axis), block):
            return axis, _whole_number(block, "a block size", 1)
    raise ScheduleError(f"a layout lists axis names and (name, block size) pairs, not {item!r}")
