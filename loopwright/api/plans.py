"""Finding the stored plan that `lw.compile` follows."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np

from loopwright.api.model_cache import Dependencies, WatchedStore
from loopwright.api.request import Request
from loopwright.errors import InputError, UnsupportedError
from loopwright.graph import ir
from loopwright.graph.ir.traversal import functions_of, nodes_in, used_in
from loopwright.graph.passes.rewrites import possible_choices
from loopwright.graph.passes.sites import with_forms
from loopwright.graph.pipeline import Pass
from loopwright.plan import Plan, current, fastest
from loopwright.records import Store, open_records
from loopwright.target import Target
from loopwright.target.backend import backend_of


def module_key(module: ir.Module) -> str:
    """A hash of the graph and its weights."""
    digest = hashlib.sha256(str(module).encode(errors="replace"))
    bodies = [function.body for function in functions_of(module)]
    constants = dict.fromkeys(n for b in bodies for n in used_in(b) if isinstance(n, ir.Constant))
    states = dict.fromkeys(n.state for b in bodies for n in nodes_in(b) if isinstance(n, ir.Fetch))
    for array in (*(node.array for node in constants), *(state.initial for state in states)):
        digest.update(np.ascontiguousarray(array).reshape(-1).view("uint8").data)
    return digest.hexdigest()[:32]


def graph_key(module: ir.Module) -> str:
    """A hash of the graph alone, since the time of a choice that loses nothing needs no more."""
    return hashlib.sha256(f"graph\n{module}".encode(errors="replace")).hexdigest()[:32]


def stored_choices(
    module: ir.Module, request: Request, dependencies: Dependencies | None = None
) -> tuple[str, ...]:
    """The choices across kernels that tuning found to be faster, on this target and thread count.

    Several targets share one graph, for which the first decides.
    """
    if request.records is False or request.options.tolerance or not possible_choices(module):
        return ()
    with open_records(request.records) as store:
        asked = cast(Store, WatchedStore(store, dependencies)) if dependencies else store
        plans = current(asked.plans(graph_key(module)))
    where = request.targets[0].name, request.threads
    return next((plan.choices for plan in plans if (plan.target, plan.threads) == where), ())


def with_stored_plan(
    request: Request, key: Callable[[], str], dependencies: Dependencies | None = None
) -> Request:
    """The request with its plan, if it has a tolerance. `key` gives the hash of the model."""
    if not (tolerance := request.options.tolerance) or request.plan is not None:
        return request
    if request.options.opt_level != 2:
        raise InputError("a plan's sites are those of the rewritten graph; leave opt_level at 2")
    target = max(request.targets, key=lambda each: backend_of(each).is_host)
    require_cpu(target)
    with open_records(request.records) as store:
        asked = cast(Store, WatchedStore(store, dependencies)) if dependencies else store
        plans = asked.plans(key())
    if (plan := fastest(plans, tolerance, target.name, request.threads)) is None:
        least = min((other.tolerance for other in plans), default=None)
        raise InputError(
            f"the records ({store.location}) have no plan for this model with a tolerance of "
            f"{tolerance:g} or less{'' if least is None else f'; the least is {least:g}'}. "
            f"Make one with lw.tune(model, inputs=samples, tolerance={tolerance:g}), or with "
            f"`loopwright tune MODEL --inputs a.npz --inputs b.npz --tolerance {tolerance:g}`"
        )
    return request.following(plan)


def require_cpu(target: Target) -> None:
    if not backend_of(target).is_host:
        raise UnsupportedError(f"the narrow forms are for CPUs; leave tolerance out for {target}")


def plan_pass(plan: Plan | None) -> Pass | None:
    """The pass that gives each site its form, and leaves the plan with the module."""
    if plan is None:
        return None

    def follow_plan(module: ir.Module) -> ir.Module:
        return replace(
            with_forms(module, plan.sites), attributes={**module.attributes, "plan": plan.to_json()}
        )

    return follow_plan
