"""Well-known architectures with seeded weights, spelled as PyTorch's tracing exporter does."""

import itertools
import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper

LAST = np.iinfo(np.int64).max


class Network:
    """An ONNX graph under construction. `net.Relu(x)` adds a node and returns its output's name;
    an operand that is not a name becomes a Constant node."""

    def __init__(self, seed):
        self.random, self.names = np.random.default_rng(seed), map("v{}".format, itertools.count())
        self.nodes, self.weights, self.inputs, self.outputs = [], [], [], []

    def __getattr__(self, op):
        def add(*operands, results=1, **attributes):
            inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
            outputs = list(itertools.islice(self.names, results))
            self.nodes.append(helper.make_node(op, inputs, outputs, outputs[0], **attributes))
            return outputs if results > 1 else outputs[0]

        return add

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype("float32") if array.dtype.kind == "f" else array
        return self.Constant(value=numpy_helper.from_array(array))

    def weight(self, *shape, scale=0.1, mean=0.0):
        array = self.random.standard_normal(shape, "float32") * np.float32(scale) + np.float32(mean)
        self.weights.append(numpy_helper.from_array(array, next(self.names)))
        return self.weights[-1].name

    def input(self, name, shape, dtype=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name, value, shape):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def model(self):
        graph = helper.make_graph(self.nodes, "network", self.inputs, self.outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def size(self, x, axis):
        return self.Gather(self.Shape(x), axis, axis=0)

    def shape(self, *sizes):
        parts = [self.Unsqueeze(size, [0]) if isinstance(size, str) else [size] for size in sizes]
        return self.Concat(*parts, axis=0)

    def view(self, x, *sizes):
        return self.Reshape(x, self.shape(*sizes), allowzero=0)


def resnet(depths, width, *, bottleneck=False, side=224, classes=1000, seed=0):
    """pixel_values[batch, 3, side, side] -> logits. Batch norms are folded, as on export."""
    net = Network(seed)
    x = net.Relu(_conv(net, net.input("pixel_values", ["batch", 3, side, side]), 3, width, 7, 2))
    x = net.MaxPool(x, ceil_mode=0, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    channels = width
    for stage, depth in enumerate(depths):
        filters = (width << stage) * (4 if bottleneck else 1)
        for block in range(depth):
            x = _residual(net, x, channels, filters, 2 if stage and not block else 1, bottleneck)
            channels = filters
    x = net.Flatten(net.GlobalAveragePool(x), axis=1)
    logits = net.Gemm(x, net.weight(classes, channels), net.weight(classes), transB=1)
    net.output("logits", logits, ["batch", classes])
    return net.model()


def resnet18():
    """At full size."""
    return resnet([2, 2, 2, 2], 64)


def _conv(net, x, channels, filters, size, stride=1):
    weights = net.weight(filters, channels, size, size, scale=(channels * size * size) ** -0.5)
    window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4, "strides": [stride] * 2}
    return net.Conv(x, weights, net.weight(filters), dilations=[1, 1], group=1, **window)


def _residual(net, x, channels, filters, stride, bottleneck):
    if bottleneck:
        inner = net.Relu(_conv(net, x, channels, filters // 4, 1))
        inner = net.Relu(_conv(net, inner, filters // 4, filters // 4, 3, stride))
        inner = _conv(net, inner, filters // 4, filters, 1)
    else:
        inner = net.Relu(_conv(net, x, channels, filters, 3, stride))
        inner = _conv(net, inner, filters, filters, 3)
    if stride > 1 or channels != filters:
        x = _conv(net, x, channels, filters, 1, stride)
    return net.Relu(net.Add(inner, x))


def encoder(layers=2, heads=3, depth=16, vocabulary=20000, positions=512, seed=0):
    """Like DistilBERT: input_ids, attention_mask -> last_hidden_state."""
    net, width = Network(seed), heads * depth
    tokens, mask = (
        net.input(name, ["batch", "seq"], TensorProto.INT64)
        for name in ("input_ids", "attention_mask")
    )
    places = net.Slice(np.arange(positions)[None], [0], net.shape(net.size(tokens, 1)), [1], [1])
    x = _norm(net, _embed(net, tokens, vocabulary, places, positions, width), width)
    visible = _visible(net, mask, net.size(x, 0), net.size(x, 1), net.size(mask, 1))

    def dense(x, rows, columns):
        return net.Add(net.weight(columns), net.MatMul(x, net.weight(rows, columns, scale=0.2)))

    for _ in range(layers):
        q, k, v = (_heads(net, dense(x, width, width), depth) for _ in range(3))
        attended = dense(_attend(net, q, k, v, visible, depth), width, width)
        x = _norm(net, net.Add(attended, x), width)
        inner = dense(x, width, 4 * width)
        inner = net.Mul(net.Mul(inner, net.Add(net.Erf(net.Div(inner, 2**0.5)), 1.0)), 0.5)
        x = _norm(net, net.Add(dense(inner, 4 * width, width), x), width)
    net.output("last_hidden_state", x, ["batch", "seq", width])
    return net.model()


def decoder(layers=2, heads=3, depth=16, vocabulary=503, positions=128, seed=0):
    """Like GPT-2 with its cache: input_ids, attention_mask, position_ids, past_key_values.* ->
    logits, present.*. Nothing but the computation says that total = past + seq."""
    net, width = Network(seed), heads * depth
    tokens = net.input("input_ids", ["batch", "seq"], TensorProto.INT64)
    mask = net.input("attention_mask", ["batch", "total"], TensorProto.INT64)
    places = net.input("position_ids", ["batch", "seq"], TensorProto.INT64)
    slots = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    past = [net.input(f"past_key_values.{s}", ["batch", heads, "past", depth]) for s in slots]
    x = _embed(net, tokens, vocabulary, places, positions, width)
    batch, new, seen = net.size(x, 0), net.size(x, 1), net.size(past[0], 2)
    visible = _visible(net, net.view(mask, batch, -1), batch, new, net.Add(seen, new), seen)

    def dense(x, rows, columns):
        weights = net.weight(rows, columns, scale=0.2), net.weight(columns)
        product = net.Gemm(net.view(x, -1, rows), *weights, alpha=1.0, beta=1.0)
        return net.view(product, net.size(x, 0), net.size(x, 1), columns)

    present = []
    for cached in zip(past[::2], past[1::2], strict=True):
        parts = net.Split(
            dense(_norm(net, x, width), width, 3 * width), [width] * 3, axis=2, results=3
        )
        q, *fresh = (_heads(net, part, depth) for part in parts)
        present += [net.Concat(*pair, axis=-2) for pair in zip(cached, fresh, strict=True)]
        x = net.Add(dense(_attend(net, q, *present[-2:], visible, depth), width, width), x)
        inner = _tanh_gelu(net, dense(_norm(net, x, width), width, 4 * width))
        x = net.Add(x, dense(inner, 4 * width, width))
    logits = net.MatMul(_norm(net, x, width), net.weight(width, vocabulary))
    net.output("logits", logits, ["batch", "seq", vocabulary])
    for slot, value in zip(slots, present, strict=True):
        net.output(f"present.{slot}", value, ["batch", heads, "total", depth])
    return net.model()


def _embed(net, tokens, vocabulary, places, positions, width):
    words = net.Gather(net.weight(vocabulary, width, scale=1), tokens)
    return net.Add(words, net.Gather(net.weight(positions, width, scale=1), places))


def _norm(net, x, width):
    scale, shift = net.weight(width, mean=1), net.weight(width)
    return net.LayerNormalization(x, scale, shift, axis=-1, epsilon=1e-5)


def _tanh_gelu(net, x):
    inner = net.Mul(net.Add(x, net.Mul(net.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return net.Mul(net.Mul(x, 0.5), net.Add(net.Tanh(inner), 1.0))


def _heads(net, x, depth):
    return net.Transpose(net.view(x, net.size(x, 0), net.size(x, 1), -1, depth), perm=[0, 2, 1, 3])


def _visible(net, mask, batch, queries, keys, causal_from=None):
    """bool[batch, 1, queries, keys]. The exporter indexes the padding mask as a flat array."""

    def along(axis, count):
        return net.Unsqueeze(net.Range(0, count, 1), [a for a in range(4) if a != axis])

    mask = net.Cast(mask, to=TensorProto.BOOL)
    places = net.Add(along(3, keys), net.Mul(along(0, batch), net.size(mask, [1])))
    picked = net.Reshape(net.Gather(net.Flatten(mask, axis=2), places, axis=0), [-1])
    visible = net.Reshape(picked, net.Shape(places))
    if causal_from is not None:
        earlier = net.LessOrEqual(along(3, keys), net.Add(along(2, queries), causal_from))
        visible = net.And(earlier, visible)
    shape = net.shape(batch, -1, queries, keys)
    ones = net.ConstantOfShape(net.Shape(shape), value=numpy_helper.from_array(np.int64([1])))
    return net.Expand(visible, net.Where(net.Equal(shape, net.Mul(ones, -1)), ones, shape))


def _attend(net, q, k, v, visible, depth):
    root = depth**-0.25
    scores = net.MatMul(net.Mul(q, root), net.Mul(net.Transpose(k, perm=[0, 1, 3, 2]), root))
    weights = net.Softmax(net.Add(scores, net.Where(visible, [0.0], [-math.inf])), axis=-1)
    mixed = net.MatMul(net.Where(net.IsNaN(weights), [0.0], weights), v)
    mixed = net.Transpose(mixed, perm=[0, 2, 1, 3])
    return net.view(mixed, net.size(mixed, 0), net.size(mixed, 1), -1)
