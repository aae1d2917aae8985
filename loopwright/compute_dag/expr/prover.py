"""Proofs of inequalities between indices, under the conditions that guard them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import INDEX
from loopwright.compute_dag.expr.index import ONE, ZERO, combine, factors_of, mul, sub, terms_of
from loopwright.compute_dag.expr.nodes import Axis, Const, Expr, Op, is_op

Facts = tuple[Expr, ...]  # each is known to be >= 0

_STEPS, _DEPTH = 400, 40  # a proof that needs more is given up
_TERMS = 48  # likewise: each division by a size multiplies the terms of the goal


def facts_of(condition: Expr, holds: bool = True) -> Facts:
    """What follows from a condition being true, or being false."""
    if not isinstance(condition, Op):
        return ()
    op, args = condition.op, condition.args
    if op == "not":
        return facts_of(args[0], not holds)
    if op == ("and" if holds else "or"):
        return facts_of(args[0], holds) + facts_of(args[1], holds)
    if op not in scalar.COMPARISONS or args[0].dtype != INDEX or condition.reads:
        return ()
    if any(map(index.is_far, args)):
        return ()
    gap = sub(args[1], args[0])
    if op in ("lt", "le"):
        strict = op == "lt"
        return (gap - int(strict),) if holds else (-gap - int(not strict),)
    if (op == "eq") == holds:
        return (gap, -gap)
    return (gap - 1,) if gap.lo >= 0 else (-gap - 1,) if gap.hi <= 0 else ()


def running(axes: Iterable[Expr]) -> Facts:
    """What is known inside loops over these axes: no extent, nor any factor of one, is 0."""
    facts: dict[Expr, None] = {}
    for axis in axes:
        if isinstance(axis, Axis) and axis.extent.lo < 1:
            facts[axis.extent - 1] = None
            if is_op(axis.extent, "max") and axis.extent.args[1].hi <= 0:
                facts[axis.extent.args[0] - 1] = None
            terms, constant = terms_of(axis.extent)
            if len(terms) == 1 and constant == 0 and min(terms.values()) > 0:
                atoms = factors_of(next(iter(terms)))
                if all(atom.lo >= 0 for atom in atoms):
                    facts.update({atom - 1: None for atom in atoms})
    return tuple(facts)


def proves(condition: Expr | bool, facts: Facts = ()) -> bool:
    """Whether the condition is sure to hold. False means only that no proof was found."""
    if isinstance(condition, bool | Const):
        return bool(condition)
    if is_op(condition, "and"):
        return all(proves(arg, facts) for arg in condition.args)
    if is_op(condition, "or"):
        return any(proves(arg, facts) for arg in condition.args)
    if is_op(condition, "ne") and condition.args[0].dtype == INDEX:
        a, b = condition.args
        return proves(a < b, facts) or proves(b < a, facts)
    if not is_op(condition, "lt", "le", "eq") or not (goals := facts_of(condition)):
        return False
    return all(non_negative(goal, facts) for goal in goals)


def non_negative(e: Expr, facts: Facts = ()) -> bool:
    return e.lo >= 0 or (not e.reads and _Search().prove(e, facts))


class _Search:
    """Eliminates one atom at a time, replacing it by a bound on the side that lowers the sum."""

    def __init__(self) -> None:
        self.steps = 0

    def prove(self, e: Expr, facts: Facts, depth: int = 0) -> bool:
        if e.lo >= 0 or any(_exceeds(e, fact) for fact in facts):
            return True
        self.steps += 1
        if isinstance(e, Const) or self.steps > _STEPS or depth > _DEPTH:
            return False
        terms, _ = terms_of(e)
        if len(terms) > _TERMS:
            return False
        term = max(terms, key=lambda t: (*_urgency(t), terms[t] < 0))
        coefficient = terms[term]
        for position, fact in enumerate(facts):
            theirs = terms_of(fact)[0].get(term, 0)
            if theirs * coefficient > 0:
                scale = abs(theirs)
                rest = combine(((e, scale), (fact, -abs(coefficient))), scale - 1)
                if self.prove(rest, facts[:position] + facts[position + 1 :], depth + 1):
                    return True
        return any(
            all(self.prove(goal, facts + extra, depth + 1) for goal, extra in goals)
            for goals in self._eliminations(e, term, coefficient, facts)
        )

    def _eliminations(
        self, e: Expr, term: Expr, coefficient: int, facts: Facts
    ) -> Iterator[list[tuple[Expr, Facts]]]:
        """Alternatives, each a list of goals that together imply e >= 0."""
        atom = max(factors_of(term), key=_urgency)
        others = list(factors_of(term))
        del others[next(i for i, other in enumerate(others) if other is atom)]
        weight = index.monomial(others)
        if weight.lo < 0 or any(map(index.is_far, (e, *atom.args))):
            return
        rest = combine(((e, 1), (term, -coefficient)))
        rising = coefficient > 0

        def at(value: Expr) -> Expr:
            return combine(((rest, 1), (mul(weight, value), coefficient)))

        if isinstance(atom, Axis):
            yield [(at(ZERO if rising else sub(atom.extent, ONE)), ())]
            return
        a, b = (atom.args[0], atom.args[-1]) if atom.args else (ZERO, ZERO)
        if is_op(atom, "min", "max"):
            if is_op(atom, "min") == rising:
                a_wins = sub(b, a) if is_op(atom, "min") else sub(a, b)
                yield [(at(a), (a_wins,)), (at(b), (-a_wins,))]
            else:
                yield [(at(a), ())]
                yield [(at(b), ())]
        elif is_op(atom, "where"):
            yield [(at(atom.args[1]), facts_of(a)), (at(b), facts_of(a, False))]
        elif is_op(atom, "floordiv", "mod") and self.prove(b - 1, facts):
            if is_op(atom, "mod"):
                yield [(at(ZERO if rising else b - 1), ())]
                if not rising:
                    yield [(a, ()), (at(a), ())]
            else:  # b * (a // b) lies in [a - b + 1, a], and b * e > -b implies e >= 0
                scaled = mul(weight, a - b + 1 if rising else a)
                yield [(combine(((mul(rest, b), 1), (scaled, coefficient), (b, 1)), -1), ())]
        limit = atom.lo if rising else atom.hi
        if isinstance(limit, int) and abs(limit * coefficient) < 2**62:
            yield [(at(Const(limit)), ())]


def _exceeds(e: Expr, fact: Expr) -> bool:
    """Whether `sub(e, fact).lo >= 0`. Building each difference would be most of a proof's time."""
    (terms, constant), (theirs, offset) = terms_of(e), terms_of(fact)
    for term, factor in theirs.items():
        terms[term] = terms.get(term, 0) - factor
    lows = (c * (term.lo if c > 0 else term.hi) for term, c in terms.items() if c)
    return sum(lows, constant - offset) >= 0


def _urgency(term: Expr) -> tuple[bool, bool]:
    """Atoms over axes go before atoms over sizes, and compound ones before what is in them."""
    compound = any(atom.args for atom in factors_of(term))
    return any(isinstance(v, Axis) for v in term.vars), compound
