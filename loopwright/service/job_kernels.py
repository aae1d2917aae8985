"""A job's kernels as JSON: what its tuners read, and what people see."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from loopwright.api.tasks import Work
from loopwright.api.tuning import on_target
from loopwright.compute_dag.evaluate import size_of
from loopwright.options import Options
from loopwright.records.sql import SqlStore
from loopwright.scheduler.task import Task
from loopwright.service.database import storable
from loopwright.service.settings import Limits
from loopwright.target import Target
from loopwright.target.backend import backend_of

Json = dict[str, Any]

#: The options that decide a model's kernels, so a compile must repeat them to get what was tuned.
JOB_OPTIONS = ("winograd", "tolerance", "carry")
MAX_LAYERS = 256  # of one kernel, by name


def options_for(request: Mapping[str, Any], target: Target) -> Options:
    """On a GPU, carrying state changes no kernel."""
    carry = backend_of(target).is_host and request["carry"]
    return Options(winograd=request["winograd"], tolerance=request["tolerance"], carry=carry)


def describe_work(work: Work, target: Target, store: SqlStore, limits: Limits) -> Json:
    """Also makes the kernels known to the store."""
    tasks = on_target(work.tasks, target)
    limits.check("job_kernels", len(tasks), "the model has {} kernels")
    kernels = [_kernel(task, limits) for task in tasks]
    store.add_workloads(task.dag for task in tasks)
    return {
        "dims": work.dims,
        "defaulted_dims": dict(work.defaulted_dims),
        "kernels": kernels,
        "tasks": [task.to_json() for task in tasks],
    }


def _kernel(task: Task, limits: Limits) -> Json:
    timings = []
    for sizes in task.points:
        dims = task.named(sizes)
        task.dag.bind_sizes({}, dims)
        needed = sum(
            np.dtype(tensor.dtype).itemsize * math.prod(size_of(n, dims) for n in tensor.shape)
            for tensor in task.dag.tensors
        )
        limits.check("tensor_bytes", needed, f"the tensors of {task.name} take {{}} bytes")
        scenarios = [(use.scenario, use.calls) for use in task.uses if use.sizes == sizes]
        weight = max(calls for _, calls in scenarios)
        timings.append(
            {"dims": dims, "scenarios": scenarios, "weight": weight, "flops": task.flops(sizes)}
        )
    return identity(task) | {"timings": timings}


def identity(task: Task) -> Json:
    """What people know a kernel by: the model's own names for its layers and dimensions."""
    names = {dim.name: name for dim, name in zip(task.dag.dims, task.dim_names, strict=False)}
    labels = {
        "layers": [storable(layer, 200) for layer in task.layers[:MAX_LAYERS]],
        "dim_names": {dim: storable(name, 200) for dim, name in names.items()},
        "shapes": [list(map(str, tensor.shape)) for tensor in task.dag.inputs if tensor.shape],
    }
    return {"workload_key": task.dag.workload_key, "name": task.name, "labels": labels}
