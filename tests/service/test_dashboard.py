"""The dashboard in headless Chromium."""

import json
import re

import numpy as np
import pytest

import loopwright as lw
from tests.support.peer import session_of
from tests.support.service import scripted
from tests.support.service.browser import download, expect, submit_model, too_wide
from tests.support.service.harness import SCRIPTED, Server, Worker
from tests.support.service.samples import doubling, npz, perceptron, rows

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    records = tmp_path_factory.mktemp("dashboard") / "records.db"
    with Server(records) as running, Worker(records, SCRIPTED):
        yield running


def test_a_job_is_submitted_watched_and_cancelled(server, page):
    page.goto(server.url)
    page.get_by_label("What to tune").select_option("dense")
    page.get_by_label("m", exact=True).fill("0")
    page.get_by_label("Seconds").fill("3000")
    page.get_by_role("button", name="Start tuning").click()
    expect(page.locator(".job-form .error")).to_contain_text("m of dense")
    page.get_by_label("m", exact=True).fill("rows")
    page.get_by_label("Sizes of run-time dimensions").fill("rows=1, 64")
    page.get_by_role("button", name="Start tuning").click()

    line = page.locator(".chart .line")
    expect(line).to_be_attached()
    expect(line).not_to_have_attribute("d", line.get_attribute("d"))  # it moves without a reload
    page.get_by_role("link", name="Workers").click()
    page.get_by_role("link", name="tuning").click()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(".heading .badge")).to_have_text("cancelled")
    job = server.get("/v1/jobs")["items"][0]
    assert (job["state"], job["dims"]) == ("cancelled", [{"rows": 1}, {"rows": 64}])

    page.locator("td a").last.click()
    expect(page.locator(".dag .name")).to_have_text(["x", "w", "bias", "product", "y"])
    expect(page.locator(".dag .tiled .name")).to_have_text("product")
    best = server.get(f"/v1/workloads/{job['workload_keys'][0]}/best", explain=True)
    assert page.locator(".nest").text_content() == best["loop_nest"]
    share = best["flops"] / best["latency_seconds"] / scripted.core_peak()
    expect(page.locator(".tile strong").last).to_have_text(f"{share:.0%}")


def test_a_short_job_says_how_far_it_came_and_goes_on(server, page, tmp_path):
    (file := tmp_path / "tiny.onnx").write_bytes(perceptron().SerializeToString())
    submit_model(page, server, file, Trials=2)
    expect(page.locator(".heading .badge")).to_have_text("2 of 3 kernels")
    expect(page.locator("h1")).to_have_text("tiny.onnx")
    expect(page.locator(".runs")).to_contain_text("batch=1 (assumed)")
    expect(page.locator(".kernels")).to_contain_text("[batch, 24] [24, 40] · batch=1")
    before = page.url
    page.get_by_role("button", name="Go on tuning").click()
    page.wait_for_url(lambda url: url != before)
    assert server.finished(page.url.rpartition("/")[2])["title"] == "tiny.onnx"


def test_each_size_has_its_run_and_its_record(server, page, tmp_path):
    (file := tmp_path / "two.onnx").write_bytes(perceptron((24, 9)).SerializeToString())
    for size in (2, 32):
        (tmp_path / f"{size}.npz").write_bytes(npz(x=rows(size)))
    submit_model(page, server, file, sorted(tmp_path.glob("*.npz")), Trials=2)
    expect(page.locator(".heading .badge")).to_have_text("succeeded")
    runs = [re.compile(f"batch={size}.* ms.* ms[0-9.]+") for size in (2, 32)]
    expect(page.locator(".runs tbody tr")).to_have_text(runs)
    page.locator(".kernels").first.get_by_role("link", name="softmax").click()
    expect(page.locator(".tile small").first).to_have_text(re.compile("batch=2$"))
    assert not re.search(r"\bd0\b", "".join(page.locator(".dag, .nest, table").all_text_contents()))
    page.get_by_role("link", name="two.onnx").click()
    expect(page.locator(".samples tbody tr")).to_have_count(2)
    page.get_by_role("button", name="Delete all samples").click()
    expect(page.locator(".samples")).to_have_count(0)


def test_after_a_failed_job_the_model_can_still_be_downloaded(server, page, tmp_path):
    model = server.upload(proto := perceptron((24, 5)), name="unlucky.onnx")["id"]
    page.goto(f"{server.url}/#/jobs/{server.submit(model=model, seed=scripted.IS_REFUSED)}")
    expect(page.locator(".banner.failed")).to_contain_text("every trial failed")
    page.get_by_role("link", name="unlucky.onnx").click()
    expect(page.locator("main")).to_contain_text("No job has measured this model")
    (got,) = lw.load(download(page, "Download unlucky.lwx", tmp_path)).run(feeds := {"x": rows(3)})
    np.testing.assert_allclose(got, session_of(proto).run(None, feeds)[0], atol=1e-5)


