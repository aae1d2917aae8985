"""Choosing between many classes with one binary classifier for each pair of them.

The pairs are in the order (0, 1), (0, 2), ..., (1, 2), ..., as in LIBSVM.
"""

from __future__ import annotations

from loopwright.compute_dag import Tensor
from loopwright.compute_dag.expr.dtypes import INDEX
from loopwright.graph.ops.routines.defining import routine
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.lowering import ir
from loopwright.script import Array, empty, parallel, zeros

# LIBSVM's limits. Its probabilities are only this exact, so to agree one must stop where it does.
_MOST_SWEEPS, _TOLERANCE = 100, 0.005


def _one_versus_one_script(
    kernels: Array, coefficients: Array, starts: Array, offsets: Array, scores: Array, best: Array
) -> None:
    classes = starts.size - 1
    for row in parallel(kernels.shape[0]):
        votes, pair = zeros(classes), 0
        for a in range(classes):
            for b in range(a + 1, classes):
                score = float(offsets[pair])
                for own, other in ((a, b - 1), (b, a)):
                    for vector in range(starts[own], starts[own + 1]):
                        score += float(coefficients[other, vector]) * float(kernels[row, vector])
                scores[row, pair] = score
                votes[a if score > 0 else b] += 1
                pair += 1
        winner = 0
        for a in range(classes):
            if votes[a] > votes[winner]:
                winner = a
        best[row] = winner


@operator(Pattern.OPAQUE)
def one_versus_one(
    kernels: Tensor, coefficients: Tensor, starts: Tensor, offsets: Tensor
) -> ir.Function:
    """Each pair's decision value, and the class that wins most pairs, for each row of `kernels`.

    `starts` delimits each class's support vectors. A vector has a coefficient for each other class.
    """
    rows = kernels.shape[0]
    results = [(kernels.dtype, (rows, offsets.shape[0])), (INDEX, (rows,))]
    return routine(_one_versus_one_script, [kernels, coefficients, starts, offsets], results)


def _coupling_script(wins: Array, out: Array) -> None:
    classes = out.shape[1]
    for row in parallel(out.shape[0]):
        q, p = zeros((classes, classes), "float64"), empty(classes, "float64")
        gradient, pair = empty(classes, "float64"), 0
        for a in range(classes):
            p[a] = 1 / classes
            for b in range(a + 1, classes):
                win = float(wins[row, pair])
                q[a, a] += (1 - win) * (1 - win)
                q[b, b] += win * win
                q[a, b] = q[b, a] = -win * (1 - win)
                pair += 1
        for _ in range(_MOST_SWEEPS):
            if _residual(q, p, gradient) < _TOLERANCE / classes:
                break
            for a in range(classes):
                change = (_dot(p, gradient) - gradient[a]) / q[a, a]
                p[a] += change
                for b in range(classes):
                    p[b] /= 1 + change
                    gradient[b] = (gradient[b] + change * q[a, b]) / (1 + change)
        for a in range(classes):
            out[row, a] = p[a]


def _dot(left: Array, right: Array) -> float:
    total = 0.0
    for i in range(left.size):
        total += left[i] * right[i]
    return total


def _residual(q: Array, p: Array, gradient: Array) -> float:
    """Sets `gradient` to Qp, whose elements all equal p'Qp at the optimum."""
    for a in range(p.size):
        gradient[a] = _dot(q[a], p)
    level, worst = _dot(p, gradient), 0.0
    for a in range(p.size):
        worst = max(worst, abs(gradient[a] - level))
    return worst


@operator(Pattern.OPAQUE)
def couple_pairs(wins: Tensor, *, classes: int) -> ir.Function:
    """Each class's probability, from the probability that the first class of each pair wins.

    This is the second method of Wu, Lin and Weng (2004), which minimises p'Qp.
    """
    return routine(_coupling_script, [wins], [(wins.dtype, (wins.shape[0], classes))])
