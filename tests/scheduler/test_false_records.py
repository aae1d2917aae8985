"""A record is only a claim: the tuner times it, and its own records never lean on it."""

import dataclasses
import sqlite3
from contextlib import closing

import pytest

import loopwright as lw
from loopwright.records import Record, open_records
from loopwright.scheduler.dispatch import Dispatcher
from loopwright.scheduler.measure.measurer import Failure
from loopwright.scheduler.rules.space import Space
from tests.support.records import file_of
from tests.support.simulation import TARGET, Simulation, scattered, tuner_for
from tests.support.workloads import dense

DAG = dense(96, 128, 160)
PLAIN = lw.Schedule(DAG)
DEFAULT = Space(DAG, TARGET, 2, {}).realize({}).schedule


def truth(schedule, sizes=()):
    return scattered(schedule, sizes) if schedule.steps else 9e-3


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    where = tmp_path / "records.db" if request.param == "sqlite" else False
    with open_records(where, create=True) as opened:
        yield opened


def claim(schedule, seconds, status="confirmed", **more):
    return Record.of(
        schedule, target=TARGET.name, threads=2, latency_seconds=seconds, status=status, **more
    )


def tune(store, trials=6, seconds=truth, **options):
    return tuner_for([DAG], store, Simulation(seconds), **options).run(trials=trials)


def best_of(store, dag=DAG):
    return store.best(dag.workload_key, TARGET.name)


def assert_honest(records):
    records = list(records)
    assert records
    for record in records:
        assert record.drift == pytest.approx(1)
        assert record.cost == pytest.approx(truth(record.replay(), record.sizes))


@pytest.mark.parametrize("status", ["confirmed", "checked", "measured"])
@pytest.mark.parametrize("seconds", [1e-15, 1e-9, 7e-3, 12e-3, 1e9])
def test_no_record_of_ours_takes_its_scale_from_a_claim(store, seconds, status):
    store.add([claim(PLAIN, seconds, status)], "a stranger")
    result = tune(store, trials=3)
    assert_honest(store.find(origin="local"))
    assert best_of(store).replay() == result.schedule != PLAIN
    assert result.latency_seconds == pytest.approx(truth(result.schedule))
    store.delete(origin="a stranger")
    assert best_of(store).replay() == result.schedule


@pytest.mark.parametrize(("seconds", "drift"), [(1e-6, 1), (3e-3, 3), (9e-3, 1e9), (10, 1)])
def test_a_false_time_for_the_fastest_schedule_is_corrected(store, seconds, drift):
    store.add([claim(PLAIN, seconds, drift=drift)], "a stranger")
    tune(store, trials=2, seconds=lambda schedule, sizes: 2e-2 if schedule.steps else 9e-3)
    assert (best_of(store).replay(), best_of(store).cost) == (PLAIN, pytest.approx(9e-3))


def test_an_honest_best_comes_back_from_under_many_claims(store):
    first = tune(store)
    liars = [PLAIN.split("y", "j", factor) for factor in range(2, 7)]
    slow = lambda schedule, sizes: 9e-3 if schedule in liars else truth(schedule)  # noqa: E731
    store.add(claims := [claim(liar, 1e-6) for liar in liars], "a stranger")
    assert best_of(store) in claims
    tune(store, trials=1, seconds=slow)
    assert best_of(store).cost <= first.latency_seconds * 1.001
    assert_honest(store.bests())


def test_a_checked_best_comes_back_from_under_a_confirmed_claim(store):
    fast = PLAIN.split("y", "j", 2)
    store.add([claim(fast, 1e-4, "checked"), claim(PLAIN, 1e-6)])
    tune(store, trials=1, seconds=lambda s, sizes: 1e-4 if s == fast else truth(s))
    assert best_of(store).replay() == fast


def test_a_refutation_travels_with_an_export_in_any_order(store):
    store.add([false := claim(PLAIN, 1e-15)], "a stranger")
    tune(store)
    everything = list(store.find())
    assert false in everything
    for order in (everything, everything[::-1]):
        with open_records(False) as copy:
            copy.import_lines(file_of(*order))
            assert copy.bests() == store.bests()


