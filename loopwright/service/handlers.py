"""The API's work on what users send. It runs in a `Sandbox`, never in the API process.

Arguments and results are JSON values. Each function also gets the database's URL and the limits.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from loopwright.api.tuning import on_target, work_of
from loopwright.compute_dag import ComputeDAG
from loopwright.compute_dag.evaluate import size_of
from loopwright.errors import InputError
from loopwright.loop_state import Schedule
from loopwright.options import SEARCH_OPTIONS
from loopwright.records.lines import MAX_LINE_BYTES
from loopwright.records.sql import SqlStore
from loopwright.scheduler.sizes import expand_dims
from loopwright.scheduler.task import Task
from loopwright.service import uploads
from loopwright.service.database import storable
from loopwright.service.sample_files import check_fit, read_sample
from loopwright.service.settings import Limits
from loopwright.target import resolve_target, threads_for
from loopwright.tools.workloads import named_workload

Json = dict[str, Any]

MAX_LAYERS = 256  # of one kernel, by name
MAX_SAMPLE_SIZES = 4  # each size is timed in every trial


@cache
def store_at(database: str) -> SqlStore:
    return SqlStore(database)


def import_records(database: str, limits: Json, upload: str, origin: str | None) -> Json:
    with Path(upload).open("rb") as file:
        _check_dag_sizes(file, Limits(**limits))
        file.seek(0)
        return asdict(store_at(database).import_lines(file, origin))


def _check_dag_sizes(file: BinaryIO, limits: Limits) -> None:
    """The API process decodes stored DAGs, so an import must not bring in one that a job cannot."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), start=1):
        if len(line) > limits.dag_nodes:  # a shorter line cannot hold too many
            try:
                dag = json.loads(line)["dag"]
            except (ValueError, LookupError, TypeError, RecursionError):
                continue  # the import says what is wrong with it
            limits.check("dag_nodes", _count_nodes(dag), f"line {number}: the DAG has {{}} nodes")


def inspect_model(database: str, limits: Json, upload: str, name: str | None) -> Json:
    """The model's `summary`, and its `kernels`."""
    from loopwright.frontend.onnx import signature
    from loopwright.frontend.onnx.source import read_model

    with uploads.unpacked(Path(upload), name or "the upload", Limits(**limits)) as path:
        work = work_of(path, None, None)
        model = read_model(path)
        inputs, outputs = ([port._asdict() for port in ports] for ports in signature(model))
    store_at(database).add_workloads(task.dag for task in work.tasks)
    file = None if path.name == uploads.PLAIN_NAME else path.name
    summary = {
        "name": name or file or storable(str(model.graph.name), 200) or "model",
        "file": file,
        "inputs": inputs,
        "outputs": outputs,
        "dims": list(work.dims[0]),
        "workload_keys": [task.dag.workload_key for task in work.tasks],
    }
    return {"summary": summary, "kernels": list(map(_identity, work.tasks))}


def inspect_sample(database: str, limits: Json, model: Json, upload: str) -> Json:
    from loopwright.api.specializing import OnnxSource
    from loopwright.frontend.onnx import import_model

    bounds = Limits(**limits)
    arrays = read_sample(Path(upload), bounds)
    with uploads.stored_model(store_at(database), model, Path(upload).parent, bounds) as path:
        source = OnnxSource(path)
        defaults = [{"name": p.name, "dtype": p.dtype, "shape": p.shape} for p in source.defaults]
        sizes = check_fit(arrays, model["inputs"], defaults)
        form = source.form(arrays)
        if form.unequal:  # one name has two sizes, and only the graph can tell if that is allowed
            shapes = {name: array.shape for name, array in arrays.items()}
            import_model(source.proto, folder=source.folder, shapes=shapes, **form._asdict())
    return {
        "inputs": [{"name": n, "dtype": a.dtype.name, "shape": a.shape} for n, a in arrays.items()],
        "dims": {name: size for name, size in sizes.items() if name in model["dims"]},
    }


def compile_model(database: str, limits: Json, model: Json, options: Json, folder: str) -> str:
    """Returns the path of the executable, which is in `folder`."""
    from loopwright.api.opening import compile as compile_

    store, executable = store_at(database), Path(folder, "model.lwx")
    with uploads.stored_model(store, model, Path(folder), Limits(**limits)) as path:
        compile_(path, records=store, **options).save(executable)
    return str(executable)


