"""Errors as application/problem+json (RFC 9457)."""

import json
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy import exc
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from loopwright.errors import LoopwrightError, ResourceError
from loopwright.records.database import explain
from loopwright.service.database import log
from loopwright.service.jobs import ConflictError, QueueFullError
from loopwright.service.sandbox import system_failure
from loopwright.service.settings import LimitError

MEDIA_TYPE = "application/problem+json"

_STATUSES = (
    (ConflictError, 409),
    (QueueFullError, 429),
    (LimitError, 413),
    (ResourceError, 503),
    (LoopwrightError, 422),
)


def problem(
    status: int, detail: str, error: str = "InputError", headers: Mapping[str, str] | None = None
) -> Response:
    """`error` names the exception that a Python client raises for it."""
    body = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": detail,
        "error": error,
    }
    return Response(json.dumps(body), status, headers, MEDIA_TYPE)


def from_error(error: LoopwrightError) -> Response:
    status = next(status for kind, status in _STATUSES if isinstance(error, kind))
    public = (kind for kind in type(error).__mro__ if kind.__module__ == LoopwrightError.__module__)
    headers = {"Retry-After": "5"} if status in (429, 503) else None
    return problem(status, str(error), next(public).__name__, headers)


def install_handlers(app: FastAPI) -> None:
    expected = (LoopwrightError, HTTPException, RequestValidationError, ClientDisconnect)
    for kind in (*expected, exc.SQLAlchemyError, OSError, Exception):
        app.add_exception_handler(kind, _handle)


async def _handle(request: Request, error: Exception) -> Response:
    match error:
        case LoopwrightError():
            return from_error(error)
        case HTTPException():
            return problem(error.status_code, error.detail, headers=error.headers)
        case RequestValidationError():
            return problem(422, _explain(error.errors()))
        case ClientDisconnect():
            return problem(400, "the connection closed before the body was complete")
        case OSError():
            return from_error(system_failure(error.strerror or error))
    if explained := explain(error, "the service"):
        return from_error(explained)
    if isinstance(error, exc.SQLAlchemyError):  # any other is raised again, and logged then
        log.error("a request failed", exc_info=error)
    return problem(500, "a bug in Loopwright; the server's log has the details", "InternalError")


def _explain(failures: Sequence[Any]) -> str:
    parts = []
    for failure in failures[:8]:
        place, *path = failure["loc"]
        name = ".".join(map(str, path))[:120]
        if failure["type"] == "extra_forbidden":
            parts.append(f"unknown field {name!r}")
        else:
            message = failure["msg"].removeprefix("Value error, ")
            parts.append(f"{name or place}: {message[0].lower()}{message[1:]}")
    return "; ".join(parts)
