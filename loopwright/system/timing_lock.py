"""The lock that keeps one machine from timing two things at once."""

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
    import filelock

    def attempt(action: Callable[[], int]) -> int:
        try:
            return action()
        except OSError as error:  # some network file systems have no locks
            raise ResourceError(
                f"cannot open the timing lock {path}: {error.strerror}; "
                "set LOOPWRIGHT_LOCK to a local file that every tuner on this machine can read"
            ) from None

    with ExitStack() as stack:
        stack.callback(os.close, descriptor := attempt(lambda: _open(path)))
        while not attempt(lambda: filelock.lock_descriptor(descriptor, blocking=False)):
            while_waiting()
            time.sleep(_POLL_SECONDS)
        # Closing is not enough while a forked child has the descriptor too.
        stack.callback(filelock.unlock_descriptor, descriptor)
        yield


def _open(path: str) -> int:
    """All users share the file. That rules out `FileLock`, which refuses another user's."""
    try:  # Linux refuses O_CREAT on another user's file in /tmp
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT, 0o644)
    with suppress(OSError):  # a strict umask would keep every other user from tuning
        os.fchmod(descriptor, 0o644)
    return descriptor
