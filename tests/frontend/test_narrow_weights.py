"""Weights stay as narrow as the file has them, and mean the same."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import loopwright as lw
from loopwright.graph.ops.block_quantized import pack_codes
from tests.support.onnx.models import extended
from tests.support.peer import assert_agrees, assert_close, feeds_for, session_of, values

slow = pytest.mark.slow
N, K = 1024, 512
ROWS = {"i": np.array([[5, 0, -1], [N - 1, 33, -N]]), "x": values((3, K))}
BOTH = f"float[3, {K}] x, int64[2, 3] i"


def assert_narrow(model, folder, *feeds, tolerance=1e-5, ratio=1.2):
    compiled = assert_agrees(model, *feeds, tolerance=tolerance)
    compiled.save(folder / "model.lwx")
    assert (folder / "model.lwx").stat().st_size <= ratio * model.ByteSize()
    return compiled


def n_bits(seed):
    """A product that permits int8 activations, and its weights in float64."""
    rng = np.random.default_rng(seed)
    bits, block = (4, 8, 2)[seed % 3], 16 << seed % 5
    columns, depth = int(rng.integers(1, 100)), int(rng.integers(block, 4 * block))
    blocks = columns, -(-depth // block)
    codes = rng.integers(2**bits, size=(*blocks, block), dtype="u1")
    zeros, scales = rng.integers(2**bits, size=blocks, dtype="u1"), values(blocks)
    constants = {"w": pack_codes(codes, bits), "s": scales}
    if seed % 4 == 0:
        zeros[:] = 2 ** (bits - 1)
    else:
        constants["z"] = zeros.astype("f4") if seed % 4 == 3 else pack_codes(zeros, bits)
    form = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block}, accuracy_level = 4"
    body = f"p = ms.MatMulNBits<{form}>(x, {', '.join(constants)}) y = Neg(p)"
    dense = (codes.astype("f8") - zeros[..., None]) * scales[..., None]
    return extended(body, f"float[b, m, {depth}] x", **constants), dense.reshape(columns, -1)[
        :, :depth
    ]


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=slow) for n in (0, *range(2, 10)))])
def test_floats_when_exact_and_else_within_the_rounding_of_int8(seed):
    model, dense = n_bits(seed)
    exact, default = (lw.compile(model, records=False, tolerance=t) for t in (0, None))
    for sizes in ({"b": 1, "m": 1}, {"b": 2, "m": 19}, {"b": 1, "m": 0}):
        feeds = feeds_for(model, **sizes)
        wanted = -(feeds["x"] @ dense.T)
        assert_close(exact.run(feeds), [wanted.astype("f4")])
        half_step = np.abs(feeds["x"]).max(initial=0) / 254
        assert (abs(default.run(feeds)[0] - wanted) <= half_step * abs(dense).sum(1) + 1e-5).all()


def test_int8_activations_are_no_worse_than_onnxruntimes():
    call = f"y = ms.MatMulNBits<K = {K}, N = {N}, block_size = 32, accuracy_level = {{}}>(x, w, s)"
    constants = {"w": values((N, K // 32, 16), "uint8"), "s": values((N, K // 32))}
    model, plain = (extended(call.format(n), f"float[16, {K}] x", **constants) for n in (4, 0))
    feeds, compiled = feeds_for(model), lw.compile(model, records=False)
    (wanted,), (theirs,) = (session_of(m).run(None, feeds) for m in (plain, model))
    ours = compiled.run(feeds)[0]
    assert 1e-4 * np.linalg.norm(wanted) < np.linalg.norm(ours - wanted)
    assert np.linalg.norm(ours - wanted) < np.linalg.norm(theirs - wanted)
    feeds["x"][3, 100] = np.inf
    assert (np.isnan(compiled.run(feeds)[0]) == (np.arange(16) == 3)[:, None]).all()


def test_a_tied_table_is_held_once(tmp_path):
    body = f"""table = Reshape(w, shape)
        e = ms.GatherBlockQuantized<block_size = 32, bits = 4>(table, i, s)
        y = ms.MatMulNBits<K = {K}, N = {N}, block_size = 32>(x, w, s)"""
    constants = {"w": values((N, K // 32, 16), "uint8"), "s": values((N, K // 32))}
    assert_narrow(extended(body, BOTH, "y e", shape=np.array([N, -1]), **constants), tmp_path, ROWS)


def test_a_tied_table_of_8_bits_is_held_once(tmp_path):
    body = """d = DequantizeLinear(w, s, z) t = Transpose(d) y = MatMul(x, t)
        q = Gather(w, i) e = DequantizeLinear(q, s, z) f = Gather(d, i)"""
    model = extended(body, BOTH, "y e f", w=values((N - 3, K), "int8"), s=0.1, z=np.int8(-7))
    feeds = ROWS | {"i": ROWS["i"].clip(3 - N, N - 4)}
    compiled = assert_narrow(model, tmp_path, feeds)
    with pytest.raises(lw.ShapeError, match="out of range"):
        compiled.run(feeds | {"i": feeds["i"] + 1})


@pytest.mark.parametrize(
    ("kind", "block", "transposed"),
    [
        (TensorProto.INT4, 32, False),
        pytest.param(TensorProto.UINT4, 24, True, marks=slow),
        pytest.param(TensorProto.INT8, 100, False, marks=slow),
        pytest.param(TensorProto.UINT8, 0, True, marks=slow),
    ],
)
def test_dequantize_before_a_product(kind, block, transposed, tmp_path):
    order = slice(None, None, 1 if transposed else -1)
    blocks = (N, -(-K // block))[order] if block else (N,)
    axis = int(transposed == bool(block))
    body = f"""d = DequantizeLinear<block_size = {block}, axis = {axis}>(w, s, z)
        y = Gemm<transB = {int(transposed)}>(x, d)"""
    model = extended(body, f"float[3, {K}] x", s=values(blocks))
    for name, shape in (("w", (N, K)[order]), ("z", blocks)):
        size = np.prod(shape) // (2 if kind in (TensorProto.INT4, TensorProto.UINT4) else 1)
        data = values((size,), "uint8").tobytes()
        model.graph.initializer.append(helper.make_tensor(name, kind, shape, data, raw=True))
    assert_narrow(model, tmp_path)


@slow
def test_bitsandbytes_and_reordered_blocks(tmp_path):
    body = f"""y = ms.MatMulBnb4<K = {K}, N = {N}, block_size = 64, quant_type = 1>(x, b, m)
        u = ms.MatMulNBits<K = {K}, N = {N}, block_size = 32>(x, w, s, "", g)"""
    constants = {"b": values((N * K // 2,), "uint8"), "m": values((N * K // 64,))}
    constants |= {"w": values((N, K // 32, 16), "uint8"), "s": values((N, K // 32))}
    groups = np.random.default_rng(0).permutation(K).astype("int32") // 32
    assert_narrow(extended(body, f"float[3, {K}] x", "y u", g=groups, **constants), tmp_path)


def test_sibling_products_are_one_kernel():
    widths, constants, body = {"q": 64, "k": 32, "v": 32}, {}, ""
    for seed, (name, width) in enumerate(widths.items()):
        constants[f"{name}w"] = values((width, 2, 16), "uint8", seed)
        constants[f"{name}s"] = values((width, 2), seed=seed)
        body += (
            f" {name} = ms.MatMulNBits<K = 64, N = {width}, block_size = 32>(x, {name}w, {name}s)"
        )
    compiled = assert_agrees(extended(body, "float[2, 64] x", "q k v", **constants))
    assert sum("block_matmul" in kernel.name for kernel in compiled.kernels) == 1


@pytest.mark.parametrize("kind", ["bfloat16", pytest.param("float16", marks=slow)])
def test_exact_weights_take_16_bits(kind, tmp_path):
    def rounded(w):
        cut = (w.view("u4") & 0xFFFF0000).view("f4")
        return cut if kind == "bfloat16" else w.astype("f2").astype("f4")

    constants = {"w": rounded(values((K, N))), "t": rounded(values((N, 256)))}
    model = extended("y = MatMul(x, w) e = Gather(t, i)", BOTH, "y e", **constants)
    assert_narrow(model, tmp_path, ROWS, ratio=0.55)


@pytest.mark.x86_64
@pytest.mark.parametrize("target", [None, "cpu:x86-64"])
def test_int8_convolutions_keep_8_bits(target, tmp_path):
    constants = {"w": values((256, 256, 3, 3), "int8"), "z": np.int8(5)}
    body = "y = ConvInteger<pads = [1, 1, 1, 1]>(x, w, z)"
    model = extended(body, "int8[1, 256, 14, 14] x", **constants)
    feeds, compiled = feeds_for(model), lw.compile(model, records=False, target=target)
    padded = np.pad(feeds["x"][0].astype("f8") - 5, ((0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    wanted = np.tensordot(constants["w"].astype("f8"), windows, ((1, 2, 3), (0, 3, 4)))
    np.testing.assert_array_equal(compiled.run(feeds)[0][0], wanted)
    compiled.save(tmp_path / "model.lwx")
    assert (tmp_path / "model.lwx").stat().st_size <= 1.2 * model.ByteSize()


@slow
def test_tuning_measures_every_kernel_and_keeps_the_result(tmp_path):
    call = f"y = ms.MatMulNBits<K = {K}, N = 96, block_size = 32, accuracy_level = 4>(x, w, s)"
    scales = (values((96, K // 32)).view("u4") & 0xFFFF0000).view("f4")
    model = extended(call, f"float[9, {K}] x", w=values((96, K // 32, 16), "uint8"), s=scales)
    records, feeds = tmp_path / "records.db", feeds_for(model)
    lw.tune(model, trials=16, records=records, threads=1)
    tuned = lw.compile(model, records=records, threads=1, require="tuned")
    assert_close(tuned.run(feeds), lw.compile(model, records=False).run(feeds))
