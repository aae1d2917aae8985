"""Rewrites of a whole graph for speed. Each keeps the meaning, and changes at most the rounding."""

from __future__ import annotations

from collections.abc import Callable

from loopwright.graph.ir import Module
from loopwright.graph.operator import is_apply
from loopwright.graph.rewriter import Rewriter
from loopwright.graph.rewrites.attention import FuseAttention
from loopwright.graph.rewrites.halves import KeepHalvesNarrow, WidenHalves
from loopwright.graph.rewrites.idioms import RecognizeIdioms
from loopwright.graph.rewrites.layout import ChooseLayouts, TransposesToViews
from loopwright.graph.rewrites.quantized import UseIntegerProducts
from loopwright.graph.rewrites.rectifiers import RectifyWhilePadding
from loopwright.graph.rewrites.siblings import MergeSiblings
from loopwright.graph.rewrites.weights import FoldIntoWeights
from loopwright.graph.traversal import functions_of, nodes_in


def _where_found(
    rewriter: type[Rewriter], *names: str, dtype: str = ""
) -> Callable[[Module], Module]:
    """The pass, which skips a module that has none of the operators that it starts from."""

    def rewrite(module: Module) -> Module:
        nodes = (node for function in functions_of(module) for node in nodes_in(function.body))
        found = any(is_apply(n, *names) and (not dtype or n.dtype == dtype) for n in nodes)
        return rewriter(module).run() if found else module

    rewrite.__name__ = rewriter.__name__
    return rewrite


# Patterns are matched first, while operators still stand where the exporter put them.
REWRITES = (
    _where_found(UseIntegerProducts, "dequantize"),
    _where_found(RecognizeIdioms, "divide", "multiply"),
    _where_found(FuseAttention, "softmax"),
    _where_found(KeepHalvesNarrow, "cast", dtype="float16"),
    _where_found(FoldIntoWeights, "matmul", "conv", "conv_transpose"),
    _where_found(RectifyWhilePadding, "conv"),
    _where_found(MergeSiblings, "matmul"),
    _where_found(WidenHalves, "matmul", "conv", "conv_transpose", dtype="float16"),
    _where_found(ChooseLayouts, "transpose", "conv", "conv_transpose"),
    _where_found(TransposesToViews, "transpose"),
)

__all__ = ["REWRITES"]
