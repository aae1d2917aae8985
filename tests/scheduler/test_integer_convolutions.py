"""Convolutions of 8-bit integers are exact, by dot products and by Winograd's algorithm alike."""

import itertools
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import loopwright as lw
from loopwright.lowering.kernel import lower
from loopwright.scheduler.rules.space import Space
from loopwright.target import resolve_target
from tests.support.execution import Runner
from tests.support.peer import model_of, values
from tests.support.random_schedules import random_schedule

KINDS = list(itertools.product(["uint8", "int8"], repeat=2))


def convolution(kinds, channels, filters=9, height=7, width=10, stride=1):
    """Of an image that is `stride * (size - 1) + 3` long."""
    sides = [stride * (size - 1) + 3 for size in (height, width)]
    x = lw.placeholder((*sides, channels), kinds[0], "x")
    w = lw.placeholder((filters, channels, 3, 3), kinds[1], "w", constant=True)
    r, s, c = lw.reduce_axis(3, "r"), lw.reduce_axis(3, "s"), lw.reduce_axis(channels, "c")

    def element(i, j, f):
        pixel = x[i * stride + r, j * stride + s, c].astype("int32")
        return lw.sum(pixel * w[f, c, r, s].astype("int32"), [r, s, c])

    return lw.ComputeDAG([x, w, lw.compute((height, width, filters), element, "y")])


def expected(x, w, stride=1):
    windows = sliding_window_view(x.astype("int64"), (3, 3), (0, 1))[::stride, ::stride]
    return np.einsum("ijcrs,fcrs->ijf", windows, w.astype("int64"))


def searched(dag, tile, rng=None, **sizes):
    space = Space(dag, resolve_target("cpu:znver3"), 2, sizes)
    return space.realize({"contraction0.winograd": tile}, rng).schedule


def extremes(signs, dtype, channels):
    limits = np.iinfo(dtype)
    return np.where(signs > 0, limits.max, limits.min).astype(dtype)[..., None].repeat(channels, -1)


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("kinds", KINDS)
def test_winograd_is_exact_at_the_extremes_of_the_most_channels_that_it_takes(kinds, tile):
    largest = np.prod([255 if kind == "uint8" else 128 for kind in kinds])
    channels = int((2 ** {2: 29, 4: 25}[tile] - 1) // (9 * largest))
    with pytest.raises(lw.ScheduleError, match="too many channels"):
        lw.Schedule(convolution(kinds, channels + 1)).winograd("y", tile)
    taps = np.array([(1, 1, 1), (1, -1, 1)])
    signs = np.array([sign * np.outer(row, row) for row in taps for sign in (1, -1)])
    w = np.ascontiguousarray(extremes(signs, kinds[1], channels).transpose(0, 3, 1, 2))
    schedule = searched(convolution(kinds, channels, len(w), 4, 4), tile)
    assert schedule.uses_winograd
    run = Runner(schedule)
    # Flat images give the largest sums; the others follow the signs of the transforms' rows.
    for row in ([1] * 6, [1, 1, -1, 1, 1, 1], [1, -1, -1, 1, 1, 1], [1, 1, -1, -1, 1, 1]):
        for sign in (1, -1):
            x = extremes(sign * np.outer(row, row), kinds[0], channels)
            assert_array_equal(run(x, w)[0], expected(x, w))


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 24))]
)
def test_sampled_schedules_at_any_size(seed):
    rng = random.Random(seed)
    kinds, channels, tile = rng.choice(KINDS), rng.choice([2, 3, 16, 21]), (0, 2, 4)[seed % 3]
    stride = 1 if tile else rng.choice([1, 2])
    dag = convolution(kinds, channels, height=lw.dim("h"), stride=stride)
    run = Runner(searched(dag, tile, rng, h=12))
    for height in (1, 6, 9):
        x = values((stride * (height - 1) + 3, *dag.inputs[0].shape[1:]), kinds[0], seed)
        w = values(dag.inputs[1].shape, kinds[1], seed)
        assert_array_equal(run(x, w)[0], expected(x, w, stride))


@pytest.mark.parametrize("sampled", [False, True])
def test_many_filters_stay_in_8_bits_and_are_transformed_as_they_are_used(sampled):
    dag = convolution(kinds := ("uint8", "int8"), 91, filters=85, height=lw.dim("h"))
    schedule = searched(dag, 2, random.Random(0) if sampled else None, h=12)
    stored = lower(schedule, resolve_target("cpu:znver3")).prepared
    assert sampled or sum(buffer.nbytes for buffer in stored) < 1.2 * 85 * 91 * 9
    run, w = Runner(schedule), values(dag.inputs[1].shape, kinds[1])
    for height in (1, 31):
        x = values((height + 2, *dag.inputs[0].shape[1:]), kinds[0])
        assert_array_equal(run(x, w)[0], expected(x, w))


@pytest.mark.parametrize("seed", range(4))
def test_random_steps(seed):
    rng = random.Random(seed)
    dag = convolution(kinds := rng.choice(KINDS), 5, 3, 3, 5)
    x, w = (values(t.shape, kind, seed) for t, kind in zip(dag.inputs, kinds, strict=True))
    assert_array_equal(Runner(random_schedule(dag, rng))(x, w)[0], expected(x, w))


@pytest.mark.parametrize("width", [2, 4])
def test_words_are_made_once_and_not_for_each_tap(width):
    dag = convolution(("uint8", "int8"), 7, stride=2)
    schedule = lw.Schedule(dag).dot_product("y", "c", width)
    assert schedule._shape_of("y.left") == (15, 21, -(-7 // width))
    x, w = (values(t.shape, t.dtype) for t in dag.inputs)
    assert_array_equal(Runner(schedule)(x, w)[0], expected(x, w, 2))


@pytest.mark.parametrize(
    ("kinds", "zero", "weight_zero", "padding"),
    [
        (("uint8", "int8"), 131, 0, "p = Identity(x)"),
        (("int8", "int8"), -128, 0, "p = Pad(x, margins)"),  # zeros, inside a frame of zero points
        (("uint8", "uint8"), 7, 128, "p = Identity(x)"),
        (("uint8", "uint8"), 255, 3, "p = Identity(x)"),  # the weights need more than 8 bits
    ],
)
def test_padding_stands_for_the_zero_point(kinds, zero, weight_zero, padding):
    x, w = values((2, 12, 6, 9), kinds[0]), values((8, 12, 3, 3), kinds[1])
    zeros = {"z": np.array(zero, kinds[0]), "v": np.array(weight_zero, kinds[1])}
    body = f"{padding}  y = ConvInteger<pads = [1, 0, 2, 1]>(p, w, z, v)"
    model = model_of(body, f"{kinds[0]}[n, 12, 6, 9] x", w=w, margins=[0, 0, 1, 1] * 2, **zeros)
    (got,) = lw.compile(model, records=False).run([x])
    for image, result in zip(x.transpose(0, 2, 3, 1), got, strict=True):
        image = np.pad(image, [(1, 1), (1, 1), (0, 0)]) if "Pad" in padding else image
        real = np.pad(image.astype("int64") - zero, [(1, 2), (0, 1), (0, 0)])
        want = expected(real, w.astype("int64") - weight_zero)
        assert_array_equal(result.transpose(1, 2, 0), want)
