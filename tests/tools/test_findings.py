"""The opening sentences of `explain`, on made-up times."""

import pytest

from loopwright.target import resolve_target
from loopwright.tools.explain import Explanation, KernelReport, findings, render_page
from loopwright.tools.roofline import Roofline, Work

ROOFLINE = Roofline(
    flops_per_second=1e11, cache_bytes_per_second=1e11, memory_bytes_per_second=1e10
)


def explained(source, seconds, work, name="dense"):
    kernels = [
        KernelReport(name, source, 4, seconds, work),
        KernelReport("add", "tuned", 1, seconds and seconds / 3, Work(flops=1)),
    ]
    total = seconds and seconds * 4 / 3
    return Explanation("m.onnx", resolve_target("cpu:znver3"), 2, {}, total, kernels, ROOFLINE)


@pytest.mark.parametrize(
    ("source", "seconds", "work", "why", "advice"),
    [
        (
            "default",
            0.05,
            Work(flops=10**9),
            "default schedule reaches only 20%",
            "75% of the time",
        ),
        ("tuned", 0.05, Work(flops=10**9), "tuned schedule reaches only 20%", "for longer"),
        ("tuned", 0.0125, Work(flops=10**9), "arithmetic of the cores, and runs at 80%", "threads"),
        ("tuned", 0.125, Work(weight_bytes=10**9), "reading weights from memory", "larger batch"),
        ("routine", 0.05, Work(), "no schedule to tune", "change to the model"),
        ("default", 4e-6, Work(flops=10), "cost of a call", "more work"),
    ],
)
def test_they_say_what_is_slow_why_and_what_to_try(source, seconds, work, why, advice):
    sentences = findings(explained(source, seconds, work))
    assert "is dense, with 75% of their time in 4 calls" in sentences[0]
    assert why in sentences[1]
    assert advice in sentences[2]


def test_code_that_was_not_timed_is_not_judged():
    assert "Nothing was timed" in findings(explained("default", None, Work()))[0]


def test_the_page_opens_with_them_as_text():
    page = render_page(explained("tuned", 0.05, Work(flops=10**9), name="<b>"))
    assert page.index("kernels is &lt;b&gt;") < page.index("<dl>")


@pytest.mark.slow
def test_the_page_fits_a_phone():
    from tests.support.service.browser import chromium, too_wide

    name = "matmul_subtract_cast_multiply_add"
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.set_content(render_page(explained("borrowed", 0.05, Work(flops=10**9), name)))
        assert too_wide(page) == []
