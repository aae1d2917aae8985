"""`lw.build`: from a ComputeDAG to a function on arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError, ScheduleError
from loopwright.loop_state import Schedule
from loopwright.loop_state.choice import Choice, Variant
from loopwright.options import Options
from loopwright.runtime.kernel import Kernel, constant_arrays
from loopwright.scheduler.sizes import Dims, expand_dims
from loopwright.system.forking import postponing_fork
from loopwright.target import Target, resolve_target, resolve_threads
from loopwright.target.backend import backend_of


@postponing_fork
def build(
    dag: ComputeDAG,
    schedule: Schedule | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    records: Any = None,
    dims: Dims | None = None,
    target: str | Target | None = None,
    threads: int | None = None,
    winograd: bool = True,
) -> Kernel:
    """Compile the DAG. The kernel takes the placeholders that are not in `constants`, in order.

    With no `schedule`, it gets the best record, else a borrowed one, else the default;
    `kernel.source` says which. `dims` are the sizes that matter: the kernel takes any others too.
    """
    if not isinstance(dag, ComputeDAG):
        raise InputError(f"build takes a lw.ComputeDAG, not {type(dag).__name__}")
    options = Options(winograd=winograd)
    machine, count = resolve_target(target), resolve_threads(threads)
    if schedule is None:
        from loopwright.records import open_records
        from loopwright.scheduler.dispatch import Dispatcher
        from loopwright.scheduler.rules.winograd_safety import may_use_winograd

        safe = options.winograd and may_use_winograd(dag, constant_arrays(dag, constants))
        options = options.for_kernel(winograd_safe=safe)
        with open_records(records) as store:
            choice = Dispatcher(store, machine, count, dims).choose(dag, options=options)
    else:
        expand_dims(dims, [dim.name for dim in dag.dims])  # only to refuse a misspelt name
        choice = Choice((Variant(_fitted(schedule, dag)),), "given")
    return backend_of(machine).kernel_class(dag, choice, machine, count, constants)


def _fitted(schedule: Schedule, dag: ComputeDAG) -> Schedule:
    if not isinstance(schedule, Schedule):
        raise InputError(f"schedule= takes a lw.Schedule, not {type(schedule).__name__}")
    if schedule.dag is dag:
        return schedule
    if schedule.dag.workload_key != dag.workload_key:
        raise ScheduleError(f"the schedule was made for {schedule.dag!r}, not for {dag!r}")
    return Schedule.from_json(dag, schedule.to_json())
