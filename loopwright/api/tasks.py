"""From what a user wants tuned to the tuner's tasks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from loopwright.compute_dag import ComputeDAG, Expr
from loopwright.compute_dag.dtypes import ITEM_BYTES
from loopwright.errors import InputError, suggest
from loopwright.scheduler.sizes import Dims, defaulted_dims, expand_dims
from loopwright.scheduler.task import Task, Use

if TYPE_CHECKING:
    from loopwright.graph.pipeline import KernelUse

Calls = Counter[tuple[int, ...]]  # how often one run calls a kernel at each of its sizes

_MAX_SIZES = 4  # of one kernel in one run; a loop may call it at hundreds


class Work(NamedTuple):
    tasks: list[Task]
    dims: list[dict[str, int]]
    defaulted: dict[str, int]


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
    raise NotImplementedError


def _tasks(kernels: Sequence[KernelUse], runs: Sequence[Mapping[str, Calls]]) -> list[Task]:
    footprint = sum(_streamed_bytes(use.kernel.dag) * len(use.calls) for use in kernels)
    tasks = []
    for kernel in (use.kernel for use in kernels):
        uses = [
            Use(scenario, sizes, calls)
            for scenario, run in enumerate(runs)
            for sizes, calls in _thinned(run.get(kernel.dag.workload_key, Counter())).items()
        ]
        if uses:
            tasks.append(Task(kernel.dag, kernel.name, tuple(uses), footprint))
    return tasks


def _thinned(calls: Calls) -> Calls:
    """A few sizes from the smallest to the largest, each standing for those next to it."""
    ordered = sorted(calls, key=math.prod)
    if len(ordered) <= _MAX_SIZES:
        return calls
    thinned: Calls = Counter()
    for rank, sizes in enumerate(ordered):
        step = round(rank * (_MAX_SIZES - 1) / (len(ordered) - 1))
        thinned[ordered[step * (len(ordered) - 1) // (_MAX_SIZES - 1)]] += calls[sizes]
    return thinned


def _streamed_bytes(dag: ComputeDAG) -> int:
    """The constants that one call reads whole; of a table, it looks up only a few rows."""
    loads = [load for body in dag.bodies.values() for load in body.loads()]
    tables = {load.source for load in loads if any(index.reads for index in load.args)}
    return sum(
        math.prod(e for e in tensor.shape if not isinstance(e, Expr)) * ITEM_BYTES[tensor.dtype]
        for tensor in dag.inputs
        if tensor.constant and tensor not in tables
    )
