"""Steps that move or select elements. Each adds a few nodes to a model `m`, after a value `x`."""

import math

import numpy as np
from onnx import numpy_helper

from tests.support.onnx import random_operands as o
from tests.support.onnx.growing import need


def elementwise(m, rng, x):
    if x.dtype == "bool":
        return m.op(rng.choice(["And", "Or", "Xor"]), x, o.partner(m, rng, x))
    if rng.random() < 0.3:
        smooth = ["Tanh", "Sigmoid", "Erf", "Relu"] * (x.dtype == "float32")
        return m.op(rng.choice(["Neg", "Abs", *smooth, *["Sign"] * x.exact]), x)
    if "int" in x.dtype and rng.random() < 0.3:
        return m.op(rng.choice(["Div", "Mod"]), x, m.constant(rng.choice([2, 3, -3]), x.dtype))
    kind = rng.choice(["Add", "Add", "Sub", "Mul", "Min", "Max"])
    return m.op(kind, *rng.sample([x, o.partner(m, rng, x)], 2))


def condition(m, rng, x):
    if x.dtype == "bool":
        return x
    other = o.partner(m, rng, x)
    need(x.exact and other.exact)
    return m.op(rng.choice(["Less", "Greater", "Equal", "LessOrEqual"]), x, other)


def where(m, rng, x):
    need(x.dtype != "bool")
    test = condition(m, rng, x) if rng.random() < 0.5 else o.partner(m, rng, x, "bool")
    return m.op("Where", test, *rng.sample([x, o.partner(m, rng, x)], 2))


def cast(m, rng, x):
    return o.cast(m, x, rng.choice(["float32", "int64", "int32", "bool", "float64"]))


