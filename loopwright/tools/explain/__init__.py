"""Where a model's or a kernel's time goes, and how far that is from what the machine can do."""

from loopwright.tools.explain.findings import findings
from loopwright.tools.explain.page import render_page
from loopwright.tools.explain.profile import explain_dag, explain_model
from loopwright.tools.explain.report import LEVELS, Explanation, KernelReport

__all__ = [
    "LEVELS",
    "Explanation",
    "KernelReport",
    "explain_dag",
    "explain_model",
    "findings",
    "render_page",
]
