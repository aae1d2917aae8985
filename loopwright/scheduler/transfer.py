"""Schedules adapted from the records of similar workloads."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache

from loopwright.compute_dag import ComputeDAG, Load, Op, Reduce
from loopwright.compute_dag.evaluate import size_of
from loopwright.errors import LoopwrightError, ScheduleError
from loopwright.records import Record
from loopwright.scheduler.rules.mutation import departures
from loopwright.scheduler.rules.space import Candidate, Space
from loopwright.scheduler.sizes import Sizes
from loopwright.target import Target, resolve_target

log = logging.getLogger("loopwright")

_FEW = 8
_SHORT = 8  # a loop this short is unrolled whole or left alone, so its exact length matters
_LONG = 64  # past this, a loop is tiled the same way over a wide range of lengths


@lru_cache(maxsize=1024)
def structure(dag: ComputeDAG) -> tuple[object, ...]:
    """What is left of a DAG without its extents. Decisions mean the same where this is equal."""
    places = {tensor: place for place, tensor in enumerate(dag.tensors)}
    stages: list[object] = []
    for tensor in dag.tensors:
        axes = tensor.axes + tensor.reduce_axes
        nodes: list[object] = []
        for node in tensor.body.walk() if tensor.body is not None else ():
            if isinstance(node, Load):
                used = [tuple(axis in index.vars for axis in axes) for index in node.args]
                nodes.append((places[node.source], *used))
            elif isinstance(node, Op | Reduce) and node.reads:
                nodes.append(node.op)
        stages.append((tensor.dtype, tensor.ndim, tensor.constant, tuple(nodes)))
    return tuple(stages)


def loop_lengths(dag: ComputeDAG, sizes: Sizes) -> list[int]:
    axes = [axis for tensor in dag.computed for axis in tensor.axes + tensor.reduce_axes]
    return [max(size_of(axis.extent, sizes), 1) for axis in axes]


def is_close(ours: Iterable[int], theirs: Iterable[int]) -> bool:
    """Whether what was best for one set of loops can be trusted on the other without timing it."""
    for low, high in map(sorted, zip(ours, theirs, strict=True)):
        if high > low * (1 if low < _SHORT else 2 if low < _LONG else 4):
            return False
    return True


def nearest_records(
    dag: ComputeDAG,
    sizes: Sizes,
    target: Target,
    threads: int,
    records: Iterable[Record],
    *,
    count: int,
    close_only: bool,
    hurried: bool = False,
) -> list[Record]:
    """The `count` nearest records among those with this structure and kind of vector unit."""
    ours = loop_lengths(dag, sizes)
    found, rows = [], []
    for record in records:
        theirs = _comparable_lengths(record, dag, target)
        if theirs is not None and (not close_only or is_close(ours, theirs)) and _searched(record):
            found.append(record)
            rows.append(_position(theirs, record.threads, record.target != target.name))
    here = _position(ours, threads, False)
    if hurried or len(found) <= _FEW:  # scikit-learn takes over a second to import
        order = sorted(range(len(found)), key=lambda place: math.dist(rows[place], here))
    else:
        from sklearn.neighbors import NearestNeighbors

        index = NearestNeighbors(n_neighbors=count).fit(rows)
        order = index.kneighbors([here], return_distance=False)[0]
    return [found[place] for place in order[:count]]


def adapt(space: Space, records: Iterable[Record]) -> Iterator[Candidate]:
    """For each record, applies in `space` the decisions in which it departs from its default."""
    for record in records:
        try:
            values = record.replay().origin
        except LoopwrightError as error:
            log.warning("skipping record %s, which cannot be replayed: %s", record.id, error)
            continue
        try:
            theirs = Space(record.dag, resolve_target(record.target), record.threads, record.dims)
            default = theirs.realize({})
            values = departures(values, default.values)
            if record.threads != space.threads:
                shared_out = {n for n, d in default.decisions.items() if d.kind == "parallel"}
                values = {name: value for name, value in values.items() if name not in shared_out}
            yield space.realize(values)
        except ScheduleError:
            continue


def _searched(record: Record) -> bool:
    """A schedule that was made by hand has no decisions to take again."""
    stored = json.loads(record.schedule_json)
    return isinstance(stored, dict) and bool(stored.get("origin"))


def _position(lengths: Iterable[int], threads: int, foreign: bool) -> list[float]:
    return [*map(math.log2, lengths), math.log2(threads), float(foreign)]


def _comparable_lengths(record: Record, dag: ComputeDAG, target: Target) -> list[int] | None:
    # Counting the tensors spares decoding most of a large database.
    if record.dag_json.count('"shape"') < len(dag.tensors):
        return None
    try:
        if _vector_unit(resolve_target(record.target)) != _vector_unit(target):
            return None
        if structure(record.dag) != structure(dag):
            return None
        return loop_lengths(record.dag, record.dims)
    except (LoopwrightError, ValueError):  # from a later version, or damaged
        return None


def _vector_unit(target: Target) -> tuple[str, int, int]:
    return target.architecture, target.vector_bytes, target.vector_registers
