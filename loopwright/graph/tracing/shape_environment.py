"""The shape environment: what the guards so far say about sizes, at one point of a program."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator

from loopwright.compute_dag import Const, Dim, Expr, Extent, Op, Var
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import INDEX
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.prover import Facts, facts_of, proves
from loopwright.compute_dag.expr.rewrite import substitute, transform

# A proof that fails costs more with every fact and every choice, and most attempts do fail.
_MAX_FACTS = 8
_MAX_NODES = 24


class ShapeEnv:
    """The bound Dims and facts about them. A nested block's environment extends its parent's."""

    def __init__(self, parent: ShapeEnv | None = None) -> None:
        self.ages: ChainMap[Var, int] = parent.ages.new_child() if parent else ChainMap()
        self._equal: ChainMap[Expr, Expr] = parent._equal.new_child() if parent else ChainMap()
        self._facts: ChainMap[Var, Facts] = parent._facts.new_child() if parent else ChainMap()
        self._simplified: dict[Expr, Expr] = {}
        self._settled: dict[Expr, Expr] = {}
        self._count: int = parent._count if parent else 0
        self.version: int = parent.version if parent else 0  # changes with every new fact

    def bind(self, dim: Dim) -> None:
        self._count += 1
        self.ages[dim] = self._count

    def knows(self, e: Extent) -> bool:
        """Whether every Dim in `e` is bound."""
        return not isinstance(e, Expr) or all(var in self.ages for var in e.vars)

    def learn(self, condition: Expr) -> None:
        for part in scalar.conjuncts(self.simplify_expr(condition)):
            if isinstance(part, Const):
                continue
            facts = facts_of(part)
            if is_op(part, "eq") and part.args[0].dtype == INDEX:
                kept, replaced = sorted(part.args, key=self._preference)
                if not any(node is replaced for node in kept.walk()):
                    self._equal[replaced] = kept
                    if isinstance(replaced, Var):  # its facts now apply to `kept`
                        old = self._facts.get(replaced, ())
                        facts = tuple(substitute(fact, {replaced: kept}) for fact in old)
            self._equal[part] = scalar.TRUE
            for fact in (weaker for strong in facts for weaker in _consequences(strong)):
                for var in fact.vars if is_provable(fact) else ():
                    self._facts[var] = (fact, *self._facts.get(var, ())[:_MAX_FACTS])
            self._simplified.clear()
            self._settled.clear()
            self.version += 1

    def rename(self, e: Expr, dim: Dim) -> None:
        """From here on `simplify` spells the expression as a Dim, which has its value."""
        self._equal[e] = dim
        self._simplified.clear()
        self.version += 1

    def _preference(self, e: Expr) -> tuple[int, int]:
        """Orders equal sizes: the one that was bound first is kept, or else the shorter one."""
        return max((self.ages.get(v, 0) for v in e.vars), default=-1), len(list(e.walk()))

    def facts_about(self, variables: Iterable[Var]) -> Facts:
        """Expressions that are at least 0, and that mention one of the variables."""
        ordered = sorted(variables, key=lambda var: self.ages.get(var, 0))
        found = {fact: None for var in ordered for fact in self._facts.get(var, ())}
        current = (fact for fact in found if not any(var in self._equal for var in fact.vars))
        return tuple(current)[:_MAX_FACTS]

    def holds(self, condition: Expr | bool, given: Iterable[Expr] = ()) -> bool:
        """Whether the condition is sure to hold. False means only that no proof was found."""
        if not isinstance(condition, Expr):
            return bool(condition)
        goal = self.simplify_expr(condition)
        if not is_provable(goal):
            return False
        extra = tuple(fact for premise in given for fact in facts_of(premise))
        if not extra and self.version and is_op(goal, *scalar.COMPARISONS):
            return not self.facts_about(goal.vars) and proves(goal)  # else simplifying has tried
        return proves(goal, extra + self.facts_about(goal.vars))

    def simplify(self, e: Extent) -> Extent:
        """`e` with equal sizes spelled alike, and without choices that the guards have settled."""
        return index.as_extent(self.simplify_expr(e)) if isinstance(e, Expr) else e

    def simplify_expr(self, e: Expr) -> Expr:
        if not self.version or not e.vars:
            return e
        if (known := self._simplified.get(e)) is None:
            known = self._simplified[e] = transform(e, self.simplify_node)
        return known

    def simplify_node(self, node: Expr) -> Expr:
        """One step of `simplify`, for a node whose operands have had theirs."""
        if node.reads or not node.vars:
            return node
        if (equal := self._equal.get(node)) is not None:
            return self.simplify_expr(equal)
        if not is_op(node, "min", "max", *scalar.COMPARISONS):
            return node
        if node not in self._settled:
            assert isinstance(node, Op)
            self._settled[node] = self._settle(node)
        return self._settled[node]

    def _settle(self, node: Op) -> Expr:
        if not is_provable(node) or not (facts := self.facts_about(node.vars)):
            return node
        a, b = node.args[0], node.args[-1]
        if node.op in ("min", "max") and node.dtype == INDEX:
            for low, high in ((a, b), (b, a)):
                if proves(low <= high, facts):
                    return low if node.op == "min" else high
        elif node.op in scalar.COMPARISONS and a.dtype == INDEX:
            if proves(node, facts):
                return scalar.TRUE
            if proves(negation(node), facts):
                return scalar.FALSE
        return node


def is_provable(e: Expr) -> bool:
    """Whether an expression is plain enough for a proof to be worth trying."""
    nodes = list(e.walk())
    return len(nodes) <= _MAX_NODES and not any(is_op(node, "where") for node in nodes)


def negation(condition: Expr) -> Expr:
    if is_op(condition, "eq", "ne"):
        return scalar.apply("ne" if is_op(condition, "eq") else "eq", *condition.args)
    return ~condition


def _consequences(fact: Expr) -> Iterator[Expr]:
    """The fact, and its parts: min(a, b) - c >= 0 gives a - c >= 0 and b - c >= 0."""
    if fact.lo >= 0:
        return
    for term, factor in index.terms_of(fact)[0].items():
        if is_op(term, "min" if factor > 0 else "max"):
            for side in itertools.filterfalse(index.is_far, term.args):
                yield from _consequences(
                    index.combine(((fact, 1), (term, -factor), (side, factor)))
                )
            return
    yield fact
