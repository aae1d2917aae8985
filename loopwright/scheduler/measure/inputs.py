"""Made-up inputs on which a kernel does meaningful work."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from loopwright.compute_dag import ComputeDAG, Dim, Expr, Load, Tensor
from loopwright.compute_dag.evaluate import size_of
from loopwright.compute_dag.expr.dtypes import FLOATS, INTEGER_RANGE, ITEM_BYTES
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.runtime import buffers

_PERIOD = 262_139  # large arrays repeat after this many elements; a prime, so no stride divides it


def shape_at(tensor: Tensor, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(size_of(extent, sizes) for extent in tensor.shape)


def bytes_at(tensor: Tensor, sizes: Mapping[str, int]) -> int:
    return math.prod(shape_at(tensor, sizes)) * ITEM_BYTES[tensor.dtype]


def index_checks(dag: ComputeDAG) -> list[Expr]:
    """The run-time checks of the DAG's reads. Where there are none, any data is valid."""
    return [node for body in dag.bodies.values() for node in body.walk() if is_op(node, "checked")]


def random_inputs(
    dag: ComputeDAG, sizes: Mapping[str, int], *, positive: bool = False, zero_indices: bool = False
) -> list[np.ndarray]:
    rng = np.random.default_rng(1)
    limits = _index_limits(dag, sizes)
    terms = max(math.prod(size_of(a.extent, sizes) for a in t.reduce_axes) for t in dag.computed)
    bfloat16, words = _packed_inputs(dag)
    arrays = []
    for tensor in dag.inputs:
        array = buffers.empty(shape_at(tensor, sizes), tensor.dtype)
        count = min(array.size, _PERIOD)
        if tensor in limits:
            block: np.ndarray = rng.integers(1 if zero_indices else limits[tensor], size=count)
        elif tensor in words:
            block = rng.integers(-(2**31), 2**31, count)
        elif tensor.dtype in FLOATS or tensor in bfloat16:
            # Weights are scaled as trained ones are, or a sum would saturate what follows it.
            scale = 2 / math.sqrt(max(terms, 4)) if tensor.constant and tensor.ndim > 1 else 1
            block = rng.uniform(0.25 if positive else -1, 1, count) * scale
            if tensor in bfloat16:
                block = block.astype(np.float32).view(np.uint32) >> 16
        else:
            low, high = INTEGER_RANGE.get(tensor.dtype, (0, 1))
            block = rng.integers(max(low, 1 if positive else -128), min(high, 255) + 1, count)
            if high > 255 and not positive:  # a wide integer is often a mask
                block = np.where(rng.random(count) < 0.5, block % 2, block)
        fill_periodically(array.reshape(-1), block.astype(tensor.dtype))
        arrays.append(array)
    return arrays


def _packed_inputs(dag: ComputeDAG) -> tuple[set[Tensor], set[Tensor]]:
    """The inputs that hold the bits of bfloat16, which small integers would make subnormal, and
    those whose words are taken apart, of which small integers would leave most fields zero."""
    bfloat16: set[Tensor] = set()
    words: set[Tensor] = set()
    for node in (node for body in dag.bodies.values() for node in body.walk()):
        if is_op(node, "bitcast") and node.dtype == "float32":
            bfloat16.update(x.source for x in node.loads() if x.dtype == "uint16")
        elif is_op(node, "shr", "dot_u8_i8"):
            loads = (x for x in node.args[:2] if isinstance(x, Load) and x.dtype == "int32")
            words.update(x.source for x in loads)
    return bfloat16, words


def nearly_flat(array: np.ndarray) -> np.ndarray:
    """Far from zero for its spread, so that a long sum or a variance that loses digits shows."""
    return np.asarray(0.7 + array / 1000, array.dtype)


def sparse_with_holes(array: np.ndarray) -> np.ndarray:
    """Half zeros, with a NaN and an infinity that must reach the outputs that read them, only."""
    flat = np.where(np.abs(array) < 0.5, 0, array).reshape(-1)
    if flat.size:
        flat[flat.size * 5 // 13], flat[flat.size * 6 // 7] = np.nan, np.inf
    return flat.reshape(array.shape)


#: Each turns an ordinary float input into a hard one.
HARD_INPUTS = {"nearly flat": nearly_flat, "sparse, NaN and infinite": sparse_with_holes}


def fill_periodically(flat: np.ndarray, block: np.ndarray) -> None:
    for start in range(0, flat.size, max(block.size, 1)):
        flat[start : start + block.size] = block[: flat.size - start]


def _index_limits(dag: ComputeDAG, sizes: Mapping[str, int]) -> dict[Tensor, int]:
    """For each input from which an index is computed, the shortest axis that it may index."""
    limits: dict[Tensor, int] = {}
    for check in index_checks(dag):
        position, extent = check.args[:2]
        known = not extent.reads and all(type(var) is Dim for var in extent.vars)
        limit = max(size_of(extent, sizes), 1) if known else 1
        for load in position.loads():
            limits[load.source] = min(limits.get(load.source, limit), limit)
    for tensor in reversed(dag.computed):
        for source in tensor.inputs if tensor in limits else ():
            limits[source] = min(limits.get(source, limits[tensor]), limits[tensor])
    return {
        tensor: min(limit, INTEGER_RANGE[tensor.dtype][1])
        for tensor, limit in limits.items()
        if tensor.dtype in INTEGER_RANGE
    }
