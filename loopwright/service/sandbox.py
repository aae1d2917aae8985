"""Calls into a child process, so that what users send can neither stall nor crash its parent.

A request is a line of JSON that names a function of one module; any notes of progress and the
reply are lines too. The child stays warm between calls, and ends with its parent.
"""

import contextlib
import json
import math
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from loopwright import errors
from loopwright.errors import InternalError, ResourceError
from loopwright.service.settings import GIB, TOKEN_VARIABLES, LimitError

POLL_SECONDS = 0.25
GRACE_SECONDS = 3.0  # between asking a call to stop and killing it
RETIRE_ABOVE_BYTES = GIB  # Python seldom gives memory back, so a child that grew is replaced


class SandboxDiedError(ResourceError):
    """The child ended in the middle of a call."""


class SandboxTimeoutError(ResourceError):
    """The child was killed, because it overran or did not stop when it was asked to."""


class Sandbox:
    """One child, which serves one call at a time."""

    def __init__(
        self, module: str, memory_bytes: int = 0, retire_above: float = RETIRE_ABOVE_BYTES
    ) -> None:
        # -P keeps the working folder, which may hold anything, off the module path.
        child = "loopwright.service.sandbox_child"
        self._command = [sys.executable, "-P", "-m", child, module, str(memory_bytes)]
        self._retire_above = retire_above
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={k: v for k, v in os.environ.items() if k not in TOKEN_VARIABLES},
                start_new_session=True,  # one signal ends its own children too
            )
        return self._process

    def call(
        self,
        function: str,
        arguments: dict[str, Any],
        *,
        seconds: float = math.inf,
        should_stop: Callable[[], bool] = lambda: False,
        on_note: Callable[[Any], object] = lambda note: None,
    ) -> Any:
        """The function's result, or its error raised again here."""
        process = self.start()
        try:
            _send(process, {"function": function, "arguments": arguments})
            for reply in _receive(process, seconds, should_stop):
                if "note" not in reply:
                    break
                on_note(reply["note"])
        except BaseException:
            self.close()
            raise
        if reply["peak_bytes"] > self._retire_above or reply.get("error") == "MemoryError":
            self.close()
        if "error" in reply:
            raise _error_type(reply["error"])(reply["message"])
        return reply["result"]

    def kill(self) -> None:
        """Safe from any thread: a call in progress then raises SandboxDiedError."""
        if (process := self._process) is not None and process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                pass  # leaving the block closes the pipes and collects the exit status


def _send(process: subprocess.Popen[bytes], message: dict[str, Any]) -> None:
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # reading finds out why it ended
        process.stdin.write(json.dumps(message).encode() + b"\n")
        process.stdin.flush()


def _receive(
    process: subprocess.Popen[bytes], seconds: float, should_stop: Callable[[], bool]
) -> Iterator[Any]:
    assert process.stdout is not None
    deadline = time.monotonic() + seconds
    partial = b""
    asked_to_stop = False
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while True:
            if selector.select(POLL_SECONDS):
                if not (chunk := os.read(process.stdout.fileno(), 1 << 20)):
                    raise SandboxDiedError(describe_exit(process.wait()))
                *lines, partial = (partial + chunk).split(b"\n")
                yield from map(json.loads, lines)
            elif process.poll() is not None and not selector.select(0):
                raise SandboxDiedError(describe_exit(process.returncode))
            if time.monotonic() > deadline:
                raise SandboxTimeoutError(f"did not finish in {seconds:g} s")
            if not asked_to_stop and should_stop():
                _send(process, {"stop": True})
                asked_to_stop = True
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"ended with status {status}"
    hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"


def _error_type(name: str) -> type[Exception]:
    known = {**vars(errors), "LimitError": LimitError, "MemoryError": MemoryError}
    found: type[Exception] = known.get(name, InternalError)
    return found
