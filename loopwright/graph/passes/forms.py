"""The narrower forms that one product may take. Each loses accuracy, so only a plan asks for one.

A form is built from ordinary operators, so its kernels have keys and records of their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ops import block_quantized as blocks
from loopwright.graph.ops.attention import ARITHMETICS
from loopwright.graph.ops.elementwise import relu, where
from loopwright.graph.ops.movement import pad
from loopwright.graph.ops.narrow import (
    ROW_LENGTH,
    round_to_bfloat16,
    scale_by_length,
    scale_by_peak,
)
from loopwright.graph.ops.storage16 import matmul_16
from loopwright.graph.passes.matching import reapply
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import array_of, constant

#: About the relative error that each form gives the result of its own site.
USUAL_ERRORS = {
    "float16": 2e-4,
    "int16": 2e-4,
    "bfloat16": 2e-3,
    "int8_blocks": 7e-3,
    "int8": 1.5e-2,
    "int4_blocks": 8e-2,
}

#: The order in which a planner that is short of time takes them up.
LIKELIEST_FIRST = ("int16", "int8", "int8_blocks", "bfloat16", "float16", "int4_blocks")

#: Makes the result of a node of the old graph from the operands in the new one.
Form = Callable[[ir.Apply, Sequence[Node]], Node]

_INT32_MAX = 2**31 - 1
_FEWEST_TERMS = 16  # in a shorter sum, scaling costs more than it saves
_MOST_INT8_TERMS = _INT32_MAX // (255 * 127)
_MOST_INT16_TERMS = 1 << 24
_FLOAT16_MAX = 65504
_BLOCK = 32  # terms that share a scale


def forms_of(node: Node) -> dict[str, Form]:
    """The forms that a node can take, by name and from the finest; none for most nodes."""
    if not isinstance(node, ir.Apply) or not is_apply(node, "matmul", "conv", "attention"):
        return {}
    if node.dtype != "float32":
        return {}
    if is_apply(node, "attention"):
        is_plain = all(arg.dtype == "float32" for arg in node.args[:3])
        return {name: partial(reapply, arithmetic=name) for name in ARITHMETICS if is_plain}
    weight, is_dense = array_of(node.args[1]), is_apply(node, "matmul")
    if weight is None or not weight.size or (is_dense and weight.ndim != 2):
        return {}
    terms = weight.size // weight.shape[_outputs_axis(node)]
    peak = max(abs(float(weight.max())), abs(float(weight.min())))
    if not _FEWEST_TERMS <= terms <= _MOST_INT16_TERMS or not math.isfinite(peak):
        return {}
    if not is_dense and (weight.shape[1] < _FEWEST_TERMS // 2 or node.attrs["fill"]):
        return {}
    forms: dict[str, Form] = {}
    if is_dense and weight.dtype == "float32" and peak <= _FLOAT16_MAX:
        forms["float16"] = _float16_weights
    forms["int16"] = partial(_on_integers, bits=16)
    forms["bfloat16"] = _on_bfloat16
    in_blocks = is_dense and terms >= _BLOCK and peak <= _FLOAT16_MAX
    if in_blocks:
        forms["int8_blocks"] = partial(_in_blocks, bits=8)
    if terms <= _MOST_INT8_TERMS:
        forms["int8"] = partial(_on_integers, bits=8)
    if in_blocks:
        forms["int4_blocks"] = partial(_in_blocks, bits=4)
    return forms


def _float16_weights(old: ir.Apply, args: Sequence[Node]) -> Node:
    return reapply(old, [args[0], _frozen(_weights(args).astype("float16"))])


def _on_bfloat16(old: ir.Apply, args: Sequence[Node]) -> Node:
    """It needs no scales, so the rounding of x joins the kernel that makes x."""
    bits = _weights(args).astype("float32").view("uint32")
    bits += 0x8000
    weight = _frozen(np.right_shift(bits, 16, out=bits).astype("uint16"))
    x = round_to_bfloat16(_rectified(old, args[0]))
    if is_apply(old, "conv"):
        return reapply(old, [x, weight], rectify=None, bfloat16=True)
    result: Node = matmul_16(x, weight, **old.attrs)
    return result


def _rectified(old: ir.Apply, x: Node) -> Node:
    """The input after the ReLU that a convolution may apply as it pads."""
    if (slope := old.attrs.get("rectify")) is not None:
        x = where(x < 0, x * slope, x) if slope else relu(x)
    return x


def _on_integers(old: ir.Apply, args: Sequence[Node], bits: int) -> Node:
    """A dense layer or a convolution, with a step for each row of x and each column of weights."""
    x, weight, outputs = _rectified(old, args[0]), _weights(args), _outputs_axis(old)
    axis, shared, taps = x.ndim - 1, [], math.prod(weight.shape[2:])
    changes: dict[str, object] = {}
    if is_apply(old, "conv"):
        axis = x.ndim - 1 if old.attrs["channels_last"] else 1
        # A window needs one step for all that it reads, so an image has only one.
        moves = math.prod(old.attrs["strides"]) > 1 or any(p != 0 for p in old.attrs["pads"])
        shared = [a for a in range(1, x.ndim) if a != axis] if taps > 1 or moves else []
        changes["rectify"] = None
    summed = tuple(a for a in range(weight.ndim) if a != outputs)
    by_output = (-1, *[1] * (x.ndim - 1 - axis))
    if bits == 16:
        length = min(ROW_LENGTH, math.sqrt(_INT32_MAX / taps))
        codes, steps = scale_by_length(x, axis=axis, shared=shared, length=length)
        integers, scales = _int16_weights(weight, summed, length * math.sqrt(taps))
        sums = reapply(old, [codes, _frozen(integers)], **changes)
    else:
        zero = 0 if _is_rectified(x) else 128
        codes, steps = scale_by_peak(x, axis=axis, shared=shared, zero=zero)
        integers, scales = _divided(weight, _peaks(weight, summed) / 127, "int8")
        changes |= {"fill": zero} if is_apply(old, "conv") else {}
        sums = reapply(old, [codes, _frozen(integers)], **changes)
        if zero:
            sums = sums - _frozen((integers.sum(summed, "int32") * zero).reshape(by_output))
    result: Node = sums.astype("float32") * _frozen(scales.reshape(by_output)) * steps
    return result


def _int16_weights(
    weight: np.ndarray, summed: tuple[int, ...], other_length: float
) -> tuple[np.ndarray, np.ndarray]:
    """As large as they can be, if no sum with a row of `other_length` is to leave int32."""
    rounding = math.sqrt(math.prod(weight.shape[a] for a in summed)) / 2 + 1  # adds to a length
    limit = _INT32_MAX / (other_length + rounding) - rounding
    axes = list(range(weight.ndim))
    kept = [a for a in axes if a not in summed]
    peaks = _peaks(weight, summed)
    squares = np.einsum(weight, axes, weight, axes, kept, dtype="float64").reshape(peaks.shape)
    return _divided(weight, np.maximum(np.sqrt(squares) / limit, peaks / ROW_LENGTH), "int16")


def _peaks(weight: np.ndarray, summed: tuple[int, ...]) -> np.ndarray:
    high, low = weight.max(summed, keepdims=True), weight.min(summed, keepdims=True)
    return np.asarray(np.maximum(high, -low), "float64")


def _divided(weight: np.ndarray, steps: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    steps = np.maximum(steps, np.finfo("float32").smallest_normal).astype("float32")
    quotients = np.divide(weight, steps, dtype="float32")
    return np.rint(quotients, out=quotients).astype(dtype), steps


def _in_blocks(old: ir.Apply, args: Sequence[Node], bits: int) -> Node:
    """A dense layer with a scale for each block of weights, and int8 activations likewise."""
    x, weight = args[0], _weights(args)
    rows = weight.T if _outputs_axis(old) else weight
    columns, depth = rows.shape
    values = np.zeros((columns, depth + -depth % _BLOCK), "float32")
    values[:, :depth] = rows
    codes, scales, zeros = _block_codes(values.reshape(columns, -1, _BLOCK), 2**bits - 1)
    packed = blocks.pack_codes(codes.reshape(columns, -1), bits)
    stored = blocks.block_weights(packed, scales, zeros, bits=bits, block=_BLOCK, depth=depth)
    if missing := -depth % _BLOCK:
        x = pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
    rounded = blocks.quantize_groups(x, group=stored.coding.group)
    result: Node = blocks.block_matmul_int8(
        *rounded, stored.words, stored.scales, stored.zeros, coding=stored.coding, columns=columns
    )
    return result


def _block_codes(values: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each block's codes from 0 to `top`, scale and zero point. It overwrites `values`."""
    low, high = values.min(-1, initial=0), values.max(-1, initial=0)
    # Rounded up to a float16, which is stored in half the bytes and still spans the block.
    scales = np.nextafter(((high - low) / top).astype("float16"), np.float16(np.inf))
    scales = scales.astype("float32")
    zeros = np.rint(-low / scales)
    values /= scales[..., None]
    values += zeros[..., None]
    codes = np.rint(values, out=values).clip(0, top, out=values).astype("uint8")
    return codes, scales, zeros.astype("uint8")


def _is_rectified(x: Node) -> bool:
    while is_apply(x, "view", "transpose", "max_pool"):
        x = x.args[0]
    return is_apply(x, "relu")


def _outputs_axis(product: ir.Apply) -> int:
    return int(is_apply(product, "matmul") and not product.attrs["transpose_b"])


def _weights(args: Sequence[Node]) -> np.ndarray:
    weight = array_of(args[1])
    assert weight is not None
    return weight


def _frozen(array: np.ndarray) -> Node:
    """A constant that is the array itself, and no copy."""
    array = np.ascontiguousarray(array)
    array.flags.writeable = False
    return constant(array)
