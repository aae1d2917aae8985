"""Where an ONNX model came from, so that a later compile reads the same model or fails."""

from __future__ import annotations

import hashlib
import mmap
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from loopwright.errors import InputError

_LARGE = 16 << 20  # bytes


@dataclass(frozen=True)
class Origin:
    """A file with the digests of all that it held, or a private copy of a model that has none."""

    model: Any  # an absolute path, a buffer or a ModelProto
    digest: str = ""
    #: Each part of the external data: its file, offset, length and digest.
    parts: frozenset[tuple[str, int, int, str]] = frozenset()

    @staticmethod
    def of_file(path: Any, digest: str, reads: Iterable[Sequence[Any]]) -> Origin:
        """`reads` are those of the cache's `Dependencies`."""
        parts = frozenset((named, *rest) for named, _, *rest in reads)
        return Origin(Path(path).absolute(), digest, parts)

    @staticmethod
    def of_bytes(data: bytes) -> Origin:
        """A large model waits in a file without a name, so that it takes no memory."""
        if len(data) < _LARGE:
            return Origin(data)
        try:
            with tempfile.TemporaryFile() as file:
                file.write(data)
                file.flush()
                return Origin(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        except OSError:
            return Origin(data)

    def check_file(self, digest: str) -> None:
        if digest != self.digest:
            raise _changed(self.model)

    def check_part(self, named: Path, found: Path, offset: int, data: np.ndarray) -> None:
        digest = hashlib.sha256(data.data).hexdigest()
        if (str(named), offset, data.nbytes, digest) not in self.parts:
            raise _changed(named)


def _changed(path: Path) -> InputError:
    return InputError(f"{path} has changed since the model was compiled; call lw.compile again")
