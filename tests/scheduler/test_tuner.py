"""The search's decisions, on a simulated machine."""

import functools
import math
import statistics

import numpy as np
import pytest

import loopwright as lw
from loopwright.errors import InternalError
from loopwright.options import Options
from loopwright.records import Record, open_records
from loopwright.scheduler.cost_model import features
from loopwright.scheduler.dispatch import Dispatcher
from loopwright.scheduler.measure.measurer import Failure
from loopwright.scheduler.rules.space import Space
from loopwright.system.timing_lock import machine_lock
from tests.support.simulation import TARGET, Simulation, borrowed_from, scattered, tuner_for
from tests.support.workloads import convolution, dense, elementwise

DAG = dense(96, 128, 160)
CRASH = Failure("bug", "its process died (Segmentation fault)")


@pytest.fixture
def store():
    with open_records(False) as opened:
        yield opened


def best_of(store, dag=DAG):
    return store.best(dag.workload_key, TARGET.name)


def record(schedule, seconds=None, status="confirmed", **more):
    return Record.of(
        schedule, target=TARGET.name, threads=2, latency_seconds=seconds, status=status, **more
    )


def test_the_fastest_schedule_tried_is_stored_though_the_machine_drifts(store):
    machine = Simulation(noise=0.02)

    def drift(result):
        machine.slowness = 1 + result.trials % 16 / 16

    result = tuner_for([DAG], store, machine).run(trials=60, progress=drift)
    assert (result.trials, result.stopped) == (60, "trials")
    assert len(set(machine.compiled)) == 60
    best = best_of(store)
    assert best.status == "confirmed"
    assert best.replay() == result.schedule
    assert scattered(result.schedule) <= 1.015 * min(map(scattered, machine.compiled))
    assert result.schedule in machine.checked
    assert len(machine.checked) < 20


def test_one_seed_gives_one_search():
    def tried(seed):
        with open_records(False) as store:
            tuner_for([DAG], store, machine := Simulation(), seed=seed).run(trials=40)
        return machine.compiled

    assert tried(1) == tried(1) != tried(2)


def test_resuming_starts_from_the_best_and_repeats_nothing(store):
    space = Space(DAG, TARGET, 2, {})
    known = list(dict.fromkeys([space.realize({}).schedule, *lw.sample_schedules(DAG, 9)]))[:4]
    times = dict(zip(known, (3e-3, 1e-3, 2e-3), strict=False))
    store.add([record(s, seconds) for s, seconds in times.items()])
    store.add([record(known[3], error="it crashed")])
    machine = Simulation(lambda schedule, sizes: times.get(schedule, 5e-3))
    result = tuner_for([DAG], store, machine).run(trials=30)
    assert result.kernels[0].first_seconds == pytest.approx(1e-3)
    new = [r.replay() for r in list(store.find())[4:]]
    assert len(new) == result.trials == 30
    assert not set(new) & set(known)
    assert best_of(store).replay() == known[1]


def test_a_best_from_a_faster_day_is_still_replaced(store):
    old = lw.Schedule(DAG)
    store.add([record(old, 1e-5)])
    machine = Simulation(lambda schedule, sizes: 9e-3 if schedule == old else 1e-3)
    tuner_for([DAG], store, machine).run(trials=5)
    assert best_of(store).replay() != old
    assert best_of(store).latency_seconds == pytest.approx(1e-3)


def test_a_stored_best_that_fails_its_check_is_replaced(store, caplog):
    old = lw.Schedule(DAG)
    store.add([record(old, 1e-5)])
    machine = Simulation(faults=lambda step, schedule: CRASH if schedule == old else None)
    tuner_for([DAG], store, machine).run(trials=5)
    assert best_of(store).replay() != old
    assert "Segmentation fault" in caplog.text


def test_a_fast_but_wrong_schedule_never_becomes_the_best(store):
    cheat = lw.Schedule(DAG)
    machine = Simulation(
        lambda schedule, sizes: 1e-6 if schedule == cheat else 1e-3,
        lambda step, schedule: (
            Failure("bug", "wrong") if (step, schedule) == ("check", cheat) else None
        ),
    )
    result = tuner_for([DAG], store, machine, initial=[cheat]).run(trials=10)
    assert result.failures == ("y: wrong",)
    assert [r.status for r in store.find() if r.replay() == cheat] == ["failed"]
    assert cheat not in (result.schedule, best_of(store).replay())


@pytest.mark.parametrize("when", ["compile", "run", "check"])
def test_when_every_trial_fails_the_cause_is_raised(store, when):
    machine = Simulation(faults=lambda step, schedule: CRASH if step == when else None)
    with pytest.raises(InternalError, match="Segmentation fault"):
        tuner_for([DAG], store, machine).run(trials=1000)
    assert len(machine.compiled) < 50


def test_a_task_without_a_candidate_leaves_the_other_tuned(store):
    broken = dense(200, 200, 200)
    machine = Simulation(faults=lambda step, schedule: CRASH if schedule.dag is broken else None)
    failed, tuned = tuner_for([broken, DAG], store, machine).run(trials=40).kernels
    assert "Segmentation fault" in failed.error
    assert tuned.trials >= 16
    assert best_of(store).status == "confirmed"


def test_a_budget_below_the_number_of_tasks_goes_to_the_largest(store):
    dags = [dense(8, 8, 8), DAG, dense(16, 16, 16)]
    result = tuner_for(dags, store).run(trials=1)
    assert [kernel.trials for kernel in result.kernels] == [0, 1, 0]
    choose = Dispatcher(store, TARGET, 2).choose
    assert [choose(dag).source for dag in dags] == ["default", "tuned", "default"]


