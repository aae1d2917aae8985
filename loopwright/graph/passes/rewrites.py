"""Rewrites of a whole graph for speed. Each keeps the meaning, and changes at most the rounding."""

from __future__ import annotations

from collections.abc import Callable, Collection

from loopwright.graph.ir import Module
from loopwright.graph.ir.traversal import functions_of, nodes_in
from loopwright.graph.passes.attention import FuseAttention, UseOnlineSoftmax
from loopwright.graph.passes.cached_attention import AttendInPlace
from loopwright.graph.passes.dequantized_weights import KeepWeightsNarrow
from loopwright.graph.passes.fuse_relu_into_pad import FuseReluIntoPad
from loopwright.graph.passes.idioms import RecognizeIdioms
from loopwright.graph.passes.int8_activations import UseInt8Activations
from loopwright.graph.passes.layout import ChooseLayouts, TransposesToViews
from loopwright.graph.passes.quantized import UseIntegerProducts
from loopwright.graph.passes.rewriter import Rewriter
from loopwright.graph.passes.siblings import MergeSiblings
from loopwright.graph.passes.weights import FoldIntoWeights
from loopwright.graph.passes.widen_float16 import WidenFloat16Inputs, WidenFloat16Late
from loopwright.graph.tracing.base_operator import is_apply


def _has(module: Module, *names: str, dtype: str = "") -> bool:
    nodes = (node for function in functions_of(module) for node in nodes_in(function.body))
    return any(is_apply(n, *names) and (not dtype or n.dtype == dtype) for n in nodes)


def _where_found(
    rewriter: type[Rewriter], *names: str, dtype: str = ""
) -> Callable[[Module], Module]:
    """The pass, which skips a module that has none of the operators that it starts from."""

    def rewrite(module: Module) -> Module:
        return rewriter(module).run() if _has(module, *names, dtype=dtype) else module

    rewrite.__name__ = rewriter.__name__
    return rewrite


# Patterns are matched first, while operators still stand where the exporter put them.
REWRITES = (
    _where_found(UseIntegerProducts, "dequantize"),
    _where_found(KeepWeightsNarrow, "dequantize"),
    _where_found(RecognizeIdioms, "divide", "multiply"),
    _where_found(FuseAttention, "softmax"),
    _where_found(AttendInPlace, "append_in_place"),
    _where_found(WidenFloat16Late, "cast", dtype="float16"),
    _where_found(FoldIntoWeights, "matmul", "conv", "conv_transpose"),
    _where_found(FuseReluIntoPad, "conv"),
    _where_found(MergeSiblings, "matmul", "block_matmul"),
    _where_found(WidenFloat16Inputs, "matmul", "conv", "conv_transpose", dtype="float16"),
    _where_found(ChooseLayouts, "transpose", "conv", "conv_transpose"),
    _where_found(TransposesToViews, "transpose"),
)

#: These lose accuracy, but only where the model's file permits it. They follow the others.
PERMITTED_NARROWING = (_where_found(UseInt8Activations, "block_matmul"),)

UNFUSED_ATTENTION, ONLINE_SOFTMAX = "unfused_attention", "online_softmax"
#: The choices that a plan may make, by their names in it: the rewrite that each leaves out (or
#: adds, for the last), and the operators that it concerns.
_CHOICES: dict[str, tuple[type[Rewriter], *tuple[str, ...]]] = {
    "separate_siblings": (MergeSiblings, "matmul", "block_matmul"),
    "channels_first": (ChooseLayouts, "conv", "conv_transpose"),
    "separate_relu": (FuseReluIntoPad, "conv"),
    UNFUSED_ATTENTION: (FuseAttention, "softmax"),
    ONLINE_SOFTMAX: (UseOnlineSoftmax, "softmax", "attention"),
}


def possible_choices(module: Module) -> list[str]:
    """The names of those that may change this module."""
    return [name for name, (_, *operators) in _CHOICES.items() if _has(module, *operators)]


def rewrites(choices: Collection[str]) -> list[Callable[[Module], Module]]:
    """In order. A choice that this version does not know changes nothing."""
    omitted = {_CHOICES[name][0].__name__ for name in choices if name in _CHOICES}
    added = [_where_found(UseOnlineSoftmax, "attention")] * (ONLINE_SOFTMAX in choices)
    return [rewrite for rewrite in REWRITES if rewrite.__name__ not in omitted] + added
