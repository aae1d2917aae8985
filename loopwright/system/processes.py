"""Calling functions in a child process, so that a crash, a hang or a leak costs only one call."""

from __future__ import annotations

import contextlib
import json
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import IO, Any

from loopwright import errors
from loopwright.errors import InternalError, ResourceError
from loopwright.system import process_main

MAX_COMPILES = 400  # for one process, since LLVM keeps some 25 KB of every compile
_POLL_SECONDS = 0.05
_START_SECONDS = 60.0


class ChildDiedError(ResourceError):
    """The child ended in the middle of a call."""


class ChildKilledError(ChildDiedError):
    """The child was sent SIGKILL, as the system does when memory runs out."""


class ChildTimeoutError(ResourceError):
    """The child was killed because it overran, or did not stop when it was asked to."""


@dataclass(eq=False)
class CallError(Exception):
    """A description of the exception that the function raised in the child."""

    name: str
    message: str
    kinds: list[str]  # its classes that are Loopwright's or built in, the most specific first
    frames: list[str]
    strerror: str | None  # of an OSError

    def __str__(self) -> str:
        return f"{self.name}: {self.message}"

    def nearest(self, *others: type[Exception]) -> type[Exception]:
        """Its most specific class among Loopwright's public errors and `others`."""
        known: dict[str, Any] = vars(errors) | {kind.__name__: kind for kind in others}
        return next((known[kind] for kind in self.kinds if kind in known), InternalError)


