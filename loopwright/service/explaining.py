"""Workloads and records as JSON for people: access analysis, loop nests, history, borrowing."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from loopwright.compute_dag import ComputeDAG, Extent, Tensor
from loopwright.compute_dag.access import FLAGS
from loopwright.compute_dag.evaluate import size_of
from loopwright.errors import InputError, LoopwrightError, suggest
from loopwright.loop_state import Schedule
from loopwright.records import Record, Store, ranked
from loopwright.records.record import decode_dag
from loopwright.target import resolve_target, resolve_threads, threads_for

Json = dict[str, Any]

MAX_HISTORY = 200
_FIELDS = (
    *("id", "workload_key", "target", "threads", "sizes", "status"),
    *("latency_seconds", "drift", "machine", "version", "created"),
)


def summarize(record: Record) -> Json:
    names, flops = _facts(record.dag_json, record.sizes)
    fields = {name: getattr(record, name) for name in _FIELDS}
    return fields | {"dims": dict(zip(names, record.sizes, strict=True)), "flops": flops}


@lru_cache(maxsize=16384)
def _facts(dag_json: str, sizes: tuple[int, ...]) -> tuple[list[str], int]:
    """Kept apart from the far larger decoded DAGs, so that a lookup seldom has to decode one."""
    dag = decode_dag(dag_json)
    names = [dim.name for dim in dag.dims]
    return names, size_of(dag.flops, dict(zip(names, sizes, strict=True)))


def as_best(record: Record) -> Json:
    return summarize(record) | {"schedule": json.loads(record.schedule_json), "borrowed": False}


def sizes_for(dag: ComputeDAG, dims: Mapping[str, int]) -> tuple[int, ...]:
    names = [dim.name for dim in dag.dims]
    if unknown := [name for name in dims if name not in names]:
        raise InputError(
            f"the workload has no dimension {unknown[0]!r}; {suggest(unknown[0], names)}"
        )
    if missing := [name for name in names if name not in dims]:
        raise InputError(f"dims gives no size for the dimension {missing[0]!r}")
    return tuple(dims[name] for name in names)


def outline(dag: ComputeDAG) -> Json:
    return {
        "inputs": list(map(repr, dag.inputs)),
        "outputs": list(map(repr, dag.outputs)),
        "dims": [dim.name for dim in dag.dims],
        "flops": _plain(dag.flops),
    }


def describe_dag(dag: ComputeDAG) -> Json:
    return outline(dag) | {"text": str(dag), "access": [_access(dag, t) for t in dag.tensors]}


def _access(dag: ComputeDAG, tensor: Tensor) -> Json:
    reads, kind = dag.access.read_from[tensor], "constant" if tensor.constant else "input"
    return {
        "name": dag.names[tensor],
        "dtype": tensor.dtype,
        "shape": list(map(_plain, tensor.shape)),
        "kind": kind if tensor.body is None else "computed",
        **{flag: getattr(dag.access, flag)(tensor) for flag in FLAGS},
        "read_from": {
            dag.names[source]: [list(map(str, indices)) for indices in tuples]
            for source, tuples in reads.items()
        },
        "read_by": [dag.names[reader] for reader in dag.access.read_by[tensor]],
    }


def _plain(extent: Extent) -> int | str:
    return extent if isinstance(extent, int) else str(extent)


def find_best(
    store: Store,
    key: str,
    target: str,
    threads: int | None,
    sizes: Sequence[int] | None,
    nearest: bool,
) -> Json | None:
    """The best record with its loop nest and history; failing that, if asked, a borrowed one."""
    if (record := store.best(key, target, threads, sizes)) is None:
        return _borrow(store, key, target, resolve_threads(threads), sizes) if nearest else None
    try:
        schedule = record.replay()
    except LoopwrightError as error:
        raise InputError(f"the record {record.id} cannot be replayed: {error}") from None
    shown = {"loop_nest": str(schedule), "rules": _rules(record, schedule)}
    return as_best(record) | shown | {"history": _history(store, record)}


def _rules(record: Record, schedule: Schedule) -> str | None:
    from loopwright.scheduler.rules.derivation import explain_rules

    try:
        target = resolve_target(record.target)
    except InputError:
        return None  # the record is for a target that this version does not know
    return explain_rules(schedule, target, record.threads, record.dims_for(schedule.dag))


def _history(store: Store, best: Record) -> list[Json]:
    bests: list[Record] = []
    slot: Json = {"target": best.target, "threads": best.threads, "sizes": best.sizes}
    history = list(store.find(best.workload_key, **slot))
    valid = set(ranked(history))
    for record in history:
        lowest = bests[-1].cost if bests else math.inf
        if record in valid and (record.cost < lowest or record.id == best.id):
            if bests and bests[-1].schedule_json == record.schedule_json:
                bests.pop()  # it was only timed again
            bests.append(record)
    return list(map(summarize, bests[-MAX_HISTORY:]))


def _borrow(
    store: Store, key: str, target_name: str, threads: int, sizes: Sequence[int] | None
) -> Json | None:
    from loopwright.scheduler.rules.space import Space
    from loopwright.scheduler.sizes import default_size
    from loopwright.scheduler.transfer import adapt, nearest_records

    if (dag := store.workload(key)) is None:
        return None
    target = resolve_target(target_name)
    names = [dim.name for dim in dag.dims]
    dims = dict(zip(names, sizes or map(default_size, names), strict=True))
    dag.bind_sizes({}, dims)
    threads = threads_for(target, threads)
    space = Space(dag, target, threads, dims)
    near = nearest_records(dag, dims, target, threads, store.bests(), count=4, close_only=False)
    for record in near:
        for candidate in adapt(space, [record]):
            return {
                "workload_key": key,
                "target": target.name,
                "threads": threads,
                "dims": dims,
                "flops": size_of(dag.flops, dims),
                "latency_seconds": None,  # nobody has timed it here
                "schedule": json.loads(candidate.schedule.to_json()),
                "loop_nest": str(candidate.schedule),
                "borrowed": True,
                "borrowed_from": summarize(record),
            }
    return None
