"""NumPy's broadcasting for operators, where an extent may turn out to be 1 only at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from loopwright.compute_dag import Expr, Extent, Tensor, compute
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import Operand
from loopwright.graph.ir.types import Shape
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.builder import require, simplify

_MESSAGE = "cannot broadcast operands of shapes {} and {}: dimension {} is {} against {}"


def broadcast_shapes(*shapes: Sequence[Extent]) -> Shape:
    """The shape that all of these stretch to, with a guard wherever that is in doubt."""
    result: Shape = ()
    for shape in map(tuple, shapes):
        rank = max(len(result), len(shape))
        left, right = ((1,) * (rank - len(s)) + s for s in (result, shape))
        result = tuple(
            _join(a, b, (result, shape, axis, a, b))
            for axis, (a, b) in enumerate(zip(left, right, strict=True))
        )
    return tuple(map(simplify, result))


def _join(a: Extent, b: Extent, shown: tuple[object, ...]) -> Extent:
    a, b = simplify(a), simplify(b)
    if a == b or b == 1 or b in _covered(a):
        return a
    if a == 1 or a in _covered(b):
        return b
    a_stretches, b_stretches = _may_stretch(a, b), _may_stretch(b, a)
    if not (a_stretches or b_stretches):
        return builder.same(a, b, _MESSAGE, *shown)
    fits = index.as_index(a) == b
    for extent, stretches in ((a, a_stretches), (b, b_stretches)):
        fits = fits | (extent == 1) if stretches else fits
    require(fits, _MESSAGE, *shown)
    result = b if a_stretches else a
    if a_stretches and b_stretches:
        result = builder.name_size(scalar.where(a == 1, b, a))
    for extent in (a, b):  # implied by the guard, but in the form that proves reads safe
        require(extent >= scalar.apply("min", result, 1), _MESSAGE, *shown)
    builder.current().memo["covers", result] = _covered(result) | _covered(a) | _covered(b) | {a, b}
    return result


def _covered(extent: Extent) -> frozenset[Extent]:
    """The extents that are known to be 1 or equal to this one."""
    found: frozenset[Extent] = builder.current().memo.get(("covers", extent), frozenset())
    return found


def _may_stretch(a: Extent, b: Extent) -> bool:
    """Whether `a` can be 1 while `b` is not. `min(n, 512)` against `n` cannot."""
    if isinstance(a, int):
        return False
    known, other = builder.current().shape_env, index.as_index(b)
    if known.holds(a != 1) or known.holds(other == 1, [a == 1]):
        return False
    return not all(known.holds(a != 1, [case]) for case in (other >= 2, other <= 0))


def broadcast_indices(
    shape: Sequence[Extent], at: Sequence[Expr], full: Sequence[Extent]
) -> tuple[Extent, ...]:
    """Where an operand of `shape` is read for the element `at` of the broadcast shape `full`."""
    skipped = len(full) - len(shape)
    return tuple(map(_position, shape, at[skipped:], full[skipped:]))


def _position(extent: Extent, at: Expr, full: Extent) -> Extent:
    extent, full = simplify(extent), simplify(full)
    if extent == full:
        return at
    return 0 if extent == 1 else scalar.where(extent < full, 0, at)


def broadcast_read(x: Tensor, at: Sequence[Expr], full: Sequence[Extent]) -> Expr:
    """The element of `x` for the element `at` of the broadcast shape `full`."""
    positions = broadcast_indices(x.shape, at, full)
    if not positions or isinstance(positions[-1], int) or positions[-1] is at[-1]:
        return x[positions]
    # Two versions of the innermost read, so that each is a plain vector access.
    stretched = simplify(x.shape[-1]) < simplify(full[-1])
    return scalar.where(stretched, x[(*positions[:-1], 0)], x[(*positions[:-1], at[-1])])


def elementwise(function: Callable[..., Operand], *operands: Tensor, name: str = "map") -> Tensor:
    """`function` of the operands' elements, after broadcasting."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    return compute(
        shape, lambda *at: function(*(broadcast_read(x, at, shape) for x in operands)), name
    )
