"""Each rewrite must fire, and must leave the answers as onnxruntime gives them."""

from collections import Counter

import numpy as np
import pytest

import loopwright as lw
from loopwright.frontend.onnx import import_model
from loopwright.graph import ir
from loopwright.graph.ir.traversal import nodes_in
from loopwright.graph.passes.rewrites import REWRITES
from tests.support.peer import assert_agrees, feeds_for, model_of, values

slow = pytest.mark.slow


def rewritten(model):
    module = import_model(model)
    for rewrite in REWRITES:
        module = rewrite(module)
    return [node for node in nodes_in(module.main.body) if isinstance(node, ir.Apply)]


def operators(model):
    return Counter(node.op.name for node in rewritten(model) if node.op.name != "view")


def with_specials(feeds):
    """The same inputs, with a NaN and each infinity in rows of their own."""
    x = feeds["x"].copy()
    rows = x.reshape(-1, x.shape[-1])
    rows[0, 1], rows[1, 0], rows[2, 2] = np.nan, np.inf, -np.inf
    return feeds | {"x": x}


CENTER = "m = ReduceMean(x, last) d = Sub(x, m)"
NORMS = {
    "bert": f"{CENTER} q = Pow(d, two) v = ReduceMean(q, last) e = Add(v, eps) r = Sqrt(e) "
    "y = Div(d, r)",
    "llama": "q = Pow(x, two) v = ReduceMean(q, last) e = Add(eps, v) r = Sqrt(e) "
    "i = Div(one, r) y = Mul(x, i)",
    "reciprocal": f"{CENTER} q = Mul(d, d) t = ReduceSum(q, last) v = Div(t, width) "
    "e = Add(v, eps) r = Sqrt(e) i = Reciprocal(r) y = Mul(i, d)",
    "power": "q = Mul(x, x) v = ReduceMean(q, last) e = Add(v, eps) i = Pow(e, root) y = Mul(x, i)",
    "keras": f"{CENTER} q = Mul(d, d) v = ReduceMean(q, last) e = Add(v, eps) r = Sqrt(e) "
    "i = Reciprocal(r) f = Mul(i, g) a = Mul(x, f) c = Mul(m, f) s = Sub(g, c) y = Add(a, s)",
}
NUMBERS = {"last": [-1], "first": [0], "one": 1.0, "two": 2.0, "eps": 1e-3, "root": -0.5}


@pytest.mark.parametrize("spelling", NORMS)
def test_norms_are_recognised(spelling):
    model = model_of(NORMS[spelling], "float[n, 20] x", g=values((20,)), width=20.0, **NUMBERS)
    found = operators(model)
    assert found["normalize"] == 1 and not found.keys() & {"mean", "sum", "sqrt"}
    assert_agrees(model, with_specials(feeds_for(model, n=5)))


def test_statistics_over_different_axes_are_not_one_norm():
    body = NORMS["bert"].replace("ReduceMean(x, last)", "ReduceMean(x, first)")
    assert_agrees(model_of(body, "float[6, 6] x", **NUMBERS))


def test_softmax_is_recognised():
    body = "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last) y = Div(e, s)"
    model = model_of(body, "float[n, 9] x", **NUMBERS)
    assert operators(model) == {"softmax": 1}
    assert_agrees(model, with_specials(feeds_for(model, n=5)))


def test_only_a_division_before_a_smooth_function_becomes_a_product():
    model = model_of(
        "a = Div(x, c) y = Erf(a) b = Div(x, d) z = Floor(b)", "float[n] x", "y z", c=1.5, d=41.0
    )
    assert operators(model) == {"multiply": 1, "erf": 1, "divide": 1, "floor": 1}
    assert_agrees(model, {"x": np.arange(0, 4100, 41, "float32")})


HEADS = " ".join(
    f"{p}0 = MatMul(x, w{p}) {p}1 = Add({p}0, b{p}) {p}2 = Reshape({p}1, heads) "
    f"{p} = Transpose<perm = {order}>({p}2)"
    for p, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
)
WEIGHTS = {
    "divided": "s = MatMul(q, k) t = Div(s, c) m = Where(keep, zero, low) u = Add(t, m) "
    "p = Softmax(u)",
    "guarded": "a = Mul(q, c) e = Mul(k, c) s = MatMul(a, e) m = Where(keep, zero, never) "
    "u = Add(m, s) r = Softmax(u) bad = IsNaN(r) p = Where(bad, zero, r)",
    "filled": "s = MatMul(q, k) t = Tanh(s) e = Mul(c, t) u = Where(keep, e, never) p = Softmax(u)",
}


