"""The operator suite, tuned and untuned, against the faster of onnxruntime and OpenVINO.

python benchmarks/operators.py                                  # all, 20 s of tuning each
python benchmarks/operators.py conv3x3 --records r.db           # cases by prefix; keep records
python benchmarks/operators.py conv3x3 --records r.db --seconds 0   # time those records again
python benchmarks/operators.py --seconds 0                      # untuned only
"""

import statistics
import sys

import onnx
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
from suite import CASES, OTHER_KINDS, OTHER_SHAPES, SUITE, random_feeds

import loopwright as lw
from loopwright.tools.bench import Match, Outcome

TOLERANCE = 1e-4
BARS = {"tuned": (1.2, 1.05), "untuned": (1.05, 0.95)}  # geometric mean, and worst case


def measure(name, folder, kinds, args) -> tuple[Outcome, int]:
    model, file = CASES[name](), folder / f"{name}.onnx"
    onnx.save(model, file)
    trials = 0
    if args.seconds:
        tuned = lw.tune(file, seconds=args.seconds, records=args.records, threads=args.threads)
        trials = tuned.trials
    records = {"tuned": args.records, "untuned": False}
    models = {kind: lw.compile(file, records=records[kind], threads=args.threads) for kind in kinds}
    if "tuned" in models and any(kernel.source != "tuned" for kernel in models["tuned"].kernels):
        note(f"{name}: some kernels have no record")
    with Match(file, models, args.peers, args.threads) as match:
        return match.compare(random_feeds(model), rounds=args.rounds, seconds=args.turn), trials


def summarize(report, outcomes, kinds) -> None:
    report.table("Against the faster library")
    for kind in kinds:
        speedups = {name: outcome.speedup(kind) for name, outcome in outcomes.items()}
        mean, worst = statistics.geometric_mean(speedups.values()), min(speedups, key=speedups.get)
        mean_bar, worst_bar = BARS[kind]
        report.row(
            {
                "": kind,
                "geometric mean": f"{mean:.2f}x",
                "bar": f"{mean_bar}x {verdict(mean >= mean_bar)}",
                "worst case": f"{speedups[worst]:.2f}x {worst}",
                "its bar": f"{worst_bar}x {verdict(speedups[worst] >= worst_bar)}",
            }
        )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("cases", nargs="*", help=f"prefixes of: {', '.join(SUITE)}")
    parser.add_argument("--other-shapes", action="store_true", help=", ".join(OTHER_SHAPES))
    parser.add_argument("--other-kinds", action="store_true", help=", ".join(OTHER_KINDS))
    add_timing_flags(parser, seconds=20, turn=0.1)
    args = parser.parse_args()
    others = [*OTHER_SHAPES] * args.other_shapes + [*OTHER_KINDS] * args.other_kinds
    names = choose(parser, args.cases, others or list(SUITE))
    kinds = ["tuned", "untuned"] if args.seconds or args.records else ["untuned"]
    report, outcomes = Report(args), {}
    report.table("Operators: milliseconds, and speed against the faster library (quartiles)")
    with workspace(args) as folder:
        for name in names:
            outcome, trials = measure(name, folder, kinds, args)
            times = {n: milliseconds(outcome.timings.seconds(n)) for n in [*kinds, *args.peers]}
            ratios = {f"{kind} speed": ratio(outcome, kind) for kind in kinds}
            error = f"{max(outcome.errors[kind] for kind in kinds):.0e}"
            cells = {"case": name, **times, **ratios, "trials": trials, "error": error}
            report.row(cells, outcome=outcome.to_json())
            outcomes[name] = outcome
    summarize(report, outcomes, kinds)
    if wrong := [n for n, o in outcomes.items() if max(o.errors[k] for k in kinds) > TOLERANCE]:
        sys.exit(f"outputs differ from {args.peers[0]}'s: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
