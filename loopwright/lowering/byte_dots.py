"""Dot products of unsigned by signed bytes, for targets that have no instruction for just that.

Each dot product adds to the one before it, and a whole such chain is translated at once.
"""

from __future__ import annotations

from loopwright.compute_dag import Const, Expr, Op
from loopwright.compute_dag.expr import scalar
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.rewrite import rebuild
from loopwright.target import Target

Operands = list[tuple[Expr, Expr]]  # the unsigned and the signed word of each product

_ZERO = Const(0, "int32")
_LOW_HALVES = Const(0x0F0F0F0F, "int32")
_TOP_BITS = Const(0x80808080, "int32")


def expand_byte_dots(e: Expr, target: Target) -> Expr:
    """`e` with each chain of dot_u8_i8 in terms of AArch64's sdot or x86's pmaddubsw."""
    if {"dotprod", "ssse3"}.isdisjoint(target.features) or not any(map(_is_link, e.walk())):
        return e
    translate = _by_signed_dots if "dotprod" in target.features else _by_pair_sums
    done: dict[Expr, Expr] = {}
    for node in e.walk():
        if _is_link(node):
            link, operands = node, []
            while _is_link(link):
                operands.append((done[link.args[0]], done[link.args[1]]))
                link = link.args[2]
            done[node] = translate(operands[::-1], done[link])
        else:
            done[node] = rebuild(node, tuple([done[arg] for arg in node.args]))
    return done[e]


def _is_link(node: Expr) -> bool:
    return is_op(node, "dot_u8_i8") and len(node.args) == 3


def _largest_byte(word: Expr) -> int:
    """A bound on each of the four bytes, read as unsigned."""
    if isinstance(word, Const):
        return max(int(word.value).to_bytes(4, "little", signed=True))
    if is_op(word, "and"):
        return min(map(_largest_byte, word.args))
    return min(sum(map(_largest_byte, word.args)), 255) if is_op(word, "add") else 255


def _by_signed_dots(operands: Operands, total: Expr) -> Expr:
    """u * s = (u - 128) * s + 128 * s, where `u` may be too large for a signed byte."""
    excess: Expr = _ZERO
    for unsigned, signed in operands:
        if _largest_byte(unsigned) > 127:
            unsigned = unsigned ^ _TOP_BITS
            excess = scalar.dot("dot_i8_i8", _TOP_BITS, signed, excess)
        total = scalar.dot("dot_i8_i8", unsigned, signed, total)
    return total - excess


def _by_pair_sums(operands: Operands, total: Expr) -> Expr:
    """A pair of products must fit in int16, so large bytes are multiplied a half at a time."""
    low: Operands = []
    high: Operands = []
    for unsigned, signed in operands:
        if _largest_pair(unsigned, signed) < 2**15:
            low.append((unsigned, signed))
        else:
            low.append((unsigned & _LOW_HALVES, signed))
            high.append(((unsigned >> 4) & _LOW_HALVES, signed))
    return _in_int16(high, 16, _in_int16(low, 1, total))


def _largest_pair(unsigned: Expr, signed: Expr) -> int:
    return 2 * _largest_byte(unsigned) * min(_largest_byte(signed), 128)


def _in_int16(operands: Operands, factor: int, total: Expr) -> Expr:
    """`total + factor * sum`, adding in int16 for as long as that cannot overflow."""
    runs: list[Expr] = []
    room = 0
    for unsigned, signed in operands:
        needed = _largest_pair(unsigned, signed)
        if needed >= room:
            runs.append(_ZERO)
            room = 2**15
        runs[-1] = Op("dot_pairs", (unsigned, signed, runs[-1]), "int32")
        room -= needed
    for run in runs:
        total = scalar.dot("dot_i16", run, factor * 0x00010001, total)
    return total
