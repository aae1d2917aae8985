"""Headless Chromium, and what the tests of pages have in common."""

import shutil
from contextlib import contextmanager

import pytest

from tests.support.service.harness import PATIENCE

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

# Each element that reaches past the screen, or that has to be scrolled sideways.
_TOO_WIDE = """() => [...document.querySelectorAll("html, body *")]
    .filter((e) => e.getBoundingClientRect().right > innerWidth + 1
        || (e.scrollWidth > e.clientWidth + 1 && !e.matches("input, select, svg *")
            && getComputedStyle(e).overflowX !== "visible"))
    .map((e) => e.outerHTML.slice(0, 120))"""


@contextmanager
def chromium():
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if found is None:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=PATIENCE * 1000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=found, args=["--disable-quic"])


@contextmanager
def strict_page(browser):
    """A page that fails its test if a script throws, breaks the policy or looks elsewhere."""
    faults = []
    page = browser.new_page()
    page.set_default_timeout(PATIENCE * 1000)
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda m: m.text.startswith("Failed to load") or faults.append(m.text))
    page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))
    yield page
    page.close()
    assert faults == []


def too_wide(page):
    return page.evaluate(_TOO_WIDE)


def submit_model(page, server, file, samples=(), **fields):
    """`fields` are by the start of their labels."""
    page.goto(f"{server.url}/#/jobs")
    page.get_by_label("What to tune").select_option("model")
    page.get_by_label("An .onnx file").set_input_files(file)
    page.get_by_label("Sample inputs").set_input_files(samples)
    for label, value in fields.items():
        page.get_by_label(label).fill(str(value))
    page.get_by_role("button", name="Start tuning").click()


def download(page, label, folder):
    with page.expect_download() as started:
        page.get_by_role("button", name=label).click()
    started.value.save_as(path := folder / started.value.suggested_filename)
    return path


def snippet(page, title):
    heading = page.get_by_role("heading", name=title, exact=True)
    return page.locator(".snippet", has=heading).locator("pre").text_content()