def test_submitting_again_after_a_lost_reply_makes_one_job(server, page):
    def count():
        return len(server.get("/v1/jobs", limit=500)["items"])

    before = count()
    page.goto(server.url)
    page.route("**/v1/jobs", lambda route: (route.fetch(), route.abort()), times=1)
    page.get_by_label("Trials").fill("1")
    page.get_by_role("button", name="Start tuning").click()
    expect(page.locator(".job-form .error")).to_contain_text("safe to try again")
    page.get_by_role("button", name="Start tuning").click()
    expect(page.locator(".heading .badge")).to_have_text("succeeded")
    assert count() == before + 1
    page.get_by_role("link", name="Jobs").click()
    page.get_by_label("Trials").fill("1")
    page.get_by_role("button", name="Start tuning").click()
    expect(page.locator(".heading .badge")).to_have_text("succeeded")
    assert count() == before + 2


def test_workloads_are_searched_and_sorted(server, page):
    server.upload(perceptron((3, 11)), name="needle.onnx")
    page.goto(f"{server.url}/#/workloads")
    page.get_by_label("Search").fill("NEEDLE")
    page.get_by_label("Sort by").select_option("name")
    for _ in range(2):
        expect(page.locator("td a")).to_have_text(["matmul_relu", "softmax"])
        page.reload()


def test_no_page_is_wider_than_a_phone(server, page):
    proto = perceptron((24, 13))
    proto.graph.node[0].name = "/encoder/layer.0/attention/self/query/MatMul" * 2
    model = server.upload(proto, name="a_very_long_name_" * 5 + ".onnx")
    server.add_sample(model["id"], npz(x=rows(2)))
    job = server.finished(server.submit(model=model["id"], trials=6, dims={"batch": [1, 8]}))["id"]
    page.set_viewport_size({"width": 390, "height": 800})
    lists = [f"#/{name}" for name in ("jobs", "models", "workloads", "workers")]
    one = [f"#/jobs/{job}", f"#/models/{model['id']}", f"#/workloads/{model['workload_keys'][0]}"]
    for route in (*lists, *one, "docs"):
        page.goto("about:blank")
        page.goto(f"{server.url}/{route}")
        expect(page.locator("td").first).to_be_visible()
        assert too_wide(page) == [], route


def test_users_text_stays_text(server, page):
    dag = doubling(6, name=MARKUP)
    job = server.submit(dag=json.loads(dag.to_json()), trials=2)
    failed = server.submit(trials=1, seed=scripted.IS_REFUSED)
    model = server.upload(perceptron((2, 2)), name=MARKUP)["id"]
    server.finished(job), server.finished(failed)
    for route, text in [
        ("jobs", MARKUP),
        (f"jobs/{job}", MARKUP),
        (f"jobs/{failed}", "<b>no</b>"),
        ("models", MARKUP),
        (f"models/{model}", MARKUP),
        ("workloads", MARKUP),
        (f"workloads/{dag.workload_key}", MARKUP),
    ]:
        page.goto("about:blank")
        page.goto(f"{server.url}/#/{route}")
        expect(page.locator("main")).to_contain_text(text)
        assert page.locator("main img, main b").count() == 0


def test_the_page_asks_for_a_token_and_the_reference_needs_none(page, tmp_path):
    with Server(
        tmp_path / "records.db", LOOPWRIGHT_TOKEN="open-sesame", LOOPWRIGHT_READ_TOKEN="look"
    ) as server:
        page.goto(server.url)
        for token, shown in [("guess", "That token is wrong"), ("open-sesame", "No jobs yet")]:
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Continue").click()
            expect(page.get_by_text(shown)).to_be_visible()
        page.get_by_role("button", name="Change token").click()
        page.get_by_label("Token").fill("look")
        page.get_by_role("button", name="Continue").click()
        page.get_by_role("button", name="Start tuning").click()
        expect(page.locator(".job-form .error")).to_contain_text("read-only")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_text("This service needs a token")).to_be_visible()
        expect(page.get_by_text("That token is wrong")).to_be_hidden()
        assert page.evaluate("sessionStorage.length") == 0
        page.get_by_role("link", name="API").click()
        for path in server.get("/openapi.json")["paths"]:
            expect(page.locator("main")).to_contain_text(path)
