"""Connections to SQLite and PostgreSQL that behave alike under many processes."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import sqlalchemy as sa

from loopwright.errors import InputError, ResourceError, UnsupportedError

BUSY_SECONDS = 600  # a writer may have to wait for the import of a million records
# SQLite calls these only a "disk I/O error".
_FAILED_WRITES = ("SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_FSYNC")
_WRITE_LOCK = 0x4C57_5245  # any number that other users of the database are unlikely to pick


def resolve_url(where: str | Path) -> sa.URL:
    """The URL of a path or a URL, with an absolute file name and the driver that we install."""
    if isinstance(where, Path):
        return sa.URL.create("sqlite", database=str(where.absolute()))
    try:
        url = sa.make_url(where)
    except (sa.exc.ArgumentError, ValueError):
        # The text is left out, since it may hold a password.
        raise InputError(
            "the records' URL is malformed; one example is postgresql://user@host:5432/database"
        ) from None
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise InputError("an SQLite URL must name a file; records=False keeps no records")
        return url.set(database=str(Path(url.database).absolute()))
    if url.get_backend_name() != "postgresql":
        raise UnsupportedError(
            f"records live in SQLite, PostgreSQL or a service (http://), not {url.drivername!r}"
        )
    return url


def file_of(url: sa.URL) -> Path | None:
    return Path(url.database or "") if url.get_backend_name() == "sqlite" else None


def describe(url: sa.URL) -> str:
    if file := file_of(url):
        return str(file)
    return url.set(drivername="postgresql", query={}).render_as_string(hide_password=True)


def connect(url: sa.URL, *, reading: bool = False) -> sa.Engine:
    """An engine for `reading` makes one round trip a query: no transaction, and no ping first."""
    options: dict[str, Any] = {"isolation_level": "AUTOCOMMIT", "skip_autocommit_rollback": True}
    options = options if reading else {}
    if (file := file_of(url)) is None:
        timeout = {} if "connect_timeout" in url.query else {"connect_timeout": 10}
        try:
            return sa.create_engine(url, pool_pre_ping=not reading, connect_args=timeout, **options)
        except (ImportError, sa.exc.NoSuchModuleError) as error:
            raise UnsupportedError(
                f"no driver for PostgreSQL ({error}); install Loopwright's `service` extra"
            ) from None
    return sa.create_engine(url, creator=lambda: _open_file(file), max_overflow=-1, **options)


def _open_file(file: Path) -> sqlite3.Connection:
    # Even a reader of a WAL database makes files beside it, unless it is promised no writers.
    frozen = not os.access(file.parent, os.W_OK) and not Path(f"{file}-wal").exists()
    connection = sqlite3.connect(
        f"file:{quote(os.fsencode(file))}{'?immutable=1' * frozen}",
        uri=True,
        timeout=BUSY_SECONDS,
        check_same_thread=False,
    )
    try:
        connection.execute("PRAGMA synchronous = NORMAL")  # under WAL, this survives kill -9
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def use_write_ahead_log(engine: sa.Engine) -> None:
    """Let an SQLite file's readers and its writer work at once. The setting stays in the file."""
    deadline = time.monotonic() + 30
    while engine.name == "sqlite":
        try:
            with engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            return
        except sa.exc.OperationalError as error:  # this one statement ignores the busy timeout
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


@contextmanager
def writing(engine: sa.Engine, *, alone: bool = False) -> Iterator[sa.Connection]:
    """A write transaction. Those that run `alone` take turns, as all do in SQLite."""
    with engine.begin() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        elif alone:
            # The time limit keeps a paused process from holding the lock for ever.
            connection.exec_driver_sql(
                "SELECT set_config('idle_in_transaction_session_timeout', '30s', true), "
                f"pg_advisory_xact_lock({_WRITE_LOCK})"
            )
        yield connection


@contextmanager
def reporting(location: str) -> Iterator[None]:
    """Turn what can befall a database into the user's errors. Bad SQL remains our bug."""
    try:
        yield
    except sa.exc.TimeoutError as error:
        raise ResourceError(f"every connection to the records at {location} is busy") from error
    except sa.exc.DBAPIError as error:
        cause = " ".join(str(error.orig).split())
        if type(error.orig) is sqlite3.DatabaseError:
            raise InputError(
                f"{location} is damaged, or is not a records database: {cause}"
            ) from error
        if getattr(error.orig, "sqlite_errorname", "") in _FAILED_WRITES:
            cause += "; is the disk full?"
        refused = getattr(error.orig, "sqlstate", None) in ("42501", "25006")  # rights; read-only
        lost = error.connection_invalidated
        if refused or lost or isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError):
            raise ResourceError(f"cannot use the records at {location}: {cause}") from error
        raise
