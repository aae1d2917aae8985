"""The routes, and what their parameters have in common."""

import json
import pathlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Annotated, Any, BinaryIO, TypeVar
from urllib.parse import quote

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from loopwright.errors import InputError, suggest
from loopwright.service.schemas import NAME

M = TypeVar("M", bound=BaseModel)

BYTES = "application/octet-stream"

Id = Annotated[str, Path(pattern=NAME)]
Cursor = Annotated[str | None, Query(pattern=NAME, description="The `next` of the page before.")]
PageSize = Annotated[int, Query(ge=1, le=500)]


class _StrictRoute(APIRoute):
    """Refuses unknown query parameters: a misspelt filter must not widen a DELETE."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        known = [parameter.alias for parameter in self.dependant.query_params]
        known += [each["name"] for each in (self.openapi_extra or {}).get("parameters", ())]

        async def check_then_handle(request: Request) -> Response:
            for name in request.query_params:
                if name not in known:
                    raise InputError(f"unknown parameter {name[:80]!r}; {suggest(name, known)}")
            return await handle(request)

        return check_then_handle


def new_router(tag: str) -> APIRouter:
    return APIRouter(tags=[tag], route_class=_StrictRoute)


def parse_query(model: type[M], request: Request) -> M:
    """For a busy route: FastAPI spends more on reading five parameters than a lookup takes."""
    try:
        return model.model_validate(dict(request.query_params))
    except ValidationError as error:
        failures = [{**each, "loc": ("query", *each["loc"])} for each in error.errors()]
        raise RequestValidationError(failures) from None


def query_parameters(model: type[BaseModel]) -> dict[str, Any]:
    """How OpenAPI describes what `parse_query` reads."""
    return {
        "parameters": [
            {"name": name, "in": "query", "schema": schema, "description": schema["description"]}
            for name, schema in model.model_json_schema()["properties"].items()
        ]
    }


def as_json(value: Any) -> Response:
    """Skips validation, for speed, and escapes whatever is not ASCII, so any name is safe."""
    return Response(json.dumps(value, separators=(",", ":")), media_type="application/json")


def as_download(path: pathlib.Path, name: str) -> StreamingResponse:
    """The open file outlives its folder, so nothing is left behind if the client goes away."""
    quoted = quote(name, safe="")
    form = f'filename="{name}"' if quoted == name else f"filename*=utf-8''{quoted}"
    headers = {
        "Content-Length": str(path.stat().st_size),
        "Content-Disposition": f"attachment; {form}",
        "Cache-Control": "no-store",
    }
    return StreamingResponse(_chunks(path.open("rb")), 200, headers, BYTES)


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from iter(lambda: file.read(1 << 20), b"")


def binary(*media_types: str) -> dict[str, Any]:
    """How OpenAPI describes a body that is not JSON."""
    return {"content": {t: {"schema": {"type": "string", "format": "binary"}} for t in media_types}}
