"""Uploads in the database and on disk. A model is an ONNX file, or a zip of one with its data."""

import errno
import hashlib
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from sqlalchemy import Connection, Table, insert, select

from loopwright.errors import InputError, LoopwrightError
from loopwright.records.database import reporting
from loopwright.records.sql import SqlStore
from loopwright.service.settings import Limits
from loopwright.service.tables import model_chunks, sample_chunks

CHUNK_BYTES = 4 << 20
PLAIN_NAME = "uploaded-model.onnx"  # of an upload that is no zip file
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")  # no ONNX file starts so
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def hash_of(upload: Path) -> str:
    with upload.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_chunks(connection: Connection, table: Table, upload: Path, **owner: str) -> None:
    with upload.open("rb") as file:
        for place, data in enumerate(iter(lambda: file.read(CHUNK_BYTES), b"")):
            connection.execute(insert(table), owner | {"place": place, "data": data})


def fetch_sample(store: SqlStore, model: str, sample: str, path: Path) -> None:
    _read_chunks(store, sample_chunks, path, model=model, sample=sample)
    if hash_of(path) != sample:
        raise InputError(f"the sample {sample[:12]} has been deleted or damaged; upload it again")


def _read_chunks(store: SqlStore, table: Table, path: Path, **owner: str) -> None:
    """Write an upload to `path`, one chunk in memory at a time."""
    chunk = select(table.c.data).filter_by(**owner)
    with reporting(store.location), store.engine.connect() as connection, path.open("wb") as file:
        place = 0
        while data := connection.scalar(chunk.where(table.c.place == place)):
            file.write(data)
            place += 1


@contextmanager
def stored_model(
    store: SqlStore, model: Mapping[str, Any], folder: Path, limits: Limits
) -> Iterator[Path]:
    """The ONNX file of a `schemas.Model`, unpacked in `folder`."""
    upload = folder / "stored"
    _read_chunks(store, model_chunks, upload, model=model["id"])
    if hash_of(upload) != model["id"]:
        raise InputError(f"{model['name']} has been deleted or damaged; upload it again")
    with unpacked(upload, model["name"], limits) as path:
        yield path


@contextmanager
def unpacked(upload: Path, name: str, limits: Limits) -> Iterator[Path]:
    """Messages name files as the user knows them, not by where the server keeps them."""
    folder = upload.with_name("model")
    try:
        yield _unpack(upload, folder, name, limits)
    except LoopwrightError as error:
        message = str(error).replace(f"{folder}/{PLAIN_NAME}", name)
        error.args = (message.replace(f"{folder}/", "").replace(str(folder), name),)
        raise


def _unpack(upload: Path, folder: Path, name: str, limits: Limits) -> Path:
    """The ONNX file, in a new folder that holds only what was uploaded.

    The importer reads external data from the model's folder alone, so that is all that it sees.
    """
    folder.mkdir()
    with upload.open("rb") as file:
        is_archive = file.read(4) in _ZIP_MAGIC
    if not is_archive:
        (folder / PLAIN_NAME).hardlink_to(upload)
        return folder / PLAIN_NAME
    try:
        with zipfile.ZipFile(upload) as archive:
            return _extract(archive, folder, name, limits)
    except InputError:
        raise
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            raise
        raise InputError(f"cannot unpack {name}: {error}") from None


def _extract(archive: zipfile.ZipFile, folder: Path, title: str, limits: Limits) -> Path:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not member.filename.startswith("__MACOSX/")
    ]
    # Reading a member stops at the size that it declares.
    total = sum(member.file_size for member in members)
    limits.check("upload_bytes", total, "the zip file unpacks to {} bytes")
    found = [member.filename for member in members if member.filename.lower().endswith(".onnx")]
    if len(found) != 1:
        raise InputError(f"a zip file needs exactly one .onnx file; {title} has {len(found)}")
    for member in members:
        name = PurePosixPath(member.filename)
        if name.is_absolute() or ".." in name.parts:
            raise InputError(f"the zip file's member {member.filename!r} lies outside its folder")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, (folder / name).open("xb") as copy:
            shutil.copyfileobj(source, copy)  # always a plain file, even if it claims to be a link
    return folder / found[0]
