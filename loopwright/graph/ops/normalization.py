"""Operators that rescale each row by a statistic of it: the softmax family and the norms."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from loopwright.compute_dag import Expr, Tensor, cast, compute, reduce_axis, where
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.tensor import reduce
from loopwright.errors import InputError, ShapeError
from loopwright.graph.ops.numerics import accumulator, check_floats, double, widen
from loopwright.graph.tracing.operator import Pattern, operator

Index = tuple[Expr, ...]


class Rows:
    """A shape, seen as rows that run along `axes`."""

    def __init__(self, x: Tensor, axes: Sequence[int]) -> None:
        if any(not -x.ndim <= axis < x.ndim for axis in axes):
            raise ShapeError(f"axes {list(axes)} are out of range for shape {x.shape}")
        self.shape, self.axes = x.shape, sorted({axis % x.ndim for axis in axes})
        self.length = index.product(x.shape[axis] for axis in self.axes)

    def of(self, at: Index) -> Index:
        """The row that an element is in."""
        return tuple(position for place, position in enumerate(at) if place not in self.axes)

    def reduce(self, op: str, term: Callable[[Index], Expr], name: str) -> Tensor:
        """One value for each row, from a term for each of its elements."""

        def row(*outer: Expr) -> Expr:
            inner = {axis: reduce_axis(self.shape[axis], f"k{axis}") for axis in self.axes}
            rest = iter(outer)
            at = tuple(inner[p] if p in inner else next(rest) for p in range(len(self.shape)))
            return reduce(op, term(at), list(inner.values()))

        return compute([n for p, n in enumerate(self.shape) if p not in self.axes], row, name)


@operator(Pattern.REDUCTION)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along `axis`."""
    check_floats("softmax", x)
    rows = Rows(x, [axis])
    peak = rows.reduce("max", lambda i: widen(x[i]), "peak")
    powers = compute(x.shape, lambda *i: fn.exp(widen(x[i]) - peak[rows.of(i)]), "exp")
    total = rows.reduce("sum", lambda i: powers[i], "total")
    scale = compute(total.shape, lambda *i: 1 / total[i], "scale")
    return compute(x.shape, lambda *i: cast(powers[i] * scale[rows.of(i)], x.dtype), "softmax")


@operator(Pattern.REDUCTION)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    check_floats("log_softmax", x)
    rows = Rows(x, [axis])
    peak = rows.reduce("max", lambda i: widen(x[i]), "peak")

    def shifted(at: Index) -> Expr:
        return widen(x[at]) - peak[rows.of(at)]

    # The peak's own 1 is kept out of the sum, where it would round away a row of tiny terms.
    rest = rows.reduce("sum", lambda i: where(shifted(i) == 0, 0, fn.exp(shifted(i))), "rest")
    peaks = rows.reduce("sum", lambda i: cast(shifted(i) == 0, rest.dtype), "peaks")
    offset = compute(rest.shape, lambda *i: fn.log1p(rest[i] + (peaks[i] - 1)), "offset")
    return compute(
        x.shape, lambda *i: cast(shifted(i) - offset[rows.of(i)], x.dtype), "log_softmax"
    )


@operator(Pattern.REDUCTION)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    """1 at the first largest element along `axis`, and 0 elsewhere."""
    rows = Rows(x, [axis])
    peak = rows.reduce("max", lambda i: x[i], "peak")

    def candidate(at: Index) -> Expr:
        return where((x[at] == peak[rows.of(at)]) | fn.isnan(x[at]), at[axis], rows.length)

    first = rows.reduce("min", candidate, "first")
    return compute(x.shape, lambda *i: cast(i[axis] == first[rows.of(i)], x.dtype), "hardmax")


