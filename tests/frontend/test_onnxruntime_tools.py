"""Whatever onnxruntime's optimiser and quantisers really write for small models is imported."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import loopwright as lw
from tests.support.onnx.models import extended
from tests.support.peer import assert_agrees, assert_close, feeds_for, model_of, session_of, values

slow = pytest.mark.slow


def weights(**shapes):
    return {name: values(shape, seed=ord(name[0])) / 3 for name, shape in shapes.items()}


def classifier(opset):
    body = """c = Conv<pads = [1, 1, 1, 1]>(x, w, b) r = Relu(c)
        d = Conv<group = 4>(r, v) l = LeakyRelu<alpha = 0.2>(d) a = Add(l, r)
        s = Sigmoid(a) m = Mul(a, s) e = Where(keep, m, l)
        p = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(e)
        q = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(e)
        j = Concat<axis = 1>(p, q) g = GlobalAveragePool(j) f = Flatten(g)
        h = Gemm<transB = 1>(f, u, k) t = Tanh(h) o = MatMul(t, n) y = Softmax(o)"""
    constants = weights(w=(4, 3, 3, 3), b=(4,), v=(4, 1, 1, 1), u=(6, 8), k=(6,), n=(6, 5))
    keep = values((1, 4, 6, 6), "bool")
    return model_of(body, "float[2, 3, 6, 6] x", opset=opset, keep=keep, **constants)


def encoder(opset):
    """A layer as exporters spell it out."""
    body = """m = ReduceMean<axes = [-1]>(x) d = Sub(x, m) p = Pow(d, two)
        v = ReduceMean<axes = [-1]>(p) e = Add(v, tiny) s = Sqrt(e) n = Div(d, s)
        gn = Mul(n, g) l = Add(gn, b)
        t = Transpose<perm = [0, 2, 1]>(l) qk = MatMul(l, t) sc = Div(qk, two)
        a = Softmax<axis = -1>(sc) o = MatMul(a, l) h = MatMul(o, w) hb = Add(h, b)
        hd = Div(hb, root) er = Erf(hd) e1 = Add(er, one) hm = Mul(hb, e1) ge = Mul(hm, half)
        p2 = Pow(ge, two) v2 = ReduceMean<axes = [-1]>(p2) e2 = Add(v2, tiny) s2 = Sqrt(e2)
        n2 = Div(ge, s2) r = Mul(n2, g) sg = Sigmoid(r) y = Mul(r, sg)"""
    numbers = {"one": 1.0, "two": 2.0, "half": 0.5, "tiny": 1e-5, "root": 2**0.5}
    constants = weights(g=(8,), b=(8,), w=(8, 8))
    return model_of(body, "float[2, 5, 8] x", opset=opset, **numbers, **constants)


def tagger(opset):
    body = """s = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, b)
        p = MatMul(s, u) y = Add(p, c)"""
    constants = weights(w=(2, 16, 5), r=(2, 16, 4), b=(2, 32), u=(4, 3), c=(3,))
    return model_of(body, "float[3, 2, 5] x", opset=opset, **constants)


def optimized(model, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(path)


def operators(model):
    return {node.op_type for node in model.graph.node}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, model):
        self.feeds = iter([feeds_for(model)])

    def get_next(self):
        return next(self.feeds, None)


def statically_quantized(model, path, **options):
    quantization.quantize_static(model, path, Samples(model), **options)
    return onnx.load(path)


@pytest.mark.parametrize(
    ("build", "opset", "written"),
    [
        (classifier, 11, {"FusedConv", "FusedGemm", "QuickGelu"}),
        (encoder, 14, {"LayerNormalization", "SimplifiedLayerNormalization", "FusedMatMul"}),
    ],
)
def test_the_optimiser(build, opset, written, tmp_path):
    model = build(opset)
    fused, feeds = optimized(model, tmp_path / "fused.onnx"), feeds_for(model)
    assert written <= operators(fused)
    assert_close(lw.compile(fused, records=False).run(feeds), session_of(model).run(None, feeds))


QLINEAR = {"QLinearSoftmax", "QLinearAveragePool", "QLinearConcat", "QLinearLeakyRelu", "QGemm"}


@slow
@pytest.mark.parametrize(
    ("opset", "options"),
    [
        (11, {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}),
        (17, {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True}),
    ],
)
def test_static_quantisation_to_operators(opset, options, tmp_path):
    path, form = tmp_path / "quantized.onnx", QuantFormat.QOperator
    options = options | {"extra_options": {"ForceQuantizeNoInputCheck": True}}
    model = statically_quantized(classifier(opset), path, quant_format=form, **options)
    assert QLINEAR | {"QLinearWhere"} <= operators(model)
    assert_agrees(model)


@slow
def test_static_quantisation_to_pairs_which_the_optimiser_then_fuses(tmp_path):
    options = {"activation_type": QuantType.QUInt8, "reduce_range": True}
    pairs = statically_quantized(classifier(13), tmp_path / "pairs.onnx", **options)
    fused = optimized(pairs, tmp_path / "fused.onnx")
    assert operators(fused) >= QLINEAR
    assert_agrees(pairs)
    assert_agrees(fused)


@slow
def test_static_quantisation_to_sixteen_bits_in_onnxruntimes_domain(tmp_path):
    options = {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt16}
    options["extra_options"] = {"UseQDQContribOps": True}
    model = statically_quantized(classifier(17), tmp_path / "pairs.onnx", **options)
    assert {n.domain for n in model.graph.node if "Linear" in n.op_type} == {"com.microsoft"}
    assert_agrees(model, tolerance=2e-4)  # a few steps of 16 bits


@slow
@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantisation_of_an_lstm(per_channel, tmp_path):
    path = tmp_path / "quantized.onnx"
    quantization.quantize_dynamic(tagger(14), path, per_channel=per_channel, reduce_range=True)
    model = optimized(onnx.load(path), tmp_path / "fused.onnx")
    assert {"DynamicQuantizeLSTM", "DynamicQuantizeMatMul"} <= operators(model)
    assert_agrees(model)


@slow
def test_dynamic_quantisation_of_a_fused_transformer(tmp_path):
    body = """e, lengths = ms.EmbedLayerNormalization(x, kinds, words, places, sorts, g, c, mask)
        y = ms.Attention<num_heads = 2>(e, w, b, lengths)"""
    tables = weights(words=(9, 8), places=(7, 8), sorts=(2, 8), g=(8,), c=(8,), w=(8, 24), b=(24,))
    model = extended(body, "int32[2, 3] x, int32[2, 3] kinds, int32[2, 3] mask", **tables)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    path = tmp_path / "quantized.onnx"
    quantization.quantize_dynamic(model, path, reduce_range=True, extra_options=options)
    assert {"QAttention", "QEmbedLayerNormalization"} <= operators(onnx.load(path))
    ids, mask = np.int32([[3, 8, 0], [2, 7, 5]]), np.int32([[1, 1, 0], [1, 1, 1]])
    assert_agrees(onnx.load(path), {"x": ids, "kinds": ids % 2, "mask": mask})
