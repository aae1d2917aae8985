"""Steps that the rewrites look for: products, convolutions, norms and attention."""

import numpy as np

from tests.support.onnx import random_operands as o
from tests.support.onnx.growing import need

F = np.float32


def _affine(m, rng, y, shape):
    for _ in range(rng.randint(0, 2)):
        operands = [y, m.weights(*rng.choice([shape, shape, ()]))]
        y = m.op(rng.choice(["Add", "Mul", "Sub"]), *operands[:: rng.choice([1, 1, -1])])
    return y


def _times(m, a, b):
    """onnxruntime leaves a sum of no terms unwritten, and does not stretch a batch of 1 to 0."""
    m.keep(lambda s: a.arrays[s].shape[-1] > 0)
    return m.op("MatMul", a, b)


def matmul(m, rng, x):
    need(x.ndim)
    *batch, depth = m.shape(x)
    width = rng.choice([m.fixed(rng.choice([1, 4, 6, 17])), *m.shape(rng.choice(m.values))])
    batch = o.thinned(m, rng, batch[:-1]) if rng.random() < 0.5 else []
    if rng.random() < 0.6:
        return _times(m, x, o.tensor(m, rng, [*batch, depth, width], x.dtype))
    other = o.tensor(m, rng, [*batch, width, depth], x.dtype)
    if x.ndim == other.ndim == 2:
        bias = o.tensor(m, rng, o.thinned(m, rng, [width]), x.dtype)
        return m.op("Gemm", o.filled(m, x, 1), other, bias, transB=1, alpha=rng.choice([1.0, 0.5]))
    return _times(m, x, _swapped(m, other))


