"""Tune a real model for a minute, exact and with a tolerance, and compare it with onnxruntime."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from huggingface_hub import hf_hub_download

import loopwright as lw
from loopwright.api.accuracy import relative_error
from loopwright.cli.output import emit_table
from loopwright.cli.progress import Progress
from loopwright.tools.bench import Match
from loopwright.tools.units import duration

LENGTHS = [16, 128]
TOLERANCE = 2e-3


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


def feeds_for(model, length: int, seed: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng([length, seed]).integers(1000, 2000, (1, length))
    known = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return {port.name: known[port.name] for port in model.inputs}


def main(folder: Path, seconds: float | None, offline: bool) -> None:
    file = None if offline else minilm()
    seconds = seconds or (60 if file else 15)
    if file is None:
        print("Using a small built-in model instead.")
        file = built_in(folder / "block.onnx")

    records, dims = folder / "records.db", {"batch_size": 1, "sequence_length": LENGTHS}
    untuned = lw.compile(file, records=False)
    samples = [feeds_for(untuned, length, seed) for length in LENGTHS for seed in (1, 2)]
    for goal, share, settings in (
        ("exact results", 0.4, {"dims": dims}),
        (f"an error within {TOLERANCE:g}", 0.6, {"inputs": samples, "tolerance": TOLERANCE}),
    ):
        print(f"Tuning for {goal}: {seconds * share:g} s, at {LENGTHS} tokens...", flush=True)
        with Progress() as progress:
            lw.tune(file, seconds=seconds * share, records=records, progress=progress, **settings)
    print("Compiling each once, for every size...", flush=True)
    exact = lw.compile(file, records=records)
    narrow = lw.compile(file, records=records, tolerance=TOLERANCE)
    print(f"The plan: {narrow.plan.summary()}")

    print(f"Timing in turns on {exact.target}, with {exact.threads} threads each...\n", flush=True)
    rows, too_large = [], False
    with Match(file, {"exact": exact, "narrow": narrow}, ["onnxruntime"], exact.threads) as match:
        for length in (LENGTHS[0], 50, LENGTHS[1]):
            feeds = feeds_for(exact, length, seed=0)
            outcome = match.compare(feeds, rounds=7, seconds=min(seconds / 300, 0.2))
            want, row = match.engines["onnxruntime"].outputs(), [length]
            row.append(duration(outcome.timings.seconds("onnxruntime")))
            for name, limit in (("exact", 1e-4), ("narrow", TOLERANCE)):
                error = relative_error(match.engines[name].outputs(), want)
                speed = f"{outcome.speedup(name):.2f}x"
                row += [duration(outcome.timings.seconds(name)), speed, f"{error:.1e}"]
                too_large |= error > limit
            rows.append(row)
    results = [">speedup", ">error"]
    emit_table(
        [">tokens", ">onnxruntime", ">exact", *results, f">at {TOLERANCE:g}", *results], rows
    )
    print("\nThe error is norm(ours - onnxruntime's) / norm(onnxruntime's), on unseen inputs.")
    print(f"Try a model of your own: {Path(sys.executable).with_name('loopwright')} --help")
    if too_large:
        raise SystemExit("That error is too large. Please report it as a bug.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, help="of tuning")
    parser.add_argument("--offline", action="store_true", help="use the built-in model")
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), **vars(parser.parse_args()))
