"""The HTTP application."""

from typing import Any

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from loopwright import __version__
from loopwright.service import problems, schemas
from loopwright.service.context import Service
from loopwright.service.guard import Guard
from loopwright.service.metrics import Metrics
from loopwright.service.routes import jobs, models, plans, records, samples, site, workloads
from loopwright.service.settings import Tokens


def create_app(service: Service, tokens: Tokens) -> FastAPI:
    app = FastAPI(
        title="Loopwright",
        summary="Tune tensor computations and ONNX models, and compile from the records.",
        version=__version__,
        docs_url=None,  # FastAPI's own pages load their scripts from other hosts
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    app.state.metrics = Metrics(service)
    for module in (
        workloads,
        jobs,
        models,
        samples,
        plans,
        records,
        site,
    ):  # the busiest is matched first
        app.include_router(module.router)
    app.mount("/static", StaticFiles(directory=site.PACKAGE / "static"))
    problems.install_handlers(app)
    app.add_middleware(Guard, tokens=tokens, limits=service.limits, metrics=app.state.metrics)
    _describe_errors(app.openapi())
    return app


def _describe_errors(document: dict[str, Any]) -> None:
    """Replace the error format that FastAPI assumes by ours, and declare the token."""
    components = document["components"]
    for name in ("HTTPValidationError", "ValidationError"):
        del components["schemas"][name]
    components["schemas"]["Problem"] = schemas.Problem.model_json_schema()
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}, {}]
    content = {problems.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["4XX"] = {"description": "Refused", "content": content}
            operation["responses"]["503"] = {"description": "No database", "content": content}
