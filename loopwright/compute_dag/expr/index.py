"""The index algebra: int64 expressions in a canonical polynomial form.

A polynomial is a `Sum` of terms; a term is an atom or a "product" of atoms; an atom is anything
else (a variable, a quotient, a minimum, a load). Division and remainder round down and give 0 for
a divisor of 0. Rules that would be wrong after an overflow are not applied to data.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache

from loopwright.compute_dag.expr.dtypes import INDEX, wrap
from loopwright.compute_dag.expr.nodes import Axis, Const, Expr, Extent, Op, Sum, Var, is_op

Terms = dict[Expr, int]

ZERO, ONE = Const(0), Const(1)
_FAR = 2**56


def as_index(value: Extent) -> Expr:
    return value if isinstance(value, Expr) else Const(value)


def as_extent(value: Extent) -> Extent:
    """A plain int where the size is known."""
    return int(value.value) if isinstance(value, Const) else value


def terms_of(e: Expr) -> tuple[Terms, int]:
    """`e` as ({term: coefficient}, constant)."""
    if isinstance(e, Sum):
        return dict(zip(e.args, e.coefficients, strict=True)), e.constant
    return ({}, e.value) if isinstance(e, Const) else ({e: 1}, 0)


def is_far(e: Expr) -> bool:
    """Whether its constant is so large that reasoning by differences could wrap it around."""
    constant = e.constant if isinstance(e, Sum) else e.value if isinstance(e, Const) else 0
    return not -_FAR < constant < _FAR


def can_subtract(comparison: Expr) -> bool:
    """Whether comparing the difference of its two sides with 0 is sure to mean the same."""
    on_indices = comparison.args[0].dtype == INDEX and not comparison.reads
    return on_indices and not any(map(is_far, comparison.walk()))


def factors_of(term: Expr) -> tuple[Expr, ...]:
    return term.args if is_op(term, "product") else (term,)


def linear(terms: Terms, constant: int) -> Expr:
    kept = sorted([term for term, factor in terms.items() if factor], key=_digest)
    if not kept:
        return Const(constant)
    if len(kept) == 1 and constant == 0 and terms[kept[0]] == 1:
        return kept[0]
    return Sum(tuple(kept), tuple([terms[term] for term in kept]), wrap(constant, INDEX))


def combine(parts: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    """The sum of `factor * part`, plus a constant."""
    terms: Terms = {}
    for part, factor in parts:
        if isinstance(part, Sum):
            constant += part.constant * factor
            for term, coefficient in zip(part.args, part.coefficients, strict=True):
                terms[term] = terms.get(term, 0) + coefficient * factor
        elif isinstance(part, Const):
            constant += part.value * factor
        else:
            terms[part] = terms.get(part, 0) + factor
    return linear(terms, constant)


def add(a: Expr, b: Expr) -> Expr:
    return combine(((a, 1), (b, 1)))


def sub(a: Expr, b: Expr) -> Expr:
    return combine(((a, 1), (b, -1)))


def mul(a: Expr, b: Expr) -> Expr:
    if isinstance(b, Const):
        return combine(((a, b.value),))
    if isinstance(a, Const):
        return combine(((b, a.value),))
    (left, left_constant), (right, right_constant) = terms_of(a), terms_of(b)
    if (a.reads or b.reads) and len(left) * len(right) > 4:
        return Op("mul", (a, b), INDEX)  # expanding products of data would grow without bound
    parts = [(term, factor * right_constant) for term, factor in left.items()]
    parts += [(term, factor * left_constant) for term, factor in right.items()]
    for x, p in left.items():
        parts += [(monomial(factors_of(x) + factors_of(y)), p * q) for y, q in right.items()]
    return combine(parts, left_constant * right_constant)


def monomial(atoms: Iterable[Expr]) -> Expr:
    ordered = tuple(sorted(atoms, key=_digest))
    return (
        ONE if not ordered else ordered[0] if len(ordered) == 1 else Op("product", ordered, INDEX)
    )


def product(values: Iterable[Extent]) -> Extent:
    """The number of elements in a shape."""
    known = 1
    symbolic: Expr = ONE
    for value in map(as_extent, values):
        if isinstance(value, Expr):
            symbolic = mul(symbolic, value)
        else:
            known *= value
    return known if symbolic is ONE else as_extent(combine(((symbolic, known),)))


def floordiv(a: Expr, b: Expr) -> Expr:
    if isinstance(b, Const):
        if b.value == 0 or isinstance(a, Const):
            return Const(a.value // b.value) if isinstance(a, Const) and b.value else ZERO
        if b.value == 1:
            return a
    if a.reads or b.reads or b.lo < 0:
        return Op("floordiv", (a, b), INDEX)
    quotient, rest = _divide_terms(a, b)
    if _within(rest, b):
        return quotient
    if isinstance(b, Const):
        return add(quotient, _floordiv_by_constant(rest, b.value))
    return add(quotient, Op("floordiv", (rest, b), INDEX))


def _floordiv_by_constant(a: Expr, divisor: int) -> Expr:
    if math.isfinite(a.lo) and math.isfinite(a.hi) and a.lo // divisor == a.hi // divisor:
        return Const(a.lo // divisor)
    if nested := _common_stride(a, divisor):  # (g*x + y) // (g*c) = x // c, for 0 <= y < g
        stride, coarse, _ = nested
        return floordiv(coarse, Const(divisor // stride))
    inner = a.args[1] if is_op(a, "floordiv") else None
    if isinstance(inner, Const) and 0 < inner.value * divisor < _FAR:
        return floordiv(a.args[0], Const(inner.value * divisor))
    return Op("floordiv", (a, Const(divisor)), INDEX)


def mod(a: Expr, b: Expr) -> Expr:
    if isinstance(b, Const):
        if b.value in (0, 1):
            return ZERO
        if isinstance(a, Const):
            return Const(a.value % b.value)
    if a.reads or b.reads or b.lo < 0:
        return Op("mod", (a, b), INDEX)
    _, rest = _divide_terms(a, b)
    if _within(rest, b):
        return rest
    if isinstance(b, Const):
        divisor = b.value
        if isinstance(turns := _floordiv_by_constant(rest, divisor), Const):
            return combine(((rest, 1),), -turns.value * divisor)
        if nested := _common_stride(rest, divisor):  # (g*x + y) % (g*c) = g * (x % c) + y
            stride, coarse, fine = nested
            return combine(((mod(coarse, Const(divisor // stride)), stride), (fine, 1)))
        inner = rest.args[1] if is_op(rest, "mod") else None
        if isinstance(inner, Const) and inner.value > 0 and inner.value % divisor == 0:
            return mod(rest.args[0], b)
    return Op("mod", (rest, b), INDEX)


def ceildiv(a: Extent, b: Extent) -> Expr:
    divisor = as_index(b)
    return floordiv(combine(((as_index(a), 1), (divisor, 1)), -1), divisor)


def _divide_terms(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """(q, r) with a = q * b + r, where q takes each term that b divides.

    A symbolic divisor is taken to be positive: were it 0, no loop over it would run.
    """
    terms, constant = terms_of(a)
    divisor_terms, divisor_constant = terms_of(b)
    if not divisor_terms:
        whole = {t: c // divisor_constant for t, c in terms.items() if c % divisor_constant == 0}
        rest = {t: c for t, c in terms.items() if t not in whole}
        return linear(whole, constant // divisor_constant), linear(
            rest, constant % divisor_constant
        )
    lead = max(divisor_terms, key=lambda term: (len(factors_of(term)), term.digest))
    parts = []
    for term, coefficient in terms.items():
        remaining = _without(factors_of(term), factors_of(lead))
        if remaining is not None and coefficient % divisor_terms[lead] == 0:
            parts.append((monomial(remaining), coefficient // divisor_terms[lead]))
    quotient = combine(parts)
    remainder = sub(a, mul(quotient, b))
    if isinstance(b, Sum) and not (_within(remainder, b) or len(remainder.args) < len(a.args)):
        return ZERO, a
    return quotient, remainder


def _without(atoms: tuple[Expr, ...], removed: tuple[Expr, ...]) -> list[Expr] | None:
    left = list(atoms)
    for atom in removed:
        position = next((i for i, other in enumerate(left) if other is atom), None)
        if position is None:
            return None
        del left[position]
    return left


def _common_stride(a: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """(g, x, y) with a = g * x + y, 0 <= y < g and g a proper factor of the divisor."""
    terms, _ = terms_of(a)
    for stride in sorted({math.gcd(c, divisor) for c in terms.values()} - {1, divisor})[::-1]:
        coarse, fine = _divide_terms(a, Const(stride))
        if fine.lo >= 0 and fine.hi < stride:
            return stride, coarse, fine
    return None


def _within(a: Expr, bound: Expr) -> bool:
    if a is ZERO or (a.lo >= 0 and a.hi < bound.lo):
        return True
    if a.lo < 0 or isinstance(bound, Const):
        return False
    return upper_slack(combine(((bound, 1), (a, -1)), -1)).lo >= 0


def upper_slack(e: Expr) -> Expr:
    """A lower bound of `e` in which each subtracted axis has reached the end of its range."""
    terms, constant = terms_of(e)
    parts = []
    for term, coefficient in terms.items():
        atoms = factors_of(term)
        if coefficient < 0 and all(atom.lo >= 0 for atom in atoms):
            term = ONE
            for atom in atoms:
                term = mul(term, sub(atom.extent, ONE) if isinstance(atom, Axis) else atom)
        parts.append((term, coefficient))
    return combine(parts, constant)


def surely_le(a: Expr, b: Expr) -> bool:
    """A quick, incomplete test of a <= b; `prover.proves` tries harder."""
    if a.hi <= b.lo or a is b:
        return True
    if a.reads or b.reads or a.lo > b.hi or is_far(a) or is_far(b):
        return False
    return _has_no_negative_gap(a, b)


@lru_cache(4096)  # every operator of a model compares the same few sizes
def _has_no_negative_gap(a: Expr, b: Expr) -> bool:
    gap = sub(b, a)
    if gap.lo >= 0:
        return True
    symbolic = any(isinstance(v, Axis) and not isinstance(v.extent, Const) for v in gap.vars)
    return symbolic and upper_slack(gap).lo >= 0


def extremum(op: str, a: Expr, b: Expr) -> Expr:
    """The "min" or "max" of two indices, without operands that can never win."""
    kept: list[Expr] = []

    def beats(x: Expr, y: Expr) -> bool:
        return surely_le(x, y) if op == "min" else surely_le(y, x)

    for operand in (*operands_of(op, a), *operands_of(op, b)):
        if not any(beats(other, operand) for other in kept):
            kept = [other for other in kept if not beats(operand, other)] + [operand]
    kept.sort(key=lambda e: (isinstance(e, Const), e.digest))
    result = kept[0]
    for operand in kept[1:]:
        result = Op(op, (result, operand), INDEX)
    return result


def operands_of(op: str, e: Expr) -> list[Expr]:
    return [leaf for arg in e.args for leaf in operands_of(op, arg)] if is_op(e, op) else [e]


def split_by(e: Expr, var: Var) -> tuple[Expr, Expr] | None:
    """(stride, rest) with e = stride * var + rest, or None where e is not linear in var."""
    if var not in e.vars:
        return ZERO, e
    terms, constant = terms_of(e)
    strides, rest = [], {}
    for term, coefficient in terms.items():
        if var not in term.vars:
            rest[term] = coefficient
            continue
        others = _without(factors_of(term), (var,))
        if others is None or any(var in other.vars for other in others):
            return None
        strides.append((monomial(others), coefficient))
    return combine(strides), linear(rest, constant)


def recombine(e: Expr) -> Expr:
    """Undo splits in a flat offset: `x // c * c + x % c` becomes `x`."""
    while True:
        for term, coefficient in terms_of(e)[0].items():
            candidate = _expand_remainder(e, term, coefficient)
            if candidate is not None and _divisions(candidate) < _divisions(e):
                e = candidate
                break
        else:
            return e


def _expand_remainder(e: Expr, term: Expr, coefficient: int) -> Expr | None:
    for atom in factors_of(term):
        if is_op(atom, "mod") and not atom.reads and atom.args[1].lo >= 0:
            x, divisor = atom.args
            scale = monomial(_without(factors_of(term), (atom,)) or ())
            expanded = mul(scale, sub(x, mul(floordiv(x, divisor), divisor)))
            return combine(((e, 1), (term, -coefficient), (expanded, coefficient)))
    return None


def _divisions(e: Expr) -> int:
    return sum(is_op(node, "floordiv", "mod") for node in e.walk())


def flat_offset(indices: Iterable[Extent], shape: Iterable[Extent]) -> Expr:
    """The row-major position of an element."""
    offset: Expr = ZERO
    for position, extent in zip(indices, shape, strict=True):
        offset = add(mul(offset, as_index(extent)), as_index(position))
    return recombine(offset)


def unflatten(offset: Extent, shape: Iterable[Extent]) -> tuple[Expr, ...]:
    """The inverse of `flat_offset`, for an offset that lies inside the shape."""
    extents, rest = [as_index(extent) for extent in shape], as_index(offset)
    indices = []
    for extent in reversed(extents[1:]):
        indices.append(mod(rest, extent))
        rest = floordiv(rest, extent)
    return (rest, *reversed(indices)) if extents else ()


def _digest(e: Expr) -> int:
    return e.digest
