"""The one database that holds the records, the jobs and the queue."""

import logging
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import sqlalchemy
from sqlalchemy import Connection, Double, exc, func, literal_column, select

from loopwright.errors import InputError, ResourceError
from loopwright.records import default_location, open_store, service_url
from loopwright.records.database import reporting, require_sqlite
from loopwright.records.migrating import migrate
from loopwright.records.sql import SqlStore
from loopwright.service import tables
from loopwright.service.queue import Queue

log = logging.getLogger("loopwright.service")

if TYPE_CHECKING:
    Row: TypeAlias = sqlalchemy.Row[*tuple[Any, ...]]
else:  # SQLAlchemy 2.0 spells the parameters differently
    Row = sqlalchemy.Row

#: What a database that is down, restarting or full raises.
OUTAGES = (exc.OperationalError, exc.InterfaceError, exc.TimeoutError, ResourceError)

_OLDEST_SQLITE = (3, 35)  # DBOS uses RETURNING
_CLOCKS = {
    "sqlite": "(julianday('now') - 2440587.5) * 86400.0",
    "postgresql": "extract(epoch from clock_timestamp())::float8",
}


class Database:
    """Opening it creates or upgrades every table."""

    def __init__(self, records: str | PathLike[str] | None) -> None:
        if service_url(records):
            raise InputError(
                "a server or worker needs the database itself, not the service at an http:// URL; "
                "give it a file or a postgresql:// URL"
            )
        if not str(default_location() if records is None else records).startswith("postgres"):
            way_out = "give it a postgresql:// URL, or use a later Python"
            require_sqlite(_OLDEST_SQLITE, "the service's queue of jobs", way_out)
        store = open_store(records, create=True)
        if not isinstance(store, SqlStore):
            raise InputError("the service needs a database that several processes can open")
        self.store = store
        self.engine = store.engine
        folder = Path(__file__).parent / "migrations"
        with reporting(store.location):
            migrate(self.engine, folder, tables.VERSION_TABLE, tables.REVISION)
            url = self.engine.url
            if not url.database:  # PostgreSQL has a default, but DBOS needs the name
                with self.engine.connect() as connection:
                    url = url.set(database=connection.scalar(select(func.current_database())))
            self.url = url.render_as_string(hide_password=False)
            self.queue = Queue(self.url)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.queue.close()
        self.store.close()


def now(connection: Connection) -> float:
    clock = literal_column(_CLOCKS[connection.dialect.name], Double)
    return float(connection.execute(select(clock)).scalar_one())


def storable(text: str, length: int = 2000) -> str:
    """Users' text, without the NULs and lone surrogates that a database refuses."""
    return text[:length].replace("\0", "\\0").encode(errors="backslashreplace").decode()
