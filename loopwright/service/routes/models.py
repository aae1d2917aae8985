"""Uploading models and compiling them."""

import re
from pathlib import Path
from typing import Annotated

from fastapi import HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from loopwright.service import schemas
from loopwright.service.context import Service, service_of
from loopwright.service.routes import BYTES, Cursor, Id, PageSize, as_download, binary, new_router
from loopwright.service.scratch import scratch_folder
from loopwright.service.uploads import hash_of

router = new_router("Models")


@router.post(
    "/v1/models", status_code=201, openapi_extra={"requestBody": binary(BYTES, "application/zip")}
)
async def upload_model(
    request: Request,
    response: Response,
    name: Annotated[str | None, Query(pattern=schemas.LABEL, description="For people.")] = None,
) -> schemas.Model:
    """The body is an ONNX file, or a zip of one with its external data. The latest name stays."""
    service = service_of(request)
    async with service.upload(request) as upload:
        digest = await run_in_threadpool(hash_of, upload)
        if await run_in_threadpool(service.models.get, digest) is None:
            found = await service.model_handlers.run(
                "inspect_model", "reading the model", "parse_seconds", upload=str(upload), name=name
            )
            await run_in_threadpool(service.models.add, digest, upload, **found)
        elif name is not None:
            await run_in_threadpool(service.models.amend, digest, name=name)
    model = await run_in_threadpool(find_model, service, digest)
    response.headers["Location"] = f"/v1/models/{model.id}"
    return model


@router.get("/v1/models")
def list_models(request: Request, cursor: Cursor = None, limit: PageSize = 50) -> schemas.ModelPage:
    """The uploaded models."""
    return service_of(request).models.page(cursor, limit)


@router.get("/v1/models/{id}")
def get_model(request: Request, id: Id) -> schemas.Model:
    """A model's inputs, outputs, dimensions and kernels."""
    return find_model(service_of(request), id)


@router.get("/v1/models/{id}/profile")
def get_profile(
    request: Request,
    id: Id,
    job: Annotated[
        str | None, Query(pattern=schemas.NAME, description="By default, the latest.")
    ] = None,
) -> schemas.Profile:
    """Where a model's time goes, and how much faster all of its jobs have made it."""
    service = service_of(request)
    model = find_model(service, id)
    if (profile := service.jobs.profile(id, job)) is None:
        raise HTTPException(404, f"no job has measured {model.name} yet")
    return profile


@router.delete("/v1/models/{id}", status_code=204)
def delete_model(request: Request, id: Id) -> None:
    """Remove a model and its samples. Its jobs and records stay."""
    if not service_of(request).models.delete(id):
        raise _missing(id)


@router.post(
    "/v1/models/{id}/compile", response_class=StreamingResponse, responses={200: binary(BYTES)}
)
async def compile_model(
    request: Request, id: Id, body: schemas.CompileRequest | None = None
) -> StreamingResponse:
    """The `.lwx` executable, built from the best records."""
    service = service_of(request)
    model = await run_in_threadpool(find_model, service, id)
    with scratch_folder() as folder:
        made = await service.model_handlers.run(
            *("compile_model", "compiling the model", "compile_seconds"),
            model=model.model_dump(),
            options={} if body is None else body.model_dump(exclude_defaults=True),
            folder=str(folder),
        )
        stem = re.sub(r"\.(onnx|zip)$", "", model.name, flags=re.IGNORECASE)
        return as_download(Path(made), f"{stem}.lwx")


def find_model(service: Service, model: str) -> schemas.Model:
    if (found := service.models.get(model)) is None:
        raise _missing(model)
    return found


def _missing(model: str) -> HTTPException:
    return HTTPException(404, f"there is no model {model!r}; upload it with POST /v1/models")
