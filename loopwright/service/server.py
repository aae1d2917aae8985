"""`loopwright serve`: the API, and local workers that it keeps running."""

import contextlib
import socket
import threading
from collections.abc import Callable
from os import PathLike

import uvicorn

from loopwright.errors import InputError, ResourceError
from loopwright.service.app import create_app
from loopwright.service.context import Service
from loopwright.service.database import OUTAGES, Database, log
from loopwright.service.guard import is_loopback
from loopwright.service.settings import Limits, Tokens
from loopwright.service.worker import new_worker_id, on_termination, run_for_server, start_logging
from loopwright.system.process_main import finish_call
from loopwright.system.processes import CallError, ChildProcess

SHUTDOWN_SECONDS = 15  # for requests in progress, and then for the workers
RESTART_SECONDS = 1.0


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stopping: threading.Event) -> None:
        super().__init__(config)
        self._stopping = stopping

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stopping.set()  # event streams would otherwise hold the server open
        await super().shutdown(sockets)


def run_server(
    records: str | PathLike[str] | None,
    host: str,
    port: int,
    workers: int,
    announce: Callable[[str], None],
) -> None:
    tokens, limits = Tokens.from_environment(), Limits.from_environment()
    if not 0 <= workers <= 256:
        raise InputError(f"workers must be from 0 to 256, not {workers}")
    if not is_loopback(host) and not tokens.required:
        raise InputError(
            f"listening on {host!r} lets other machines in, which needs a token: "
            "set LOOPWRIGHT_TOKEN to a long random secret"
        )
    start_logging()
    with _listen(host, port) as listener, Database(records) as database:
        service = Service(database, limits)
        threads = [threading.Thread(target=service.fleet.watch, args=(service.stopping,))]
        threads += [threading.Thread(target=_keep_worker, args=(service,)) for _ in range(workers)]
        config = uvicorn.Config(
            create_app(service, tokens),
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        server = _Server(config, service.stopping)
        try:
            with on_termination(lambda: setattr(server, "should_exit", True)):
                for thread in threads:
                    thread.start()
                service.handlers.warm()
                name = f"[{host}]" if ":" in host else host
                address = f"http://{name}:{listener.getsockname()[1]}"
                announce(address)
                log.info("the records are in %s", database.store.location)
                server.run([listener])
        finally:
            service.close()
            for thread in threads:
                thread.join()


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InputError(f"a port is a number from 0 to 65535, not {port}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ResourceError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _keep_worker(service: Service) -> None:
    """Run one worker, and another whenever it dies."""
    stopping = service.stopping
    while not stopping.is_set():
        name, child = new_worker_id(), ChildProcess(cleanup=finish_call)
        try:
            with contextlib.closing(child):
                child.call(
                    run_for_server,
                    (service.database.url, name),
                    should_stop=stopping.is_set,
                    grace_seconds=SHUTDOWN_SECONDS,
                    poll_seconds=RESTART_SECONDS,
                )
        except CallError as error:
            log.error("the worker %s failed:\n%s%s", name, "".join(error.frames), error)
            with contextlib.suppress(*OUTAGES):
                service.fleet.leave(name, f"failed with {error.name}")
        except ResourceError as error:
            log.warning("the worker %s %s", name, error)
            with contextlib.suppress(*OUTAGES):
                service.fleet.leave(name, str(error))
        stopping.wait(RESTART_SECONDS)
