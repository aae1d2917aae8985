"""The tuning service: an HTTP API, a dashboard, and workers that take jobs from a queue."""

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
) -> None:
    """Run the API and `workers` local workers until SIGINT or SIGTERM."""
    _require_extra()
    from loopwright.service.server import run_server

    run_server(records, host, port, workers)


def work(records: str | PathLike[str] | None = None, threads: int | None = None) -> None:
    """Tune the jobs of this machine's target until SIGINT or SIGTERM."""
    _require_extra()
    from loopwright.service.worker import run_worker

    run_worker(records, threads)


def _require_extra() -> None:
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise UnsupportedError(
            f"the service needs {', '.join(missing)}; install Loopwright with its `service` extra"
        )
