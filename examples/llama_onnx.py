"""Writes a Llama-shaped model as ONNX with quantised weights, in onnxruntime-genai's operators."""

import json
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BLOCK = 32  # weights that share a scale

#: Gives the weight of a name in the checkpoint, which has this shape.
Weights = Callable[[str, tuple[int, ...]], np.ndarray]


def read_checkpoint(file: Path) -> Weights:
    """A safetensors file is the length of a JSON header, that header, and then the data."""
    data = np.memmap(file, mode="r")
    start = 8 + int(data[:8].view("<u8")[0])
    header = json.loads(data[8:start].tobytes())
    dtypes = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}

    def weight(name: str, shape: tuple[int, ...]) -> np.ndarray:
        begin, end = header[name]["data_offsets"]
        stored = data[start + begin : start + end].view(dtypes[header[name]["dtype"]])
        return np.asarray(stored, np.float32).reshape(shape)

    return weight


def quantized(weight: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes and scales. The largest weight of each block gets the lowest code, and is exact."""
    blocks, middle = weight.reshape(len(weight), -1, BLOCK), 1 << (bits - 1)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / -middle
    codes = np.rint(blocks / np.where(scales == 0, 1, scales)) + middle
    codes = codes.clip(0, 2 * middle - 1).astype(np.uint8)
    return codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4, scales[..., 0]


class _Graph:
    def __init__(self, config: dict, weights: Weights, bits: int) -> None:
        self.config, self.weights, self.bits = config, weights, bits
        self.nodes, self.constants = [], []

    def constant(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def apply(self, op: str, *inputs: str, more: tuple[str, ...] = (), **attributes) -> str:
        domain, _, op = op.rpartition(".")
        outputs = [f"{op}{len(self.nodes)}", *more]
        self.nodes.append(helper.make_node(op, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def matrix(self, columns: int, rows: dict[str, int]) -> tuple[str, str]:
        """The codes and the scales of these layers' weights, one below the other."""
        parts = [self.weights(f"{name}.weight", (count, columns)) for name, count in rows.items()]
        codes, scales = quantized(np.concatenate(parts), self.bits)
        return self.constant(codes), self.constant(scales)

    def dense(self, x: str, columns: int, rows: dict[str, int], matrix=None) -> str:
        sizes = {"K": columns, "N": sum(rows.values()), "bits": self.bits, "block_size": BLOCK}
        matrix = matrix or self.matrix(columns, rows)
        return self.apply("com.microsoft.MatMulNBits", x, *matrix, accuracy_level=4, **sizes)

    def norm(self, x: str, name: str) -> str:
        scale = self.constant(self.weights(f"{name}.weight", (self.config["hidden_size"],)))
        epsilon = self.config["rms_norm_eps"]
        return self.apply("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=epsilon)


def write_model(config: dict, weights: Weights, file: Path, bits: int = 4) -> None:
    """`config` is the checkpoint's config.json. The weights go into a second file beside `file`."""
    extras = [key for key in ("rope_scaling", "attention_bias", "mlp_bias") if config.get(key)]
    if config["model_type"] != "llama" or extras:
        raise ValueError(
            f"only a plain llama can be converted, not {config['model_type']} {extras}"
        )
    g = _Graph(config, weights, bits)
    width, inner, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    depth = config.get("head_dim") or width // heads
    rates = config["rope_theta"] ** (-np.arange(0, depth, 2) / depth)
    angles = np.outer(np.arange(config["max_position_embeddings"]), rates)
    tables = [g.constant(turn(angles).astype(np.float32)) for turn in (np.cos, np.sin)]
    one = g.constant(np.array([1]))
    last = g.apply("Sub", g.apply("ReduceSum", "attention_mask", one, keepdims=0), one)
    total = g.apply("Shape", "attention_mask", start=1)
    lengths = [g.apply("Cast", x, to=TensorProto.INT32) for x in (last, total)]

    table = g.matrix(width, {"model.embed_tokens": words})
    rows = g.apply("Reshape", table[0], g.constant(np.array([words, -1])))
    lookup = {"bits": bits, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1}
    x = g.apply("com.microsoft.GatherBlockQuantized", rows, "input_ids", table[1], **lookup)
    slots = []
    for layer in range(config["num_hidden_layers"]):
        name, own = f"model.layers.{layer}", (f"{layer}.key", f"{layer}.value")
        counts = {"q": heads, "k": shared, "v": shared}
        parts = {f"{name}.self_attn.{part}_proj": n * depth for part, n in counts.items()}
        y = g.apply(
            "com.microsoft.GroupQueryAttention",
            *(g.dense(g.norm(x, f"{name}.input_layernorm"), width, parts), "", ""),
            *(f"past_key_values.{slot}" for slot in own),
            *(*lengths, *tables),
            more=tuple(f"present.{slot}" for slot in own),
            num_heads=heads,
            kv_num_heads=shared,
            do_rotary=1,
        )
        x = g.apply("Add", x, g.dense(y, heads * depth, {f"{name}.self_attn.o_proj": width}))
        y = g.norm(x, f"{name}.post_attention_layernorm")
        gate, up = (g.dense(y, width, {f"{name}.mlp.{p}_proj": inner}) for p in ("gate", "up"))
        y = g.apply("Mul", g.apply("Mul", gate, g.apply("Sigmoid", gate)), up)
        x = g.apply("Add", x, g.dense(y, inner, {f"{name}.mlp.down_proj": width}))
        slots += own
    tied = table if config.get("tie_word_embeddings") else None
    g.dense(g.norm(x, "model.norm"), width, {"lm_head": words}, tied)
    g.nodes[-1].output[0] = "logits"

    def port(name: str, *shape: int | str, dtype: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, dtype, ["batch_size", *shape])

    inputs = [
        port("input_ids", "sequence_length", dtype=TensorProto.INT64),
        port("attention_mask", "total_sequence_length", dtype=TensorProto.INT64),
        *(port(f"past_key_values.{slot}", shared, "past_sequence_length", depth) for slot in slots),
    ]
    outputs = [port("logits", "sequence_length", words)]
    outputs += [port(f"present.{slot}", shared, "total_sequence_length", depth) for slot in slots]
    graph = helper.make_graph(g.nodes, "llama", inputs, outputs, g.constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    (data := file.with_name(f"{file.name}.data")).unlink(missing_ok=True)
    partial = file.with_suffix(".part")  # so that a run that is cut short leaves no model
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    onnx.save(model, partial, "protobuf", save_as_external_data=True, location=data.name)
    partial.replace(file)
