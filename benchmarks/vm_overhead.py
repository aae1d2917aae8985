"""What the VM itself costs, against onnxruntime: a call of a tiny model, and a step of a Loop.

python benchmarks/vm_overhead.py
python benchmarks/vm_overhead.py --rounds 1 --turn 0.01     # only to see that it works
"""

import statistics
import sys

import numpy as np
import onnx
import onnx.parser
from report import Report, parser_for, verdict, workspace

import loopwright as lw
from loopwright.tools.bench import OURS, Match

PEER = "onnxruntime"
FEW_STEPS, MANY_STEPS = 100, 2100

CALLS = {
    "Relu of 4 elements": "(float[4] x) => (float[4] y) { y = Relu(x) }",
    "Add of two, any length": "(float[n] x, float[n] z) => (float[n] y) { y = Add(x, z) }",
}
LOOP = """(int64 steps, float[4] x) => (float[4] y) {
    y = Loop(steps, , x) <body = step (int64 i, bool go, float[4] a) => (bool on, float[4] b) {
        on = Identity(go)
        half = Constant<value = float {0.5}>()
        scaled = Mul(a, half)
        b = Add(scaled, x)
    }>
}"""


def open_match(text: str, folder, args) -> Match:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> case {text}')
    onnx.save(model, file := folder / "case.onnx")
    compiled = lw.compile(file, records=False, threads=args.threads)
    return Match(file, {OURS: compiled}, [PEER], args.threads)


def play(match: Match, feeds, args) -> dict[str, list[float]]:
    outcome = match.compare(feeds, rounds=args.rounds, seconds=args.turn)
    if outcome.errors[OURS] > 1e-6:
        sys.exit(f"the outputs differ from {PEER}'s")
    return outcome.timings.rounds


def add_row(report: Report, case: str, rounds: dict[str, list[float]]) -> None:
    speed = statistics.median(b / a for a, b in zip(rounds[OURS], rounds[PEER], strict=True))
    times = {name: f"{statistics.median(found) * 1e6:.2f}" for name, found in rounds.items()}
    cells = {"case": case, **times, "speed": f"{speed:.2f}x", "bar": f"1x {verdict(speed >= 1)}"}
    report.row(cells, rounds=rounds)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--turn", type=float, default=0.1, help="seconds in a turn")
    parser.set_defaults(records=None)
    args = parser.parse_args()
    report, x = Report(args), np.array([1, -2, 3, -4], np.float32)
    report.table("Microseconds")
    with workspace(args) as folder:
        for case, text in CALLS.items():
            feeds = {"x": x, "z": x} if " z)" in text else {"x": x}
            with open_match(text, folder, args) as match:
                add_row(report, f"a call: {case}", play(match, feeds, args))
        with open_match(LOOP, folder, args) as match:
            few, many = (
                play(match, {"steps": np.array(steps), "x": x}, args)
                for steps in (FEW_STEPS, MANY_STEPS)
            )
        # The difference between two lengths leaves out what the call costs.
        steps = {
            name: [
                (b - a) / (MANY_STEPS - FEW_STEPS) for a, b in zip(few[name], found, strict=True)
            ]
            for name, found in many.items()
        }
        add_row(report, "a Loop step: Mul and Add of 4 elements", steps)


if __name__ == "__main__":
    main()
