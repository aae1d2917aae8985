"""Workloads, `best`, and moving records in and out."""

import codecs
import json

import loopwright as lw
from loopwright.target import host_target
from loopwright.tools.workloads import named_workload
from tests.support.service.samples import doubling, lines, record, refusal


def store(server, *records, **params):
    response = server.http.post("/v1/records", content=lines(*records), params=params)
    assert response.status_code == 200, response.text
    return response.json()


def test_best_follows_the_target_threads_and_sizes(server):
    dag = doubling(3)
    store(
        server,
        record(dag, 1, m=4),
        record(dag, 9, m=64),
        record(dag, 7, m=64, threads=2),
        record(dag, 0.1, m=64, target="cpu:icelake-client"),
    )
    path = f"/v1/workloads/{dag.workload_key}/best"

    def milliseconds(**params):
        return round(server.get(path, **params)["latency_seconds"] * 1000, 6)

    assert (milliseconds(), milliseconds(threads=1), milliseconds(target="cpu")) == (7, 9, 7)
    assert milliseconds(dims="m=4") == milliseconds(dims='{"m": 4}') == 1
    assert milliseconds(target="cpu:icelake-client") == 0.1
    best = server.get(path)
    assert (best["target"], best["borrowed"]) == (host_target().name, False)
    assert lw.Schedule.from_json(dag, best["schedule"]) == lw.Schedule(dag)
    assert "cortex-a72" in refusal(server.http.get(path + "?target=cpu:cortex-a72"), 404)
    assert "m=5" in refusal(server.http.get(path + "?dims=m=5"), 404)
    assert "'n'" in refusal(server.http.get(path + "?dims=n=5"), 422)
    assert "threads" in refusal(server.http.get(path + "?threads=0"), 422)
    assert "did you mean 'threads'" in refusal(server.http.get(path + "?thread=1"), 422)
    assert "m=16,n=3" in refusal(server.http.get(path + "?dims=5"), 422)


def test_best_explains_itself_and_a_bad_import_can_be_undone(server):
    dag = doubling(7)
    plain = lw.Schedule(dag)
    timed = [(plain.split("y", "j", n), ms) for n, ms in [(2, 5), (3, 6), (4, 3.5), (4, 3), (5, 4)]]
    store(server, *(record(dag, ms, schedule=schedule, m=1) for schedule, ms in timed))
    origin = store(server, record(dag, 0.001, m=1))["origin"]
    path = f"/v1/workloads/{dag.workload_key}/best"
    assert server.get(path)["latency_seconds"] == 1e-6
    assert server.http.delete("/v1/records", params={"origin": origin}).json() == {"deleted": 1}
    best = server.get(path, explain=True)
    assert best["loop_nest"] == str(timed[3][0])
    assert [step["latency_seconds"] for step in best["history"]] == [0.005, 0.003]


def test_the_nearest_schedule_is_given_only_on_request_and_marked(server):
    near, wanted = (named_workload("matmul", {"m": m, "n": 64, "k": 64}) for m in (64, 96))
    (schedule,) = lw.sample_schedules(near, 1)
    store(server, record(near, 1, schedule=schedule))
    server.submit(dag=json.loads(wanted.to_json()))
    path = f"/v1/workloads/{wanted.workload_key}/best"
    refusal(server.http.get(path), 404)
    best = server.get(path, nearest=True, threads=1)
    assert (best["borrowed"], best["latency_seconds"]) == (True, None)
    assert best["borrowed_from"]["workload_key"] == near.workload_key
    assert str(lw.Schedule.from_json(wanted, best["schedule"])) == best["loop_nest"]


def test_a_workload_comes_with_its_access_analysis(server):
    dag = named_workload("dense", {"m": "rows", "n": 8, "k": 4, "activation": "relu"})
    server.submit(dag=json.loads(dag.to_json()))
    workload = server.get(f"/v1/workloads/{dag.workload_key}")
    assert lw.ComputeDAG.from_json(workload["dag"]).workload_key == dag.workload_key
    access = {tensor["name"]: tensor for tensor in workload["access"]}
    assert [name for name in access if access[name]["needs_multi_level_tiling"]] == ["product"]
    assert [name for name in access if access[name]["is_output"]] == ["y"]
    assert (access["w"]["kind"], access["w"]["read_by"]) == ("constant", ["product"])
    assert access["y"]["read_from"] == {"product": [["i", "j"]], "bias": [["j"]]}
    listed = server.get("/v1/workloads")["items"]
    assert dag.workload_key in [item["workload_key"] for item in listed]


def test_an_import_is_whole_or_nothing_and_lines_never_change(server):
    dag = doubling(11, name="é")
    good = lines(record(dag, 1, m=1), record(dag, 2, m=1))
    export = f"/v1/records?workload_key={dag.workload_key}"
    assert "line 3" in refusal(server.http.post("/v1/records", content=good + b"{oops\n"), 422)
    assert server.http.get(export).content == b""
    untidy = codecs.BOM_UTF8 + (good + b"\n" + good).replace(b"\n", b"\r\n")
    imported = server.http.post("/v1/records", content=untidy).json()
    assert (imported["added"], imported["duplicates"]) == (2, 2)
    assert server.http.get(export).content == good
