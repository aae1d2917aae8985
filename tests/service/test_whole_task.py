"""From an empty server to a file that runs: in a browser, and over REST on a fleet."""

import contextlib
import io
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import loopwright as lw
from loopwright.cli import main
from tests.support.peer import session_of
from tests.support.service.browser import download, expect, snippet, submit_model
from tests.support.service.harness import Server, Worker
from tests.support.service.samples import npz, perceptron, rows, zipped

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


def test_two_workers_on_postgresql_finish_the_task_over_rest(postgres_url, tmp_path):
    proto, feeds = perceptron(), {"x": rows(8, seed=9)}
    with Server(postgres_url) as server, Worker(postgres_url), Worker(postgres_url):
        model = server.upload(proto)["id"]
        for seed in range(4):
            server.add_sample(model, npz(x=rows(8, seed=seed)))
        server.await_workers(2)
        job = server.finished(server.submit(model=model, trials=8))
        assert (job["state"], job["kernels_measured"]) == ("succeeded", 3), job["error"]
        options = {"threads": job["threads"], "dims": job["dims"], "require": "tuned"}
        response = server.http.post(f"/v1/models/{model}/compile", json=options)
        assert response.status_code == 200, response.text
        (tmp_path / "exact.lwx").write_bytes(response.content)
    assert error_of(lw.load(tmp_path / "exact.lwx").run(feeds), proto, feeds) < 1e-5
