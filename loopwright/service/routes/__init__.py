"""The routes, and what their parameters have in common."""

import json
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.routing import APIRoute

from loopwright.errors import InputError, suggest
from loopwright.service.schemas import NAME

Id = Annotated[str, Path(pattern=NAME)]
Cursor = Annotated[str | None, Query(pattern=NAME, description="The `next` of the page before.")]
PageSize = Annotated[int, Query(ge=1, le=500)]


class _StrictRoute(APIRoute):
    """Refuses unknown query parameters: a misspelt filter must not widen a DELETE."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        known = [parameter.alias for parameter in self.dependant.query_params]

        async def check_then_handle(request: Request) -> Response:
            for name in request.query_params:
                if name not in known:
                    raise InputError(f"unknown parameter {name[:80]!r}; {suggest(name, known)}")
            return await handle(request)

        return check_then_handle


def new_router(tag: str) -> APIRouter:
    return APIRouter(tags=[tag], route_class=_StrictRoute)


def as_json(value: Any) -> Response:
    """Skips validation, for speed, and escapes whatever is not ASCII, so any name is safe."""
    return Response(json.dumps(value, separators=(",", ":")), media_type="application/json")


def binary(*media_types: str) -> dict[str, Any]:
    """How OpenAPI describes a body that is not JSON."""
    return {"content": {t: {"schema": {"type": "string", "format": "binary"}} for t in media_types}}
