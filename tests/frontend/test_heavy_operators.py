"""Products, windows, norms and their kin against onnxruntime, at sizes known only at run time."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.frontend.onnx import import_model
from loopwright.graph.pipeline import kernels_of, prepare
from tests.support.peer import assert_agrees, assert_close, feeds_for, model_of, values

slow = pytest.mark.slow


def attributes(**given):
    def text(value):
        return f'"{value}"' if isinstance(value, str) else str(value)

    return "<" + ", ".join(f"{k} = {text(v)}" for k, v in given.items()) + ">" if given else ""


def agrees_at(model, *sizes, tolerance=1e-5):
    return assert_agrees(model, *(feeds_for(model, **at) for at in sizes), tolerance=tolerance)


def image(channels, rank, dtype="float"):
    return f"{dtype}[n, {channels}, {', '.join('hwd'[:rank])}] x"


IMAGE_SIZES = ({"n": 1, "h": 11, "w": 9, "d": 8}, {"n": 2, "h": 14, "w": 17, "d": 7})


@pytest.mark.parametrize(
    ("left", "right"),
    [("m, k", "k, 5"), ("k", "2, k, m"), ("2, 1, m, k", "3, k, 4"), ("m, 3, k", "k"), ("k", "k")],
)
def test_matmul_broadcasts_and_takes_vectors(left, right):
    model = model_of("y = MatMul(a, b)", f"float[{left}] a, float[{right}] b")
    agrees_at(model, {"m": 7, "k": 19}, {"m": 1, "k": 1})


def test_an_empty_sum_is_zero():
    model = model_of("y = MatMul(a, b)", "float[4, k] a, float[k, 4] b")
    (y,) = lw.compile(model, records=False).run(feeds_for(model, k=0))
    np.testing.assert_array_equal(y, np.zeros((4, 4), "float32"))


def test_float16_sums_in_float32():
    model = model_of("y = MatMul(a, b)", "float16[1, 4096] a, float16[4096, 1] b")
    ones = np.ones(4096, "float16")
    (y,) = lw.compile(model, records=False).run({"a": ones[None], "b": ones[:, None]})
    assert y.dtype == "float16" and y.item() == 4096  # a float16 sum stops growing at 2048


@pytest.mark.parametrize(
    ("equation", "inputs"),
    [
        ("bij,bjk,kl->bil", "float[2, m, 4] a, float[2, 4, 5] b, float[5, 3] c"),
        ("...ij,...j,i", "float[2, m, 4] a, float[1, 4] b, float[m] c"),
        ("ii,ij,Kj", "float[m, m] a, float[m, 4] b, float[2, 4] c"),
    ],
)
def test_einsum(equation, inputs):
    model = model_of(f'y = Einsum<equation = "{equation}">(a, b, c)', inputs)
    feeds = feeds_for(model, m=6)
    expected = np.einsum(equation, *feeds.values())
    assert_close(lw.compile(model, records=False).run(feeds), [expected])


@pytest.mark.parametrize(
    ("weight", "channels", "given"),
    [
        ((10, 3, 3, 3), 3, {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((6, 1, 3, 3), 6, {"group": 6, "pads": [1, 1, 1, 1]}),
        ((9, 5, 4), 5, {"dilations": [3], "pads": [5, 2]}),
        pytest.param((12, 1, 3, 2), 6, {"group": 6}, marks=slow),
        pytest.param((6, 2, 2, 3), 4, {"group": 2, "auto_pad": "SAME_LOWER"}, marks=slow),
        pytest.param((5, 3, 3, 3), 3, {"strides": [2, 3], "auto_pad": "SAME_UPPER"}, marks=slow),
        pytest.param((7, 8, 1, 1), 8, {}, marks=slow),
        pytest.param((7, 8, 1, 1), 8, {"strides": [2, 2]}, marks=slow),
        pytest.param((4, 2, 2, 3, 2), 2, {"pads": [1] * 6, "strides": [1, 2, 2]}, marks=slow),
    ],
)
def test_conv(weight, channels, given):
    body = f"y = Conv{attributes(**given)}(x, w, b)"
    inputs = image(channels, len(weight) - 2)
    agrees_at(model_of(body, inputs, w=values(weight), b=values(weight[:1])), *IMAGE_SIZES)


@pytest.mark.parametrize(
    ("weight", "given"),
    [
        ((4, 9, 8), {"strides": [4], "pads": [2, 2]}),
        ((4, 3, 3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 0]}),
        pytest.param((4, 3, 2), {"strides": [3], "pads": [4, 1]}, marks=slow),
        pytest.param((4, 3, 5), {"strides": [4], "dilations": [6], "group": 2}, marks=slow),
        pytest.param(
            (4, 1, 3, 2), {"dilations": [2, 3], "strides": [3, 1], "group": 4}, marks=slow
        ),
        pytest.param((4, 2, 3, 4), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}, marks=slow),
        pytest.param((4, 2, 2, 2, 2), {"strides": [2, 2, 2]}, marks=slow),
    ],
)
def test_conv_transpose(weight, given):
    body = f"y = ConvTranspose{attributes(**given)}(x, w)"
    agrees_at(model_of(body, image(4, len(weight) - 2), w=values(weight)), *IMAGE_SIZES)


def test_conv_transpose_spreads_an_infinity_only_over_its_own_taps():
    weight = np.ones((1, 1, 3), "float32")
    model = model_of("y = ConvTranspose<strides = [2]>(x, w)", "float[1, 1, 3] x", w=weight)
    (y,) = lw.compile(model, records=False).run({"x": np.array([[[1, np.inf, 1]]], "float32")})
    np.testing.assert_array_equal(y.ravel(), [1, 1, np.inf, np.inf, np.inf, 1, 1])


@pytest.mark.parametrize(
    ("op", "given"),
    [
        ("MaxPool", {"pads": [1, 1, 1, 1], "ceil_mode": 1}),
        ("AveragePool", {"pads": [1, 0, 1, 2], "ceil_mode": 1, "count_include_pad": 1}),
        pytest.param("MaxPool", {"dilations": [2, 1]}, marks=slow),
        pytest.param("AveragePool", {"auto_pad": "SAME_UPPER"}, marks=slow),
        pytest.param("LpPool", {"p": 3, "pads": [1, 1, 0, 0]}, marks=slow),
    ],
)
def test_pools(op, given):
    body = f"y = {op}{attributes(kernel_shape=[3, 3], strides=[2, 3], **given)}(x)"
    agrees_at(model_of(body, image(5, 2), opset=22), *IMAGE_SIZES)


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_indices(order):
    given = attributes(kernel_shape=[2, 3], pads=[1, 1, 0, 1], storage_order=order)
    agrees_at(model_of(f"y, i = MaxPool{given}(x)", image(2, 2), "y i"), IMAGE_SIZES[1])


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Softmax<axis = 2>(x)", 11),
        ("y = LogSoftmax<axis = 1>(x)", 13),
        ("y = GroupNormalization<num_groups = 2>(x, s, b)", 21),
        pytest.param("y = Hardmax<axis = 2>(x)", 13, marks=slow),
        pytest.param("y = InstanceNormalization(x, s, b)", 21, marks=slow),
        pytest.param("y = BatchNormalization(x, s, b, b, v)", 9, marks=slow),
        pytest.param("y = LRN<size = 3, alpha = 0.5>(x)", 13, marks=slow),
        pytest.param("y = LpNormalization<axis = 1>(x)", 13, marks=slow),
    ],
)
def test_row_operators(body, opset):
    vectors = {"s": values((6,)), "b": values((6,), seed=1), "v": values((6,)) ** 2}
    agrees_at(model_of(body, image(6, 2), opset=opset, **vectors), *IMAGE_SIZES)


@pytest.mark.parametrize(
    ("scales", "given"),
    [
        ([2, 2], {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}),
        ([1.5, 0.7], {"mode": "linear"}),
        pytest.param([2, 3], {}, marks=slow),
        pytest.param([0.6, 1.1], {"nearest_mode": "ceil"}, marks=slow),
        pytest.param([2, 0.5], {"mode": "cubic", "exclude_outside": 1}, marks=slow),
        pytest.param([0.4, 0.5], {"mode": "linear", "antialias": 1}, marks=slow),
    ],
)
def test_resize_by_scales(scales, given):
    body = f'y = Resize{attributes(**given)}(x, "", s)'
    agrees_at(model_of(body, image(2, 2), s=[1.0, 1.0, *scales]), *IMAGE_SIZES)


def test_resize_to_the_size_of_another_input():
    given = attributes(mode="linear", coordinate_transformation_mode="align_corners")
    body = f's = Shape(like) y = Resize{given}(x, "", "", s)'
    model = model_of(body, "float[n, 2, h, w] x, float[n, 2, p, q] like")
    agrees_at(model, {**IMAGE_SIZES[0], "p": 20, "q": 4}, {**IMAGE_SIZES[1], "p": 1, "q": 17})


@pytest.mark.parametrize(
    ("mode", "padding"),
    [
        ("linear", "zeros"),
        ("nearest", "reflection"),
        pytest.param("cubic", "reflection", marks=slow),
    ],
)
def test_grid_sample(mode, padding):
    body = f"y = GridSample{attributes(mode=mode, padding_mode=padding)}(x, grid)"
    agrees_at(model_of(body, image(3, 2) + ", float[n, 4, 5, 2] grid"), *IMAGE_SIZES)


def test_sampling_at_wild_points_stays_inside_the_image():
    model = model_of(
        'y = GridSample<padding_mode = "border">(x, grid)',
        "float[1, 1, h, w] x, float[1, 1, 3, 2] grid",
    )
    grid = np.array([[[[1e30, 1e30], [-np.inf, -5], [np.nan, 0]]]], "float32")
    x = values((1, 1, 4, 4))
    (y,) = lw.compile(model, records=False).run({"x": x, "grid": grid})
    np.testing.assert_array_equal(y.ravel()[:2], [x[0, 0, -1, -1], x[0, 0, 0, 0]])


@slow
@pytest.mark.parametrize("given", [{}, {"sampling_ratio": 2, "mode": "max"}])
def test_roi_align(given):
    body = f"y = RoiAlign{attributes(output_height=2, output_width=3, **given)}(x, boxes, which)"
    model = model_of(body, "float[2, 3, 12, 10] x, float[r, 4] boxes, int64[r] which")
    boxes = np.array(
        [[0, 0, 9, 11], [2.5, 1, 4, 8.2], [-3, 6, 14, 15], [3, 3, 3.5, 3.2]], "float32"
    )
    feeds = {"x": values((2, 3, 12, 10)), "boxes": boxes, "which": np.array([0, 1, 1, 0])}
    assert_agrees(model, feeds, {**feeds, "boxes": boxes[:0], "which": feeds["which"][:0]})


@slow
def test_max_roi_pool():
    body = "y = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, boxes)"
    model = model_of(body, "float[2, 3, 12, 10] x, float[r, 5] boxes")
    boxes = np.array([[0, 0, 0, 19, 23], [1, 5, 3, 9, 12], [1, 16, 20, 40, 40]], "float32")
    assert_agrees(model, {"x": values((2, 3, 12, 10)), "boxes": boxes})


@pytest.mark.parametrize(
    ("op", "gates", "given"),
    [
        ("LSTM", 4, {"direction": "bidirectional"}),
        pytest.param("GRU", 3, {"linear_before_reset": 1, "direction": "reverse"}, marks=slow),
        pytest.param("GRU", 3, {"clip": 0.8}, marks=slow),
        pytest.param("RNN", 1, {}, marks=slow),
    ],
)
def test_recurrent_layers_over_sequences_of_mixed_lengths(op, gates, given):
    count = 2 if given.get("direction") == "bidirectional" else 1
    settings = attributes(hidden_size=5, **given)
    outputs = "y h c" if op == "LSTM" else "y h"
    model = model_of(
        f"{outputs.replace(' ', ', ')} = {op}{settings}(x, w, r, b, n, h0)",
        f"float[t, batch, 3] x, int32[batch] n, float[{count}, batch, 5] h0",
        outputs,
        w=values((count, gates * 5, 3)) / 2,
        r=values((count, gates * 5, 5)) / 3,
        b=values((count, gates * 10)),
    )
    feeds = [
        feeds_for(model, t=max(lengths), batch=len(lengths)) | {"n": np.array(lengths, "int32")}
        for lengths in ([1], [70, 33, 2], [32, 32])
    ]
    assert_agrees(model, *feeds, tolerance=1e-4)


@pytest.mark.parametrize("length", [400, 1, pytest.param(34, marks=slow), "t"])
def test_dft(length):
    model = model_of("y = DFT<axis = 1>(x)", f"float[2, {length}, 2] x", opset=17)
    (x,) = (feeds := feeds_for(model, t=21)).values()
    spectrum = np.fft.fft(x.astype("float64") @ [1, 1j])
    expected = np.stack([spectrum.real, spectrum.imag], -1).astype("float32")
    assert_close(lw.compile(model, records=False).run(feeds), [expected], 1e-6)


def test_attention_is_fused_around_a_softmax_of_flattened_scores():
    body = """s = MatMul(x, k) shape = Shape(s) rows = Flatten<axis = 3>(s)
        flat = Softmax(rows) p = Reshape(flat, shape) y = MatMul(p, v)"""
    model = model_of(body, "float[n, 2, t, 4] x, float[n, 2, 4, t] k, float[n, 2, t, 4] v")
    (kernel,) = assert_agrees(model, feeds_for(model, n=2, t=5)).kernels
    assert kernel.name == "attention"


def test_a_steady_signal_has_a_phase_in_every_bin_of_a_short_stft():
    """Vocoders take atan(imaginary / real) of the frames of a silence."""
    hann = np.sin(np.pi * np.arange(20) / 20).astype("float32") ** 2
    model = model_of("y = STFT(x, hop, hann)", "float[n, 20, 1] x", hop=5, hann=hann)
    levels = values((500, 1, 1)).repeat(20, 1)
    (got,) = lw.compile(model, records=False).run({"x": levels})
    exact = np.fft.rfft(levels[..., 0].astype("float64") * hann)
    np.testing.assert_allclose(got[:, 0, :, 0] + 1j * got[:, 0, :, 1], exact, rtol=1e-6)
    assert got.any(-1).all()


def test_random_numbers_follow_their_distribution_and_change_between_runs():
    body = """u = RandomUniformLike<low = 2.0, high = 4.0>(x)
        g = RandomNormalLike<mean = 1.0, scale = 3.0>(x)
        other = RandomNormalLike<mean = 1.0, scale = 3.0>(x)"""
    compiled = lw.compile(model_of(body, "float[n] x", "u g other"), records=False)
    feeds = {"x": np.zeros(40_000, "float32")}
    uniform, normal, other = compiled.run(feeds)
    assert uniform.min() >= 2 and uniform.max() <= 4
    np.testing.assert_allclose(np.quantile(uniform, [0.1, 0.5, 0.9]), [2.2, 3, 3.8], atol=0.03)
    np.testing.assert_allclose(np.quantile(normal, [0.1587, 0.5, 0.8413]), [-2, 1, 4], atol=0.1)
    for unrelated in (other, compiled.run(feeds)[1], np.roll(normal, 1)):
        assert abs(np.corrcoef(normal, unrelated)[0, 1]) < 0.03


@slow
def test_multinomial_and_bernoulli():
    body = "m = Multinomial<sample_size = 20000>(logits) b = Bernoulli(p)"
    model = model_of(body, "float[1, 3] logits, float[20000] p", "m b")
    chances = np.array([[0.2, 0.7, 0.1]], "float32")
    feeds = {"logits": np.log(chances), "p": np.full(20000, 0.3, "float32")}
    drawn, coins = lw.compile(model, records=False).run(feeds)
    np.testing.assert_allclose(np.bincount(drawn[0]) / 20000, chances[0], atol=0.015)
    assert set(coins) == {0, 1} and abs(coins.mean() - 0.3) < 0.015


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integer_products_are_exact_at_the_extremes(dtype):
    weight, zero = values((37, 18), dtype), values((18,), dtype)
    weight[:, 0] = np.iinfo(dtype).max
    model = model_of("y = MatMulInteger(a, w, z, v)", "uint8[m, 37] a, uint8 z", w=weight, v=zero)
    a = values((7, 37), "uint8")
    a[0] = 255
    (y,) = lw.compile(model, records=False).run({"a": a, "z": np.array(9, "uint8")})
    np.testing.assert_array_equal(y, (a.astype("int32") - 9) @ (weight.astype("int32") - zero))


def test_integer_convolution_pads_with_the_zero_point():
    constants = {"w": values((6, 4, 3, 3), "uint8"), "z": np.uint8(77), "v": np.uint8(130)}
    body = "y = ConvInteger<pads = [1, 1, 1, 1]>(x, w, z, v)"
    agrees_at(model_of(body, image(4, 2, "uint8"), **constants), *IMAGE_SIZES)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Conv<group = 2>(x, w)", "channels"),
        ("y = Conv<strides = [0, 1]>(x, w)", "strides"),
        ("y = Conv<pads = [1]>(x, w)", "pads"),
        ("y = Conv<kernel_shape = [2, 2]>(x, w)", "kernel_shape"),
        ('y = Conv<auto_pad = "SAME">(x, w)', "auto_pad"),
        ("y = MaxPool<kernel_shape = [2]>(x)", "window"),
        ("y = MatMul(x, w)", "depth"),
        ('y = Einsum<equation = "ab,bc">(x, w)', "equation"),
        ('y = Resize<mode = "area">(x, "", s)', "area"),
        ("y = Softmax<axis = 4>(x)", "axis"),
    ],
)
def test_malformed_nodes_are_refused_with_their_cause(body, message):
    model = model_of(body, "float[1, 4, 8, 8] x", w=values((4, 4, 3, 3)), s=[1.0] * 4)
    with pytest.raises(lw.LoopwrightError, match=message):
        lw.compile(model, records=False)


def test_an_image_smaller_than_the_window_is_an_error_at_run_time():
    model = model_of("y = Conv(x, w)", "float[1, 2, h] x", w=values((2, 2, 5)))
    with pytest.raises(lw.LoopwrightError, match="window"):
        lw.compile(model, records=False).run({"x": values((1, 2, 2))})


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
def test_a_window_far_larger_than_the_image_visits_only_the_image(op):
    body = f"y = {op}<kernel_shape = [900, 900], strides = [900, 900], ceil_mode = 1>(x)"
    model = model_of(body, "float[n, 3, 7, 5] x")
    (use,) = kernels_of(prepare(import_model(model)))
    assert all(900 not in tensor.shape for tensor in use.kernel.dag.access.topo_order)
    assert_agrees(model, feeds_for(model, n=2))


def test_dynamic_quantisation_matches_onnxruntime_bit_for_bit():
    body = """q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z, zero)
        f = Cast<to = 1>(i) c = Mul(s, scale) y = Mul(f, c)"""
    weights = {"w": values((384, 16), "uint8"), "zero": np.uint8(121), "scale": 0.0123}
    model = model_of(body, "float[64, 384] x", "q s z y", **weights)
    feeds = ({"x": values((64, 384), seed=n) * (1 + n / 7) + n % 5} for n in range(50))
    assert_agrees(model, *feeds, tolerance=0)
