"""From what a user wants tuned to the tuner's tasks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from loopwright.compute_dag import ComputeDAG, Expr
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.errors import InputError, suggest
from loopwright.scheduler.sizes import Dims, defaulted_dims, expand_dims
from loopwright.scheduler.task import Task


class Work(NamedTuple):
    tasks: list[Task]
    dims: list[dict[str, int]]
    defaulted: Mapping[str, int | list[int]]


def work_of(what: Any, dims: Dims, inputs: Any) -> Work:
    if dims is not None and inputs is not None:
        raise InputError("give either dims or inputs: both say which sizes matter")
    return (_of_dag if isinstance(what, ComputeDAG) else _of_model)(what, dims, inputs)


def _of_dag(dag: ComputeDAG, dims: Dims, inputs: Any) -> Work:
    names = [dim.name for dim in dag.dims]
    if inputs is not None:
        dims = [_sizes_shown_by(dag, sample) for sample in _samples(inputs)]
    combinations = expand_dims(dims, names)
    return Work([Task.of(dag, combinations)], combinations, defaulted_dims(dims, names))


def _samples(inputs: Any) -> list[Any]:
    """One sample is a dict by name or a list of arrays; a list of dicts is several."""
    if isinstance(inputs, Mapping):
        return [inputs]
    if isinstance(inputs, np.ndarray):
        return [[inputs]]
    if not isinstance(inputs, list | tuple) or not inputs:
        raise InputError(
            f"inputs takes a dict of arrays or a list of such dicts, not {inputs!r:.80}"
        )
    return list(inputs) if all(isinstance(item, Mapping) for item in inputs) else [inputs]


def _sizes_shown_by(dag: ComputeDAG, sample: Mapping[str, Any] | Sequence[Any]) -> dict[str, int]:
    if isinstance(sample, Mapping):
        named = {dag.names[tensor]: tensor for tensor in dag.inputs}
        if unknown := [name for name in sample if name not in named]:
            raise InputError(f"there is no input {unknown[0]!r}; {suggest(unknown[0], named)}")
        return dag.bind_sizes({named[name]: np.shape(array) for name, array in sample.items()})
    varying = [tensor for tensor in dag.inputs if not tensor.constant]
    tensors = dag.inputs if len(sample) == len(dag.inputs) else varying
    if len(sample) != len(tensors):
        raise InputError(f"the computation takes {len(varying)} inputs, but got {len(sample)}")
    return dag.bind_sizes(dict(zip(tensors, map(np.shape, sample), strict=True)))


def _of_model(model: Any, dims: Dims, inputs: Any) -> Work:
    from loopwright.api.model_tasks import model_tasks

    found = model_tasks(model, dims, inputs)
    streamed = sum(_streamed_bytes(t.dag) * max(use.calls for use in t.uses) for t in found.tasks)
    tasks = [replace(task, footprint=min(task.footprint, streamed)) for task in found.tasks]
    return Work(tasks, found.dims, found.defaulted_dims)


def _streamed_bytes(dag: ComputeDAG) -> int:
    """The constants that one call reads whole; of a table, it looks up only a few rows."""
    loads = [load for body in dag.bodies.values() for load in body.loads()]
    tables = {load.source for load in loads if any(index.reads for index in load.args)}
    return sum(
        math.prod(e for e in tensor.shape if not isinstance(e, Expr)) * ITEM_BYTES[tensor.dtype]
        for tensor in dag.inputs
        if tensor.constant and tensor not in tables
    )
