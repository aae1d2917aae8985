"""Building kernels on every core. The work is mostly Python, so the helpers are processes."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from loopwright.errors import ResourceError
from loopwright.system import dump
from loopwright.target import resolve_threads
from loopwright.vm.compiler.kernel_code import Built, Job
from loopwright.vm.compiler.object_cache import compiler_digest

MAX_HELPERS = 7
#: A helper takes half a second to start, so less work than this is done alone.
WORTH_SECONDS = 1.5

_LOOK_SECONDS = 0.2
_USUAL_SECONDS = 0.1  # for one job, until some have been timed
_JOB_SECONDS = 600.0


def build_all(jobs: Sequence[Job]) -> list[Built]:
    """What a helper fails to build is built here, so errors are the same with and without them."""
    pool = _Pool(jobs)
    # Helpers cannot print, so a dump is made by this process alone.
    count = 0 if dump.enabled() else min(resolve_threads(None) - 1, len(jobs) - 1, MAX_HELPERS)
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


def _prepare_helper() -> None:
    gc.freeze()
    gc.set_threshold(50_000)  # compiling makes many small objects, and few cycles


class _Pool:
    """A queue of jobs, which the main thread and a thread for each helper process empty."""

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
        from loopwright.system.processes import CallError, compiler_process

        helper = compiler_process(_prepare_helper)
        call = partial(helper.call, seconds=_JOB_SECONDS, should_stop=lambda: self.abandoned)
        with contextlib.suppress(CallError, ResourceError, OSError), contextlib.closing(helper):
            # It takes no job until it is up, and none if the package was replaced meanwhile.
            if call(compiler_digest, should_stop=self.drained.is_set) == compiler_digest():
                self.work(lambda job: call(Job.build, (job,)))

    def _seconds_left(self) -> float:
        spent = max(time.monotonic() - self._started, _USUAL_SECONDS)
        return spent / (len(self.built) + 1) * len(self._waiting)
