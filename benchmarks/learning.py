"""Does the learning earn its place? The full search, search without the model, and random picks.

    python benchmarks/learning.py                       # every workload, five seeds
    python benchmarks/learning.py dense conv matmul --trials 200 --seeds 5
    python benchmarks/learning.py --no-random           # only what the model adds

Each run's best schedule after so many trials is timed again, with all the others interleaved, and
given as its speed over the default schedule's. train_cost_model.py reports the model's rank
correlation on workloads that it was not trained on.
"""

import math
import statistics

from report import Report, choose, note, parser_for, verdict

import loopwright as lw
from loopwright.records import open_records
from loopwright.scheduler.rules.space import Space
from loopwright.scheduler.task import Task
from loopwright.scheduler.tuner import Tuner
from loopwright.target import default_threads, host_target
from loopwright.tools.workloads import (
    attention,
    batch_matmul,
    conv2d,
    dense,
    depthwise_conv2d,
    matmul,
    softmax,
)

# None of these shapes is among those that the shipped model is trained on.
WORKLOADS = {
    "matmul": lambda: matmul(127, 1021, 769),
    "dense": lambda: dense(128, 3072, 768, "gelu"),
    "conv": lambda: conv2d(64, 64, 56, 56, padding=1, activation="relu"),
    "strided": lambda: conv2d(64, 128, 56, 56, stride=2, padding=1, activation="relu"),
    "depthwise": lambda: depthwise_conv2d(144, 28, 28, kernel=5, stride=2, padding=2),
    "attention": lambda: attention(12, 128, 64),
    "deep": lambda: conv2d(320, 192, 9, 9, padding=1),
    "shallow": lambda: conv2d(24, 20, 90, 90, padding=1),
    "stem": lambda: conv2d(3, 24, 150, 150, stride=2, padding=1),
    "wide_window": lambda: depthwise_conv2d(80, 30, 30, kernel=7, padding=3),
    "short_rows": lambda: softmax(3000, 21),
    "small_batches": lambda: batch_matmul(60, 27, 27, 20),
}
STRATEGIES = {"full": "full search", "no_model": "without the model", "random": "random sampling"}


def bests_by_trials(dag, strategy, seed, marks, threads):
    """The best when each number of trials had been spent."""
    bests = {}

    def watch(result):
        bests[result.trials] = result.schedule

    options = {"seed": seed, "strategy": strategy}
    with (
        open_records(False) as store,
        Tuner([Task.of(dag, [{}])], store, host_target(), threads, **options) as tuner,
    ):
        note(f"{strategy}, seed {seed}: {tuner.run(trials=marks[-1], progress=watch)}")
    return [bests[max(spent for spent in bests if spent <= mark)] for mark in marks]


def median_and_range(speeds):
    return f"{statistics.median(speeds):.2f}x ({min(speeds):.2f}-{max(speeds):.2f})"


def compare(report, name, args):
    dag = WORKLOADS[name]()
    marks = sorted({max(args.trials // parts, 1) for parts in (8, 4, 2, 1)})
    runs = {
        strategy: [
            bests_by_trials(dag, strategy, s, marks, args.threads) for s in range(args.seeds)
        ]
        for strategy in STRATEGIES
        if strategy != "random" or not args.no_random
    }
    default = Space(dag, host_target(), args.threads, {}).realize({}).schedule
    found = [schedule for seeds in runs.values() for run in seeds for schedule in run]
    distinct = list(dict.fromkeys([default, *found]))
    timings = lw.measure(dag, distinct, threads=args.threads, seconds=0.25 * len(distinct))
    speed = {timing.schedule: timings[0].seconds / timing.seconds for timing in timings}
    report.table(f"{name}: speed over the default schedule; median (range) of {args.seeds} seeds")
    for strategy, seeds in runs.items():
        cells = {"": STRATEGIES[strategy]}
        for mark, schedules in zip(marks, zip(*seeds, strict=True), strict=True):
            cells[f"{mark} trials"] = median_and_range([speed[each] for each in schedules])
        report.row(cells)
    return {
        mark: {
            strategy: [math.log(speed[run[place]]) for run in seeds]
            for strategy, seeds in runs.items()
        }
        for place, mark in enumerate(marks)
    }


def tabulate(report, names, workloads, trials):
    report.table(f"Every workload after {trials} trials")
    for name, workload in zip(names, workloads, strict=True):
        cells = {"workload": name}
        for strategy, logs in workload[trials].items():
            cells[STRATEGIES[strategy]] = median_and_range(list(map(math.exp, logs)))
        report.row(cells)


def summarize(report, workloads):
    """Each workload gives the logarithms of its speeds, by trials and strategy, for each seed."""
    report.table("The full search's lead: geometric mean over the workloads, and standard error")
    marks = list(workloads[0])
    for other in list(workloads[0][marks[0]])[1:]:
        cells = {"over": STRATEGIES[other]}
        for mark in marks:
            cells[f"{mark} trials"] = _percent(*lead_of(workloads, mark, other, mark))
        report.row(cells)
    if len(marks) > 1:
        half, whole = marks[-2:]
        report.table(f"The model's bars: the full search after {half} trials")
        for mark, errors in ((half, 2), (whole, 0)):
            lead, error = lead_of(workloads, half, "no_model", mark)
            cells = {"against": f"{mark} trials without the model", "lead": _percent(lead, error)}
            report.row(
                cells | {"bar": f"{errors} standard errors {verdict(lead >= errors * error)}"}
            )


def lead_of(workloads, mark, other, other_mark):
    """The logarithm of the full search's lead over another strategy, and its standard error."""
    pairs = [(workload[mark]["full"], workload[other_mark][other]) for workload in workloads]
    lead = statistics.mean(statistics.mean(a) - statistics.mean(b) for a, b in pairs)
    variance = sum(statistics.variance(logs) / len(logs) for pair in pairs for logs in pair)
    return lead, math.sqrt(variance) / len(pairs)


def _percent(lead, error):
    return f"{math.expm1(lead):+.1%} ± {error:.1%}"


def main():
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=", ".join(WORKLOADS))
    add("--trials", type=int, default=40, help="in each run")
    add("--seeds", type=int, default=5)
    add("--no-random", action="store_true", help="leave random sampling out")
    add("--threads", type=int, default=min(2, default_threads()))
    args = parser.parse_args()
    report = Report(args)
    names = choose(parser, args.workloads, list(WORKLOADS))
    workloads = [compare(report, name, args) for name in names]
    tabulate(report, names, workloads, args.trials)
    if args.seeds > 1:
        summarize(report, workloads)


if __name__ == "__main__":
    main()
