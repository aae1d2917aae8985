"""From an upload to a model on disk: an ONNX file, or a zip of one with its external data."""

import errno
import hashlib
import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from sqlalchemy import select

from loopwright.errors import InputError
from loopwright.records.database import reporting
from loopwright.records.sql import SqlStore
from loopwright.service.settings import Limits
from loopwright.service.tables import model_chunks

_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")  # no ONNX file starts so
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def hash_of(upload: Path) -> str:
    with upload.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fetch(store: SqlStore, model: str, path: Path) -> None:
    """Write the upload to `path`, one chunk in memory at a time."""
    chunk = select(model_chunks.c.data).where(model_chunks.c.model == model)
    with reporting(store.location), store.engine.connect() as connection, path.open("wb") as file:
        place = 0
        while data := connection.scalar(chunk.where(model_chunks.c.place == place)):
            file.write(data)
            place += 1
    if hash_of(path) != model:
        raise InputError(f"the model {model} has been deleted or damaged; upload it again")


def unpack(upload: Path, limits: Limits) -> Path:
    """The ONNX file, in a new folder beside `upload` that holds only what was uploaded.

    The importer reads external data from the model's folder alone, so that is all that it sees.
    """
    folder = upload.with_name("model")
    folder.mkdir()
    with upload.open("rb") as file:
        is_archive = file.read(4) in _ZIP_MAGIC
    if not is_archive:
        (folder / "model.onnx").hardlink_to(upload)
        return folder / "model.onnx"
    try:
        with zipfile.ZipFile(upload) as archive:
            return _extract(archive, folder, limits)
    except InputError:
        raise
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            raise
        raise InputError(f"cannot unpack the zip file: {error}") from None


def _extract(archive: zipfile.ZipFile, folder: Path, limits: Limits) -> Path:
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
        raise InputError(f"a zip file must hold exactly one .onnx file, not {len(found)}")
    for member in members:
        name = PurePosixPath(member.filename)
        if name.is_absolute() or ".." in name.parts:
            raise InputError(f"the zip file's member {member.filename!r} lies outside its folder")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, (folder / name).open("xb") as copy:
            shutil.copyfileobj(source, copy)  # always a plain file, even if it claims to be a link
    return folder / found[0]
