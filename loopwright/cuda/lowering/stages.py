"""From a schedule's stages to loop IR with one block loop, around one thread loop, per launch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from loopwright.compute_dag import Axis, Expr, Load, Op
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.rewrite import replace_loads, substitute, transform
from loopwright.cuda.launch_plan import LaunchPlan, families, for_device, held_as, operands_of, span
from loopwright.cuda.lowering import staging
from loopwright.cuda.lowering.loops import Level, field_of, fields_in, nest
from loopwright.cuda.lowering.math import require_gpu_code
from loopwright.cuda.lowering.reductions import across_threads
from loopwright.loop_state import Schedule
from loopwright.loop_state.bounds import BoundLoop, BoundStage
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.iteration import axis_values
from loopwright.loop_state.loops import LoopKind, Split
from loopwright.loop_state.stage import AttachPoint, Stage
from loopwright.loop_state.steps.gpu_legality import epilogue_axes
from loopwright.lowering.ir import Allocate, Barrier, Block, Buffer, For, Let, Store
from loopwright.lowering.stages import NestBuilder, with_selects
from loopwright.lowering.summation import Blocking, in_register_blocks, limits_for
from loopwright.target import Target, host_target

_BOUND = (LoopKind.BLOCK, LoopKind.THREAD)


class GpuNestBuilder(NestBuilder):
    """The stages that are computed once, from constants, remain code for the host."""

    reads_words = False

    def __init__(self, schedule: Schedule, target: Target, buffers: Mapping[str, Buffer]) -> None:
        self._early = schedule._precomputed()
        adapted = schedule._with_origin({})
        adapted._stages = for_device(schedule)
        super().__init__(adapted, host_target(), buffers)
        stages = adapted._stages.values()
        self._fused = {stage.epilogue: stage.name for stage in stages if stage.epilogue}
        self.copies: dict[str, tuple[Expr, ...]] = {}  # which copy of a shared stage is a thread's

    def compute(self, names: Iterable[str], around: tuple[BoundLoop, ...], rest: Block) -> Block:
        stored = [name for name in names if name not in self._fused.values()]
        return super().compute(stored, around, rest)

    def _stage(self, name: str, around: tuple[BoundLoop, ...]) -> Block:
        if name in self._early:
            return super()._stage(name, around)
        plan = LaunchPlan(self._fused.get(name, name), self.schedule._stages, self.bound)
        return _Launch(self, plan).build()

    def term(self, definition: Definition) -> Expr:
        require_gpu_code(definition.term)
        return with_selects(definition, tuple(map(self.schedule._shape_of, definition.reads)))

    def element(self, load: Load) -> Load:
        found = self._element(load)
        return Load(found.source, (*self.copies.get(load.source.name, ()), *found.args))


class _Launch:
    def __init__(self, builder: GpuNestBuilder, plan: LaunchPlan) -> None:
        self.builder, self.plan = builder, plan
        self.thread = Axis("thread", plan.threads, serial=-4)
        for own in plan.members[1:]:
            name, shape = own.stage.name, plan.shape(own)
            if plan.is_shared(own.stage):
                fields = plan.outer_fields(own.stage)
                builder.copies[name] = tuple(field_of(self.thread, field) for field in fields)
                shape = (*(1 << field.bits for field in fields), *shape)
            builder.buffers[name] = Buffer(name, own.stage.definition.dtype, shape)

    def build(self) -> Block:
        root = self.plan.root
        grid = [b.var for b in root.loops if b.loop.kind is LoopKind.BLOCK and b.var is not None]
        extents = [var.extent for var in grid]
        block = Axis("block", index.product(extents), serial=-4)
        body = _StageCode(self, root).build()
        for var, value in reversed(list(zip(grid, index.unflatten(block, extents), strict=True))):
            body = (Let(var, value, body),)
        threads = For(self.thread, self.thread.extent, body, LoopKind.THREAD)
        return (For(block, block.extent, (threads,), LoopKind.BLOCK, root.stage.resident),)

    def with_attached(self, attached: list[Stage], body: Block) -> Block:
        shared = [self.plan.is_shared(attached_stage) for attached_stage in attached]
        if any(shared):
            body = (*body, Barrier())  # before the next iteration overwrites what was read
        for attached_stage, is_shared in zip(reversed(attached), reversed(shared), strict=True):
            code = _StageCode(self, self.builder.bound[attached_stage.name]).build()
            body = (*code, *(Barrier(),) * is_shared, *body)
            body = (Allocate(self.builder.buffers[attached_stage.name], body, shared=is_shared),)
        return body


class _StageCode:
    def __init__(self, launch: _Launch, own: BoundStage) -> None:
        self.launch, self.builder, self.plan, self.own = launch, launch.builder, launch.plan, own
        self.stage, self.definition = own.stage, own.stage.definition
        self.family = families(own.stage)
        self.limits = self._limits()
        self.lets: list[tuple[Axis, Expr]] = []
        self.active: dict[bool, list[Expr]] = {False: [], True: []}  # by whether the loop reduces
        for loop, var, _, _ in own.loops:
            if loop.kind is LoopKind.THREAD:
                number = field_of(
                    launch.thread, self.plan.fields[AttachPoint(own.stage.name, loop.name)]
                )
                extent = own.spans[loop.name]
                self.active[loop.reduces].append(number < extent)
                if var is not None:
                    self.lets.append((var, scalar.apply("min", number, extent - 1)))
        self.tiles: dict[Expr, staging.StagedOperand] = {}

    def build(self) -> Block:
        term = self._staged_term() if self.plan.tiles else self._placed(self.definition)
        if self.definition.reduction is None:
            body = nest(self._levels(self.own.loops), self._may_store(), (self._store(term),))
        else:
            body = self._reduction(term)
        body = staging.allocated(list(self.tiles.values()), body)
        for var, value in reversed(self.lets):
            body = (Let(var, value, body),)
        return body

    def _limits(self) -> list[tuple[str, Expr]]:
        """The conditions that cut the tails, each with the family of the loops that it tests."""
        own = self.own
        leaves = {b.loop.name: index.ZERO if b.var is None else b.var for b in own.loops}
        local, _ = axis_values(self.stage, own.spans, leaves)
        splits = [r for r in self.stage.relations if isinstance(r, Split)]
        ends = [
            (r.parent, own.spans[r.parent])
            for r in splits
            if own.spans[r.outer] * own.spans[r.inner] is not own.spans[r.parent]
        ]
        pairs = zip(self.definition.axes, own.regions, strict=True)
        ends += [(axis.name, part.length) for axis, part in pairs if part.length is not part.size]
        return [(self.family[name], local[name] < end) for name, end in ends]

    def _reduces(self, family: str) -> bool:
        return self.definition.all_axes[family].reduces

    def _placed(self, definition: Definition) -> Expr:
        return self._in_loops(self.builder.term(definition))

    def _in_loops(self, e: Expr) -> Expr:
        return replace_loads(substitute(e, self.own.values), self.builder.element)

    def _walked(self, operand: Expr) -> set[str]:
        return {self.family[var.name] for var in operand.vars if isinstance(var, Axis)}

    def _staged_term(self) -> Expr:
        require_gpu_code(self.definition.term)
        step = self._pipelined()
        for place, tile in enumerate(self.plan.tiles):
            self.tiles[tile.operand] = staging.StagedOperand(
                f"{self.stage.name}.shared{place}",
                tile,
                self._in_loops(tile.operand),
                [limit for family, limit in self.limits if family in self._walked(tile.operand)],
                self.launch.thread,
                1 if step is None else 2,
            )
        copy = index.ZERO if step is None else step % 2
        first, *rest = (
            self.tiles[operand].element(copy) if operand.reads else self._in_loops(operand)
            for operand in operands_of(self.definition)
        )
        return first * rest[0] if rest else first

    def _pipelined(self) -> Axis | None:
        """The loop that is double buffered."""
        cached = self.stage.staging
        if cached is None or cached.copies == 1:
            return None
        return self.own.loops[self.stage.place_of(cached.loop)].var

    def _levels(self, loops: Iterable[BoundLoop]) -> list[Level]:
        levels, tiles, cached = [], list(self.tiles.values()), self.stage.staging
        for loop, var, _, _ in loops:
            level = Level(None if loop.kind in _BOUND else var, loop.kind)
            if attached := self.plan.attached(AttachPoint(self.stage.name, loop.name)):
                level = level._replace(enter=partial(self.launch.with_attached, attached))
            elif tiles and cached is not None and cached.loop == loop.name:
                if (step := self._pipelined()) is not None:
                    level = level._replace(build=partial(staging.double_buffered, tiles, step))
                else:
                    level = level._replace(enter=partial(staging.single_buffered, tiles))
            levels.append(level)
        return levels

    def _reduction(self, term: Expr) -> Block:
        loops, reduction = self.own.loops, str(self.definition.reduction)
        first = next((place for place, b in enumerate(loops) if b.loop.reduces), len(loops))
        indices = tuple(self.plan.accumulators(self.own))
        dtype = held_as(self.definition.dtype)
        sums = Buffer(f"{self.stage.name}.tile", dtype, tuple(map(span, indices)))
        tile = [Level(b.var, b.loop.kind) for b in loops if b.var in {*indices}]
        mask = sum(field.mask for field in self.plan.own_fields(self.stage, reduces=True))
        update = Store(sums, indices, _accumulated(reduction, sums[indices], term))
        adding = nest(self._levels(loops[first:]), self._may_accumulate(), (update,))
        own = [b for b in loops if b.loop.reduces and b.loop.kind not in _BOUND]
        in_turn = [b.var for b in own if b.var is not None]
        if blocking := Blocking.of(self.definition, in_turn, limits_for(self.definition)):
            blocking = replace(blocking, splits=False)  # a second counter would cause spills
            adding = in_register_blocks(
                adding, blocking, sums[indices], lambda s: nest(tile, [], (s,)), LoopKind.SERIAL
            )
        body = (
            *nest(tile, [], (Store(sums, indices, scalar.identity_of(reduction, dtype)),)),
            *adding,
            *across_threads(sums[indices], tile, reduction, self.launch.thread, mask),
            *nest(tile, self._may_store(), (self._store(sums[indices]),)),
        )
        return nest(self._levels(loops[:first]), [], (Allocate(sums, body, in_registers=True),))

    def _may_accumulate(self) -> list[Expr]:
        """Tiles are padded with zeros, which makes most tests needless when they are read."""
        operands = operands_of(self.definition)

        def is_needless(family: str) -> bool:
            zeros = all(x in self.tiles and family in self._walked(x) for x in operands)
            adds_nothing = zeros and self.definition.reduction == "sum"
            return bool(self.tiles) and (adds_nothing or not self._reduces(family))

        limits = [limit for family, limit in self.limits if not is_needless(family)]
        return [*self.active[True], *([] if self.tiles else self.active[False]), *limits]

    def _may_store(self) -> list[Expr]:
        """Of the threads that hold one result, only the first stores it where others can see."""
        limits = [limit for family, limit in self.limits if not self._reduces(family)]
        if self.stage.attach_point is not None and not self.plan.is_shared(self.stage):
            return limits
        fields = self.plan.outer_fields(self.stage) + self.plan.own_fields(self.stage, False)
        spare = fields_in((self.plan.threads - 1) & ~sum(field.mask for field in fields))
        firsts = [field_of(self.launch.thread, field) == 0 for field in spare]
        return [*firsts, *self.active[False], *limits]

    def _store(self, value: Expr) -> Store:
        definition, value = self.definition, value.astype(self.definition.dtype)
        position: tuple[Expr, ...] = definition.axes
        if self.stage.epilogue is not None:
            reader = self.builder.bound[self.stage.epilogue].stage.definition
            paired = epilogue_axes(definition, reader) or {}
            term = substitute(substitute(self.builder.term(reader), paired), self.own.values)
            value = transform(term, _reading(definition, value, self.builder.element))
            definition, position = reader, tuple(paired[axis] for axis in reader.axes)
        at = definition.at(*(substitute(e, self.own.values) for e in position))
        element = self.builder.element(at)
        return Store(element.source, element.args, value)


def _reading(
    reduction: Definition, result: Expr, element: Callable[[Load], Load]
) -> Callable[[Expr], Expr]:
    def rule(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        return result if node.source == reduction.ref else element(node)

    return rule


def _accumulated(reduction: str, total: Expr, term: Expr) -> Expr:
    if reduction == "sum" and is_op(term, "mul") and term.dtype == total.dtype in FLOATS:
        return Op("fma", (*term.args, total), total.dtype)
    return scalar.apply(scalar.COMBINERS[reduction], total, term)
