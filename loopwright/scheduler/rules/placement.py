"""Walks from the outputs back, giving each stage its loops and the place where it is computed."""

import math

from loopwright.compute_dag import Axis
from loopwright.compute_dag.access import long_axes
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.loop_state.algorithms.word_reads import is_view
from loopwright.loop_state.resolved import resolve
from loopwright.loop_state.stage import AttachPoint
from loopwright.scheduler.rules import fusion
from loopwright.scheduler.rules.blocks import (
    Blocks,
    Loops,
    block_size,
    chain_blocks,
    open_blocks,
    reduction_blocks,
    uncut_axes,
)
from loopwright.scheduler.rules.context import (
    LATE_TILES,
    RuleContext,
    ceil_div,
    stored_axes,
    table_axes,
)
from loopwright.scheduler.rules.maps import map_blocks, tile_map, whole
from loopwright.scheduler.rules.reductions import tile_reduction
from loopwright.scheduler.rules.register_tiles import RegisterTile, choose_tile

_CHAIN_ROWS = (4, 6, 8, 12, 16, 24, 36, 48, 96)
_REREAD = 5  # times L2: weights that every block may read again, to keep its intermediates local
_CONFLICTING = 256  # bytes; rows a multiple of this apart use only some sets of the L1 cache


def place_stages(context: RuleContext) -> None:
    placer = _Placer(context)
    todo = context.schedule.stages
    free = {name for name in todo if context.is_free(name)}
    for name in reversed(todo):
        if name in free and name not in placer.done:
            placer.place(name)


