"""Where a model's or a kernel's time goes, and how far that is from what the machine can do."""

from loopwright.api.explain.inquiry import explain_dag, explain_model
from loopwright.api.explain.page import render_page
from loopwright.api.explain.report import LEVELS, Explanation, KernelReport

__all__ = ["LEVELS", "Explanation", "KernelReport", "explain_dag", "explain_model", "render_page"]
