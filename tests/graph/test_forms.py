"""Each narrow form against NumPy in float64, on awkward sizes and awkward numbers."""

import numpy as np
import pytest

from loopwright import graph as g
from loopwright.api.compiling import compile_module
from loopwright.api.request import Request
from loopwright.graph.ops.normalization import normalize
from loopwright.graph.passes.sites import SWITCHES, find_sites, with_switches
from loopwright.graph.pipeline import kernels_of, prepare
from loopwright.scheduler.winograd_kernels import winograd_kernels
from loopwright.target import host_target
from tests.support.plans import in_forms, pass_for

BOUNDS = {"float16": 5e-4, "int16": 6e-4, "int8": 3e-2, "int8_blocks": 1.5e-2, "int4_blocks": 0.15}
BOUNDS["bfloat16"] = 6e-3
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, "float32")


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def dense(weights, **attrs):
    terms = weights.shape[bool(attrs)]
    return g.trace(lambda x: g.matmul(x, weights, **attrs), g.TensorType(("rows", terms)))


@pytest.mark.parametrize("form", BOUNDS)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_dense_layer_is_close_but_not_exact(form, transposed):
    weights = normal(67, 45) * np.geomspace(1e-2, 1e2, 45, dtype="float32")
    module = dense(weights.T.copy(), transpose_b=True) if transposed else dense(weights)
    model = in_forms(module, form)
    for rows in (1, 13):
        x = normal(rows, 67)
        found = error(model.run({"x": x})[0], x.astype("float64") @ weights)
        assert 2e-6 < found < BOUNDS[form]
    assert model.run({"x": normal(0, 67)})[0].shape == (0, 45)


@pytest.mark.parametrize("form", ["int16", "int8"])
def test_no_sum_overflows_and_each_row_has_its_own_scale(form):
    weights = normal(1000, 4)
    weights[:, 0], weights[:, 1], weights[:, 2] = 1, 0, np.eye(1000)[7]
    rows = [np.ones(1000), -np.ones(1000), np.eye(1000)[7], -np.eye(1000)[7], weights[:, 3]]
    x = np.array([row * scale for row in rows for scale in (1e-30, 1, 1e30)], "float32")
    (got,) = in_forms(dense(weights), form).run({"x": x})
    for found, want in zip(got, x.astype("float64") @ weights, strict=True):
        assert error(found, want) < BOUNDS[form]


@pytest.mark.parametrize("form", ["int16", "int8"])
def test_zeros_stay_zeros_and_a_nan_or_an_infinity_spoils_only_its_row(form):
    x = normal(5, 32)
    x[0], x[1, 3], x[2, 31], x[3, 0] = 0, np.nan, np.inf, -np.inf
    (got,) = in_forms(dense(normal(32, 8)), form).run({"x": x})
    assert not got[0].any() and np.isnan(got[1:4]).all() and np.isfinite(got[4]).all()


def test_weights_that_a_form_cannot_hold_do_not_take_it():
    weights, x = normal(32, 8), normal(2, 32)
    weights[0, 0] = 1e6
    assert error(in_forms(dense(weights), "float16").run({"x": x})[0], x @ weights) < 1e-6
    weights[0, 0] = np.inf
    assert not find_sites(dense(weights))


def correlate(x, weights, stride, pad, groups):
    padded = np.pad(x.astype("float64"), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weights.shape[2:], (2, 3))
    parts = np.split(windows[:, :, ::stride, ::stride], groups, 1), np.split(weights, groups)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *p) for p in zip(*parts, strict=True)], 1)


