"""Tensors of strings. Each distinct string gets a code, so programs move and compare numbers.

The model's own strings are numbered here. vm/interface.py numbers those of a call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import TensorProto

from loopwright.errors import InputError, UnsupportedError
from loopwright.frontend.onnx.tagged import STRINGS, codes_of, tag_of
from loopwright.graph import ir
from loopwright.graph.tracing.builder import constant
from loopwright.graph.tracing.values import as_node

if TYPE_CHECKING:
    from loopwright.frontend.onnx.node import OnnxNode

#: These give strings that they were given.
_MOVE = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
    | {"Concat", "Split", "Slice", "Gather", "GatherElements", "GatherND", "Compress", "Where"}
    | {"ReverseSequence", "ArrayFeatureExtractor", "SequenceConstruct", "SequenceAt"}
    | {"SequenceInsert", "SequenceErase", "SplitToSequence", "ConcatFromSequence"}
)
#: These give the same numbers for the codes as for the strings.
_INSPECT = frozenset({"Shape", "Size", "Equal", "SequenceLength"})
#: Their converters take strings as they are.
_AWARE = frozenset(
    {"Loop", "Optional", "OptionalHasElement", "OptionalGetElement"}
    | {"LabelEncoder", "CategoryMapper", "OneHotEncoder"}
)


class Vocabulary:
    """The strings of one model, in the order of their codes."""

    def __init__(self) -> None:
        self.codes: dict[str, int] = {}

    def encode(self, texts: Iterable[str]) -> np.ndarray:
        return np.array([self.codes.setdefault(text, len(self.codes)) for text in texts], np.int64)

    def constant(self, tensor: TensorProto) -> ir.Node:
        return STRINGS.wrap(constant(self.read(tensor)))

    def read(self, tensor: TensorProto) -> np.ndarray:
        codes = self.encode(text.decode(errors="replace") for text in tensor.string_data)
        if min(tensor.dims, default=0) < 0 or codes.size != np.prod(tensor.dims, dtype=object):
            raise InputError(f"tensor {tensor.name!r} does not hold string{list(tensor.dims)}")
        return codes.reshape(tuple(tensor.dims))


def convert_with_strings(convert: Callable[[OnnxNode], Any], node: OnnxNode) -> Any:
    """`convert(node)`, on the codes of any strings among the inputs."""
    if node.op_type == "Constant" and (made := _constant(node)) is not None:
        return made
    if STRINGS not in map(tag_of, node.inputs) or node.op_type in _AWARE:
        return convert(node)
    if node.op_type == "Cast" and node.attr("to") == TensorProto.STRING:
        return node[0]
    if node.schema is None or node.op_type not in _MOVE | _INSPECT:
        raise UnsupportedError(f"{node.op_type} is not supported for strings")
    formals = node.schema.native.inputs
    for place, value in enumerate(node.inputs):
        takes_strings = any(
            "string" in text for text in formals[min(place, len(formals) - 1)].types
        )
        if value is None or takes_strings == (tag_of(value) is STRINGS):
            continue
        if not (takes_strings and getattr(value.type, "fields", None) == ()):  # an empty sequence
            raise InputError(f"input {place} {'must' if takes_strings else 'cannot'} hold strings")
    result = convert(node.with_inputs([x if x is None else codes_of(x) for x in node.inputs]))
    if node.op_type in _INSPECT:
        return result
    results = result if isinstance(result, tuple | list) else [result]
    return [STRINGS.wrap(as_node(value)) for value in results]


def _constant(node: OnnxNode) -> ir.Node | None:
    vocabulary, names = node.namespace.model.strings, list(node.attributes)
    if names == ["value"] and node.attributes["value"].t.data_type == TensorProto.STRING:
        return vocabulary.constant(node.attributes["value"].t)
    if names in (["value_string"], ["value_strings"]):
        texts = np.array(node.attr(names[0]), object)
        return STRINGS.wrap(constant(vocabulary.encode(texts.flat).reshape(texts.shape)))
    return None