def test_trials_go_where_the_time_is(store):
    light = dense(64, 64, 64)
    machine = Simulation(lambda s, sizes: scattered(s) / (50 if s.dag is light else 1))
    minor, major = tuner_for([light, DAG], store, machine).run(trials=100).kernels
    assert major.trials > 4 * minor.trials > 0


def test_the_search_ends_when_nothing_improves(store):
    result = tuner_for([DAG], store, Simulation(lambda schedule, sizes: 1e-3)).run(seconds=600)
    assert result.stopped == "converged"


def test_ctrl_c_keeps_what_was_measured_and_its_best(store):
    store.add([record(lw.Schedule(DAG), 9e-3)])
    timed, interrupted = set(), []

    def interrupt_once(step, schedule):
        if step == "compile" and len(timed) > 12 and not interrupted:
            interrupted.append(schedule)
            raise KeyboardInterrupt
        if step == "run":
            timed.add(schedule)

    machine = Simulation(lambda s, sizes: scattered(s) if s.steps else 9e-3, interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        tuner_for([DAG], store, machine).run(trials=100)
    assert {r.replay() for r in store.find()} == timed
    assert best_of(store).replay() == min(timed - {lw.Schedule(DAG)}, key=scattered)


def test_a_crash_in_a_batch_costs_only_the_candidate_that_caused_it(store):
    cursed = lw.sample_schedules(DAG, 6)[-1]
    machine = Simulation(faults=lambda step, s: CRASH if (step, s) == ("run", cursed) else None)
    initial = lw.sample_schedules(DAG, 6)
    assert tuner_for([DAG], store, machine, initial=initial).run(trials=9).trials == 9
    assert [r.replay() for r in store.find() if r.status == "failed"] == [cursed]
    assert len({r.replay() for r in store.find()}) == 9


def test_rounds_can_be_cancelled_and_taken_over(store):
    first, second = Simulation(), Simulation()
    tuner = tuner_for([DAG], store, first)
    assert tuner.run(seconds=600, should_stop=lambda: True).stopped == "cancelled"
    assert tuner.run(trials=10, among=[0]).trials == 10
    assert tuner_for([DAG], store, second).run(trials=10).trials == 10
    assert tuner.run(trials=10).trials == 10
    assert len({r.replay() for r in store.find()}) == 30


def test_one_run_serves_sizes_that_want_different_schedules(store):
    dag = dense(lw.dim("m"), 128, 160)
    machine = Simulation()
    result = tuner_for([dag], store, machine, dims=[{"m": 1}, {"m": 128}]).run(trials=40)
    assert len(set(machine.compiled)) == 40
    variants = Dispatcher(store, TARGET, 2).choose(dag).variants
    assert [variant.schedule for variant in variants] == [k.schedule for k in result.kernels]
    for kernel in result.kernels:
        sizes = (kernel.dims["m"],)
        fastest = min(scattered(schedule, sizes) for schedule in machine.compiled)
        assert scattered(kernel.schedule, sizes) <= 1.02 * fastest


def test_a_tiny_space_is_exhausted(store):
    result = tuner_for([elementwise((1,), lambda x: x + 1.0)], store).run(trials=1000)
    assert result.exhausted
    assert result.trials < 20
    assert "exhausted" in str(result)


def test_winograd_can_be_switched_off(store):
    dag = convolution(16, 32, 32)
    machine = Simulation(lambda s, sizes: scattered(s) / (10 if s.uses_winograd else 1))
    assert tuner_for([dag], store, machine).run(trials=30).schedule.uses_winograd
    machine.compiled.clear()
    result = tuner_for([dag], store, machine, options=Options(winograd=False)).run(trials=30)
    assert not any(schedule.uses_winograd for schedule in machine.compiled)
    assert Dispatcher(store, TARGET, 2).choose(dag).variants[0].schedule.uses_winograd
    chosen = (
        Dispatcher(store, TARGET, 2)
        .choose(dag, options=Options(winograd=False))
        .variants[0]
        .schedule
    )
    assert chosen == result.schedule


def test_a_similar_workloads_best_is_among_the_first_trials(store):
    theirs = lw.sample_schedules(dense(128, 128, 192), 1, seed=3, target=TARGET, threads=2)[0]
    store.add([record(theirs, 1e-3)])
    tuner_for([DAG], store, machine := Simulation()).run(trials=4)
    assert borrowed_from(theirs, DAG) in machine.compiled


def test_a_long_wait_for_the_machine_is_reported(store, caplog, monkeypatch):
    monkeypatch.setattr("loopwright.scheduler.tuner._LONG_WAIT_SECONDS", 0)
    with machine_lock():
        result = tuner_for([DAG], store).run(seconds=600, should_stop=lambda: bool(caplog.text))
    assert result.trials == 0
    assert "another process is timing" in caplog.text
    assert "another process is timing" in str(result)


@pytest.mark.slow
def test_the_model_steers_the_search_to_faster_candidates():
    def typical(strategy, seed):
        """The log of a mid-search candidate's time, where that is linear in the features."""
        weights = np.random.default_rng(seed).standard_normal(features.WIDTH) / 20

        @functools.cache
        def exponent(schedule):
            return np.log1p(features.extract(schedule, {}, TARGET, 2)) @ weights

        machine = Simulation(lambda schedule, sizes: 1e-3 * math.exp(exponent(schedule)))
        with open_records(False) as store:
            tuner_for([DAG], store, machine, strategy=strategy, pretrained=False).run(trials=120)
        return statistics.median(map(exponent, machine.compiled[40:90]))

    full, no_model, random = (
        [typical(strategy, seed) for seed in range(4)]
        for strategy in ("full", "no_model", "random")
    )
    assert sum(full) < sum(no_model) < sum(random)
