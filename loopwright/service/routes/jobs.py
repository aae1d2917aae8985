"""Submitting, following and cancelling jobs."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Header, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from loopwright.errors import InputError
from loopwright.service import schemas
from loopwright.service.context import Service, service_of
from loopwright.service.database import OUTAGES
from loopwright.service.jobs import ACTIVE
from loopwright.service.routes import Cursor, Id, PageSize, new_router
from loopwright.service.routes.models import find_model
from loopwright.service.scratch import scratch_folder

router = new_router("Jobs")

POLL_SECONDS = 0.25
KEEP_ALIVE_SECONDS = 10.0
EVENT = {"type": "object", "properties": {"data": {"type": "string"}}}

IdempotencyKey = Annotated[str | None, Header(pattern=schemas.LABEL)]


@router.post("/v1/jobs", status_code=202)
async def submit_job(
    request: Request,
    response: Response,
    body: schemas.JobRequest,
    idempotency_key: IdempotencyKey = None,
) -> schemas.JobDetail:
    """Queue a tuning job. Sending one `Idempotency-Key` again gives the same job."""
    service = service_of(request)
    service.limits.check("job_seconds", body.seconds or 0, "the job asks for {} seconds")
    job = await run_in_threadpool(service.jobs.submitted_as, idempotency_key, body)
    if job is None:
        await run_in_threadpool(service.jobs.check_room)
        model = await run_in_threadpool(find_model, service, body.model) if body.model else None
        samples = await run_in_threadpool(_samples_for, service, body)
        handlers = service.model_handlers if model else service.handlers
        with scratch_folder() as folder:
            spec = await handlers.run(
                *("check_job", "checking the job", "parse_seconds"),
                request=dict(body),
                model=model.model_dump() if model else None,
                samples=[sample.model_dump() for sample in samples],
                folder=str(folder),
            )
        job = await run_in_threadpool(service.jobs.submit, body, spec, idempotency_key)
        await run_in_threadpool(service.models.note_kernels, body.model, spec["kernels"])
    response.headers["Location"] = f"/v1/jobs/{job}"
    return await run_in_threadpool(_find, service, job)


def _samples_for(service: Service, body: schemas.JobRequest) -> list[schemas.Sample]:
    stored = {sample.id: sample for sample in service.samples.of(body.model)} if body.model else {}
    chosen = dict.fromkeys(stored if body.samples is None else body.samples)
    if unknown := [sample for sample in chosen if sample not in stored]:
        raise InputError(f"the model has no sample {unknown[0]!r}")
    return [stored[sample] for sample in chosen]


@router.post("/v1/jobs/{id}/continue", status_code=202)
def continue_job(
    request: Request,
    response: Response,
    id: Id,
    body: schemas.Budget | None = None,
    idempotency_key: IdempotencyKey = None,
) -> schemas.JobDetail:
    """Queue a job that goes on from one that has ended. By default it has the same budget."""
    service, budget = service_of(request), body or schemas.Budget.model_validate({})
    service.limits.check("job_seconds", budget.seconds or 0, "the job asks for {} seconds")
    if (sequel := service.jobs.sequel(id, budget)) is None:
        raise _missing(id)
    job = service.jobs.submitted_as(idempotency_key, sequel[0])
    job = job or service.jobs.submit(*sequel, idempotency_key)
    response.headers["Location"] = f"/v1/jobs/{job}"
    return _find(service, job)


@router.get("/v1/jobs")
def list_jobs(
    request: Request,
    state: schemas.State | None = None,
    model: Annotated[str | None, Query(pattern=schemas.NAME, description="Its id.")] = None,
    cursor: Cursor = None,
    limit: PageSize = 50,
) -> schemas.JobPage:
    """Jobs, newest first."""
    return service_of(request).jobs.page(state, model, cursor, limit)


@router.get("/v1/jobs/{id}")
def get_job(request: Request, id: Id) -> schemas.JobDetail:
    """A job, with the progress of each of its kernels."""
    return _find(service_of(request), id)


@router.post("/v1/jobs/{id}/cancel")
def cancel_job(request: Request, id: Id) -> schemas.JobDetail:
    """Stop a job and keep what it has measured. One that has ended stays as it is."""
    service = service_of(request)
    service.jobs.cancel(id)
    return _find(service, id)


@router.get(
    "/v1/jobs/{id}/events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {"schema": EVENT}}}},
)
def follow_job(request: Request, id: Id) -> StreamingResponse:
    """Server-sent events, each with the whole job: now, at every change, and at its end."""
    service = service_of(request)
    return StreamingResponse(
        _events(service, _find(service, id)),
        media_type="text/event-stream",
        headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"},
    )


@router.get("/v1/workers")
def list_workers(request: Request) -> schemas.WorkerPage:
    """The workers that are alive, and the job that each has."""
    return schemas.WorkerPage(items=service_of(request).fleet.workers())


def _find(service: Service, job: str) -> schemas.JobDetail:
    if (found := service.jobs.get(job)) is None:
        raise _missing(job)
    return found


def _missing(job: str) -> HTTPException:
    return HTTPException(404, f"there is no job {job!r}")


async def _events(service: Service, job: schemas.JobDetail) -> AsyncIterator[str]:
    """An event holds the whole state, so a client that reconnects has missed nothing."""
    sent, sent_at = None, time.monotonic()
    while not service.stopping.is_set():
        if job != sent:
            yield f"data: {job.model_dump_json()}\n\n"
            sent, sent_at = job, time.monotonic()
        elif time.monotonic() - sent_at > KEEP_ALIVE_SECONDS:
            yield ": waiting\n\n"
            sent_at = time.monotonic()
        if job.state not in ACTIVE:
            return
        await asyncio.sleep(POLL_SECONDS)
        try:
            job = await run_in_threadpool(_find, service, job.id)
        except OUTAGES:
            continue
