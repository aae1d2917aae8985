"""From an empty server to a file that runs: in a browser, and over REST on a fleet."""

import contextlib
import io
import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import loopwright as lw
from loopwright.cli import main
from tests.support.decoders import recurrent_model
from tests.support.peer import session_of
from tests.support.service.browser import download, expect, snippet, submit_model, too_wide
from tests.support.service.harness import Server, Worker
from tests.support.service.samples import npz, perceptron, rows, wide_perceptron, zipped

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    records = tmp_path_factory.mktemp("whole") / "records.db"
    with Server(records, workers=1, LOOPWRIGHT_THREADS="1") as running:
        yield running


def error_of(outputs, proto, feeds):
    (got,), (want,) = outputs, session_of(proto).run(None, feeds)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def run_command(line):
    program, *arguments = shlex.split(line)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert (program, main(arguments)) == ("loopwright", 0)
    return output.getvalue()


def run_python(lines):
    exec(lines, names := {})
    return names


def test_a_zipped_model_is_tuned_and_every_way_to_use_it_works(server, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto, feeds = perceptron(seed=5), {"x": rows(6)}
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(perceptron(seed=5), name := "Bob's $net.onnx", **external)
    Path("net.zip").write_bytes(zipped({f: Path(f).read_bytes() for f in (name, "weights.bin")}))
    Path("inputs.npz").write_bytes(npz(**feeds))
    submit_model(page, server, tmp_path / "net.zip", Trials=6, Seconds=600, Sizes="batch=2,16")
    page.get_by_role("link", name="Get the executable").click()
    expect(page.locator(".tiles")).to_contain_text("3 of 3 kernels")

    executable = download(page, "Download net.lwx", tmp_path)
    assert {kernel.source for kernel in lw.load(executable).kernels} == {"tuned"}
    assert error_of(run_python(snippet(page, "Run it in Python"))["outputs"], proto, feeds) < 1e-5
    executable.unlink()
    assert "3 tuned" in run_command(
        snippet(page, "Compile it yourself, from this server's records")
    )
    run_command(snippet(page, "Run it"))
    assert error_of([np.load("outputs.npz")["y"]], proto, feeds) < 1e-5
    model = run_python(snippet(page, "Compile it in Python"))["model"]
    assert {kernel.source for kernel in model.kernels} == {"tuned"}

    page.get_by_role("link", name="softmax").first.click()
    download(page, "Download the schedule", tmp_path), download(page, "Download the DAG", tmp_path)
    sources = ("the two files", "this server's records")
    kernels = [
        run_python(snippet(page, f"Build it in Python, from {s}"))["kernel"] for s in sources
    ]
    assert kernels[0].schedule.to_json() == kernels[1].schedule.to_json()
    powers = np.exp((x := rows(2, 10)).astype("float64"))
    np.testing.assert_allclose(kernels[0](x), powers / powers.sum(1, keepdims=True), rtol=1e-5)
    assert "tuned" in run_command(snippet(page, "Time it, and read its code"))


def test_the_download_holds_the_plan_that_the_page_names(server, page, tmp_path):
    proto, feeds = wide_perceptron(), {"x": rows(32, 256, seed=9)}
    onnx.save(proto, tmp_path / "wide.onnx")
    for seed in range(4):
        (tmp_path / f"{seed}.npz").write_bytes(npz(x=rows(32, 256, seed)))
    samples = sorted(tmp_path.glob("*.npz"))
    submit_model(
        page, server, tmp_path / "wide.onnx", samples, Tolerance=0.03, Trials=4, Seconds=600
    )
    expect(page.locator(".banner.plan")).to_contain_text("tolerance of 3e-2")
    page.get_by_role("link", name="Get the executable").click()
    expect(page.locator(".holds")).to_contain_text("tolerance of 3e-2")
    expect(page.locator(".plans")).to_contain_text("in the download")
    (plan,) = server.get(f"/v1/models/{server.upload(proto)['id']}/plans")["items"]
    narrow = lw.load(download(page, "Download wide.lwx", tmp_path))
    assert narrow.plan.id == plan["id"]
    assert error_of(narrow.run(feeds), proto, feeds) < 0.03
    lines = snippet(page, "Compile it in Python").replace("wide.onnx", str(tmp_path / "wide.onnx"))
    assert run_python(lines)["model"].plan == narrow.plan
    page.set_viewport_size({"width": 390, "height": 800})
    page.get_by_label("Accuracy").select_option("Exact")
    expect(page.locator(".holds")).to_contain_text("holds the exact model.")
    assert too_wide(page) == []
    exact = lw.load(download(page, "Download wide.lwx", tmp_path))
    assert exact.plan is None
    assert error_of(exact.run(feeds), proto, feeds) < 1e-5


def test_the_form_carries_state(server, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(proto := recurrent_model(), "cell.onnx")
    Path("inputs.npz").write_bytes(npz(x=(x := rows(2, 4))))
    page.goto(f"{server.url}/#/models/{server.upload(proto, name='cell.onnx')['id']}")
    page.get_by_label("Sample inputs").set_input_files(tmp_path / "inputs.npz")
    page.get_by_label("Carry state").check()
    page.get_by_label("Carried pairs").fill("state = stateN")
    page.get_by_label("Trials").fill("3")
    page.get_by_role("button", name="Start tuning").click()
    page.get_by_role("link", name="Get the executable").click()
    expect(page.locator(".holds")).to_contain_text("carries state")
    download(page, "Download cell.lwx", tmp_path)
    _, state = session_of(proto).run(None, {"x": x, "state": np.zeros_like(x)})
    want, _ = session_of(proto).run(None, {"x": x, "state": state})
    for _ in ("downloaded", "compiled here"):
        stream = run_python(snippet(page, "Run it in Python"))["stream"]
        np.testing.assert_allclose(stream.run({"x": x})[0], want, atol=1e-5)
        run_command(snippet(page, "Compile it yourself, from this server's records"))


def test_two_workers_on_postgresql_finish_the_task_over_rest(postgres_url):
    proto, feeds = wide_perceptron(), {"x": rows(32, 256, seed=9)}
    with Server(postgres_url) as server, Worker(postgres_url), Worker(postgres_url):
        model = server.upload(proto)["id"]
        for seed in range(4):
            server.add_sample(model, npz(x=rows(32, 256, seed)))
        server.await_workers(2)
        for tolerance in (None, 2e-3):
            job = server.finished(server.submit(model=model, trials=12, tolerance=tolerance))
            assert (job["state"], job["dims"]) == ("succeeded", [{"batch": 32}]), job["error"]
            options = {name: job[name] for name in ("threads", "dims", "tolerance")}
            response = server.http.post(f"/v1/models/{model}/compile", json=options)
            assert response.status_code == 200, response.text
            loaded = lw.load(response.content)
            assert {kernel.workload_key for kernel in loaded.kernels} == set(job["workload_keys"])
            assert (loaded.plan and loaded.plan.id) == job["plan"]
            assert error_of(loaded.run(feeds), proto, feeds) < (tolerance or 1e-5)
        plans = server.get(f"/v1/models/{model}/plans", tolerance=0.01)
        assert [plan["id"] for plan in plans["items"]] == [plans["chosen"]] == [job["plan"]]


def test_the_command_line_sends_its_samples_and_tolerance(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(perceptron(seed=6), "net.onnx", **external)
    for seed in range(2):
        Path(f"{seed}.npz").write_bytes(npz(x=rows(4, seed=seed)))
    with monkeypatch.context() as patch:  # as if this machine were not of the workers' target
        patch.setattr("loopwright.api.tuning.host_target", lambda: None)
        options = f"--records {server.url} --tolerance 0.01 --inputs 0.npz --inputs 1.npz"
        result = json.loads(run_command(f"loopwright tune net.onnx {options} --trials 3 --json"))
    job = server.get("/v1/jobs")["items"][0]
    assert (job["title"], job["tolerance"], job["dims"]) == ("net.onnx", 0.01, [{"batch": 4}])
    assert result["plan"]["samples"] == 2
    assert lw.compile("net.onnx", records=server.url, tolerance=0.01).plan.id == job["plan"]