class _Placer:
    """Remembers where each consumer's blocks are, so that its producers can attach there."""

    def __init__(self, context: RuleContext) -> None:
        self.context = context
        self.done: set[str] = set()
        self.blocks: dict[str, AttachPoint] = {}  # the loop body that holds one block of each stage
        self.tasks: dict[AttachPoint, AttachPoint] = {}  # the task around a block, if it is larger
        self.planned: set[str] = set()  # stages for which their consumer shaped its blocks

    def place(self, name: str) -> None:
        context = self.context
        if is_view(context.stage(name), context.schedule._inputs):
            context.fired("read in place", name, "its words lie whole in an input")
        elif name in context.constants():
            context.fired("precompute", name, "it depends on constants alone")
            self._inside(name, None)
        elif not self._attach(name):
            self._at_top(name)
        self.done.add(name)

    def _attach(self, name: str) -> bool:
        """Compute a stage in the blocks of its readers, or else in the larger task around them."""
        context = self.context
        attach_points = {self._attach_point_of(reader.name) for reader in context.consumers(name)}
        if len(attach_points) > 1:
            attach_points = {point and self.tasks.get(point, point) for point in attach_points}
        attach_point = attach_points.pop() if len(attach_points) == 1 else None
        if context.access.is_output(name) or attach_point is None:
            return False
        task = self.tasks.get(attach_point, attach_point)
        return self._attach_at(name, attach_point) or (
            task != attach_point and self._attach_at(name, task, "attach_to_task")
        )

    def _attach_at(self, name: str, attach_point: AttachPoint, decision: str = "attach") -> bool:
        """Compute the stage there, if that repeats little work."""
        context = self.context
        attached = context.schedule.compute_at(name, *attach_point)
        own, definition = resolve(attached, context.sizes)[name], context.definition(name)
        if name not in self.planned:
            repeats = own.runs * math.prod(own.region) / context.points(definition)
            work = context.points(definition) * (context.cost(definition) + 4)
            used = sum(context.points(reader) for reader in context.consumers(name))
            heavy = context.access.is_contraction(name) or bool(table_axes(context, definition))
            cheap = repeats <= 1.7 or (repeats - 1) * work <= 0.04 * used
            if repeats > 16 and not cheap:
                return False
            kind = "sketch" if heavy and repeats < 1.7 else "location"
            default = repeats <= 1.2 and self._stays_in_cache(name) if heavy else cheap
            if not context.about(name).switch(decision, kind, default, repeats < 4):
                return False
        context.schedule, self.blocks[name] = attached, attach_point
        context.fired("compute at", name, f"its consumers all run in {attach_point.stage}'s blocks")
        self._inside(name, dict(zip(definition.all_axes.values(), own.region, strict=True)))
        return True

    def _stays_in_cache(self, name: str) -> bool:
        """Whether heavy work gains from running in blocks: it is large, and its weights are not."""
        context, definition = self.context, self.context.definition(name)
        if not context.access.is_contraction(name):
            return all(context.stage(r).attach_point for r in context.access.consumers(name))
        constants, item = context.constants(), ITEM_BYTES[definition.dtype]
        weights = item * sum(map(context.elements, constants.intersection(definition.reads)))
        cache = context.target.l2_bytes
        return 0 < weights <= _REREAD * cache and item * context.elements(name) > cache

    def _attach_point_of(self, name: str) -> AttachPoint | None:
        stage = self.context.stage(name)
        return stage.attach_point if stage.definition.role == "pack" else self.blocks.get(name)

    def _extents(self, name: str, blocks: Blocks | None = None) -> dict[Axis, int]:
        sizes = {
            a: self.context.size(a.extent) for a in self.context.definition(name).all_axes.values()
        }
        if blocks is None:
            return sizes
        return {a: n if a.reduces else min(blocks.get(a, 1) or n, n) for a, n in sizes.items()}

    def _inside(
        self, name: str, region: dict[Axis, int] | None, tile: RegisterTile | None = None
    ) -> None:
        """The loops of a stage that has no blocks of its own."""
        context, definition = self.context, self.context.definition(name)
        if name in context.late:
            # Written in the order of its axes, its 16 streams would evict each other from L1.
            a, b, *between, last = (axis.name for axis in definition.axes)
            context.schedule = context.schedule.store_as(name, a, *between, b, last)
            tile_map(context, name, whole(definition))
            return
        if definition.reduction is None:
            self._spread_rows(name)
            tile_map(context, name, whole(definition))
            return
        extents = {axis: max(n, 1) for axis, n in (region or self._extents(name)).items()}
        tile = tile or choose_tile(context, name, extents, self._innermost(name))
        if tile.vector is not None and self._crosses_layout(name, tile.vector):
            others = [axis.name for axis in definition.axes if axis is not tile.vector]
            context.schedule = context.schedule.store_as(name, *others, tile.vector.name)
        self._spread_rows(name)
        tile_reduction(context, name, tile, whole(definition), extents, self._task_of(name))

    def _crosses_layout(self, name: str, vector: Axis) -> bool:
        """Whether vectors along this axis would be scattered when they are stored."""
        return not vector.reduces and vector is not self._innermost(name)

    def _innermost(self, name: str) -> Axis | None:
        axes = stored_axes(self.context, name)
        return axes[-1] if axes else None

    def _spread_rows(self, name: str) -> None:
        """Pad the rows of a stage that is written or read in many streams at once."""
        context, stage = self.context, self.context.stage(name)
        tables = [table_axes(context, d) for d in (stage.definition, *context.consumers(name))]
        axis, item = self._innermost(name), ITEM_BYTES[stage.definition.dtype]
        fixed = context.access.is_output(name) or name in context.constants()
        if fixed or not any(tables) or axis is None:
            return
        order = [stage.definition.axes[place].name for place in stage.storage_order]
        conflicts = order[-1] == axis.name and context.size(axis.extent) * item % _CONFLICTING == 0
        if conflicts and context.about(name).switch("padded", "other", True):
            context.schedule = context.schedule.store_as(name, *order, padding=64 // item)

    def _at_top(self, name: str) -> None:
        context = self.context
        reduces = context.definition(name).reduction is not None
        epilogue_of = None if reduces else fusion.fused_reduction(context, name)
        chain = fusion.row_chain(context, name)
        if chain is not None and (
            heavy := [m for m in chain.members if context.access.is_contraction(m)]
        ):
            # Contractions that only stand side by side are better off with blocks of their own.
            alone = epilogue_of is not None and heavy == [epilogue_of[0]]
            chain = None if alone or self._innermost(name) in set(chain.rows) else chain
        if chain is not None and context.about(name).switch("chain", "sketch", True):
            rows = ", ".join(row.name for row in chain.rows)
            context.fired("row chain", name, f"{', '.join(chain.members)} share iterators {rows}")
            self._chain(name, chain)
        elif reduces:
            self._reduction(name)
        elif epilogue_of is not None and context.about(name).switch("epilogue", "sketch", True):
            producer, axes = epilogue_of
            written = next((own for own, at in axes.items() if at is self._innermost(name)), None)
            tile = choose_tile(context, producer, self._extents(producer), written)
            context.fired("fuse epilogue", name, f"it matches {producer} element by element")
            self._epilogue(name, producer, axes, tile)
        else:
            context.fired("tile map", name, "it reduces nothing, and is stored whole")
            self._map(name)

    def _open(self, name: str, blocks: Blocks, *members: str) -> dict[Axis, str]:
        context = self.context
        definitions = map(context.definition, {name, *members})
        operations = sum(context.points(d) * (context.cost(d) + 1) for d in definitions)
        attach_point, inner = open_blocks(context, name, blocks, operations, members)
        if attach_point is not None:
            self.blocks[name] = attach_point
        return inner

    def _map(self, name: str) -> None:
        context = self.context
        self._spread_rows(name)
        if (found := fusion.fused_transform(context, name)) is None:
            tile_map(context, name, self._open(name, map_blocks(context, name)))
            return
        producer, periods = found
        axes = stored_axes(context, name)
        # Whole tiles only. The producer's vectors need the consumer's other innermost axis in full.
        last_index = context.definition(name).reads[producer][0].args[-1]
        channel = [axis for axis in axes if axis not in periods and axis in last_index.vars]
        tiled = [axis for axis in axes if axis in periods]
        blocks = {axis: 1 for axis in axes if axis not in {*channel, *tiled}}
        decide, late = context.about(name), self._late_stages(producer)
        # Filters that are transformed in a task must serve many tiles there, so they are few.
        room, panels = (LATE_TILES, 1) if late else (16, 8)
        counts = {}
        for axis in reversed(tiled):
            counts[axis] = min(ceil_div(context.size(axis.extent), periods[axis]), room)
            room = room // counts[axis] if late else 1
        for place, axis in enumerate(tiled):
            unit = periods[axis]
            blocks[axis] = block_size(context, decide, f"tiles{place}", axis, unit, counts[axis])
        unit = 2 * context.lanes(context.definition(name))
        blocks |= {a: block_size(context, decide, "channels", a, unit, panels) for a in channel}
        self.planned.update([producer, *late])
        tile_map(context, name, self._open(name, blocks, producer))

    def _late_stages(self, transform: str) -> list[str]:
        """The products that a transform reads and their filters, if those are made at run time."""
        access = self.context.access
        return [
            name
            for products in access.producers(transform)
            for filters in self.context.late & access.producers(products)
            for name in (products, filters)
        ]

    def _reduction(self, name: str) -> None:
        context, definition = self.context, self.context.definition(name)
        tile = choose_tile(context, name, self._extents(name), self._innermost(name))
        crosses = tile.vector is not None and self._crosses_layout(name, tile.vector)
        may_cache = context.access.is_contraction(name) and context.stage(name).layout is None
        if may_cache and context.about(name).switch("cache_write", "location", crosses):
            context.fired("cache write", name, "it is a contraction with no epilogue to fuse")
            before = set(context.schedule.stages)
            context.schedule = context.schedule.cache_write(name)
            (local,) = set(context.schedule.stages) - before
            context.rename(name, local)
            self._epilogue(name, local, {axis: axis for axis in long_axes(definition.axes)}, tile)
            return
        self._spread_rows(name)
        blocks = reduction_blocks(context, name, tile)
        inner = self._open(name, blocks)
        extents = self._extents(name, blocks)
        tile_reduction(context, name, tile, inner, extents, self.blocks.get(name))

    def _epilogue(
        self, consumer: str, producer: str, axes: dict[Axis, Axis], tile: RegisterTile
    ) -> None:
        """The consumer takes the producer's blocks, and finishes each while it is in the cache."""
        context = self.context
        blocks = reduction_blocks(context, producer, tile)
        inner = self._open(consumer, {axes[a]: size for a, size in blocks.items()}, producer)
        tile_map(context, consumer, inner)
        if (attach_point := self.blocks.get(consumer)) is not None:
            context.schedule = context.schedule.compute_at(producer, *attach_point)
            self.blocks[producer] = attach_point
        self._inside(producer, self._extents(producer, blocks), tile)
        self.done.add(producer)

    def _chain(self, consumer: str, chain: fusion.Chain) -> None:
        """A few rows at a time pass through every stage, so no intermediate leaves the cache."""
        context = self.context
        self.planned.update(chain.members)
        context.chained.update(chain.members)
        extents = self._extents(consumer)
        if (shared := self._shared_row(chain)) is None:
            inner = self._open(consumer, chain_blocks(context, consumer, chain), *chain.members)
        else:
            inner, extents[shared] = self._open_in_steps(consumer, chain, shared)
        if context.definition(consumer).reduction is None:
            tile_map(context, consumer, inner)
            return
        extents = {axis: n if axis in inner else 1 for axis, n in extents.items()}
        tile = choose_tile(context, consumer, extents, self._innermost(consumer))
        if tile.vector in inner:
            tile_reduction(context, consumer, tile, inner, extents, self._task_of(consumer))

    def _open_in_steps(self, consumer: str, chain: fusion.Chain, shared: Axis) -> tuple[Loops, int]:
        """Tile the rows twice: large tasks pack operands once, and small steps stay in cache."""
        context, decide = self.context, self.context.about(consumer)
        others = {row: 1 for row in chain.rows if row is not shared}
        tasks = math.prod(context.size(row.extent) for row in others)
        parts = ceil_div(4 * context.threads, tasks) if context.threads > 1 else 1
        step = decide("rows", "tile", _CHAIN_ROWS, 24, ordered=True, promising=[12, 48])
        wanted = 64 if parts == 1 else ceil_div(context.size(shared.extent), parts * step)
        size = block_size(context, decide, "task_rows", shared, step, wanted)
        blocks = others | {shared: size} | uncut_axes(context, consumer, chain)
        inner = self._open(consumer, blocks, *chain.members)
        if min(size, shared.extent.hi) > step:
            loop = inner[shared]
            rest = [other for other in inner.values() if other != loop]
            schedule = context.schedule.split(consumer, loop, step)
            context.schedule = schedule.reorder(consumer, f"{loop}.0", f"{loop}.1", *rest)
            inner[shared], attach_point = f"{loop}.1", AttachPoint(consumer, f"{loop}.0")
            self.tasks[attach_point] = self.blocks.get(consumer, attach_point)
            self.blocks[consumer] = attach_point
        return inner, step

    def _task_of(self, name: str) -> AttachPoint | None:
        attach_point = self.blocks.get(name)
        return None if attach_point is None else self.tasks.get(attach_point, attach_point)

    def _shared_row(self, chain: fusion.Chain) -> Axis | None:
        """A row axis along which a contraction of the chain reuses an operand."""
        for name, own in chain.members.items():
            if self.context.access.is_contraction(name):
                loads = self.context.definition(name).loads
                for row in reversed(chain.rows):
                    if any(own[row] not in load.vars for load in loads):
                        return row
        return None
