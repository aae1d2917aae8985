"""Makes every operator work on float16 in float32, attributes included, and round once.

The converter, or the standard's function, is given float32 inputs, and its results are rounded
back. So neither needs to know of float16.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from loopwright.compute_dag.expr import dtypes
from loopwright.graph import ir
from loopwright.graph.ir.types import TensorType
from loopwright.graph.ops.elementwise import widened

if TYPE_CHECKING:
    from loopwright.frontend.onnx.node import OnnxNode

#: Each is one graph operator, which rounds once by itself. Casts around them would hide the
#: patterns that the rewrites look for.
_ROUND_ONCE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Reciprocal", "Sqrt", "Exp", "Log", "Erf"}
    | {"Tanh", "Sigmoid", "Relu", "Max", "Min", "Clip", "Dropout", "Softmax", "MatMul", "Einsum"}
    | {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "MaxPool", "TopK", "Shape", "Size"}
)
#: These take the type of a result, or of a division, from an input's.
_READ_THE_TYPE = frozenset(
    {"QuantizeLinear", "DequantizeLinear", "RandomNormalLike", "RandomUniformLike"}
)
#: The schemas of onnxruntime's operators leave the outputs untyped. Those have the type of the
#: first float input, except here, where each has that of the given input, or None for its own.
_OUTPUTS_LIKE: dict[str, tuple[int | None, ...]] = {
    "LayerNormalization": (1, None, None),
    "SimplifiedLayerNormalization": (1, None),
    "SkipLayerNormalization": (0, None, None, 0),
    "SkipSimplifiedLayerNormalization": (0, None, None, 0),
}


def convert_widened(convert: Callable[[OnnxNode], Any], node: OnnxNode) -> Any:
    """`convert(node)`, with float16 inputs widened to float32 and the results rounded back."""
    if "float16" not in map(_float_dtype, node.inputs) or _keeps_float16(node):
        return convert(node)
    inputs = [widened(x) if x is not None and _float_dtype(x) else x for x in node.inputs]
    return _typed_as_declared(node, convert(node.with_inputs(inputs)))


def convert_promoted(convert: Callable[[OnnxNode], Any], node: OnnxNode) -> Any:
    """`convert(node)`, with all float inputs in the widest of their types.

    A schema may let two inputs differ in type, though its function multiplies one by the other.
    """
    kinds = {dtype for dtype in map(_float_dtype, node.inputs) if dtype}
    if len(kinds) < 2:
        return convert(node)
    widest = functools.reduce(dtypes.promote, kinds)
    inputs = [x.astype(widest) if x is not None and _float_dtype(x) else x for x in node.inputs]
    return _typed_as_declared(node, convert(node.with_inputs(inputs)))


def _float_dtype(value: object) -> str | None:
    if isinstance(value, ir.Node) and isinstance(value.type, TensorType):
        return value.dtype if value.dtype in dtypes.FLOATS else None
    return None


def _keeps_float16(node: OnnxNode) -> bool:
    """An operator that can give bool only moves, converts or compares its elements."""
    if node.op_type in _READ_THE_TYPE or (not node.domain and node.op_type in _ROUND_ONCE):
        return True
    return node.schema is None or node.schema.gives_bool


def _typed_as_declared(node: OnnxNode, result: Any) -> list[Any]:
    results: Sequence[Any] = result if isinstance(result, tuple | list) else [result]
    wanted = [_output_dtype(node, place) for place in range(len(results))]
    return [
        value.astype(dtype) if dtype and _float_dtype(value) else value
        for value, dtype in zip(results, wanted, strict=True)
    ]


def _output_dtype(node: OnnxNode, place: int) -> str | None:
    """The float type that an output takes from an input, if it does."""
    assert node.schema is not None
    if node.schema.is_standard:
        sources = node.schema.inputs_typed_like(place)
        if sources:
            sources.append(0)  # it decides where all of those inputs are left out
    elif (listed := _OUTPUTS_LIKE.get(node.op_type)) is not None:
        sources = [source for source in listed[place : place + 1] if source is not None]
    else:
        sources = list(range(len(node.inputs)))
    return next(filter(None, (_float_dtype(node.optional(source)) for source in sources)), None)
