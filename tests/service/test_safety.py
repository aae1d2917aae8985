"""Tokens, other sites' pages, and the limits, on real servers."""

import json

import pytest

import loopwright as lw
from loopwright.service import serve
from loopwright.service import server as server_module
from tests.support.service.harness import Server
from tests.support.service.samples import doubling, lines, record, refusal, zipped

MATMUL = {"op": "matmul", "m": 8, "n": 8, "k": 8}
WRITE, READ = {"Authorization": "Bearer write-it"}, {"Authorization": "Bearer read-it"}


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    settings = {
        "LOOPWRIGHT_TOKEN": "write-it",
        "LOOPWRIGHT_READ_TOKEN": "read-it",
        "LOOPWRIGHT_MAX_UPLOAD_BYTES": "5000",
        "LOOPWRIGHT_MAX_JSON_BYTES": "3000",
        "LOOPWRIGHT_MAX_DAG_NODES": "5",
        "LOOPWRIGHT_MAX_QUEUED_JOBS": "2",
    }
    with Server(tmp_path_factory.mktemp("strict") / "records.db", **settings) as running:
        yield running


def test_listening_beyond_loopback_needs_a_token(tmp_path, monkeypatch):
    monkeypatch.setattr(server_module, "_listen", lambda *_: pytest.fail("it went on to listen"))
    with pytest.raises(lw.InputError, match="LOOPWRIGHT_TOKEN"):
        serve(tmp_path / "records.db", host="0.0.0.0")
    assert not list(tmp_path.iterdir())


def test_a_port_in_use_and_a_bad_limit_are_named(server, tmp_path, monkeypatch):
    with pytest.raises(lw.ResourceError, match=f"port {server.port}"):
        serve(tmp_path / "records.db", port=server.port)
    with pytest.raises(lw.InputError, match="needs the database itself"):
        serve(server.url, port=0)
    monkeypatch.setenv("LOOPWRIGHT_MAX_DAG_NODES", "many")
    with pytest.raises(lw.InputError, match="LOOPWRIGHT_MAX_DAG_NODES"):
        serve(tmp_path / "records.db", port=0)


@pytest.mark.parametrize("path", ["/v1/jobs", "/v1/records", "/v1/workloads", "/metrics"])
def test_data_needs_a_token(strict, path):
    assert "needs a token" in refusal(strict.http.get(path), 401)
    for wrong in ("Bearer write-i", "Bearer", "Basic write-it"):
        refusal(strict.http.get(path, headers={"Authorization": wrong}), 401)
    assert strict.http.get(path, headers=READ).status_code == 200
    assert strict.http.get(path, headers=WRITE).status_code == 200


def test_pages_without_data_need_none(strict):
    for path in ("/", "/healthz", "/docs", "/openapi.json", "/static/main.js"):
        assert strict.http.get(path).status_code == 200
    refusal(strict.http.get("/static/%2e%2e/settings.py"), 404)


def test_a_read_only_token_changes_nothing(strict):
    paths = strict.get("/openapi.json")["paths"]
    writes = [(verb, path) for path in paths for verb in paths[path] if verb != "get"]
    assert len(writes) >= 8
    for verb, path in writes:
        response = strict.http.request(verb, path.format(id="a", sample="b"), headers=READ)
        refusal(response, 404 if path.endswith("/compile") else 403)


