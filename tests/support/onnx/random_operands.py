"""Operands for a growing model `m`, in the many spellings that exporters have for them."""

import numpy as np

from tests.support.onnx.growing import code_of, need

FAR = (2**63 - 1, -(2**63), 2**31 - 1, -(2**63) + 1)


def is_fixed(extent):
    return len(set(extent)) == 1


def any_axis(m, rng, x):
    need(x.ndim)
    return rng.randrange(-x.ndim, x.ndim)


def cast(m, x, dtype):
    need(x.exact or "float" in dtype)
    return x if x.dtype == dtype else m.op("Cast", x, to=code_of(dtype))


def given(m, numbers, dtype="int64"):
    """A vector of one element that is an input, with one number for each sample."""
    return m.input([m.fixed(1)], dtype, lambda at, _: [numbers[at]])


def size_of(m, rng, x, axis):
    """One extent of `x`, as a vector of one element."""
    style, axis = rng.random(), axis % x.ndim
    if style < 0.25:
        return m.op("Shape", x, start=axis, end=axis + 1)
    if style < 0.45:
        return m.op("Slice", m.op("Shape", x), [axis], [axis + 1])
    size = m.op("Gather", m.op("Shape", x), axis - x.ndim * (style < 0.6))
    if style > 0.9:
        size = cast(m, cast(m, size, rng.choice(["int32", "float32"])), "int64")
    return m.op("Unsqueeze", size, [0])


def size_like(m, rng, extent):
    """A vector of one element that holds the extent: a constant, part of a shape, or an input."""
    if is_fixed(extent) and rng.random() < 0.8:
        return m.constant([extent[0]])
    places = [(x, i) for x in m.values for i, own in enumerate(m.shape(x)) if own == extent]
    if places and rng.random() < 0.9:
        return size_of(m, rng, *rng.choice(places))
    return given(m, extent)


def any_size(m, rng, depth=2):
    """Arithmetic on sizes, of either sign."""
    style = rng.random()
    if depth == 0 or style < 0.35:
        x = rng.choice(m.values)
        if style < 0.08:
            return given(m, [rng.randint(-3, 6) for _ in m.live])
        return size_of(m, rng, x, any_axis(m, rng, x))
    a = any_size(m, rng, depth - 1)
    if style < 0.5:
        return m.op(rng.choice(["Div", "Mod"]), a, [rng.choice([2, 3, 4, -2])])
    if style < 0.55:
        scaled = m.op("Mul", cast(m, a, "float32"), np.float32(rng.choice([0.5, 1.5, -0.5])))
        return cast(m, m.op(rng.choice(["Floor", "Ceil", "Identity"]), scaled), "int64")
    if style < 0.57:
        return m.op(*rng.choice([("Min", a, [FAR[0]]), ("Max", a, [FAR[1]])]))
    if style < 0.6:
        return m.op(rng.choice(["Neg", "Abs", "Sign"]), a)
    b = any_size(m, rng, depth - 1) if rng.random() < 0.5 else m.constant([rng.randint(-2, 4)])
    if style < 0.67:
        test = m.op(rng.choice(["Equal", "Less", "GreaterOrEqual"]), a, b)
        return m.op("Where", test, any_size(m, rng, 0), a)
    return m.op(rng.choice(["Add", "Sub", "Sub", "Mul", "Min", "Max"]), *rng.sample([a, b], 2))


def small_size(m, rng, low=0, high=3):
    if rng.random() < 0.4:
        return m.constant([rng.randint(low, high)])
    if rng.random() < 0.3:
        return given(m, [rng.randint(low, high) for _ in m.live])
    if rng.random() < 0.5:
        return m.op("Add", m.op("Mod", any_size(m, rng, 1), [high - low + 1]), [low])
    return m.op("Min", m.op("Max", any_size(m, rng), [low]), [high])


def bound(m, rng):
    style = rng.random()
    if style < 0.45:
        return m.constant([rng.choice([*range(-4, 5), 0, 0, *FAR])])
    if style < 0.6:
        return given(m, [rng.choice([*range(-6, 7), *FAR]) for _ in m.live])
    return any_size(m, rng)


def joined(m, parts):
    return m.op("Concat", *parts, axis=0) if parts else m.constant([], "int64")


def shape_like(m, rng, shape):
    return joined(m, [size_like(m, rng, extent) for extent in shape])


def scalar(m, vector):
    return m.op("Squeeze", vector, [0])


def tensor(m, rng, shape, dtype):
    """An earlier value of this type, a constant or a new input."""
    found = [x for x in m.values if x.dtype == dtype and m.shape(x) == list(shape)]
    if found and rng.random() < 0.7:
        return rng.choice(found)
    if all(map(is_fixed, shape)) and rng.random() < 0.8:
        return m.weights(*(extent[0] for extent in shape), dtype=dtype)
    m.values.append(m.input(shape, dtype))
    return m.values[-1]


def thinned(m, rng, shape):
    """A shape that stretches to this one, in places only in some samples."""

    def thin(extent):
        style = rng.random()
        if style < 0.15:
            return tuple(rng.choice([1, size]) for size in extent)
        return m.fixed(1) if style < 0.4 else extent

    return [thin(extent) for extent in shape[rng.choice([0, 0, rng.randint(0, len(shape))]) :]]


def partner(m, rng, x, dtype=None):
    """Something that broadcasts against `x`."""
    shape, dtype = m.shape(x), dtype or x.dtype

    def fits(y):
        pairs = zip(m.shape(y)[::-1], shape[::-1], strict=False)
        return all(a == b or 1 in (a, b) for p, q in pairs for a, b in zip(p, q, strict=True))

    found = [y for y in m.values if y is not x and y.dtype == dtype and fits(y)]
    if found and rng.random() < 0.55:
        return rng.choice(found)
    if rng.random() < 0.3:
        return tensor(m, rng, [e if is_fixed(e) else m.fixed(1) for e in shape[-1:]], dtype)
    return tensor(m, rng, thinned(m, rng, shape), dtype)


def indices(m, rng, shape, extent):
    """Positions along an extent, some counted from its end."""
    if is_fixed(extent) and all(map(is_fixed, shape)) and extent[0] and rng.random() < 0.5:
        return m.constant(m.numbers.integers(-extent[0], extent[0], [e[0] for e in shape]))

    def fill(at, sizes):
        return m.numbers.integers(-extent[at], max(extent[at], 1), sizes)

    return m.input(shape, rng.choice(["int64", "int32"]), fill)


def filled(m, x, first=0):
    """Gives up samples in which `x` is empty, where onnxruntime is not to be trusted with those."""
    m.keep(lambda sample: 0 not in x.arrays[sample].shape[first:])
    return x
