"""Exporting, importing and deleting records and plans."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from fastapi import Query, Request
from fastapi.responses import StreamingResponse

from loopwright.errors import InputError
from loopwright.plan import Plan
from loopwright.records import Record
from loopwright.records.schema import parse_sizes
from loopwright.records.store import Imported
from loopwright.service import schemas
from loopwright.service.context import service_of
from loopwright.service.routes import binary, new_router

router = new_router("Records")

LINES = "application/x-ndjson"
LINES_A_CHUNK = 200

Sizes = Annotated[
    str | None,
    Query(pattern=r"^([0-9]{1,19}(,[0-9]{1,19})*)?$", description="By position, as in `16,128`."),
]


@router.get("/v1/records", response_class=StreamingResponse, responses={200: binary(LINES)})
def export_records(
    request: Request,
    workload_key: Annotated[list[str] | None, Query(description="Several with `best`.")] = None,
    target: str | None = None,
    threads: int | None = None,
    sizes: Sizes = None,
    origin: str | None = None,
    limit: Annotated[int | None, Query(ge=0, lt=2**62)] = None,
    best: Annotated[bool, Query(description="Only the best of each target and size.")] = False,
    plans: Annotated[
        bool,
        Query(
            description="With the plans, unless a workload, sizes, a limit or `best` is asked for."
        ),
    ] = True,
) -> StreamingResponse:
    """The records that match every filter, as JSON Lines, in the order in which they came."""
    store = service_of(request).store
    wanted = None if sizes is None else parse_sizes(sizes)
    records: Iterable[Record | Plan]
    if best:
        if origin is not None:
            raise InputError("best=true cannot be combined with origin")
        bests = store.bests(workload_key, target=target, threads=threads)
        records = [record for record in bests if wanted in (None, record.sizes)][:limit]
    elif workload_key is not None and len(workload_key) > 1:
        raise InputError("several workload keys need best=true")
    else:
        key = workload_key[0] if workload_key else None
        records = store.find(
            key, target=target, threads=threads, sizes=wanted, origin=origin, limit=limit
        )
    if plans and not best and (workload_key, sizes, limit) == (None, None, None):
        found = store.plans(target=target, origin=origin)
        records = itertools.chain(records, (p for p in found if threads in (None, p.threads)))
    chunks = _chunks(iter(records))
    first = next(chunks, "")  # before the status is sent, so that an outage is a 503
    return StreamingResponse(itertools.chain([first], chunks), media_type=LINES)


@router.get("/v1/plans")
def list_plans(
    request: Request,
    model: Annotated[str | None, Query(description="The hash that a plan has as `model`.")] = None,
    target: str | None = None,
    origin: str | None = None,
) -> dict[str, list[dict[str, Any]]]:
    """The plans that match every filter, oldest first, as `items`."""
    found = service_of(request).store.plans(model, target=target, origin=origin)
    return {"items": [plan.to_json() for plan in found]}


@router.post(
    "/v1/records", openapi_extra={"requestBody": binary(LINES, "application/octet-stream")}
)
async def import_records(
    request: Request,
    origin: Annotated[str | None, Query(description="By default, a hash of the lines.")] = None,
) -> Imported:
    """Replay and store JSON Lines, all or none. Deleting by the origin undoes it."""
    service = service_of(request)
    async with service.upload(request) as upload:
        imported = await service.handlers.run(
            *("import_records", "importing the records", "compile_seconds"),
            upload=str(upload),
            origin=origin,
        )
    return Imported(**imported)


@router.delete("/v1/records")
def delete_records(
    request: Request,
    origin: str | None = None,
    machine: str | None = None,
    workload_key: str | None = None,
    target: str | None = None,
) -> schemas.Deleted:
    """Delete the records that match every filter; the runners-up become the bests."""
    store = service_of(request).store
    count = store.delete(origin=origin, machine=machine, key=workload_key, target=target)
    return schemas.Deleted(deleted=count)


@router.post("/v1/records/prune")
def prune_records(request: Request, body: schemas.PruneRequest | None = None) -> schemas.Deleted:
    """Keep only the first few records of each workload, target, thread count and size."""
    return schemas.Deleted(deleted=service_of(request).store.prune(body.keep if body else 1))


@router.get("/v1/records/origins")
def list_origins(request: Request) -> schemas.Origins:
    """How many records came from each job, import or tuner."""
    return schemas.Origins(origins=service_of(request).store.origins())


def _chunks(records: Iterator[Record | Plan]) -> Iterator[str]:
    while batch := list(itertools.islice(records, LINES_A_CHUNK)):
        yield "".join(record.to_line() + "\n" for record in batch)
