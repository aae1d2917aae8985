"""Products with, and rows of, a matrix that is stored as small codes with a scale for each block.

    weight[column, k] = (code[column, k] - zero[column, k // block]) * scale[column, k // block]

The matrix lies in panels of 32 columns, so that a vector load gives each lane a column of its own.
A *group* is up to 32 terms of one column, within one block, and fills a few 32-bit words:

    words[panel, group, word, column]     scales[panel, block, column]     zeros likewise

Byte `j` of a group's words holds the `j`-th quarter of the group. One shift and one mask then turn
a word into the four bytes that an integer dot product takes. The layout is the same for every
target and schedule, so no kernel needs a copy, and a table can share it with a product.
"""

from __future__ import annotations

import functools
import operator as python_operator
from typing import Any, NamedTuple

import numpy as np

from loopwright.compute_dag import Expr, Tensor, cast, compute, reduce_axis, where
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr import scalar
from loopwright.graph.ir import Node
from loopwright.graph.ops.gathering import _position
from loopwright.graph.ops.movement import pad
from loopwright.graph.ops.panels import PANEL, in_panels
from loopwright.graph.ops.storage16 import in_16_bits, stored_float
from loopwright.graph.tracing.builder import require, shape_now
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.graph.tracing.values import view

MAX_GROUP = 32
_ONES = 0x01010101  # a 1 in each byte
_STEPS = 254.99  # just under 255, so that rounding both ends of a range never needs a 257th level


class Coding(NamedTuple):
    """How codes stand for weights. It is part of a kernel's key."""

    bits: int
    group: int  # terms in a group
    block: int  # terms that share a scale: a whole number of groups
    zero: int  # the zero point, where no tensor gives one
    codebook: tuple[float, ...] = ()  # if given, the value of each code, in place of code - zero


class BlockWeights(NamedTuple):
    words: Node
    scales: Node
    zeros: Node | None
    coding: Coding
    columns: int
    depth: int


