import asyncio
import os
from types import SimpleNamespace

import pytest

import loopwright as lw
from loopwright.errors import InternalError
from loopwright.service import context
from loopwright.service.sandbox import Sandbox
from loopwright.service.settings import LimitError, Limits
from loopwright.system.processes import ChildDiedError
from tests.support.service.harness import ROOT

HANDLERS = """
import os, time
from loopwright.errors import ShapeError
def pid(**_): print("noise"); return os.getpid()
def token(**_): return os.environ.get("LOOPWRIGHT_TOKEN")
def hang(**_): time.sleep(600)
def hoard(**_): return len(bytearray(1 << 30))
def crash(**_): os.abort()
def refuse(**_): raise ShapeError("3 is not 4")
def read(**_): open("/no/such/folder/secret")
def grow(**_): grow.kept = b"x" * (200 << 20)
def bug(**_): return 1 / 0
"""


@pytest.fixture(autouse=True)
def handlers_module(tmp_path, monkeypatch):
    (tmp_path / "made_up.py").write_text(HANDLERS)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}")
    monkeypatch.setattr(context, "HANDLERS", "made_up")


def test_errors_keep_their_kind_and_a_crash_costs_one_call(monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_TOKEN", "secret")
    sandbox = Sandbox("made_up")
    try:
        first = sandbox.run("pid", {})
        assert sandbox.run("token", {}) is None
        with pytest.raises(lw.ShapeError, match="3 is not 4"):
            sandbox.run("refuse", {})
        with pytest.raises(InternalError, match="ZeroDivisionError"):
            sandbox.run("bug", {})
        with pytest.raises(lw.ResourceError, match=r"now: No such file or directory$"):
            sandbox.run("read", {})
        assert sandbox.run("pid", {}) == first != os.getpid()
        with pytest.raises(ChildDiedError, match="signal 6"):
            sandbox.run("crash", {})
        assert sandbox.run("pid", {}) != first
    finally:
        sandbox.close()


def test_a_child_that_grew_is_replaced():
    sandbox = Sandbox("made_up", max_bytes=150 << 20)
    try:
        first = sandbox.run("pid", {})
        assert sandbox.run("pid", {}) == first
        sandbox.run("grow", {})
        assert sandbox.run("pid", {}) != first
    finally:
        sandbox.close()


@pytest.mark.parametrize(
    ("function", "time_limit", "named"),
    [("hang", "parse_seconds", "PARSE_SECONDS"), ("hoard", "compile_seconds", "MEMORY_BYTES")],
)
def test_time_and_memory_are_limited(function, time_limit, named):
    if function == "hoard" and os.uname().sysname != "Linux":
        pytest.skip("only Linux limits a process's memory")
    limits = Limits(parse_seconds=1, memory_bytes=1 << 29)
    handlers = context.HandlerPool(SimpleNamespace(url=""), limits)
    try:
        with pytest.raises(LimitError, match=f"LOOPWRIGHT_MAX_{named}"):
            asyncio.run(handlers.run(function, "testing", time_limit))
        assert asyncio.run(handlers.run("pid", "testing", "compile_seconds"))
    finally:
        handlers.close()
