"""Health, metrics, and the pages for people."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from prometheus_client import CONTENT_TYPE_LATEST

from loopwright import __version__
from loopwright.service.context import service_of
from loopwright.service.database import now
from loopwright.tools.workloads import WORKLOADS, parameters_of

router = APIRouter(tags=["Operations"])

PACKAGE = Path(__file__).parent.parent
_PAGES = Environment(
    loader=FileSystemLoader(PACKAGE / "templates"), autoescape=True, undefined=StrictUndefined
)


@router.get("/healthz")
def get_health(request: Request) -> dict[str, str]:
    """200 while the database answers, and 503 otherwise. It needs no token."""
    with service_of(request).database.engine.connect() as connection:
        now(connection)
    return {"status": "ok", "version": __version__}


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(request: Request) -> Response:
    """Prometheus metrics."""
    return Response(request.app.state.metrics.render(), media_type=CONTENT_TYPE_LATEST)


@router.get("/", include_in_schema=False)
def get_dashboard() -> HTMLResponse:
    operators = {op: list(parameters_of(op).items()) for op in WORKLOADS}
    return _page("dashboard.html", operators=operators)


@router.get("/docs", include_in_schema=False)
def get_reference(request: Request) -> HTMLResponse:
    return _page("reference.html", api=request.app.openapi())


def _page(name: str, **values: Any) -> HTMLResponse:
    return HTMLResponse(_PAGES.get_template(name).render(version=__version__, **values))
