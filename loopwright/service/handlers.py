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

from loopwright.api.plans import require_cpu
from loopwright.api.tuning import work_of
from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError
from loopwright.graph.carry import usual_pairs
from loopwright.loop_state import Schedule
from loopwright.options import SEARCH_OPTIONS, Options
from loopwright.records.lines import MAX_LINE_BYTES
from loopwright.records.sql import SqlStore
from loopwright.scheduler.sizes import expand_dims
from loopwright.service import uploads
from loopwright.service.database import storable
from loopwright.service.job_kernels import JOB_OPTIONS, describe_work, identity, options_for
from loopwright.service.sample_files import check_fit, read_sample
from loopwright.service.settings import Limits
from loopwright.target import Target, resolve_target, threads_for
from loopwright.tools.workloads import named_workload

Json = dict[str, Any]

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
    from loopwright.api.planning import model_key
    from loopwright.frontend.onnx import signature
    from loopwright.frontend.onnx.source import read_model

    with uploads.unpacked(Path(upload), name or "the upload", Limits(**limits)) as path:
        work = work_of(path, None, None)
        key, model = model_key(path), read_model(path)
        inputs, outputs = ([port._asdict() for port in ports] for ports in signature(model))
    store_at(database).add_workloads(task.dag for task in work.tasks)
    file = None if path.name == uploads.PLAIN_NAME else path.name
    summary = {
        "name": name or file or storable(str(model.graph.name), 200) or "model",
        "file": file,
        "plan_key": key,
        "inputs": inputs,
        "outputs": outputs,
        "dims": list(work.dims[0]),
        "workload_keys": [task.dag.workload_key for task in work.tasks],
    }
    return {"summary": summary, "kernels": list(map(identity, work.tasks))}


def inspect_sample(
    database: str, limits: Json, model: Json, upload: str, carried: list[str]
) -> Json:
    from loopwright.api.specializing import OnnxSource
    from loopwright.frontend.onnx import import_model

    bounds = Limits(**limits)
    arrays = read_sample(Path(upload), bounds)
    with uploads.stored_model(store_at(database), model, Path(upload).parent, bounds) as path:
        source = OnnxSource(path)
        defaults = [{"name": p.name, "dtype": p.dtype, "shape": p.shape} for p in source.defaults]
        optional = {*carried, *_usually_carried(model), *(port.name for port in source.defaults)}
        sizes = check_fit(arrays, [*model["inputs"], *defaults], optional)
        form = source.form(arrays)
        if form.unequal:  # one name has two sizes, and only the graph can tell if that is allowed
            shapes = {name: array.shape for name, array in arrays.items()}
            import_model(source.proto, folder=source.folder, shapes=shapes, **form._asdict())
    return {
        "inputs": [{"name": n, "dtype": a.dtype.name, "shape": a.shape} for n, a in arrays.items()],
        "dims": {name: size for name, size in sizes.items() if name in model["dims"]},
    }


def plan_key(database: str, limits: Json, model: Json, folder: str) -> str:
    from loopwright.api.planning import model_key

    with uploads.stored_model(store_at(database), model, Path(folder), Limits(**limits)) as path:
        return model_key(path)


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
    options, preparation = options_for(request, target), None
    kept = {name: request[name] for name in JOB_OPTIONS}
    if model is None:
        dag, title = _dag_of(request, bounds)
        work = work_of(dag, request["dims"], None)
        work = work._replace(tasks=[replace(task, name=title) for task in work.tasks])
        for schedule in request["initial"]:
            Schedule.from_json(dag, schedule)
    else:
        if request["initial"]:
            raise InputError("'initial' goes with a DAG or a workload, not with a model")
        title, dims = model["name"], request["dims"] or None
        expand_dims(dims, model["dims"])  # a misspelt name is refused without delay
        if options.tolerance:
            _require_plannable(model, samples, target)
        if options.tolerance or (samples and not dims):
            _require_whole(model, samples, options)
            preparation = {"model": model["id"], "target": target.name, "options": kept}
            preparation |= {"samples": [sample["id"] for sample in samples], "dims": dims}
        # Until a worker has run the samples, the job shows the exact kernels at their shapes.
        with uploads.stored_model(store, model, Path(folder), bounds) as path:
            work = work_of(path, dims or _sizes_of(samples), None, options)
    described = describe_work(work, target, store, bounds)
    tuning = {name: request[name] for name in ("initial", "seed", *SEARCH_OPTIONS)}
    tuning |= {"format": 1, "tasks": described.pop("tasks")}
    return described | {
        "title": title,
        "target": target.name,
        "threads": threads_for(target, request["threads"]),
        "options": kept,
        "preparation": preparation,
        "tuning": tuning,
    }


def _require_plannable(model: Json, samples: list[Json], target: Target) -> None:
    require_cpu(target)
    if len(samples) < 2:
        raise InputError(
            "tuning with a tolerance needs at least two different samples of real inputs, one to "
            f"choose with and one to check with, but the job has {len(samples)}; upload them with "
            f"the form, or with POST /v1/models/{model['id']}/samples"
        )


def _require_whole(model: Json, samples: list[Json], options: Options) -> None:
    """A sample may leave out only the inputs that this job carries."""
    carried = _usually_carried(model) if options.carry is True else dict(options.carry or ())
    needed = [port["name"] for port in model["inputs"] if port["name"] not in carried]
    for sample in samples:
        fed = {port["name"] for port in sample["inputs"]}
        if missing := [name for name in needed if name not in fed]:
            raise InputError(
                f"the sample {sample['id'][:12]} lacks the input {missing[0]!r}, and the job does "
                "not carry that; give 'carry', or choose other samples"
            )


def _usually_carried(model: Json) -> dict[str, str]:
    inputs, outputs = ([port["name"] for port in model[side]] for side in ("inputs", "outputs"))
    return dict(usual_pairs(inputs, outputs))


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


def describe_workload(database: str, limits: Json, key: str) -> Json | None:
    from loopwright.service.explaining import describe_dag

    dag = store_at(database).workload(key)
    return None if dag is None else describe_dag(dag) | {"dag": json.loads(dag.to_json())}


def explain_best(database: str, limits: Json, **query: Any) -> Json | None:
    from loopwright.service.explaining import find_best

    return find_best(store_at(database), **query)