def narrow(m, rng, x):
    """A detour through another type, in which integers wrap around."""
    dtype = rng.choice(["int8", "uint8", "int16", "uint16", "uint32", "uint64", "int64", "float16"])
    other = o.partner(m, rng, x)
    a, b = (o.cast(m, o.cast(m, v, "int32"), dtype) for v in (x, other))
    kinds = ["Add", "Sub", "Mul", "Max", *["BitwiseXor", "BitwiseAnd"] * ("int" in dtype)]
    y = m.op(rng.choice(kinds), a, b)
    if "int" in dtype:
        y = m.op("Mul", y, m.constant(np.iinfo(dtype).max // rng.choice([1, 3, 7]), dtype))
        y = m.op(rng.choice(["Div", "Add"]), y, m.constant(rng.choice([2, 7]), dtype))
        y = m.op("Mod", y, m.constant(11, dtype))
    else:
        need(np.abs(np.concatenate([v.ravel() for v in y.arrays.values()])).max(initial=0) < 999)
    return o.cast(m, y, "float32")


def rounding(m, rng, x):
    need(x.exact and x.dtype != "bool")
    if rng.random() < 0.4:
        ends = [o.scalar(m, o.cast(m, o.any_size(m, rng, 1), x.dtype)) for _ in range(2)]
        return m.op("Clip", x, *ends)
    if "float" in x.dtype:
        return m.op(rng.choice(["Floor", "Ceil", "Round"]), x)
    divisor = o.cast(m, o.any_size(m, rng, 1), x.dtype)
    m.keep(lambda s: divisor.arrays[s].all())
    kind, attributes = rng.choice([("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
    return m.op(kind, x, divisor, **attributes)


def transpose(m, rng, x):
    need(x.ndim > 1)
    return m.op("Transpose", x, perm=rng.sample(range(x.ndim), x.ndim))


def reshape(m, rng, x):
    shape, axis = m.shape(x), o.any_axis(m, rng, x) % x.ndim
    sizes = [o.size_like(m, rng, extent) for extent in shape]
    style = rng.random()
    if style < 0.4 and axis:
        sizes[axis - 1 : axis + 1] = [m.op("Mul", sizes[axis - 1], sizes[axis])]
    elif style < 0.75 and x.ndim < 5:
        factor = rng.choice([f for f in (1, 2, 3, 4) if math.gcd(*shape[axis]) % f == 0][-2:])
        sizes[axis : axis + 1] = rng.sample([m.op("Div", sizes[axis], [factor]), [factor]], 2)
    else:
        rng.shuffle(sizes)
    if rng.random() < 0.4:
        sizes[rng.randrange(len(sizes))] = [-1]
    elif rng.random() < 0.6:
        return m.op("Reshape", x, o.joined(m, sizes), allowzero=1)
    if rng.random() < 0.2:
        sizes[0] = [0]
    target = o.joined(m, sizes)
    # A computed size of 0 that would copy another size is refused by name.
    for place in range(sizes[0] == [0], min(len(sizes), x.ndim)):
        m.keep(lambda s, at=place: target.arrays[s][at] or not x.arrays[s].shape[at])
    return m.op("Reshape", x, target)


def change_rank(m, rng, x):
    if ones := [axis for axis, extent in enumerate(m.shape(x)) if set(extent) == {1}]:
        return m.op("Squeeze", x, [rng.choice(ones)])
    if rng.random() < 0.4 or x.ndim > 4:
        return m.op("Flatten", x, axis=o.any_axis(m, rng, x))
    return m.op("Unsqueeze", x, [rng.randint(-x.ndim - 1, x.ndim)])


def expand(m, rng, x):
    need(x.ndim < 5)
    x = m.op("Unsqueeze", x, [rng.randint(0, x.ndim)])
    known = [extent for y in m.values for extent in m.shape(y)]
    shape = [rng.choice(known if set(e) == {1} else [e, m.fixed(1)]) for e in m.shape(x)]
    sizes = o.shape_like(m, rng, shape)
    if rng.random() < 0.4:  # as PyTorch spells a size of -1
        one = numpy_helper.from_array(np.ones(1, "int64"))
        ones = m.op("ConstantOfShape", m.op("Shape", sizes), value=one)
        sizes = m.op("Where", m.op("Equal", sizes, m.op("Mul", ones, -1)), ones, sizes)
    return m.op("Expand", x, sizes)


def slice_(m, rng, x):
    need(x.ndim)
    axes = rng.sample(range(x.ndim), rng.choice([1, 1, min(2, x.ndim)]))
    starts, ends, steps = [], [], []
    for _ in axes:
        step = rng.choice([1, 1, 1, 2, 3, -1, -1, -2])
        start = o.bound(m, rng) if rng.random() < 0.7 else m.constant([-(step < 0)])
        end = o.bound(m, rng) if rng.random() < 0.6 else m.constant([o.FAR[step < 0]])
        stride = o.given(m, [rng.choice([1, 2, -1, -3]) for _ in m.live])
        if rng.random() < 0.9:
            stride = m.constant([step])
            m.inputs.pop()
        # Going backwards, onnxruntime takes these two ends to lie before the start of the tensor.
        need(not any(stride.arrays[s] < 0 and end.arrays[s] in o.FAR[::2] for s in m.live))
        starts, ends, steps = [*starts, start], [*ends, end], [*steps, stride]
    y = m.op("Slice", x, o.joined(m, starts), o.joined(m, ends), axes, o.joined(m, steps))
    need(sum(array.size > 0 for array in y.arrays.values()) > 2)
    return y


def pad(m, rng, x):
    need(x.dtype != "bool")
    mode, axis = (
        rng.choice(["constant", "constant", "edge", "reflect", "wrap"]),
        o.any_axis(m, rng, x),
    )
    widths = o.joined(m, [o.small_size(m, rng, -(mode == "constant"), 2) for _ in range(2)])
    cut = {s: -np.minimum(widths.arrays[s], 0).sum() for s in m.live}
    m.keep(lambda s: x.arrays[s].shape[axis] >= cut[s])
    x = o.filled(m, x) if mode == "wrap" else x
    value = m.constant(rng.choice([0, 0, 3]), x.dtype)
    return m.op("Pad", x, widths, value, [axis], mode=mode)


def tile(m, rng, x):
    repeats = [[1]] * x.ndim
    repeats[o.any_axis(m, rng, x)] = o.small_size(m, rng, rng.choice([0, 1, 1]))
    return m.op("Tile", x, o.joined(m, repeats))


def concat(m, rng, x):
    axis, shape, parts = o.any_axis(m, rng, x), m.shape(x), [x]
    for _ in range(rng.randint(1, 2)):
        shape[axis] = rng.choice([m.shape(x)[axis], *m.shape(rng.choice(m.values))])
        parts.append(o.tensor(m, rng, shape, x.dtype))
    return m.op("Concat", *rng.sample(parts, len(parts)), axis=axis)


def split(m, rng, x):
    axis = o.any_axis(m, rng, x)
    size = o.size_of(m, rng, x, axis)
    first = m.op("Div", size, [2]) if rng.random() < 0.5 else m.op("Min", size, [2])
    parts = m.op("Split", x, o.joined(m, [first, m.op("Sub", size, first)]), axis=axis, outputs=2)
    m.values += parts
    return m.op("Concat", *parts[::-1], axis=axis) if rng.random() < 0.4 else rng.choice(parts)


def positions(m, rng, x):
    axis = o.any_axis(m, rng, x) % x.ndim
    size, step = o.size_of(m, rng, x, axis), rng.choice([1, 1, 2, -1])
    start = o.any_size(m, rng, 1) if rng.random() < 0.6 else m.constant([0])
    end = m.op("Add", start, m.op("Mul", size, [step]))
    dtype = rng.choice(["int64", "int64", "int32", "float32"])
    bounds = [o.scalar(m, o.cast(m, v, dtype)) for v in (start, end, m.constant([step]))]
    steps = m.op("Range", *bounds)
    m.values.append(steps)
    column = m.op("Reshape", steps, [-1, *[1] * (x.ndim - axis - 1)])
    need(x.dtype != "bool")
    return m.op("Add", x, o.cast(m, column, x.dtype))


def from_sizes(m, rng, x):
    style = rng.random()
    if style < 0.3:
        step = o.scalar(m, o.given(m, [rng.choice([1, 2, -1, -3]) for _ in m.live]))
        ends = [o.scalar(m, o.any_size(m, rng)) for _ in range(2)]
        return m.op("Range", *ends, step if style < 0.1 else rng.choice([1, 2, -1]))
    if style < 0.6:
        sizes = [m.op("Abs", o.any_size(m, rng)) for _ in range(rng.randint(1, 2))]
        value = numpy_helper.from_array(m.random([1], x.dtype))
        return m.op("ConstantOfShape", o.joined(m, sizes), value=value)
    need(x.dtype != "bool")
    return m.op(rng.choice(["Add", "Mul"]), x, o.cast(m, o.any_size(m, rng, 3), x.dtype))


def gather(m, rng, x):
    axis, shape, style = o.any_axis(m, rng, x), m.shape(x), rng.random()
    if style < 0.25:
        last = m.op("Sub", o.size_of(m, rng, x, axis), [1])
        return m.op("Gather", x, rng.choice([0, -1, [0, -1], last, o.scalar(m, last)]), axis=axis)
    if style < 0.4:
        size = o.scalar(m, o.size_of(m, rng, x, axis))
        return m.op("Gather", x, m.op("Range", m.op("Sub", size, 1), -1, -2), axis=axis)
    if style < 0.7:
        at = o.indices(m, rng, m.shape(rng.choice(m.values))[: rng.randint(0, 2)], shape[axis])
        return m.op("Gather", x, at, axis=axis)
    at = o.indices(m, rng, shape, shape[axis])
    if style < 0.85 or x.dtype == "bool":
        return m.op("GatherElements", x, at, axis=axis)
    updates = o.tensor(m, rng, shape, x.dtype)
    return m.op("ScatterElements", x, at, updates, axis=axis, reduction=rng.choice(["add", "max"]))


def select(m, rng, x):
    """The size of the result depends on data."""
    axis, style = o.any_axis(m, rng, x), rng.random()
    if style < 0.3:
        mask = o.tensor(m, rng, [m.shape(x)[axis]], "bool")
        return m.op("Compress", x, m.op("Slice", mask, [0], o.size_of(m, rng, x, axis)), axis=axis)
    need(x.exact)
    if style < 0.4:
        found = m.op("Unique", o.filled(m, x), outputs=4)
        m.values += found
        return found[0]
    if style < 0.65:
        at = m.op("Transpose", m.op("NonZero", x))
        m.values.append(at)
        found = m.op("GatherND", o.filled(m, x), at)
        if style < 0.55 or x.dtype == "bool":
            return found
        return m.op("ScatterND", x, at, m.op("Neg", found))
    need(x.dtype != "bool")
    count = m.op("Min", o.size_of(m, rng, x, axis), o.small_size(m, rng, 1))
    found = m.op("TopK", o.filled(m, x), count, axis=axis, largest=rng.randint(0, 1), outputs=2)
    m.values += found
    return rng.choice(found)


def reduce(m, rng, x):
    need(x.dtype != "bool")
    axis, keep, style = o.any_axis(m, rng, x), rng.randint(0, 1), rng.random()
    if style < 0.12:
        return m.op("CumSum", x, axis, reverse=keep, exclusive=rng.randint(0, 1))
    if style < 0.24:
        need(x.exact and x.dtype != "int64")
        return m.op("ArgMax", o.filled(m, x), axis=axis, keepdims=keep)
    kinds = ["ReduceMax", "ReduceMin", *["ReduceMean", "ReduceL2"] * ("float" in x.dtype)]
    kind = "ReduceSum" if style < 0.6 else rng.choice(kinds)
    axes = sorted({axis % x.ndim, rng.choice([axis % x.ndim, rng.randrange(x.ndim)])})
    y = m.op(kind, x if kind == "ReduceSum" else o.filled(m, x), axes, keepdims=keep)
    return m.op("Sub", x, y) if keep and rng.random() < 0.5 else y


def assign(m, rng, x):
    """`x[start::2] = -x[start::2]`, as PyTorch exports it."""
    need(x.ndim and x.dtype != "bool")
    size = o.scalar(m, o.size_of(m, rng, x, 0))
    rows = m.op("Range", o.scalar(m, o.small_size(m, rng)), size, 2)
    updates = m.op("Neg", m.op("Gather", x, rows))
    return m.op("ScatterND", o.filled(m, x), m.op("Unsqueeze", rows, [1]), updates)


def windows(m, rng, x):
    """Pads an axis to whole blocks, works on them, and crops it again."""
    need(0 < x.ndim < 4 and x.dtype != "bool")
    axis, block = o.any_axis(m, rng, x) % x.ndim, rng.choice([2, 3, 4])
    size, shape = o.size_of(m, rng, x, axis), m.op("Shape", x)
    spare = m.op("Mod", m.op("Sub", [block], m.op("Mod", size, [block])), [block])
    y = m.op("Pad", x, o.joined(m, [[0], spare]), None, [axis])
    before, after = m.op("Slice", shape, [0], [axis]), m.op("Slice", shape, [axis + 1], [x.ndim])
    parts = [m.op("Div", o.size_of(m, rng, y, axis), [block]), [block]]
    blocks = m.op("Reshape", y, o.joined(m, [before, *parts, after]), allowzero=1)
    m.values.append(blocks)
    mixed = rng.choice([transpose, elementwise])(m, rng, blocks)
    whole = m.op("Reshape", mixed, m.op("Shape", y), allowzero=1)
    return m.op("Slice", whole, [0], size, [axis])


def shifted(m, rng, x):
    """Combines two parts of an axis whose lengths are equal, but spelled differently."""
    need(x.dtype != "bool")
    axis, shift = o.any_axis(m, rng, x), o.small_size(m, rng, 1)
    late = m.op("Slice", x, shift, [o.FAR[0]], [axis])
    early = m.op("Slice", x, [0], m.op("Neg", shift), [axis])
    if rng.random() < 0.5:
        return m.op("Sub", late, early)
    return m.op("Add", x, m.op("Concat", late, m.op("Slice", x, [0], shift, [axis]), axis=axis))


def one_hot(m, rng, x):
    need(x.dtype == "int64" and x.ndim < 4)
    axis, depth = rng.randint(-1, x.ndim), o.scalar(m, o.small_size(m, rng, 1, 5))
    return m.op("OneHot", o.filled(m, x), depth, np.array([0, 2], "float32"), axis=axis)


def triangle(m, rng, x):
    need(x.ndim > 1 and x.dtype != "int32")
    return m.op("Trilu", x, o.scalar(m, o.any_size(m, rng, 1)), upper=rng.randint(0, 1))


STEPS = {
    elementwise: 6,
    where: 2,
    cast: 2,
    transpose: 5,
    reshape: 5,
    change_rank: 2,
    expand: 2,
    slice_: 6,
    pad: 3,
    tile: 2,
    concat: 3,
    split: 2,
    positions: 1,
    from_sizes: 2,
    gather: 3,
    select: 2,
    reduce: 3,
    triangle: 1,
    narrow: 2,
    rounding: 2,
    assign: 1,
    windows: 2,
    shifted: 2,
    one_hot: 1,
}
