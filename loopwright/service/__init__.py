"""The tuning service: an HTTP API, a dashboard, and workers that take jobs from a queue."""

from collections.abc import Callable
from importlib.util import find_spec
from os import PathLike

from loopwright.errors import UnsupportedError

__all__ = ["serve", "work"]

_EXTRA = ("dbos", "fastapi", "jinja2", "prometheus_client", "uvicorn")


def serve(
    records: str | PathLike[str] | None = None,
    host: str = "127.0.0.1",
    port: int = 8642,
    workers: int = 1,
    announce: Callable[[str], None] | None = None,
) -> None:
    """Run the API and `workers` local workers until SIGINT or SIGTERM.

    Once it listens, its address is given to `announce`, or else printed.
    """
    _require_extra()
    from loopwright.service.server import run_server

    run_server(records, host, port, workers, announce or _print_address)


def work(
    records: str | PathLike[str] | None = None,
    threads: int | None = None,
    target: str | None = None,
) -> None:
    """Tune the jobs of one target, by default this machine's CPU, until SIGINT or SIGTERM."""
    _require_extra()
    from loopwright.service.worker import run_worker

    run_worker(records, threads, target=target)


def _print_address(url: str) -> None:
    print(f"Loopwright is serving at {url}", flush=True)


def _require_extra() -> None:
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise UnsupportedError(
            f"the service needs {', '.join(missing)}; install Loopwright with its `service` extra"
        )
