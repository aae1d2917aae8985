"""From a `records=` argument to a store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, TypeAlias

from loopwright.errors import InputError, ResourceError, UnsupportedError
from loopwright.records.store import Store

Records: TypeAlias = str | os.PathLike[str] | Store | Literal[False] | None


def default_location() -> str:
    """LOOPWRIGHT_RECORDS, else a file in the user's data folder."""
    if setting := os.environ.get("LOOPWRIGHT_RECORDS", "").strip():
        return setting
    from platformdirs import user_data_path

    return str(user_data_path("loopwright") / "records.db")


def service_url(records: Records) -> str | None:
    """The service's URL, if that is what `records` names."""
    if isinstance(records, Store):
        records = records.location
    location = default_location() if records is None else records
    if isinstance(location, str) and location.lower().startswith(("http://", "https://")):
        return location.rstrip("/")
    return None


def open_store(records: Records = None, *, create: bool = False) -> Store:
    """The store that `records` names, which the caller closes.

    A missing file is made if it is the default or `create` is set. False gives an empty store
    that keeps what is added until it is closed.
    """
    if isinstance(records, Store):
        return records
    if url := service_url(records):
        from loopwright.records.remote import RemoteStore

        return RemoteStore(url)
    if records is False:
        from loopwright.records.memory import MemoryStore

        return MemoryStore()
    if not isinstance(records, str | os.PathLike | None) or records == "":
        raise InputError(f"records= takes a path, a URL, or False for none, not {records!r}")
    if find_spec("_sqlite3") is None:
        raise UnsupportedError(
            "this Python was built without SQLite; pass records=False to keep no records"
        )
    from loopwright.records.sql import SqlStore

    try:
        location = default_location() if records is None else os.fspath(records)
        where = location if "://" in location else Path(location).expanduser().absolute()
    except (RuntimeError, OSError) as error:  # there is no such home, or no current folder
        raise ResourceError(f"cannot find the folder of the records: {error}") from None
    if "\0" in location:
        raise InputError(f"records= takes a path or a URL, not {location!r}")
    try:
        return SqlStore(where, create=create or records is None)
    except ResourceError as error:
        if records is not None:
            raise
        advice = "set LOOPWRIGHT_RECORDS to another place, or pass records=False to keep none"
        raise ResourceError(f"{error}; {advice}") from error


@contextmanager
def open_records(records: Records = None, *, create: bool = False) -> Iterator[Store]:
    """`open_store` for a `with` block. A store that was passed in stays open."""
    store = open_store(records, create=create)
    try:
        yield store
    finally:
        if store is not records:
            store.close()
