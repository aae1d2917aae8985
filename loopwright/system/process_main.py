"""The main loop of a worker process. It talks only to its parent, over an inherited socket."""

import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from loopwright.cuda.runtime.driver import WatchdogError
from loopwright.errors import LoopwrightError, ResourceError, ScheduleError
from loopwright.system.processes import Failure


def serve(descriptor: int) -> None:
    threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    # XGBoost imports scikit-learn if it can, for wrappers that are not used here. That would take
    # three times as long as the rest of it.
    sys.modules["sklearn"] = None  # type: ignore[assignment]
    for module in ("binary", "bench"):  # before the first call's time limit starts
        import_module(f"loopwright.scheduler.measure.{module}")
    gc.freeze()
    gc.set_threshold(50_000)  # compiling makes many small objects, and few cycles
    connection: Connection[Any, Any] = Connection(descriptor)
    try:
        connection.send("ready")
        while True:
            connection.send(_call(*connection.recv()))
    except (EOFError, ConnectionError):
        return


def _call(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    try:
        return function(*args)
    except ScheduleError as error:
        return Failure("illegal", str(error))
    except WatchdogError as error:
        return Failure("timeout", str(error))
    except (ResourceError, MemoryError) as error:
        return Failure("resources", str(error) or "out of memory")
    except LoopwrightError as error:
        return Failure("input", str(error))
    except Exception as error:
        where = "".join(traceback.format_tb(error.__traceback__)[-3:])
        return Failure("bug", f"{type(error).__name__}: {error}\n{where}")


def _die_with_parent(parent: int) -> None:
    """A kernel that never returns would otherwise outlive a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
