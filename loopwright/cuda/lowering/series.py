"""The elementary functions on float64 as plain arithmetic, each within a few ulp.

An argument is reduced to a small interval, where a Taylor series is summed. No step depends on
whether a product and a sum are fused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import cache

from loopwright.compute_dag import Const, Expr, Op
from loopwright.compute_dag.expr import scalar
from loopwright.compute_dag.expr.nodes import Operand
from loopwright.compute_dag.expr.scalar import bitcast
from loopwright.compute_dag.functions import clip, isfinite, isinf, maximum, minimum, rint
from loopwright.lowering.math import polynomial, select

_SHIFTER = 1.5 * 2**52  # adding it leaves the nearest whole number in the low bits
_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32  # its product with any exponent is exact
_LN2_LOW = float(sum(Fraction(1, n * 2**n) for n in range(1, 120)) - Fraction(_LN2_HIGH))
_FRACTION = (1 << 52) - 1
_MODEST = 2.0**20  # a larger angle is reduced in integers
_HUGE = 2.0**28  # beyond it, 1 is lost beside the square
_PI_BITS = 1280  # enough for the largest exponent, and three words more


def _series(x: Expr, denominators: Iterable[int]) -> Expr:
    return polynomial(x, [1 / n for n in denominators])


def _word(value: int) -> Expr:
    return Const(value, "uint64")


def _signed(magnitude: Operand, like: Expr) -> Expr:
    return Op("copysign", scalar.unify(magnitude, like), "float64")


def _sqrt(x: Expr) -> Expr:
    return scalar.apply("sqrt", x)


def _power_of_two(n: Expr) -> Expr:
    return bitcast(bitcast(n + (_SHIFTER + 1023), "uint64") << 52, "float64")


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """n and f, such that exp(x) = 2^n * (1 + f)."""
    x = clip(x, -750, 750)
    n = rint(x * (1 / math.log(2)))
    rest = x - n * _LN2_HIGH - n * _LN2_LOW
    return n, rest + rest * rest * _series(rest, map(math.factorial, range(2, 14)))


def _exp(x: Expr, doublings: int = 0) -> Expr:
    """Scaled in two steps, since 2^n alone may be out of range where the result is not."""
    n, f = _split_exp(x)
    half = rint(n * 0.5)
    return (1 + f) * _power_of_two(half) * _power_of_two(n - half + doublings)


def _expm1(x: Expr) -> Expr:
    n, f = _split_exp(maximum(x, -40))
    scale = _power_of_two(n)
    return select(x > 40, _exp(x), select(x == 0, x, f * scale + (scale - 1)))


def _log(x: Expr) -> Expr:
    """n * ln(2) + 2 * atanh(s), with s = f / (2 + f) and 1 + f between sqrt(1/2) and sqrt(2)."""
    subnormal = x < 2.0**-1022
    bits = bitcast(select(subnormal, x * 2.0**54, x), "uint64")
    mantissa = bitcast((bits & _FRACTION) | (1023 << 52), "float64")
    high = mantissa > math.sqrt(2)
    n = ((bits >> 52) + high.astype("uint64")).astype("float64") - select(subnormal, 1077.0, 1023.0)
    f = select(high, mantissa * 0.5, mantissa) - 1
    s = f / (2 + f)
    correction = s * (f - 2 * s * s * _series(s * s, range(3, 25, 2)))
    value = n * _LN2_HIGH + (f - (correction - n * _LN2_LOW))
    special = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), value, special)


def _log1p(x: Expr) -> Expr:
    """What rounding took from 1 + x is put back along the slope."""
    u = 1 + x
    lost = select((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0)
    return select(u == 1, x, _log(u) + lost)


def _erf(x: Expr) -> Expr:
    """A series with positive terms only, so nothing cancels. From 6 on, the result rounds to 1."""
    size = minimum(abs(x), 6)
    square = size * size
    terms = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(104)]
    value = 2 / math.sqrt(math.pi) * size * polynomial(square, terms) * _exp(-square)
    return _signed(select(size == 6, 1, minimum(value, 1)), x)


def _sinh(x: Expr) -> Expr:
    e = _expm1(abs(x))
    return _signed(select(abs(x) > 40, _exp(abs(x), -1), (e + e / (e + 1)) * 0.5), x)


def _cosh(x: Expr) -> Expr:
    half = _exp(abs(x), -1)
    return half + 0.25 / half


def _tanh(x: Expr) -> Expr:
    e = _expm1(2 * minimum(abs(x), 20))
    return _signed(e / (e + 2), x)


def _area(x: Expr, excess: Expr) -> Expr:
    """log(1 + excess), where that tends to log(2 x)."""
    return _log1p(select(x > _HUGE, x - 1, excess)) + select(
        x > _HUGE, Const(math.log(2), x.dtype), 0
    )


def _asinh(x: Expr) -> Expr:
    return _signed(_area(abs(x), abs(x) + x * x / (1 + _sqrt(1 + x * x))), x)


def _acosh(x: Expr) -> Expr:
    return select(x < 1, math.nan, _area(x, x - 1 + _sqrt((x - 1) * (x + 1))))


def _atanh(x: Expr) -> Expr:
    return _signed(0.5 * _log1p(2 * abs(x) / (1 - abs(x))), x)


def _atan2(y: Expr, x: Expr) -> Expr:
    """The angle is folded into the first octant, and then to within pi / 8 of 0 or of pi / 4."""
    low, high = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    ratio = select(high == 0, 0, select(low == high, 1, low / high))
    far = ratio > math.tan(math.pi / 8)
    t = select(far, (ratio - 1) / (ratio + 1), ratio)
    angle = t - t * t * t * _series(-t * t, range(3, 45, 2))
    angle = select(far, angle + math.pi / 4, angle)
    angle = select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _signed(select(_signed(1, x) < 0, math.pi - angle, angle), y)


def _other_side(x: Expr) -> Expr:
    return _sqrt((1 - x) * (1 + x))


@cache
def _pi() -> Fraction:
    """To _PI_BITS bits and more, by Machin's formula."""
    one = 1 << (_PI_BITS + 64)

    def arccot(n: int) -> int:
        return sum((-1) ** (k // 2) * (one // (k * n**k)) for k in range(1, _PI_BITS // 2, 2))

    return Fraction(16 * arccot(5) - 4 * arccot(239), one)


def _reduce_modest(x: Expr) -> Expr:
    """The pieces of pi / 2 are so short that their products with the count are exact."""
    count, left = rint(x * (2 / math.pi)), _pi() / 2
    for bits in (32, 64, 96, 148):
        piece = Fraction(math.floor(left * 2**bits), 2**bits)
        x, left = x - count * float(piece), left - piece
    return x


def _high_product(a: Expr, b: Expr) -> Expr:
    (a1, a0), (b1, b0) = ((word >> 32, word & 0xFFFFFFFF) for word in (a, b))
    middle = a1 * b0 + ((a0 * b0) >> 32)
    return a1 * b1 + (middle >> 32) + ((a0 * b1 + (middle & 0xFFFFFFFF)) >> 32)


def _turns(x: Expr) -> tuple[Expr, Expr]:
    """The fraction of x / (2 pi), in two words.

    With x = m * 2^e for a whole m, only the bits of 1 / (2 pi) after the e-th have a say.
    """
    bits = bitcast(x, "uint64")
    m, skipped = (bits & _FRACTION) | (1 << 52), (bits >> 52) - (1075 - 64)
    fraction = math.floor(2**_PI_BITS / (2 * _pi()))
    table = [(fraction >> at) % 2**64 for at in range(_PI_BITS, -1, -64)]  # the first is 0

    def word(after: int) -> Expr:
        found = _word(0)
        for place, value in enumerate(table[after:]):
            found = select(skipped >> 6 == place, _word(value), found)
        return found

    shift = skipped & 63
    w0, w1, w2 = ((word(n) << shift) | (word(n + 1) >> 1 >> (63 - shift)) for n in range(3))
    low = m * w1 + _high_product(m, w2)
    return m * w0 + _high_product(m, w1) + (low < m * w1).astype("uint64"), low


def _quadrant(x: Expr) -> tuple[Expr, Expr]:
    """q, of which two bits count, and r within pi / 4 of zero, with |x| = q * pi / 2 + r."""
    size = abs(x)
    high, low = _turns(size)
    # Both words are taken as signed, so that a small negative rest does not cancel.
    rest = bitcast((high + (low >> 63)) << 2, "int64").astype("float64")
    rest = (rest + bitcast(low, "int64").astype("float64") * 2.0**-62) * (math.pi * 2.0**-65)
    count = bitcast(rint(size * (2 / math.pi)) + _SHIFTER, "uint64")
    large = isfinite(size) & (size > _MODEST)
    return (
        scalar.where(large, (high + (low >> 63) + (1 << 61)) >> 62, count),
        scalar.where(large, rest, _reduce_modest(size)),
    )


def _sine(quadrant: Expr, r: Expr) -> Expr:
    z = -r * r
    sine = r + r * z * _series(z, map(math.factorial, range(3, 19, 2)))
    value = select(quadrant & 1 == 0, sine, _series(z, map(math.factorial, range(0, 18, 2))))
    return select(quadrant & 2 == 0, value, -value)


def _sin(x: Expr) -> Expr:
    return _sine(*_quadrant(x)) * _signed(1, x)


def _cos(x: Expr) -> Expr:
    quadrant, r = _quadrant(x)
    return _sine(quadrant + 1, r)


def power(x: Expr, y: Expr) -> Expr:
    """The error of the logarithm grows by up to 700 times: fit for a narrower result only."""
    whole = rint(y) == y
    odd = whole & (rint(y * 0.5) != y * 0.5)
    size = select((abs(x) == 1) & isinf(y), 1, _exp(y * _log(abs(x))))
    value = select((x < 0) & isfinite(x) & ~whole, math.nan, select(odd, _signed(size, x), size))
    return select((y == 0) | (x == 1), 1, value)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "erf": _erf,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "sin": _sin,
    "cos": _cos,
    "tan": lambda x: _sin(x) / _cos(x),
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
    "atan": lambda x: _atan2(x, Const(1, x.dtype)),
    "atan2": _atan2,
}
