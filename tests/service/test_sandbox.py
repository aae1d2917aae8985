import asyncio
import os
from types import SimpleNamespace

import pytest

import loopwright as lw
from loopwright.errors import InternalError
from loopwright.service import context
from loopwright.service.sandbox import Sandbox, SandboxDiedError
from loopwright.service.settings import LimitError, Limits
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
        first = sandbox.call("pid", {})
        assert sandbox.call("token", {}) is None
        with pytest.raises(lw.ShapeError, match="3 is not 4"):
            sandbox.call("refuse", {})
        with pytest.raises(InternalError, match="ZeroDivisionError"):
            sandbox.call("bug", {})
        assert sandbox.call("pid", {}) == first != os.getpid()
        with pytest.raises(SandboxDiedError, match="signal 6"):
            sandbox.call("crash", {})
        assert sandbox.call("pid", {}) != first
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
