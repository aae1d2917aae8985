"""The lock that keeps one machine from timing two things at once."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from loopwright.errors import ResourceError

_POLL_SECONDS = 0.01


@contextmanager
def machine_lock(while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold the lock; `while_waiting` may raise to give up. It is freed if the process dies."""
    # Not the temporary folder of the environment, which differs between users of one machine.
    path = os.environ.get("LOOPWRIGHT_LOCK") or "/tmp/loopwright-timing.lock"
    with ExitStack() as held:
        # A waiter holds the queue, so the owner cannot take the lock again ahead of it.
        with _locked(f"{path}.queue", while_waiting):
            held.enter_context(_locked(path, while_waiting))
        yield


@contextmanager
def _locked(path: str, while_waiting: Callable[[], None]) -> Iterator[None]:
    descriptor = _open(path)
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                while_waiting()
                time.sleep(_POLL_SECONDS)
            except OSError as error:  # as on some network file systems
                raise _unusable(path, error) from None
        try:
            yield
        finally:  # closing is not enough while a forked child has the descriptor too
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def _open(path: str) -> int:
    try:
        try:  # Linux refuses O_CREAT on another user's file in /tmp
            return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        except FileNotFoundError:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT, 0o644)
    except OSError as error:
        raise _unusable(path, error) from None
    with suppress(OSError):  # a strict umask would keep every other user from tuning
        os.fchmod(descriptor, 0o644)
    return descriptor


def _unusable(path: str, error: OSError) -> ResourceError:
    return ResourceError(
        f"cannot open the timing lock {path}: {error.strerror}; "
        "set LOOPWRIGHT_LOCK to a local file that every tuner on this machine can read"
    )
