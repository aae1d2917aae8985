"""Jobs outlive their workers, their server and their database."""

import os
import signal
from contextlib import ExitStack

import pytest

from loopwright.records import open_records
from loopwright.service.database import Database
from loopwright.service.fleet import Fleet
from loopwright.service.settings import Limits
from tests.support.postgres import Postgres
from tests.support.service import scripted
from tests.support.service.harness import SCRIPTED, Server, Worker, wait_for
from tests.support.service.samples import perceptron, refusal

pytestmark = pytest.mark.slow

QUICK = {"LOOPWRIGHT_MAX_SILENCE_SECONDS": "3"}
TRIALS = 60


def records_of(database, job):
    with open_records(database) as store:
        return [record.id for record in store.find(origin=f"job:{job}")]


def begun(server, database):
    job = server.submit(trials=TRIALS)
    server.job_when(job, lambda found: found["trials"] >= 3)
    return job, records_of(database, job)


def assert_went_on(server, database, job, before, trials=TRIALS):
    done = server.finished(job)
    assert (done["state"], done["trials"]) == ("succeeded", trials)
    after = records_of(database, job)
    assert after[: len(before)] == before
    assert len(set(after)) == len(after) >= trials


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_another_worker_takes_over_from_a_silent_one(postgres_url, blow):
    with Server(postgres_url, **QUICK) as server, Worker(postgres_url, SCRIPTED, **QUICK) as first:
        job, before = begun(server, postgres_url)
        first.process.send_signal(blow)
        server.job_when(job, lambda found: "no worker" in (found["waiting"] or ""))
        with Worker(postgres_url, SCRIPTED, **QUICK):
            server.job_when(job, lambda found: not found["waiting"])
            first.process.send_signal(signal.SIGCONT)  # it must not count its round again
            assert_went_on(server, postgres_url, job, before)


def test_a_worker_that_lost_its_job_can_stop_while_the_job_goes_on(tmp_path):
    database = tmp_path / "records.db"
    with Server(database, **QUICK) as server, Worker(database, SCRIPTED, **QUICK) as first:
        job = server.submit(seconds=3600)
        server.job_when(job, lambda found: found["trials"])
        with Database(database) as opened, Worker(database, SCRIPTED, **QUICK):
            (stale,) = (w for w in server.await_workers(2) if w["pid"] == first.pid)
            Fleet(opened, Limits()).leave(stale["id"])  # as if it had been taken for dead
            trials = server.job(job)["trials"]
            server.job_when(job, lambda found: found["trials"] > trials + 20)
            assert first.terminate() == 0
            assert server.job(job)["state"] == "running"


def test_a_worker_that_is_asked_to_stop_hands_its_job_on(database):
    never = {"LOOPWRIGHT_MAX_SILENCE_SECONDS": "3600", "LOOPWRIGHT_MAX_ATTEMPTS": "1"}
    with Server(database, **never) as server:
        with Worker(database, SCRIPTED, **never) as first:
            job, before = begun(server, database)
            assert first.terminate() == 0
        assert server.get("/v1/workers")["items"] == []
        with Worker(database, SCRIPTED, **never):
            assert_went_on(server, database, job, before)
        assert len(records_of(database, job)) == TRIALS


def test_a_job_that_keeps_killing_workers_fails_with_the_reason(tmp_path):
    database, settings = tmp_path / "records.db", QUICK | {"LOOPWRIGHT_MAX_ATTEMPTS": "2"}
    with Server(database, **settings) as server:
        job = server.submit(trials=1, seed=scripted.KILLS_WORKER)
        for _ in range(2):
            with Worker(database, SCRIPTED, **settings) as worker:
                assert wait_for(worker.process.poll) == -signal.SIGKILL
        assert "after 2 attempts in a row" in server.finished(job)["error"]
        assert "stopped answering" in server.job(job)["error"]


def test_a_job_goes_on_after_the_database_crashes(postgres):
    with Postgres(durable=True) as own, Server(database := own.new_database()) as server:  # noqa: SIM117
        with Worker(database, SCRIPTED):
            job, before = begun(server, database)
            own.stop("immediate")
            for path in ("/healthz", "/v1/jobs", "/v1/records", "/v1/workloads/a/best"):
                refusal(server.http.get(path), 503)
            assert "loopwright_database_up 0.0" in server.http.get("/metrics").text
            own.start()
            assert_went_on(server, database, job, before)
            assert server.finished(server.submit(trials=1))["state"] == "succeeded"


def test_a_models_kernels_spread_over_the_free_workers(postgres_url):
    with Server(postgres_url) as server, ExitStack() as workers:
        for _ in range(2):
            workers.enter_context(Worker(postgres_url, SCRIPTED))
        upload = server.http.post("/v1/models", content=perceptron().SerializeToString())
        ids = {worker["id"] for worker in server.await_workers(2)}
        job = server.submit(model=upload.json()["id"], seconds=3600)
        server.job_when(job, lambda found: {k["worker"] for k in found["kernels"]} == ids)
        server.job_when(job, lambda found: all(k["trials"] for k in found["kernels"]))


def test_serve_replaces_its_worker_and_resumes_after_being_killed(tmp_path):
    database = tmp_path / "records.db"
    workload = {"op": "matmul", "m": 96, "n": 80, "k": 64}

    def grows(server):
        before = records_of(database, job)
        wait_for(lambda: len(records_of(database, job)) > len(before))
        assert records_of(database, job)[: len(before)] == before
        return server.await_workers(1)[0]["pid"]

    with Server(database, workers=1) as server:
        job = server.submit(workload=workload, seconds=3600, threads=1)
        os.kill(first := grows(server), signal.SIGKILL)
        wait_for(lambda: server.await_workers(1)[0]["pid"] != first)
        grows(server)
        server.kill()
    with Server(database) as server:
        server.await_workers(0)  # the worker does not outlive its server
    with Server(database, workers=1) as server:
        grows(server)
        with server.http.stream("GET", f"/v1/jobs/{job}/events") as events:
            assert server.terminate() == 0
            assert events.read().startswith(b"data: ")
