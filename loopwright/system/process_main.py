"""The main loop of a `ChildProcess`, which talks only to its parent, over an inherited socket.

It runs as a script and needs only the standard library, so the child may be another Python.
"""

import contextlib
import json
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

#: Set when the parent wants the running call to return early, or has died.
STOP = threading.Event()

_calling = threading.Lock()
_reply: Callable[[str, Any], None]


def note(progress: Any) -> None:
    """Tell the parent something before the call returns."""
    _reply("note", progress)


def finish_call() -> None:
    """A `cleanup` that lets the running call end, though the parent has died."""
    with _calling:
        pass


def _serve(descriptor: int, parent: int) -> None:
    global _reply
    connection: Connection[Any, Any] = Connection(descriptor)
    setup, cleanup, trusted = pickle.loads(connection.recv_bytes())

    def reply(kind: str, value: Any) -> None:
        data = pickle.dumps((kind, value)) if trusted else json.dumps((kind, value)).encode()
        with contextlib.suppress(ConnectionError):  # the parent is dead, and `_listen` sees that
            connection.send_bytes(data)

    _reply = reply
    requests: SimpleQueue[bytes] = SimpleQueue()
    listening = connection, requests, parent, cleanup
    threading.Thread(target=_listen, args=listening, daemon=True).start()
    functions = setup and setup()
    reply("ready", None)
    while True:
        _answer(requests.get(), functions)


def _answer(request: bytes, functions: Any) -> None:
    try:
        function, args, keywords = pickle.loads(request)
        function = functions[function] if isinstance(function, str) else function
        with _calling:
            _reply("result", function(*args, **keywords))
    except Exception as error:
        ours = ("builtins", "loopwright")
        kinds = [k.__name__ for k in type(error).__mro__ if k.__module__.split(".")[0] in ours]
        frames = traceback.format_tb(error.__traceback__)
        reason = getattr(error, "strerror", None)
        _reply("error", (type(error).__name__, str(error), kinds, frames, reason))


def _listen(
    connection: Any, requests: SimpleQueue[bytes], parent: int, cleanup: Callable[[], object] | None
) -> None:
    """Queue requests until the parent dies, and then end this process, whatever it is running."""
    try:
        # A fork of the parent can keep the socket open, so its end is not the only sign of death.
        while os.getppid() == parent:
            if not connection.poll(1):
                continue
            if request := connection.recv_bytes():
                STOP.clear()
                requests.put(request)
            else:
                STOP.set()
    finally:
        STOP.set()
        try:
            if cleanup is not None:
                cleanup()
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    # Code that imports STOP or `note` must get this module, and not a second copy of it.
    sys.modules["loopwright.system.process_main"] = sys.modules[__name__]
    _serve(int(sys.argv[1]), int(sys.argv[2]))
