"""Regenerate the cost model that ships in the package, from measurements made on this machine.

    python benchmarks/train_cost_model.py                                       # 13 minutes
    python benchmarks/train_cost_model.py --seconds 600 --records training.db   # add to those
    python benchmarks/train_cost_model.py --seconds 0 --records training.db     # only train again
    python benchmarks/train_cost_model.py --seconds 140 --first 24 --refine     # 3 minutes

It also reports the rank correlation on workloads that were left out of the training.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from report import Report, note, parser_for, workspace
from scipy.stats import spearmanr
from sklearn.model_selection import GroupKFold
from zoo import locate

from loopwright.api.model_tasks import model_tasks
from loopwright.records import open_records
from loopwright.scheduler.cost_model import model as cost_model
from loopwright.scheduler.search.task_state import Setting, SizeState
from loopwright.scheduler.task import Task
from loopwright.scheduler.transfer import structure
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
    w.depthwise_conv2d(64, 50, 50, stride=2, padding=1),
    w.depthwise_conv2d(200, 22, 22, kernel=5, stride=2, padding=2),
    w.depthwise_conv2d(48, 38, 38, kernel=7, padding=3),
    w.conv2d(3, 32, 96, 96, stride=2, padding=1),
    w.conv2d(1, 20, 130, 130, padding=1),
    w.conv2d(32, 72, 40, 40, stride=2, padding=1),
    w.softmax(5000, 12),
    w.softmax(1500, 37),
    w.batch_matmul(100, 18, 18, 24),
    w.batch_matmul(24, 45, 33, 40),
]
REAL = {  # and the sizes to tune them for
    "minilm": {"batch_size": 1, "sequence_length": [24, 96]},
    "minilm_quantized": {"batch_size": 1, "sequence_length": 40},
    "mobilenetv2": None,
    "resnet18": None,
}
KERNELS_PER_MODEL = 4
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


def model_kernels(args):
    """The costliest kernels of real models: cold, of any size, channels-last and narrow."""
    tasks = []
    for name in args.real:
        if (file := locate(name, args.models)) is None:
            note(f"{name}: skipped, since `make peers` has not put it in {args.models}")
            continue
        by_structure = defaultdict(list)
        for task in sorted(model_tasks(file, REAL.get(name)).tasks, key=_work, reverse=True):
            by_structure[structure(task.dag)].append(task)
        # One of each structure before a second of any.
        rounds = itertools.chain(*itertools.zip_longest(*by_structure.values()))
        tasks += list(filter(None, rounds))[:KERNELS_PER_MODEL]
    return tasks


def _work(task):
    return sum(task.flops(use.sizes) * use.calls for use in task.uses)


def collect(store, tasks, args):
    for strategy, share in (("no_model", 1 - RANDOM_SHARE), ("random", RANDOM_SHARE)):
        with Tuner(tasks, store, host_target(), args.threads, strategy=strategy) as tuner:
            for place, task in enumerate(tasks):
                result = tuner.run(seconds=args.seconds * share / len(tasks), among=[place])
                note(f"{strategy}: {result.trials} trials of {task.name}")


def dataset(store, tasks):
    """Features and relative speeds; and for each row its group, and the workload of that."""
    footprints = {task.dag.workload_key: task.footprint for task in tasks}
    slots = defaultdict(dict)
    for record in store.find():
        slot = record.workload_key, record.target, record.threads, record.sizes
        slots[slot][record.schedule_json] = record
    rows, speeds, groups, keys = [], [], [], []
    for group, ((key, target, threads, _), records) in enumerate(slots.items()):
        timed = [record for record in records.values() if math.isfinite(record.cost)]
        if len(timed) >= MIN_ROWS:
            task = Task.of(store.workload(key), [timed[0].dims])
            task = replace(task, footprint=footprints.get(key, 0))
            size = SizeState(task, 0, Setting(resolve_target(target), threads))
            schedules = {record: record.replay(task.dag) for record in timed}
            timed = [record for record in timed if not size.wastes_threads(schedules[record])]
            rows += [size.features(schedules[record]) for record in timed]
            speeds += list(cost_model.relative_speeds([record.cost for record in timed]))
            groups += [group] * len(timed)
            keys += [key] * len(timed)
    if len(set(keys)) < 2:
        raise SystemExit("too few measurements to train on; give more --seconds")
    return tuple(map(np.array, (rows, speeds, groups, keys)))


def fit(rows, speeds, groups, args):
    start = cost_model.load_pretrained() if args.refine else None
    rounds = ROUNDS // 2 if args.refine else ROUNDS
    return cost_model.train(rows, speeds, groups, rounds, start=start, **PARAMETERS)


def validate(report, store, data, args):
    """Whether the new model ranks workloads that it has not seen better than the shipped one."""
    rows, speeds, groups, keys = data
    report.table("Rank correlation on workloads that were left out of the training")
    found, shipped = [], cost_model.load_pretrained()
    for train, test in GroupKFold(min(len(set(keys)), 5)).split(rows, speeds, keys):
        booster = fit(rows[train], speeds[train], groups[train], args)
        for group in dict.fromkeys(groups[test]):
            own = groups == group
            predicted, actual = booster.inplace_predict(rows[own]), speeds[own]
            before = spearmanr(shipped.inplace_predict(rows[own]), actual)[0] if shipped else 0
            best = actual[np.argsort(-predicted)[:5]].max()
            found.append((spearmanr(predicted, actual)[0], before, best))
            dag = store.workload(keys[own][0])
            shapes = ", ".join("x".join(map(str, t.shape)) for t in dag.inputs[:2])
            report.row(_cells(shapes, len(actual), *found[-1]))
    means = np.nanmean(found, axis=0)
    report.row(_cells("mean", len(rows), *means))
    return means[0] > means[1]


def _cells(name, count, correlation, before, best):
    cells = {"inputs": name, "schedules": count, "Spearman": f"{correlation:.2f}"}
    cells["the shipped model's"] = f"{before:.2f}"
    return cells | {"its best of 5, over the top twentieth": f"{best:.2f}x"}


def main():
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=780, help="of measuring, in all")
    add("--records", help="where measurements are kept (default: a temporary file)")
    add("--first", type=int, default=0, help="measure only the workloads from this place on")
    add("--real", nargs="*", default=list(REAL), help="the models whose kernels are used too")
    add("--models", type=Path, default=Path("models"), help="the ONNX files' folder")
    add("--refine", action="store_true", help="add trees to the shipped model, if that helps")
    add("--threads", type=int, default=min(2, default_threads()))
    add("--output", type=Path, default=cost_model.PRETRAINED)
    args = parser.parse_args()
    report = Report(args)
    with workspace(args), open_records(args.records, create=True) as store:
        tasks = model_kernels(args) + [Task.of(dag, [{}]) for dag in WORKLOADS[args.first :]]
        if args.seconds:
            collect(store, tasks, args)
        data = dataset(store, tasks)
        better = validate(report, store, data, args)
    if args.refine and not better:
        raise SystemExit("nothing is saved, since the shipped model ranks them at least as well")
    cost_model.save_pretrained(fit(*data[:3], args), args.output)
    note(f"saved {args.output}, trained on {len(data[0])} measurements")


if __name__ == "__main__":
    main()
