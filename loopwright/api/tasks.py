"""The tuner's task for a ComputeDAG, at the sizes that `dims` or sample inputs give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError, suggest
from loopwright.scheduler.sizes import Dims, defaulted_dims, expand_dims
from loopwright.scheduler.task import Task

if TYPE_CHECKING:
    from loopwright.graph import ir


class Work(NamedTuple):
    tasks: list[Task]
    dims: list[dict[str, int]]  # the named sizes of each scenario
    defaulted_dims: Mapping[str, int | list[int]]
    prepared: ir.Module | None = None  # the model that calls the tasks' kernels
    samples: Sequence[Mapping[str, Any]] | None = None
    module: ir.Module | None = None  # as it was before the rewrites


def dag_tasks(dag: ComputeDAG, dims: Dims, inputs: Any) -> Work:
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
