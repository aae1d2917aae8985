"""Signatures of the operators that onnxruntime's tools write into models.

The onnx package has no schemas for them. With these, their nodes are checked like any other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from onnx import AttributeProto, defs, helper

MICROSOFT = "com.microsoft"

_BYTES = ("int8", "uint8")
#: Inputs with one letter share a dtype.
_TYPES = {
    "T": ("float16", "float", "double"),
    "V": ("float16", "float", "double"),
    "S": ("float",),
    "I": ("int32",),
    "L": ("int64",),
    "N": ("int32", "int64"),
    "U": ("uint8",),
    "Z": ("float16", "float", *_BYTES),
    "A": _BYTES,
    "B": _BYTES,
    "Y": _BYTES,
    "*": ("float", *_BYTES),
}


class _Signature(NamedTuple):
    inputs: str  # "name:type" each; after a "|" they are optional
    attributes: dict[str, Any]  # the defaults; an empty list stands for no integers
    outputs: int = 1


_A, _B, _Y = (f"{n}_scale:S {n}_zero_point:{n.upper()}" for n in "aby")
_UNARY = f"a:A | {_A} y_scale:S y_zero_point:A"
_BINARY = "a:A a_scale:S | a_zero_point:A b:A b_scale:S b_zero_point:A y_scale:S y_zero_point:A"
_HEADS = {"num_heads": 0, "scale": 0.0, "mask_filter_value": -10000.0, "unidirectional": 0}
_FLIPS = {"alpha": 1.0, "transA": 0, "transB": 0}
_MATRIX = {"K": 0, "N": 0, "block_size": 0}

_SIGNATURES = {
    "Attention": _Signature(
        "input:T weights:T | bias:T mask_index:I past:T attention_bias:T past_sequence_length:I",
        _HEADS
        | {"qkv_hidden_sizes": [], "past_present_share_buffer": 0}
        | {"do_rotary": 0, "rotary_embedding_dim": 0},
        2,
    ),
    "BiasGelu": _Signature("x:T bias:T", {}),
    "DynamicQuantizeMatMul": _Signature("a:S b:B b_scale:S | b_zero_point:B bias:S", {}),
    "EmbedLayerNormalization": _Signature(
        "input_ids:I | segment_ids:I word_embedding:T position_embedding:T segment_embedding:T "
        "gamma:T beta:T mask:I position_ids:I",
        {"epsilon": 1e-12, "mask_index_type": 1},
        3,
    ),
    "FastGelu": _Signature("x:T | bias:T", {}),
    "FusedMatMul": _Signature("a:T b:T", _FLIPS | {"transBatchA": 0, "transBatchB": 0}),
    "GatherBlockQuantized": _Signature(
        "data:A indices:N scales:T | zero_points:A",
        {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    ),
    "Gelu": _Signature("x:T", {}),
    "GroupQueryAttention": _Signature(
        "query:T | key:T value:T past_key:Z past_value:Z seqlens_k:I total_sequence_length:I "
        "cos_cache:T sin_cache:T position_ids:L attention_bias:T head_sink:T k_scale:S v_scale:S "
        "q_norm_weight:T k_norm_weight:T query_seqlens:I",
        {"num_heads": 0, "kv_num_heads": 0, "scale": 0.0, "softcap": 0.0, "causal": 1}
        | {"local_window_size": -1, "do_rotary": 0, "rotary_interleaved": 0}
        | {"smooth_softmax": 0, "qk_output": 0, "sliding_window_cache": 0}
        | {"k_quant_type": "NONE", "v_quant_type": "NONE", "kv_cache_bit_width": 0}
        | {"qk_norm_epsilon": 1e-6, "q_norm_epsilon": 1e-6, "k_norm_epsilon": 1e-6},
        4,
    ),
    "MatMulBnb4": _Signature(
        "a:T b:U absmax:T", _MATRIX | {"quant_type": -1, "transB": 1, "training_mode": 0}
    ),
    "MatMulIntegerToFloat": _Signature(
        "a:A b:B a_scale:T b_scale:T | a_zero_point:A b_zero_point:B bias:T", {}
    ),
    "MatMulNBits": _Signature(
        "a:T b:U scales:T | zero_points:Z g_idx:I bias:T",
        _MATRIX | {"bits": 4, "accuracy_level": 0, "weight_prepacked": 0},
    ),
    "MultiHeadAttention": _Signature(
        "query:T | key:T value:T bias:T key_padding_mask:I attention_bias:T past_key:T "
        "past_value:T past_sequence_length:I cache_indirection:I",
        _HEADS,
        4,
    ),
    "QGemm": _Signature(f"a:A {_A} b:B {_B} | c:I {_Y}", _FLIPS),
    "QLinearAdd": _Signature(_BINARY, {}),
    "QLinearConcat": _Signature(f"{_Y} parts:*", {"axis": 0}),
    "QLinearGlobalAveragePool": _Signature(_UNARY, {"channels_last": 0}),
    "QLinearLeakyRelu": _Signature(_UNARY, {"alpha": 0.01}),
    "QLinearMul": _Signature(_BINARY, {}),
    "QLinearSigmoid": _Signature(_UNARY, {}),
    "QuickGelu": _Signature("x:T", {"alpha": 1.702}),
    "RotaryEmbedding": _Signature(
        "input:T position_ids:L cos_cache:T sin_cache:T",
        {"num_heads": 0, "rotary_embedding_dim": 0, "interleaved": 0}
        | {"is_packed_batching": 0, "scale": 1.0},
    ),
    "SkipLayerNormalization": _Signature(
        "input:T skip:T gamma:T | beta:T bias:T", {"epsilon": 1e-12}, 4
    ),
    "SkipSimplifiedLayerNormalization": _Signature(
        "input:T skip:T gamma:T | bias:T", {"epsilon": 1e-12}, 4
    ),
}
SIGNATURES = {(MICROSOFT, name): signature for name, signature in _SIGNATURES.items()}
# onnxruntime writes this one into the standard's domain.
SIGNATURES["", "SimplifiedLayerNormalization"] = _Signature(
    "x:T scale:V", {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
)


def extension_schema(domain: str, name: str) -> defs.OpSchema | None:
    if (signature := SIGNATURES.get((domain, name))) is None:
        return None
    schema: Any = defs.OpSchema
    option = schema.FormalParameterOption
    required, _, optional = (part.split() for part in signature.inputs.partition("|"))
    inputs = []
    for text in required + optional:
        label, letter = text.split(":")
        kind = option.Single if text in required else option.Optional
        kind = option.Variadic if letter == "*" else kind
        inputs.append(
            schema.FormalParameter(label, letter, param_option=kind, is_homogeneous=letter != "*")
        )
    made: defs.OpSchema = schema(
        name,
        domain,
        1,
        inputs=inputs,
        outputs=[schema.FormalParameter(f"output{n}", "*") for n in range(signature.outputs)],
        type_constraints=[(t, [f"tensor({d})" for d in kinds], "") for t, kinds in _TYPES.items()],
        attributes=[schema.Attribute(*_default(*pair)) for pair in signature.attributes.items()],
    )
    return made


def _default(name: str, value: Any) -> tuple[str, AttributeProto]:
    kind = AttributeProto.INTS if isinstance(value, list) else None
    return name, helper.make_attribute(name, value, attr_type=kind)
