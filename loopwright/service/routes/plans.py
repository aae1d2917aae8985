"""A model's plans: what each tolerance gains."""

from typing import Annotated

from fastapi import Query, Request
from fastapi.concurrency import run_in_threadpool

from loopwright.plan import Plan, current, fastest
from loopwright.service import schemas
from loopwright.service.context import Service, service_of
from loopwright.service.routes import Id, new_router
from loopwright.service.routes.models import find_model
from loopwright.service.scratch import scratch_folder
from loopwright.target import resolve_target, resolve_threads

router = new_router("Models")

_AS_IN_COMPILE = "As in a request to compile, whose plan is then given as `chosen`."


@router.get("/v1/models/{id}/plans")
async def list_model_plans(
    request: Request,
    id: Id,
    tolerance: Annotated[
        float | None, Query(ge=0, allow_inf_nan=False, description=_AS_IN_COMPILE)
    ] = None,
    target: Annotated[str | None, Query(pattern=schemas.LABEL, description="Likewise.")] = None,
    threads: Annotated[schemas.Threads | None, Query(description="Likewise.")] = None,
) -> schemas.PlanPage:
    """The model's plans from the least tolerance up, less those that later ones have replaced."""
    service = service_of(request)
    key = await _plan_key(service, await run_in_threadpool(find_model, service, id))
    plans = current(await run_in_threadpool(service.store.plans, key))
    chosen = fastest(plans, tolerance or 0, resolve_target(target).name, resolve_threads(threads))
    items = [_describe(plan) for plan in sorted(plans, key=lambda plan: plan.tolerance)]
    return schemas.PlanPage(items=items, chosen=chosen.id if chosen and tolerance else None)


async def _plan_key(service: Service, model: schemas.Model) -> str:
    """A model that version 0.1.0 stored has none until it is first needed."""
    if model.plan_key is not None:
        return model.plan_key
    with scratch_folder() as folder:
        key: str = await service.model_handlers.run(
            *("plan_key", "reading the model", "parse_seconds"),
            model=model.model_dump(),
            folder=str(folder),
        )
    await run_in_threadpool(service.models.amend, model.id, plan_key=key)
    return key


def _describe(plan: Plan) -> schemas.Plan:
    points = [point._asdict() for point in plan.points]
    return schemas.Plan.model_validate(plan.to_json() | {"id": plan.id, "points": points})
