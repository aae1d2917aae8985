"""One contract for jobs on both databases, with a real worker and a scripted tuner."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from loopwright.target import host_target
from tests.support.service import scripted
from tests.support.service.harness import SCRIPTED, Server, Worker
from tests.support.service.samples import doubling, refusal

FOREIGN = "cpu:cortex-a72" if host_target().name != "cpu:cortex-a72" else "cpu:haswell"


@pytest.fixture(scope="module", params=["sqlite", pytest.param("pg", marks=pytest.mark.slow)])
def fleet(request, tmp_path_factory):
    records = tmp_path_factory.mktemp("jobs") / "records.db"
    if request.param == "pg":
        records = request.getfixturevalue("postgres").new_database()
    with Worker(records, SCRIPTED, LOOPWRIGHT_MAX_ATTEMPTS="2"), Server(records) as server:
        server.await_workers(1)
        yield server


def running(server, **request):
    job = server.submit(seconds=3600, **request)
    server.job_when(job, lambda found: found["trials"])
    return job


def cancel(server, job):
    return server.http.post(f"/v1/jobs/{job}/cancel").json()


def test_a_job_streams_its_progress_and_leaves_a_best(fleet):
    dag = doubling(5)
    blocker = running(fleet)
    job = fleet.submit(dag=json.loads(dag.to_json()), trials=12, dims={"m": [2, 9]}, threads=3)
    seen = []
    with fleet.http.stream("GET", f"/v1/jobs/{job}/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        for line in response.iter_lines():
            if line.startswith("data: "):
                seen.append(json.loads(line[6:]))
                cancel(fleet, blocker)
    assert "free worker" in seen[0]["waiting"]
    assert (seen[0]["state"], seen[-1]["state"]) == ("queued", "succeeded")
    assert [event["trials"] for event in seen] == sorted(event["trials"] for event in seen)
    assert seen[-1] == fleet.job(job)
    assert seen[-1]["trials"] == seen[-1]["kernels"][0]["trials"] == 12
    assert seen[-1]["curve"][-1]["speedup"] > seen[-1]["curve"][0]["speedup"]
    assert fleet.get("/v1/records/origins")["origins"][f"job:{job}"] == 24
    best = fleet.get(f"/v1/workloads/{dag.workload_key}/best")
    assert (best["dims"], best["threads"]) == ({"m": 9}, 3)


def test_a_job_for_another_target_waits_and_says_so(fleet):
    foreign = fleet.submit(target=FOREIGN, trials=1, priority=100)
    assert fleet.finished(fleet.submit(seconds=0.2))["state"] == "succeeded"
    job = fleet.job(foreign)
    assert job["state"] == "queued"
    assert f"no worker for {FOREIGN}" in job["waiting"]
    assert cancel(fleet, foreign)["state"] == "cancelled"


def test_higher_priority_goes_first_and_equals_in_order(fleet):
    blocker = running(fleet)
    jobs = [fleet.submit(trials=1, priority=priority) for priority in (-5, 0, 7, 0)]
    cancel(fleet, blocker)
    order = sorted(range(4), key=lambda place: fleet.finished(jobs[place])["started"])
    assert order == [2, 1, 3, 0]


def test_an_idempotency_key_stands_for_one_job(fleet):
    def submit(trials):
        request = {"workload": {"op": "matmul", "m": 3, "n": 3, "k": 3}, "trials": trials}
        return fleet.http.post("/v1/jobs", json=request, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(4) as pool:
        (job,) = {response.json()["id"] for response in pool.map(submit, [1] * 4)}
    assert fleet.finished(job)["trials"] == 1
    assert submit(1).json()["id"] == job
    assert job in refusal(submit(2), 409)


@pytest.mark.parametrize("seed", [0, pytest.param(scripted.IGNORES_STOP, marks=pytest.mark.slow)])
def test_cancelling_frees_the_worker_and_is_final(fleet, seed):
    job = running(fleet, seed=seed)
    cancelled = cancel(fleet, job)
    assert cancelled["state"] == "cancelled"
    after = fleet.finished(fleet.submit(trials=1))
    assert fleet.job(job) == cancelled == cancel(fleet, job)
    assert cancel(fleet, after["id"])["state"] == "succeeded"


def test_cancelling_stops_the_round_that_is_under_way(fleet):
    job = running(fleet, seed=scripted.AWAITS_STOP)

    def records():
        return fleet.http.get("/v1/records", params={"origin": f"job:{job}"}).text.splitlines()

    assert records() == []
    cancel(fleet, job)
    assert fleet.finished(fleet.submit(trials=1))["state"] == "succeeded"  # on the one worker
    assert len(records()) == 1


@pytest.mark.parametrize(
    ("seed", "told"),
    [
        (scripted.IS_REFUSED, "every trial failed"),
        (scripted.MEETS_BUG, "a bug in Loopwright: ZeroDivisionError"),
        (scripted.CRASHES, "2 attempts in a row; in the last, the tuning process"),
    ],
)
def test_a_job_that_cannot_be_tuned_fails_with_the_cause(fleet, seed, told):
    job = fleet.finished(fleet.submit(trials=5, seed=seed))
    assert job["state"] == "failed"
    assert told in job["error"]
    assert fleet.finished(fleet.submit(trials=1))["state"] == "succeeded"


def test_pages_cover_every_job_once_and_metrics_count_them(fleet):
    made = [cancel(fleet, fleet.submit(target=FOREIGN))["id"] for _ in range(3)]
    listed, cursor = [], {}
    while cursor is not None:
        page = fleet.get("/v1/jobs", state="cancelled", limit=2, **cursor)
        listed += [job["id"] for job in page["items"]]
        cursor = page["next"] and {"cursor": page["next"]}
    assert listed[:3] == made[::-1]
    assert len(set(listed)) == len(listed)
    families = text_string_to_metric_families(fleet.http.get("/metrics").text)
    values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert values["loopwright_jobs", "cancelled"] == len(listed)
    assert values["loopwright_request_seconds_count", "/v1/jobs", "202"] >= 3
    assert sum(v for name, v in values.items() if name[0] == "loopwright_workers") == 1
