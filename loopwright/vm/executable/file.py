"""The `.lwx` file: programs with their machine code and weights. docs/formats.md describes it."""

from __future__ import annotations

import json
import os
import struct
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright import __version__
from loopwright.errors import InputError, ResourceError, UnsupportedError
from loopwright.lowering.abi import ALIGNMENT
from loopwright.runtime import buffers
from loopwright.system.files import as_path
from loopwright.target.backend import backend_of
from loopwright.vm.executable import encoding
from loopwright.vm.program import Program

FORMAT = 2  # a program of format 1 has no attributes

_MAGIC = b"\x89LWX\r\n\x1a\n"  # as in PNG, a transfer in text mode spoils it
_HEADER = struct.Struct("<8sIIQQ32x")  # magic, format, checksum, file size, offset of the index
_CHECKED_FROM = 16
_CHUNK_BYTES = 256 << 10


class Executable:
    """A program and the translation of its bytecode, which is made when it is first needed."""

    def __init__(self, program: Program, host_code: Sequence[bytes] | None = None) -> None:
        self.program = program
        # A program for a GPU is interpreted, so its bytecode is not translated.
        self._host_code = host_code if backend_of(program.target).is_host else ()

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


def read(path: str | os.PathLike[str], header: bytes | None = None) -> list[Executable]:
    """With `header`, the first chunk of `encode`, the file must be the one that began with it.

    The file is copied into memory, which forked processes share. Mapped pages would follow whatever
    is later written into the file, and would end the process with SIGBUS if it were cut short.
    """
    name = as_path(path)
    try:
        with name.open("rb") as file:
            found = file.read(_HEADER.size)
            if header is not None and found != header:
                raise InputError(f"{name} has been replaced by another file")
            length = os.fstat(file.fileno()).st_size if name.is_file() else None
            return _load(found, file.readinto, length, str(name))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    except OSError as error:
        raise ResourceError(f"cannot read {name}: {error.strerror or error}") from None


def decode(data: bytes | bytearray | memoryview, name: str = "the data") -> list[Executable]:
    view = memoryview(data)
    view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
    rest = view[_HEADER.size :]

    def read_into(chunk: memoryview) -> int:
        nonlocal rest
        count = min(len(chunk), len(rest))
        chunk[:count], rest = rest[:count], rest[count:]
        return count

    return _load(bytes(view[: _HEADER.size]), read_into, len(view), name)


def _load(
    header: bytes, read_into: Callable[[memoryview], int], length: int | None, name: str
) -> list[Executable]:
    """The checksum is taken of the very bytes that are kept, so no writer can slip in between.

    `read_into` gives what follows the header. `length` is None for a pipe.
    """
    expected, size, index = _unpack_header(header, name)
    if length is not None and length != size:
        raise InputError(f"{name} is damaged: it has {length} bytes, but should have {size}")
    try:
        memory = buffers.empty((size,), np.uint8)
    except ResourceError:
        raise ResourceError(f"there is no memory for the {size} bytes of {name}") from None
    checksum, found = zlib.crc32(header[_CHECKED_FROM:]), len(header)
    while count := read_into(memory.data[found : found + _CHUNK_BYTES]):
        checksum, found = zlib.crc32(memory.data[found : found + count], checksum), found + count
    if found != size:
        raise InputError(f"{name} is damaged: it has {found} bytes, but should have {size}")
    if read_into(memoryview(bytearray(1))):
        raise InputError(f"{name} is damaged: it has more than the {size} bytes that it should")
    if checksum != expected:
        raise InputError(f"{name} is damaged: its checksum does not match")
    memory[: len(header)] = np.frombuffer(header, np.uint8)
    memory.flags.writeable = False
    # Decoding leaves a reference cycle. With a strong reference in it, the weights would outlive
    # their model until the next full garbage collection.
    return _parse(weakref.proxy(memory), index, name)


def _unpack_header(header: bytes, name: str) -> tuple[int, int, int]:
    """The checksum, the size of the file, and the offset of the index."""
    if not header.startswith(_MAGIC):
        is_onnx = name.lower().endswith(".onnx")
        advice = "; give an ONNX model to lw.compile or `loopwright compile` first" * is_onnx
        raise InputError(f"{name} is not a Loopwright executable{advice}")
    if len(header) < _HEADER.size:
        raise InputError(f"{name} is damaged: it ends inside its header")
    _, version, checksum, size, index = _HEADER.unpack(header)
    if not 1 <= version <= FORMAT:
        raise UnsupportedError(
            f"{name} has format {version}, but this Loopwright reads formats 1 to {FORMAT}; "
            "upgrade Loopwright, or compile the model again"
        )
    return checksum, size, index


def _parse(memory: np.ndarray, index: int, name: str) -> list[Executable]:
    try:
        content = encoding.decode(json.loads(memory[index:].tobytes()), memory)
        variants = [Executable(program, host_code) for program, host_code in content]
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise InputError(f"{name} is damaged: its index cannot be read ({error!r})") from None
    if not variants or not all(isinstance(variant.program, Program) for variant in variants):
        raise InputError(f"{name} is damaged: it holds no program")
    return variants
