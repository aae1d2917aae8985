"""Resize and Upsample, in every opset, against onnxruntime and ONNX's reference."""

import random

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import loopwright as lw
from tests.support.peer import assert_agrees, feeds_for, model_of, session_of

COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def columns(width):
    return np.arange(width, dtype="float32").reshape(1, 1, 1, width)


@pytest.mark.parametrize("declared", ["706", "w"])
def test_a_size_comes_from_the_float32_product(declared):
    model = model_of(
        'y = Resize(x, "", s)', f"float[1, 1, 1, {declared}] x", s=[1, 1, 1, 224 / 706]
    )
    compiled = assert_agrees(model, {"x": columns(706)})
    assert compiled.run([columns(706)])[0].shape == (1, 1, 1, 223)


@pytest.mark.parametrize("scale", [0.7, 0.9, 10 / 3, 1.5])
def test_sizes_of_a_dynamic_image(scale):
    model = model_of('y = Resize(x, "", s)', "float[1, 1, 1, w] x", s=[1, 1, 1, scale])
    assert_agrees(model, *({"x": columns(width)} for width in range(3, 400)))


def test_opset_10_rounds_each_axis_by_its_own_scale():
    model = model_of("y = Resize(x, s)", "float[1, 1, 1, 5] x", opset=10, s=[1, 1, 2, 0.75])
    (y,) = assert_agrees(model).run([columns(5)])
    assert y[0, 0].tolist() == [[0, 2, 3]] * 2


@pytest.mark.parametrize(
    ("policy", "mode", "shape"),
    [
        ("not_smaller", '"nearest"', (4, 6)),
        ("not_larger", '"linear"', (3, 4)),
        ("not_smaller", '"cubic", antialias = 1', (4, 6)),
    ],
)
def test_the_aspect_ratio_of_a_dynamic_image(policy, mode, shape):
    given = f'keep_aspect_ratio_policy = "{policy}", axes = [2, 3], mode = {mode}'
    body = f'y = Resize<{given}>(x, "", "", s)'
    model = model_of(body, "float[1, 2, h, w] x, int64[2] s")
    sizes = [(6, 9, 4, 4), (9, 6, 4, 4), (5, 7, 10, 28), (16, 3, 8, 6)]
    feeds = [feeds_for(model, h=h, w=w) | {"s": np.array(rest)} for h, w, *rest in sizes]
    assert assert_agrees(model, *feeds).run(feeds[0])[0].shape[2:] == shape


def test_antialiasing_spreads_a_nan_no_further_than_its_filter():
    body = 'y = Resize<mode = "linear", antialias = 1>(x, "", s)'
    model, x = model_of(body, "float[1, 1, 1, 40] x", s=[1, 1, 1, 0.4]), columns(40)
    x[..., 19] = np.nan
    (y,) = lw.compile(model, records=False).run([x])
    assert np.isnan(y.ravel()).tolist() == [abs((i + 0.5) * 2.5 - 19.5) < 2.5 for i in range(16)]


def random_resize(rng):
    opset = rng.choice([7, 9, 10, 10, 11, 13, 18, 19, 19, 19])
    choices = [1, 1.1, 1.5, 1.7, 2, 2.5, 3, 10 / 3] + [0.3, 0.5, 0.6, 0.75, 0.9] * (opset >= 10)
    scales = [1.0, 1.0, float(rng.choice(choices)), float(rng.choice(choices))]
    mode = rng.choice(["nearest", "nearest", "linear"] + ["cubic"] * (opset >= 11))
    given, inputs, constants = [f'mode = "{mode}"'], "x, s", {"s": scales}
    if opset == 7:
        given, inputs, constants = [*given, f"scales = {scales}"], "x", {}
    if opset >= 11:
        kinds = [*COORDINATES, "tf_crop_and_resize"] + ["half_pixel_symmetric"] * (opset >= 19)
        kinds += ["tf_half_pixel_for_nn"] * (opset == 11)
        given.append(f'coordinate_transformation_mode = "{rng.choice(kinds)}"')
        given.append(f'nearest_mode = "{rng.choice(ROUNDINGS)}"')
        given.append(f"exclude_outside = {int(mode == 'cubic' and rng.random() < 0.5)}")
        if opset >= 18 and mode != "nearest":
            given.append(f"antialias = {rng.randrange(2)}")
        corners = [rng.choice([0, 0.1, 0.25, -0.2]), 0.3, 1, 1, rng.choice([0.8, 1, 1.2]), 1]
        inputs, constants["r"] = "x, r, s", [0.0, 0.0, *corners]
        if rng.random() < 0.4:
            sizes = [1, 2, rng.randint(1, 30), rng.randint(1, 30)]
            inputs, constants["s"] = "x, r, s, z", np.zeros(0, "float32")
            constants["z"] = sizes
    body = f"y = {'Upsample' if opset < 10 else 'Resize'}<{', '.join(given)}>({inputs})"
    return model_of(body, "float[1, 2, h, w] x", opset=opset, **constants), opset


def same(a, b):
    return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=1e-4)


def check_random_resize(seed):
    """Shapes are onnxruntime's. Values are too, wherever the reference agrees with it."""
    rng = random.Random(seed)
    model, opset = random_resize(rng)
    compiled, peer = lw.compile(model, records=False), session_of(model)
    has_reference = opset >= 11 and b"tf_half_pixel" not in model.SerializeToString()
    for _ in range(8):
        feeds = feeds_for(model, h=rng.randint(4, 24), w=rng.randint(10, 24))
        (got,), (wanted,) = compiled.run(feeds), peer.run(None, feeds)
        assert got.shape == wanted.shape
        if not same(got, wanted):
            assert has_reference, f"seed {seed}"
            assert not same(ReferenceEvaluator(model).run(None, feeds)[0], wanted), f"seed {seed}"


@pytest.mark.parametrize("seed", range(4))
def test_random_resizes(seed):
    check_random_resize(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 50))
def test_many_random_resizes(seed):
    check_random_resize(seed)
