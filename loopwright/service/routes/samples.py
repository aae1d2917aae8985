"""A model's sample inputs. They are users' data, so even reading needs the read-write token."""

from typing import Annotated

from fastapi import HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from loopwright.service import schemas, uploads
from loopwright.service.context import service_of
from loopwright.service.routes import BYTES, Id, as_download, binary, new_router
from loopwright.service.routes.models import find_model
from loopwright.service.scratch import scratch_folder

router = new_router("Samples")

_CARRIED = "An input that the sample may leave out, as it may those that `carry: true` finds."


@router.post(
    "/v1/models/{id}/samples", status_code=201, openapi_extra={"requestBody": binary(BYTES)}
)
async def upload_sample(
    request: Request,
    response: Response,
    id: Id,
    carried: Annotated[list[str] | None, Query(description=_CARRIED)] = None,
) -> schemas.Sample:
    """The body is an `.npz` file with the inputs of one run, by name."""
    service = service_of(request)
    model = await run_in_threadpool(find_model, service, id)
    async with service.upload(request, "sample_bytes") as upload:
        summary = await service.model_handlers.run(
            *("inspect_sample", "reading the sample", "parse_seconds"),
            model=model.model_dump(),
            upload=str(upload),
            carried=carried or [],
        )
        digest = await run_in_threadpool(uploads.hash_of, upload)
        sample = await run_in_threadpool(service.samples.add, id, digest, upload, summary)
    response.headers["Location"] = f"/v1/models/{id}/samples/{sample.id}"
    return sample


@router.get("/v1/models/{id}/samples")
def list_samples(request: Request, id: Id) -> schemas.SamplePage:
    """The model's samples, oldest first."""
    service = service_of(request)
    return schemas.SamplePage(items=service.samples.of(find_model(service, id).id))


@router.delete("/v1/models/{id}/samples", status_code=204)
def delete_samples(request: Request, id: Id) -> None:
    """Remove all of the model's samples. Its plans stay."""
    service = service_of(request)
    service.samples.delete(find_model(service, id).id)


@router.get(
    "/v1/models/{id}/samples/{sample}",
    response_class=StreamingResponse,
    responses={200: binary(BYTES)},
)
def get_sample(request: Request, id: Id, sample: Id) -> StreamingResponse:
    """The `.npz` file, as it was uploaded."""
    service = service_of(request)
    if sample not in [each.id for each in service.samples.of(id)]:
        raise _missing(sample)
    with scratch_folder() as folder:
        uploads.fetch_sample(service.store, id, sample, folder / "sample")
        return as_download(folder / "sample", f"{sample[:12]}.npz")


@router.delete("/v1/models/{id}/samples/{sample}", status_code=204)
def delete_sample(request: Request, id: Id, sample: Id) -> None:
    """Remove one sample."""
    if not service_of(request).samples.delete(id, sample):
        raise _missing(sample)


def _missing(sample: str) -> HTTPException:
    return HTTPException(404, f"the model has no sample {sample!r}")
