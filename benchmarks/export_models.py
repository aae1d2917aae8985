"""Export the benchmark's models that are published only for PyTorch.

pip install -r benchmarks/export-requirements.txt      # in an environment of its own
python benchmarks/export_models.py --models models [--dynamo] [NAME ...]

`make models` does both. SmolLM2 also needs onnxruntime-genai, whose builder writes it, and gguf;
`make peers` installs those and makes it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file
from torch import nn

PER_IMAGE = {0: "batch"}
PER_TOKEN = {0: "batch", 1: "seq"}


class Block(nn.Module):
    """ResNet-18's residual block. The attributes are named as in the published weights."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        stride = filters // channels
        self.conv1 = nn.Conv2d(channels, filters, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(filters), nn.BatchNorm2d(filters)
        shrink = [nn.Conv2d(channels, filters, 1, stride, bias=False), nn.BatchNorm2d(filters)]
        self.downsample = nn.Sequential(*(shrink if stride > 1 else []))

    def forward(self, x):
        inner = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (inner + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)
        self.load_state_dict(
            load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        )

    def forward(self, pixels):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(pixels)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


class FirstOutput(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return self.inner(*inputs)[0]


class Decoder(nn.Module):
    """DistilGPT-2 with its cache as plain inputs and outputs: keys, values, keys, values, ..."""

    def __init__(self) -> None:
        super().__init__()
        self.inner = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")

    def forward(self, *inputs):
        tokens, mask, positions, *past = inputs
        cache = transformers.DynamicCache(config=self.inner.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        answer = self.inner(
            tokens, past_key_values=cache, attention_mask=mask, position_ids=positions
        )
        return answer.logits, *(
            part for layer in cache.layers for part in (layer.keys, layer.values)
        )


def classifier(module):
    return module, {"pixel_values": (torch.rand(2, 3, 224, 224), PER_IMAGE)}, {"logits": PER_IMAGE}


def resnet50():
    network = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return classifier(FirstOutput(network))


def mobilenetv2():
    """Random weights, with batch norms fitted to random images so that no layer's output fades."""
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    network = transformers.MobileNetV2ForImageClassification(config).train()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        network(torch.randn(4, 3, 224, 224))
    return classifier(FirstOutput(network))


def distilbert():
    network = transformers.DistilBertModel.from_pretrained("distilbert/distilbert-base-uncased")
    mask = torch.ones(2, 9, dtype=torch.long).tril(7)  # padded, so that masking is traced
    inputs = {"input_ids": (mask * 2000, PER_TOKEN), "attention_mask": (mask, PER_TOKEN)}
    return FirstOutput(network), inputs, {"last_hidden_state": PER_TOKEN}


def vit():
    network = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return classifier(FirstOutput(network))


def whisper_encoder():
    """It always reads 30 seconds of speech, which are 1,500 tokens."""
    network = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"input_features": (torch.rand(2, 80, 3000), PER_IMAGE)}
    return FirstOutput(network), inputs, {"last_hidden_state": PER_IMAGE}


def distilgpt2_kv():
    inputs = {
        "input_ids": (torch.full((2, 4), 464), PER_TOKEN),
        "attention_mask": (torch.ones(2, 11, dtype=torch.long).triu(), {0: "batch", 1: "total"}),
        "position_ids": (torch.arange(7, 11).repeat(2, 1), PER_TOKEN),
    }
    outputs = {"logits": PER_TOKEN}
    for slot in (f"{layer}.{part}" for layer in range(6) for part in ("key", "value")):
        inputs[f"past_key_values.{slot}"] = torch.rand(2, 12, 7, 64), {0: "batch", 2: "past"}
        outputs[f"present.{slot}"] = {0: "batch", 2: "total"}
    return Decoder(), inputs, outputs


# Each gives a module, its inputs (an example and its dynamic axes), and its outputs' dynamic axes.
MODELS = {
    "resnet18": lambda: classifier(ResNet18()),
    "resnet50": resnet50,
    "mobilenetv2": mobilenetv2,
    "distilbert": distilbert,
    "distilgpt2_kv": distilgpt2_kv,
    "vit": vit,
    "whisper_encoder": whisper_encoder,
}

# The precision that onnxruntime-genai's builder is asked for.
BUILT = {"smollm2": "fp32", "smollm2_int4": "int4"}


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build_smollm2(file: Path, precision: str) -> None:
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        command = [
            *(sys.executable, "-m", "onnxruntime_genai.models.builder"),
            *("--model_name", SMOLLM2),
            *("--precision", precision, "--execution_provider", "cpu"),
            *("--output", folder, "--cache_dir", constants.HF_HUB_CACHE),
            *("--extra_options", "hf_token=false", f"filename={file.name}"),
        ]
        subprocess.run(command, check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
        Path(folder, "genai_config.json").replace(file.with_suffix(".genai.json"))
        if precision == "int4":
            write_gguf(file.with_suffix(".gguf"))
        for name in (f"{file.name}.data", file.name):
            Path(folder, name).replace(file.with_name(name))


def write_gguf(file: Path) -> None:
    """SmolLM2 in llama.cpp's Q4_0. It has no vocabulary, so it serves only for timing."""
    import gguf

    config, writer = (
        transformers.AutoConfig.from_pretrained(SMOLLM2),
        gguf.GGUFWriter(file, "llama"),
    )
    settings = {
        writer.add_vocab_size: config.vocab_size,
        writer.add_block_count: config.num_hidden_layers,
        writer.add_embedding_length: config.hidden_size,
        writer.add_feed_forward_length: config.intermediate_size,
        writer.add_head_count: config.num_attention_heads,
        writer.add_head_count_kv: config.num_key_value_heads,
        writer.add_context_length: config.max_position_embeddings,
        writer.add_layer_norm_rms_eps: config.rms_norm_eps,
        writer.add_tokenizer_model: "none",
    }
    for add, value in settings.items():
        add(value)
    renamer = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in load_file(hf_hub_download(SMOLLM2, "model.safetensors")).items():
        kind = gguf.GGMLQuantizationType["Q4_0" if weight.ndim == 2 else "F32"]
        stored = gguf.quantize(weight.float().numpy(), kind)
        writer.add_tensor(renamer.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=kind)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
    ):
        write()
    writer.close()


def export(name: str, file: Path, dynamo: bool) -> None:
    module, inputs, outputs = MODELS[name]()
    examples, axes = zip(*inputs.values(), strict=True)
    if dynamo:
        how = {"dynamic_shapes": axes if isinstance(module, ResNet18) else (axes,)}
    else:
        how = {"dynamic_axes": dict(zip(inputs, axes, strict=True)) | outputs, "opset_version": 17}
    names = {"input_names": list(inputs), "output_names": list(outputs)}
    partial = file.with_suffix(".part.onnx")  # so that a run that is cut short leaves no model
    torch.onnx.export(
        module.eval(), examples, partial, dynamo=dynamo, external_data=False, **names, **how
    )
    partial.replace(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS | BUILT))
    parser.add_argument("--models", type=Path, default=Path("models"), help="the folder to fill")
    parser.add_argument("--dynamo", action="store_true", help="use PyTorch's newer exporter")
    args = parser.parse_args()
    if not set(args.names) <= set(MODELS | BUILT):
        parser.error(f"the models are {', '.join(MODELS | BUILT)}")
    args.models.mkdir(parents=True, exist_ok=True)
    for name in args.names or MODELS:
        if name in BUILT:
            build_smollm2(file := args.models / f"{name}.onnx", BUILT[name])
        else:
            export(name, file := args.models / f"{name}{'_dynamo' * args.dynamo}.onnx", args.dynamo)
        print(file)
