"""Talk to a language model. The first run downloads it, and rounds its weights to a few bits.

pip install "loopwright[demo]"
python examples/chat.py                           # a conversation, until Ctrl-D
python examples/chat.py "Why is the sky blue?"    # one answer
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import cached_assets_path, hf_hub_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from llama_onnx import read_checkpoint, write_model
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import loopwright as lw

CHUNK = 128  # tokens of a prompt that are read at once; each has a whole row of logits


def fetch(repo: str, name: str) -> Path:
    if Path(repo).is_dir():
        return Path(repo, name)
    try:
        return Path(hf_hub_download(repo, name))
    except Exception as error:  # the hub's client raises many kinds when there is no network
        sys.exit(f"Cannot download {name} of {repo} ({type(error).__name__}). Is this offline?")


def converted(repo: str, bits: int) -> Path:
    checkpoint = fetch(repo, "model.safetensors")
    stamp = checkpoint.stat()
    folder = cached_assets_path("loopwright", repo, f"{stamp.st_size}-{stamp.st_mtime_ns}")
    if not (file := folder / f"int{bits}.onnx").exists():
        print(f"Writing {file}", file=sys.stderr)
        config = json.loads(fetch(repo, "config.json").read_bytes())
        write_model(config, read_checkpoint(checkpoint), file, bits)
    return file


class Chat:
    def __init__(self, model, repo: str, temperature: float) -> None:
        settings = json.loads(fetch(repo, "tokenizer_config.json").read_bytes())
        templates = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self.template = templates.from_string(settings["chat_template"], globals=settings)
        self.tokenizer = Tokenizer.from_file(str(fetch(repo, "tokenizer.json")))
        self.end = self.tokenizer.token_to_id(settings["eos_token"])
        self.stream, self.inputs = model.stream(), [port.name for port in model.inputs]
        self.temperature, self.random = temperature, np.random.default_rng()
        self.messages, self.held = [], []  # `held` are the tokens that the stream has seen

    def step(self, tokens: list[int]) -> int:
        """Gives tokens to the model, and draws the next one."""
        before, after = self.stream.length, self.stream.length + len(tokens)
        feeds = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, after), np.int64),
            "position_ids": np.arange(before, after)[None],
        }
        logits = self.stream.run({name: feeds[name] for name in self.inputs})[0][0, -1]
        self.held += tokens
        if not self.temperature:
            return int(logits.argmax())
        likely = np.argpartition(logits, -40)[-40:]
        noise = self.random.gumbel(size=len(likely))
        return int(likely[(logits[likely] / self.temperature + noise).argmax()])

    def read(self, question: str) -> tuple[int, int]:
        """The first token of the answer, and how many tokens were new to the model."""
        messages = [*self.messages, {"role": "user", "content": question}]
        text = self.template.render(messages=messages, add_generation_prompt=True)
        tokens = self.tokenizer.encode(text, add_special_tokens=False).ids
        # The template may spell earlier turns differently; the stream keeps what still agrees.
        kept = 0
        while kept < min(len(self.held), len(tokens) - 1) and self.held[kept] == tokens[kept]:
            kept += 1
        self.stream.truncate(kept)
        del self.held[kept:]
        for start in range(kept, len(tokens), CHUNK):
            token = self.step(tokens[start : start + CHUNK])
        return token, len(tokens) - kept

    def answer(self, question: str, limit: int) -> Iterator[str]:
        start = time.perf_counter()
        token, count = self.read(question)
        middle, decoder, words = time.perf_counter(), DecodeStream(skip_special_tokens=True), []
        while token != self.end and len(words) < limit:
            words.append(decoder.step(self.tokenizer, token) or "")
            yield words[-1]
            token = self.step([token])
        reading, writing = count / (middle - start), len(words) / (time.perf_counter() - middle)
        self.messages.append({"role": "user", "content": question})
        self.messages.append({"role": "assistant", "content": "".join(words)})
        yield f"\n[{len(words)} tokens at {writing:.1f} tokens a second; "
        yield f"the prompt's {count} at {reading:.0f}]\n"


def questions() -> Iterator[str]:
    try:
        while True:
            yield input("> ")
    except (EOFError, KeyboardInterrupt):
        print()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("questions", nargs="*", help="default: those that you type")
    add("--repo", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the hub, or a folder")
    add("--onnx", type=Path, help="an export of that model, which is then not converted")
    add("--bits", type=int, choices=(4, 8), default=4)
    add("--tokens", type=int, default=256, help="the most in one answer")
    add("--temperature", type=float, default=0.5, help="0 always takes the likeliest token")
    add("--tune", type=float, default=0, metavar="SECONDS", help="the records keep what it finds")
    args = parser.parse_args()
    file = args.onnx or converted(args.repo, args.bits)
    if args.tune:
        lw.tune(file, carry=True, seconds=args.tune)
    chat = Chat(lw.compile(file, carry=True), args.repo, args.temperature)
    for question in args.questions or questions():
        try:
            for piece in chat.answer(question, args.tokens):
                print(piece, end="", flush=True)
        except (lw.ShapeError, lw.ResourceError) as error:
            print(f"\nThe conversation is too long, and starts again: {error}", file=sys.stderr)
            chat.messages.clear()


if __name__ == "__main__":
    main()
