"""A second version of straight-line code, for the tiles that lie wholly inside its conditions.

Padding and joining test every element, though only the tiles at an edge can fail the test. Without
the tests, loads need no mask and neighbours can be transposed together.
"""

from dataclasses import replace

from loopwright.compute_dag import Axis, Expr, Var
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.rewrite import transform
from loopwright.loop_state.loops import LoopKind
from loopwright.loop_state.windows import window_of
from loopwright.lowering.ir import Allocate, Block, For, Function, Stmt, Store, guarded, map_blocks
from loopwright.target import Target


def split_interior(function: Function, target: Target) -> Function:
    def visit(block: Block) -> Block:
        return tuple(new for stmt in block for new in _versions(stmt) or (descend(stmt),))

    def descend(stmt: Stmt) -> Stmt:
        # A branch inside a register tile would cost more than the tests.
        return stmt if isinstance(stmt, Allocate) and stmt.in_registers else map_blocks(stmt, visit)

    return replace(function, body=visit(function.body))


def _versions(stmt: Stmt) -> Block | None:
    loops: list[For] = []
    inner = stmt
    while isinstance(inner, For) and inner.kind in (LoopKind.UNROLLED, LoopKind.VECTOR):
        if len(inner.body) != 1:
            return None
        loops.append(inner)
        inner = inner.body[0]
    if not loops or not isinstance(inner, Store):
        return None
    tests = _tests(inner.value, {loop.var for loop in loops})
    if not tests or (inside := scalar.all_of(list(tests.values()))) is scalar.FALSE:
        return (stmt,)
    value = transform(inner.value, lambda node: scalar.TRUE if node in tests else node)
    plain: Stmt = replace(inner, value=value)
    for loop in reversed(loops):
        plain = replace(loop, body=(plain,))
    return guarded(inside, (plain,), (stmt,))


def _tests(value: Expr, moving: set[Var]) -> dict[Expr, Expr]:
    """Each bound that guards a load, and when it holds for every value of the moving variables."""
    found = {}
    for node in value.walk():
        for test in scalar.conjuncts(node.args[0]) if is_op(node, "where") else ():
            if is_op(test, "lt", "le") and index.can_subtract(test):
                fixed = {var for var in test.vars - moving if isinstance(var, Axis)}
                if (window := window_of(test.args[0] - test.args[1], fixed)) is not None:
                    found[test] = window.start + window.reach < int(is_op(test, "le"))
    return found
