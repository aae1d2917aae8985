"""Regenerate the cost model that ships in the package, from measurements made on this machine.

    python benchmarks/train_cost_model.py                                       # 13 minutes
    python benchmarks/train_cost_model.py --seconds 600 --records training.db   # add to those
    python benchmarks/train_cost_model.py --seconds 0 --records training.db     # only train again

It also reports the rank correlation on workloads that were left out of the training.
"""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np
from report import Report, note, parser_for, workspace
from scipy.stats import spearmanr
from sklearn.model_selection import GroupKFold

from loopwright.records import open_records
from loopwright.scheduler.cost_model import model as cost_model
from loopwright.scheduler.search.task_state import Setting, SizeState
from loopwright.scheduler.task import Task
from loopwright.scheduler.tuner import Tuner
from loopwright.target import default_threads, host_target, resolve_target
from loopwright.tools import workloads as w

# Shapes that the other benchmarks do not use, so that those stay a fair test.
WORKLOADS = [
    w.matmul(200, 328, 424),
    w.conv2d(96, 80, 28, 28, padding=1, activation="relu"),
    w.dense(40, 1280, 640, "gelu"),
    w.attention(6, 160, 48),
    w.dense(1, 2000, 1024),
    w.softmax(700, 200),
    w.conv2d(160, 96, 30, 30, kernel=1),
    w.batch_matmul(8, 96, 96, 40),
    w.depthwise_conv2d(96, 40, 40, padding=1),
    w.layer_norm(200, 512),
    w.matmul(640, 640, 896),
    w.conv2d(4, 48, 120, 120, kernel=5, stride=2, padding=2),
    w.dense(12, 896, 448),
    w.dense(150, 416, 1664, "relu"),
    w.conv2d(192, 160, 12, 12, padding=1),
    w.conv2d(48, 96, 36, 36, stride=2, padding=1, activation="relu"),
    w.attention(4, 40, 32),
    w.matmul(75, 1200, 300),
    w.conv2d(40, 48, 44, 44, padding=1),
    w.depthwise_conv2d(240, 18, 18, kernel=5, padding=2),
]
RANDOM_SHARE = 0.25  # the rest comes from the search, which is where the model will be asked
ROUNDS = 200
PARAMETERS = {
    "max_depth": 6,
    "eta": 0.06,
    "min_child_weight": 4,
    "subsample": 0.8,
    "colsample_bytree": 0.4,
}
MIN_ROWS = 8


def collect(store, args):
    dags = WORKLOADS[: args.workloads]
    tasks = [Task.of(dag, [{}]) for dag in dags]
    for strategy, share in (("no_model", 1 - RANDOM_SHARE), ("random", RANDOM_SHARE)):
        with Tuner(tasks, store, host_target(), args.threads, strategy=strategy) as tuner:
            for place in range(len(tasks)):
                result = tuner.run(seconds=args.seconds * share / len(tasks), among=[place])
                note(f"{strategy}: {result.trials} trials of {dags[place]!r}")


def dataset(store):
    """Features, relative speeds, and the workload that each row belongs to."""
    slots = defaultdict(dict)
    for record in store.find():
        slot = record.workload_key, record.target, record.threads, record.sizes
        slots[slot][record.schedule_json] = record
    rows, speeds, groups = [], [], []
    for (key, target, threads, _), records in slots.items():
        timed = [record for record in records.values() if math.isfinite(record.cost)]
        if len(timed) >= MIN_ROWS:
            task = Task.of(store.workload(key), [timed[0].dims])
            size = SizeState(task, 0, Setting(resolve_target(target), threads))
            rows += [size.features(record.replay(task.dag)) for record in timed]
            speeds += list(cost_model.relative_speeds([record.cost for record in timed]))
            groups += [key] * len(timed)
    if len(set(groups)) < 2:
        raise SystemExit("too few measurements to train on; give more --seconds")
    return np.array(rows), np.array(speeds), np.array(groups)


def validate(report, store, rows, speeds, groups):
    report.table("Rank correlation on workloads that were left out of the training")
    found = []
    for train, test in GroupKFold(min(len(set(groups)), 6)).split(rows, speeds, groups):
        booster = cost_model.train(rows[train], speeds[train], ROUNDS, **PARAMETERS)
        for key in dict.fromkeys(groups[test]):
            predicted, actual = booster.inplace_predict(rows[groups == key]), speeds[groups == key]
            found.append(
                (spearmanr(predicted, actual)[0], actual[np.argsort(-predicted)[:5]].max())
            )
            dag = store.workload(key)
            shapes = ", ".join("x".join(map(str, t.shape)) for t in dag.inputs[:2])
            report.row(_cells(shapes, len(actual), *found[-1]))
    report.row(_cells("mean", len(rows), *np.nanmean(found, axis=0)))


def _cells(name, count, correlation, best):
    cells = {"inputs": name, "schedules": count, "Spearman": f"{correlation:.2f}"}
    return cells | {"its best of 5, over the top twentieth": f"{best:.2f}x"}


def main():
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=780, help="of measuring, in all")
    add("--records", help="where measurements are kept (default: a temporary file)")
    add("--workloads", type=int, default=len(WORKLOADS), help="use only the first so many")
    add("--threads", type=int, default=min(2, default_threads()))
    add("--output", type=Path, default=cost_model.PRETRAINED)
    args = parser.parse_args()
    report = Report(args)
    with workspace(args), open_records(args.records, create=True) as store:
        if args.seconds:
            collect(store, args)
        rows, speeds, groups = dataset(store)
        validate(report, store, rows, speeds, groups)
    cost_model.save_pretrained(cost_model.train(rows, speeds, ROUNDS, **PARAMETERS), args.output)
    note(f"saved {args.output}, trained on {len(rows)} measurements")


if __name__ == "__main__":
    main()
