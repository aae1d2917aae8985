"""The `.lwx` file: programs with their machine code and weights. docs/formats.md describes it."""

from __future__ import annotations

import io
import json
import mmap
import os
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright import __version__
from loopwright.errors import InputError, ResourceError, UnsupportedError
from loopwright.lowering.abi import ALIGNMENT
from loopwright.runtime import buffers
from loopwright.runtime.files import as_path
from loopwright.target.cuda import CudaTarget
from loopwright.vm import encoding
from loopwright.vm.program import Program

FORMAT = 1

_MAGIC = b"\x89LWX\r\n\x1a\n"  # as in PNG, a transfer in text mode spoils it
_HEADER = struct.Struct("<8sIIQQ32x")  # magic, format, checksum, file size, offset of the index
_CHECKED_FROM = 16
_CHUNK_BYTES = 256 << 10


class Executable:
    """A program and the translation of its bytecode, which is made when it is first needed."""

    def __init__(self, program: Program, host_code: Sequence[bytes] | None = None) -> None:
        self.program = program
        self._host_code = () if isinstance(program.target, CudaTarget) else host_code  # interpreted

    @property
    def host_code(self) -> Sequence[bytes]:
        if self._host_code is None:
            from loopwright.vm.native.translate import host_code

            self._host_code = host_code(self.program)
        return self._host_code


class Sections:
    """Byte arrays laid end to end, each aligned. Equal ones are stored once."""

    def __init__(self, start: int) -> None:
        self.chunks: list[Any] = []
        self.end = start
        self._seen: dict[tuple[int, int], list[tuple[np.ndarray, int]]] = {}

    def store(self, data: np.ndarray) -> int:
        alike = self._seen.setdefault((data.size, zlib.crc32(data.data)), [])
        for other, offset in alike:
            if np.array_equal(other, data):
                return offset
        offset, padding = self.end, -data.size % ALIGNMENT
        alike.append((data, offset))
        self.chunks += [data.data, bytes(padding)]
        self.end += data.size + padding
        return offset


def encode(variants: Sequence[Executable]) -> list[Any]:
    """The file's bytes, in chunks that share memory with the weights."""
    sections = Sections(_HEADER.size)
    content = encoding.encode([(v.program, v.host_code) for v in variants], sections.store)
    index = json.dumps({"loopwright": __version__, **content}, separators=(",", ":")).encode()
    sizes = sections.end + len(index), sections.end
    checksum = zlib.crc32(_HEADER.pack(_MAGIC, FORMAT, 0, *sizes)[_CHECKED_FROM:])
    for chunk in (*sections.chunks, index):
        checksum = zlib.crc32(chunk, checksum)
    return [_HEADER.pack(_MAGIC, FORMAT, checksum, *sizes), *sections.chunks, index]


def read(path: str | os.PathLike[str]) -> list[Executable]:
    """The weights stay in the file, mapped read-only, so every process shares one copy."""
    name = as_path(path)
    try:
        with name.open("rb") as file:
            if not file.seekable():
                return decode(file.read(), str(name))
            index = _verify(file, str(name))
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    except OSError as error:
        raise ResourceError(f"cannot read {name}: {error.strerror or error}") from None
    return _parse(np.frombuffer(mapping, np.uint8), index, str(name))


def decode(data: bytes, name: str = "the data") -> list[Executable]:
    index = _verify(io.BytesIO(data), name)
    return _parse(buffers.aligned(np.frombuffer(data, np.uint8)), index, name)


def _verify(file: io.BufferedIOBase, name: str) -> int:
    """The offset of the index. It reads in chunks: touching the mapping would make every weight
    resident, even the rows of an embedding that no call ever needs."""
    header = file.read(_HEADER.size)
    if not header.startswith(_MAGIC):
        is_onnx = name.lower().endswith(".onnx")
        advice = "; give an ONNX model to lw.compile or `loopwright compile` first" * is_onnx
        raise InputError(f"{name} is not a Loopwright executable{advice}")
    if len(header) < _HEADER.size:
        raise InputError(f"{name} is damaged: it ends inside its header")
    _, version, expected, size, index = _HEADER.unpack(header)
    if version != FORMAT:
        raise UnsupportedError(
            f"{name} has format {version}, but this version of Loopwright reads {FORMAT}; "
            "upgrade Loopwright, or compile the model again"
        )
    checksum, found = zlib.crc32(header[_CHECKED_FROM:]), len(header)
    chunk = memoryview(bytearray(_CHUNK_BYTES))
    while count := file.readinto(chunk):
        checksum, found = zlib.crc32(chunk[:count], checksum), found + count
    if found != size:
        raise InputError(f"{name} is damaged: it has {found} bytes, but should have {size}")
    if checksum != expected:
        raise InputError(f"{name} is damaged: its checksum does not match")
    return int(index)


def _parse(memory: np.ndarray, index: int, name: str) -> list[Executable]:
    try:
        content = encoding.decode(json.loads(memory[index:].tobytes()), memory)
        variants = [Executable(program, host_code) for program, host_code in content]
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise InputError(f"{name} is damaged: its index cannot be read ({error!r})") from None
    if not variants or not all(isinstance(variant.program, Program) for variant in variants):
        raise InputError(f"{name} is damaged: it holds no program")
    return variants
