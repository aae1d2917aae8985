"""Winograd's transforms along one axis, for floats and for 8-bit integers.

F(2, 3) interpolates at 0, 1, -1 and infinity, and F(4, 3) at 2 and -2 as well. Each point has a
fraction for its weight. Floats take it into the filters. Integers apply a whole multiple of it to
the products, and divide that multiple out of the result, so they round nothing.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from loopwright.compute_dag import Const, Expr, Op
from loopwright.compute_dag.expr.dtypes import FLOATS, wrap

Transform = Callable[[Sequence[Expr]], list[Expr]]


class Transforms(NamedTuple):
    filters: Transform
    inputs: Transform
    outputs: Transform


def _fma(a: Expr, factor: int, b: Expr) -> Expr:
    if a.dtype not in FLOATS:
        return a * factor + b
    return Op("fma", (a, Const(factor, a.dtype), b), a.dtype)


def _filter_2(g: Sequence[Expr]) -> list[Expr]:
    ends = g[0] + g[2]
    return [g[0], ends + g[1], ends - g[1], g[2]]


def _input_2(d: Sequence[Expr]) -> list[Expr]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _output_2(m: Sequence[Expr]) -> list[Expr]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _filter_4(g: Sequence[Expr]) -> list[Expr]:
    near, far = g[0] + g[2], _fma(g[2], 4, g[0])
    return [g[0], near + g[1], near - g[1], _fma(g[1], 2, far), _fma(g[1], -2, far), g[2]]


def _input_4(d: Sequence[Expr]) -> list[Expr]:
    even, odd = _fma(d[2], -4, d[4]), _fma(d[1], -4, d[3])
    even_step, odd_step = d[4] - d[2], d[3] - d[1]
    return [
        _fma(d[0], 4, _fma(d[2], -5, d[4])),
        even + odd,
        even - odd,
        _fma(odd_step, 2, even_step),
        _fma(odd_step, -2, even_step),
        _fma(d[1], 4, _fma(d[3], -5, d[5])),
    ]


def _output_4(m: Sequence[Expr]) -> list[Expr]:
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        _fma(far_gap, 2, near_gap),
        _fma(far_sum, 4, near_sum),
        _fma(far_gap, 8, near_gap) + m[5],
    ]


# Along each axis, filters grow by at most 7 times and inputs by 10, so 8 bits stay within 16.
_WHOLE = {
    2: Transforms(_filter_2, _input_2, _output_2),
    4: Transforms(_filter_4, _input_4, _output_4),
}
_DIVISORS = {2: (1, 2, 2, 1), 4: (4, -6, -6, 24, 24, 1)}
#: For each tile, a multiple of its divisors, as a power of two and an odd factor.
_MULTIPLES = {2: (1, 1), 4: (3, 3)}

TILES = tuple(_WHOLE)


def for_floats(tile: int) -> Transforms:
    whole = _WHOLE[tile]

    def filters(g: Sequence[Expr]) -> list[Expr]:
        pairs = zip(whole.filters(g), _DIVISORS[tile], strict=True)
        return [value if divisor == 1 else value / divisor for value, divisor in pairs]

    return whole._replace(filters=filters)


def for_integers(tile: int) -> Transforms:
    """The outputs are too large by a factor, which `unscaled` removes."""
    whole, (bits, odd) = _WHOLE[tile], _MULTIPLES[tile]

    def outputs(m: Sequence[Expr]) -> list[Expr]:
        pairs = zip(m, _DIVISORS[tile], strict=True)
        return whole.outputs([value * ((odd << bits) // divisor) for value, divisor in pairs])

    return whole._replace(outputs=outputs)


def unscaled(tile: int, value: Expr) -> Expr:
    """The sum, from its multiple modulo 2^32. An odd factor has an inverse there; a power of two
    pushes out the top bits, so the sum must be below `exact_below`."""
    bits, odd = _MULTIPLES[tile]
    return (value * wrap(pow(odd, -2, 1 << 32), "int32")) >> (2 * bits)


def exact_below(tile: int) -> int:
    return 1 << (31 - 2 * _MULTIPLES[tile][0])