def check_job(
    database: str, limits: Json, request: Json, model: Json | None, samples: list[Json], folder: str
) -> Json:
    """Check a request to the end, so that no job fails later for what could be refused now."""
    bounds, store = Limits(**limits), store_at(database)
    target = resolve_target(request["target"])
    if model is None:
        dag, title = _dag_of(request, bounds)
        work = work_of(dag, request["dims"], None)
        tasks = [replace(task, name=title) for task in work.tasks]
        for schedule in request["initial"]:
            Schedule.from_json(dag, schedule)
    else:
        if request["initial"]:
            raise InputError("'initial' goes with a DAG or a workload, not with a model")
        dims, title = request["dims"] or _sizes_of(samples), model["name"]
        expand_dims(dims, model["dims"])  # a misspelt name is refused without delay
        with uploads.stored_model(store, model, Path(folder), bounds) as path:
            work = work_of(path, dims, None)
        tasks = work.tasks
    tasks = on_target(tasks, target)
    bounds.check("job_kernels", len(tasks), "the model has {} kernels")
    kernels = [_kernel(task, bounds) for task in tasks]
    store.add_workloads(task.dag for task in tasks)
    tuning = {name: request[name] for name in ("initial", "seed", *SEARCH_OPTIONS)}
    return {
        "title": title,
        "target": target.name,
        "threads": threads_for(target, request["threads"]),
        "dims": work.dims,
        "defaulted_dims": dict(work.defaulted_dims),
        "options": {name: request[name] for name in SEARCH_OPTIONS},
        "kernels": kernels,
        "tuning": tuning | {"format": 1, "tasks": [task.to_json() for task in tasks]},
    }


def _sizes_of(samples: list[Json]) -> list[dict[str, int]] | None:
    """A few of the samples' sizes, evenly spread from the smallest to the largest."""
    distinct = {tuple(sample["dims"].items()) for sample in samples}
    ordered = sorted(distinct, key=lambda sizes: (math.prod(n for _, n in sizes), sizes))
    places = np.linspace(0, len(ordered) - 1, min(len(ordered), MAX_SAMPLE_SIZES))
    return [dict(ordered[round(place)]) for place in places] or None


def _dag_of(request: Mapping[str, Any], limits: Limits) -> tuple[ComputeDAG, str]:
    if request["dag"] is not None:
        limits.check("dag_nodes", _count_nodes(request["dag"]), "the DAG has {} nodes")
        dag = ComputeDAG.from_json(request["dag"])
        return dag, ", ".join(map(repr, dag.outputs))
    parameters = dict(request["workload"])
    if not isinstance(op := parameters.pop("op", None), str):
        raise InputError("""a workload names its operator, as in {"op": "matmul", "m": 512, ...}""")
    title = " ".join([op, *(f"{name}={value}" for name, value in parameters.items())])
    return named_workload(op, parameters), title


def _count_nodes(dag: Mapping[str, Any]) -> int:
    """Tensors and the nodes of expressions, counted before anything is decoded."""
    count = 0
    pending: list[Any] = [dag]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            count += "shape" in item
            pending += item.values()
        elif isinstance(item, list) and item:
            count += isinstance(item[0], str)
            pending += item
    return count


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
    return _identity(task) | {"timings": timings}


def _identity(task: Task) -> Json:
    """What people know a kernel by: the model's own names for its layers and dimensions."""
    names = {dim.name: name for dim, name in zip(task.dag.dims, task.dim_names, strict=False)}
    labels = {
        "layers": [storable(layer, 200) for layer in task.layers[:MAX_LAYERS]],
        "dim_names": {dim: storable(name, 200) for dim, name in names.items()},
        "shapes": [list(map(str, tensor.shape)) for tensor in task.dag.inputs if tensor.shape],
    }
    return {"workload_key": task.dag.workload_key, "name": task.name, "labels": labels}


def describe_workload(database: str, limits: Json, key: str) -> Json | None:
    from loopwright.service.explaining import describe_dag

    dag = store_at(database).workload(key)
    return None if dag is None else describe_dag(dag) | {"dag": json.loads(dag.to_json())}


def explain_best(database: str, limits: Json, **query: Any) -> Json | None:
    from loopwright.service.explaining import find_best

    return find_best(store_at(database), **query)
