"""Speed for an error budget, against the faster of onnxruntime and OpenVINO in float32.

Each model is tuned with no tolerance and with each one given. The error is the worst
norm(got - want) / norm(want) on inputs that tuning never saw. MiniLM at 3e-2 is also set against
onnxruntime on its published int8 file.

    python benchmarks/tolerance.py minilm_16 --seconds 20
    python benchmarks/tolerance.py --models DIR --seconds 120     # the whole table
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from report import Report, add_timing_flags, choose, note, parser_for, ratio, verdict, workspace
from zoo import Feeds, decoding, locate

import loopwright as lw
from loopwright.api.accuracy import relative_error
from loopwright.target import host_target
from loopwright.tools.bench import OURS, EngineProcess, Match, interleave

TUNING_SEEDS, UNSEEN_SEEDS = range(4), range(100, 108)


def words(length, rng, exact) -> Feeds:
    ids = rng.integers(1000, 20000, (1, length))
    ids[0, 0], ids[0, -1] = 101, 102  # BERT's marks for start and end
    known = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return {port.name: known[port.name] for port in exact.inputs}


def picture(rng, exact) -> Feeds:
    """Patches of several sizes, since a photograph is far smoother than noise."""
    layers = [
        rng.standard_normal((1, 3, 224 // side, 224 // side)).repeat(side, 2).repeat(side, 3)
        for side in (2, 8, 32)
    ]
    return {"pixel_values": (sum(layers) / 2).astype("float32")}


def spectrogram(rng, exact) -> Feeds:
    """In the range of Whisper's log-mel features: bands that swell and fade, over some noise."""
    bands = rng.standard_normal((1, 16, 300)).repeat(5, 1).repeat(10, 2)
    features = 0.4 * bands + 0.1 * rng.standard_normal(bands.shape)
    return {"input_features": features.clip(-0.7, 1.3).astype("float32")}


def next_token(rng, exact) -> Feeds:
    """With the keys and values that the model itself gives for 64 tokens."""
    empty = [np.zeros((1, 12, 0, 64), "float32")] * (len(exact.outputs) - 1)
    _, *cache = exact.run(decoding(rng.integers(0, 20000, (1, 64)), empty))
    return decoding(rng.integers(0, 20000, (1, 1)), cache)


@dataclass(frozen=True)
class Case:
    model: str
    feeds: Callable[..., Feeds]
    bars: tuple[float, ...]  # on AVX2: with no tolerance, at 2e-3, and at 3e-2
    memory_bound: bool = False

    def bar(self, tolerance: float | None) -> float | None:
        if (bar := dict(zip((None, 2e-3, 3e-2), self.bars, strict=False)).get(tolerance)) is None:
            return None
        is_wide = "avx512vnni" in host_target().features and not self.memory_bound
        return bar * (1 if not is_wide else 1.2 if tolerance else 1.1)


CASES = {
    "minilm_16": Case("minilm", partial(words, 16), (1.7, 2.3, 2.6)),
    "minilm_128": Case("minilm", partial(words, 128), (1.25, 1.7, 1.8)),
    "distilbert": Case("distilbert", partial(words, 128), (1.25, 1.7, 1.8)),
    "resnet50": Case("resnet50", picture, (1.4, 1.6, 1.7)),
    "distilgpt2": Case("distilgpt2_kv", next_token, (1.35, 2.1, 3.2), memory_bound=True),
    "vit": Case("vit", picture, (1.15, 1.35)),
    "whisper": Case("whisper_encoder", spectrogram, (1.15, 1.35)),
}


def measure(name, case, file, args, report) -> None:
    settings = {"records": args.records, "threads": args.threads}
    untuned = lw.compile(file, records=False, threads=args.threads)
    samples, unseen = (
        [case.feeds(np.random.default_rng(seed), untuned) for seed in seeds]
        for seeds in (TUNING_SEEDS, UNSEEN_SEEDS)
    )
    wanted = list(map(untuned.run, unseen))
    for tolerance in [None if t == 0 else t for t in args.tolerances]:
        if args.seconds:
            given = samples if tolerance else samples[0]
            result = lw.tune(
                file, inputs=given, tolerance=tolerance, seconds=args.seconds, **settings
            )
            note(f"{name}: {result.trials} trials in {result.seconds:.0f} s")
        model = lw.compile(file, tolerance=tolerance, **settings)
        if model.plan:
            note(f"{name}: {model.plan.summary()}")
        error = max(map(relative_error, map(model.run, unseen), wanted))
        with Match(file, {OURS: model}, args.peers, args.threads) as match:
            outcome = match.compare(unseen[0], rounds=args.rounds, seconds=args.turn)
            bar, within = case.bar(tolerance), error <= (tolerance or 1e-4)
            cells = {
                "Model": name,
                "Tolerance": f"{tolerance:g}" if tolerance else "none",
                "Speedup": ratio(outcome, OURS),
                "Bar": f"{bar:.2f}x {verdict(outcome.speedup() >= bar)}" if bar else "-",
                "Error, unseen": f"{error:.1e} {verdict(within)}",
                "Against int8 in onnxruntime": "-",
            }
            if case.model == "minilm" and tolerance == 3e-2:
                speedup, theirs = against_int8(match, unseen, wanted, args)
                met = verdict(speedup > 1 and error < theirs)
                cells["Against int8 in onnxruntime"] = (
                    f"{speedup:.2f}x, its error {theirs:.1e} {met}"
                )
        report.row(cells, outcome=outcome.to_json(), plan=model.plan and model.plan.to_json())


def against_int8(match, unseen, wanted, args) -> tuple[float, float]:
    """Our speedup over the published int8 MiniLM, and that file's error."""
    with EngineProcess(
        "onnxruntime", locate("minilm_quantized", args.models), args.threads
    ) as peer:
        errors = []
        for feeds, want in reversed(list(zip(unseen, wanted, strict=True))):
            peer.feed([feeds])
            errors.append(relative_error(list(peer.outputs()), want))
        engines = {OURS: match.engines[OURS], "int8": peer}
        timings = interleave(engines, rounds=args.rounds, seconds=args.turn)
    return timings.speedup(OURS, "int8"), max(errors)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument(
        "--models", type=Path, default=os.environ.get("LOOPWRIGHT_MODELS", "models")
    )
    parser.add_argument(
        "--tolerances", nargs="+", type=float, default=[0, 2e-3, 3e-2], help="0: none"
    )
    add_timing_flags(parser, seconds=120, turn=0.15)
    args = parser.parse_args()
    names = choose(parser, args.names, list(CASES))
    with workspace(args):
        report = Report(args)
        report.table("Speed for an error budget")
        for name in names:
            if (file := locate(CASES[name].model, args.models)) is None:
                note(f"{name}: export it first, with `make peers`")
            else:
                measure(name, CASES[name], file, args, report)


if __name__ == "__main__":
    main()
