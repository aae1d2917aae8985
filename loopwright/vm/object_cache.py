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
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import platformdirs

FORMAT = 1
MAX_BYTES = 256 << 20

_SUFFIX = ".lwobj"
_DIGEST_BYTES = 32
_CODE_GENERATOR = ("compute_dag", "loop_state", "lowering", "target")


class ObjectCache:
    """With no folder, it holds nothing."""

    def __init__(self, folder: Path | None, max_bytes: int = MAX_BYTES) -> None:
        self.folder, self.max_bytes = folder, max_bytes
        self._grew = False

    @staticmethod
    def from_environment() -> ObjectCache:
        """LOOPWRIGHT_CACHE names the folder, or is "off"; the default is the user's cache."""
        setting = os.environ.get("LOOPWRIGHT_CACHE", "").strip()
        if setting == "off":
            return ObjectCache(None)
        return ObjectCache(Path(setting or platformdirs.user_cache_dir("loopwright")) / "objects")

    def key(self, *parts: Any) -> str:
        return hashlib.sha256(json.dumps([_compiler_digest(), *parts]).encode()).hexdigest()[:32]

    def get(self, key: str) -> tuple[Any, list[bytes]] | None:
        """The description and the pieces of code that were stored under the key."""
        if self.folder is None:
            return None
        path = self.folder / (key + _SUFFIX)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        payload = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] != _checksum(key, payload):
            return None
        with contextlib.suppress(OSError):
            path.touch()  # so that pruning takes the least recently used
        header, _, code = payload.partition(b"\n")
        description, ends = json.loads(header)
        return description, [code[a:b] for a, b in zip([0, *ends], ends, strict=False)]

    def put(self, key: str, description: Any, pieces: Sequence[bytes]) -> None:
        if self.folder is None:
            return
        ends = [sum(map(len, pieces[: place + 1])) for place in range(len(pieces))]
        payload = b"".join([json.dumps([description, ends]).encode(), b"\n", *pieces])
        with contextlib.suppress(OSError):  # a full or read-only disk costs only time
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, partial = tempfile.mkstemp(_SUFFIX, "partial-", self.folder)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_checksum(key, payload) + payload)
                Path(partial).replace(self.folder / (key + _SUFFIX))
            finally:
                Path(partial).unlink(missing_ok=True)
            self._grew = True

    def prune(self) -> None:
        """If anything was added, removes the least recently used entries until the rest fit."""
        if self.folder is None or not self._grew:
            return
        self._grew = False
        entries = []
        for path in self.folder.glob("*" + _SUFFIX):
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
def _compiler_digest() -> str:
    digest = hashlib.sha256(f"{FORMAT} {llvmlite.__version__}".encode())
    package = Path(__file__).parents[1]
    files = [path for folder in _CODE_GENERATOR for path in (package / folder).rglob("*.py")]
    for path in sorted(
        [*files, package / "__init__.py", *Path(__file__).parent.glob("kernel*.py")]
    ):
        digest.update(path.read_bytes())
    return digest.hexdigest()
