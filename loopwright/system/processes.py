"""A worker process that runs one function call at a time, and is replaced when it dies."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import IO, Any, Literal

from loopwright.errors import InternalError, ResourceError

_POLL_SECONDS = 0.05
_START_SECONDS = 60.0
MAX_CALLS = 400  # LLVM keeps some 25 KB of every compile, so a process is replaced after so many


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a call gave no result. Only a "bug" is Loopwright's fault."""

    kind: Literal["illegal", "input", "resources", "timeout", "bug"]
    message: str


class Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection[Any, Any]
        self._errors: IO[bytes]
        self._ready = False
        self._limit = self._started = 0.0
        self._calls = 0
        self.busy = False
        self.seconds = 0.0  # that the last call took

    def start(self) -> None:
        """Returns at once, so that several workers import their modules side by side."""
        if self._process is not None:
            return
        # The same modules as here, whether they were installed or put on the path by a script.
        path = os.pathsep.join(entry for entry in sys.path if entry and isinstance(entry, str))
        environment = {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed in stop
                self._process = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-m",
                        f"{__package__}.process_main",
                        str(theirs.fileno()),
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=self._errors,
                    stderr=self._errors,
                    pass_fds=[theirs.fileno()],
                    env=environment,
                    start_new_session=True,  # Ctrl-C is for the parent, which then tidies up
                )
            except OSError as error:
                raise ResourceError(f"cannot start a measuring process: {error}") from None
            self._connection = Connection(ours.detach())
        self._ready, self._calls = False, 0

    def stop(self) -> None:
        if self._process is not None:
            process, self._process, self.busy = self._process, None, False
            process.kill()
            process.wait()
            self._connection.close()
            self._errors.close()

    def submit(self, function: Callable[..., Any], args: Sequence[Any], limit: float) -> None:
        """The limit, in seconds, does not count the time that the process takes to start."""
        died = self._process is not None and self._process.poll() is not None
        if self.busy or died or self._calls >= MAX_CALLS:
            self.stop()
        self.start()
        self._calls += 1
        self.busy, self._limit, self._started = True, limit, time.monotonic()
        try:
            self._connection.send((function, args))
        except ConnectionError:
            return  # `poll` finds that it died, and why

    def poll(self) -> tuple[Any] | None:
        """The result or a Failure, wrapped; None while the call is still running."""
        try:
            while self._connection.poll():
                message = self._connection.recv()
                if self._ready:
                    self.busy = False
                    self.seconds = time.monotonic() - self._started
                    return (message,)
                self._ready, self._started = True, time.monotonic()
        except (EOFError, ConnectionError):
            return (self._autopsy(),)
        if time.monotonic() - self._started < (self._limit if self._ready else _START_SECONDS):
            return None
        self.stop()
        if not self._ready:
            raise ResourceError(f"a measuring process did not start within {_START_SECONDS:.0f} s")
        return (Failure("timeout", f"it did not finish within {self._limit:.1f} s"),)

    def fileno(self) -> int:
        return self._connection.fileno()

    def _autopsy(self) -> Failure:
        assert self._process is not None
        code = self._process.wait()
        self._errors.seek(max(self._errors.seek(0, os.SEEK_END) - 800, 0))
        output = self._errors.read().decode(errors="replace").strip()
        self.stop()
        if code == -signal.SIGKILL:
            return Failure("resources", "its process was killed, perhaps for lack of memory")
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        details = f"({cause}){output and ': '}{output}"
        if not self._ready:  # no candidate is to blame
            raise InternalError(f"a measuring process could not start {details}")
        return Failure("bug", f"its process died {details}")


def next_result(workers: Sequence[Worker], while_waiting: Callable[[], None]) -> tuple[Worker, Any]:
    """The first of the busy workers to finish. `while_waiting` may raise to give up."""
    while True:
        for worker in workers:
            if (result := worker.poll()) is not None:
                return worker, result[0]
        while_waiting()
        wait([worker.fileno() for worker in workers], _POLL_SECONDS)
