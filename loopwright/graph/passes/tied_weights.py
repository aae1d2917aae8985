"""Holds once a float matrix that is both an embedding table and the weights of a product."""

from __future__ import annotations

import numpy as np

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.traversal import functions_of, nodes_in
from loopwright.graph.ops.panels import in_panels, panel_matmul, panel_rows
from loopwright.graph.passes.matching import Matcher
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import array_of

_LEAST = 1 << 18  # elements; a smaller matrix is better packed for its product, and costs little


def share_tied_weights(module: ir.Module) -> ir.Module:
    """Exporters often write the transposed matrix out again, so the two are compared by value."""
    nodes = [n for f in functions_of(module) for n in nodes_in(f.body) if isinstance(n, ir.Apply)]
    products = [(node, rows) for node in nodes if (rows := _rows_of_product(node)) is not None]
    lookups = [node for node in nodes if is_apply(node, "take") and node.attrs["axis"] == 0]
    shared: dict[ir.Apply, tuple[Node, int]] = {}
    for source in dict.fromkeys(lookup.args[0] for lookup in lookups):
        if (table := array_of(source)) is None or table.size < _LEAST:
            continue
        if tied := [product for product, rows in products if _are_equal(rows, table)]:
            tied += [lookup for lookup in lookups if lookup.args[0] is source]
            shared |= dict.fromkeys(tied, (in_panels(table), len(table)))
    return _ReadPanels(module, shared).run() if shared else module


def _rows_of_product(node: ir.Apply) -> np.ndarray | None:
    """Its constant weights, with a row for each column of its result."""
    if not is_apply(node, "matmul", "matmul_16") or node.args[0].dtype != "float32":
        return None
    if (weights := array_of(node.args[1])) is None or weights.ndim != 2:
        return None
    return weights if node.attrs["transpose_b"] else weights.T


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Bit for bit. A few rows at a time keep a transposed comparison in the cache."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    a, b = a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}")
    return all(np.array_equal(a[i : i + 64], b[i : i + 64]) for i in range(0, len(a), 64))


class _ReadPanels(Matcher):
    def __init__(self, module: ir.Module, shared: dict[ir.Apply, tuple[Node, int]]) -> None:
        super().__init__(module)
        self.shared = shared

    def replace(self, old: ir.Apply) -> Node | None:
        if old not in self.shared:
            return None
        panels, columns = self.shared[old]
        read, place = (panel_rows, 1) if is_apply(old, "take") else (panel_matmul, 0)
        result: Node = read(self.new(old.args[place]), panels, columns=columns)
        return result