def test_other_sites_cannot_drive_a_loopback_server(server):
    before = server.get("/v1/jobs")
    for headers in (
        {"Origin": "https://elsewhere.test"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{server.port + 1}"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": f"rebound.test:{server.port}"},
        {"Host": "localhost.rebound.test", "Origin": "http://localhost.rebound.test"},
    ):
        refusal(server.http.post("/v1/jobs", json={"workload": MATMUL}, headers=headers), 403)
        refusal(server.http.get("/v1/jobs", headers=headers), 403)
    assert server.get("/v1/jobs") == before
    for headers in ({"Origin": server.url}, {"Host": "localhost"}, {"Host": "[::1]:80"}):
        assert server.http.get("/v1/jobs", headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        ("/v1/models", b"x" * 5001, "UPLOAD_BYTES"),
        ("/v1/records", [b"\n" * 3000] * 2, "UPLOAD_BYTES"),
        ("/v1/models", zipped({"m.onnx": bytes(10**6)}), "UPLOAD_BYTES"),
        ("/v1/records", lines(record(doubling(4), 1, m=1)), "DAG_NODES"),
        ("/v1/jobs", b" " * 3001, "JSON_BYTES"),
        ("/v1/jobs", [b" " * 2000] * 2, "JSON_BYTES"),
        ("/v1/jobs", b"[" * 33 + b"]" * 33, "JSON_DEPTH"),
        ("/v1/jobs", b"[" * 2900, "JSON_DEPTH"),
        ("/v1/jobs", f'{{"dag": {doubling(4).to_json()}}}'.encode(), "DAG_NODES"),
        ("/v1/jobs", {"workload": MATMUL | {"m": 2**20, "n": 2**20}}, "TENSOR_BYTES"),
        ("/v1/jobs", {"workload": MATMUL | {"m": "m"}, "dims": {"m": 2**40}}, "TENSOR_BYTES"),
        ("/v1/jobs", {"workload": MATMUL, "seconds": 1e9}, "JOB_SECONDS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_over_a_limit_is_told_which(strict, path, body, limit):
    content = json.dumps(body) if isinstance(body, dict) else body
    response = strict.http.post(path, content=content, headers=WRITE)
    assert f"LOOPWRIGHT_MAX_{limit}" in refusal(response, 413)


def test_a_full_queue_refuses_new_jobs_but_not_a_repeated_one(strict):
    def submit(key):
        headers = WRITE | {"Idempotency-Key": key}
        return strict.http.post("/v1/jobs", json={"workload": MATMUL}, headers=headers)

    first, _ = submit("a").json()["id"], submit("b")
    assert "LOOPWRIGHT_MAX_QUEUED_JOBS" in refusal(submit("c"), 429)
    assert submit("a").json()["id"] == first
    strict.http.post(f"/v1/jobs/{first}/cancel", headers=WRITE)
    assert submit("c").status_code == 202


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ({"workload": MATMUL, "secnods": 1}, "unknown field 'secnods'"),
        ({"workload": MATMUL | {"q": 1}}, "'q'"),
        ({"workload": MATMUL | {"op": "matmull"}}, "did you mean 'matmul'"),
        ({"workload": MATMUL | {"op": []}}, "names its operator"),
        ({"workload": MATMUL | {"m": -1}}, "m of matmul"),
        ({"workload": MATMUL, "dims": {"m": 4}}, "unknown dimension 'm'"),
        ({"workload": MATMUL, "target": "cpu:znver33"}, "unknown target"),
        ({"workload": MATMUL, "seconds": float("nan")}, "seconds"),
        ({"workload": MATMUL, "trials": True}, "trials"),
        ({"workload": MATMUL, "initial": [{"format": 1, "steps": [["exec"]]}]}, ""),
        ({"workload": MATMUL, "dag": {}}, "exactly one"),
        ({}, "exactly one"),
        ({"dag": {"format": 1}}, "not a valid DAG"),
        ({"\ud800": 1}, ""),
        ([], "body"),
    ],
)
def test_a_bad_job_is_refused_with_its_cause(server, body, told):
    assert told in refusal(server.http.post("/v1/jobs", content=json.dumps(body)), 422)


def test_every_refusal_is_a_problem(server):
    assert "not valid JSON" in refusal(server.http.post("/v1/jobs", content=b"{\xff"), 422)
    assert "'orign'" in refusal(server.http.delete("/v1/records?orign=a&target=b"), 422)
    refusal(server.http.put("/v1/jobs"), 405)
    for path in ("/v2", "/v1/jobs/a", "/v1/jobs/a/events", "/v1/models/a", "/v1/workloads/a"):
        refusal(server.http.get(path), 404)
    refusal(server.http.post("/v1/jobs/a/cancel"), 404)
    refusal(server.http.post("/v1/jobs", json={"model": "a"}), 404)
