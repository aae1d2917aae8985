"""Matrix products, attention and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from loopwright.compute_dag.expr import index
from loopwright.errors import UnsupportedError
from loopwright.frontend.torch.converters.elementwise import scaled
from loopwright.frontend.torch.registry import Call, as_dtype, converter
from loopwright.graph import ir, ops
from loopwright.graph.ir import Node
from loopwright.graph.ops.elementwise import widened
from loopwright.graph.ops.layers import along, group_norm
from loopwright.graph.passes.attention import shared_heads
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import shape_now
from loopwright.graph.tracing.values import view


def _unflattened(x: Node, kept: int) -> Node:
    """`x` before PyTorch merged all but its last `kept` axes for `mm` or `bmm`.

    The passes find attention, and products that share an input, in the original shapes.
    """
    if is_apply(x, "view") and (source := x.args[0]).ndim > x.ndim:
        return source if shape_now(source)[-kept:] == shape_now(x)[-kept:] else x
    return x


def _product(a: Node, b: Node) -> Node:
    flipped = isinstance(b, ir.Apply) and is_apply(b, "transpose") and b.ndim == 2
    product: Node = ops.matmul(widened(a), b.args[0] if flipped else b, transpose_b=flipped)
    return product


def _plus(call: Call, product: Node, bias: Node, beta: Any, alpha: Any) -> Node:
    """With a `beta` of zero the bias is not read, so its NaNs do not spread."""
    result = scaled(call, product, alpha)
    unread = isinstance(beta, int | float) and beta == 0
    return result if unread else result + scaled(call, bias, beta)


@converter("mm mv dot")
def mm(call: Call, a: Node, b: Node) -> Node:
    return view(as_dtype(_product(_unflattened(a, 1), b), call.dtype), call.shape)


@converter("addmm")
def addmm(call: Call, bias: Node, a: Node, b: Node, beta: Any, alpha: Any) -> Node:
    product = _product(_unflattened(a, 1) if bias.ndim < 2 else a, b)
    return view(as_dtype(_plus(call, product, bias, beta, alpha), call.dtype), call.shape)


@converter("bmm")
def bmm(call: Call, a: Node, b: Node) -> Node:
    left, right = _unflattened(a, 2), _unflattened(b, 2)
    same_batch = shape_now(left)[:-2] == shape_now(right)[:-2]
    return view(left @ right if same_batch else a @ b, call.shape)


@converter("baddbmm")
def baddbmm(call: Call, bias: Node, a: Node, b: Node, beta: Any, alpha: Any) -> Node:
    return _plus(call, _product(a, b), bias, beta, alpha)


@converter("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    dropout: float,
    causal: bool,
    mask: Node | None,
    scale: Any,
) -> tuple[Node, None]:
    heads, shared = shape_now(query)[-3], shape_now(key)[-3]
    if dropout:
        raise UnsupportedError("its dropout is random")
    if heads != shared and not (isinstance(heads, int) and isinstance(shared, int)):
        raise UnsupportedError("heads are shared, and their number is not fixed")
    steps: list[str] = []
    operands: list[Node] = []
    if isinstance(scale, Node):
        steps, operands, scale = ["multiply"], [call.operand(scale)], 1.0
    if mask is not None:
        steps, operands = [*steps, "add"], [*operands, mask]
    if causal:
        rows, keys = ops.arange(shape_now(query)[-2]), ops.arange(shape_now(key)[-2])
        earlier, hidden = ops.expand_dims(rows, 1) >= keys, call.operand(-math.inf)
        steps, operands = [*steps, "keep"], [*operands, earlier, hidden]
        mask = None if mask is None else ops.where(earlier, mask, hidden)
    if mask is not None:  # a row that is masked throughout gives zeros
        operands.append(ops.all(ops.equal(mask, -math.inf), -1, keepdims=True))
    group = 1 if heads == shared else heads // shared
    if group == 1:
        key, value, group = shared_heads(key, value)
    result = ops.attention(
        query,
        key,
        value,
        *operands,
        scale=scale,
        steps=steps,
        blank_rows=mask is not None,
        group=group,
    )
    return result, None


@converter("native_layer_norm")
def layer_norm(
    call: Call, x: Node, shape: Sequence[Any], scale: Any, bias: Any, epsilon: float
) -> tuple[Node, None, None]:
    return ops.layer_norm(x, scale, bias, tuple(range(-len(shape), 0)), epsilon), None, None


@converter("native_group_norm")
def grouped_norm(call: Call, x: Node, scale: Any, bias: Any, *rest: Any) -> tuple[Node, None, None]:
    *_, groups, epsilon = rest
    return _by_channel(group_norm(widened(x), groups, epsilon), scale, bias), None, None


def _by_channel(x: Node, scale: Node | None, bias: Node | None) -> Node:
    x = x if scale is None else x * along(scale, x)
    return x if bias is None else x + along(bias, x)


@converter("_native_batch_norm_legit_no_training")
def batch_norm(
    call: Call, x: Node, scale: Any, bias: Any, mean: Node, variance: Node, _: Any, epsilon: float
) -> tuple[Node, None, None]:
    scale = ops.ones(mean.shape, mean.dtype) if scale is None else scale
    bias = ops.zeros(mean.shape, mean.dtype) if bias is None else bias
    return ops.batch_norm(x, scale, bias, mean, variance, epsilon), None, None


@converter("_native_batch_norm_legit.no_stats")
def batch_norm_by_batch(
    call: Call, x: Node, scale: Any, bias: Any, training: bool, _: Any, epsilon: float
) -> tuple[Node, None, None]:
    """An instance norm arrives as this too, with the batch merged into the channels."""
    batch, channels, *space = shape = shape_now(x)
    rows = view(widened(x), (batch, channels, index.product(space)))
    normal = ops.layer_norm(rows, axes=(2,) if batch == 1 else (0, 2), epsilon=epsilon)
    return _by_channel(view(normal, shape), scale, bias), None, None
