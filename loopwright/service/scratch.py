"""Temporary folders for requests, which do not outlive a server that is killed.

A folder is locked while it is in use. The system drops the lock with its process, so any folder
that can be locked was left behind.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

_PREFIX = "loopwright-request-"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    while True:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        with _claimed(folder) as is_ours:
            if is_ours:  # or else a sweep came between making it and locking it
                yield folder
                return


def sweep() -> None:
    """Remove the folders of servers that have died."""
    with contextlib.suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError), _claimed(folder):  # it may be another user's
                pass


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[bool]:
    """Whether the folder could be locked. If so, it is removed at the end."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            is_locked = filelock.lock_descriptor(descriptor, blocking=False)
        except FileNotFoundError:
            is_locked = False
        if is_locked:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield is_locked and folder.exists()
