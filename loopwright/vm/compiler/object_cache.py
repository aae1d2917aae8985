"""Object code on disk, so that compiling a model again skips lowering and LLVM.

An entry is one file, named by a hash of everything that decides its code, the compiler's own
source included. It is renamed into place whole and starts with a checksum, so processes can share
the folder, and a damaged entry is only a miss. The cache never makes a compile fail.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import platformdirs

from loopwright import _IMPORTED, __version__
from loopwright.system import dump

FORMAT = 1
MAX_BYTES = 256 << 20

_SUFFIX = ".lwobj"
_DIGEST_BYTES = 32
_CODE_GENERATOR = ("compute_dag", "cuda", "loop_state", "lowering", "script", "target", "vm")
_PACKAGE = Path(__file__).parents[2]


class ObjectCache:
    """With no folder, it holds nothing."""

    def __init__(self, folder: Path | None, max_bytes: int = MAX_BYTES) -> None:
        self.folder, self.max_bytes = folder, max_bytes
        self._grew = False

    @staticmethod
    def from_environment(subfolder: str = "objects", max_bytes: int = MAX_BYTES) -> ObjectCache:
        """LOOPWRIGHT_CACHE names the folder, or is "off"; the default is the user's cache."""
        setting = os.environ.get("LOOPWRIGHT_CACHE", "").strip()
        if setting == "off" or dump.enabled() or _was_replaced():
            return ObjectCache(None)
        home = Path(setting or platformdirs.user_cache_dir("loopwright"))
        return ObjectCache(home / subfolder, max_bytes)

    def key(self, *parts: Any) -> str:
        return hashlib.sha256(json.dumps([compiler_digest(), *parts]).encode()).hexdigest()[:32]

    def get(self, key: str) -> tuple[Any, list[bytes]] | None:
        """The description and the pieces of code that were stored under the key."""
        if self.folder is None:
            return None
        try:
            stored = self.file(key + _SUFFIX).read_bytes()
        except OSError:
            return None
        payload = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] != _checksum(key, payload):
            return None
        header, _, code = payload.partition(b"\n")
        description, ends = json.loads(header)
        return description, [code[a:b] for a, b in zip([0, *ends], ends, strict=False)]

    def put(self, key: str, description: Any, pieces: Sequence[bytes]) -> None:
        if self.folder is None:
            return
        ends = [sum(map(len, pieces[: place + 1])) for place in range(len(pieces))]
        payload = b"".join([json.dumps([description, ends]).encode(), b"\n", *pieces])
        self.write(key + _SUFFIX, [_checksum(key, payload), payload])

    def write(self, name: str, chunks: Iterable[Any]) -> None:
        """Stores a file as it is; whoever reads it must check it."""
        assert self.folder is not None
        with contextlib.suppress(OSError):  # a full or read-only disk costs only time
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, partial = tempfile.mkstemp(_SUFFIX, "partial-", self.folder)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.writelines(chunks)
                Path(partial).replace(self.folder / name)
            finally:
                Path(partial).unlink(missing_ok=True)
            self._grew = True

    def file(self, name: str) -> Path:
        """Where `write` puts it. It then counts as just used, so pruning takes it last."""
        assert self.folder is not None
        with contextlib.suppress(OSError):
            os.utime(self.folder / name)
        return self.folder / name

    def prune(self) -> None:
        """If anything was added, removes the least recently used entries until the rest fit."""
        if self.folder is None or not self._grew:
            return
        self._grew = False
        entries = []
        for path in self.folder.glob("*.lw*"):
            with contextlib.suppress(OSError):  # another process may be pruning too
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.max_bytes:
                with contextlib.suppress(OSError):
                    path.unlink()


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


@cache
def _was_replaced() -> bool:
    """Whether the source changed between the import and its digests, which are taken now."""
    try:
        sources, now = _sources(), time.time()
    except OSError:
        return True
    # A file from the future only shows that two clocks disagree.
    return any(_IMPORTED < written <= now for _, _, written in sources)


@cache
def compiler_digest() -> str:
    return f"{FORMAT} {__version__} {llvmlite.__version__} {source_digest(*_CODE_GENERATOR)}"


@cache
def source_digest(*folders: str) -> str:
    """A hash of the Python files in these folders of the package."""
    prefixes = tuple("" if folder == "." else folder + os.sep for folder in folders)
    digests = [digest for name, digest, _ in _sources() if name.startswith(prefixes)]
    return hashlib.sha256(b"".join(digests)).hexdigest()


@cache
def _sources() -> list[tuple[str, bytes, float]]:
    """Each Python file of the package: its relative path, its digest, and when it was written.

    Every start-up pays for this, and pathlib would make it three times as slow.
    """
    found, root = [], f"{_PACKAGE}{os.sep}"
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__"]
        for path in (os.path.join(folder, name) for name in names if name.endswith(".py")):  # noqa: PTH118
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                digest = hashlib.sha256(file.read()).digest()
                found.append((path.removeprefix(root), digest, os.fstat(file.fileno()).st_mtime))
    return sorted(found)
