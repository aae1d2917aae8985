"""A model's kernels, exactly as `lw.compile` makes them, with the sizes at which they run."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from loopwright.api.compiling import count_calls, program_for, require_onnx, weight_bytes
from loopwright.api.exported import import_if_exported
from loopwright.api.plans import plan_pass
from loopwright.api.request import Request
from loopwright.api.tasks import Work
from loopwright.compute_dag import ComputeDAG, Expr
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.errors import InputError
from loopwright.graph import ir
from loopwright.graph.carry import carry_state
from loopwright.graph.estimates import Estimates, named_dims
from loopwright.graph.pipeline import KernelUse, kernels_of, prepare
from loopwright.options import DEFAULT_OPTIONS, Options
from loopwright.plan import Plan
from loopwright.scheduler.model_sizes import scenarios
from loopwright.scheduler.sizes import Dims, default_size
from loopwright.scheduler.task import Task, Use
from loopwright.scheduler.winograd_kernels import winograd_kernels
from loopwright.target import host_target, resolve_threads
from loopwright.vm.interpreter.executor import DebugExecutor
from loopwright.vm.stream import first_arguments

Calls = dict[str, Counter[tuple[int, ...]]]  # of one run: by workload key, then by sizes

#: A loop over a growing tensor calls a kernel at every size; a few of them stand for the rest.
_MAX_SIZES = 4


def model_tasks(
    model: Any,
    dims: Dims = None,
    inputs: Any = None,
    options: Options = DEFAULT_OPTIONS,
    plan: Plan | None = None,
) -> Work:
    """`inputs` are the feeds of one run, or a list of them. The model is then run on them, so that
    sizes and numbers of calls that depend on data are seen too."""
    samples = None if inputs is None else _as_samples(inputs)
    model = import_if_exported(model)
    if not isinstance(model, ir.Module):
        from loopwright.api.specializing import OnnxSource

        model = OnnxSource(require_onnx(model)).module_for(None if options.carry else samples)
    model = carry_state(model, options.carry)
    return module_tasks(model, dims, samples, options, plan)


def module_tasks(
    module: ir.Module,
    dims: Dims,
    samples: Sequence[Mapping[str, Any]] | None,
    options: Options,
    plan: Plan | None,
    choices: tuple[str, ...] = (),
) -> Work:
    prepared = prepare(module, exact=options.exact, last=plan_pass(plan), choices=choices)
    names, uses = named_dims(prepared), kernels_of(prepared)
    if samples is None:
        combinations, defaulted = scenarios(dims, names, prepared, steps=True)
        estimates = [Estimates(prepared, sizes, default_size) for sizes in combinations]
        runs = [
            {u.kernel.dag.workload_key: count_calls(u.calls, e) for u in uses} for e in estimates
        ]
    else:
        combinations, runs = _observe(prepared, samples)
        defaulted = {}
    tasks, safe = [], winograd_kernels(prepared)
    for use in uses:
        seen = [run.get(use.kernel.dag.workload_key, Counter()) for run in runs]
        found = [Use(i, *item) for i, calls in enumerate(seen) for item in _thinned(calls).items()]
        if found:
            dag, name = use.kernel.dag, use.kernel.name
            task = Task(dag, name, tuple(found), 0, dag.workload_key in safe)
            tasks.append(replace(task, layers=tuple(use.layers), dim_names=_dim_names(use)))
    streamed = sum(_streamed_bytes(t.dag) * max(use.calls for use in t.uses) for t in tasks)
    footprint = min(weight_bytes(prepared), streamed)
    tasks = [replace(task, footprint=footprint) for task in tasks]
    return Work(tasks, combinations, defaulted, prepared, samples, module)


def _dim_names(use: KernelUse) -> tuple[str, ...]:
    """A dim keeps its own name where it is an offset, or a size that only a run can tell."""
    names = []
    for place, dim in enumerate(use.kernel.dag.dims):
        sizes = [call[place] for call in use.calls if isinstance(call[place], Expr)]
        known = [text for text in dict.fromkeys(map(str, sizes)) if "?" not in text]
        names.append(" or ".join(known[:3]) or dim.name)
    return tuple(names)


def _streamed_bytes(dag: ComputeDAG) -> int:
    """The bytes of the constants that one call reads whole. Lookup tables are left out."""
    loads = [load for body in dag.bodies.values() for load in body.loads()]
    tables = {load.source for load in loads if any(index.reads for index in load.args)}
    return sum(
        math.prod(e for e in tensor.shape if not isinstance(e, Expr)) * ITEM_BYTES[tensor.dtype]
        for tensor in dag.inputs
        if tensor.constant and tensor not in tables
    )


def _as_samples(inputs: Any) -> list[Mapping[str, Any]]:
    samples = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not samples or not all(isinstance(sample, Mapping) for sample in samples):
        raise InputError("inputs= takes a dict from input names to arrays, or a list of such dicts")
    return samples


def _observe(
    prepared: ir.Module, samples: Sequence[Mapping[str, Any]]
) -> tuple[list[dict[str, int]], list[Calls]]:
    host, threads, names = host_target(), resolve_threads(None), named_dims(prepared)
    program = program_for(prepared, [{}], host, Request(False, (host,), threads))
    executor = DebugExecutor(program, threads)
    combinations, runs = [], []
    for sample in samples:
        values = first_arguments(program, sample)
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