def group_size(bits: int, block: int) -> int | None:
    """The largest group that divides a block and fills whole words, if there is one."""
    return next((n for n in (MAX_GROUP, 16, 8, 4) if block % n == 0 and n * bits % 32 == 0), None)


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Codes of a byte each, with as many to a byte as fit along the last axis, the lowest first."""
    each = 8 // bits
    packed = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // each)), np.uint8)
    for place in range(each):
        part = codes[..., place::each]
        packed[..., : part.shape[-1]] |= part << (place * bits)
    return packed


def block_weights(
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | int,
    *,
    bits: int,
    block: int,
    depth: int,
    codebook: tuple[float, ...] = (),
) -> BlockWeights:
    """Constant weights in panels. Each argument has a row for each column of the product.

    `codes` are as `pack_codes` gives them. `zeros` are uint8 or floats, or one int for all blocks.
    """
    group = group_size(bits, block)
    assert group is not None
    if isinstance(zeros, np.ndarray) and zeros.dtype == np.uint8 and zeros.min() == zeros.max():
        zeros = int(zeros.flat[0])
    columns, groups, words = len(codes), -(-depth // group), group * bits // 32
    used = codes[:, : groups * words * 4]
    if missing := groups * words * 4 - used.shape[1]:
        used = np.pad(used, ((0, 0), (0, missing)))
    quarters = used.reshape(columns, groups, 4, words)
    in_words = np.empty((columns, groups, words, 4), np.uint8)
    for quarter in range(4):
        in_words[..., quarter] = quarters[:, :, quarter]
    if isinstance(zeros, int):
        points, zero = None, zeros
    else:
        points, zero = in_panels(zeros if zeros.dtype == np.uint8 else zeros.astype("float32")), 0
    return BlockWeights(
        in_panels(in_words.view(np.int32)[..., 0]),
        in_panels(in_16_bits(scales)),
        points,
        Coding(bits, group, block, zero, codebook),
        columns,
        depth,
    )


def block_product(x: Node, weights: BlockWeights, *, int8: bool = False) -> Node:
    """`x @ weights.T` in float32. `int8` permits rounding `x` to 8 bits, a group at a time."""
    words, scales, zeros, coding, columns, depth = weights
    message, shape = "the operand {} must have a depth of {}", shape_now(x)
    require(bool(shape), message, shape, depth)
    require(shape[-1] == depth, message, shape, depth)
    x = view(x, (*shape[:-1], depth))
    if missing := -depth % coding.group:
        x = pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
    on_integers = not coding.codebook and (zeros is None or zeros.dtype == "uint8")
    y: Node = block_matmul(
        x, words, scales, zeros, coding=coding, columns=columns, int8=int8 and on_integers
    )
    return y


def _of_block(parameter: Tensor, coding: Coding, column: Expr, group: Expr) -> Expr:
    block = group // (coding.block // coding.group)
    return parameter[column // PANEL, block, column % PANEL]


def _code(words: Tensor, coding: Coding, column: Expr, *at: Expr) -> Expr:
    """The code at a group, a byte of a word, that word, and a field of that byte."""
    group, byte, word, field = at
    shift = cast(byte * 8 + field * coding.bits, "int32")
    packed: Expr = words[column // PANEL, group, word, column % PANEL]
    return (packed >> shift) & ((1 << coding.bits) - 1)


def _weight(
    stored: tuple[Tensor, Tensor, Tensor | None], coding: Coding, column: Expr, *at: Expr
) -> Expr:
    (words, scales, zeros), group = stored, at[0]
    code = _code(words, coding, column, *at)
    if coding.codebook:
        steps = _look_up(coding.codebook, code)
    else:
        zero = coding.zero if zeros is None else _of_block(zeros, coding, column, group)
        steps = cast(code, "float32") - cast(zero, "float32")
    return steps * stored_float(_of_block(scales, coding, column, group))


def _look_up(table: tuple[float, ...], code: Expr) -> Expr:
    """`table[code]`, as a tree of selections that halves the table at each bit."""
    values: list[Any] = list(table)
    for bit in range(len(table).bit_length() - 1):
        is_set = (code << (31 - bit)) < 0
        values = [where(is_set, b, a) for a, b in zip(values[::2], values[1::2], strict=True)]
    return scalar.as_expr(values[0])


@operator(Pattern.HEAVY, fold=False)
def block_matmul(
    x: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *,
    coding: Coding,
    columns: int,
    int8: bool,
) -> Tensor:
    """The product in floats. `int8` tells the passes that `block_matmul_int8` may replace it."""
    groups, fields = words.shape[1], 8 // coding.bits

    def total(*at: Expr) -> Expr:
        g, w = reduce_axis(groups, "group"), reduce_axis(words.shape[2], "word")
        b, f = reduce_axis(4, "byte"), reduce_axis(fields, "field")
        k = g * coding.group + b * (coding.group // 4) + w * fields + f
        weight = _weight((words, scales, zeros), coding, at[-1], g, b, w, f)
        return fn.sum(x[*at[:-1], k] * weight, [g, w, b, f])

    return compute((*x.shape[:-1], columns), total, "block_matmul")


def take_weights(weights: BlockWeights, indices: Node) -> Node:
    """The float32 weights of the columns at `indices`: the rows of an embedding table."""
    rows: Node = block_rows(
        indices, *weights[:3], coding=weights.coding, columns=weights.columns, depth=weights.depth
    )
    return rows


def take_codes(weights: BlockWeights, indices: Node) -> Node:
    """As `take_weights`, but the codes themselves, in int32."""
    rows: Node = block_rows(
        indices,
        weights.words,
        None,
        None,
        coding=weights.coding,
        columns=weights.columns,
        depth=weights.depth,
    )
    return rows


@operator(Pattern.INJECTIVE, fold=False)
def block_rows(
    indices: Tensor,
    words: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    *,
    coding: Coding,
    columns: int,
    depth: int,
) -> Tensor:
    quarter, fields = coding.group // 4, 8 // coding.bits

    def element(*at: Expr) -> Expr:
        column, k = _position(indices[at[:-1]], columns), at[-1]
        place = k // coding.group, k // quarter % 4, k % quarter // fields, k % fields
        if scales is None:
            value = _code(words, coding, column, *place)
        else:
            value = _weight((words, scales, zeros), coding, column, *place)
        return scalar.checked(column, scalar.as_expr(columns), value)  # the padding is no row

    return compute((*indices.shape, depth), element, "block_rows")


@operator(Pattern.REDUCTION, fold=False)
def quantize_groups(x: Tensor, *, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as `(q - zero) * step`, with int8 values `q`, and a step and a zero for each group.

    The results are `q` in words, the steps, and `-zero` and `-sum(q - zero)` as a pair of int16.
    A zero point uses all 256 levels even where one outlier sets the range. A group that holds a NaN
    or an infinity gets a step of NaN.
    """
    shape, quarter = (*x.shape[:-1], x.shape[-1] // group), group // 4

    def extreme(reduce: Any, name: str) -> Tensor:
        def element(*at: Expr) -> Expr:
            k = reduce_axis(group)
            return scalar.as_expr(reduce(x[*at[:-1], at[-1] * group + k], k))

        return compute(shape, element, name)

    low, high = extreme(fn.min, "low"), extreme(fn.max, "high")

    def step_of(*at: Expr) -> Expr:
        step = fn.maximum(high[at], 0) * (1 / _STEPS) - fn.minimum(low[at], 0) * (1 / _STEPS)
        usable = where(step == 0, 1, fn.maximum(step, 2.0**-126))
        return where(fn.isfinite(step), usable, np.nan)

    steps = compute(shape, step_of, "steps")
    inverses = compute(shape, lambda *at: 1 / steps[at], "inverses")

    def level(at: tuple[Expr, ...], k: Expr) -> Expr:
        """q - zero, for the k-th value of a group."""
        return cast(fn.rint(x[*at[:-1], at[-1] * group + k] * inverses[at]), "int32")

    def zero_of(*at: Expr) -> Expr:
        return -128 - cast(fn.rint(fn.minimum(low[at], 0) * inverses[at]), "int32")

    zeros = compute(shape, zero_of, "zeros")

    def word(*at: Expr) -> Expr:
        values = (level(at[:-1], byte * quarter + at[-1]) + zeros[at[:-1]] for byte in range(4))
        placed = ((q & 255) << (8 * byte) for byte, q in enumerate(values))
        return functools.reduce(python_operator.or_, placed)

    def total(*at: Expr) -> Expr:
        k = reduce_axis(group)
        return fn.sum(level(at, k), k)

    sums = compute(shape, total, "sums")
    offsets = compute(shape, lambda *at: _pair(-zeros[at], -sums[at]), "offsets")
    return compute((*shape, quarter), word, "words"), steps, offsets


def _pair(low: Expr, high: Expr) -> Expr:
    return (low & 0xFFFF) | (high << 16)


@operator(Pattern.HEAVY, fold=False)
def block_matmul_int8(
    x: Tensor,
    steps: Tensor,
    offsets: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *,
    coding: Coding,
    columns: int,
) -> Tensor:
    """The product with the results of `quantize_groups`. Each group is summed exactly, in int32:

    sum((q - zq) * (code - zero)) = sum(q * code) - zq * sum(code) - sum(q - zq) * zero
    """
    mask = cast(np.uint32((2**coding.bits - 1) * _ONES).view(np.int32), "int32")

    def total(*at: Expr) -> Expr:
        row, column, g = at[:-1], at[-1], reduce_axis(words.shape[1], "group")
        own = [
            words[column // PANEL, g, w, column % PANEL]
            for w in range(coding.group * coding.bits // 32)
        ]
        codes = own
        if coding.bits < 8:
            codes = [(w >> s if s else w) & mask for w in own for s in range(0, 8, coding.bits)]
        code_sum: Expr = cast(0, "int32")
        # Bytes of up to 4 bits can be added up in place, with no carry from one to the next.
        for part in codes if coding.bits == 8 else [functools.reduce(python_operator.add, codes)]:
            code_sum = scalar.dot("dot_u8_i8", part, _ONES, code_sum)
        zero = coding.zero if zeros is None else _of_block(zeros, coding, column, g)
        exact = scalar.dot("dot_i16", code_sum | (cast(zero, "int32") << 16), offsets[*row, g], 0)
        for place, part in enumerate(codes):
            exact = scalar.dot("dot_u8_i8", part, x[*row, g, place], exact)
        scale = stored_float(_of_block(scales, coding, column, g))
        return fn.sum(cast(exact, "float32") * steps[*row, g] * scale, g)

    return compute((*x.shape[:-2], columns), total, "block_matmul")
