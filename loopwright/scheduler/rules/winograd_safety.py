"""Where a float convolution may be computed by Winograd's algorithm without anyone asking for it.

Its result is off by about 1e-5 of the largest in the tile, so it gives noise where the plain sum
gives an exact zero, a sure sign or a whole number. That is harmless if the weights promise no such
thing, and if nothing that reads the result magnifies a small difference.
"""

import math
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from loopwright.compute_dag import Axis, ComputeDAG, Const, Expr, Load, Op, Reduce, Tensor
from loopwright.compute_dag.evaluate import apply_node
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.graph.ops.narrow import STAGE_PREFIX
from loopwright.loop_state.algorithms.winograd import match_convolution
from loopwright.loop_state.definition import definitions_of

Constants = Mapping[Tensor, np.ndarray]

# A small change in an operand of one of these is a small change in its result.
_SMOOTH = frozenset(
    {"add", "sub", "mul", "neg", "abs", "min", "max", "checked", "exp", "expm1", "tanh", "erf"}
    | {"sin", "cos", "atan", "sinh", "cosh", "asinh"}
)
_AWAY_FROM_ZERO = 1e-6  # the usual epsilons of norms are above this
_SAMPLED = 256  # weights of each filter
_EXACT_BITS = 14


def may_use_winograd(dag: ComputeDAG, constants: Constants | None = None) -> bool:
    """As far as the DAG itself can tell. Without `constants`, its weights are taken on trust."""
    return noisy_outputs(dag, constants) is not None


def noisy_outputs(dag: ComputeDAG, constants: Constants | None = None) -> set[Tensor] | None:
    """The outputs that Winograd's noise would reach; None if the DAG must do without it."""
    if not (found := _convolutions(dag)):
        return None
    noisy = [tensor for tensor in found if tensor.dtype in FLOATS]  # integers are exact
    if not all(_has_ordinary_weights(dag, tensor, constants) for tensor in noisy):
        return None
    return spread_noise(dag, noisy, constants)


@lru_cache(256)
def _convolutions(dag: ComputeDAG) -> tuple[Tensor, ...]:
    pairs = zip(dag.computed, definitions_of(dag), strict=True)
    return tuple(tensor for tensor, stage in pairs if match_convolution(stage) is not None)


def spread_noise(
    dag: ComputeDAG, sources: Collection[Tensor], constants: Constants | None
) -> set[Tensor] | None:
    """The outputs that noise in the sources reaches; None if something on the way magnifies it.

    A sum with ordinary weights rounds as much itself, so the noise is followed no further.
    """
    noisy = set(sources)
    for tensor in dag.computed:
        if tensor.name.startswith(STAGE_PREFIX):
            continue  # a plan's narrowing, which rounds more than Winograd does
        reached: set[Expr] = set()
        for node in dag.bodies[tensor].walk():
            if isinstance(node, Load) and node.source in noisy:
                reached.add(node)
            elif not reached.isdisjoint(node.args):
                if not _is_smooth(node, reached):
                    return None
                reached.add(node)
        if reached and tensor.dtype not in FLOATS:
            return None
        if reached and not _has_ordinary_weights(dag, tensor, constants):
            noisy.add(tensor)
    return noisy.intersection(dag.outputs)


def _is_smooth(node: Expr, noisy: set[Expr]) -> bool:
    """A comparison is judged by its reader: only a continuous `where` may read one."""
    if is_op(node, "where"):
        return node.args[0] not in noisy or _is_continuous(node)
    if any(arg in noisy and arg.dtype not in FLOATS for arg in node.args):
        return False
    if isinstance(node, Reduce) or is_op(node, "lt", "le", *_SMOOTH):
        return True
    if is_op(node, "cast"):
        return node.dtype in FLOATS
    if is_op(node, "div"):
        return not node.args[1].reads or _least(node.args[1]) >= _AWAY_FROM_ZERO
    if is_op(node, "pow") and isinstance(power := node.args[1], Const) and power.value % 1 == 0:
        return bool(power.value >= 0) or _least(node.args[0]) >= _AWAY_FROM_ZERO
    if is_op(node, "log1p"):
        return _least(node.args[0]) >= 0
    return is_op(node, "sqrt", "log", "pow") and _least(node.args[0]) >= _AWAY_FROM_ZERO