@pytest.mark.parametrize("form", ["int16", "bfloat16", "int8"])
@pytest.mark.parametrize(
    ("taps", "stride", "pad", "groups", "rectified"),
    [(1, 1, 0, 1, False), (1, 2, 0, 1, True), (3, 1, 1, 1, False), (3, 2, 1, 2, True)],
)
def test_a_convolution(form, taps, stride, pad, groups, rectified):
    weights, x = normal(10, 18 // groups, taps, taps), normal(3, 18, 7, 9)
    weights[0], x[1], x[2] = 1, 1e4, x[2] * 1e-6  # the first two make the largest sum there can be

    def layer(x):
        settings = {"strides": (stride,) * 2, "pads": (pad,) * 4, "groups": groups}
        return g.conv(g.relu(x) if rectified else x, weights, **settings)

    (got,) = in_forms(g.trace(layer, g.TensorType(("n", 18, 7, 9))), form).run({"x": x})
    want = correlate(np.maximum(x, 0) if rectified else x, weights, stride, pad, groups)
    for image in range(3):
        assert 1e-7 < error(got[image], want[image]) < BOUNDS[form]


@pytest.mark.parametrize("form", ["int16", "bfloat16"])
@pytest.mark.parametrize("group", [1, 2])
def test_attention_with_a_mask_is_one_kernel(form, group):
    q, k, v = normal(4, 9, 21), normal(4 // group, 35, 21), normal(4 // group, 35, 17)
    mask = np.where(RNG.random((9, 35)) < 0.3, -np.inf, 0).astype("float32")
    q[0, 0], v[..., 0] = 0, 1  # equal weights on equal values make the largest sum there can be
    module = g.trace(
        lambda q, k, v, mask: g.attention(q, k, v, mask, steps=("add",), group=group),
        g.TensorType(q.shape),
        g.TensorType((4 // group, "keys", 21)),
        g.TensorType((4 // group, "keys", 17)),
        g.TensorType((9, "keys")),
    )
    model = in_forms(module, form)
    (got,) = model.run({"q": q, "k": k, "v": v, "mask": mask})
    powers = np.exp(q.astype("float64") @ k.repeat(group, 0).swapaxes(1, 2) / 21**0.5 + mask)
    want = powers / powers.sum(-1, keepdims=True) @ v.repeat(group, 0)
    assert 2e-6 < error(got, want) < BOUNDS[form] and len(model.kernels) == 1


def test_bfloat16_keeps_the_range_of_float32_and_its_nans():
    x = normal(4, 32) * np.float32([[1e-30], [1e30], [1], [1]])
    x.view("uint32")[2, 5], x[3, 0] = 0x7FFFFFFF, np.inf  # rounding that NaN's bits would carry
    weights = normal(32, 8)
    (got,) = in_forms(dense(weights), "bfloat16").run({"x": x})
    for row in (0, 1):
        assert error(got[row], x[row].astype("float64") @ weights) < BOUNDS["bfloat16"]
    assert np.isnan(got[2]).all() and np.isinf(got[3]).all()


@pytest.mark.parametrize("form", ["exact", "bfloat16"])
def test_only_a_model_that_multiplies_bfloat16_needs_a_cpu_that_does(form):
    target = "cpu:znver4@x86_64-unknown-linux-gnu"
    program = in_forms(dense(normal(32, 8)), form, target=target).program
    assert ("avx512bf16" in program.needs(program.target).features) == (form == "bfloat16")


@pytest.mark.parametrize("form", ["int16", "bfloat16", "int8"])
def test_scaling_fuses_into_the_norm_before_it(form):
    weights, gain, x = normal(40, 40), normal(40), normal(2, 7, 40)

    def block(x):
        y = normalize(x) * gain
        return y @ weights + y

    model = in_forms(g.trace(block, g.TensorType(("batch", "length", 40))), form)
    y = (x - x.mean(-1, "float64", keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain
    assert len(model.kernels) == 2
    assert error(model.run({"x": x})[0], y @ weights + y) < BOUNDS[form]


def test_narrowing_a_reader_leaves_winograd_to_the_convolution_before_it():
    first, second = normal(16, 16, 3, 3), normal(16, 16, 1, 1)
    module = g.trace(
        lambda x: g.conv(g.relu(g.conv(x, first, pads=(1,) * 4)), second),
        g.TensorType((1, 16, 8, 8)),
    )
    for form in ("int16", "bfloat16", "int8"):
        assert len(winograd_kernels(prepare(module, last=pass_for("exact", form)))) == 1


def test_exact_sites_keep_their_keys_and_each_form_has_its_own():
    def keys(last):
        uses = kernels_of(prepare(dense(normal(32, 8)), last=last))
        return frozenset(use.kernel.dag.workload_key for use in uses)

    assert keys(pass_for("exact")) == keys(None)
    assert len({keys(pass_for(form)) for form in ("exact", *BOUNDS)}) == 1 + len(BOUNDS)


def test_switches_reach_a_site_inside_a_loop():
    weights, x = normal(32, 32) / 6, normal(3, 32)

    def thrice(x):
        return g.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y @ weights), (0, x))[1]

    module, forms = g.trace(thrice, g.TensorType((3, 32))), ["exact", "int16", "int8"]
    switched = with_switches(module, dict.fromkeys(find_sites(module), forms))
    probe = compile_module(switched, Request(False, (host_target(),), 1))
    for place, form in enumerate(forms):
        (got,) = probe.run({"x": x, SWITCHES: np.array([place])})
        assert error(got, in_forms(module, form).run({"x": x})[0]) < 1e-5
