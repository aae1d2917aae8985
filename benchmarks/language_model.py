"""A language model with 4-bit weights, against onnxruntime-genai and llama.cpp.

    make language-peers
    python benchmarks/language_model.py [speed] [accuracy] [compiling]

speed       a token after 128 and 1,024 and a prompt of 128, tuned and untuned; memory; file size
accuracy    the logits' distance from float64 on the same weights
compiling   the peak memory of compiling a billion random weights
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from language_reference import logits_in_float64
from report import Report, choose, milliseconds, note, parser_for, verdict, workspace

import loopwright as lw
from loopwright.tools.bench import EngineProcess, interleave
from loopwright.tools.bench.engines import open_onnxruntime

ROOT = Path(__file__).parents[1]
ENGINES = str(Path(__file__).with_name("language_engines.py"))
PEERS = ["onnxruntime-genai", "llama.cpp"]
STEPS = 8  # tokens in one timed call
#: The tokens that are held, the steps and the tokens in each, and the bar once it is tuned.
CASES = {
    "A prompt of 128": (0, (1, 128), 1.6),
    "A token after 128": (128, (STEPS, 1), 1.25),
    "A token after 1,024": (1024, (STEPS, 1), 1.25),
}
BILLION = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "vocab_size": 32000,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2048,
    "rope_theta": 1e4,
    "rms_norm_eps": 1e-5,
}


def size_of(file: Path) -> int:
    return sum(path.stat().st_size for path in (file, Path(f"{file}.data")) if path.exists())


def megabytes(size: int) -> str:
    return f"{size / 1e6:.0f}"


def executables(args: argparse.Namespace, folder: Path) -> dict[str, Path]:
    files = {"untuned": folder / "untuned.lwx"}
    settings = {"carry": True, "threads": args.threads}
    lw.compile(args.model, records=False, **settings).save(files["untuned"])
    if args.seconds:
        note(f"Tuning for {args.seconds:.0f} s")
        lw.tune(args.model, seconds=args.seconds, records=args.records, **settings)
        files["tuned"] = folder / "tuned.lwx"
        lw.compile(args.model, records=args.records, **settings).save(files["tuned"])
    return files


def peer_file(peer: str, model: Path, folder: Path) -> Path:
    if peer == "llama.cpp":
        return model.with_suffix(".gguf")
    (own := folder / "genai").mkdir()
    for file in (model, Path(f"{model}.data")):
        # onnxruntime refuses weights that a symbolic link leads to.
        own.joinpath(file.name).write_bytes(file.read_bytes())
    config = json.loads(model.with_suffix(".genai.json").read_bytes())
    config["model"]["decoder"]["filename"] = model.name
    own.joinpath("genai_config.json").write_text(json.dumps(config))
    return own


def speed(args: argparse.Namespace, folder: Path, report: Report) -> None:
    ours, random = executables(args, folder), np.random.default_rng(0)
    text = random.integers(100, 10_000, 1024)
    feeds = [
        {"held": text[:held], "steps": random.integers(100, 10_000, shape)}
        for held, shape, _ in CASES.values()
    ]
    with ExitStack() as stack:
        engines = {}
        for name in (*ours, *args.peers):
            file = ours.get(name) or peer_file(name, args.model, folder)
            how = {"kind": "loopwright"} if name in ours else {"kind": name, "python": args.python}
            engines[name] = stack.enter_context(EngineProcess(ENGINES, file, args.threads, **how))
            engines[name].feed(feeds)
        report.table("Milliseconds, and the speedup over the faster peer with its quartiles")
        for case, (title, (_, (steps, _), bar)) in enumerate(CASES.items()):
            timings = interleave(engines, case, rounds=args.rounds, seconds=args.turn)
            cells = {name: milliseconds(timings.seconds(name) / steps) for name in engines}
            peer = timings.fastest(args.peers)
            for name in ours:
                gain, (low, high) = timings.speedup(name, peer), timings.spread(name, peer)
                wanted = bar if name == "tuned" else 1.0
                cells[f"{name} speedup"] = f"{gain:.2f}x ({low:.2f}-{high:.2f})"
                cells[f"{name} bar"] = f"{wanted}x {verdict(gain >= wanted)}"
            report.row({"case": title, **cells}, rounds=timings.rounds)
        peaks = {name: engine.peak_bytes() for name, engine in engines.items()}
    report.table("Peak megabytes while generating; the bar is to be under every peer")
    holds = max(peaks[name] for name in ours) < min(peaks[name] for name in args.peers)
    report.row({**{name: megabytes(peak) for name, peak in peaks.items()}, "bar": verdict(holds)})
    report.table("Megabytes of the executable; the bar is 1.2x the model's")
    weights = size_of(args.model)
    for name, file in ours.items():
        share = size_of(file) / weights
        sizes = {"executable": megabytes(size_of(file)), "model": megabytes(weights)}
        report.row({"": name, **sizes, "ratio": f"{share:.2f}x", "bar": verdict(share <= 1.2)})


def accuracy(args: argparse.Namespace, folder: Path, report: Report) -> None:
    """Half of the tokens are a prompt, and the others come one at a time."""
    tokens = np.random.default_rng(0).integers(100, 10_000, (1, 32))
    wanted, mask = logits_in_float64(args.model, tokens), np.ones_like(tokens)

    def error_of(logits: np.ndarray) -> float:
        return float(np.linalg.norm(logits - wanted) / np.linalg.norm(wanted))

    errors, ends = {}, range(16, 33)
    for name, tolerance in (("tolerance=0", 0), ("default", None)):
        settings = {"carry": True, "threads": args.threads, "tolerance": tolerance}
        stream = lw.compile(args.model, records=False, **settings).stream()
        steps = (
            {"input_ids": tokens[:, stream.length : end], "attention_mask": mask[:, :end]}
            for end in ends
        )
        errors[name] = error_of(np.concatenate([stream.run(step)[0] for step in steps], 1))
    pasts = {name: array[:, :, :0] for name, array in stream.state.items()}
    run = open_onnxruntime(str(args.model), args.threads)
    peer = error_of(run({"input_ids": tokens, "attention_mask": mask, **pasts})[0])
    report.table("The logits' relative distance from float64")
    for (name, error), bar in zip(errors.items(), (1e-4, peer), strict=True):
        cells = {"": name, "ours": f"{error:.2e}", "onnxruntime": f"{peer:.2e}"}
        report.row({**cells, "bar": f"{bar:.2e} {verdict(error <= bar)}"})


def compiling(args: argparse.Namespace, folder: Path, report: Report) -> None:
    config, file = BILLION | {"num_hidden_layers": args.layers}, folder / "billion.onnx"
    write = (
        "import json, pathlib, sys, numpy, llama_onnx; random = numpy.random.default_rng(0); "
        "weight = lambda name, shape: (random.random(shape, 'float32') - 0.5) / 16; "
        "llama_onnx.write_model(json.loads(sys.argv[1]), weight, pathlib.Path(sys.argv[2]))"
    )
    command = [sys.executable, "-c", write, json.dumps(config), file]
    subprocess.run(command, cwd=ROOT / "examples", check=True)
    compile_ = (
        "import sys, loopwright; from loopwright.tools.bench.engines import Session; "
        "loopwright.compile(sys.argv[1], carry=True, records=False).save(sys.argv[2]); "
        "print(Session().peak_bytes())"
    )
    command = [sys.executable, "-c", compile_, file, folder / "billion.lwx"]
    cold = os.environ | {"LOOPWRIGHT_CACHE": str(folder / "cache")}
    peak, size = int(subprocess.check_output(command, env=cold)), size_of(file)
    report.table("Peak megabytes while compiling; the bar is 2.5x the model's")
    cells = {"layers": args.layers, "peak": megabytes(peak), "model": megabytes(size)}
    report.row({**cells, "ratio": f"{peak / size:.2f}x", "bar": verdict(peak < 2.5 * size)})


PARTS = {"speed": speed, "accuracy": accuracy, "compiling": compiling}

if __name__ == "__main__":
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: all")
    add(
        "--model", type=Path, default=Path("models/smollm2_int4.onnx"), help="from export_models.py"
    )
    add("--peers", nargs="+", choices=PEERS, default=PEERS)
    add("--python", default=str(ROOT / "build/language/bin/python"), help="one that has the peers")
    add("--seconds", type=float, default=60, help="of tuning; 0 only times")
    add("--records", help="where tuning resumes from and writes to (default: a temporary file)")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=7, help="how often each engine gets a turn")
    add("--turn", type=float, default=0.2, help="seconds in a turn")
    add("--layers", type=int, default=BILLION["num_hidden_layers"], help="of the random model")
    args = parser.parse_args()
    chosen, report = choose(parser, args.parts, list(PARTS)), Report(args)
    with workspace(args) as folder:
        for part in chosen:
            PARTS[part](args, folder, report)
