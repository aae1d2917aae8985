"""Building kernels on every core. The work is mostly Python, so the helpers are processes."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from loopwright.errors import InternalError, ResourceError
from loopwright.target import resolve_threads
from loopwright.vm.compiler.kernel_code import Built, Job
from loopwright.vm.compiler.object_cache import compiler_digest

MAX_HELPERS = 7
#: A helper takes half a second to start, so less work than this is done alone.
WORTH_SECONDS = 1.5

_LOOK_SECONDS = 0.2
_JOB_SECONDS = 600.0


def build_all(jobs: Sequence[Job]) -> list[Built]:
    """What a helper fails to build is built here, so errors are the same with and without them."""
    pool = _Pool(jobs)
    count = min(resolve_threads(None) - 1, len(jobs) - 1, MAX_HELPERS)
    threads = [threading.Thread(target=pool.assist, args=(n,), daemon=True) for n in range(count)]
    try:
        for thread in threads:
            with contextlib.suppress(RuntimeError):  # no more threads are allowed
                thread.start()
        pool.work(Job.build)
    except BaseException:
        pool.abandoned = True
        raise
    finally:
        pool.drained.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    return [pool.built.get(job) or job.build() for job in jobs]


class _Dismissed(Exception):
    """The helper has failed, or is no longer needed."""


class _Pool:
    def __init__(self, jobs: Sequence[Job]) -> None:
        # The longest schedules first, so that nobody is left with one of them at the end.
        self._waiting = deque(sorted(jobs, key=lambda job: -len(job.notes["variants"])))
        self._started = time.monotonic()
        self.built: dict[Job, Built] = {}
        self.drained, self.abandoned = threading.Event(), False

    def work(self, build: Callable[[Job], Built]) -> None:
        while True:
            try:
                job = self._waiting.popleft()
            except IndexError:
                return
            self.built[job] = build(job)

    def assist(self, number: int) -> None:
        while self._seconds_left() < WORTH_SECONDS * (1 + number / 2):
            if self.drained.wait(_LOOK_SECONDS):
                return
        from loopwright.system.processes import Failure, Worker, next_result

        def call(unwanted: Callable[[], bool], function: Callable[..., Any], *args: Any) -> Any:
            def check() -> None:
                if unwanted():
                    raise _Dismissed

            check()
            worker.submit(function, args, _JOB_SECONDS)
            if isinstance(result := next_result([worker], check)[1], Failure):
                raise _Dismissed
            return result

        worker = Worker()
        try:
            # It takes no job until it is up, and none if the package was replaced meanwhile.
            if call(self.drained.is_set, compiler_digest) == compiler_digest():
                self.work(lambda job: call(lambda: self.abandoned, Job.build, job))
        except (_Dismissed, InternalError, ResourceError, OSError):
            return
        finally:
            worker.stop()

    def _seconds_left(self) -> float:
        return (time.monotonic() - self._started) / (len(self.built) + 1) * len(self._waiting)
