"""The child processes that handle what users send, under a memory limit and without the tokens."""

import contextlib
import resource
import sys
import time
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

from loopwright.errors import InternalError, ResourceError
from loopwright.service.scratch import sweep
from loopwright.service.settings import GIB, TOKEN_VARIABLES, LimitError, Limits
from loopwright.system.processes import CallError, ChildDiedError, ChildProcess, ChildTimeoutError


class Sandbox(ChildProcess):
    """Runs the functions of one module, whose results must be JSON values."""

    def __init__(self, module: str, memory_bytes: int = 0, max_bytes: float = GIB) -> None:
        super().__init__(
            setup=partial(_enter, module, memory_bytes),
            cleanup=_sweep_after_parent,
            environment=dict.fromkeys(TOKEN_VARIABLES),
            trusted=False,
            max_bytes=max_bytes,  # Python seldom gives memory back
        )

    def run(self, function: str, arguments: dict[str, Any], **options: Any) -> Any:
        """The function's result, or its error raised again here. `options` are those of `call`."""
        try:
            return self.call(function, (), arguments, grace_seconds=3, poll_seconds=0.25, **options)
        except CallError as error:
            kind, message = error.nearest(LimitError, OSError, MemoryError), error.message
            if kind is OSError:
                raise system_failure(error.strerror or message) from None
            if kind is MemoryError:
                self.close()
            elif kind is InternalError:
                print(*error.frames, error, sep="", file=sys.stderr)
                message = str(error)
            raise kind(message) from None


@contextlib.contextmanager
def naming_limits(limits: Limits, doing: str, time_limit: str) -> Iterator[None]:
    """Raise a sandbox's overrun or death as a LimitError. `time_limit` names one of the limits."""
    memory = limits.describe("memory_bytes")
    try:
        yield
    except ChildTimeoutError:
        raise LimitError(f"{doing} took more seconds than {limits.describe(time_limit)}") from None
    except MemoryError:
        raise LimitError(f"{doing} needs more bytes of memory than {memory}") from None
    except ChildDiedError as error:  # native libraries abort when they get no memory
        raise LimitError(f"the process {doing} {error}; its memory has {memory}") from None


def system_failure(reason: object) -> ResourceError:
    """A full disk, say. The file's name is left out, since it means nothing to a client."""
    return ResourceError(f"the service cannot do this now: {reason}")


def _enter(module: str, memory_bytes: int) -> dict[str, Any]:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if memory_bytes:
        with contextlib.suppress(ValueError):  # a lower hard limit stays; macOS refuses any
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    return vars(import_module(module))


def _sweep_after_parent() -> None:
    time.sleep(0.05)  # the system may close a dead parent's socket before it drops its locks
    sweep()
