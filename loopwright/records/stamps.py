"""Telling that a file of records is as it was, without the time that importing SQLAlchemy takes.

Only the file's status is read: closing a file would drop the locks that SQLite holds on it.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from loopwright.records.opening import Records, default_location

_SECOND = 10**9
_TICK = _SECOND // 20  # more than the step of the clock that dates files


def stamp_of(records: Records) -> list[Any] | None:
    """JSON values that will differ after any change to the records, or None if there are none."""
    with contextlib.suppress(OSError, RuntimeError, TypeError, ValueError):
        location = default_location() if records is None else os.fspath(records)  # type: ignore[arg-type]
        if "://" in location:
            return None
        file, now = Path(location).expanduser().resolve(), time.time_ns()
        # Changes wait in the log until they are moved into the file, so the log comes first.
        with contextlib.suppress(FileNotFoundError):
            if Path(f"{file}-wal").stat().st_size:
                return None
        status = file.stat()
        # A second change in the same tick would get the same time. Some file systems count seconds.
        tick = _TICK if status.st_mtime_ns % _SECOND else 2 * _SECOND
        times = status.st_mtime_ns, status.st_ctime_ns
        if now - max(times) > tick:
            return [str(file), status.st_ino, status.st_size, *times]
    return None


def lasting_stamp_of(records: Records) -> list[Any] | None:
    """A stamp to keep. A network file system may report a status that is out of date."""
    if (stamp := stamp_of(records)) is None:
        return None
    from loopwright.records.database import is_on_network

    return None if is_on_network(Path(stamp[0])) else stamp
