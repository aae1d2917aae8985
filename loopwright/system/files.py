"""Writing a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from loopwright.errors import InputError, ResourceError

_HUGE_PAGE_BYTES = 2 << 20


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"expected the path of a file, not {path!r:.80}")
    return Path(path)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` when the block ends without an error.

    A process that has the old file open keeps seeing the old bytes.
    """
    given = as_path(path)
    try:
        if given.exists() and not given.is_file():  # renaming would destroy a device or a pipe
            with given.open("wb") as file:
                yield file
        else:
            with _staged(Path(os.path.realpath(given))) as file:
                yield file
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"cannot write {given}: there is no folder {given.parent}") from None
    except IsADirectoryError:
        raise InputError(f"cannot write {given}: it is a folder") from None
    except OSError as error:
        raise ResourceError(f"cannot write {given}: {error.strerror or error}") from None


def write_for_mapping(file: BinaryIO, chunks: Iterable[Any]) -> None:
    """Write whole 2 MiB blocks, which Linux can then cache, and map, as huge pages."""
    block = bytearray()
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            room = _HUGE_PAGE_BYTES - len(block)
            block += rest[:room]
            rest = rest[room:]
            if len(block) == _HUGE_PAGE_BYTES:
                file.write(block)
                block.clear()
    file.write(block)
    file.flush()


@contextlib.contextmanager
def _staged(final: Path) -> Iterator[BinaryIO]:
    partial = final.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if final.exists():
            shutil.copymode(final, partial)
        partial.replace(final)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
