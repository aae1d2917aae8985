"""The least time in which any machine could run a kernel, so that impossible claims are refused.

The bound must never refuse a real timing. It counts only work that no schedule can avoid, at
rates several times those of the fastest hardware.
"""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from loopwright.compute_dag import Axis, ComputeDAG, Expr, Load, Op, Reduce, Tensor
from loopwright.compute_dag.evaluate import size_of
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.errors import InputError
from loopwright.records.record import Record, decode_dag


class _Rates(NamedTuple):
    terms_per_second: float  # of reductions
    bytes_per_second: float  # of outputs


_CORE = _Rates(4e12, 2e12)  # two 64-byte dot products a cycle at 6 GHz are 8e11 terms a second
_GPU = _Rates(1e16, 1e14)
_CYCLE_SECONDS = 1e-10


def check_possible(record: Record) -> None:
    """Raise if the record claims a time that its target cannot reach."""
    if record.latency_seconds is None:
        return
    terms, written = _least_work(record.dag_json, record.sizes)
    rates, units = (_GPU, 1) if record.target.startswith("cuda:") else (_CORE, record.threads)
    busy = max(terms / rates.terms_per_second, written / rates.bytes_per_second)
    if record.latency_seconds < (least := max(busy / units, _CYCLE_SECONDS)):
        raise InputError(
            f"it claims {record.latency_seconds:.3g} s, which is past the limits of "
            f"{record.target}: this work takes at least {least:.3g} s on any such machine"
        )


@lru_cache(maxsize=1024)
def _least_work(dag_json: str, sizes: tuple[int, ...]) -> tuple[int, int]:
    """The terms that must be reduced, and the bytes that must be written."""
    dag = decode_dag(dag_json)
    named = {dim.name: size for dim, size in zip(dag.dims, sizes, strict=True)}
    written = sum(
        ITEM_BYTES[tensor.dtype] * _points(tensor.axes, named)
        for tensor in dag.outputs
        if tensor.body is not None
    )
    varying = _varying(dag)
    terms = [_terms(tensor, named) for tensor in _needed_whole(dag, named) if tensor in varying]
    # Only the largest reduction counts, since equal ones might be computed once.
    return min(max(terms, default=0), 2**256), min(written, 2**256)


def _points(axes: tuple[Axis, ...], sizes: Mapping[str, int]) -> int:
    return math.prod(max(size_of(axis.extent, sizes), 0) for axis in axes)


def _terms(tensor: Tensor, sizes: Mapping[str, int]) -> int:
    """An axis that no load depends on repeats work, which a compiler may do once."""
    assert tensor.body is not None
    axes = tensor.axes + tensor.reduce_axes
    if not tensor.reduce_axes or not _points(axes, sizes):
        return 0
    counts = [0]
    for reduction in (node for node in _unconditional(tensor.body) if isinstance(node, Reduce)):
        loads = [node for node in _unconditional(reduction) if isinstance(node, Load)]
        used = tuple(axis for axis in axes if any(axis in load.vars for load in loads))
        counts.append(_points(used, sizes))
    return max(counts)


def _varying(dag: ComputeDAG) -> set[Tensor]:
    """The tensors that cannot be computed ahead of time, from constants."""
    found = {tensor for tensor in dag.inputs if not tensor.constant}
    for tensor in dag.computed:
        if not found.isdisjoint(dag.access.read_from[tensor]):
            found.add(tensor)
    return found


def _needed_whole(dag: ComputeDAG, sizes: Mapping[str, int]) -> set[Tensor]:
    """The computed tensors of which every element surely reaches an output."""
    found = {tensor for tensor in dag.outputs if tensor.body is not None}
    for reader in reversed(dag.computed):
        axes = reader.axes + reader.reduce_axes
        if reader not in found or reader.body is None or not _points(axes, sizes):
            continue
        for load in _unconditional(reader.body):
            if not isinstance(load, Load) or not isinstance(source := load.source, Tensor):
                continue
            by = {at for at in load.args if isinstance(at, Axis)}
            if source.body is not None and _points(tuple(by), sizes) == _points(source.axes, sizes):
                found.add(source)
    return found


def _unconditional(expr: Expr) -> Iterator[Expr]:
    """The nodes that are evaluated whatever any condition says."""
    pending, seen = [expr], set()
    while pending:
        if id(node := pending.pop()) not in seen:
            seen.add(id(node))
            yield node
            if not (isinstance(node, Op) and node.op == "where"):
                pending += node.args