def _swapped(m, x):
    return m.op("Transpose", x, perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _with_fixed_axis(m, rng, x, place):
    """`x`, transposed if need be so that the axis at `place` has a fixed size; and that size."""
    shape, order = m.shape(x), list(range(x.ndim))
    fixed = [axis for axis in order if o.is_fixed(shape[axis]) and shape[axis][0]]
    need(fixed)
    if (axis := order[place]) not in fixed or rng.random() < 0.2:
        order.remove(axis := rng.choice(fixed))
        order.insert(place % x.ndim, axis)
        x = m.op("Transpose", x, perm=order)
    return x, shape[axis][0]


def siblings(m, rng, x):
    x, depth = _with_fixed_axis(m, rng, x, -1)
    seed, width, made = rng.random(), rng.choice([1, 4, 8]), []
    for _ in range(rng.randint(1, 3)):
        alike = type(rng)(seed) if rng.random() < 0.8 else rng
        width = rng.choice([width, width, 3])
        y = _affine(m, alike, m.op("MatMul", x, m.weights(depth, width)), (width,))
        made.append(m.op("Relu", y) if alike.random() < 0.3 else y)
    m.values += made
    return m.op("Concat", *made[::-1], axis=-1) if rng.random() < 0.5 else made[0]


def _sliding(m, rng, x, taps):
    """The attributes of a window, after giving up the samples that are smaller than it."""
    pads = [rng.randint(0, size // 2) for size in taps * 2]
    least = [size - a - b for size, a, b in zip(taps, pads, pads[len(taps) :], strict=False)]
    m.keep(lambda s: (np.array(x.arrays[s].shape[2:]) >= least).all())
    o.filled(m, x, 1)
    margins = {"pads": pads} if rng.random() < 0.8 else {"auto_pad": "SAME_UPPER"}
    strides = [min(rng.choice([1, 1, 2]), size + ("pads" in margins)) for size in taps]
    return {"kernel_shape": taps, "strides": strides, **margins}


def convolve(m, rng, x):
    need(x.ndim in (3, 4))
    x, channels = _with_fixed_axis(m, rng, x, 1)
    space = x.ndim - 2
    if rng.random() < 0.3:
        m.values.append(x)
        x = m.op("LeakyRelu", x, alpha=0.25) if rng.random() < 0.5 else m.op("Relu", x)
    if rng.random() < 0.2:
        widths = o.joined(m, [o.small_size(m, rng, 0, 2) for _ in range(2)])
        x = m.op("Pad", x, widths, None, [-1])
    taps, groups = [rng.choice([1, 2, 3, 3]) for _ in range(space)], rng.choice([1, 1, channels])
    made = groups * rng.choice([1, 2]) if groups > 1 else rng.choice([channels, 4, 16, 32])
    window = _sliding(m, rng, x, taps)
    if rng.random() < 0.15 and "pads" in window:
        weights = m.weights(channels, made // groups, *taps)
        y = m.op("ConvTranspose", o.filled(m, x), weights, group=groups, **window)
    else:
        weights = m.weights(made, channels // groups, *taps)
        y = m.op("Conv", x, weights, m.weights(made), group=groups, **window)
        y.exact &= channels < 16  # Winograd's transforms round
    if rng.random() < 0.2:
        statistics = [m.weights(made) for _ in range(3)]
        return m.op("BatchNormalization", y, *statistics, np.full(made, 3, F))
    return _affine(m, rng, y, (made, *[1] * space))


def pool(m, rng, x):
    need(x.ndim in (3, 4))
    x, style = o.filled(m, x, 1), rng.random()
    if style < 0.15:
        return m.op(rng.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
    if style < 0.4:
        scales = np.array([1, 1, *(rng.choice([1, 2, 4]) for _ in range(x.ndim - 2))], F)
        return m.op("Resize", o.filled(m, x), None, scales, mode=rng.choice(["nearest", "linear"]))
    window = _sliding(m, rng, x, [rng.choice([1, 2, 3]) for _ in range(x.ndim - 2)])
    window["ceil_mode"] = int("pads" in window and rng.random() < 0.3)
    if rng.random() < 0.5:
        return m.op("AveragePool", x, count_include_pad=rng.randint(0, 1), **window)
    need(x.exact or style < 0.9)
    found = m.op("MaxPool", x, outputs=1 + (style >= 0.9), **window)
    return found[1] if style >= 0.9 else found


def softmax(m, rng, x, axis=None):
    axis = o.any_axis(m, rng, x) if axis is None else axis
    need(x.exact or x.scale < 20)
    if rng.random() < 0.75:
        return m.op("Softmax", x, axis=axis)
    powers = m.op("Exp", m.op("Sub", x, m.op("ReduceMax", o.filled(m, x), [axis])))
    return m.op("Div", powers, m.op("ReduceSum", powers, [axis]))


def norm(m, rng, x):
    axis, style = o.any_axis(m, rng, x), rng.random()
    if style < 0.3:
        scale = o.tensor(m, rng, m.shape(o.filled(m, x))[axis:], "float32")
        return m.op("LayerNormalization", x, scale, axis=axis, epsilon=0.5)
    if style < 0.45:
        need(x.ndim > 2)
        x, channels = _with_fixed_axis(m, rng, o.filled(m, x), 1)
        groups = rng.choice([g for g in range(1, channels + 1) if channels % g == 0])
        rows, plain = m.op("Reshape", x, [0, groups, -1]), (np.ones(groups, F), np.zeros(groups, F))
        y = m.op("InstanceNormalization", rows, *plain, epsilon=0.5)
        return m.op("Reshape", y, m.op("Shape", x))
    if rng.random() < 0.7:
        x = m.op("Sub", x, m.op("ReduceMean", o.filled(m, x), [axis]))
    square = m.op("Pow", x, F(2)) if rng.random() < 0.5 else m.op("Mul", x, x)
    axis = rng.choice([axis, axis, axis, o.any_axis(m, rng, x)])  # then it only looks like a norm
    root = m.op("Sqrt", m.op("Add", m.op("ReduceMean", o.filled(m, square), [axis]), F(0.5)))
    return m.op("Div", x, root) if rng.random() < 0.6 else m.op("Mul", m.op("Reciprocal", root), x)


def _repeated_heads(m, rng, shape):
    """A tensor of this shape, whose heads come in equal pairs."""
    *batch, heads, length, depth = shape
    half = tuple(size // 2 for size in heads)
    own = m.op("Unsqueeze", o.tensor(m, rng, [*batch, half, length, depth], "float32"), [-3])
    wide = m.op("Expand", own, o.shape_like(m, rng, [*batch, half, m.fixed(2), length, depth]))
    return m.op("Reshape", wide, o.shape_like(m, rng, shape), allowzero=1)


def _masked(m, rng, scores):
    style = rng.random()
    if style < 0.25:
        return m.op(rng.choice(["Mul", "Div"]), scores, F(rng.choice([2, 0.5, -4])))
    if style < 0.5:
        kind = rng.choice(["Add", "Add", "Sub", "Mul", "Max"])
        return m.op(kind, *rng.sample([scores, o.partner(m, rng, scores)], 2))
    if style < 0.75:
        mask = o.partner(m, rng, scores, "bool")
    else:
        ends = [o.scalar(m, o.size_of(m, rng, scores, axis)) for axis in (-2, -1)]
        rows, columns = (m.op("Range", 0, end, 1) for end in ends)
        mask = m.op("LessOrEqual", columns, m.op("Unsqueeze", rows, [1]))
    return m.op("Where", mask, *rng.sample([scores, F(-100)], 2))


def attention(m, rng, x):
    need(x.ndim > 1)
    *batch, rows, depth = m.shape(x)
    length = rng.choice([rows, *m.shape(rng.choice(m.values))])
    if batch and set(batch[-1]) in ({2}, {4}, {6}) and rng.random() < 0.5:
        key, value = (_repeated_heads(m, rng, [*batch, length, depth]) for _ in range(2))
    else:
        shapes = [[*rng.choice([batch, o.thinned(m, rng, batch)]), length, depth] for _ in range(2)]
        key, value = (o.tensor(m, rng, shape, "float32") for shape in shapes)
    x, key = (m.op("Mul", t, F(0.5)) if rng.random() < 0.3 else t for t in (x, key))
    scores = _times(m, x, _swapped(m, key))
    for _ in range(rng.randint(0, 3)):
        scores = _masked(m, rng, scores)
    weights = softmax(m, rng, scores, rng.choice([-1, -1, -1, -1, -2]))
    if rng.random() < 0.15:
        weights = m.op("Where", m.op("IsNaN", weights), F(0), weights)
    if rng.random() < 0.15:
        weights = m.op("Where", o.partner(m, rng, weights, "bool"), F(0), weights)
    m.values += [rng.choice([scores, weights])] * (rng.random() < 0.15)
    return _times(m, weights, value)


def einsum(m, rng, x):
    need(x.ndim)
    sizes = dict(zip("abcde", m.shape(o.filled(m, x)), strict=False))
    left, sizes["f"] = "".join(sizes), rng.choice(m.shape(x))
    right = "".join(rng.sample(list(sizes), rng.randint(1, min(len(sizes), 3))))
    letters = sorted({*left, *right})
    result = "".join(rng.sample(letters, rng.randint(0, len(letters))))
    other = o.tensor(m, rng, [sizes[letter] for letter in right], "float32")
    return m.op("Einsum", x, other, equation=f"{left},{right}->{result}")


def along_axis(m, rng, x):
    axis, x, style = o.any_axis(m, rng, x), o.filled(m, x), rng.random()
    if style < 0.3:
        return m.op("ReduceLogSumExp", x, [axis], keepdims=rng.randint(0, 1))
    need(x.exact)
    return m.op(rng.choice(["LogSoftmax", "Hardmax", "LpNormalization"]), x, axis=axis)


def resize(m, rng, x):
    need(x.ndim in (3, 4))
    sizes = [o.size_of(m, rng, x, axis) for axis in (0, 1)]
    sizes += [o.small_size(m, rng, 2, 9) for _ in range(x.ndim - 2)]
    ends = rng.choice(["half_pixel", "align_corners", "asymmetric"])
    how = {"mode": "linear", "coordinate_transformation_mode": ends}
    return m.op("Resize", o.filled(m, x), None, None, o.joined(m, sizes), **how)


def recurrent(m, rng, x):
    need(x.ndim == 3 and x.scale < 20)
    x, depth = _with_fixed_axis(m, rng, o.filled(m, x), -1)
    kind, gates = rng.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction, count = rng.choice([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    weights = [m.random((count, gates * 3, size), "float32") / 8 for size in (depth, 3)]
    steps, batch, _ = m.shape(x)
    lengths = m.input([batch], "int32", lambda at, size: m.numbers.integers(1, steps[at] + 1, size))
    given = [*weights, None, rng.choice([None, lengths])]
    return rng.choice(m.op(kind, x, *given, hidden_size=3, direction=direction, outputs=2))


def quantized(m, rng, x):
    need(x.exact)
    x, depth = _with_fixed_axis(m, rng, x, -1)
    scale, zero = F(0.5), rng.choice([np.uint8(120), np.int8(-3)])
    x = m.op("DequantizeLinear", m.op("QuantizeLinear", x, scale, zero), scale, zero)
    for _ in range(rng.randint(1, 2)):
        scales = np.array(rng.choices([0.25, 0.5, 1], k=5), F)
        weights = m.op("DequantizeLinear", m.weights(depth, 5, dtype="int8"), scales, axis=1)
        m.values.append(_affine(m, rng, m.op("MatMul", x, weights), (5,)))
    return m.values[-1]


LAYERS = {matmul: 4, siblings: 3, convolve: 5, pool: 3, softmax: 1, norm: 3, attention: 4}
LAYERS |= {einsum: 1, along_axis: 1, resize: 1, recurrent: 1, quantized: 1}
