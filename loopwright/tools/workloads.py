"""Common operators by name, for the command line and the service: `matmul m=512 n=512 k=512`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from loopwright.compute_dag import (
    ComputeDAG,
    Expr,
    Extent,
    Tensor,
    compute,
    dim,
    placeholder,
    reduce_axis,
    where,
)
from loopwright.compute_dag import functions as fn
from loopwright.errors import InputError, ShapeError, suggest

_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "none": lambda x: x,
    "relu": lambda x: fn.maximum(x, 0),
    "gelu": lambda x: x * (fn.erf(x * 0.5**0.5) + 1) * 0.5,
}
_CHOICES = {"activation": tuple(_ACTIVATIONS), "dtype": ("float32", "float64", "float16")}


def matmul(m: Extent, n: Extent, k: Extent, dtype: str = "float32") -> ComputeDAG:
    """a[m, k] times b[k, n]; both are inputs."""
    a, b = placeholder((m, k), dtype, "a"), placeholder((k, n), dtype, "b")
    r = reduce_axis(k)
    return ComputeDAG([a, b, compute((m, n), lambda i, j: fn.sum(a[i, r] * b[r, j], r), "c")])


def batch_matmul(
    batch: Extent, m: Extent, n: Extent, k: Extent, dtype: str = "float32"
) -> ComputeDAG:
    """a[batch, m, k] times b[batch, k, n]; both are inputs."""
    a, b = placeholder((batch, m, k), dtype, "a"), placeholder((batch, k, n), dtype, "b")
    r = reduce_axis(k)
    c = compute((batch, m, n), lambda p, i, j: fn.sum(a[p, i, r] * b[p, r, j], r), "c")
    return ComputeDAG([a, b, c])


def dense(
    m: Extent, n: int, k: int, activation: str = "none", dtype: str = "float32"
) -> ComputeDAG:
    """x[m, k] times the constant w[k, n], plus a constant bias."""
    x = placeholder((m, k), dtype, "x")
    w = placeholder((k, n), dtype, "w", constant=True)
    bias = placeholder((n,), dtype, "bias", constant=True)
    r = reduce_axis(k)
    product = compute((m, n), lambda i, j: fn.sum(x[i, r] * w[r, j], r), "product")
    y = compute((m, n), lambda i, j: _ACTIVATIONS[activation](product[i, j] + bias[j]), "y")
    return ComputeDAG([x, w, bias, y])


def conv2d(
    channels: int,
    filters: int,
    height: int,
    width: int,
    kernel: int = 3,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
    batch: Extent = 1,
    activation: str = "none",
    dtype: str = "float32",
) -> ComputeDAG:
    """An NCHW image under constant square filters, plus a constant bias."""
    if channels % groups or filters % groups:
        raise ShapeError(f"{groups} groups do not divide {channels} channels and {filters} filters")
    reach = (kernel - 1) * dilation + 1
    if reach > min(height, width) + 2 * padding:
        raise ShapeError(f"a kernel that spans {reach} does not fit a {height}x{width} image")
    depth = channels // groups
    x = placeholder((batch, channels, height, width), dtype, "x")
    w = placeholder((filters, depth, kernel, kernel), dtype, "w", constant=True)
    bias = placeholder((filters,), dtype, "bias", constant=True)
    padded = _pad(x, padding)
    c, ky, kx = reduce_axis(depth, "c"), reduce_axis(kernel, "ky"), reduce_axis(kernel, "kx")

    def convolve(n: Expr, f: Expr, i: Expr, j: Expr) -> Expr:
        channel = f // (filters // groups) * depth + c
        pixel = padded[n, channel, i * stride + ky * dilation, j * stride + kx * dilation]
        return fn.sum(pixel * w[f, c, ky, kx], [c, ky, kx])

    area = [(side + 2 * padding - reach) // stride + 1 for side in (height, width)]
    conv = compute((batch, filters, *area), convolve, "conv")
    finish = _ACTIVATIONS[activation]
    y = compute(conv.shape, lambda n, f, i, j: finish(conv[n, f, i, j] + bias[f]), "y")
    return ComputeDAG([x, w, bias, y])


def depthwise_conv2d(
    channels: int,
    height: int,
    width: int,
    kernel: int = 3,
    stride: int = 1,
    padding: int = 0,
    batch: Extent = 1,
    activation: str = "none",
    dtype: str = "float32",
) -> ComputeDAG:
    """conv2d with one filter for each channel."""
    window = (kernel, stride, padding, 1)
    return conv2d(channels, channels, height, width, *window, channels, batch, activation, dtype)


def softmax(m: Extent, n: Extent, dtype: str = "float32") -> ComputeDAG:
    """Over each row of x[m, n]."""
    x = placeholder((m, n), dtype, "x")
    return ComputeDAG([x, _softmax(x)])


def layer_norm(m: Extent, n: int, dtype: str = "float32") -> ComputeDAG:
    """Over each row of x[m, n], with a constant scale and bias."""
    x = placeholder((m, n), dtype, "x")
    scale = placeholder((n,), dtype, "scale", constant=True)
    bias = placeholder((n,), dtype, "bias", constant=True)
    r, s = reduce_axis(n), reduce_axis(n)
    total = compute((m,), lambda i: fn.sum(x[i, r], r), "total")
    centred = compute((m, n), lambda i, j: x[i, j] - total[i] * (1 / n), "centred")
    squares = compute((m,), lambda i: fn.sum(centred[i, s] * centred[i, s], s), "squares")
    factor = compute((m,), lambda i: 1 / fn.sqrt(squares[i] * (1 / n) + 1e-5), "factor")
    y = compute((m, n), lambda i, j: centred[i, j] * factor[i] * scale[j] + bias[j], "y")
    return ComputeDAG([x, scale, bias, y])


def attention(heads: Extent, length: Extent, depth: int, dtype: str = "float32") -> ComputeDAG:
    """softmax(q k' / sqrt(depth)) v, where each is [heads, length, depth]."""
    q, k, v = (placeholder((heads, length, depth), dtype, name) for name in "qkv")
    d, t = reduce_axis(depth, "d"), reduce_axis(length, "t")
    square = (heads, length, length)
    dots = compute(square, lambda h, i, j: fn.sum(q[h, i, d] * k[h, j, d], d), "dots")
    weights = _softmax(compute(square, lambda h, i, j: dots[h, i, j] * depth**-0.5, "scores"))
    y = compute(q.shape, lambda h, i, j: fn.sum(weights[h, i, t] * v[h, t, j], t), "y")
    return ComputeDAG([q, k, v, y])


def _pad(x: Tensor, by: int) -> Tensor:
    batch, channels, height, width = x.shape

    def pixel(n: Expr, c: Expr, i: Expr, j: Expr) -> Expr:
        inside = (i >= by) & (i < height + by) & (j >= by) & (j < width + by)
        return where(inside, x[n, c, i - by, j - by], 0)

    return compute((batch, channels, height + 2 * by, width + 2 * by), pixel, "padded") if by else x


def _softmax(x: Tensor) -> Tensor:
    r, s = reduce_axis(x.shape[-1]), reduce_axis(x.shape[-1])
    peak = compute(x.shape[:-1], lambda *row: fn.max(x[*row, r], r), "peak")
    powers = compute(x.shape, lambda *at: fn.exp(x[at] - peak[at[:-1]]), "powers")
    total = compute(x.shape[:-1], lambda *row: fn.sum(powers[*row, s], s), "total")
    return compute(x.shape, lambda *at: powers[at] / total[at[:-1]], "softmax")


_ALL: tuple[Callable[..., ComputeDAG], ...] = (
    *(matmul, batch_matmul, dense, conv2d, depthwise_conv2d),
    *(softmax, layer_norm, attention),
)
WORKLOADS = {define.__name__: define for define in _ALL}


def parameters_of(op: str) -> dict[str, int | str | None]:
    """Each parameter's default; None where it is required."""
    if op not in WORKLOADS:
        raise InputError(f"unknown workload {op!r:.80}; {suggest(op, WORKLOADS)}")
    found = inspect.signature(WORKLOADS[op]).parameters.values()
    return {p.name: None if p.default is p.empty else p.default for p in found}


def named_workload(op: str, params: Mapping[str, Any]) -> ComputeDAG:
    """The DAG of a workload. A size that is given as a name is known only at run time."""
    defaults = parameters_of(op)
    if unknown := [name for name in params if name not in defaults]:
        raise InputError(f"{op} has no parameter {unknown[0]!r}; {suggest(unknown[0], defaults)}")
    if missing := [
        name for name, value in defaults.items() if value is None and name not in params
    ]:
        raise InputError(f"{op} needs a size for {', '.join(missing)}")
    declared = inspect.signature(WORKLOADS[op]).parameters
    return WORKLOADS[op](**{name: _value(op, declared[name], v) for name, v in params.items()})


def _value(op: str, parameter: inspect.Parameter, value: Any) -> Extent | str:
    name = parameter.name
    if name in _CHOICES:
        if value not in _CHOICES[name]:
            raise InputError(f"{op} has no {name} {value!r:.80}; {suggest(value, _CHOICES[name])}")
        return str(value)
    may_vary = parameter.annotation == "Extent"
    if may_vary and isinstance(value, str) and value.isidentifier():
        return dim(value)
    least = 0 if name == "padding" else 1
    if type(value) is not int or not least <= value < 2**40:
        also = ", or the name of a run-time dimension" * may_vary
        raise InputError(
            f"{name} of {op} must be a whole number from {least} to 2^40{also}, not {value!r:.80}"
        )
    return value
