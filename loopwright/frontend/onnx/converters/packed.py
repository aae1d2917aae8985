"""onnxruntime's operators on weights of a few bits, with a scale for each block of them.

Constant weights keep their bits, and are laid out in panels. Weights that a run computes are
expanded to floating point at each call.
"""

from __future__ import annotations

import hashlib
import math
from typing import Any

import numpy as np

from loopwright.compute_dag import Extent
from loopwright.compute_dag.expr import index
from loopwright.errors import InputError, UnsupportedError
from loopwright.frontend.onnx.converters.transformers import positive, refuse
from loopwright.frontend.onnx.extensions import MICROSOFT
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.frontend.onnx.tensors import is_four_bit, unpacked
from loopwright.graph import ir, ops
from loopwright.graph.ops.axes import replaced
from loopwright.graph.ops.block_quantized import (
    BlockWeights,
    block_product,
    block_weights,
    group_size,
    pack_codes,
    take_weights,
)
from loopwright.graph.ops.quantization import by_block, dequantize
from loopwright.graph.tracing.builder import constant, current, holds, require, shape_now
from loopwright.graph.tracing.values import as_condition, view

#: A NumPy array if all of a product's parameters are constant, and otherwise a graph value.
_Array = Any

_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
#: What the sixteen codes of bitsandbytes' formats stand for: FP4, and NF4's normal quantiles.
_CODEBOOKS = {
    0: [*_FP4, *-_FP4],
    1: [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
}


def _bits(node: OnnxNode) -> int:
    if (bits := node.attr("bits")) not in (2, 4, 8):
        raise UnsupportedError(f"the attribute bits={bits} is not supported; it may be 2, 4 or 8")
    return int(bits)


def _block(node: OnnxNode) -> int:
    if (block := node.attr("block_size")) < 16 or block & (block - 1):
        raise InputError(f"block_size must be a power of two, from 16, not {block}")
    return int(block)


def _stored(node: OnnxNode, place: int, *shape: int) -> _Array:
    """An input in this shape. Writers differ in whether they flatten it."""
    assert node.schema is not None
    name, given = node.schema.inputs[place].name, node.shape(place)
    message = f"the input {name!r} has the shape {{}}, but needs {{}}"
    require(index.product(given) == math.prod(shape), message, given, shape)
    parameters = [p for p in range(1, 5) if node.optional(p) is not None]
    if all(node.known(p) is not None for p in parameters):
        return node.constant(place).reshape(shape)
    return view(node[place], shape)


def _reshaped(x: _Array, *shape: int) -> _Array:
    return x.reshape(shape) if isinstance(x, np.ndarray) else ops.reshape(x, shape)


def _unpacked(x: _Array, bits: int) -> _Array:
    return unpacked(x, bits) if isinstance(x, np.ndarray) else fields(x, bits)


def _take(x: _Array, indices: _Array, axis: int) -> _Array:
    if isinstance(indices, np.ndarray):
        return np.take(x, indices, axis)
    return ops.take(x, indices.astype("int64"), axis)


def _product(node: OnnxNode, weights: _Array, transpose: bool = True) -> ir.Node:
    if isinstance(weights, np.ndarray):
        weights = np.ascontiguousarray(weights, node.dtype(0))
        weights.flags.writeable = False  # so that it is not copied
        weights = constant(weights)
    y: ir.Node = ops.matmul(node[0], weights.astype(node.dtype(0)), transpose_b=transpose)
    return y


@converter("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(node: OnnxNode) -> ir.Node:
    """An `accuracy_level` of 4 permits int8 activations. The other levels compute in float32."""
    refuse(node, "weight_prepacked")
    bits, block, rows, depth = _bits(node), _block(node), positive(node, "N"), positive(node, "K")
    if holds(index.product(node.shape(1)) == 0):  # empty weights leave the product out
        y = ops.zeros((*node.shape(0)[:-1], rows), node.dtype(0))
    elif (narrow := _narrow_product(node, bits, block, rows, depth)) is not None:
        y = narrow
    else:
        with np.errstate(all="ignore"):
            y = _product(node, _n_bit_weights(node, bits, block, rows, depth))
    return y if node.optional(5) is None else y + view(node[5], (rows,))


def _narrow_product(node: OnnxNode, bits: int, block: int, rows: int, depth: int) -> ir.Node | None:
    """The product by constant weights that stay codes, if they can."""
    blocks = -(-depth // block)
    codes = _stored(node, 1, rows, blocks * block * bits // 8)
    if not isinstance(codes, np.ndarray) or node.dtype(0) != "float32":
        return None
    x, scales = node[0], _stored(node, 2, rows, blocks)
    if node.optional(4) is not None:
        # Sorting the terms of the sum by their block makes the blocks contiguous again.
        groups = _groups(node, depth, blocks)
        order = np.argsort(groups, kind="stable")
        if (groups[order] != np.arange(depth) // block).any():
            return None
        if (order != np.arange(depth)).any():
            require(
                node.shape(0)[node.axis(-1, x.ndim)] == depth,
                "the operand must have a depth of {}",
                depth,
            )
            x, codes = ops.take(x, order, -1), pack_codes(unpacked(codes, bits)[:, order], bits)
    zeros = 2 ** (bits - 1) if node.optional(3) is None else _zero_points(node, rows, blocks, bits)
    weights = _in_panels(node, codes, scales, zeros, bits, block, depth)
    return block_product(x, weights, int8=node.attr("accuracy_level", 0) == 4)


def _in_panels(
    node: OnnxNode,
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | int,
    bits: int,
    block: int,
    depth: int,
    codebook: tuple[float, ...] = (),
) -> BlockWeights:
    """Equal weights get one copy, as a tied embedding and output layer do."""
    digest = hashlib.sha256()
    for part in (codes, scales, zeros):
        digest.update(np.ascontiguousarray(part).data)
    key = ("panels", digest.digest(), codes.shape, bits, block, depth, codebook)
    memo = current().memo
    if (weights := memo.get(key)) is None:
        weights = memo[key] = block_weights(
            codes, scales, zeros, bits=bits, block=block, depth=depth, codebook=codebook
        )
    assert isinstance(weights, BlockWeights)
    for name in filter(None, node.proto.input):
        node.namespace.release(name)
    return weights


def _n_bit_weights(node: OnnxNode, bits: int, block: int, rows: int, depth: int) -> _Array:
    blocks = -(-depth // block)
    codes = _unpacked(_stored(node, 1, rows, blocks, block * bits // 8), bits)
    scales = _stored(node, 2, rows, blocks, 1)
    zeros = _zero_points(node, rows, blocks, bits)[..., None]
    if node.optional(4) is not None:
        groups = _groups(node, depth, blocks)
        codes = _reshaped(codes, rows, blocks * block, 1)[:, :depth]
        scales, zeros = _take(scales, groups, 1), _take(zeros, groups, 1)
    weights = codes.astype(np.promote_types(scales.dtype, "float32").name)
    weights -= zeros
    weights *= scales
    return _reshaped(weights, rows, -1)[:, :depth]


def _zero_points(node: OnnxNode, rows: int, blocks: int, bits: int) -> _Array:
    if node.optional(3) is None:
        return np.full((rows, blocks), 2 ** (bits - 1), "uint8")
    if node.dtype(3).startswith("float"):
        return _stored(node, 3, rows, blocks)
    if node.dtype(3) != "uint8":
        raise InputError(f"zero_points is {node.dtype(3)}, but must be uint8 or a float")
    return _unpacked(_stored(node, 3, rows, -(-blocks * bits // 8)), bits)[:, :blocks]


def _groups(node: OnnxNode, depth: int, blocks: int) -> _Array:
    """The block of each weight in a row, where GPTQ reordered them. It may be padded to blocks."""
    padded = blocks * node.attr("block_size")
    groups = _stored(node, 4, padded if node.shape(4) == (padded,) else depth)[:depth]
    inside, message = (
        (groups >= 0) & (groups < blocks),
        f"g_idx must lie between 0 and {blocks - 1}",
    )
    if not isinstance(inside, np.ndarray):
        require(as_condition(ops.all(inside)), message)
    elif not inside.all():
        raise InputError(message)
    return groups


@converter("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(node: OnnxNode) -> ir.Node:
    """`training_mode` only tells onnxruntime which buffers to keep."""
    if (kind := node.attr("quant_type")) not in _CODEBOOKS:
        raise InputError(f"quant_type must be 0 (FP4) or 1 (NF4), not {kind}")
    block, shape = _block(node), (positive(node, "N"), positive(node, "K"))
    count = math.prod(shape)
    stored, scales = _stored(node, 1, -(-count // 2), 1), _stored(node, 2, -(-count // block))
    within_row = math.gcd(block, shape[1])  # blocks run on from one row into the next
    in_panels = isinstance(stored, np.ndarray) and node.dtype(0) == "float32"
    if in_panels and node.attr("transB") and group_size(4, within_row):
        swapped = ((stored >> 4) | (stored << 4)).reshape(shape[0], -1)
        each = scales[np.arange(0, count, within_row) // block].reshape(shape[0], -1)
        codebook = tuple(map(float, _CODEBOOKS[kind]))
        weights = _in_panels(node, swapped, each, 0, 4, within_row, shape[1], codebook)
        return block_product(node[0], weights)
    codes = _unpacked(stored, 4)[:, ::-1]  # the high half comes first
    weights = _reshaped(_take(np.array(_CODEBOOKS[kind], "float32"), codes, 0), -1)[:count]
    if isinstance(scales, np.ndarray):
        scales = scales.repeat(min(block, count))[:count]
    else:
        scales = by_block(scales, axis=0, block=block, length=count)
    with np.errstate(all="ignore"):
        return _product(node, _reshaped(weights * scales, *shape), bool(node.attr("transB")))


@converter("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(node: OnnxNode) -> ir.Node:
    block, rank = _block(node), node.rank(0)
    gathered, blocked = (node.axis(node.attr(n), rank) for n in ("gather_axis", "quantize_axis"))
    bits, middle = _table_format(node, gathered, blocked)
    shape = replaced(node.shape(0), rank - 1, node.shape(0)[-1] * (8 // bits))
    scales = replaced(shape, blocked, index.ceildiv(shape[blocked], block))
    _require_shape(node, 2, scales)
    rows, size = node[1].astype("int64"), shape[gathered]
    inside = (rows >= -size) & (rows < size)  # any other row is zeros
    rows = ops.where(inside, ops.where(rows < 0, rows + size, rows), 0)

    def spread(parameter: ir.Node, bits: int) -> ir.Node:
        """The scale or zero point of each gathered element."""
        if blocked == gathered:
            return ops.take(parameter, rows // block, gathered)
        axis = blocked + (rows.ndim - 1) * (blocked > gathered)
        part = fields(ops.take(parameter, rows, gathered), bits)
        each: ir.Node = by_block(part, axis=axis, block=block, length=shape[blocked])
        return each

    if node.optional(3) is not None:
        _require_shape(node, 3, (*scales[:-1], index.ceildiv(scales[-1], 8 // bits)))
    if (rank, gathered, blocked) == (2, 0, 1) and (table := _table(node, bits, middle)):
        y = take_weights(table, rows)
    else:
        zero = (
            constant(middle, node.dtype(0)) if node.optional(3) is None else spread(node[3], bits)
        )
        y = dequantize(fields(ops.take(node[0], rows, gathered), bits), spread(node[2], 8), zero)
    inside = view(inside, (*shape_now(inside), *[1] * (rank - 1 - gathered)))
    result: ir.Node = ops.where(inside, y, 0)
    return result


def _table(node: OnnxNode, bits: int, middle: int) -> BlockWeights | None:
    """A constant embedding table, in the layout that a product by the same weights has."""
    codes, scales, points = (node.known(place) for place in (0, 2, 3))
    if codes is None or scales is None or (points is None and node.optional(3) is not None):
        return None
    if not codes.size or scales.dtype != "float32":
        return None
    depth = codes.shape[1] * (8 // bits)
    zeros: np.ndarray | int = middle if points is None else points
    if points is not None and bits < 8:
        zeros = unpacked(points, bits)[:, : scales.shape[1]]
    if is_four_bit(node.namespace.names[node.proto.input[0]]):
        shift = 8 if codes.dtype == "int8" else 0  # codes have no sign
        bits, codes = 4, pack_codes((codes + shift).view("uint8"), 4)
        zeros = shift if points is None else (points + shift).view("uint8")
    return _in_panels(node, codes, scales, zeros, bits, _block(node), depth)


def _table_format(node: OnnxNode, gathered: int, blocked: int) -> tuple[int, int]:
    """The bits of an element as the importer holds it, and the default zero point."""
    if is_four_bit(node.namespace.names[node.proto.input[0]]):
        refuse(node, "bits")
        return 8, 0
    if node.dtype(0) != "uint8":
        raise InputError(f"data is {node.dtype(0)}, but must be int4, uint4 or uint8")
    if (bits := _bits(node)) < 8 and not gathered < blocked == node.rank(0) - 1:
        raise UnsupportedError("packed data needs the last axis as quantize_axis, and only as that")
    return bits, 2 ** (bits - 1)


def _require_shape(node: OnnxNode, place: int, shape: tuple[Extent, ...]) -> None:
    message, shown = "input {} must have the shape {}, not {}", (place, shape, node.shape(place))
    require(node.rank(place) == len(shape), message, *shown)
    for got, wanted in zip(node.shape(place), shape, strict=True):
        require(got == wanted, message, *shown)


def fields(x: ir.Node, bits: int) -> ir.Node:
    """`unpacked`, at run time."""
    if bits == 8:
        return x
    *outer, count = shape_now(x)
    fields = ops.right_shift(ops.expand_dims(x, -1), np.arange(0, 8, bits, dtype="uint8"))
    return view(fields & (2**bits - 1), (*outer, count * (8 // bits)))
