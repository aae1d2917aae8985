"""The child of a `Sandbox`: python -m loopwright.service.sandbox_child MODULE MEMORY_BYTES."""

import contextlib
import json
import os
import resource
import signal
import sys
import threading
import time
import traceback
from functools import cache
from importlib import import_module
from queue import SimpleQueue
from types import ModuleType
from typing import Any, TextIO

from loopwright.errors import LoopwrightError, ResourceError
from loopwright.service.scratch import sweep
from loopwright.service.settings import LimitError

#: Set when the parent wants the running call to return early.
STOP = threading.Event()


def main(module_name: str, memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if memory_bytes:
        with contextlib.suppress(ValueError):  # a lower hard limit stays; macOS refuses any
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    _replies()
    requests: SimpleQueue[dict[str, Any]] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    module = import_module(module_name)
    while True:
        reply = _answer(module, requests.get())
        _write(reply | {"peak_bytes": _peak_bytes()})


def note(progress: Any) -> None:
    """Tell the parent something before the call returns."""
    _write({"note": progress})


def _write(message: dict[str, Any]) -> None:
    print(json.dumps(message), file=_replies(), flush=True)


@cache
def _replies() -> TextIO:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing a library prints is taken for a reply
    return replies


def _listen(requests: SimpleQueue[dict[str, Any]]) -> None:
    try:
        # Not sys.stdin, whose lock a forked child would inherit while this thread holds it.
        for line in os.fdopen(os.dup(0), "rb"):
            message = json.loads(line)
            if "stop" in message:
                STOP.set()
            else:
                STOP.clear()
                requests.put(message)
    finally:  # The parent is gone, perhaps by kill -9: leave no file, and nothing running.
        time.sleep(0.05)  # the system may close its pipes before it drops its locks
        sweep()
        if os.getpgrp() == os.getpid():
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(0)


def _answer(module: ModuleType, request: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": getattr(module, request["function"])(**request["arguments"])}
    except LoopwrightError as error:
        return {"error": public_name(error), "message": str(error)}
    except OSError as error:
        return {"error": "ResourceError", "message": str(system_failure(error))}
    except MemoryError:
        return {"error": "MemoryError", "message": "out of memory"}
    except Exception as error:
        traceback.print_exc()
        return {"error": "InternalError", "message": f"{type(error).__name__}: {error}"}


def system_failure(error: OSError) -> ResourceError:
    """A full disk, say. The file's name is left out, since it means nothing to a client."""
    return ResourceError(f"the service cannot do this now: {error.strerror or error}")


def public_name(error: LoopwrightError) -> str:
    """The nearest class that the other side of a pipe knows."""
    return next(
        kind.__name__
        for kind in type(error).__mro__
        if kind is LimitError or kind.__module__ == LoopwrightError.__module__
    )


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


if __name__ == "__main__":
    # Run the module under its real name, so that those who import STOP share it.
    import_module("loopwright.service.sandbox_child").main(sys.argv[1], int(sys.argv[2]))
