"""Looking elements up in a fixed table."""

from __future__ import annotations

import numpy as np

from loopwright.compute_dag import Tensor
from loopwright.graph.ir import Node
from loopwright.graph.ops.routines.defining import routine
from loopwright.graph.ops.routines.ordering import less
from loopwright.graph.tracing.builder import constant
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.graph.tracing.values import as_node
from loopwright.lowering import ir
from loopwright.script import Array, parallel

_CHUNK = 1024  # elements that one thread looks up at a time


def _lookup_script(x: Array, keys: Array, values: Array, out: Array) -> None:
    """The keys are sorted, and the value after theirs is the default."""
    for chunk in parallel((x.size + _CHUNK - 1) // _CHUNK):
        for i in range(chunk * _CHUNK, min(chunk * _CHUNK + _CHUNK, x.size)):
            low, high = 0, keys.size
            while low < high:
                middle = (low + high) // 2
                if less(keys[middle], x.flat[i]):
                    low = middle + 1
                else:
                    high = middle
            if low < keys.size and less(x.flat[i], keys[low]):
                low = keys.size
            out.flat[i] = values[low]


@operator(Pattern.OPAQUE, name="lookup")
def _lookup(x: Tensor, keys: Tensor, values: Tensor) -> ir.Function:
    return routine(_lookup_script, [x, keys, values], [(values.dtype, x.shape)])


def lookup(x: Node, keys: np.ndarray, values: np.ndarray, default: float | np.generic) -> Node:
    """For each element, the value of the last key that equals it, or else the default.

    NaN equals NaN here. The keys have the dtype of `x`.
    """
    distinct, places = np.unique(keys[::-1], return_index=True)
    table = np.append(values[::-1][places], np.array(default, values.dtype))
    return as_node(_lookup(x, constant(distinct), constant(table)))
