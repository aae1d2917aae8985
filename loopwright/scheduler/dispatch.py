"""The schedules that a kernel is compiled with: tuned, else transferred, else the default."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from loopwright.compute_dag import ComputeDAG, Expr
from loopwright.compute_dag.evaluate import size_of
from loopwright.compute_dag.expr import index, scalar
from loopwright.errors import LoopwrightError
from loopwright.loop_state.choice import Choice, Variant
from loopwright.options import DEFAULT_OPTIONS, Options
from loopwright.records import Record, Store, ranked
from loopwright.scheduler.rules.space import Space
from loopwright.scheduler.rules.winograd_safety import may_use_winograd
from loopwright.scheduler.sizes import DEFAULT_SIZE, Dims, Sizes, expand_dims
from loopwright.scheduler.transfer import adapt, nearest_records
from loopwright.target import Target, threads_for

if TYPE_CHECKING:
    from loopwright.loop_state import Schedule

log = logging.getLogger("loopwright")

# A schedule made for small sizes lacks the tiles that far larger ones need.
_MAX_STRETCH = 16
# Sizes whose work differs by less than this are told apart by a dimension instead.
_DISTINCT_WORK = 1.4


class Anchor(NamedTuple):
    """A schedule, and sizes at which it is the one to use."""

    sizes: Sizes
    schedule: Schedule


class Dispatcher:
    """Chooses each kernel's schedules from a store. Without `dims`, all recorded sizes count."""

    def __init__(self, store: Store, target: Target, threads: int, dims: Dims = None) -> None:
        self._store, self._target, self._threads = store, target, threads_for(target, threads)
        self._dims = dims
        self._bests: dict[str, list[Record]] = {}

    def prefetch(self, dags: Iterable[ComputeDAG]) -> None:
        """Look up many kernels with one query."""
        if keys := {dag.workload_key for dag in dags}.difference(self._bests):
            found = self._store.bests(sorted(keys), target=self._target.name, threads=self._threads)
            self._bests.update({key: [r for r in found if r.workload_key == key] for key in keys})

    def choose(
        self,
        dag: ComputeDAG,
        sizes: Sequence[Sizes] | None = None,
        options: Options = DEFAULT_OPTIONS,
    ) -> Choice:
        """`sizes` are those of a model's kernel, whose dimensions are not the ones in `dims`."""
        wanted = sizes or expand_dims(None if sizes is not None else self._dims, _names(dag))
        largest = max(wanted, key=lambda sizes: _work(dag, sizes))
        if anchors := self._tuned(dag, options):
            if self._dims:
                anchors = self._serving(dag, anchors, wanted, largest, options)
            return Choice(variants_for(dag, anchors), "tuned")
        largest = largest if self._dims else _enlarged(dag, largest)
        space = self._space(dag, largest, options)
        near = nearest_records(
            dag, largest, self._target, self._threads, self._all_bests, count=1, close_only=True
        )
        if transferred := next(adapt(space, near), None):
            return Choice((Variant(transferred.schedule),), "borrowed")
        return Choice((Variant(space.realize({}).schedule),), "default")

    @cached_property
    def _all_bests(self) -> list[Record]:
        return self._store.bests()

    def _space(self, dag: ComputeDAG, sizes: Sizes, options: Options) -> Space:
        return Space(dag, self._target, self._threads, sizes, options)

    def _tuned(self, dag: ComputeDAG, options: Options) -> list[Anchor]:
        self.prefetch([dag])
        anchors = []
        for best in self._bests[dag.workload_key]:
            if found := first_usable(dag, self._by_rank(best), options):
                anchors.append(Anchor(best.dims_for(dag), found[1]))
        return anchors

    def _by_rank(self, best: Record) -> Iterator[Record]:
        """The best, then the other trusted records at its sizes, which are read on demand."""
        yield best
        history = self._store.find(
            best.workload_key, target=best.target, threads=best.threads, sizes=best.sizes
        )
        yield from (record for record in ranked(history) if record != best)

    def _serving(
        self,
        dag: ComputeDAG,
        anchors: list[Anchor],
        wanted: Sequence[Sizes],
        largest: Sizes,
        options: Options,
    ) -> list[Anchor]:
        """The anchors that the wanted sizes would run."""
        kept = [_select(dag, anchors, sizes) for sizes in wanted]
        if _work(dag, largest) > _MAX_STRETCH * max(_work(dag, anchor.sizes) for anchor in kept):
            kept.append(Anchor(largest, self._space(dag, largest, options).realize({}).schedule))
        return kept


