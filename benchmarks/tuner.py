"""The tuner itself: how soon it starts, how fast it goes, and how well it predicts.

python benchmarks/tuner.py                          # all four, in about three minutes
python benchmarks/tuner.py memory --trials 5000     # the full memory run
python benchmarks/tuner.py rows --seconds 20        # more tuning for each kernel
"""

import random
import subprocess
import sys
import time

import numpy as np
import psutil
from report import Report, choose, milliseconds, parser_for, verdict, workspace

import loopwright as lw
from loopwright.scheduler.cost_model.model import CostModel
from loopwright.scheduler.rules.space import Space
from loopwright.scheduler.search.task_state import Setting, SizeState
from loopwright.scheduler.task import Task
from loopwright.system.timing_lock import machine_lock
from loopwright.target import default_threads, host_target
from loopwright.tools.workloads import dense, matmul

# In a process of its own, so that the call pays for every import, as a user's first one does.
FRESH_CALL = """
import sys, time, loopwright as lw
from loopwright.tools.workloads import matmul
dag, times = matmul(256, 256, 256), []
start = time.perf_counter()
result = lw.tune(dag, seconds=float(sys.argv[1]), trials=10**6, threads=int(sys.argv[2]),
                 records=sys.argv[3], progress=lambda _: times.append(time.perf_counter()))
print(times[0] - start, time.perf_counter() - start, result.trials)
"""


def speed(report, args):
    seconds = 2 * args.seconds
    command = [sys.executable, "-c", FRESH_CALL, str(seconds), str(args.threads), args.records]
    first, total, trials = map(float, subprocess.check_output(command).split())
    realized, scored = scoring_rates(args.threads)
    report.table("Speed of the search, on matmul 256x256x256")
    for what, value, bar, holds in (
        ("seconds to the first measured candidate", first, "3", first <= 3),
        ("candidates measured a second", trials / total, "8", trials / total >= 8),
        ("candidates scored a second", scored, "1000", scored >= 1000),
        ("candidates made and scored a second", realized, "", None),
        (f"seconds spent of {seconds:g}", total, "+10%", total <= 1.1 * seconds),
    ):
        report.row({"": what, "measured": f"{value:.1f}", "bar": bar and f"{bar} {verdict(holds)}"})


def scoring_rates(threads):
    """Scoring is features and prediction, by a model that has been trained."""
    dag, model, rng = matmul(256, 256, 256), CostModel(), random.Random(0)
    schedules = lw.sample_schedules(dag, 500, threads=threads)
    size = SizeState(Task.of(dag, [{}]), 0, Setting(host_target(), threads))

    def rows_of(some):
        return [size.features(schedule) for schedule in some]

    for row in rows_of(schedules[:100]):
        model.observe("matmul", row, rng.uniform(1, 10))
    model.predict(rows_of(schedules[:1]))
    space, start = Space(dag, host_target(), threads, {}), time.perf_counter()
    remade = [space.realize(schedule.origin).schedule for schedule in schedules]
    made = time.perf_counter()
    for at in range(0, len(remade), 50):
        model.predict(rows_of(remade[at : at + 50]))
    end = time.perf_counter()
    return len(remade) / (end - start), len(remade) / (end - made)


def resident_megabytes():
    """Of this process and its children."""
    own = psutil.Process()
    return sum(process.memory_info().rss for process in (own, *own.children())) / 2**20


def memory(report, args):
    report.table("Memory of all processes, on matmul 256x256x256")
    marks = [args.trials * tenth // 10 for tenth in range(1, 11)]

    def sample(result):
        if marks and result.trials >= marks[0]:
            marks[:] = [mark for mark in marks if mark > result.trials]
            used = resident_megabytes()
            bar = f"1500 {verdict(used < 1500)}"
            cells = {"trials": result.trials, "seconds": f"{result.seconds:.0f}"}
            report.row(cells | {"MB": f"{used:.0f}", "bar": bar})

    options = {"threads": args.threads, "records": f"{args.records}.memory", "progress": sample}
    print(lw.tune(matmul(256, 256, 256), trials=args.trials, **options), file=sys.stderr)


def interleaved(functions, seconds):
    """Each function's times, by round."""
    times, deadline = [], time.perf_counter() + seconds
    with machine_lock():
        while len(times) < 5 or time.perf_counter() < deadline:
            times.append([])
            for function in functions:
                function()
                start = time.perf_counter()
                for _ in range(3):
                    function()
                times[-1].append((time.perf_counter() - start) / 3)
    return np.array(times).T


def rows(report, args):
    k, n, measured = 768, 3072, [1, 8, 64, 512]
    rng, options = np.random.default_rng(0), {"threads": args.threads}
    constants = {"w": rng.standard_normal((k, n), "f4"), "bias": rng.standard_normal(n, "f4")}
    dag = dense(lw.dim("m"), n, k)
    lw.tune(dag, seconds=4 * args.seconds, dims={"m": measured}, records=args.records, **options)
    general = lw.build(dag, constants=constants, records=args.records, **options)
    report.table(f"A dense layer {k}x{n} tuned once, against a kernel tuned for each size")
    for m in args.rows:
        fixed = dense(m, n, k)
        best = lw.tune(fixed, seconds=args.seconds, records=False, **options).schedule
        exact = lw.build(fixed, best, constants=constants, **options)
        x = rng.standard_normal((m, k), "f4")
        once, each = interleaved(
            [lambda x=x: general(x), lambda f=exact, x=x: f(x)], args.seconds / 10
        )
        share = float(np.median(each / once))
        report.row(
            {
                "rows": m,
                "measured in tuning": "yes" if m in measured else "no",
                "tuned once, ms": milliseconds(np.median(once)),
                "exact size, ms": milliseconds(np.median(each)),
                "speed": f"{share:.2f}x",
                "bar": f"0.9x {verdict(share >= 0.9)}",
            }
        )


def estimate(report, args):
    width, rng = 2048, np.random.default_rng(0)

    def layers(x):
        for _ in range(args.layers):
            x = x @ lw.graph.constant(rng.standard_normal((width, width), "f4") / width**0.5)
        return x

    module = lw.graph.trace(layers, {"x": lw.graph.TensorType((1, width))})
    options = {"records": args.records, "threads": args.threads}
    predicted = lw.tune(module, seconds=args.seconds, **options).latency_seconds
    model, feeds = lw.compile(module, **options), {"x": rng.standard_normal((1, width), "f4")}
    actual = float(np.median(interleaved([lambda: model.run(feeds)], args.seconds / 5)))
    error = predicted / actual - 1
    report.table(f"The tuner's estimate for {args.layers} dense layers 1x{width}x{width}")
    cells = {"estimate, ms": milliseconds(predicted), "measured, ms": milliseconds(actual)}
    report.row(cells | {"error": f"{error:+.0%}", "bar": f"20% {verdict(abs(error) <= 0.2)}"})


PARTS = {part.__name__: part for part in (speed, memory, rows, estimate)}


def main():
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=", ".join(PARTS))
    add("--seconds", type=float, default=7, help="of tuning for one kernel at one size")
    add("--trials", type=int, default=500, help="for the memory run")
    add("--rows", type=int, nargs="+", default=[1, 3, 17, 100, 333, 512])
    add("--layers", type=int, default=24)
    add("--threads", type=int, default=min(2, default_threads()))
    parser.set_defaults(records=None)
    args = parser.parse_args()
    report = Report(args)
    with workspace(args):
        for name in choose(parser, args.parts, list(PARTS)):
            PARTS[name](report, args)


if __name__ == "__main__":
    main()
