"""Small transformers models with random weights compile whole, to the kernels that matter."""

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim, export

import loopwright as lw
from tests.support.pytorch import assert_same, compile_whole

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 100, "intermediate_size": 48, "bos_token_id": 1, "eos_token_id": 2}


def tokens(batch=2, length=7):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(100, (batch, length)), "attention_mask": mask}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def speech():
    return {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": tokens()["input_ids"]}


WHISPER = {
    **{f"{part}_layers": 1 for part in ("encoder", "decoder")},
    **{f"{part}_attention_heads": 2 for part in ("encoder", "decoder")},
    **{f"{part}_ffn_dim": 48 for part in ("encoder", "decoder")},
    "d_model": 32,
    "num_mel_bins": 8,
    "max_source_positions": 10,
    "use_cache": False,
    "vocab_size": 100,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# The configuration, the inputs, and whether it has attention.
MODELS = {
    "bert": (TEXT, tokens, True),
    "gpt2": (TEXT | {"use_cache": False, "attn_implementation": "eager"}, tokens, True),
    "llama": (TEXT | {"num_key_value_heads": 2, "use_cache": False}, tokens, True),
    "vit": (SIZES | {"image_size": 32, "patch_size": 8, "intermediate_size": 48}, image, True),
    "whisper": (WHISPER, speech, True),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}, image, False),
    "mobilenet_v2": ({"depth_multiplier": 0.1, "initializer_range": 0.3}, image, False),
}


def make(name):
    config = transformers.AutoConfig.for_model(name, **MODELS[name][0])
    return transformers.AutoModel.from_config(config).eval().requires_grad_(False)


def has_attention(model):
    return any("attention" in kernel.name for kernel in model.kernels)


@pytest.mark.parametrize("name", MODELS)
def test_torch_compile(name, models, left_to_pytorch):
    module, inputs = make(name), MODELS[name][1]()
    assert_same(compile_whole(module)(**inputs), module(**inputs))
    assert left_to_pytorch() == []
    assert [has_attention(model) for model in models] == [MODELS[name][2]]


def test_export_with_dynamic_shapes():
    module, sizes = make("llama"), {0: Dim("batch"), 1: Dim("seq", max=64)}
    program = export(module, (), tokens(), dynamic_shapes=dict.fromkeys(tokens(), sizes))
    model = lw.compile(program)
    assert model.outputs[0].name == "last_hidden_state" and has_attention(model)
    for inputs in (tokens(1, 3), tokens(3, 20)):
        assert_same(list(map(torch.from_numpy, model.run(inputs))), module(**inputs))


def test_generating_with_a_cache(left_to_pytorch):
    config = transformers.LlamaConfig(**TEXT, num_key_value_heads=2, initializer_range=0.5)
    module = transformers.LlamaForCausalLM(config).eval()
    settings = tokens(1) | {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    wanted = module.generate(**settings)
    module.forward = torch.compile(module.forward, backend="loopwright")
    assert module.generate(**settings).tolist() == wanted.tolist()
    assert left_to_pytorch() == []


@torch.no_grad()
def test_the_transformer_layers_of_torch_nn(models, left_to_pytorch):
    after, before = (
        nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, **settings).eval()
        for settings in ({}, {"norm_first": True, "activation": "gelu"})
    )

    def layers(x, padding, future):
        return (
            after(x, src_key_padding_mask=padding),
            before(x, src_mask=future),
            after.self_attn(x, x, x, padding),
            after.self_attn(x, x, x, padding, attn_mask=future, need_weights=False),
        )

    inputs = torch.randn(2, 7, 32), tokens()["attention_mask"] == 0, torch.ones(7, 7).triu(1) > 0
    assert_same(compile_whole(layers)(*inputs), layers(*inputs))
    assert left_to_pytorch() == [] and has_attention(models[0])