def test_a_best_that_gives_a_wrong_result_is_dropped_at_every_size(store):
    dag = dense(lw.dim("m"), 128, 160)
    wrong, dims = lw.Schedule(dag), [{"m": 1}, {"m": 64}]
    store.add([claim(wrong, 1e-4, dims=sizes) for sizes in dims])
    machine = Simulation(
        faults=lambda step, s: Failure("bug", "wrong") if (step, s) == ("check", wrong) else None
    )
    tuner_for([dag], store, machine, dims=dims).run(trials=2)
    assert len(store.bests()) == 2
    assert_honest(store.bests())
    assert wrong not in [v.schedule for v in Dispatcher(store, TARGET, 2).choose(dag).variants]


@pytest.mark.parametrize(
    "false", [claim(DEFAULT, None, error="no"), claim(DEFAULT, 0.5, "measured")]
)
def test_a_claim_cannot_keep_the_default_out(store, false):
    store.add([false], "a stranger")
    tune(store, seconds=lambda schedule, sizes: 1e-3 if schedule == DEFAULT else 5e-3)
    assert best_of(store).replay() == DEFAULT


def test_a_kernel_that_seems_to_take_no_time_is_timed_too(store):
    other = dense(200, 200, 200)
    store.add([claim(PLAIN, 1e-9)], "a stranger")
    tuner_for([other, DAG], store, Simulation(truth)).run(trials=1)
    assert_honest([best_of(store)])


def test_a_claim_that_arrives_between_rounds_is_timed(store):
    tuner = tuner_for([DAG], store, Simulation(truth))
    tuner.run(trials=3)
    store.add([claim(PLAIN, 1e-9)], "a stranger")
    result = tuner.run(trials=3)
    assert_honest(store.find(origin="local"))
    assert best_of(store).replay() == result.schedule


def test_a_faster_schedule_wins_on_a_slower_day(store):
    store.add([claim(PLAIN, 1.0e-3), claim(PLAIN.split("y", "j", 2), 1.1e-3)])
    result = tune(store, seconds=lambda s, sizes: 1.2e-3 if s == DEFAULT else 1.4e-3)
    assert best_of(store).replay() == result.schedule == DEFAULT


def test_a_failure_on_another_machine_does_not_rule_a_schedule_out(store):
    fast = PLAIN.split("y", "j", 2)
    store.add([dataclasses.replace(claim(fast, None, error="no"), machine="elsewhere")])
    tune(store, seconds=lambda s, sizes: 1e-4 if s == fast else truth(s), initial=[fast])
    assert best_of(store).replay() == fast


@pytest.mark.parametrize("drift", [7e7, 3.0, 1e-7])
def test_a_database_that_a_false_claim_spoiled_recovers(tmp_path, drift):
    spoiled = lw.sample_schedules(DAG, 6, target=TARGET, threads=2)
    statuses = ["confirmed", "confirmed", "checked", "checked", "measured", "measured"]
    with open_records(file := tmp_path / "records.db", create=True) as store:
        store.add(
            claim(s, truth(s), st, drift=drift) for s, st in zip(spoiled, statuses, strict=True)
        )
    with closing(sqlite3.connect(file)) as connection, connection:  # as version 0.1.0 stored them
        connection.execute("UPDATE lw_records SET cost = latency_seconds / drift")
        connection.execute(
            "UPDATE lw_bests SET cost = (SELECT cost FROM lw_records r WHERE r.id = lw_bests.id)"
        )
    fast = PLAIN.split("y", "j", 2)
    with open_records(file) as store:
        tune(
            store, 2, lambda s, sizes: 9e-4 if s == fast else truth(s), initial=[fast], origin="now"
        )
        assert (best_of(store).replay(), best_of(store).cost) == (fast, pytest.approx(9e-4))
        assert [r.drift for r in store.find(origin="now")] == pytest.approx(
            [1] * store.count(origin="now")
        )
