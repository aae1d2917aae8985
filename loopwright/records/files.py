"""The file of an SQLite store: where it may go, and making it whole or not at all."""

import contextlib
import os
import secrets
from pathlib import Path

from loopwright.errors import InputError, ResourceError
from loopwright.records import database, schema
from loopwright.records.migrating import migrate

_COMPANIONS = ("-wal", "-shm", "-journal")  # what SQLite keeps beside a file


def prepare_file(file: Path, create: bool) -> bool:
    """Make the file if it is missing and wanted; whether tables that it lacks may be made."""
    try:
        if file.is_dir():
            raise InputError(f"{file} is a folder; name a file for the records")
        if file.exists():
            return create or file.stat().st_size == 0
        if not create:
            raise InputError(f"there are no records at {file}; tune with records= first")
        file.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(file.parent, os.W_OK):  # SQLite would only say that it cannot open it
            raise ResourceError(f"cannot make the records at {file}: its folder is read-only")
    except OSError as error:
        raise ResourceError(f"cannot make the records at {file}: {error.strerror}") from error
    with database.reporting(str(file)):
        _make(Path(os.path.realpath(file)))
    return True


def _make(file: Path) -> None:
    """Make the tables under a private name: a half-made file that others may have opened could
    not be removed. If the result cannot be linked into place, SQLite makes the file there."""
    partial = file.with_name(f".{secrets.token_hex(8)}.partial")
    engine = database.connect(database.resolve_url(partial))
    try:
        migrate(engine, schema.MIGRATIONS, schema.VERSION_TABLE, schema.HEAD)
        with engine.connect() as connection:  # closing does it too, but hides a failure
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
        engine.dispose()
        # SQLite drops the log of a deleted database beside an empty file, but replays it otherwise.
        if not any(os.path.lexists(f"{file}{suffix}") for suffix in _COMPANIONS):
            # Unlike a rename, a link never replaces a file that another process has just made.
            with contextlib.suppress(OSError):
                os.link(partial, file)
    finally:
        engine.dispose()
        for suffix in ("", *_COMPANIONS):
            with contextlib.suppress(OSError):
                Path(f"{partial}{suffix}").unlink()
