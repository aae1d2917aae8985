"""From records to the schedules that a kernel is compiled with."""

import subprocess
import sys
from dataclasses import replace

import pytest

import loopwright as lw
from loopwright.compute_dag.evaluate import evaluate_expr
from loopwright.records import Record, open_records
from loopwright.scheduler.dispatch import Dispatcher
from loopwright.scheduler.rules.space import Space
from loopwright.target import resolve_target
from tests.support.simulation import TARGET, borrowed_from
from tests.support.workloads import attention, dense

M, N = lw.dim("m"), lw.dim("n")


@pytest.fixture
def store():
    with open_records(False) as opened:
        yield opened


def add(store, dag, seed=0, seconds=1e-3, target=TARGET, threads=2, **dims):
    (schedule,) = lw.sample_schedules(dag, 1, seed, target=target, threads=threads)
    options = {"dims": dims, "latency_seconds": seconds, "status": "confirmed"}
    store.add([Record.of(schedule, target=target.name, threads=threads, **options)])
    return schedule


def choose(store, dag, dims=None):
    return Dispatcher(store, TARGET, 2, dims).choose(dag)


def runs(choice, **sizes):
    values = {lw.dim(name): size for name, size in sizes.items()}
    return next(v.schedule for v in choice.variants if evaluate_expr(v.when, values))


def test_tuned_comes_before_borrowed_and_borrowed_before_the_default(store):
    dag = dense(128, 256, 256)
    default = choose(store, dag)
    assert default.source == "default"
    add(store, dense(400, 256, 256), seed=1)
    nearest = add(store, dense(160, 256, 256), seed=2)
    borrowed = choose(store, dag)
    assert borrowed.source == "borrowed"
    assert runs(borrowed) == borrowed_from(nearest, dag) != runs(default)
    tuned = add(store, dag, seed=3, seconds=9)
    assert (choose(store, dag).source, runs(choose(store, dag))) == ("tuned", tuned)


def test_unrelated_and_far_fetched_records_change_nothing(store):
    dag = dense(128, 256, 256)
    before = runs(choose(store, dag))
    for other in (attention(2, 128, 64), dense(1, 256, 256), dense(128, 256, 256, constant=False)):
        add(store, other)
    add(store, dag, target=resolve_target("cpu:skylake-avx512"))
    assert (choose(store, dag).source, runs(choose(store, dag))) == ("default", before)


def test_another_thread_count_or_a_like_cpu_is_only_borrowed(store):
    dag, other = dense(128, 256, 256), dense(16, 24, 32)
    add(store, dag, threads=1)
    add(store, other, target=resolve_target("cpu:haswell"))
    assert choose(store, dag).source == choose(store, other).source == "borrowed"


def test_each_size_runs_the_schedule_of_a_near_one(store):
    dag = dense(M, 64, 64)
    one, some, many = (add(store, dag, seed=m, m=m) for m in (1, 16, 256))
    choice = choose(store, dense(lw.dim("rows"), 64, 64))
    picked = [runs(choice, rows=m) for m in (0, 1, 4, 16, 20, 100, 256, 10**6)]
    assert picked == [one, one, some, some, some, many, many, many]
    assert [v.schedule for v in choose(store, dag, {"m": [200, 300]}).variants] == [many]


def test_sizes_of_equal_work_are_told_apart(store):
    dag = dense(M, 64, N, constant=False)
    wide, tall = add(store, dag, seed=1, m=2, n=512), add(store, dag, seed=2, m=512, n=2)
    assert runs(choose(store, dag), m=2, n=512) == wide
    assert runs(choose(store, dag), m=512, n=2) == tall


def test_a_record_for_one_row_is_not_stretched_over_hundreds(store):
    dag = dense(M, 64, 64)
    one = add(store, dag, m=1)
    choice = choose(store, dag, {"m": [1, 512]})
    assert runs(choice, m=1) == one != runs(choice, m=512)


def test_a_bad_record_is_named_and_the_next_best_is_used(store, caplog):
    dag = dense(32, 32, 32)
    good = add(store, dag, seconds=2e-3)
    illegal = '{"format":1,"steps":[["parallel",2,2]]}'
    bad = replace(next(store.find()), schedule_json=illegal, latency_seconds=1e-3)
    store.add([bad])
    assert runs(choose(store, dag)) == good
    assert bad.id in caplog.text


def test_choosing_imports_no_learning_library():
    script = (
        "import sys, loopwright as lw\n"
        "from tests.support.workloads import dense\n"
        "lw.build(dense(8, 8, 8, constant=False), records=False)\n"
        "assert not {'xgboost', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_nearest_of_many_is_borrowed(store):
    recorded = {m: add(store, dense(m, 256, 256), seed=m) for m in range(70, 400, 25)}
    dag = dense(200, 256, 256)
    assert runs(choose(store, dag)) == borrowed_from(recorded[195], dag)
    assert runs(choose(store, dag)) != borrowed_from(recorded[220], dag)


def test_a_neighbour_that_kept_its_default_lends_ours(store):
    theirs, dag = dense(160, 256, 256), dense(100, 300, 200)
    before = runs(choose(store, dag))
    options = {"latency_seconds": 1, "status": "checked"}
    store.add([Record.of(runs(choose(store, theirs)), target=TARGET.name, threads=2, **options)])
    assert (choose(store, dag).source, runs(choose(store, dag))) == ("borrowed", before)


def test_a_default_is_not_aimed_at_the_one_row_that_strides_leave_of_a_default_size(store):
    samples = lw.dim("samples")
    x, w = lw.placeholder((samples, 64)), lw.placeholder((64, 64), constant=True)
    k = lw.reduce_axis(64)
    y = lw.compute((samples // 100, 64), lambda i, j: lw.sum(x[100 * i, k] * w[k, j], k))
    dag = lw.ComputeDAG([x, w, y])
    (variant,) = Dispatcher(store, TARGET, 2).choose(dag).variants
    assert variant.schedule == Space(dag, TARGET, 2, {"samples": 1 << 14}).realize({}).schedule
    assert variant.schedule != Space(dag, TARGET, 2, {"samples": 128}).realize({}).schedule
