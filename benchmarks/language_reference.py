"""The logits of a decoder from onnxruntime-genai's builder, by NumPy in float64, for one prompt."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


def _weights(codes, scales, bits, block_size):
    """A row of symmetric blocks for each row of `codes`."""
    packed = codes.reshape(len(codes), -1, 1)
    fields = (packed >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    blocks = fields.reshape(len(codes), -1, block_size) - 2.0 ** (bits - 1)
    return (blocks * scales.reshape(len(codes), -1, 1)).reshape(len(codes), -1)


def _matmul(x, codes, scales, *, K, N, bits, block_size, **_):
    parts = zip(np.array_split(codes, 8), np.array_split(scales.reshape(N, -1), 8), strict=True)
    return np.concatenate([x @ _weights(*p, bits, block_size)[:, :K].T for p in parts], -1)


def _lookup(codes, tokens, scales, *, bits, block_size, **_):
    return _weights(codes[tokens[0]], scales.reshape(len(codes), -1)[tokens[0]], bits, block_size)


def _norm(x, scale, *, epsilon, **_):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon) * scale


def _skip_norm(x, skip, scale, *, epsilon):
    return _norm(x + skip, scale, epsilon=epsilon), None, None, x + skip


def _attention(packed, *others, num_heads, kv_num_heads, scale=0, **_):
    count, (cos, sin) = len(packed), others[6:8]
    heads = packed.reshape(count, num_heads + 2 * kv_num_heads, -1).swapaxes(0, 1)
    turned, values = heads[:-kv_num_heads], heads[-kv_num_heads:]
    (a, b), cos, sin = np.split(turned, 2, -1), cos[:count], sin[:count]
    query, keys = np.split(np.concatenate([a * cos - b * sin, b * cos + a * sin], -1), [num_heads])
    keys, values = (np.repeat(x, num_heads // kv_num_heads, 0) for x in (keys, values))
    scores = query @ keys.swapaxes(1, 2) * (scale or keys.shape[-1] ** -0.5)
    scores = np.where(np.tri(count, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ values / weights.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(count, -1)


_OPERATORS = {
    "MatMulNBits": _matmul,
    "GatherBlockQuantized": _lookup,
    "SimplifiedLayerNormalization": _norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
    "GroupQueryAttention": _attention,
    "Constant": lambda value: numpy_helper.to_array(value),
    "Reshape": lambda x, shape, **_: x.reshape(shape),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "Mul": np.multiply,
    "Add": np.add,
}


def logits_in_float64(file: Path, tokens: np.ndarray) -> np.ndarray:
    """`tokens` has the shape [1, length]. What is computed from the mask, all ones, is left out."""
    graph = onnx.load(file).graph
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values |= {port.name: None for port in graph.input} | {"": None, "input_ids": tokens}
    for node in graph.node:
        inputs = [values[name] for name in node.input]
        if inputs and inputs[0] is None:
            results = None
        else:
            attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            results = _OPERATORS[node.op_type](*inputs, **attributes)
        values.update(
            zip(node.output, results if type(results) is tuple else [results], strict=False)
        )
    return values["logits"][None]
