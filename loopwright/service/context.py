"""What the routes share: the database, and the child processes that handle users' input."""

import asyncio
import shutil
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from loopwright.errors import ResourceError
from loopwright.records.database import reporting
from loopwright.service.catalog import Catalog
from loopwright.service.database import Database
from loopwright.service.fleet import Fleet
from loopwright.service.jobs import Jobs
from loopwright.service.models import Models
from loopwright.service.samples import Samples
from loopwright.service.sandbox import Sandbox, naming_limits
from loopwright.service.scratch import scratch_folder, sweep
from loopwright.service.settings import Limits
from loopwright.target import host_target

HANDLERS = "loopwright.service.handlers"
CHILDREN = 2  # of each pool
LOOKUP_THREADS = 3


class HandlerPool:
    """Runs the functions of handlers.py in sandboxes. A waiting request holds no thread."""

    def __init__(self, database: Database, limits: Limits) -> None:
        self._limits = limits
        self._setting = {"database": database.url, "limits": asdict(limits)}
        self._all = [Sandbox(HANDLERS, limits.memory_bytes) for _ in range(CHILDREN)]
        self._idle = list(self._all)  # the one used last is used next, so the other seldom starts
        self._threads = ThreadPoolExecutor(CHILDREN)

    def warm(self) -> None:
        self._idle[-1].start()

    async def run(self, function: str, doing: str, time_limit: str, /, **arguments: Any) -> Any:
        """`doing` says what, for messages; `time_limit` names one of the limits."""
        call = partial(self._call, function, arguments, getattr(self._limits, time_limit))
        with naming_limits(self._limits, doing, time_limit):
            return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    def _call(self, function: str, arguments: dict[str, Any], seconds: float) -> Any:
        sandbox = self._idle.pop()
        try:
            return sandbox.run(function, self._setting | arguments, seconds=seconds)
        finally:
            self._idle.append(sandbox)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for sandbox in self._all:
            sandbox.kill()


class Service:
    def __init__(self, database: Database, limits: Limits) -> None:
        sweep()
        self.database = database
        self.store = database.store
        self.limits = limits
        self.target = host_target().name
        self.jobs = Jobs(database, limits)
        self.fleet = Fleet(database, limits)
        self.models = Models(database)
        self.samples = Samples(database, limits)
        self.catalog = Catalog(database.engine)
        with reporting(self.store.location):
            self.catalog.catch_up()
        # Two pools, so that a long compile never delays a tuner that is storing its records.
        self.handlers = HandlerPool(database, limits)
        self.model_handlers = HandlerPool(database, limits)
        # `best` never waits behind other requests, and more threads would only fight over the GIL.
        self.lookups = ThreadPoolExecutor(LOOKUP_THREADS)
        self.stopping = threading.Event()

    def close(self) -> None:
        self.stopping.set()
        self.lookups.shutdown(wait=False, cancel_futures=True)
        self.handlers.close()
        self.model_handlers.close()

    @asynccontextmanager
    async def upload(self, request: Request, limit: str = "upload_bytes") -> AsyncIterator[Path]:
        """The request's body, as a file in a folder of its own."""
        with ExitStack() as stack:
            try:
                with TemporaryFile() as body:  # it has no name until it is whole
                    async for chunk in request.stream():
                        size = body.tell() + len(chunk)
                        self.limits.check(limit, size, "the body has at least {} bytes")
                        await run_in_threadpool(body.write, chunk)
                    body.seek(0)
                    path = stack.enter_context(scratch_folder()) / "upload"
                    with path.open("wb") as file:
                        await run_in_threadpool(shutil.copyfileobj, body, file)
            except OSError as error:
                raise ResourceError(f"cannot keep the upload: {error.strerror}") from error
            yield path


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
