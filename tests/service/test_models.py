"""From an upload to a compiled model's output, through a real server and its real worker."""

import hashlib
import json

import numpy as np
import onnx
import pytest

import loopwright as lw
from loopwright.api.remote import tune_remotely
from tests.support.peer import session_of
from tests.support.service.harness import Server
from tests.support.service.samples import doubling, perceptron, refusal, zipped


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    records = tmp_path_factory.mktemp("models") / "records.db"
    with Server(records, workers=1, LOOPWRIGHT_THREADS="1") as running:
        yield running


def compiled(server, model, folder, **options):
    response = server.http.post(f"/v1/models/{model}/compile", json=options or None)
    assert response.status_code == 200, response.text
    (folder / "model.lwx").write_bytes(response.content)
    return lw.load(folder / "model.lwx")


def assert_agrees(model, proto):
    reference = session_of(proto)
    for batch in (1, 5, 33):
        feeds = {"x": np.random.default_rng(batch).standard_normal((batch, 24), "float32")}
        np.testing.assert_allclose(model.run(feeds)[0], reference.run(None, feeds)[0], atol=1e-5)


def with_external_data(folder, seed):
    folder.mkdir()
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(perceptron(seed=seed), folder / "model.onnx", **options)
    return folder / "model.onnx"


def test_upload_tune_and_compile_give_a_model_that_runs(server, tmp_path):
    proto = perceptron()
    data = proto.SerializeToString()
    model = server.upload(data)
    assert model == server.upload(data) == server.get(f"/v1/models/{model['id']}")
    assert (model["id"], model["dims"]) == (hashlib.sha256(data).hexdigest(), ["batch"])
    untuned = server.http.post(f"/v1/models/{model['id']}/compile", json={"require": "tuned"})
    assert all(key in refusal(untuned, 422) for key in model["workload_keys"])

    job = server.finished(server.submit(model=model["id"], trials=9, dims={"batch": [1, 16]}))
    assert job["state"] == "succeeded", job["error"]
    assert 0 < job["trials"] <= 9
    assert job["workload_keys"] == model["workload_keys"]
    for key in job["workload_keys"]:
        assert server.get(f"/v1/workloads/{key}/best")["latency_seconds"] > 0

    there = compiled(server, model["id"], tmp_path, require="tuned")
    here = lw.compile(proto, records=server.url, threads=1, require="tuned")
    for each in (there, here):
        sources = {kernel.workload_key: kernel.source for kernel in each.kernels}
        assert {sources[key] for key in job["workload_keys"]} == {"tuned"}
        assert_agrees(each, proto)


def test_a_model_is_uploaded_with_its_external_data(server, tmp_path):
    path = with_external_data(tmp_path / "export", seed=1)
    files = {f"export/{file.name}": file.read_bytes() for file in path.parent.iterdir()}
    model = server.upload(zipped(files))["id"]
    assert_agrees(compiled(server, model, tmp_path), perceptron(seed=1))
    detail = refusal(server.http.post("/v1/models", content=path.read_bytes()), 422)
    assert "weights.bin" in detail
    assert "loopwright-" not in detail
    assert server.http.delete(f"/v1/models/{model}").status_code == 204
    refusal(server.http.post(f"/v1/models/{model}/compile"), 404)


def test_an_upload_cannot_read_or_write_the_servers_files(server, tmp_path):
    path = with_external_data(tmp_path / "private", seed=2)
    secret = path.with_name("weights.bin")
    for location in (str(secret), "../" * 12 + str(secret)):
        proto = onnx.load(path, load_external_data=False)
        for tensor in proto.graph.initializer:
            tensor.external_data[0].value = location
        data = proto.SerializeToString()
        for content in (data, zipped({"model.onnx": data})):
            refusal(server.http.post("/v1/models", content=content), 422)
    for name in (str(tmp_path / "planted"), "../" * 12 + str(tmp_path / "planted")):
        content = zipped({"model.onnx": perceptron().SerializeToString(), name: b"x"})
        assert "outside" in refusal(server.http.post("/v1/models", content=content), 422)
    assert not (tmp_path / "planted").exists()


def test_a_bad_upload_is_refused_and_not_kept(server):
    before = server.get("/v1/models")
    data = perceptron(seed=3).SerializeToString()
    unknown = perceptron()
    unknown.graph.node[1].op_type = "Frobnicate"
    for content, told in [
        (b"", "not an ONNX model"),
        (data[: len(data) // 2], "truncated"),
        (zipped({"a.onnx": data})[:-9], "cannot unpack"),
        (zipped({"a.onnx": data, "b.onnx": data}), "exactly one"),
        (unknown.SerializeToString(), "Frobnicate"),
    ]:
        assert told in refusal(server.http.post("/v1/models", content=content), 422)
    assert server.get("/v1/models") == before


@pytest.mark.slow
def test_python_follows_a_job_on_the_service(server, tmp_path):
    dag, seen = doubling(37), []
    result = tune_remotely(server.url, dag, trials=3, dims={"m": [1, 50]}, progress=seen.append)
    assert 0 < result.trials == seen[-1].trials <= 3
    best = server.get(f"/v1/workloads/{dag.workload_key}/best")
    assert json.loads(result.schedule.to_json()) == best["schedule"]
    result = tune_remotely(server.url, with_external_data(tmp_path / "export", seed=4), trials=6)
    assert result.defaulted_dims == {"batch": 1}
    assert result.latency_seconds > 0


def test_tuning_for_another_target_becomes_a_job_that_ctrl_c_cancels(server):
    def interrupt(result):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lw.tune(doubling(2), records=server.url, target="cpu:cortex-a72", progress=interrupt)
    job = server.get("/v1/jobs")["items"][0]
    assert (job["state"], job["target"]) == ("cancelled", "cpu:cortex-a72")