def attention_model(weights, outputs="y"):
    projections = {f"w{p}": values((12, 16), seed=i) / 3 for i, p in enumerate("qkv")}
    biases = {f"b{p}": values((16,), seed=i) for i, p in enumerate("qkv")}
    return model_of(
        f"{HEADS} {weights} o = MatMul(p, v) j = Transpose<perm = [0, 2, 1, 3]>(o) "
        "y = Reshape(j, joined)",
        "float[n, t, 12] x, bool[n, 1, t, t] keep",
        outputs,
        **projections,
        **biases,
        heads=[0, 0, 2, 8],
        joined=[0, 0, 16],
        c=0.7,
        zero=0.0,
        low=-1e30,
        never=-np.inf,
    )


@pytest.mark.parametrize("spelling", WEIGHTS)
def test_attention_is_one_operator_behind_one_projection(spelling):
    model = attention_model(WEIGHTS[spelling])
    found = operators(model)
    assert (found["attention"], found["matmul"], found["add"], found["softmax"]) == (1, 1, 1, 0)
    feeds = [feeds_for(model, n=2, t=19), feeds_for(model, n=1, t=1)]
    feeds[0]["keep"][0, 0, 3] = False  # a row with nothing to attend to
    compiled = assert_agrees(model, *feeds)
    assert len(compiled.kernels) <= 3


def test_attention_whose_weights_are_an_output_is_left_apart():
    model = attention_model(WEIGHTS["divided"], "y p")
    assert operators(model)["attention"] == 0
    assert_agrees(model, feeds_for(model, n=2, t=5))


def test_the_standard_attention_operator_is_fused():
    inputs = "float[n, 4, t, 8] q, float[n, 2, s, 8] k, float[n, 2, s, 8] v, bool[t, s] keep"
    model = model_of("y = Attention(q, k, v, keep)", inputs, opset=23)
    found = operators(model)
    assert (found["attention"], found["matmul"], found["broadcast_to"]) == (1, 0, 0)
    feeds = feeds_for(model, n=2, t=5, s=11)
    feeds["keep"][:, 0] = True
    assert_agrees(model, feeds)


@pytest.mark.parametrize("keys", ["t", "s"])
def test_attention_is_fused_when_its_mask_has_a_length_of_its_own(keys):
    body = "s = MatMul(q, k) u = Add(s, mask) p = Softmax(u) y = MatMul(p, v)"
    inputs = f"float[n, r, 8] q, float[n, 8, {keys}] k, float[n, t, 8] v, float[n, 1, m] mask"
    model = model_of(body, inputs)
    assert (operators(model)["attention"], operators(model)["matmul"]) == (1, 0)
    assert operators(model)["broadcast_to"] == (keys == "s")  # the mask may stretch one key
    sizes = [(5, 5), (5, 1), (1, 5)]
    assert_agrees(model, *(feeds_for(model, n=2, r=3, t=5, s=s, m=m) for s, m in sizes))


def test_attention_over_shared_heads_that_an_expand_stretches():
    body = """
    wide_k = Expand(k, wide) keys = Reshape(wide_k, merged) t = Transpose<perm = [0, 1, 3, 2]>(keys)
    wide_v = Expand(v, wide) values = Reshape(wide_v, merged)
    s = MatMul(q, t) p = Softmax(s) y = MatMul(p, values)
    """
    inputs = "float[1, 6, 2, 8] q, float[1, 2, 1, s, 8] k, float[1, 2, 1, t, 8] v"
    model = model_of(body, inputs, wide=[1, 2, 3, 5, 8], merged=[1, 6, 5, 8])
    assert operators(model)["attention"] == 1
    assert_agrees(model, *(feeds_for(model, s=s, t=t) for s, t in [(5, 5), (1, 5), (5, 1)]))


def test_repeated_heads_are_read_in_place_behind_a_flattened_transpose():
    repeat = "{0}1 = Unsqueeze({0}, third) {0}2 = Expand({0}1, wide) {0}3 = Reshape({0}2, heads) "
    body = f"""{repeat.format("k")} {repeat.format("v")} f = Reshape(k3, flat)
        t = Transpose<perm = [0, 2, 1]>(f) u = Reshape(t, flipped) s = MatMul(q, u) p = Softmax(s)
        y = MatMul(p, v3)"""
    shapes = {"wide": [1, 1, 3, 1, 1], "heads": [2, 6, -1, 8], "flat": [12, -1, 8]}
    inputs = "float[2, 6, t, 8] q, float[2, 2, s, 8] k, float[2, 2, s, 8] v"
    model = model_of(body, inputs, third=[2], flipped=[2, 6, 8, -1], **shapes)
    assert operators(model) == {"attention": 1}
    assert_agrees(model, feeds_for(model, t=3, s=5))


