"""Signatures of the operators that onnxruntime's tools and old exporters write into models.

The onnx package has no schemas for them. With these, their nodes are checked like any other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from onnx import defs, helper

MICROSOFT = "com.microsoft"

_BYTES = ("int8", "uint8")
_FLOATS = ("float16", "float", "double")
#: Inputs with one letter share a dtype.
_TYPES = {
    "T": _FLOATS,
    "V": _FLOATS,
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
    "C": ("bool",),
    "H": ("int16",),
    "Q": (*_BYTES, "int16", "uint16", "int32"),
    "X": (*_FLOATS, *_BYTES, "int16", "uint16", "int32", "uint32", "int64", "uint64", "bool"),
}


class _NoDefault(NamedTuple):
    kind: str  # a name in `AttrType`
    required: bool = False


class _Signature(NamedTuple):
    inputs: str  # "name:type" each; after a "|" they are optional
    attributes: dict[str, Any]  # the default of each, or `_NoDefault`
    outputs: int = 1


_NUMBER, _NUMBERS, _INTS = _NoDefault("FLOAT"), _NoDefault("FLOATS"), _NoDefault("INTS")
_A, _B, _Y = (f"{n}_scale:S {n}_zero_point:{n.upper()}" for n in "aby")
_UNARY = f"a:A | {_A} y_scale:S y_zero_point:A"
_BINARY = "a:A a_scale:S | a_zero_point:A b:A b_scale:S b_zero_point:A y_scale:S y_zero_point:A"
_HEADS = {"num_heads": 0, "scale": 0.0, "mask_filter_value": -10000.0, "unidirectional": 0}
_FLIPS = {"alpha": 1.0, "transA": 0, "transB": 0}
_MATRIX = {"K": 0, "N": 0, "block_size": 0}
_WINDOW = {"auto_pad": "NOTSET", "kernel_shape": _INTS, "pads": _INTS, "strides": _INTS}
_CONV = _WINDOW | {"dilations": _INTS, "group": 1}
_EMBEDDINGS = ("word", "position", "segment", "gamma", "beta")

_SIGNATURES = {
    "Attention": _Signature(
        "input:T weights:T | bias:T mask_index:I past:T attention_bias:T past_sequence_length:I",
        _HEADS
        | {"qkv_hidden_sizes": _INTS, "past_present_share_buffer": 0}
        | {"do_rotary": 0, "rotary_embedding_dim": 0},
        2,
    ),
    "BiasGelu": _Signature("x:T bias:T", {}),
    "DequantizeLinear": _Signature("x:Q x_scale:T | x_zero_point:Q", {"axis": 1}),
    "DynamicQuantizeLSTM": _Signature(
        "x:S w:B r:B | b:S sequence_lens:I initial_h:S initial_c:S p:S "
        "w_scale:S w_zero_point:B r_scale:S r_zero_point:B",
        {"direction": "forward", "hidden_size": 0, "input_forget": 0, "clip": _NUMBER}
        | {"activations": _NoDefault("STRINGS")}
        | {"activation_alpha": _NUMBERS, "activation_beta": _NUMBERS},
        3,
    ),
    "DynamicQuantizeMatMul": _Signature("a:S b:B b_scale:S | b_zero_point:B bias:S", {}),
    "EmbedLayerNormalization": _Signature(
        "input_ids:I | segment_ids:I word_embedding:T position_embedding:T segment_embedding:T "
        "gamma:T beta:T mask:I position_ids:I",
        {"epsilon": 1e-12, "mask_index_type": 1},
        3,
    ),
    "FastGelu": _Signature("x:T | bias:T", {}),
    "FusedConv": _Signature(
        "x:T w:T | b:T z:T", _CONV | {"activation": "", "activation_params": _NUMBERS}
    ),
    "FusedGemm": _Signature(
        "a:T b:T | c:T",
        _FLIPS
        | {"beta": 1.0, "activation": ""}
        | {f"activation_{name}": _NUMBER for name in ("alpha", "beta", "gamma")},
    ),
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
    "NhwcMaxPool": _Signature("x:A", _WINDOW | {"dilations": _INTS, "ceil_mode": 0}),
    "QAttention": _Signature(
        "input:A weight:B bias:T input_scale:T weight_scale:T | mask_index:I "
        "input_zero_point:A weight_zero_point:B past:T",
        _HEADS | {"do_rotary": 0, "past_present_share_buffer": 0},
        2,
    ),
    "QEmbedLayerNormalization": _Signature(
        "input_ids:I | segment_ids:I word:A position:A segment:A gamma:A beta:A mask:I "
        + " ".join(
            f"{name}_{part}" for part in ("scale:S", "zero_point:A") for name in _EMBEDDINGS
        ),
        {"epsilon": 1e-12},
        2,
    ),
    "QGemm": _Signature(f"a:A {_A} b:B {_B} | c:I {_Y}", _FLIPS),
    "QLinearAdd": _Signature(_BINARY, {}),
    "QLinearAveragePool": _Signature(
        _UNARY, _WINDOW | {"ceil_mode": 0, "count_include_pad": 0, "channels_last": 0}
    ),
    "QLinearConcat": _Signature(f"{_Y} parts:*", {"axis": 0}),
    "QLinearConv": _Signature(f"a:A {_A} b:B {_B} {_Y} | bias:I", _CONV | {"channels_last": 0}),
    "QLinearGlobalAveragePool": _Signature(_UNARY, {"channels_last": 0}),
    "QLinearLeakyRelu": _Signature(_UNARY, {"alpha": 0.01}),
    "QLinearMul": _Signature(_BINARY, {}),
    "QLinearSigmoid": _Signature(_UNARY, {}),
    "QLinearSoftmax": _Signature(_UNARY, {"axis": -1, "opset": _NoDefault("INT", required=True)}),
    "QLinearWhere": _Signature(
        f"condition:C a:A {_A} b:A b_scale:S b_zero_point:A y_scale:S y_zero_point:A", {}
    ),
    "QuantizeLinear": _Signature("x:T y_scale:T | y_zero_point:Q", {"axis": 1}),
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
    "TransposeMatMul": _Signature("a:T b:T", _FLIPS),
}
#: Exporters wrote these into onnxruntime's domain, for operators that the standard lacked.
_STAND_INS = {
    "CDist": _Signature("a:T b:T", {"metric": "sqeuclidean"}),
    "ConvTransposeWithDynamicPads": _Signature(
        "x:T w:T | pads:L b:T",
        {name: kind for name, kind in _CONV.items() if name != "pads"} | {"output_padding": _INTS},
    ),
    "CropAndResize": _Signature(
        "x:T rois:T batch_indices:I crop_size:I", {"mode": "bilinear", "extrapolation_value": 0.0}
    ),
    "ExpandDims": _Signature("x:X axis:I", {}),
    "GatherND": _Signature("data:X indices:N", {}),
    "GridSample": _Signature(
        "x:T grid:T", {"align_corners": 0, "mode": "bilinear", "padding_mode": "zeros"}
    ),
    "MatMulInteger16": _Signature("a:H b:H", {}),
    "Pad": _Signature("data:T pads:L | value:T", {"mode": "constant"}),
    "Range": _Signature("start:X limit:X | delta:X", {}),
    "Trilu": _Signature("x:X | k:L", {"upper": 1}),
}
_NORM = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
_SCALED = dict.fromkeys(("alpha", "beta"), _NoDefault("FLOAT", required=True))
#: These are in the standard's domain. Each serves for the opsets in which the standard has none.
_UNOFFICIAL = {
    "Affine": _Signature("x:T", {"alpha": 1.0, "beta": 0.0}),
    "Crop": _Signature("input:T", {"border": _INTS, "scale": _INTS}),
    "DynamicSlice": _Signature("data:X starts:N ends:N | axes:N", {}),
    "ImageScaler": _Signature("input:T", {"scale": 1.0, "bias": _NUMBERS}),
    "LayerNormalization": _Signature("x:T scale:V | bias:V", _NORM, 3),
    "MeanVarianceNormalization": _Signature(
        "input:T", {"across_channels": 0, "normalize_variance": 1}
    ),
    "MemcpyFromHost": _Signature("x:X", {}),
    "MemcpyToHost": _Signature("x:X", {}),
    "ParametricSoftplus": _Signature("x:T", _SCALED),
    "Scale": _Signature("input:T", {"scale": 1.0}),
    "ScaledTanh": _Signature("input:T", _SCALED),
    "SimplifiedLayerNormalization": _Signature("x:T scale:V", _NORM, 2),
    "ThresholdedRelu": _Signature("x:T", {"alpha": 1.0}),
}
SIGNATURES = {
    (domain, name): signature
    for domain, signatures in ((MICROSOFT, _SIGNATURES | _STAND_INS), ("", _UNOFFICIAL))
    for name, signature in signatures.items()
}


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
        attributes=[_attribute(*pair) for pair in signature.attributes.items()],
    )
    return made


def _attribute(name: str, default: Any) -> Any:
    schema: Any = defs.OpSchema
    if isinstance(default, _NoDefault):
        kind = getattr(schema.AttrType, default.kind)
        return schema.Attribute(name, kind, required=default.required)
    return schema.Attribute(name, helper.make_attribute(name, default))
