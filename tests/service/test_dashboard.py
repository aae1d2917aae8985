"""The dashboard in headless Chromium."""

import json
import shutil

import pytest

from tests.support.service import scripted
from tests.support.service.harness import PATIENCE, SCRIPTED, Server, Worker
from tests.support.service.samples import doubling, perceptron

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if found is None:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=PATIENCE * 1000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=found, args=["--disable-quic"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    records = tmp_path_factory.mktemp("dashboard") / "records.db"
    with Server(records) as running, Worker(records, SCRIPTED):
        yield running


@pytest.fixture
def page(browser):
    """A page that fails its test if a script throws, breaks the policy or looks elsewhere."""
    faults = []
    page = browser.new_page()
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda m: m.text.startswith("Failed to load") or faults.append(m.text))
    page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))
    yield page
    page.close()
    assert faults == []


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

    page.locator("td a").first.click()
    expect(page.locator(".dag .name")).to_have_text(["x", "w", "bias", "product", "y"])
    expect(page.locator(".dag .tiled .name")).to_have_text("product")
    best = server.get(f"/v1/workloads/{job['workload_keys'][0]}/best", explain=True)
    assert page.locator(".nest").text_content() == best["loop_nest"]
    share = best["flops"] / best["latency_seconds"] / scripted.core_peak()
    expect(page.locator(".tile strong").last).to_have_text(f"{share:.0%}")


def test_a_model_is_uploaded_from_the_form(server, page, tmp_path):
    (tmp_path / "tiny.onnx").write_bytes(perceptron().SerializeToString())
    page.goto(server.url)
    page.get_by_label("What to tune").select_option("model")
    page.get_by_label("An .onnx file").set_input_files(tmp_path / "tiny.onnx")
    page.get_by_label("Trials").fill("6")
    page.get_by_role("button", name="Start tuning").click()
    expect(page.locator(".heading .badge")).to_have_text("succeeded")
    expect(page.locator("h1")).to_have_text("tiny.onnx")


def test_users_text_stays_text(server, page):
    dag = doubling(6, name=MARKUP)
    job = server.submit(dag=json.loads(dag.to_json()), trials=2)
    failed = server.submit(trials=1, seed=scripted.IS_REFUSED)
    server.finished(job), server.finished(failed)
    for route, text in [
        ("jobs", MARKUP),
        (f"jobs/{job}", MARKUP),
        (f"jobs/{failed}", "<b>no</b>"),
        ("workloads", MARKUP),
        (f"workloads/{dag.workload_key}", MARKUP),
    ]:
        page.goto("about:blank")
        page.goto(f"{server.url}/#/{route}")
        expect(page.locator("main")).to_contain_text(text)
        assert page.locator("main img, main b").count() == 0


def test_the_page_asks_for_a_token_and_the_reference_needs_none(page, tmp_path):
    with Server(tmp_path / "records.db", LOOPWRIGHT_TOKEN="open-sesame") as server:
        page.goto(server.url)
        for token, shown in [("guess", "That token is wrong"), ("open-sesame", "No jobs yet")]:
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Continue").click()
            expect(page.get_by_text(shown)).to_be_visible()
        page.get_by_role("link", name="API").click()
        for path in server.get("/openapi.json")["paths"]:
            expect(page.locator("main")).to_contain_text(path)
