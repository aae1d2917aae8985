"""Matrix products."""

from __future__ import annotations

from loopwright.errors import ShapeError
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.ops.movement import swapped
from loopwright.graph.tracing.builder import require


@converter("MatMul")
def matmul(node: OnnxNode) -> ir.Node:
    return node[0] @ node[1]


@converter("Gemm")
def gemm(node: OnnxNode) -> ir.Node:
    a, b, c = node[0], node[1], node.optional(2)
    if b.ndim != 2 or (a.ndim != 2 and node.opset < 29):
        raise ShapeError(f"expected matrices, but got shapes {a.shape} and {b.shape}")
    alpha, beta = node.attr("alpha"), node.attr("beta")
    left = swapped(a) if node.attr("transA") else a
    product: ir.Node = ops.matmul(left, b, transpose_b=bool(node.attr("transB")))
    result = _scaled(product, alpha)
    if c is not None and beta != 0:
        result = result + _scaled(c, beta)
        message = "cannot add C of shape {} to a product of shape {}"
        require(result.ndim == product.ndim, message, c.shape, product.shape)
        for extent, wanted in zip(result.shape, product.shape, strict=True):
            require(extent == wanted, message, c.shape, product.shape)
    return result.astype(a.dtype)


def _scaled(x: ir.Node, factor: float) -> ir.Node:
    if factor == 1:
        return x
    return x * factor if x.dtype.startswith("float") else x.astype("float64") * factor


@converter("Einsum")
def einsum(node: OnnxNode) -> ir.Node:
    return ops.einsum(node.attr("equation"), *node.inputs)
