"""Functions as plain arithmetic. A GPU has no libm, so what cannot be expanded is refused."""

from __future__ import annotations

from functools import cache

from loopwright.compute_dag import ComputeDAG, Const, Expr, Op
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.compute_dag.expr.rewrite import transform
from loopwright.cuda.lowering import series
from loopwright.errors import UnsupportedError
from loopwright.lowering import math as host_math
from loopwright.lowering.ir import Function, map_exprs, rewrite_statements
from loopwright.target import Target

_FITTED = ("exp", "log", "erf", "tanh")  # these have shorter forms for float32 and float16
_REMAINDERS = ("fmod", "mod", "floordiv")  # an exact remainder takes a loop
_MAX_POWER = 8


def why_not_on_gpu(dag: ComputeDAG) -> str | None:
    """The reason why a DAG must run on the host, if it must."""
    return next(filter(None, map(_missing, dag.bodies.values())), None)


def require_gpu_code(e: Expr) -> None:
    if reason := _missing(e):
        raise UnsupportedError(reason)


def _missing(e: Expr) -> str | None:
    for node in e.walk():
        if isinstance(node, Op) and node.dtype in FLOATS:
            inexact = node.op == "pow" and node.dtype == "float64" and _small_exponent(node) is None
            if inexact or node.op in _REMAINDERS:
                return f"{node.op} on {node.dtype} has no GPU code"
    return None


def _small_exponent(power: Op) -> int | None:
    exponent = power.args[1]
    if isinstance(exponent, Const) and exponent.value in range(-1, _MAX_POWER + 1):
        return int(exponent.value)
    return None


def expand_math(function: Function, target: Target) -> Function:
    expand = cache(lambda e: transform(e, _expand))
    function = rewrite_statements(function, lambda stmt: map_exprs(stmt, expand))
    return host_math.expand_math(function, target)


def _expand(node: Expr) -> Expr:
    if not isinstance(node, Op) or node.dtype not in FLOATS:
        return node
    if node.op == "pow" and (exponent := _small_exponent(node)) is not None:
        power: Expr = Const(1, node.dtype)
        for _ in range(abs(exponent)):
            power = power * node.args[0]
        return 1 / power if exponent < 0 else power
    function = series.power if node.op == "pow" else series.FUNCTIONS.get(node.op)
    if function is None or (node.op in _FITTED and node.dtype != "float64"):
        return node
    return function(*(arg.astype("float64") for arg in node.args)).astype(node.dtype)
