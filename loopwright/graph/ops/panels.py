"""A float matrix in panels of columns, which a product and a lookup can both read in place.

    panels[column // 32, k, column % 32]

Other weights are packed as each kernel's schedule wants them, which would be a second copy here.
"""

from __future__ import annotations

import numpy as np

from loopwright.compute_dag import Expr, Tensor, compute, reduce_axis
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr import scalar
from loopwright.graph.ir import Node
from loopwright.graph.ops.gathering import _position
from loopwright.graph.ops.storage16 import stored_float
from loopwright.graph.tracing.builder import constant
from loopwright.graph.tracing.operator import Pattern, operator

PANEL = 32


def in_panels(rows: np.ndarray) -> Node:
    """[column, ...] as [panel, ..., column], with zeros after the last column."""
    whole, left = divmod(len(rows), PANEL)
    panels = np.zeros((whole + (left > 0), *rows.shape[1:], PANEL), rows.dtype)
    by_column = np.moveaxis(panels, -1, 1)
    by_column[:whole] = rows[: whole * PANEL].reshape(whole, PANEL, *rows.shape[1:])
    by_column[whole:, :left] = rows[whole * PANEL :]
    panels.flags.writeable = False
    return constant(panels)


@operator(Pattern.HEAVY, fold=False)
def panel_matmul(x: Tensor, panels: Tensor, *, columns: int) -> Tensor:
    """`x @ matrix` in float32. The panels may hold 16 bits, as `in_16_bits` gives them."""

    def total(*at: Expr) -> Expr:
        k, column = reduce_axis(panels.shape[1]), at[-1]
        return fn.sum(x[*at[:-1], k] * stored_float(panels[column // PANEL, k, column % PANEL]), k)

    return compute((*x.shape[:-1], columns), total, "matmul")


@operator(Pattern.INJECTIVE, fold=False)
def panel_rows(indices: Tensor, panels: Tensor, *, columns: int) -> Tensor:
    """The matrix's columns at `indices`, as they are stored: the rows of an embedding table."""

    def element(*at: Expr) -> Expr:
        column = _position(indices[at[:-1]], columns)
        value = panels[column // PANEL, at[-1], column % PANEL]
        return scalar.checked(column, scalar.as_expr(columns), value)  # the padding is no row

    return compute((*indices.shape, panels.shape[1]), element, "take")
