"""Ensembles of 500 trees against onnxruntime, for one row and for 10,000.

python benchmarks/trees.py [--threads N]
"""

import argparse
import statistics
import time
import warnings

import numpy as np
import onnxmltools
import onnxruntime
import skl2onnx
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import RandomForestClassifier
from xgboost import XGBClassifier, XGBRegressor

import loopwright as lw

FEATURES, ROWS, ROUNDS, ROUND_SECONDS = 30, 10_000, 5, 0.05


def ensembles(x, trees):
    """Each one's name and ONNX model. `x` has missing values, and a category in its last column."""
    full = np.nan_to_num(x)
    y = np.sin(2 * full[:, 0]) + full[:, 1] * full[:, 2] + full[:, 3:12].sum(1) / 3
    y += (full[:, -1] * 7 % 5) / 2 + np.random.default_rng(1).normal(0, 0.5, len(x))
    two, five = y > np.median(y), np.digitize(y, np.quantile(y, [0.2, 0.4, 0.6, 0.8]))
    types = [("x", onnxmltools.convert.common.data_types.FloatTensorType([None, FEATURES]))]
    for name, model, target in (
        ("XGBoost, regression", XGBRegressor(n_estimators=trees, n_jobs=1, learning_rate=0.05), y),
        ("XGBoost, 5 classes", XGBClassifier(n_estimators=trees // 5, n_jobs=1), five),
    ):
        yield name, onnxmltools.convert_xgboost(model.fit(x, target), initial_types=types)
    for name, kind, target, categories in (
        ("LightGBM, 2 classes", LGBMClassifier, two.astype(int), "auto"),
        ("LightGBM, categories", LGBMRegressor, y, [FEATURES - 1]),
    ):
        model = kind(n_estimators=trees, n_jobs=1, verbose=-1).fit(
            x, target, categorical_feature=categories
        )
        yield name, onnxmltools.convert_lightgbm(model, initial_types=types)
    forest = RandomForestClassifier(trees, max_samples=0.2, random_state=0).fit(x, five)
    yield "Random forest, 5 classes", skl2onnx.to_onnx(forest, x[:1])


def seconds_per_call(run, batches, clock):
    """The batches take turns, so that no branch predictor learns one row by heart."""
    time.sleep(0.03)  # until the other engine's threads have stopped spinning
    run(batches[0])
    calls, start = 0, clock()
    while (elapsed := clock() - start) < ROUND_SECONDS:
        for feeds in batches:
            run(feeds)
        calls += len(batches)
    return elapsed / calls


def compare(name, proto, x, threads, clock):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    start = time.perf_counter()
    model = lw.compile(proto, threads=threads, records=False)
    print(f"{name} (compiled in {time.perf_counter() - start:.1f} s)")
    key = model.inputs[0].name
    engines = model.run, lambda feeds: session.run(None, feeds)
    ours, theirs = (np.asarray(_numbers(run({key: x})[-1])) for run in engines)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    for label, batches in (
        ("1 row, the same", [{key: x[:1]}] * 100),
        ("1 row, varying", [{key: x[i : i + 1]} for i in range(200)]),
        (f"{ROWS:,} rows", [{key: x}]),
    ):
        rounds = [[seconds_per_call(e, batches, clock) for e in engines] for _ in range(ROUNDS)]
        ours, theirs = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
        print(f"  {label:16}{ours:12,.1f} us, onnxruntime {theirs:12,.1f} us: {theirs / ours:.2f}x")


def _numbers(output):
    return [list(row.values()) for row in output] if isinstance(output, list) else output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--trees", type=int, default=500)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    random = np.random.default_rng(0)
    x = random.standard_normal((ROWS + 4000, FEATURES)).astype("float32")
    x[random.random(x.shape) < 0.05] = np.nan
    x[:, -1] = random.integers(0, 20, len(x))
    clock = time.thread_time if arguments.cpu_time else time.perf_counter
    with warnings.catch_warnings(action="ignore"):
        for name, proto in ensembles(x[ROWS:], arguments.trees):
            compare(name, proto, x[:ROWS], arguments.threads, clock)


if __name__ == "__main__":
    main()
