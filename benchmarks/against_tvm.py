"""Our kernel after 5 s of tuning, against TVM MetaSchedule's after 180 s.

    make peers
    python benchmarks/against_tvm.py --python build/tvm/bin/python --keep build/tvm-tuned

TVM's libraries stay in the --keep folder, and a case that is there is not tuned again.
"""

import json
import subprocess
from pathlib import Path

import onnx
from report import (
    Report,
    add_timing_flags,
    choose,
    milliseconds,
    note,
    parser_for,
    verdict,
    workspace,
)
from suite import CASES, random_feeds

import loopwright as lw
from loopwright.system.timing_lock import machine_lock
from loopwright.tools.bench import OURS, EngineProcess, Match

NAMES = ["matmul_1024", "dense_gelu_128x768x3072", "conv3x3_64_at_56"]
PEER = Path(__file__).with_name("tvm_peer.py")


def tuned_by_tvm(file: Path, args) -> tuple[Path, dict]:
    library = args.keep / f"{file.stem}-{args.tvm_seconds:g}s-{args.threads}threads.so"
    if not library.with_suffix(".json").exists():
        note(f"{file.stem}: TVM tunes for {args.tvm_seconds:g} s")
        settings = map(str, (args.tvm_seconds, args.threads, args.tvm_batch))
        with library.with_suffix(".log").open("w") as log, machine_lock():
            command = [args.python, "-P", PEER, file, library, *settings]
            if subprocess.run(command, stdout=log, stderr=log).returncode:
                raise SystemExit(f"TVM failed; see {log.name}")
    return library.absolute(), json.loads(library.with_suffix(".json").read_text())


def compare(name: str, folder: Path, args, report: Report) -> None:
    model, file = CASES[name](), folder / f"{name}.onnx"
    onnx.save(model, file)
    library, facts = tuned_by_tvm(file, args)
    if args.only_tune_tvm:
        report.row({"case": name, **facts})
        return
    ours = lw.tune(file, seconds=args.seconds, records=args.records, threads=args.threads)
    compiled = lw.compile(file, records=args.records, threads=args.threads)
    with (
        Match(file, {OURS: compiled}, args.peers, args.threads) as match,
        EngineProcess(str(PEER), library, args.threads, python=args.python) as tvm,
    ):
        match.engines["tvm"] = tvm
        outcome = match.compare(random_feeds(model), rounds=args.rounds, seconds=args.turn)
    speedup = outcome.timings.speedup(OURS, "tvm")
    cells = {
        "case": name,
        **{who: milliseconds(outcome.timings.seconds(who)) for who in match.engines},
        "our tuning": f"{ours.trials} trials in {ours.seconds:.1f} s",
        "TVM's tuning": f"{facts['trials']} trials in {facts['seconds']:.0f} s",
        "against TVM": f"{speedup:.2f}x {verdict(speedup >= 1)}",
        "errors": f"{outcome.errors[OURS]:.0e}, {outcome.errors['tvm']:.0e}",
    }
    report.row(cells, outcome=outcome.to_json(), tvm_facts=facts)


def main() -> None:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"from the operator suite; default: {', '.join(NAMES)}")
    add("--python", required=True, help="the interpreter that has TVM")
    add("--keep", type=Path, required=True, help="the folder of TVM's tuned libraries")
    add("--tvm-seconds", type=float, default=180)
    add("--tvm-batch", type=int, default=64, help="its trials a round; 64 is its default")
    add("--only-tune-tvm", action="store_true", help="fill --keep, and compare another time")
    add_timing_flags(parser, seconds=5, turn=0.2)
    args = parser.parse_args()
    args.keep.mkdir(parents=True, exist_ok=True)
    report = Report(args)
    report.table("Milliseconds, against TVM MetaSchedule")
    with workspace(args) as folder:
        for name in choose(parser, args.cases or NAMES, list(CASES)):
            compare(name, folder, args, report)


if __name__ == "__main__":
    main()
