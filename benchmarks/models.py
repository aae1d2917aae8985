"""Real models against onnxruntime and OpenVINO. Each model is tuned once, for all the parts:

    speed      tuned and untuned, against the faster library
    agreement  with onnxruntime at several sizes; DistilGPT-2's greedy tokens; MiniLM's limit.
               Piper and the quantised models are judged layer by layer against float64
    startup    seconds to compile and to load, and peak memory (MiniLM and ResNet-50)
    serving    MiniLM on one thread, and on shuffled traffic of sizes that it has not seen

    python benchmarks/models.py --models DIR --records r.db
    python benchmarks/models.py minilm --records r.db --seconds 0 --parts speed   # time it again

MiniLM and Piper are downloaded if DIR lacks them; `make peers` makes the others.
SmolLM2 and those that end in int8 or uint8 run only when they are named.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from oracle import FLOAT_TOLERANCE, MAGNIFIED_TOLERANCE, STEP_TOLERANCE, Oracle, worst_errors
from report import (
    Report,
    add_timing_flags,
    choose,
    milliseconds,
    note,
    parser_for,
    ratio,
    verdict,
    workspace,
)
from zoo import LANGUAGE_MODELS, QUANTIZED, ZOO, Entry, continuation, greedy, locate, sentence

import loopwright as lw
from loopwright.tools.bench import OURS, EngineProcess, Match, relative_error, replay_traffic

ENTRIES = ZOO | QUANTIZED | LANGUAGE_MODELS
TOLERANCE = 1e-4
UNTUNED_BAR = 1.05
PROMPT = [464, 3139, 286, 4881, 318]  # "The capital of France is"


@dataclass
class Subject:
    name: str
    file: Path
    entry: Entry
    models: dict  # "untuned", and "tuned" where there are records

    @property
    def best(self):
        return self.models.get("tuned", self.models["untuned"])


def tune(file, entry, args, threads, seconds) -> None:
    sizes = next(iter(entry.timed.values()))[0]
    given = {"dims": entry.dims} if entry.dims else {"inputs": entry.feeds(*sizes)}
    result = lw.tune(file, seconds=seconds, records=args.records, threads=threads, **given)
    note(f"{file.stem}: {result.trials} trials in {result.seconds:.0f} s, {threads} threads")


def speed(subject, args, folder):
    kinds = list(subject.models)
    with Match(subject.file, subject.models, args.peers, args.threads) as match:
        for label, (sizes, bar) in subject.entry.timed.items():
            feeds = subject.entry.feeds(*sizes)
            outcome = match.compare(feeds, rounds=args.rounds, seconds=args.turn)
            cells = {"model": f"{subject.name} {label}".strip()}
            cells |= {n: milliseconds(outcome.timings.seconds(n)) for n in [*kinds, *args.peers]}
            for kind in kinds:
                wanted = bar if kind == "tuned" else min(bar, UNTUNED_BAR)
                cells[f"{kind} speed"] = ratio(outcome, kind)
                cells[f"{kind} bar"] = f"{wanted}x {verdict(outcome.speedup(kind) >= wanted)}"
            cells["error"] = f"{max(outcome.errors[kind] for kind in kinds):.0e}"
            yield cells, {"outcome": outcome.to_json()}


def check(subject, what, found, allowed, holds):
    cells = {"model": subject.name, "check": what, "found": found, "bar": allowed}
    return cells | {"verdict": verdict(holds)}, {}


def agreement(subject, args, folder):
    cases = [subject.entry.feeds(*sizes) for sizes in subject.entry.checked]
    if not cases:
        note(f"{subject.name}: there is no reference to check it against")
        return
    if subject.entry.cuts is not None:
        yield from layer_by_layer(subject, args, cases)
        return
    with EngineProcess("onnxruntime", subject.file, args.threads) as reference:
        expected = outputs_of(reference, cases)
        if subject.name.startswith("distilgpt2"):
            runs = subject.best.run, lambda feeds: outputs_of(reference, [feeds])[0]
            ours, theirs = (greedy(run, PROMPT, continuation(1, 1, 0)) for run in runs)
            same = sum(a == b for a, b in zip(ours, theirs, strict=True))
            yield check(
                subject, "greedy tokens from an empty past", f"{same} equal", 50, same == 50
            )
    for kind, model in subject.models.items():
        error = max(map(relative_error, map(model.run, cases), expected))
        what = f"{kind}, worst difference from onnxruntime at {len(cases)} sizes"
        yield check(subject, what, f"{error:.1e}", f"{TOLERANCE:.0e}", error <= TOLERANCE)
    if subject.name == "minilm":
        try:
            subject.best.run(sentence(1, 513))
        except lw.LoopwrightError as error:
            yield check(subject, "513 tokens", " ".join(str(error).split()), "an error", True)
        else:
            yield check(subject, "513 tokens", "a result", "an error", False)


def layer_by_layer(subject, args, cases):
    source = onnx.load(subject.file)
    oracle = Oracle(source, subject.entry.cuts)
    for kind, model in subject.models.items():
        records = kind == "tuned" and args.records
        exposed = lw.compile(oracle.exposed, records=records, threads=args.threads)
        errors = [worst_errors(oracle.audit(feeds, exposed.run(feeds))) for feeds in cases]
        steps, share = np.max(errors, axis=0)
        found = {"worst float layer against float64": (share, FLOAT_TOLERANCE)}
        if subject.entry.cuts:
            whole = Oracle(source)
            error = max(whole.audit(feeds, model.run(feeds))[0].error for feeds in cases)
            found["whole model against float64"] = error, MAGNIFIED_TOLERANCE
        else:
            found["8-bit values, steps past a tie"] = steps, STEP_TOLERANCE
            moved = (relative_error(model.run(feeds), exposed.run(feeds)[:1]) for feeds in cases)
            found["change of the output when the layers are outputs too"] = max(moved), 0
        for what, (error, bar) in found.items():
            what = f"{kind}, {what}, at {len(cases)} sizes"
            yield check(subject, what, f"{error:.1e}", f"{bar:g}", error <= bar)


def outputs_of(process, cases):
    process.feed(cases)
    return [process.outputs(case) for case in range(len(cases))]


def startup(subject, args, folder):
    if subject.name not in ("minilm", "resnet50"):
        return
    records = args.records if "tuned" in subject.models else False
    script = (
        f"import loopwright as lw; "
        f"lw.compile({str(subject.file)!r}, records={records!r}, threads={args.threads})"
    )
    cache = folder / f"cache-{subject.name}"
    environment = os.environ | {"LOOPWRIGHT_CACHE": str(cache)}
    for what, bar in (("with an empty cache", 15), ("again", 3), ("from object code alone", 3)):
        if what.endswith("alone"):  # as when the weights have changed
            shutil.rmtree(cache / "models")
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
        took = time.perf_counter() - start
        yield check(
            subject, f"a new process compiles, {what}", f"{took:.1f} s", f"{bar} s", took < bar
        )

    subject.best.save(saved := folder / "saved.lwx")
    sizes = max(sizes for sizes, _ in subject.entry.timed.values())
    loads, peaks = {OURS: [], "onnxruntime": []}, {}
    for _ in range(3):
        for engine, file in ((OURS, saved), ("onnxruntime", subject.file)):
            with EngineProcess(engine, file, args.threads) as process:
                process.feed([subject.entry.feeds(*sizes)])
                process.once([0] * 5)
                loads[engine].append(process.load_seconds)
                peaks[engine] = process.peak_bytes() / 1e6
    ours, theirs = (statistics.median(times) * 1e3 for times in loads.values())
    yield check(subject, "loading", f"{ours:.0f} ms", f"onnxruntime {theirs:.0f} ms", ours < theirs)
    ours, theirs = peaks.values()
    what = "peak resident memory while running"
    yield check(subject, what, f"{ours:.0f} MB", f"onnxruntime {theirs:.0f} MB", ours <= theirs)


def serving(subject, args, folder):
    if subject.name != "minilm":
        return
    if args.seconds:
        tune(subject.file, subject.entry, args, threads=1, seconds=args.seconds / 3)
    records = args.records if "tuned" in subject.models else False
    single = lw.compile(subject.file, records=records, threads=1)
    with Match(subject.file, {OURS: single}, args.peers, 1) as match:
        for length in (16, 128):
            outcome = match.compare(sentence(1, length), rounds=args.rounds, seconds=args.turn)
            what = f"one thread, {length} tokens"
            yield check(subject, what, ratio(outcome, OURS), "1.0x", outcome.speedup() >= 1)

    with Match(subject.file, {OURS: subject.best}, args.peers, args.threads) as match:
        match.feed([sentence(*sizes) for sizes in traffic(args.requests)])
        times = replay_traffic(match.engines, range(args.requests))
    rival = min(args.peers, key=lambda name: sum(times[name]))
    total = sum(times[rival]) / sum(times[OURS])
    typical = statistics.median(b / a for a, b in zip(times[OURS], times[rival], strict=True))
    what = f"{args.requests} shuffled requests, against {rival}"
    found = f"{total:.2f}x in all, {typical:.2f}x on the median request"
    yield check(subject, what, found, "1.0x", total >= 1)


def traffic(count: int) -> list[tuple[int, int]]:
    """Batches of 1 to 32 and lengths of 5 to 512, log-uniform, with the extremes among them."""
    rng = np.random.default_rng(0)
    drawn = np.exp(rng.uniform(np.log([1, 5]), np.log([33, 513]), (count, 2))).astype(int)
    sizes = [(1, 5), (32, 5), (1, 512), *map(tuple, drawn.tolist()), (32, 512)]
    chosen = sizes[: count - 1] + sizes[-1:] if count >= 20 else sizes[:count]
    return [chosen[place] for place in rng.permutation(count)]


PARTS = {
    "speed": (speed, "Milliseconds, and speed against the faster library (quartiles)"),
    "agreement": (agreement, "Agreement, as a share of the largest output"),
    "startup": (startup, "Compiling, loading and memory"),
    "serving": (serving, "Serving, against the faster library"),
}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("names", nargs="*", help=f"prefixes of: {', '.join(ENTRIES)}")
    parser.add_argument(
        "--models", type=Path, default=Path("models"), help="the ONNX files' folder"
    )
    parser.add_argument("--dynamo", action="store_true", help="use the files NAME_dynamo.onnx")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--requests", type=int, default=60, help="in the shuffled traffic")
    add_timing_flags(parser, seconds=180, turn=0.3)
    args = parser.parse_args()
    records = (
        {"tuned": True, "untuned": False} if args.seconds or args.records else {"untuned": False}
    )
    report, rows = Report(args), {part: [] for part in args.parts}
    try:
        with workspace(args) as folder:
            for name in choose(parser, args.names, list(ENTRIES)) if args.names else ZOO:
                if (file := locate(name + "_dynamo" * args.dynamo, args.models)) is None:
                    note(f"{name}: skipped, since `make peers` has not put it in {args.models}")
                    continue
                if args.seconds:
                    tune(file, ENTRIES[name], args, args.threads, args.seconds)
                models = {
                    kind: lw.compile(file, records=used and args.records, threads=args.threads)
                    for kind, used in records.items()
                }
                if "tuned" in models:
                    sources = Counter(kernel.source for kernel in models["tuned"].kernels)
                    note(f"{name}: kernels {dict(sources)}")
                for part, found in rows.items():
                    for row in PARTS[part][0](
                        Subject(name, file, ENTRIES[name], models), args, folder
                    ):
                        note("  " + " | ".join(map(str, row[0].values())))
                        found.append(row)
    finally:
        for part in filter(rows.get, rows):
            report.table(PARTS[part][1])
            for cells, data in rows[part]:
                report.row(cells, **data)
    if any(cells["verdict"] != verdict(True) for cells, _ in rows.get("agreement", ())):
        sys.exit("a model does not agree with its reference")


if __name__ == "__main__":
    main()
