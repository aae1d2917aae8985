"""Finds the norms, softmax and GELU that exporters spell out in basic operators."""

from __future__ import annotations

import math
from collections.abc import Iterator

from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ops.layers import group_norm
from loopwright.graph.ops.normalization import normalize, softmax
from loopwright.graph.passes.matching import Matcher, applied, either_way, number, scaled
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import array_of, shape_now
from loopwright.graph.tracing.values import view

Axes = tuple[int, ...]


class RecognizeIdioms(Matcher):
    def replace(self, old: ir.Apply) -> Node | None:
        if old.dtype not in FLOATS:
            return None
        norms = (self._norm, self._distributed_norm, self._group_norm)
        for rule in (*norms, self._softmax, self._smooth_division):
            if (new := rule(old)) is not None:
                return new
        return None

    def _norm(self, old: ir.Apply) -> Node | None:
        """d / sqrt(mean(d * d) + epsilon), where d is x - mean(x), or x itself for an RMS norm."""
        for deviation, variance in _over_roots(old):
            if (spread := _mean_square(variance)) is not None and spread[0] is deviation:
                _, axes, epsilon = spread
                x = _uncentered(deviation, axes)
                source = self.new(deviation if x is None else x)
                y: Node = normalize(source, axes=axes, epsilon=epsilon, center=x is not None)
                return y
        return None

    def _distributed_norm(self, old: ir.Apply) -> Node | None:
        """x * f + (bias - mean(x) * f), where f = scale / sqrt(variance + epsilon), as in Keras."""
        for product, shift in either_way(old, "add"):
            if not is_apply(shift, "subtract"):
                continue
            for mean, factor in either_way(shift.args[1], "multiply"):
                for scale, variance in _over_roots(factor):
                    if (spread := _mean_square(variance)) is None:
                        continue
                    deviation, axes, epsilon = spread
                    x = _uncentered(deviation, axes)
                    if x is None or mean is not deviation.args[1]:
                        continue
                    if (x, factor) in either_way(product, "multiply"):
                        y: Node = normalize(self.new(x), axes=axes, epsilon=epsilon)
                        return y * self.new(scale) + self.new(shift.args[0])
        return None

    def _group_norm(self, old: ir.Apply) -> Node | None:
        """PyTorch's spelling: an instance norm of x as [batch, groups, rest], reshaped back."""
        if not is_apply(old, "view") or old.ndim < 3:
            return None
        inner = old.args[0]
        inner = inner.args[0] if is_apply(inner, "cast") and old.dtype == "float16" else inner
        norm = applied(_without_unit_affine(inner), "normalize")
        if norm is None or (norm.ndim, norm.attrs["axes"], norm.attrs["center"]) != (3, (2,), True):
            return None
        shape, (batch, groups, _) = shape_now(old), shape_now(norm)
        if not (isinstance(groups, int) and isinstance(channels := shape[1], int)):
            return None
        if shape[0] != batch or not 0 < groups <= channels or channels % groups:
            return None
        y = group_norm(view(self.new(norm.args[0]), shape), groups, norm.attrs["epsilon"])
        return y.astype(old.dtype)

    def _softmax(self, old: ir.Apply) -> Node | None:
        """e / sum(e), where e = exp(x - max(x))."""
        for powers, total in _quotients(old):
            summed = _reduction(total, "sum")
            if summed is None or summed[0] is not powers or not is_apply(powers, "exp"):
                continue
            if len(summed[1]) == 1 and is_apply(shifted := powers.args[0], "subtract"):
                x, peak = shifted.args
                if _reduction(peak, "max") == (x, summed[1]):
                    y: Node = softmax(self.new(x), axis=summed[1][0])
                    return y
        return None

    def _smooth_division(self, old: ir.Apply) -> Node | None:
        """x / c becomes x * (1 / c) before a smooth function such as erf, where it is harmless."""
        smooth = is_apply(self.sole_user(old), "erf", "tanh", "sigmoid", "exp", "softmax")
        if smooth and is_apply(old, "divide") and old.dtype != "float16" and (found := scaled(old)):
            x, factor = found
            return self.new(x) * factor if 1e-30 < abs(factor) < 1e30 else None
        return None


def _without_unit_affine(node: Node) -> Node:
    """x, where the node is x * 1 + 0."""
    for name, neutral in (("add", 0), ("multiply", 1)):
        if is_apply(node, name) and node.args[0].type == node.type:
            array = array_of(node.args[1])
            node = node.args[0] if array is not None and (array == neutral).all() else node
    return node


def _quotients(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each way to read the node as a / b."""
    if is_apply(node, "divide"):
        yield node.args[0], node.args[1]
    for a, factor in either_way(node, "multiply"):
        inverts = is_apply(factor, "divide") and number(factor.args[0]) == 1
        if inverts or is_apply(factor, "reciprocal"):
            yield a, factor.args[-1]


def _over_roots(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each way to read the node as a / sqrt(b)."""
    for a, root in _quotients(node):
        if is_apply(root, "sqrt") or _is_power(root, 0.5):
            yield a, root.args[0]
    for a, factor in either_way(node, "multiply"):
        if _is_power(factor, -0.5):
            yield a, factor.args[0]


def _is_power(node: Node, exponent: float) -> bool:
    return is_apply(node, "power") and number(node.args[1]) == exponent


def _mean_square(inner: Node) -> tuple[Node, Axes, float] | None:
    """(d, axes, epsilon) where the node is mean(d * d) + epsilon."""
    for variance, epsilon in [(inner, 0.0), *((v, number(e)) for v, e in either_way(inner, "add"))]:
        if epsilon is not None and (mean := _mean(variance)) is not None:
            square, axes = mean
            twice = is_apply(square, "multiply") and square.args[0] is square.args[1]
            if twice or is_apply(square, "square") or _is_power(square, 2):
                return square.args[0], axes, epsilon
    return None


def _reduction(node: Node, name: str) -> tuple[Node, Axes] | None:
    """(x, axes) where the node reduces x, and broadcasts back along those axes."""
    found = applied(node.args[0] if is_apply(node, "view") else node, name)
    if found is None:
        return None
    x, axes = found.args[0], found.attrs["axes"]
    kept = tuple(1 if place in axes else extent for place, extent in enumerate(x.shape))
    return (x, axes) if axes and node.shape == kept and node.ndim == x.ndim else None


def _mean(node: Node) -> tuple[Node, Axes] | None:
    if (found := scaled(node)) is None:
        return _reduction(node, "mean")
    if (total := _reduction(found[0], "sum")) is not None:
        count = index.product(total[0].shape[axis] for axis in total[1])
        if isinstance(count, int) and math.isclose(count * found[1], 1, rel_tol=1e-7):
            return total
    return None


def _uncentered(deviation: Node, axes: Axes) -> Node | None:
    """x, where the node is x - mean(x) over these axes."""
    if is_apply(deviation, "subtract") and _mean(deviation.args[1]) == (deviation.args[0], axes):
        return deviation.args[0]
    return None
