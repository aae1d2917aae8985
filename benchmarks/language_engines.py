"""Each engine of language_model.py, in a process of its own. Only NumPy and the engine are needed.

A call first makes the engine hold `held` tokens, and then gives it each row of `steps` in turn.
"""

import ctypes
import json

import numpy as np

CHUNK = 128  # tokens that are read at once
POSITIONS = 1088  # for engines that allocate their cache in advance


class Loopwright:
    def __init__(self, path: str, threads: int) -> None:
        import loopwright as lw

        model = lw.load(path, threads=threads)
        self.stream, self.inputs = model.stream(), [port.name for port in model.inputs]
        self.truncate = self.stream.truncate

    def append(self, tokens: np.ndarray, held: int) -> None:
        total = held + len(tokens)
        feeds = {"input_ids": tokens[None], "attention_mask": np.ones((1, total), np.int64)}
        if "position_ids" in self.inputs:
            feeds["position_ids"] = np.arange(held, total)[None]
        self.stream.run(feeds)


class Genai:
    def __init__(self, path: str, threads: int) -> None:
        import onnxruntime_genai as genai

        config = genai.Config(path)
        options = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self.model = genai.Model(config)
        settings = genai.GeneratorParams(self.model)
        settings.set_search_options(max_length=POSITIONS)
        self.generator = genai.Generator(self.model, settings)
        self.truncate = self.generator.rewind_to

    def append(self, tokens: np.ndarray, held: int) -> None:
        self.generator.append_tokens(tokens.astype(np.int32))


class LlamaCpp:
    """Through its C interface, with llama-bench's settings. A prompt gives one row of logits."""

    def __init__(self, path: str, threads: int) -> None:
        from llama_cpp import llama_cpp as api
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        api.llama_backend_init()
        model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        if not model:
            raise ValueError(f"cannot load {path}")
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = POSITIONS, threads, threads
        self.api, self.context = api, api.llama_init_from_model(model, settings)

    def truncate(self, length: int) -> None:
        self.api.llama_memory_seq_rm(self.api.llama_get_memory(self.context), 0, length, -1)

    def append(self, tokens: np.ndarray, held: int) -> None:
        array = (ctypes.c_int32 * len(tokens))(*tokens.tolist())
        batch = self.api.llama_batch_get_one(array, len(tokens))
        if status := self.api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        self.api.llama_get_logits(self.context)  # waits for the result


KINDS = {"loopwright": Loopwright, "onnxruntime-genai": Genai, "llama.cpp": LlamaCpp}


def open_model(path: str, threads: int, kind: str):
    engine, length = KINDS[kind](path, threads), 0

    def run(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        nonlocal length
        held = feeds["held"]
        if length > len(held):
            engine.truncate(length := len(held))
        missing = [held[start : start + CHUNK] for start in range(length, len(held), CHUNK)]
        for tokens in (*missing, *feeds["steps"]):
            engine.append(tokens, length)
            length += len(tokens)
        return []

    return run
