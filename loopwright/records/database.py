"""Connections to SQLite and PostgreSQL that behave alike under many processes."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import sqlalchemy as sa

from loopwright.errors import InputError, LoopwrightError, ResourceError, UnsupportedError

BUSY_SECONDS = 600  # a writer may have to wait for the import of a million records
# SQLite calls these only a "disk I/O error".
_FAILED_WRITES = ("SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_FSYNC")
_NO_ROOM = ("SQLITE_FULL", *_FAILED_WRITES)
_OLDEST_SQLITE = (3, 25)  # for window functions
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "9p", "ceph", "lustre", "gpfs", "beegfs"),
    *("fuse.sshfs", "fuse.glusterfs"),
)
# PostgreSQL's codes for missing rights, a read-only server, and no schema to make tables in.
_REFUSALS = ("42501", "25006", "3F000")
_BAD_TEXT = ("22001", "22021", "22P05")  # too long for, or outside, the database's encoding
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
    if "@" in (url.host or ""):
        raise InputError("the records' URL has an @ in its password; write it as %40")
    if url.get_backend_name() in ("postgres", "postgresql"):
        if url.drivername != "postgresql+psycopg2":  # which works as well
            url = url.set(drivername="postgresql+psycopg")
        # Left to a database whose encoding is SQL_ASCII, the driver would give bytes for text.
        return url.update_query_dict({"client_encoding": "utf8"})
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise InputError("an SQLite URL must name a file; records=False keeps no records")
        return url.set(database=str(Path(url.database).absolute()))
    raise UnsupportedError(
        f"records live in SQLite, PostgreSQL or a service (http://), not {url.drivername!r}"
    )


def require_sqlite(version: tuple[int, int], user: str, way_out: str) -> None:
    if sqlite3.sqlite_version_info < version:
        raise UnsupportedError(
            f"{user} needs SQLite {version[0]}.{version[1]} or later, and this Python has "
            f"{'.'.join(map(str, sqlite3.sqlite_version_info))}; {way_out}"
        )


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
        except sa.exc.ArgumentError as error:
            raise InputError(f"the records' URL is malformed: {error}") from None
    require_sqlite(_OLDEST_SQLITE, "a file of records", "use PostgreSQL, or records=False")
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
        connection.execute("PRAGMA journal_size_limit = 16777216")  # or one upload's log stays
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def is_on_network(file: Path) -> bool:
    import psutil

    real = file.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in _NETWORK_FILE_SYSTEMS


def choose_journal(engine: sa.Engine) -> None:
    """Set how an SQLite file is written. The setting stays in the file.

    A write-ahead log lets readers and the writer work at once. It relies on shared memory, so
    machines that share a file over a network would damage the file with it.
    """
    if (file := file_of(engine.url)) is None:
        return
    mode, deadline = "DELETE" if is_on_network(file) else "WAL", time.monotonic() + 30
    while True:
        try:
            with engine.connect() as connection:
                connection.exec_driver_sql(f"PRAGMA journal_mode = {mode}")
            return
        except sa.exc.OperationalError as error:  # this one statement ignores the busy timeout
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            if mode != "WAL":  # only the file's last user can end its log
                return
            time.sleep(0.02)


@contextmanager
def writing(engine: sa.Engine, *, alone: bool = False) -> Iterator[sa.Connection]:
    """A write transaction. Those that run `alone` take turns, as all do in SQLite."""
    try:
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
    except sa.exc.OperationalError as error:
        if getattr(error.orig, "sqlite_errorname", "") in _NO_ROOM:
            # What was written of the transaction would stay in the log, and keep the disk full.
            with suppress(sa.exc.DBAPIError), engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
        raise


@contextmanager
def reporting(location: str) -> Iterator[None]:
    """Raise a failure of the database as a LoopwrightError. Bad SQL remains our bug."""
    try:
        yield
    except sa.exc.SQLAlchemyError as error:
        if (explained := explain(error, location)) is None:
            raise
        raise explained from error


def explain(error: Exception, location: str) -> LoopwrightError | None:
    """The user's error for a failure of the database; None if it is a bug of ours."""
    if isinstance(error, sa.exc.TimeoutError):
        return ResourceError(f"every connection to the records at {location} is busy")
    if not isinstance(error, sa.exc.DBAPIError):
        return None
    cause, state = " ".join(str(error.orig).split()), getattr(error.orig, "sqlstate", None)
    if type(error.orig) is sqlite3.DatabaseError:
        return InputError(f"{location} is damaged, or is not a records database: {cause}")
    if state in _BAD_TEXT:
        return InputError(f"the database at {location} cannot hold this text: {cause}")
    if getattr(error.orig, "sqlite_errorname", "") in _FAILED_WRITES:
        cause += "; is the disk full?"
    connecting = error.statement is None
    failed = isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError)
    if failed or connecting or error.connection_invalidated or state in _REFUSALS:
        return ResourceError(f"cannot use the records at {location}: {cause}")
    return None
