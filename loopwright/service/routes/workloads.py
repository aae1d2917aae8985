"""Workloads and their best schedules."""

import asyncio
import json
import re
from typing import Annotated, Any

from fastapi import HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from loopwright.errors import InputError
from loopwright.records import Record
from loopwright.service import schemas
from loopwright.service.context import Service, service_of
from loopwright.service.explaining import as_best, sizes_for, summarize
from loopwright.service.routes import (
    Cursor,
    Id,
    PageSize,
    as_json,
    new_router,
    parse_query,
    query_parameters,
)
from loopwright.target import resolve_target

router = new_router("Workloads")

_SEARCH = "Words, each of which is in a name, key, operator or shape, or a model's or layer's name."
_SIZE = re.compile(r"(.+)[=:]([0-9]{1,18})")


@router.get(
    "/v1/workloads/{key}/best",
    response_model=schemas.Best,
    openapi_extra=query_parameters(schemas.BestQuery),
)
async def get_best(request: Request, key: Id) -> Response:
    """The best schedule of a workload."""
    service, query = service_of(request), parse_query(schemas.BestQuery, request)
    target = service.target if query.target is None else _target_name(query.target)
    threads, dims = query.threads, query.dims
    sizes, best = await asyncio.get_running_loop().run_in_executor(
        service.lookups, _look_up, service, key, target, threads, dims
    )
    if query.nearest if best is None else query.explain:
        slot = {"key": key, "target": target, "threads": threads, "sizes": sizes}
        best = await service.handlers.run(
            "explain_best", "replaying the schedule", "parse_seconds", **slot, nearest=query.nearest
        )
    if best is None:
        at = f" with {threads} threads" * (threads is not None) + f" at {dims}" * bool(dims)
        raise HTTPException(404, f"the workload {key} has no record for {target}{at}")
    return as_json(best)


@router.get("/v1/workloads", response_model=schemas.WorkloadPage)
def list_workloads(
    request: Request,
    search: Annotated[str, Query(max_length=500, description=_SEARCH)] = "",
    sort: Annotated[schemas.Sort, Query(description="A minus sign reverses the order.")] = "key",
    cursor: Cursor = None,
    limit: PageSize = 50,
) -> Response:
    """The workloads that have a record, a job or a model."""
    service = service_of(request)
    keys = service.catalog.search(search, sort, cursor, limit + 1)
    items = _outlines(service, keys[:limit])
    return as_json({"items": items, "next": keys[limit - 1] if len(keys) > limit else None})


@router.get("/v1/workloads/{key}", response_model=schemas.Workload)
async def get_workload(request: Request, key: Id) -> Response:
    """A workload's DAG, its access analysis, and its best record for each target and size."""
    service = service_of(request)
    if not (known := await run_in_threadpool(_outlines, service, [key])):
        raise _missing(key)
    described = await service.handlers.run(
        "describe_workload", "analysing the workload", "parse_seconds", key=key
    )
    return as_json(known[0] | described)


def _look_up(
    service: Service, key: str, target: str, threads: int | None, dims: str | None
) -> tuple[tuple[int, ...] | None, dict[str, Any] | None]:
    sizes = None
    if dims:
        given = _parse_dims(dims)
        if (dag := service.store.workload(key)) is None:
            raise _missing(key)
        sizes = sizes_for(dag, given)
    record = service.store.best(key, target, threads, sizes)
    return sizes, None if record is None else as_best(record)


def _target_name(target: str) -> str:
    """Records may come from a later version, with targets that this one cannot name."""
    try:
        return resolve_target(target).name
    except InputError:
        if re.fullmatch(r"\w+:[\w.+-]+", target):
            return target
        raise


def _parse_dims(text: str) -> dict[str, int]:
    """`m=16,n=3`, or the same as a JSON object."""
    pairs = text.split(",")
    if text.startswith("{"):
        try:
            pairs = [f"{name}={size}" for name, size in json.loads(text).items()]
        except (ValueError, RecursionError):
            pairs = [""]
    found = [match for pair in pairs if (match := _SIZE.fullmatch(pair.strip()))]
    if len(found) < len(pairs):
        raise InputError(
            f"dims gives one size to each dimension, as in m=16,n=3, not {text[:80]!r}"
        )
    return {match[1]: int(match[2]) for match in found}


def _outlines(service: Service, keys: list[str]) -> list[dict[str, Any]]:
    described = service.catalog.describe(keys)
    peaks = service.fleet.core_peaks()
    bests: dict[str, list[dict[str, Any]]] = {key: [] for key in keys}
    for record in service.store.bests(keys):
        bests[record.workload_key].append(_with_peak(record, peaks.get(record.target)))
    return [described[key] | {"bests": bests[key]} for key in keys if key in described]


def _with_peak(record: Record, core_flops: float | None) -> dict[str, Any]:
    summary = summarize(record)
    attainable = (core_flops or 0) * record.threads * (record.latency_seconds or 0)
    return summary | {"peak_share": summary["flops"] / attainable if attainable else None}


def _missing(key: str) -> HTTPException:
    return HTTPException(404, f"there is no workload {key!r}")
