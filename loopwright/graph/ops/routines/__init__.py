"""Operators that loops over tensors cannot express. Each is a script, compiled like any kernel."""

from loopwright.graph.ops.routines.scans import cumprod, cumsum, det
from loopwright.graph.ops.routines.scatter import scatter_elements, scatter_nd, update_slice
from loopwright.graph.ops.routines.selection import compress, non_max_suppression, nonzero
from loopwright.graph.ops.routines.sorting import argsort, sort, top_k, unique

__all__ = [
    "argsort",
    "compress",
    "cumprod",
    "cumsum",
    "det",
    "non_max_suppression",
    "nonzero",
    "scatter_elements",
    "scatter_nd",
    "sort",
    "top_k",
    "unique",
    "update_slice",
]
