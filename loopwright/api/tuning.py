"""`lw.tune`: search for fast schedules, and record what is measured."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from loopwright.api.request import Request
from loopwright.api.schedules import as_schedules, as_seed, require_hardware
from loopwright.api.tasks import Work, dag_tasks
from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError, UnsupportedError
from loopwright.options import DEFAULT_OPTIONS, Options
from loopwright.plan import Plan
from loopwright.records import Records, Store, open_records, service_url
from loopwright.scheduler.search.budget import Budget
from loopwright.scheduler.sizes import Dims
from loopwright.scheduler.task import Progress, Task, TuneResult
from loopwright.target import Target, host_target, resolve_target, resolve_threads
from loopwright.target.backend import backend_of

if TYPE_CHECKING:
    from loopwright.api.model_check import ModelCheck
    from loopwright.loop_state import Schedule

DAG_SECONDS = 10.0
MODEL_SECONDS = 60.0
_CHECKED_SECONDS = 20.0  # with less, compiling a model twice would leave the search too little
_LEAST_SEARCH = 0.25  # of the time, however long planning has taken


def tune(
    what: Any,
    *,
    seconds: float | None = None,
    trials: int | None = None,
    dims: Dims = None,
    inputs: Any = None,
    initial: Schedule | Iterable[Schedule] | None = None,
    records: Records = None,
    target: str | Target | None = None,
    threads: int | None = None,
    seed: int | None = 0,
    winograd: bool = True,
    progress: Progress | None = None,
    tolerance: float | None = None,
    metric: Callable[[list[Any], list[Any]], float] | None = None,
    carry: bool | Mapping[str, str] | None = False,
) -> TuneResult:
    """Tune a ComputeDAG, an ONNX path or ModelProto, or a graph module.

    It starts from what `records` holds, and ends when `seconds` or `trials` are spent, or sooner
    if nothing is left to gain. `dims`, or the sample `inputs`, give the sizes that matter.
    `progress` is called with the result so far. Ctrl-C loses nothing that was measured.

    With a `tolerance`, it first stores a plan: the fastest form for each layer that keeps the error
    on `inputs` within it. `metric(got, want)` measures that error in place of the relative norm.
    """
    if seconds is None and trials is None:
        seconds = DAG_SECONDS if isinstance(what, ComputeDAG) else MODEL_SECONDS
    budget = Budget(seconds, trials)
    options = Options(winograd=winograd, tolerance=tolerance, carry=carry)
    machine, starts, seed = resolve_target(target), as_schedules(initial, "initial"), as_seed(seed)
    if progress is not None and not callable(progress):
        raise InputError(f"progress takes a function of the result so far, not {progress!r}")
    if metric is not None and not options.tolerance:
        raise InputError("metric measures the error that a tolerance limits; pass tolerance= too")
    if machine != host_target() and (url := service_url(records)):
        from loopwright.api.remote import tune_remotely

        if metric is not None:
            raise UnsupportedError("a service cannot run a metric; tune on a machine of the target")
        if inputs is not None and not options.tolerance:  # then only their sizes need to travel
            dims, inputs = work_of(what, dims, inputs, options).dims, None
        return tune_remotely(
            url,
            what,
            seconds=seconds,
            trials=trials,
            dims=dims,
            inputs=inputs,
            initial=starts,
            target=machine.name,
            threads=threads,
            seed=seed,
            options=options,
            progress=progress,
        )
    plan, planning = None, 0.0
    if options.tolerance:
        plan, inputs = _store_plan(what, inputs, options, records, machine, threads, metric, budget)
        inputs, planning = inputs if dims is None else None, budget.elapsed
        budget = Budget(seconds and max(budget.left, _LEAST_SEARCH * seconds), trials)
    require_hardware(machine)
    if not backend_of(machine).is_host:  # there, carrying state changes no kernel
        options = replace(options, carry=False)
    threads = resolve_threads(threads)
    # Importing counts against the budget, and the workers do theirs at the same time.
    from loopwright.scheduler.measure.measurer import Measurer

    with Measurer(machine, threads) as measurer:
        from loopwright.scheduler.tuner import Tuner

        request = Request(False, (machine,), threads, dims, options)
        work = work_of(what, dims, inputs, options, plan)
        with open_records(records, create=True) as store:
            work, notes = _with_graph_choices(work, request, budget, store)
            check = _model_check(work, request, budget)
            work = work._replace(prepared=None, module=None)  # which frees its weights
            tuner = Tuner(
                on_target(work.tasks, machine),
                store,
                machine,
                threads,
                seed=seed,
                initial=starts,
                options=options,
                measurer=measurer,
            )

            def whole(result: TuneResult) -> TuneResult:
                spent = result.seconds + planning
                return replace(_with_sizes(result, work), plan=plan, seconds=spent)

            report = progress and (lambda result: progress(whole(result)))
            result = tuner.spend(budget, progress=report)
            notes += (*result.notes, *(check.run(store) if check else ()))
            seconds = budget.elapsed if check else result.seconds
            return whole(replace(result, notes=notes, seconds=seconds))


def _can_time_whole(work: Work, request: Request, budget: Budget) -> bool:
    is_for_cpu = backend_of(request.targets[0]).is_host
    return bool(work.prepared) and is_for_cpu and _CHECKED_SECONDS <= budget.seconds < math.inf


def _with_graph_choices(
    work: Work, request: Request, budget: Budget, store: Store
) -> tuple[Work, tuple[str, ...]]:
    """The work after the choices across kernels, and a note on any new ones. Stored ones stay as
    they are, since their kernels have been tuned."""
    if (module := work.module) is None or request.options.tolerance:
        return work, ()
    from loopwright.api.graph_choices import choose_rewrites
    from loopwright.api.model_tasks import module_tasks
    from loopwright.api.plans import stored_choices

    request = replace(request, records=store)
    choices, notes = stored_choices(module, request), tuple[str, ...]()
    is_open = not choices and _can_time_whole(work, request, budget)
    if is_open and (plan := choose_rewrites(work, request, budget)):
        store.add_plans([plan])
        choices, notes = plan.choices, (plan.summary(),)
    if choices:
        work = module_tasks(module, request.dims, work.samples, request.options, None, choices)
    return work, notes


def _model_check(work: Work, request: Request, budget: Budget) -> ModelCheck | None:
    """The last step of tuning a model, if there is time for it. Its time comes off the budget."""
    if not _can_time_whole(work, request, budget):
        return None
    from loopwright.api.model_check import ModelCheck

    check = ModelCheck(work, request, budget)
    budget.seconds -= check.seconds
    return check if check.seconds else None


def _store_plan(
    model: Any,
    inputs: Any,
    options: Options,
    records: Records,
    target: Target,
    threads: int | None,
    metric: Any,
    budget: Budget,
) -> tuple[Plan, list[Any]]:
    """The plan, and the samples whose sizes its kernels are to be tuned for."""
    from loopwright.api.accuracy import checked_samples, typical_sizes
    from loopwright.api.planning import make_plan

    with open_records(records, create=True) as store:
        plan = make_plan(
            model, inputs, options, target=target, threads=threads, metric=metric, budget=budget
        )
        store.add_plans([plan])
    if plan.is_exact:
        logging.getLogger("loopwright").warning("%s", plan.summary())
    return plan, typical_sizes(checked_samples(inputs))


def work_of(
    what: Any,
    dims: Dims = None,
    inputs: Any = None,
    options: Options = DEFAULT_OPTIONS,
    plan: Plan | None = None,
) -> Work:
    """The kernels that `tune` would work on. They are the same for every CPU."""
    if dims is not None and inputs is not None:
        raise InputError("give either dims or inputs: both say which sizes matter")
    if isinstance(what, ComputeDAG):
        if options.carry:
            raise InputError("carry= is for models; a ComputeDAG has no state to carry")
        return dag_tasks(what, dims, inputs)
    from loopwright.api.model_tasks import model_tasks

    return model_tasks(what, dims, inputs, options, plan)


def on_target(tasks: list[Task], target: Target) -> list[Task]:
    """The tasks that have code for the target. A model runs its other kernels on the host."""
    why_unsupported = backend_of(target).why_unsupported
    kept = [task for task in tasks if not why_unsupported(task.dag)]
    if tasks and not kept:
        raise UnsupportedError(f"nothing here runs on {target}: {why_unsupported(tasks[0].dag)}")
    return kept


def _with_sizes(result: TuneResult, work: Work) -> TuneResult:
    return replace(result, dims=tuple(work.dims), defaulted_dims=work.defaulted_dims)
