"""The operator suite as ONNX models: fp32, batch 1, constant weights, NCHW at the boundary."""

from functools import partial

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper


def build(inputs: dict, weights: dict, body: str, rank: int) -> onnx.ModelProto:
    """`body` is in ONNX's text syntax, and ends in y. A weight is an array, or a shape to fill."""
    declared = ", ".join(f"float{list(shape)} {name}" for name, shape in inputs.items())
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 17]> '
        f"case ({declared}) => (float[{','.join('?' * rank)}] y) {{ {body} }}"
    )
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        values = rng.standard_normal(value) * 0.05 if isinstance(value, tuple) else value
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values, "f4"), name))
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def matmul(m: int, k: int, n: int, batch: tuple = ()) -> onnx.ModelProto:
    inputs = {"a": (*batch, m, k), "b": (*batch, k, n)}
    return build(inputs, {}, "y = MatMul(a, b)", len(batch) + 2)


def dense(m: int, k: int, n: int) -> onnx.ModelProto:
    return build({"x": (m, k)}, {"w": (k, n)}, "y = MatMul(x, w)", 2)


def dense_gelu(m: int, k: int, n: int) -> onnx.ModelProto:
    """GELU is spelled as PyTorch exports it, which both libraries recognise and fuse."""
    weights = {"w": (k, n), "bias": (n,), "root": 2**0.5, "one": 1, "half": 0.5}
    body = """
        product = MatMul(x, w)   z = Add(product, bias)
        scaled = Div(z, root)    e = Erf(scaled)    shifted = Add(e, one)
        gated = Mul(z, shifted)  y = Mul(gated, half)
    """
    return build({"x": (m, k)}, weights, body, 2)


