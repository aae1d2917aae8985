"""A model's kernels, exactly as `lw.compile` makes them, with the sizes at which they run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loopwright.api.compiling import count_calls, program_for, require_onnx, weight_bytes
from loopwright.api.request import Request
from loopwright.errors import InputError
from loopwright.graph import ir
from loopwright.graph.estimates import Estimates, named_dims
from loopwright.graph.pipeline import kernels_of, prepare
from loopwright.scheduler.model_sizes import scenarios
from loopwright.scheduler.sizes import Dims, default_size
from loopwright.scheduler.task import Task, Use
from loopwright.scheduler.winograd_kernels import winograd_kernels
from loopwright.target import host_target, resolve_threads
from loopwright.vm.boundary import checked_inputs
from loopwright.vm.interpreter.executor import DebugExecutor

Calls = dict[str, Counter[tuple[int, ...]]]  # of one run: by workload key, then by sizes

#: A loop over a growing tensor calls a kernel at every size; a few of them stand for the rest.
_MAX_SIZES = 4


@dataclass(frozen=True)
class ModelTasks:
    tasks: list[Task]
    dims: list[dict[str, int]]  # the named sizes of each scenario
    defaulted_dims: Mapping[str, int | list[int]]


def model_tasks(
    model: Any, dims: Dims = None, inputs: Any = None, threads: int | None = None
) -> ModelTasks:
    """`inputs` are the feeds of one run, or a list of them. The model is then run on them, so that
    sizes and numbers of calls that depend on data are seen too."""
    if dims is not None and inputs is not None:
        raise InputError("give either dims= or inputs=, not both")
    samples = None if inputs is None else _as_samples(inputs)
    if not isinstance(model, ir.Module):
        from loopwright.api.specializing import import_for

        model = import_for(require_onnx(model), samples)
    prepared = prepare(model)
    names, uses = named_dims(prepared), kernels_of(prepared)
    if samples is None:
        combinations, defaulted = scenarios(dims, names, prepared, steps=True)
        estimates = [Estimates(prepared, sizes, default_size) for sizes in combinations]
        runs = [
            {u.kernel.dag.workload_key: count_calls(u.calls, e) for u in uses} for e in estimates
        ]
    else:
        combinations, runs = _observe(prepared, samples, resolve_threads(threads))
        defaulted = {}
    tasks, footprint, safe = [], weight_bytes(prepared), winograd_kernels(prepared)
    for use in uses:
        seen = [run.get(use.kernel.dag.workload_key, Counter()) for run in runs]
        found = [Use(i, *item) for i, calls in enumerate(seen) for item in _thinned(calls).items()]
        if found:
            dag, name = use.kernel.dag, use.kernel.name
            tasks.append(Task(dag, name, tuple(found), footprint, dag.workload_key in safe))
    return ModelTasks(tasks, combinations, defaulted)


def _as_samples(inputs: Any) -> list[Mapping[str, Any]]:
    samples = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not samples or not all(isinstance(sample, Mapping) for sample in samples):
        raise InputError("inputs= takes a dict from input names to arrays, or a list of such dicts")
    return samples


def _observe(
    prepared: ir.Module, samples: Sequence[Mapping[str, Any]], threads: int
) -> tuple[list[dict[str, int]], list[Calls]]:
    host, names = host_target(), named_dims(prepared)
    program = program_for(prepared, [{}], host, Request(False, (host,), threads))
    executor = DebugExecutor(program, threads)
    combinations, runs = [], []
    for sample in samples:
        values = checked_inputs(program, sample)
        executor.calls = Counter()
        executor.run(values)
        run: Calls = defaultdict(Counter)
        for (kernel, sizes), count in executor.calls.items():
            run[program.kernels[kernel].workload_key or ""][sizes] += count
        runs.append(run)
        shapes = [
            zip(p.shape, v.shape, strict=True)
            for p, v in zip(program.inputs, values, strict=True)
            if p.shape
        ]
        combinations.append({str(e): size for shape in shapes for e, size in shape if e in names})
    return combinations, runs


def _thinned(calls: Counter[tuple[int, ...]]) -> dict[tuple[int, ...], int]:
    """At most _MAX_SIZES of the sizes; each takes the calls of the smaller ones next to it."""
    ordered = sorted(calls, key=lambda sizes: (sum(sizes), sizes))
    step = max(-(-len(ordered) // _MAX_SIZES), 1)
    groups = [ordered[start : start + step] for start in range(0, len(ordered), step)]
    return {group[-1]: sum(calls[sizes] for sizes in group) for group in groups}
