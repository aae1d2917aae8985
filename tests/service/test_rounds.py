"""The rules of rounds, played by hand on both databases, and the tables that it is kept in."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from loopwright.service import tables
from loopwright.service.database import Database
from loopwright.service.fleet import Fleet
from loopwright.service.jobs import Jobs
from loopwright.service.rounds import Idle, Rounds
from loopwright.service.schemas import JobRequest
from loopwright.service.settings import Limits

TARGET = "cpu:haswell"


class Table:
    def __init__(self, database):
        self.database = database
        limits = Limits(attempts=2, silence_seconds=600)
        self.jobs, self.rounds = Jobs(database, limits), Rounds(database, limits)
        self.fleet = Fleet(database, limits)

    def join(self, worker):
        facts = {"machine": "m", "pid": 1, "target": TARGET, "threads": 1, "version": "0"}
        self.fleet.beat({"id": worker, **facts})

    def submit(self, flops, preparation=None, **budget):
        timing = {"dims": {}, "scenarios": [[0, 1]], "weight": 1}
        kernels = [
            {"workload_key": f"k{i}", "name": "k\0\ud800", "timings": [timing | {"flops": n}]}
            for i, n in enumerate(flops)
        ]
        spec = {"title": "t", "target": TARGET, "dims": [{}], "kernels": kernels, "tuning": {}}
        spec |= {"threads": None, "defaulted_dims": {}, "options": {}, "preparation": preparation}
        self.job = self.jobs.submit(JobRequest(dag={}, **budget), spec, None)

    def begin(self, lane, worker):
        return self.rounds.begin(f"{self.job}-{lane}", worker, 1)

    def report(self, leased, trials=1, is_last=True, settled=False):
        kernel = {"trials": 1, "timings": [(2.0, 1.0)], "settled": settled, "error": None}
        kernels = [kernel | {"place": place} for place in leased.trials_before]
        progress = {"seconds": leased.seconds, "trials": trials, "kernels": kernels}
        self.rounds.report(leased, progress, is_last=is_last)

    @property
    def view(self):
        return self.jobs.get(self.job)


@pytest.fixture
def table(database):
    with Database(database) as opened:
        yield Table(opened)


def test_the_migrations_make_the_tables_that_the_code_uses(table):
    def ours(name, kind, parents):
        return kind != "table" or name in tables.metadata.tables

    with table.database.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"include_name": ours})
        assert compare_metadata(context, tables.metadata) == []


def test_free_workers_split_the_kernels_and_the_budget(table):
    table.join("a"), table.join("b")
    table.submit([6, 3, 2, 1], seconds=16, trials=9)
    a, b = table.begin(0, "a"), table.begin(1, "b")
    assert (set(a.trials_before), set(b.trials_before)) == ({0}, {1, 2, 3})
    assert (a.seconds + b.seconds, a.trials + b.trials) == (16, 9)
    assert [kernel.worker for kernel in table.view.kernels] == ["a", "b", "b", "b"]
    table.report(a, a.trials)
    assert table.begin(0, "a") is Idle.LEAVE
    assert table.view.state == "running"
    table.report(b, b.trials)
    assert table.begin(1, "b") is Idle.LEAVE
    assert (table.view.state, table.view.trials, table.view.seconds) == ("succeeded", 9, 16)


def test_a_worker_that_comes_late_gets_a_share_of_the_next_round(table):
    table.submit([1, 1], seconds=100)
    alone = table.begin(0, "a")
    assert len(alone.trials_before) == 2
    assert table.begin(1, "b") is Idle.WAIT
    table.report(alone)
    a, b = table.begin(0, "a"), table.begin(1, "b")
    assert sorted([*a.trials_before, *b.trials_before]) == [0, 1]
    table.report(a, settled=True), table.report(b, settled=True)
    assert table.begin(0, "a") is Idle.LEAVE
    assert table.view.state == "succeeded"


def test_a_job_that_measured_nothing_gets_overtime_and_then_fails(table):
    table.submit([1], seconds=2)
    granted = []
    while (leased := table.begin(0, "a")) is not Idle.LEAVE:
        granted.append(leased.trials)
        nothing = {"seconds": leased.seconds, "trials": 0, "kernels": []}
        table.rounds.report(leased, nothing, is_last=True)
    assert (granted[0], set(granted[1:])) == (None, {1})
    assert (table.view.state, table.view.seconds) == ("failed", pytest.approx(62))
    assert "no trial finished" in table.view.error


def test_repeated_and_stale_reports_count_once(table):
    table.submit([1], trials=10)
    old = table.begin(0, "a")
    for _ in range(2):
        table.report(old, 3, is_last=False)
        assert table.rounds.abandon(old.lane, "a", "it died")
    new = table.begin(0, "b")
    assert (new.trials, table.rounds.is_current(old)) == (7, False)
    table.report(old, 10)
    for _ in range(2):
        table.report(new, 2)
    assert table.view.trials == 5
    # The whole round in between has wiped out the first death.
    assert table.rounds.abandon(table.begin(0, "b").lane, "b", "it died")
    assert not table.rounds.abandon(table.begin(0, "c").lane, "c", "it died too")
    assert table.view.state == "failed"
    assert table.view.error.endswith("it died too")


def test_one_lane_prepares_a_job_while_the_others_wait(table):
    table.submit([1, 1], seconds=8, preparation={"samples": ["s"]})
    first = table.begin(0, "a")
    assert (first.preparation, table.begin(1, "b")) == ({"samples": ["s"]}, Idle.WAIT)
    table.rounds.abandon(first.lane, "a", "it died")
    second = table.begin(1, "b")
    timings = [{"dims": {}, "scenarios": [[0, 1]], "weight": 1, "flops": 1}]
    prepared = {"dims": [{}], "defaulted_dims": {}, "plan": "p", "seconds": 20.0, "tasks": []}
    prepared["kernels"] = [{"workload_key": "narrow", "name": "n", "timings": timings}]
    table.rounds.adopt(first, prepared)  # too late
    assert table.view.preparing
    table.rounds.adopt(second, prepared)
    job = table.view
    assert (job.preparing, job.plan, job.workload_keys) == (False, "p", ["narrow"])
    tuning = table.begin(1, "b")
    assert (tuning.preparation, tuning.seconds) == (None, 2)
