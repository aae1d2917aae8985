"""Random operators. Each node counts its runs in a state of the model, and hashes the count."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from loopwright.compute_dag import Extent
from loopwright.errors import ShapeError
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.frontend.onnx.tensors import dtype_of
from loopwright.graph import ir, ops
from loopwright.graph.ops.elementwise import widened
from loopwright.graph.ops.numerics import accumulator
from loopwright.graph.ops.random import random
from loopwright.graph.tracing.control import assign, fetch, state


def _draw(node: OnnxNode, shape: Sequence[Extent], dtype: str, normal: bool = False) -> ir.Node:
    seed = node.attr("seed")
    identity = node.outputs[0] if seed is None else repr(seed)
    runs = state(np.uint64(0), name="random")
    key = fetch(runs)
    assign(runs, key + 1)
    stream = zlib.crc32(identity.encode(errors="replace"))
    numbers: ir.Node = random(key, shape=shape, dtype=dtype, normal=normal, stream=stream)
    return numbers


@converter("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random_tensor(node: OnnxNode) -> ir.Node:
    shape = node.shape(0) if node.op_type.endswith("Like") else node.attr("shape") or ()
    dtype = dtype_of(code) if (code := node.attr("dtype")) else node.dtype(0)
    if "Normal" in node.op_type:
        scale, mean = float(node.attr("scale")), float(node.attr("mean"))
        return (_draw(node, shape, accumulator(dtype), normal=True) * scale + mean).astype(dtype)
    low, high = float(node.attr("low")), float(node.attr("high"))
    return (widened(_draw(node, shape, dtype)) * (high - low) + low).astype(dtype)


@converter("Bernoulli")
def bernoulli(node: OnnxNode) -> ir.Node:
    chances = node[0].astype("float64" if node.dtype(0) == "float64" else "float32")
    dtype = dtype_of(code) if (code := node.attr("dtype")) else node.dtype(0)
    return (_draw(node, chances.shape, chances.dtype) < chances).astype(dtype)


@converter("Multinomial")
def multinomial(node: OnnxNode) -> ir.Node:
    """The largest logit, after Gumbel noise is added, follows the softmax of the logits."""
    if node.rank(0) != 2:
        raise ShapeError(f"expected logits of shape [batch, classes], not {node.shape(0)}")
    batch, classes = node.shape(0)
    uniform = _draw(node, (batch, node.attr("sample_size"), classes), "float64")
    noisy = ops.expand_dims(node[0], 1).astype("float64") - ops.log(-ops.log(uniform))
    return ops.argmax(noisy, -1).astype(dtype_of(node.attr("dtype")))