def test_float16_products_widen_their_input_first_and_round_once():
    filters, matrix = values((4, 3, 1, 1), "float16"), values((70, 5), "float16")
    body = "c = Conv(x, w) y = MatMul(x, m)"
    model = model_of(body, "float16[n, 3, 2, 70] x", "c y", w=filters, m=matrix)
    products = [node for node in rewritten(model) if node.op.name in ("conv", "matmul")]
    assert [[arg.dtype for arg in node.args] for node in products] == [
        ["float32", "float32"],
        ["float32", "float16"],
    ]
    x = (feeds := feeds_for(model, n=2))["x"].astype("float64")
    exact = np.einsum("nchw,oc->nohw", x, filters[..., 0, 0]), x @ matrix
    for got, wanted in zip(lw.compile(model, records=False).run(feeds), exact, strict=True):
        assert got.dtype == "float16"
        np.testing.assert_allclose(got, wanted, rtol=2**-11, atol=1e-5)


def test_a_mask_that_adds_rows_keeps_attention_apart():
    body = "s = MatMul(q, k) u = Add(s, mask) p = Softmax(u) y = MatMul(p, v)"
    model = model_of(body, "float[r, 8] q, float[8, 5] k, float[5, 8] v, float[m, 5] mask")
    assert_agrees(model, feeds_for(model, r=1, m=3))


def test_a_projection_without_a_bias_merges_with_those_that_have_one():
    body = "p = MatMul(x, u) a = Add(b, p) k = MatMul(x, w)"
    weights = {"u": values((8, 16)), "w": values((8, 5)), "b": values((16,))}
    model = model_of(body, "float[n, 8] x", "a k", **weights)
    assert operators(model) == {"matmul": 1, "add": 1, "slice": 2}
    assert_agrees(model, feeds_for(model, n=3))


def test_projections_with_different_followers_keep_their_own_kernels():
    body = "a = MatMul(x, u) b = MatMul(x, w) g = Sigmoid(a) y = Mul(g, b)"
    model = model_of(body, "float[n, 8] x", u=values((8, 16)), w=values((8, 16), seed=1))
    assert operators(model)["matmul"] == 2


def test_quantised_projections_merge_with_their_corrections():
    branches = " ".join(
        f"i{p} = MatMulInteger(q, w{p}, z, z{p}) f{p} = Cast<to = 1>(i{p}) s{p} = Mul(s, c{p}) "
        f"{p} = Mul(f{p}, s{p})"
        for p in "ab"
    )
    model = model_of(
        f"q, s, z = DynamicQuantizeLinear(x) {branches}",
        "float[n, 24] x",
        "a b",
        wa=values((24, 8), "uint8"),
        za=np.uint8(120),
        ca=0.5,
        wb=values((24, 5), "uint8"),
        zb=np.uint8(131),
        cb=0.25,
    )
    assert operators(model)["matmul"] == 1
    assert_agrees(model, feeds_for(model, n=7))


@pytest.mark.parametrize(("op", "weight"), [("MatMul", (6, 5)), ("Conv", (5, 6, 3, 3))])
def test_dequantised_operands_multiply_as_integers(op, weight):
    axis = int(op == "MatMul")
    model = model_of(
        f"a = DequantizeLinear(x, s, z) b = DequantizeLinear<axis = {axis}>(w, t, v) "
        f"y = {op}(a, b)",
        "uint8[n, 6, 6, 6] x",
        s=0.1,
        z=np.uint8(100),
        w=values(weight, "int8"),
        t=values((5,)) ** 2,
        v=values((5,), "int8"),
    )
    (product,) = (node for node in rewritten(model) if node.op.name == op.lower())
    assert product.dtype == "int32"
    assert_agrees(model, feeds_for(model, n=2))


@pytest.mark.parametrize(
    ("anchor", "weight"),
    [("Conv", (6, 4, 3, 3)), pytest.param("ConvTranspose<group = 2>", (4, 3, 2, 2), marks=slow)],
)
def test_batch_norm_folds_into_the_weights(anchor, weight):
    vectors = {name: values((6,), seed=i) for i, name in enumerate("bsom")}
    body = f"c = {anchor}(x, w, b) y = BatchNormalization(c, s, o, m, v)"
    model = model_of(body, "float[n, 4, 7, 7] x", w=values(weight), v=values((6,)) ** 2, **vectors)
    found = operators(model)
    assert (found["add"], found["multiply"]) == (1, 0)
    assert_agrees(model, feeds_for(model, n=2))