def conv(
    channels: int, filters: int, side: int, kernel: int, stride: int = 1, groups: int = 1
) -> onnx.ModelProto:
    weights = {"w": (filters, channels // groups, kernel, kernel), "bias": (filters,)}
    window = f"kernel_shape={[kernel] * 2}, pads={[kernel // 2] * 4}, strides={[stride] * 2}"
    body = f"z = Conv<{window}, group={groups}>(x, w, bias)  y = Relu(z)"
    return build({"x": (1, channels, side, side)}, weights, body, 4)


def window(op: str, x: tuple, w: tuple, attributes: str) -> onnx.ModelProto:
    """Any kind of convolution, with a ReLU."""
    return build({"x": x}, {"w": w}, f"z = {op}<{attributes}>(x, w)  y = Relu(z)", len(x))


def single(call: str, rank: int, **inputs: tuple) -> onnx.ModelProto:
    return build(inputs, {}, f"y = {call}({', '.join(inputs)})", rank)


def softmax(m: int, n: int) -> onnx.ModelProto:
    return build({"x": (m, n)}, {}, "y = Softmax<axis=-1>(x)", 2)


def layer_norm(m: int, n: int) -> onnx.ModelProto:
    body = "y = LayerNormalization<axis=-1>(x, scale, bias)"
    return build({"x": (m, n)}, {"scale": (n,), "bias": (n,)}, body, 2)


def attention(heads: int, length: int, depth: int) -> onnx.ModelProto:
    body = """
        keys = Transpose<perm=[0, 1, 3, 2]>(k)   dots = MatMul(q, keys)
        scores = Mul(dots, scale)   weights = Softmax<axis=-1>(scores)   y = MatMul(weights, v)
    """
    inputs = dict.fromkeys("qkv", (1, heads, length, depth))
    return build(inputs, {"scale": depth**-0.5}, body, 4)


SUITE = {
    "matmul_1024": partial(matmul, 1024, 1024, 1024),
    "matmul_512": partial(matmul, 512, 512, 512),
    "matmul_127x769x1021": partial(matmul, 127, 769, 1021),
    "batch_matmul_12x128x64x128": partial(matmul, 128, 64, 128, batch=(12,)),
    "dense_gelu_128x768x3072": partial(dense_gelu, 128, 768, 3072),
    "dense_1x768x3072": partial(dense, 1, 768, 3072),
    "conv3x3_64_at_56": partial(conv, 64, 64, 56, 3),
    "conv3x3_256_at_14": partial(conv, 256, 256, 14, 3),
    "conv1x1_256to64_at_56": partial(conv, 256, 64, 56, 1),
    "conv7x7_stride2_at_224": partial(conv, 3, 64, 224, 7, stride=2),
    "depthwise3x3_144_at_56": partial(conv, 144, 144, 56, 3, groups=144),
    "softmax_1536x128": partial(softmax, 1536, 128),
    "layer_norm_128x768": partial(layer_norm, 128, 768),
    "attention_12x128x64": partial(attention, 12, 128, 64),
}

# The same kinds at other shapes, to show whether a gain is general.
OTHER_SHAPES = {
    "matmul_384x1536x200": partial(matmul, 384, 1536, 200),
    "matmul_17x512x512": partial(matmul, 17, 512, 512),
    "batch_matmul_16x77x40x77": partial(matmul, 77, 40, 77, batch=(16,)),
    "dense_gelu_50x384x1536": partial(dense_gelu, 50, 384, 1536),
    "dense_4x1024x1000": partial(dense, 4, 1024, 1000),
    "conv3x3_128_at_28": partial(conv, 128, 128, 28, 3),
    "conv3x3_512_at_7": partial(conv, 512, 512, 7, 3),
    "conv3x3_stride2_64to128_at_56": partial(conv, 64, 128, 56, 3, stride=2),
    "conv1x1_96to24_at_57": partial(conv, 96, 24, 57, 1),
    "depthwise5x5_240_at_28": partial(conv, 240, 240, 28, 5, groups=240),
    "softmax_64x1000": partial(softmax, 64, 1000),
    "layer_norm_197x384": partial(layer_norm, 197, 384),
    "attention_6x197x64": partial(attention, 6, 197, 64),
}

_conv = partial(partial, window, "Conv")
OTHER_KINDS = {
    "conv1d_k7_128_at_2000": _conv((1, 128, 2000), (128, 128, 7), "pads=[3, 3]"),
    "conv3d_32_at_16": _conv((1, 32, 16, 16, 16), (32, 32, 3, 3, 3), f"pads={[1] * 6}"),
    "conv5x5_32_at_48": _conv((1, 32, 48, 48), (64, 32, 5, 5), f"pads={[2] * 4}"),
    "conv_batch8_64_at_16": _conv((8, 64, 16, 16), (64, 64, 3, 3), f"pads={[1] * 4}"),
    "conv_to_3_at_128": _conv((1, 64, 128, 128), (3, 64, 3, 3), f"pads={[1] * 4}"),
    "dilated_96_at_33": _conv((1, 96, 33, 33), (96, 96, 3, 3), f"dilations=[2, 2], pads={[2] * 4}"),
    "grouped_32x8_at_28": partial(conv, 256, 256, 28, 3, groups=32),
    "depthwise_stride2_96_at_112": partial(conv, 96, 96, 112, 3, stride=2, groups=96),
    "depthwise7x7_384_at_14": partial(conv, 384, 384, 14, 7, groups=384),
    "transposed_128to64_at_32": partial(
        window, "ConvTranspose", (1, 128, 32, 32), (128, 64, 4, 4), "strides=[2,2], pads=[1,1,1,1]"
    ),
    "matvec_2048x2048x1": partial(matmul, 2048, 2048, 1),
    "matmul_4096x256x10": partial(matmul, 4096, 256, 10),
    "matmul_32x8192x32": partial(matmul, 32, 8192, 32),
    "matmul_1x2048x2048": partial(matmul, 1, 2048, 2048),
    "gemm_transposed_300": partial(single, "Gemm<transB=1>", 2, a=(300, 512), b=(400, 512)),
    "batch_matmul_512x16x16x16": partial(matmul, 16, 16, 16, batch=(512,)),
    "attention_2x1024x64": partial(attention, 2, 1024, 64),
    "softmax_channels_21_at_128": partial(single, "Softmax<axis=1>", 4, x=(1, 21, 128, 128)),
    "softmax_16384x10": partial(softmax, 16384, 10),
    "column_means_2048x1024": partial(single, "ReduceMean<axes=[0]>", 2, x=(2048, 1024)),
    "row_maxima_32x30000": partial(single, "ReduceMax<axes=[1]>", 2, x=(32, 30000)),
    "transpose_1024x1024": partial(single, "Transpose", 2, x=(1024, 1024)),
    "max_pool_64_at_112": partial(
        single, "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>", 4, x=(1, 64, 112, 112)
    ),
}

CASES = SUITE | OTHER_SHAPES | OTHER_KINDS


def random_feeds(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(1)
    shapes = {i.name: i.type.tensor_type.shape.dim for i in model.graph.input}
    return {n: rng.standard_normal([d.dim_value for d in dims], "f4") for n, dims in shapes.items()}
