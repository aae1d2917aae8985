"""Compiling and timing a model or a DAG, in order to explain it."""

import json
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from loopwright.api.schedules import measure
from loopwright.api.specializing import SpecializingModel
from loopwright.compute_dag import ComputeDAG, Extent
from loopwright.compute_dag.evaluate import size_of
from loopwright.compute_dag.serialize import decode_expr
from loopwright.errors import InputError
from loopwright.loop_state import Schedule
from loopwright.lowering.native import NativeFunction
from loopwright.records import Records, open_records
from loopwright.scheduler.dispatch import Dispatcher
from loopwright.scheduler.sizes import Dims, default_size, expand_dims
from loopwright.system.timing_lock import machine_lock
from loopwright.target import Target, resolve_target, resolve_threads, threads_for
from loopwright.target.backend import backend_of
from loopwright.tools.explain.report import Code, Explanation, KernelReport
from loopwright.tools.roofline import Roofline, Work, measure_roofline, work_of
from loopwright.tools.samples import blaming, samples_for
from loopwright.vm.model import KernelTiming, Model
from loopwright.vm.program import KernelEntry

T = TypeVar("T")

_TIMING_SECONDS = 0.5


def explain_model(
    model: Model, title: str, *, dims: Dims = None, inputs: Mapping[str, Any] | None = None
) -> Explanation:
    """One run on `inputs`, or else on made-up inputs of the sizes in `dims`."""
    sample = _only(samples_for(model.inputs, dims, inputs))
    if isinstance(model, SpecializingModel) and inputs is not None:
        model.run(inputs)  # it has no code until then
    seconds = roofline = None
    if backend_of(model.target).why_unrunnable():
        kernels = [_report(entry, None, {}, model) for entry in model.kernels]
    else:
        with machine_lock(), blaming(sample):
            seconds, timings = _profile(model, sample.feeds)
            roofline = _roofline(model.target, model.threads)
        timings.sort(key=lambda timing: -timing.seconds)
        kernels = [_report(t.kernel, t.seconds, t.sizes, model) for t in timings]
    return Explanation(
        title, model.target, model.threads, sample.sizes, seconds, kernels, roofline, model.plan
    )


def _profile(model: Model, feeds: Mapping[str, Any]) -> tuple[float, list[KernelTiming]]:
    """Medians over several runs: of the whole, and of each kernel."""
    model.run(feeds)
    whole: list[float] = []
    runs = []
    while len(whole) < 3 or (sum(whole) < _TIMING_SECONDS and len(whole) < 200):
        start = time.perf_counter()
        model.run(feeds)
        whole.append(time.perf_counter() - start)
        runs.append(model.profile(feeds, repeat=1))
    return statistics.median(whole), [
        same[0]._replace(seconds=statistics.median(timing.seconds for timing in same))
        for same in zip(*runs, strict=True)
    ]


def _report(
    entry: KernelEntry, seconds: float | None, calls: Mapping[tuple[int, ...], int], model: Model
) -> KernelReport:
    """`calls` counts the calls at each combination of the kernel's sizes."""
    count, work = sum(calls.values()), Work()
    if entry.workload_key is None:
        return KernelReport(entry.name, entry.source, count, seconds, work)
    dag = ComputeDAG.from_json(entry.notes["dag"])
    points = [{d.name: size for d, size in zip(dag.dims, at, strict=True)} for at in calls]
    for sizes, times in zip(points, calls.values(), strict=True):
        work = work.plus(work_of(dag, sizes), times)
    variants = [(decode_expr(when), text) for text, when in json.loads(entry.notes["variants"])]
    largest = max(points, key=lambda sizes: size_of(dag.flops, sizes), default=None)
    text = variants[-1][1] if largest is None else _variant_at(variants, largest)
    on_host = isinstance(entry.native, NativeFunction)  # even a GPU's program may have such kernels
    target = (on_host and model.program.host) or model.program.target
    sizes = largest or {dim.name: default_size(dim.name) for dim in dag.dims}
    code = Code(Schedule.from_json(dag, text), target, threads_for(target, model.threads), sizes)
    return KernelReport(entry.name, entry.source, count, seconds, work, code)


def explain_dag(
    dag: ComputeDAG,
    *,
    records: Records = None,
    dims: Dims = None,
    target: str | None = None,
    threads: int | None = None,
) -> Explanation:
    """By default at the largest sizes that are recorded."""
    machine, count = resolve_target(target), resolve_threads(threads)
    with open_records(records) as store:
        if not dims and (best := store.best(dag.workload_key, machine.name, count)):
            dims = best.dims_for(dag)
        sizes = _only(expand_dims(dims, [dim.name for dim in dag.dims]))
        choice = Dispatcher(store, machine, count, sizes).choose(dag)
    schedule = _variant_at([(v.when, v.schedule) for v in choice.variants], sizes)
    seconds = roofline = None
    if not backend_of(machine).why_untimeable():
        (timing,) = measure(dag, [schedule], dims=sizes, target=machine, threads=count)
        seconds = timing.seconds
        with machine_lock():
            roofline = _roofline(machine, count)
    code = Code(schedule, machine, threads_for(machine, count), sizes)
    name, work = dag.names[dag.outputs[0]], work_of(dag, sizes)
    kernel = KernelReport(name, choice.source, 1, seconds, work, code)
    return Explanation(dag.workload_key, machine, count, sizes, seconds, [kernel], roofline)


def _roofline(target: Target, threads: int) -> Roofline | None:
    """The limits that are measured are the CPU's, and say nothing about a GPU."""
    return measure_roofline(threads) if backend_of(target).is_host else None


def _variant_at(variants: Sequence[tuple[Extent, T]], sizes: Mapping[str, int]) -> T:
    return next((found for when, found in variants if size_of(when, sizes)), variants[-1][1])


def _only(combinations: Iterable[T]) -> T:
    first, *others = combinations
    if others:
        raise InputError("explain looks at one run, so give one size for each dimension")
    return first
