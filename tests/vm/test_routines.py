"""The operators that are scripts, against NumPy and onnxruntime, with sizes left open."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper

import loopwright as lw
from loopwright import graph as g
from loopwright.graph import TensorType
from tests.support.compiled import compiled
from tests.support.peer import session_of

RNG = np.random.default_rng(0)
INT = TensorType((), "int64")


def with_ties_and_nan(*shape):
    x = np.random.default_rng(shape).integers(-5, 6, shape).astype(np.float32)
    return np.where(x == 5, np.float32("nan"), x)


@pytest.mark.parametrize("largest", [False, True])
def test_top_k_and_sort_are_stable_and_put_nan_last(largest):
    def main(x, k):
        return *g.top_k(x, k, 1, largest), g.sort(x, 1, largest), g.argsort(x, 1, largest)

    model = compiled(main, TensorType(("a", "n", 3)), INT, threads=2)
    for count, k in ((0, 0), (1, 1), (7, 0), (50, 9), (33, 33)):
        x = with_ties_and_nan(2, count, 3)
        keys = np.nan_to_num(x, nan=99)
        order = np.argsort(-keys if largest else keys, axis=1, kind="stable")
        ordered = np.take_along_axis(x, order, 1)
        expected = ordered[:, :k], order[:, :k], ordered, order
        for actual, wanted in zip(model.run([x, k]), expected, strict=True):
            assert_array_equal(actual, wanted, strict=True)
    for k in (-1, 34):
        with pytest.raises(lw.ShapeError, match=str(k)):
            model.run([x, k])


def test_a_large_sort_is_not_quadratic():
    model = compiled(lambda x: (g.sort(x), g.top_k(x, 200_000)[0]), TensorType(("n",), "int32"))
    x = np.arange(1_000_000, dtype=np.int32)
    for given in (x, x[::-1]):
        ordered, top = model.run([given])
        assert_array_equal(ordered, x)
        assert_array_equal(top, x[::-1][:200_000])


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_unique(axis):
    model = compiled(lambda x: g.unique(x, axis), TensorType(("a", "b"), "int8"))
    for shape in ((1, 1), (40, 2), (2, 40), (0, 3) if axis != -1 else (3, 0)):
        x = np.random.default_rng(shape).integers(-2, 2, shape, np.int8)
        values, first, inverse, counts = np.unique(x, True, True, True, axis)
        expected = values, first, inverse.ravel(), counts
        for actual, wanted in zip(model.run([x]), expected, strict=True):
            assert_array_equal(actual, wanted, strict=True)


def test_nonzero_and_compress():
    def main(x, keep):
        return g.nonzero(x), g.compress(x, keep, 1)

    model = compiled(main, TensorType(("a", "b", 2)), TensorType(("c",), "bool"))
    for shape in ((3, 9, 2), (0, 4, 2)):
        x, keep = with_ties_and_nan(*shape) // 3, np.array([True, False, True])
        found, kept = model.run([x, keep])
        assert_array_equal(found, np.array(np.nonzero(x)), strict=True)
        assert_array_equal(kept, np.compress(keep, x, 1), strict=True)
    with pytest.raises(lw.ShapeError):
        model.run([with_ties_and_nan(1, 2, 2), keep])


@pytest.mark.parametrize(("dtype", "axis"), [("float16", 0), ("int32", 1), ("float64", -1)])
def test_running_sums_and_products(dtype, axis):
    def main(x):
        return g.cumsum(x, axis), g.cumprod(x, axis, exclusive=True, reverse=True)

    x = np.random.default_rng(0).integers(1, 3, (4, 5, 6)).astype(dtype)
    sums, products = compiled(main, TensorType((None,) * 3, dtype)).run([x])
    assert_array_equal(sums, np.cumsum(x, axis, dtype), strict=True)
    assert_array_equal(products, np.flip(np.cumprod(np.flip(x, axis), axis), axis) / x)


def test_determinants():
    model = compiled(lambda x: g.det(x), TensorType(("b", "m", "n"), "float64"))
    for n in (0, 1, 2, 9):
        x = np.random.default_rng(n).normal(size=(4, n, n))
        x[0, :, :1], x[1, :1, :1] = 0, 0  # singular; in need of a pivot
        assert_allclose(model.run([x])[0], np.linalg.det(x), rtol=1e-10)
    with pytest.raises(lw.ShapeError, match=r"square.*\(1, 2, 3\)"):
        model.run([np.ones((1, 2, 3))])


def one_node(op, inputs, outputs, opset=18, fixed=(), **attributes):
    def declare(name, array):
        shape = array.shape if name in fixed else [None] * array.ndim
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), shape
        )

    results = [f"out{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, list(inputs), results, **attributes)],
        op,
        [declare(name, array) for name, array in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def floats(*shape):
    return RNG.random(shape, np.float32)


def suppression(most, lowest):
    limits = {"most": np.array([most]), "iou": np.float32([0.3]), "lowest": np.float32([lowest])}
    return {"boxes": floats(2, 60, 4), "scores": floats(2, 3, 60), **limits}


def scattering(index_shape, update_shape):
    indices = RNG.integers(-4, 4, index_shape)
    return {"x": floats(4, 5, 6), "indices": indices, "updates": floats(*update_shape)}


CACHE = {"x": floats(2, 3, 5, 4), "new": floats(2, 3, 2, 4)}
LIMITS = ("most", "iou", "lowest")
ONNX_CASES = [
    ("NonMaxSuppression", suppression(100, 0.2), 1, {"fixed": LIMITS}),
    ("NonMaxSuppression", suppression(4, 0), 1, {"fixed": LIMITS, "center_point_box": 1}),
    ("NonMaxSuppression", suppression(-1, 0), 1, {"fixed": LIMITS}),
    ("Unique", {"x": RNG.integers(0, 3, (30, 2))}, 4, {"sorted": 0, "axis": 0}),
    ("TopK", {"x": floats(9, 4), "k": np.array([3])}, 2, {"fixed": ["k"], "axis": 0}),
    ("TopK", {"x": floats(9, 4)}, 2, {"opset": 9, "k": 2}),
    ("ScatterElements", scattering((3, 9, 6), (3, 9, 6)), 1, {"axis": 1, "reduction": "add"}),
    ("ScatterElements", scattering((2, 5, 9), (2, 5, 9)), 1, {"axis": -1, "reduction": "min"}),
    ("ScatterND", scattering((7, 2), (7, 6)), 1, {"fixed": ["indices"], "reduction": "mul"}),
    ("ScatterND", scattering((1, 1), (1, 5, 6)), 1, {"fixed": ["indices"]}),
    ("TensorScatter", {**CACHE, "at": np.array([0, 3])}, 1, {"opset": 24}),
    ("TensorScatter", {**CACHE, "at": np.array([4, 7])}, 1, {"opset": 24, "mode": "circular"}),
    ("CumSum", {"x": floats(3, 4), "axis": np.array(-1)}, 1, {"exclusive": 1}),
]


@pytest.mark.parametrize(("op", "inputs", "outputs", "options"), ONNX_CASES)
def test_onnx_operators_agree_with_onnxruntime(op, inputs, outputs, options):
    model = one_node(op, inputs, outputs, **options)
    expected = session_of(model).run(None, inputs)
    actual = lw.compile(model, records=False, threads=1, executor="debug").run(inputs)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_a_scattered_mean_of_integers_does_not_overflow(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    inputs = {
        "x": np.array([high, low, 7], dtype),
        "indices": np.array([0, 1, 0]),
        "updates": np.array([high, low + 1, high - 4], dtype),
    }
    model = one_node("ScatterElements", inputs, 1, opset=29, reduction="mean")
    (actual,) = lw.compile(model, records=False, threads=1).run(inputs)
    assert actual.tolist() == [(3 * high - 4) // 3, (2 * low + 1) // 2, 7]


@pytest.mark.parametrize(("dtype", "index"), [("int64", 3), ("int8", -4), ("uint64", 2**64 - 1)])
def test_a_stray_scatter_index_is_an_error(dtype, index):
    types = TensorType((3,)), TensorType((1,), dtype), TensorType((1,))
    model = compiled(lambda x, at, new: g.scatter_elements(x, at, new), *types)
    with pytest.raises(
        lw.ShapeError, match=r"scatter_elements.* out of range for axis 0, of size 3"
    ):
        model.run([floats(3), np.array([index], dtype), floats(1)])