@pytest.mark.parametrize("factor", [2.0, 0.0, np.inf])
def test_folding_a_scale_keeps_nans_and_infinities(factor):
    scale = np.array([1, factor, -3], "float32")
    body = "p = Gemm<transB = 1>(x, w, b) y = Mul(p, s)"
    model = model_of(body, "float[n, 8] x", w=values((3, 8)), b=values((3,)), s=scale)
    assert operators(model)["multiply"] == (factor != 2)
    assert_agrees(model, with_specials(feeds_for(model, n=5)))


@pytest.mark.parametrize("activation", ["LeakyRelu", "Relu"])
def test_a_residual_block_rectifies_while_it_pads(activation):
    body = f"r = {activation}(x) c = Conv<pads = [2, 2], dilations = [2]>(r, w) y = Add(c, x)"
    model = model_of(body, "float[1, 4, t] x", w=values((4, 4, 3)))
    assert operators(model).keys() <= {"conv", "add", "transpose"}
    feeds = feeds_for(model, t=40)
    feeds["x"][0, 0, [3, 20]] = np.nan, -np.inf
    assert_agrees(model, feeds)


def test_tied_weights_are_not_copied():
    body = "e = Gather(table, ids) t = Transpose(table) y = MatMul(e, t)"
    model = model_of(body, "int64[n] ids", table=values((50, 8)))
    lookup, product = rewritten(model)
    assert product.args[1].array.flags.c_contiguous
    assert np.shares_memory(lookup.args[0].array, product.args[1].array)
    assert_agrees(model, {"ids": np.array([3, 49, 0])})


NETWORK = """
    p = Pad(x, margins)
    a = Conv(p, w1, b1)
    r = LeakyRelu(a)
    m = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    d = Conv<group = 8, pads = [1, 1, 1, 1]>(m, w2)
    g = GlobalAveragePool(d)
    s = Conv(g, w3)
    gate = Sigmoid(s)
    e = Mul(d, gate)
    u = Resize(e, "", double)
    left, right = Split<axis = 1, num_outputs = 2>(u)
    j = Concat<axis = 1>(right, left)
    k = GroupNormalization<num_groups = 2>(j, b1, b1)
    z = Conv(k, w3)
    y = Add(z, u)
"""


def test_transposes_remain_only_at_the_boundary():
    model = model_of(
        NETWORK,
        "float[n, 3, h, w] x",
        margins=[0, 0, 1, 1] * 2,
        double=[1.0, 1.0, 2.0, 2.0],
        b1=values((8,)),
        w1=values((8, 3, 3, 3)),
        w2=values((8, 1, 3, 3)),
        w3=values((8, 8, 1, 1)),
    )
    nodes = rewritten(model)
    assert all(node.attrs.get("channels_last", True) for node in nodes)
    found = operators(model)
    assert (found["transpose"], found["pad"]) == (2, 0)
    assert_agrees(model, feeds_for(model, n=2, h=10, w=7), feeds_for(model, n=1, h=4, w=12))


@pytest.mark.parametrize("groups", [2, pytest.param(6, marks=slow)])
def test_a_group_norm_spelled_as_an_instance_norm_stays_channels_last(groups):
    body = """c = Conv(x, w, b) r = Reshape(c, grouped) i = InstanceNormalization(r, ones, zeros)
        s = Shape(c) u = Reshape(i, s) y = Conv(u, w)"""
    affine = {"ones": np.ones(groups, "float32"), "zeros": np.zeros(groups, "float32")}
    weights = {"w": values((6, 6, 1, 1)), "b": values((6,)) * 5}
    model = model_of(body, "float[n, 6, h, 5] x", grouped=[0, groups, -1], **affine, **weights)
    assert operators(model)["transpose"] == 2
    assert_agrees(model, feeds_for(model, n=2, h=3))


def test_a_channels_last_model_needs_no_transpose():
    body = """t = Transpose<perm = [0, 3, 1, 2]>(x) c = Conv(t, w) r = Relu(c)
        y = Transpose<perm = [0, 2, 3, 1]>(r)"""
    model = model_of(body, "float[n, 6, 6, 3] x", w=values((4, 3, 3, 3)))
    assert operators(model) == {"conv": 1, "relu": 1}
    assert_agrees(model, feeds_for(model, n=2))
