"""The correctness check: chosen points of the outputs, evaluated in float64 with NumPy.

It shares nothing with schedules or code generation. Only the points of each stage that the chosen
outputs depend on are computed, so its cost does not grow with the size of the outputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from loopwright.compute_dag import ComputeDAG, Dim, Expr, Load, Reduce, Tensor, Var
from loopwright.compute_dag.evaluate import clamped_read, evaluate_expr, size_of
from loopwright.scheduler.measure import bounded
from loopwright.scheduler.measure.bounded import Bounded, distance, widen

Points = Mapping[Tensor, np.ndarray]  # sorted flat positions

_POINTS = 320
_TERM_BUDGET = 1_500_000  # about 50 ms
_CHUNK = 1 << 16  # terms held at once
_SUSPECTS = 3


class Reference:
    def __init__(self, dag: ComputeDAG, inputs: Sequence[np.ndarray], sizes: Mapping[str, int]):
        self._dag, self._sizes = dag, sizes
        self._inputs = dict(zip(dag.inputs, inputs, strict=True))
        self._shapes = {t: tuple(size_of(e, sizes) for e in t.shape) for t in dag.tensors}
        self._needed = self._affordable_points()
        self._expected: dict[bool, dict[Tensor, Bounded]] = {}
        self._accepted: Sequence[np.ndarray] | None = None

    def finite_share(self) -> float:
        """How much of the expected output is finite; NaN everywhere would check nothing."""
        values = np.concatenate([self._sampled(False)[t].value for t in self._dag.outputs])
        return float(np.isfinite(values).mean()) if values.size else 1.0

    def mismatch(self, outputs: Sequence[np.ndarray], *, winograd: bool = False) -> str | None:
        """What is wrong with a kernel's outputs, which were filled with NaN before it ran."""
        with np.errstate(all="ignore"):
            problem = self._compare(outputs, self._needed, self._sampled(winograd))
            if problem is None and (suspects := self._suspects(outputs)):
                needed = self._dependencies(suspects)
                assert needed is not None
                problem = self._compare(outputs, needed, self._evaluate(needed, winograd))
        if problem is None and self._accepted is None:
            self._accepted = [output.copy() for output in outputs]
        return problem

    def _sampled(self, winograd: bool) -> dict[Tensor, Bounded]:
        if winograd not in self._expected:
            with np.errstate(all="ignore"):
                self._expected[winograd] = self._evaluate(self._needed, winograd)
        return self._expected[winograd]

    def _suspects(self, outputs: Sequence[np.ndarray]) -> Points:
        """Where to look for a fault that is confined to a few elements: the points that differ
        most from the first accepted kernel's. They too are checked against the reference."""
        found = {}
        for place, (tensor, output) in enumerate(zip(self._dag.outputs, outputs, strict=True)):
            if self._accepted is None:
                gaps = 1.0 * ~np.isfinite(output).reshape(-1)
            else:
                gaps = distance(output, self._accepted[place]).reshape(-1)
            if (largest := gaps.max(initial=0)) > 0:
                worst = np.flatnonzero(gaps >= largest / 2)
                spread = worst[np.linspace(0, len(worst) - 1, _SUSPECTS).astype(int)]
                found[tensor] = np.union1d(spread, [gaps.argmax()])
        return found

    def _compare(
        self, outputs: Sequence[np.ndarray], points: Points, expected: Mapping[Tensor, Bounded]
    ) -> str | None:
        for tensor, output in zip(self._dag.outputs, outputs, strict=True):
            value, error = expected[tensor]
            got = widen(output.reshape(-1)[points[tensor]])
            allowed = np.zeros(value.shape) if error is None else error
            if (wrong := np.flatnonzero(distance(got, value) > allowed)).size:
                first = wrong[0]
                at = [int(i) for i in _unravel(points[tensor][first], output.shape)]
                return (
                    f"{tensor.name}{at} is {got[first]}, not {value[first]} within "
                    f"{allowed[first]:.2g} ({wrong.size} of {got.size} checked points differ)"
                )
        return None

    def _affordable_points(self) -> Points:
        """Scattered points if they are cheap; else points of a few rows, which share work."""
        rng = np.random.default_rng(0)
        for rows in (_POINTS, 32, 8):
            chosen = {t: _sample(self._shapes[t], rows, rng) for t in self._dag.outputs}
            if (needed := self._dependencies(chosen, _TERM_BUDGET)) is not None:
                return needed
        needed = self._dependencies(
            {t: _sample(self._shapes[t], 2, rng, _POINTS // 5) for t in self._dag.outputs}
        )
        assert needed is not None
        return needed

    def _dependencies(self, wanted: Points, budget: float = math.inf) -> Points | None:
        """The points of every stage that `wanted` needs; None if they cost too many terms."""
        marks = {t: np.zeros(math.prod(self._shapes[t]), bool) for t in self._dag.computed}
        for tensor, points in wanted.items():
            marks[tensor][points] = True
        needed = {}
        for tensor in reversed(self._dag.computed):
            needed[tensor] = points = np.flatnonzero(marks[tensor])
            budget -= len(points) * math.prod(self._span(tensor))
            if budget < 0:
                return None
            loads = [load for load in self._dag.bodies[tensor].loads() if load.source in marks]
            for values, _ in self._chunks(tensor, points) if loads else ():
                for load in loads:
                    if any(index.reads for index in load.args):  # could be any of them
                        marks[load.source][:] = True
                    elif marks[load.source].size:
                        at = [evaluate_expr(index, values) for index in load.args]
                        marks[load.source][self._flat(load.source, at)] = True
        return needed

    def _evaluate(self, needed: Points, winograd: bool) -> dict[Tensor, Bounded]:
        done: dict[Tensor, Bounded] = {}
        for tensor in self._dag.computed:
            body, parts = self._dag.bodies[tensor], []
            term = body.args[0] if isinstance(body, Reduce) else body
            for values, shape in self._chunks(tensor, needed[tensor]):
                value, error = self._term(term, values, needed, done)
                error = None if error is None else np.broadcast_to(error, shape)
                part = Bounded(np.broadcast_to(value, shape), error)
                parts.append(
                    bounded.reduce(body, part, winograd) if isinstance(body, Reduce) else part
                )
            done[tensor] = _join(parts, tensor.dtype)
        return done

    def _term(
        self, term: Expr, values: Mapping[Expr, Any], needed: Points, done: Mapping[Tensor, Bounded]
    ) -> Bounded:
        found: dict[Expr, Bounded] = {}
        for node in term.walk():
            args = [found[arg] for arg in node.args]
            if isinstance(node, Var):
                found[node] = Bounded(np.asarray(values[node], node.dtype))
            elif isinstance(node, Load):
                value, error = self._read(node.source, [arg.value for arg in args], needed, done)
                for arg in args:
                    if arg.error is not None:
                        error = np.where(arg.error > 0, np.inf, 0 if error is None else error)
                found[node] = Bounded(value, error)
            else:
                found[node] = bounded.apply(node, args)
        return found[term]

    def _read(
        self, source: Tensor, at: list[np.ndarray], needed: Points, done: Mapping[Tensor, Bounded]
    ) -> Bounded:
        if source in self._inputs:
            return Bounded(widen(clamped_read(self._inputs[source], tuple(at))))
        value, error = done[source]
        if not value.size:
            return Bounded(clamped_read(value, (np.asarray(sum(at)),)))
        places = np.searchsorted(needed[source], self._flat(source, at))
        return Bounded(value[places], None if error is None else error[places])

    def _flat(self, tensor: Tensor, at: Sequence[np.ndarray]) -> np.ndarray:
        """Indices are clamped, because both sides of a `where` are evaluated."""
        flat = np.zeros((), np.int64)
        for index, extent in zip(at, self._shapes[tensor], strict=True):
            flat = flat * extent + np.clip(index, 0, extent - 1)
        return flat

    def _span(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(max(size_of(axis.extent, self._sizes), 0) for axis in tensor.reduce_axes)

    def _chunks(
        self, tensor: Tensor, points: np.ndarray
    ) -> Iterator[tuple[dict[Expr, Any], tuple[int, int]]]:
        """The values of the variables over a grid of (some points) x (every term)."""
        if not len(points):
            return
        span = self._span(tensor)
        terms = math.prod(span)
        values: dict[Expr, Any] = {Dim(name): size for name, size in self._sizes.items()}
        grid = np.indices(span).reshape(len(span), 1, terms)
        values.update(zip(tensor.reduce_axes, grid, strict=True))
        step = max(_CHUNK // max(terms, 1), 1)
        for start in range(0, len(points), step):
            some = points[start : start + step]
            # Not a column as its argument: NumPy 2.4's unravel_index gets long ones wrong.
            columns = [index[:, None] for index in _unravel(some, self._shapes[tensor])]
            values.update(zip(tensor.axes, columns, strict=True))
            yield values, (len(some), terms)


def _unravel(flat: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    return np.unravel_index(flat, shape) if shape else ()


def _join(parts: Sequence[Bounded], dtype: str) -> Bounded:
    value = np.concatenate([widen(np.zeros(0, dtype)), *(p.value.reshape(-1) for p in parts)])
    if all(part.error is None for part in parts):
        return Bounded(value)
    return Bounded(value, np.concatenate([np.reshape(part.error, -1) for part in parts]))


def _sample(
    shape: tuple[int, ...], rows: int, rng: np.random.Generator, count: int = _POINTS
) -> np.ndarray:
    """Flat positions in at most `rows` rows. Edges, where tiles are cut short, are favoured."""
    if math.prod(shape) <= count:
        return np.arange(math.prod(shape))

    def along(extent: int, number: int) -> np.ndarray:
        edges = rng.choice([0, extent - 1, extent - 1, max(extent - 2, 0)], number)
        picked = np.where(rng.random(number) < 0.25, edges, rng.integers(extent, size=number))
        picked[0], picked[-1] = 0, extent - 1
        return picked

    starts = np.zeros(rows, np.int64)
    for extent in shape[:-1]:
        starts = starts * extent + along(extent, rows)
    return np.unique(np.resize(starts, count) * shape[-1] + along(shape[-1], count))