@operator(Pattern.REDUCTION)
def normalize(
    x: Tensor, *, axes: Sequence[int] = (-1,), epsilon: float = 1e-5, center: bool = True
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) over `axes`; without `center`, the RMS norm.

    Layer, instance and group norms are this, followed by an element-wise scale and bias.
    """
    check_floats("normalize", x)
    rows, dtype = Rows(x, axes), accumulator(x.dtype)
    if center:
        # In a nearly flat row, the rounding of a float32 mean is as large as the deviations.
        # So the mean is taken in float64, and subtracted in two parts.
        total = rows.reduce("sum", lambda i: double(x[i]), "total")
        exact = compute(total.shape, lambda *i: total[i] / double(rows.length), "exact_mean")
        mean = compute(total.shape, lambda *i: cast(exact[i], dtype), "mean")
        rest = compute(total.shape, lambda *i: cast(exact[i] - mean[i], dtype), "mean_rest")

    def deviation(at: Index) -> Expr:
        return widen(x[at]) - mean[rows.of(at)] - rest[rows.of(at)] if center else widen(x[at])

    def reciprocal(*row: Expr) -> Expr:
        return cast(1 / fn.sqrt(squares[row] / double(rows.length) + epsilon), dtype)

    squares = rows.reduce("sum", lambda i: fn.square(double(deviation(i))), "squares")
    scale = compute(squares.shape, reciprocal, "scale")
    return compute(x.shape, lambda *i: cast(deviation(i) * scale[rows.of(i)], x.dtype), "normalize")


@operator(Pattern.OPAQUE)
def group_statistics(
    means: Tensor, variances: Tensor, *, groups: int, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Each group's mean and 1 / sqrt(variance + epsilon), from the moments of its channels."""
    batch, channels = means.shape
    size = index.as_extent(channels // groups)

    def average(term: Callable[[Expr, Expr, Expr], Expr], name: str) -> Tensor:
        k = reduce_axis(size)
        total = compute((batch, groups), lambda n, g: fn.sum(term(n, g, g * size + k), k), name)
        return compute(total.shape, lambda *i: total[i] / cast(size, total.dtype), f"{name}_mean")

    mean = average(lambda n, _, c: means[n, c], "total")
    spread = average(
        lambda n, g, c: variances[n, c] + fn.square(means[n, c] - mean[n, g]), "square"
    )
    return (
        compute(means.shape, lambda n, c: mean[n, c // size], "mean"),
        compute(means.shape, lambda n, c: 1 / fn.sqrt(spread[n, c // size] + epsilon), "scale"),
    )


@operator(Pattern.REDUCTION)
def lp_normalize(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    """`x` divided by its p-norm along `axis`; a row of zeros stays as it is."""
    check_floats("lp_normalize", x)
    if p not in (1, 2):
        raise InputError(f"lp_normalize takes p = 1 or 2, not {p}")
    rows = Rows(x, [axis])
    total = rows.reduce("sum", lambda i: abs(double(x[i])) ** p, "total")
    norm = total if p == 1 else compute(total.shape, lambda *i: fn.sqrt(total[i]), "norm")

    def scaled(*at: Expr) -> Expr:
        divisor = norm[rows.of(at)]
        return cast(where(divisor == 0, 0, double(x[at]) / divisor), x.dtype)

    return compute(x.shape, scaled, "lp_normalize")


@operator(Pattern.REDUCTION)
def local_response_norm(
    x: Tensor, *, size: int, alpha: float, beta: float, bias: float, axis: int = 1
) -> Tensor:
    """x / (bias + alpha * the mean square of `size` neighbours along `axis`) ** beta."""
    check_floats("local_response_norm", x)
    (axis,) = Rows(x, [axis]).axes
    if size < 1:
        raise InputError(f"local_response_norm needs a positive size, not {size}")

    def total(*at: Expr) -> Expr:
        k = reduce_axis(size)
        near = at[axis] + k - (size - 1) // 2
        value = fn.square(widen(x[*at[:axis], near, *at[axis + 1 :]]))
        return fn.sum(where((near >= 0) & (near < x.shape[axis]), value, 0), k)

    def scaled(*at: Expr) -> Expr:
        return cast(widen(x[at]) / (bias + alpha / size * squares[at]) ** beta, x.dtype)

    squares = compute(x.shape, total, "squares")
    return compute(x.shape, scaled, "local_response_norm")
