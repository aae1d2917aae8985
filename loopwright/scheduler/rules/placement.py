"""Walks from the outputs back, giving each stage its loops and the place where it is computed."""

from __future__ import annotations

import math

from loopwright.compute_dag import Axis
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.loop_state.resolved import resolve
from loopwright.loop_state.stage import Site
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
from loopwright.scheduler.rules.context import Draft, ceil_div, long_axes, stored_axes, table_axes
from loopwright.scheduler.rules.maps import map_blocks, tile_map, whole
from loopwright.scheduler.rules.reductions import tile_reduction
from loopwright.scheduler.rules.register_tiles import Tile, choose_tile

_CHAIN_ROWS = (4, 6, 8, 12, 16, 24, 36, 48, 96)
_REREAD = 5  # times L2: weights that every block may read again, to keep its intermediates local
_CONFLICTING = 256  # bytes; rows a multiple of this apart use only some sets of the L1 cache


def place_stages(draft: Draft) -> None:
    placer = _Placer(draft)
    todo = draft.schedule.stages
    free = {name for name in todo if draft.is_free(name)}
    for name in reversed(todo):
        if name in free and name not in placer.done:
            placer.place(name)


class _Placer:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.done: set[str] = set()
        self.blocks: dict[str, Site] = {}  # the loop body that holds one block of each stage
        self.tasks: dict[Site, Site] = {}  # for such a site, the whole task, where that is more
        self.invited: set[str] = set()  # stages for which their host shaped its blocks

    def place(self, name: str) -> None:
        draft = self.draft
        if name in draft.constants():
            self._inside(name, None)
        elif not self._attach(name):
            self._at_top(name)
        self.done.add(name)

    def _attach(self, name: str) -> bool:
        """Compute a stage in the blocks of its readers, if that repeats little work."""
        draft = self.draft
        sites = {self._site_of(reader.name) for reader in draft.readers(name)}
        if draft.is_output(name) or len(sites) != 1 or (site := sites.pop()) is None:
            return False
        attached = draft.schedule.compute_at(name, *site)
        nest = resolve(attached, draft.sizes)
        own, definition = nest[name], draft.definition(name)
        if name not in self.invited:
            repeats = own.runs * math.prod(own.region) / draft.points(definition)
            work = draft.points(definition) * (draft.cost(definition) + 4)
            used = sum(draft.points(reader) for reader in draft.readers(name))
            heavy = draft.reuses(name) or bool(table_axes(draft, definition))
            cheap = repeats <= 1.7 or (repeats - 1) * work <= 0.04 * used
            if repeats > 16 and not cheap:
                return False
            kind = "sketch" if heavy and repeats < 1.7 else "location"
            default = repeats <= 1.2 and self._stays_in_cache(name) if heavy else cheap
            if not draft.about(name).switch("attach", kind, default, repeats < 4):
                return False
        draft.schedule, self.blocks[name] = attached, site
        self._inside(name, dict(zip(definition.all_axes.values(), own.region, strict=True)))
        return True

    def _stays_in_cache(self, name: str) -> bool:
        """Whether heavy work gains from running in blocks: it is large, and its weights are not."""
        draft, definition = self.draft, self.draft.definition(name)
        if not draft.reuses(name):
            return all(draft.stage(r.name).site is not None for r in draft.readers(name))
        constants, item = draft.constants(), ITEM_BYTES[definition.dtype]
        weights = item * sum(
            draft.elements(source) for source in definition.reads if source in constants
        )
        cache = draft.target.l2_bytes
        return 0 < weights <= _REREAD * cache and item * draft.elements(name) > cache

    def _site_of(self, name: str) -> Site | None:
        stage = self.draft.stage(name)
        return stage.site if stage.definition.role == "pack" else self.blocks.get(name)

    def _extents(self, name: str, blocks: Blocks | None = None) -> dict[Axis, int]:
        sizes = {
            a: self.draft.size(a.extent) for a in self.draft.definition(name).all_axes.values()
        }
        if blocks is None:
            return sizes
        return {a: n if a.reduces else min(blocks.get(a, 1) or n, n) for a, n in sizes.items()}

    def _inside(self, name: str, region: dict[Axis, int] | None, tile: Tile | None = None) -> None:
        """The loops of a stage that has no blocks of its own."""
        draft, definition = self.draft, self.draft.definition(name)
        if definition.reduction is None:
            self._spread_rows(name)
            tile_map(draft, name, whole(definition))
            return
        extents = {axis: max(n, 1) for axis, n in (region or self._extents(name)).items()}
        tile = tile or choose_tile(draft, name, extents, self._innermost(name))
        if (
            tile.vector is not None
            and not tile.vector.reduces
            and tile.vector is not self._innermost(name)
        ):
            others = [axis.name for axis in definition.axes if axis is not tile.vector]
            draft.schedule = draft.schedule.store_as(name, *others, tile.vector.name)
        self._spread_rows(name)
        tile_reduction(draft, name, tile, whole(definition), extents, self._task_of(name))

    def _innermost(self, name: str) -> Axis | None:
        axes = stored_axes(self.draft, name)
        return axes[-1] if axes else None

    def _spread_rows(self, name: str) -> None:
        """Pad the rows of a stage that is written or read in many streams at once."""
        draft, stage = self.draft, self.draft.stage(name)
        tables = [table_axes(draft, d) for d in (stage.definition, *draft.readers(name))]
        axis, item = self._innermost(name), ITEM_BYTES[stage.definition.dtype]
        if not any(tables) or axis is None or draft.is_output(name) or name in draft.constants():
            return
        order = [stage.definition.axes[place].name for place in stage.storage_order]
        conflicts = order[-1] == axis.name and draft.size(axis.extent) * item % _CONFLICTING == 0
        if conflicts and draft.about(name).switch("padded", "other", True):
            draft.schedule = draft.schedule.store_as(name, *order, padding=64 // item)

    def _at_top(self, name: str) -> None:
        draft = self.draft
        reduces = draft.definition(name).reduction is not None
        epilogue_of = None if reduces else fusion.fused_reduction(draft, name)
        chain = fusion.row_chain(draft, name)
        if chain is not None and (heavy := [m for m in chain.members if draft.reuses(m)]):
            # Contractions that only stand side by side are better off with blocks of their own.
            alone = epilogue_of is not None and heavy == [epilogue_of[0]]
            chain = None if alone or self._innermost(name) in set(chain.rows) else chain
        if chain is not None and draft.about(name).switch("chain", "sketch", True):
            self._chain(name, chain)
        elif reduces:
            self._reduction(name)
        elif epilogue_of is not None and draft.about(name).switch("epilogue", "sketch", True):
            producer, axes = epilogue_of
            written = next((own for own, at in axes.items() if at is self._innermost(name)), None)
            self._epilogue(
                name, producer, axes, choose_tile(draft, producer, self._extents(producer), written)
            )
        else:
            self._map(name)

    def _open(self, name: str, blocks: Blocks, *members: str) -> dict[Axis, str]:
        draft = self.draft
        definitions = map(draft.definition, {name, *members})
        operations = sum(draft.points(d) * (draft.cost(d) + 1) for d in definitions)
        site, inner = open_blocks(draft, name, blocks, operations)
        if site is not None:
            self.blocks[name] = site
        return inner

    def _map(self, name: str) -> None:
        draft = self.draft
        self._spread_rows(name)
        if (found := fusion.fused_transform(draft, name)) is None:
            tile_map(draft, name, self._open(name, map_blocks(draft, name)))
            return
        producer, periods = found
        axes = stored_axes(draft, name)
        # Whole tiles only. The producer's vectors need the host's other innermost axis in full.
        channel = [
            a
            for a in axes
            if a not in periods and a in draft.definition(name).reads[producer][0].args[-1].vars
        ]
        tiled = [axis for axis in axes if axis in periods]
        blocks = {axis: 1 for axis in axes if axis not in {*channel, *tiled}}
        decide = draft.about(name)
        for place, axis in enumerate(tiled):
            count = (
                1
                if axis is not tiled[-1]
                else min(ceil_div(draft.size(axis.extent), periods[axis]), 16)
            )
            blocks[axis] = block_size(draft, decide, f"tiles{place}", axis, periods[axis], count)
        for axis in channel:
            blocks[axis] = block_size(
                draft, decide, "channels", axis, 2 * draft.lanes(draft.definition(name)), 8
            )
        self.invited.add(producer)
        tile_map(draft, name, self._open(name, blocks, producer))

    def _reduction(self, name: str) -> None:
        draft, definition = self.draft, self.draft.definition(name)
        tile = choose_tile(draft, name, self._extents(name), self._innermost(name))
        crosses = (
            tile.vector is not None
            and not tile.vector.reduces
            and tile.vector is not self._innermost(name)
        )
        may_cache = draft.reuses(name) and draft.stage(name).layout is None
        if may_cache and draft.about(name).switch("cache_write", "location", crosses):
            before = set(draft.schedule.stages)
            draft.schedule = draft.schedule.cache_write(name)
            (local,) = set(draft.schedule.stages) - before
            draft.rename(name, local)
            self._epilogue(name, local, {axis: axis for axis in long_axes(definition.axes)}, tile)
            return
        self._spread_rows(name)
        blocks = reduction_blocks(draft, name, tile)
        inner = self._open(name, blocks)
        tile_reduction(draft, name, tile, inner, self._extents(name, blocks), self.blocks.get(name))

    def _epilogue(self, host: str, producer: str, axes: dict[Axis, Axis], tile: Tile) -> None:
        """The host takes the producer's blocks, and finishes each while it is in the cache."""
        draft = self.draft
        blocks = reduction_blocks(draft, producer, tile)
        tile_map(
            draft, host, self._open(host, {axes[a]: size for a, size in blocks.items()}, producer)
        )
        if (site := self.blocks.get(host)) is not None:
            draft.schedule, self.blocks[producer] = draft.schedule.compute_at(producer, *site), site
        self._inside(producer, self._extents(producer, blocks), tile)
        self.done.add(producer)

    def _chain(self, host: str, chain: fusion.Chain) -> None:
        """A few rows at a time pass through every stage, so no intermediate leaves the cache."""
        draft = self.draft
        self.invited.update(chain.members)
        draft.chained.update(chain.members)
        extents = self._extents(host)
        if (shared := self._shared_row(chain)) is None:
            inner = self._open(host, chain_blocks(draft, host, chain), *chain.members)
        else:
            inner, extents[shared] = self._open_in_steps(host, chain, shared)
        if draft.definition(host).reduction is None:
            tile_map(draft, host, inner)
            return
        extents = {axis: n if axis in inner else 1 for axis, n in extents.items()}
        tile = choose_tile(draft, host, extents, self._innermost(host))
        if tile.vector in inner:
            tile_reduction(draft, host, tile, inner, extents, self._task_of(host))

    def _open_in_steps(self, host: str, chain: fusion.Chain, shared: Axis) -> tuple[Loops, int]:
        """A task has as many rows as it can, to pack its operands once; a step of it has few."""
        draft, decide = self.draft, self.draft.about(host)
        others = {row: 1 for row in chain.rows if row is not shared}
        tasks = math.prod(draft.size(row.extent) for row in others)
        parts = ceil_div(4 * draft.threads, tasks) if draft.threads > 1 else 1
        step = decide("rows", "tile", _CHAIN_ROWS, 24, ordered=True, promising=[12, 48])
        wanted = 64 if parts == 1 else ceil_div(draft.size(shared.extent), parts * step)
        size = block_size(draft, decide, "task_rows", shared, step, wanted)
        blocks = others | {shared: size} | uncut_axes(draft, host, chain)
        inner = self._open(host, blocks, *chain.members)
        if min(size, shared.extent.hi) > step:
            loop = inner[shared]
            rest = [other for other in inner.values() if other != loop]
            schedule = draft.schedule.split(host, loop, step)
            draft.schedule = schedule.reorder(host, f"{loop}.0", f"{loop}.1", *rest)
            inner[shared], site = f"{loop}.1", Site(host, f"{loop}.0")
            self.tasks[site], self.blocks[host] = self.blocks.get(host, site), site
        return inner, step

    def _task_of(self, name: str) -> Site | None:
        site = self.blocks.get(name)
        return None if site is None else self.tasks.get(site, site)

    def _shared_row(self, chain: fusion.Chain) -> Axis | None:
        """A row axis along which a contraction of the chain reuses an operand."""
        for name, own in chain.members.items():
            if self.draft.reuses(name):
                loads = self.draft.definition(name).loads
                for row in reversed(chain.rows):
                    if any(own[row] not in load.vars for load in loads):
                        return row
        return None