def first_usable(
    dag: ComputeDAG, records: Iterable[Record], options: Options
) -> tuple[Record, Schedule] | None:
    """The first record that replays and is allowed. One that does not replay is logged."""
    for record in records:
        try:
            if len(record.sizes) != len(dag.dims):
                raise LoopwrightError("its sizes do not fit the workload")
            schedule = record.replay(dag)
        except LoopwrightError as error:
            log.warning("skipping record %s, which cannot be replayed: %s", record.id, error)
            continue
        if not schedule.uses_winograd or (options.winograd and may_use_winograd(dag)):
            return record, schedule
    return None


def variants_for(dag: ComputeDAG, anchors: Sequence[Anchor]) -> tuple[Variant, ...]:
    """One variant for each distinct schedule, with the sizes that are nearest to its anchors."""
    conditions: dict[Schedule, Expr] = {}
    pending = [(list(anchors), scalar.as_expr(True))]
    while pending:
        group, when = pending.pop()
        if (cut := _cut(dag, group)) is None:
            schedule = group[0].schedule
            conditions[schedule] = conditions[schedule] | when if schedule in conditions else when
            continue
        measure, limit = cut
        above = [anchor for anchor in group if size_of(measure, anchor.sizes) > limit]
        below = [anchor for anchor in group if size_of(measure, anchor.sizes) <= limit]
        pending += [(above, when & (measure > limit)), (below, when & (measure <= limit))]
    *guarded, last = conditions
    return (*(Variant(schedule, conditions[schedule]) for schedule in guarded), Variant(last))


def _select(dag: ComputeDAG, anchors: list[Anchor], sizes: Sizes) -> Anchor:
    while (cut := _cut(dag, anchors)) is not None:
        measure, limit = cut
        side = size_of(measure, sizes) <= limit
        anchors = [a for a in anchors if (size_of(measure, a.sizes) <= limit) == side]
    return max(anchors, key=lambda anchor: _work(dag, anchor.sizes))


def _cut(dag: ComputeDAG, anchors: Sequence[Anchor]) -> tuple[Expr, int] | None:
    """An expression of the sizes and a limit that part the anchors; None if they all agree."""
    if len({anchor.schedule for anchor in anchors}) == 1:
        return None
    gaps = []
    for measure in (index.as_index(_work_expr(dag)), *dag.dims):
        values = sorted({size_of(measure, anchor.sizes) for anchor in anchors})
        pairs = itertools.pairwise(values)
        gaps.append([(high / max(low, 0.5), low, high, measure) for low, high in pairs])
    usable = [gap for gap in gaps[0] if gap[0] >= _DISTINCT_WORK] or [
        g for d in gaps[1:] for g in d
    ]
    if not usable:
        return None
    _, low, high, measure = max(usable, key=lambda gap: gap[0])
    # Nearer to the smaller size: its tiles stay small on a large problem, while the larger
    # size's schedule only runs short tiles on a small one.
    return measure, min(max(math.ceil(low**0.75 * high**0.25 * 0.99) - 1, low), high - 1)


def _work_expr(dag: ComputeDAG) -> Expr | int:
    """How many points the DAG's loops visit. Unlike its FLOP count, it is not 0 for a copy."""
    total: Expr | int = 0
    for tensor in dag.computed:
        total = total + index.product(axis.extent for axis in tensor.axes + tensor.reduce_axes)
    return total


def _work(dag: ComputeDAG, sizes: Sizes) -> int:
    return size_of(_work_expr(dag), sizes)


def _enlarged(dag: ComputeDAG, sizes: Sizes) -> Sizes:
    """Default sizes, doubled where strides would leave a loop under 4 steps, as in audio models."""
    extents = {axis.extent for tensor in dag.computed for axis in tensor.axes}
    enlarged = dict(sizes)
    for dim in dag.dims:
        own = [extent for extent in extents if extent.vars == {dim} and extent.hi == math.inf]
        if own and sizes[dim.name] >= DEFAULT_SIZE and min(size_of(e, sizes) for e in own) < 4:
            while (
                enlarged[dim.name] < 1 << 20
                and min(size_of(e, enlarged) for e in own) < DEFAULT_SIZE
            ):
                enlarged[dim.name] *= 2
    return enlarged


def _names(dag: ComputeDAG) -> list[str]:
    return [dim.name for dim in dag.dims]
