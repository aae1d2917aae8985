"""What a job and a model say about themselves, with a tuner that measures nothing."""

import pytest

from tests.support.peer import model_of
from tests.support.service.harness import SCRIPTED, Server, Worker
from tests.support.service.samples import perceptron, refusal, zipped


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    records = tmp_path_factory.mktemp("reporting") / "records.db"
    with Server(records) as running, Worker(records, SCRIPTED):
        yield running


def test_a_job_says_how_far_it_came_and_can_be_continued(server):
    model = server.upload(perceptron(), name="tiny.onnx")["id"]
    assert "tiny.onnx" in refusal(server.http.get(f"/v1/models/{model}/profile"), 404)
    short = server.finished(server.submit(model=model, trials=2, dims={"batch": [1, 8]}))
    assert (short["kernels_measured"], short["kernels_total"]) == (2, 3)
    assert [run["speedup"] for run in short["runs"]] == [None, None]

    def go_on(key, **budget):
        path = f"/v1/jobs/{short['id']}/continue"
        return server.http.post(path, json=budget, headers={"Idempotency-Key": key})

    whole = server.finished(go_on("a", trials=3).json()["id"])
    assert go_on("a", trials=3).json()["id"] == whole["id"]
    refusal(go_on("a", trials=4), 409)
    assert (whole["kernels_measured"], whole["title"]) == (3, "tiny.onnx")
    for place, run in enumerate(whole["runs"]):
        best = sum(kernel["timings"][place]["best_seconds"] for kernel in whole["kernels"])
        assert run["dims"] == whole["dims"][place]
        assert (run["best_seconds"], run["speedup"]) == pytest.approx((best, 9e-3 / best))
    assert server.get(f"/v1/models/{model}/profile")["runs"] == whole["runs"]
    assert server.get(f"/v1/models/{model}/profile", job=short["id"])["job"] == short["id"]
    listed = server.get("/v1/jobs", model=model)["items"]
    assert [job["id"] for job in listed] == [whole["id"], short["id"]]

    waiting = server.submit(target="cpu:cortex-a72")
    assert "still queued" in refusal(server.http.post(f"/v1/jobs/{waiting}/continue"), 409)


@pytest.mark.parametrize(
    ("declared", "assumed"),
    [
        ("float[?, ?] x", {"x_dim0": 1, "x_dim1": 128}),
        ("float[unk__7, frames] x", {"unk__7": 1, "frames": 128}),
        ("float[images, 3, 4, 4] x", {"images": 1}),
        ("float[?, batch, 4] x", {"x_dim0": 128, "batch": 1}),
        ("float[?] x", {"x_dim0": 128}),
        ("float[frames, 4] x", {"frames": 128}),
    ],
)
def test_assumed_sizes_are_marked_and_a_batch_is_one(server, declared, assumed):
    model = server.upload(model_of("y = Relu(x)", declared))["id"]
    job = server.job(server.submit(model=model, target="cpu:cortex-a72"))
    assert (job["defaulted_dims"], job["dims"]) == (assumed, [assumed])


def test_kernels_jobs_and_errors_use_the_users_names(server):
    proto = model_of("y = Softmax(x)", "float[batch, length, 6] x")
    proto.graph.node[0].name = "/scores"
    server.upload(proto)
    model = server.upload(proto, name="mein Modell ü.onnx")["id"]
    job = server.job(server.submit(model=model, target="cpu:cortex-a72"))
    (kernel,) = job["kernels"]
    assert (job["title"], kernel["layers"]) == ("mein Modell ü.onnx", ["/scores"])
    assert (kernel["shapes"], kernel["dim_names"]) == ([["d0", "6"]], {"d0": "batch * length"})
    download = server.http.post(f"/v1/models/{model}/compile").headers["content-disposition"]
    assert download == "attachment; filename*=utf-8''mein%20Modell%20%C3%BC.lwx"
    for name, content, told in [
        ("cut.onnx", proto.SerializeToString()[:30], "cut.onnx is truncated"),
        ("all.zip", zipped({"in/net.onnx": b"\xff"}), "in/net.onnx is truncated"),
        ("all.zip", zipped({"notes.txt": b""}), "all.zip has 0"),
    ]:
        response = server.http.post("/v1/models", content=content, params={"name": name})
        assert told in refusal(response, 422)