def _is_continuous(where: Expr) -> bool:
    """Whether both sides agree where a value crosses a constant, as in a leaky ReLU."""
    test = where.args[0]
    bounds = [arg for arg in test.args if isinstance(arg, Const)]
    if not is_op(test, "lt", "le") or len(bounds) != 1:
        return False
    (crossing,) = (arg for arg in test.args if arg is not bounds[0])
    rng = np.random.default_rng(0)
    values: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for node in where.walk():
            if node is crossing:
                values[node] = np.full(4, bounds[0].value, node.dtype)
            elif isinstance(node, Op | Const):
                values[node] = apply_node(node, [values[arg] for arg in node.args])
            else:
                values[node] = rng.uniform(1, 9, 4).astype(node.dtype)
    return bool(np.allclose(values[where.args[1]], values[where.args[2]], rtol=1e-6, atol=0))


@lru_cache(1024)
def _least(e: Expr) -> float:
    """A lower bound, good enough to show that a variance plus an epsilon is positive."""
    if isinstance(e, Const):
        return float(e.value)
    if isinstance(e, Load):
        return -math.inf if e.source.body is None else _least(e.source.body)
    if e.dtype not in FLOATS:
        return e.lo if e.dtype == "int64" else -math.inf
    if is_op(e, "exp", "abs") or (is_op(e, "mul") and e.args[0] is e.args[1]):
        return 0.0
    lows = [_least(arg) for arg in e.args]
    if isinstance(e, Reduce) or is_op(e, "div"):
        return 0.0 if min(lows) >= 0 and getattr(e, "op", "") != "max" else -math.inf
    assert isinstance(e, Op)
    if e.op in ("mul", "sqrt"):
        return _ON_BOUNDS[e.op](lows) if min(lows) >= 0 else -math.inf
    return _ON_BOUNDS[e.op](lows) if e.op in _ON_BOUNDS else -math.inf


_ON_BOUNDS: dict[str, Callable[[list[float]], float]] = {
    "add": sum,
    "mul": math.prod,
    "sqrt": lambda lows: math.sqrt(lows[0]),
    "max": max,
    "min": min,
    "cast": min,
    "where": lambda lows: min(lows[1:]),
}


def _has_ordinary_weights(dag: ComputeDAG, tensor: Tensor, constants: Constants | None) -> bool:
    """Whether the tensor is a sum of products with constant weights such as training gives."""
    for factor in dag.access.factors(tensor):
        if factor not in set(dag.bodies[tensor].args[0].args):
            continue  # it is checked at run time, so it is no plain read of weights
        load = factor.args[0] if is_op(factor, "cast") else factor
        if isinstance(load, Load) and load.source.constant:
            summed = [any(isinstance(v, Axis) and v.reduces for v in i.vars) for i in load.args]
            return constants is None or are_ordinary(constants[load.source], summed)
    return False


def are_ordinary(weights: np.ndarray, summed: list[bool]) -> bool:
    """Whether each filter has mixed signs and many different, inexact numbers, or is all zeros.

    A filter is what lies along the `summed` axes.
    """
    order = sorted(range(weights.ndim), key=summed.__getitem__)
    inner = tuple(place for place in order if summed[place])
    if not weights.size or not inner:
        return False
    high, low = weights.max(inner).reshape(-1), weights.min(inner).reshape(-1)
    alive = (high != 0) | (low != 0)
    if not (np.isfinite(high) & np.isfinite(low) & ((high > 0) & (low < 0) | ~alive)).all():
        return False
    shape = [weights.shape[place] for place in inner]
    picks = np.random.default_rng(0).permutation(math.prod(shape))[:_SAMPLED]
    at: Any = (..., *np.unravel_index(picks, shape))
    sample = weights.transpose(order)[at]
    sample = np.sort(np.abs(sample.reshape(len(alive), -1)[alive], dtype=np.float64))
    distinct = 1 + np.count_nonzero(np.diff(sample), axis=1)
    steps = np.ldexp(sample, _EXACT_BITS - np.frexp(sample[:, -1:])[1])
    exact = (steps == np.rint(steps)).all(1)
    dense = np.count_nonzero(sample, axis=1) > len(picks) // 4
    return bool(((distinct > min(len(picks) // 2, 12)) & dense & ~exact).all())