@dataclass(eq=False, kw_only=True)
class ChildProcess:
    """A process that serves one call at a time, and is started again whenever it has ended.

    It never outlives its parent. It has a process group of its own, so Ctrl-C reaches only the
    parent, and killing it kills its descendants in that group too.
    """

    #: Runs first in each new process. It may return a dict of functions, to be called by name.
    setup: Callable[[], object] | None = None
    cleanup: Callable[[], object] | None = None  # runs in the child if the parent dies
    environment: Mapping[str, str | None] = field(default_factory=dict)  # None removes a variable
    python: str = sys.executable
    trusted: bool = True  # if not, it replies in JSON, since a pickle can run code in the parent
    quiet: bool = False  # its output is shown only in the error for its death
    suspend_idle: bool = False  # so that its threads cannot spin between calls
    max_calls: float = math.inf  # after which it is replaced
    max_bytes: float = math.inf  # of resident memory after a call, above which it is replaced

    def __post_init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._output: IO[bytes] | None = None
        self._outcome: tuple[Any, Exception | None] = None, None
        self.is_ready = self.is_busy = False  # whether `setup` has finished, and a call has not
        self.seconds = 0.0  # that the last call took

    def start(self) -> None:
        """Returns at once, so that several children import their modules side by side."""
        if self._process is not None and self._process.poll() is None:
            return
        self.close()
        changed = {**os.environ, **self.environment}
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # -P keeps the script's folder off the module path.
            script = [self.python, "-P", process_main.__file__]
            try:
                self._output = tempfile.TemporaryFile() if self.quiet else None  # noqa: SIM115
                self._process = subprocess.Popen(
                    [*script, str(theirs.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    stdout=self._output or 2,
                    stderr=self._output,
                    pass_fds=[theirs.fileno()],
                    env={name: value for name, value in changed.items() if value is not None},
                    # A suspended child cannot see its parent die. The kernel then hangs it up,
                    # but only if the two share a session.
                    start_new_session=not self.suspend_idle,
                    process_group=0 if self.suspend_idle else None,
                )
            except OSError as error:
                raise ResourceError(f"cannot start a child process: {error}") from None
            self._connection: Connection[Any, Any] = Connection(ours.detach())
        self.is_ready, self._calls = False, 0
        self._send(pickle.dumps((self.setup, self.cleanup, self.trusted)))

    def kill(self) -> None:
        """Safe from any thread: a call in progress then raises ChildDiedError."""
        if (process := self._process) is not None and process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        process, self._process, self.is_busy = self._process, None, False
        if process is not None:
            process.wait()
            self._connection.close()
        if self._output is not None:
            self._output.close()

    def submit(
        self,
        function: Callable[..., Any] | str,
        args: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
        seconds: float = math.inf,
    ) -> None:
        """Begin a call. `seconds` does not count the time that the process takes to start."""
        if self.is_busy:
            self.close()
        self.start()
        if self.suspend_idle:
            self._control(lambda process: process.resume())
        self._calls += 1
        self.is_busy, self._limit, self._stop_by = True, seconds, math.inf
        self._started = time.monotonic()
        self._send(pickle.dumps((function, args, keywords or {})))

    def poll(self, on_note: Callable[[Any], object] = lambda note: None) -> bool:
        """Whether the call has ended, so that `result` can be asked."""
        assert self._process is not None
        kind, value = self._receive(has_exited=self._process.poll() is not None)
        now = time.monotonic()
        if kind == "ready":
            self.is_ready, self._started = True, now
        elif kind == "note":
            on_note(value)
        self.seconds = now - self._started
        if kind in ("result", "error"):
            self._outcome = (value, None) if kind == "result" else (None, CallError(*value))
            self._rest()
        elif error := self._death() if kind == "died" else self._overrun(now):
            self._outcome = None, error
            self.close()
        return not self.is_busy

    def result(self) -> Any:
        """The function's result; or else CallError, ChildDiedError or ChildTimeoutError."""
        (value, error), self._outcome = self._outcome, (None, None)
        if error is not None:
            raise error
        return value

    def call(
        self,
        function: Callable[..., Any] | str,
        args: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
        *,
        seconds: float = math.inf,
        should_stop: Callable[[], bool] = lambda: False,
        grace_seconds: float = 0.0,
        on_note: Callable[[Any], object] = lambda note: None,
        poll_seconds: float = _POLL_SECONDS,
    ) -> Any:
        """Once `should_stop()`, the child's STOP is set, and it has `grace_seconds` to return."""
        try:
            self.submit(function, args, keywords, seconds)
            while not self.poll(on_note):
                if self._stop_by == math.inf and should_stop():
                    self._send(b"")
                    self._stop_by = time.monotonic() + grace_seconds
                else:
                    wait([self._connection], poll_seconds)
        except BaseException:
            self.close()
            raise
        return self.result()

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # `poll` finds that it died, and why
            self._connection.send_bytes(message)

    def _receive(self, has_exited: bool) -> Any:
        try:
            if not self._connection.poll():  # a fork of the child may be keeping the socket open
                return "died" if has_exited else "nothing", None
            message = self._connection.recv_bytes()
        except (EOFError, OSError):
            return "died", None
        return pickle.loads(message) if self.trusted else json.loads(message)

    def _rest(self) -> None:
        """After a call, replace the process if it is worn out, or else leave it waiting."""
        self.is_busy = False
        grew = self.max_bytes < math.inf and self._control(
            lambda process: process.memory_info().rss > self.max_bytes
        )
        if grew or self._calls >= self.max_calls:
            self.close()
        elif self.suspend_idle:
            self._control(lambda process: process.suspend())

    def _control(self, action: Callable[[Any], object]) -> object:
        import psutil

        assert self._process is not None
        with contextlib.suppress(psutil.NoSuchProcess):
            return action(psutil.Process(self._process.pid))
        return None

    def _overrun(self, now: float) -> ChildTimeoutError | None:
        verb, limit = ("finish", self._limit) if self.is_ready else ("start", _START_SECONDS)
        if self.seconds >= limit:
            return ChildTimeoutError(f"did not {verb} within {limit:.1f} s")
        return ChildTimeoutError("did not stop when asked to") if now >= self._stop_by else None

    def _death(self) -> ChildDiedError:
        assert self._process is not None
        if (status := self._process.wait()) >= 0:
            cause = f"ended with status {status}"
        else:
            cause = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status == -signal.SIGKILL:
            return ChildKilledError(f"{cause}, perhaps for lack of memory")
        if self._output is not None and (size := self._output.seek(0, os.SEEK_END)):
            self._output.seek(max(size - 800, 0))
            cause += f": {self._output.read().decode(errors='replace').strip()}"
        return ChildDiedError(cause)


def first_done(children: Sequence[ChildProcess], while_waiting: Callable[[], None]) -> ChildProcess:
    """The first of these busy children to end its call. `while_waiting` may raise to give up."""
    while (done := next((child for child in children if child.poll()), None)) is None:
        while_waiting()
        wait([child._connection for child in children], _POLL_SECONDS)
    return done


def compiler_process(setup: Callable[[], object]) -> ChildProcess:
    """A child for compiling or running kernels, which imports the same modules as this process."""
    path = os.pathsep.join(entry for entry in sys.path if entry and isinstance(entry, str))
    environment = {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
    return ChildProcess(setup=setup, environment=environment, quiet=True, max_calls=MAX_COMPILES)
