"""Operators whose functions in the standard are unstable, in every opset that has them."""

import numpy as np
import pytest
from onnx import TensorProto

import loopwright as lw
from tests.support.peer import assert_agrees, model_of, values


def run(body, x, opset=21, **constants):
    kind = {"float32": "float", "float64": "double"}.get(x.dtype.name, x.dtype.name)
    model = model_of(body, f"{kind}{list(x.shape)} x", opset=opset, **constants)
    return lw.compile(model, records=False).run([x])[0]


@pytest.mark.parametrize(
    ("opset", "dtype"), [(9, "float32"), (13, "float64"), (13, "float16"), (29, "float32")]
)
def test_mean_variance_normalization_far_from_zero(opset, dtype):
    offset = 1000 if dtype == "float16" else 10_000
    x = np.array([[offset + 1, offset + 2, offset + 3, offset + 4], [0.7] * 4], dtype)
    y = run("y = MeanVarianceNormalization<axes = [1]>(x)", x, opset)
    assert y.dtype == dtype
    np.testing.assert_allclose(y, [np.array([-3, -1, 1, 3]) / 5**0.5, [0] * 4], rtol=5e-4)


@pytest.mark.parametrize("opset", [12, 18, 22])
def test_exponential_units_near_zero(opset):
    x = np.array([-1e-10, -1e-5, -3, 2, 3e38], "float32")
    below = np.expm1(np.minimum(x, 0).astype("float64"))
    for body in ("y = Elu(x)", "y = Selu<alpha = 1.0, gamma = 1.0>(x)", "y = Celu(x)"):
        np.testing.assert_allclose(run(body, x, opset), np.where(x < 0, below, x), rtol=1e-6)


def test_celu_does_not_scale_positive_numbers():
    assert run("y = Celu<alpha = 0.25>(x)", np.float32([3e38])) == np.float32(3e38)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint64", "int64"])
@pytest.mark.parametrize(("limit", "bias"), [(1.5, 1.5), (2.0, 0.0), (300.0, 1.0)])
def test_shrink_of_integers(dtype, limit, bias):
    x = np.arange(0 if dtype[0] == "u" else -6, 7).astype(dtype)
    wanted = np.where(x < -limit, x + bias, np.where(x > limit, x - bias, 0)).astype(dtype)
    assert run(f"y = Shrink<lambd = {limit}, bias = {bias}>(x)", x).tolist() == wanted.tolist()


@pytest.mark.parametrize(("name", "theirs"), [("Hann", np.hanning), ("Blackman", np.blackman)])
def test_windows_in_float64(name, theirs):
    body = f"y = {name}Window<periodic = 0, output_datatype = {TensorProto.DOUBLE}>(n)"
    compiled = lw.compile(model_of(body, "int64 n"), records=False)
    np.testing.assert_allclose(compiled.run([np.array(401)])[0], theirs(401), rtol=0, atol=1e-14)


@pytest.mark.parametrize("align_corners", [0, 1])
def test_an_affine_grid_of_any_size(align_corners):
    body = f"y = AffineGrid<align_corners = {align_corners}>(theta, size)"
    model = model_of(body, "float[2, 2, 3] theta, int64[4] size")
    sizes = [np.array([2, 1, 3, width]) for width in range(2, 300)]
    assert_agrees(model, *({"theta": values((2, 2, 3)), "size": size} for size in sizes))


def test_values_of_attention_may_have_a_type_of_their_own():
    inputs = "float[1, 1, 3, 4] x, double[1, 1, 3, 4] v"
    x, v = values((1, 1, 3, 4)), values((1, 1, 3, 4), "float64", 1)
    model = model_of("y = Attention(x, x, v)", inputs, opset=23)
    (y,) = lw.compile(model, records=False).run([x, v])
    weights = np.exp(x @ x.swapaxes(2, 3) / 2)
    assert y.dtype == "float32"
    np.testing.assert_allclose(y, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-6)
