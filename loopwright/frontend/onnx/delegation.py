"""Lets the converter of one of onnxruntime's operators use the operators of the standard."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnx import helper

from loopwright.frontend.onnx.node import OnnxNode
from loopwright.graph import ir

_OPSET = 19  # fixed, because these operators mean the same whichever opset the model imports


def delegate(node: OnnxNode, op_type: str, *inputs: ir.Node | None, **attributes: Any) -> ir.Node:
    """The first output of a standard operator, checked and converted like a node of the model."""
    given = {f"input{place}": value for place, value in enumerate(inputs) if value is not None}
    names = [f"input{place}" if value is not None else "" for place, value in enumerate(inputs)]
    proto = helper.make_node(op_type, names, ["output"], **attributes)
    graph = helper.make_graph([proto], op_type, [], [helper.make_empty_tensor_value_info("output")])
    label = node.namespace.label or node.proto.name or next(filter(None, node.outputs))
    namespace = replace(node.namespace, opsets={"": _OPSET}, label=label)
    return namespace.run_graph(graph, given)[0]


def attributes_except(node: OnnxNode, *prefixes: str) -> dict[str, Any]:
    """The attributes that the node sets, but for those whose names start with a prefix."""
    values = {name: node.attr(name) for name in node.attributes if not name.startswith(prefixes)}
    return {name: value for name, value in values.items() if value != []}
