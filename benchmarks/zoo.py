"""The real models: where their files come from, their inputs, and the speed asked of each."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Feeds = dict[str, np.ndarray]

PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}


def locate(name: str, folder: Path) -> Path | None:
    """The file in `folder`, else a download; None for a model that has to be exported first."""
    if (file := folder / f"{name}.onnx").exists():
        return file
    if name not in PUBLISHED:
        return None
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(*PUBLISHED[name]))


def image(batch: int) -> Feeds:
    return {
        "pixel_values": np.random.default_rng(batch).standard_normal((batch, 3, 224, 224), "f4")
    }


def text(batch: int, length: int) -> Feeds:
    """Every row but the first is padded."""
    rng = np.random.default_rng([batch, length])
    used = np.concatenate([[length], rng.integers(1, length + 1, batch - 1)])
    mask = (np.arange(length) < used[:, None]).astype(np.int64)
    return {"input_ids": rng.integers(1000, 20000, mask.shape) * mask, "attention_mask": mask}


def sentence(batch: int, length: int) -> Feeds:
    return text(batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}


def decoding(tokens: np.ndarray, cache: list[np.ndarray]) -> Feeds:
    """GPT-2's inputs for new `tokens` after the keys and values in `cache`."""
    (batch, new), past = tokens.shape, cache[0].shape[2]
    layers = range(len(cache) // 2)
    names = [f"past_key_values.{layer}.{part}" for layer in layers for part in ("key", "value")]
    return {
        "input_ids": tokens,
        "attention_mask": np.ones((batch, past + new), np.int64),
        "position_ids": np.tile(np.arange(past, past + new), (batch, 1)),
        **dict(zip(names, cache, strict=True)),
    }


def continuation(
    batch: int, new: int, past: int, *, layers=6, heads=12, depth=64, vocabulary=50000
) -> Feeds:
    """The defaults are DistilGPT-2's."""
    rng = np.random.default_rng([batch, new, past])
    cache = [rng.standard_normal((batch, heads, past, depth), "f4") for _ in range(2 * layers)]
    return decoding(rng.integers(0, vocabulary, (batch, new)), cache)


def smollm2(batch: int, new: int, past: int) -> Feeds:
    """Its graph takes the positions from the mask."""
    feeds = continuation(batch, new, past, layers=30, heads=3, vocabulary=49152)
    del feeds["position_ids"]
    return feeds


def greedy(run: Callable[[Feeds], list], prompt: list[int], start: Feeds) -> list[int]:
    """The 50 likeliest tokens, one after another. `start` are feeds with an empty cache."""
    cache = [value for name, value in start.items() if name.startswith("past")]
    new, tokens = prompt, []
    for _ in range(50):
        logits, *cache = run(decoding(np.array([new]), cache))
        new = [int(logits[0, -1].argmax())]
        tokens += new
    return tokens


def speech(phonemes: int) -> Feeds:
    """Piper's inputs with both of its noises at zero. A blank follows each phoneme."""
    ids = np.zeros((1, phonemes), np.int64)
    ids[0, ::2] = np.random.default_rng(phonemes).integers(14, 39, (phonemes + 1) // 2)
    ids[0, 0], ids[0, -1] = 1, 2  # the marks for start and end
    scales = np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([phonemes]), "scales": scales}


@dataclass(frozen=True)
class Entry:
    feeds: Callable[..., Feeds]
    dims: dict | None  # to tune for; None tunes from the inputs of the first timed case
    timed: dict[str, tuple[tuple[int, ...], float]]  # label -> arguments of `feeds`, and the bar
    checked: list[tuple[int, ...]]
    # For a model that magnifies rounding, which oracle.py judges layer by layer: the float tensors
    # to cut it at, besides the 8-bit ones.
    cuts: tuple[str, ...] | None = None


_SENTENCES = [(1, 1), (1, 2), (2, 7), (3, 16), (4, 33), (5, 64), (6, 127), (7, 200), (8, 128)]
_LENGTHS = {"batch_size": 1, "sequence_length": [16, 128]}
# What enters each of Piper's four flows, its vocoder, and each of the vocoder's stages.
_STAGES = (
    *(f"/flow/flows.{n}/Split_output_0" for n in (6, 4, 2, 0)),
    "/Mul_7_output_0",
    *(f"/dec/LeakyRelu{n}_output_0" for n in ("", "_1", "_2", "_3")),
)

ZOO = {
    "resnet18": Entry(image, {"batch": 1}, {"": ((1,), 1.6)}, [(1,), (2,), (5,)]),
    "resnet50": Entry(image, {"batch": 1}, {"": ((1,), 1.15)}, [(1,), (2,), (5,)]),
    "minilm": Entry(
        sentence,
        _LENGTHS,
        {"16 tokens": ((1, 16), 1.4), "128 tokens": ((1, 128), 1.1)}
        | {f"{length} tokens, not tuned for": ((1, length), 0.7) for length in (27, 50, 90)},
        [*_SENTENCES, (1, 511), (1, 512), (8, 512)],
    ),
    "distilbert": Entry(
        text,
        {"batch": 1, "seq": 128},
        {"128 tokens": ((1, 128), 1.05)},
        [(1, 1), (3, 37), (2, 300)],
    ),
    "distilgpt2_kv": Entry(
        continuation,
        {"batch": 1, "seq": 1, "past": 64, "total": 65},
        {"one token after 64": ((1, 1, 64), 1.1)},
        [(1, 7, 0), (1, 1, 64), (2, 3, 5)],
    ),
    "piper": Entry(speech, None, {"61 phonemes": ((61,), 1.0)}, [(9,), (61,), (140,)], _STAGES),
    "minilm_quantized": Entry(
        sentence,
        _LENGTHS,
        {"16 tokens": ((1, 16), 1.0), "128 tokens": ((1, 128), 1.0)},
        [(3, 37), *((1, length) for length in range(8, 136, 2))],
        cuts=(),
    ),
}

# What quantize_models.py makes.
QUANTIZED = {
    "minilm_int8": ZOO["minilm_quantized"],
    **{
        f"{network}_{form}": Entry(image, {"batch": 1}, {"": ((1,), 1.0)}, [(1,), (2,)], cuts=())
        for network in ("resnet18", "resnet50", "mobilenetv2")
        for form in ("int8", "uint8")
    },
}

_NEXT_TOKEN = {"one token after 64": ((1, 1, 64), 1.0)}

LANGUAGE_MODELS = {
    "smollm2": Entry(smollm2, None, _NEXT_TOKEN, [(1, 7, 0), (1, 1, 64)]),
    # This file lets onnxruntime round its activations to 8 bits, so that is no reference for it.
    "smollm2_int4": Entry(smollm2, None, _NEXT_TOKEN, []),
}
