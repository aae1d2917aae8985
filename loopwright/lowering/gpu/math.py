"""Functions as plain arithmetic. A GPU has no libm, so what cannot be expanded is refused."""

from __future__ import annotations

from loopwright.compute_dag import ComputeDAG, Const, Expr, Op, scalar
from loopwright.compute_dag.dtypes import FLOATS
from loopwright.compute_dag.rewrite import transform
from loopwright.errors import UnsupportedError
from loopwright.lowering import math as host_math
from loopwright.lowering.ir import Function, map_exprs, rewrite_statements
from loopwright.target import Target

_EXPANDED = ("exp", "log", "erf", "tanh")  # for float32 and float16
_LIBRARY = scalar.TRANSCENDENTALS | {"pow", "fmod", "mod", "floordiv"}
_MAX_POWER = 8


def why_not_on_gpu(dag: ComputeDAG) -> str | None:
    """The reason why a DAG must run on the host, if it must."""
    return next(filter(None, map(_missing, dag.bodies.values())), None)


def require_gpu_code(e: Expr) -> None:
    if reason := _missing(e):
        raise UnsupportedError(reason)


def _missing(e: Expr) -> str | None:
    for node in e.walk():
        if isinstance(node, Op) and node.op in _LIBRARY and node.dtype in FLOATS:
            expanded = node.op in _EXPANDED and node.dtype != "float64"
            if not expanded and _small_exponent(node) is None:
                return f"{node.op} on {node.dtype} has no GPU code"
    return None


def _small_exponent(node: Expr) -> int | None:
    if isinstance(node, Op) and node.op == "pow" and node.dtype in FLOATS:
        exponent = node.args[1]
        if isinstance(exponent, Const) and exponent.value in range(-1, _MAX_POWER + 1):
            return int(exponent.value)
    return None


def expand_math(function: Function, target: Target) -> Function:
    def multiplied(node: Expr) -> Expr:
        if (exponent := _small_exponent(node)) is None:
            return node
        power: Expr = Const(1, node.dtype)
        for _ in range(abs(exponent)):
            power = power * node.args[0]
        return 1 / power if exponent < 0 else power

    function = rewrite_statements(
        function, lambda s: map_exprs(s, lambda e: transform(e, multiplied))
    )
    return host_math.expand_math(function, target)
