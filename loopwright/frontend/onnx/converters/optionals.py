"""The operators on optionals."""

from __future__ import annotations

import onnx

from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.optionals import element_of, empty_optional, parts_of
from loopwright.frontend.onnx.registry import converter
from loopwright.frontend.onnx.tagged import OPTIONAL
from loopwright.graph import ir
from loopwright.graph.tracing.builder import constant


@converter("Optional")
def optional(node: OnnxNode) -> ir.Node:
    if node.optional(0) is None:
        return empty_optional(node.attr("type", onnx.TypeProto()))
    return OPTIONAL.wrap(*parts_of(node[0]))


@converter("OptionalHasElement")
def has_element(node: OnnxNode) -> ir.Node:
    return constant(False) if node.optional(0) is None else parts_of(node[0])[0]


@converter("OptionalGetElement")
def get_element(node: OnnxNode) -> ir.Node:
    return element_of(node[0])
