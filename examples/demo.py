"""Tune a real model for about a minute, then compare it with onnxruntime. `make demo` runs this."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from huggingface_hub import hf_hub_download

import loopwright as lw
from loopwright.cli.output import emit_table
from loopwright.cli.progress import Progress
from loopwright.tools.bench import Match
from loopwright.tools.units import duration

LENGTHS = [16, 128]


def minilm() -> Path | None:
    print("Fetching all-MiniLM-L6-v2 (90 MB, the first time only)...", flush=True)
    try:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except Exception as error:  # the hub's client raises many kinds when there is no network
        print(f"It cannot be downloaded ({type(error).__name__}); this machine may be offline.")
        return None


def built_in(file: Path) -> Path:
    """An embedding and one feed-forward block of a transformer, with random weights."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 20]>
        block (int64[batch_size, sequence_length] input_ids)
              => (float[batch_size, sequence_length, 256] y) {
            x = Gather(table, input_ids)
            wide = MatMul(x, up)      gated = Gelu(wide)
            narrow = MatMul(gated, down)      both = Add(x, narrow)
            y = LayerNormalization(both, scale)
        }""")
    shapes = {"table": (2000, 256), "up": (256, 1024), "down": (1024, 256), "scale": (256,)}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = rng.standard_normal(shape, "float32") / 16
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, file)
    return file


def feeds_for(model, length: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(length).integers(1000, 2000, (1, length))
    known = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return {port.name: known[port.name] for port in model.inputs}


def main(folder: Path, seconds: float | None, offline: bool) -> None:
    file = None if offline else minilm()
    seconds = seconds or (60 if file else 15)
    if file is None:
        print("Using a small built-in model instead.")
        file = built_in(folder / "block.onnx")

    print(f"Tuning for {seconds:g} s, for {LENGTHS[0]} and {LENGTHS[1]} tokens...", flush=True)
    records, dims = folder / "records.db", {"batch_size": 1, "sequence_length": LENGTHS}
    with Progress() as progress:
        result = lw.tune(file, seconds=seconds, dims=dims, records=records, progress=progress)
    print(f"Measured {result.trials} candidates. Compiling once, for every size...", flush=True)
    tuned, untuned = lw.compile(file, records=records), lw.compile(file, records=False)

    print(f"Timing in turns on {tuned.target}, with {tuned.threads} threads each...\n", flush=True)
    rows, worst = [], 0.0
    with Match(file, {"untuned": untuned, "tuned": tuned}, ["onnxruntime"], tuned.threads) as match:
        for length in (LENGTHS[0], 50, LENGTHS[1]):
            outcome = match.compare(
                feeds_for(tuned, length), rounds=7, seconds=min(seconds / 300, 0.2)
            )
            times = [duration(outcome.timings.seconds(name)) for name in match.engines]
            speed, error = outcome.speedup("tuned"), outcome.errors["tuned"]
            rows.append([length, *times, f"{speed:.2f}x", f"{error:.1e}"])
            worst = max(worst, error)
    emit_table([">tokens", ">untuned", ">tuned", ">onnxruntime", ">speedup", ">error"], rows)
    print("\nThe error is the largest difference from onnxruntime, over the largest output.")
    print(f"Try a model of your own: {Path(sys.executable).with_name('loopwright')} --help")
    if worst > 1e-4:
        raise SystemExit("That error is too large. Please report it as a bug.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, help="of tuning")
    parser.add_argument("--offline", action="store_true", help="use the built-in model")
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), **vars(parser.parse_args()))
