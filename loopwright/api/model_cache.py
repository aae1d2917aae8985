"""Whole executables on disk, so that compiling an unchanged ONNX file again costs only a load.

Object code alone spares neither importing onnx, nor the graph passes, nor packing the weights. An
entry is found by the file's place and the options. It lists all else that the compile looked at
(the bytes of each file, and each answer of the records), and is used only if all that is the same.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loopwright.api.origin import Origin
from loopwright.api.request import Request
from loopwright.errors import InputError, LoopwrightError
from loopwright.graph.tracing.operator import OVERRIDES, SHAPE_FUNCTIONS
from loopwright.records import Record, Store, open_records
from loopwright.scheduler.rules.space import has_user_rules
from loopwright.target import host_target
from loopwright.target.backend import backend_of
from loopwright.vm.compiler.object_cache import ObjectCache, source_digest
from loopwright.vm.executable import file as executable
from loopwright.vm.executable.file import Executable
from loopwright.vm.program import Program

MAX_BYTES = 1 << 30

_CHUNK_BYTES = 256 << 10


class Dependencies:
    """What one compile read from outside, apart from the model's own file."""

    def __init__(self) -> None:
        self.reads: list[tuple[str, str, int, int, str]] = []
        self.queries: list[tuple[list[str] | None, dict[str, Any], list[str]]] = []
        self.complete = True

    def saw_data(self, named: Path, found: Path, offset: int, data: np.ndarray) -> None:
        digest = hashlib.sha256(data.data).hexdigest()
        self.reads.append((str(named.absolute()), str(found), offset, data.nbytes, digest))


class WatchedStore:
    """A store that adds each answer of `bests` to the dependencies. Any other query, such as the
    search for a replacement when a record does not replay, keeps the model out of the cache."""

    def __init__(self, store: Store, dependencies: Dependencies) -> None:
        self._store, self._dependencies = store, dependencies

    def bests(self, keys: Iterable[str] | None = None, **filters: Any) -> list[Record]:
        listed = None if keys is None else list(keys)
        found = self._store.bests(listed, **filters)
        self._dependencies.queries.append((listed, filters, [record.id for record in found]))
        return found

    def __getattr__(self, name: str) -> Any:
        self._dependencies.complete = False
        return getattr(self._store, name)


class Hit(NamedTuple):
    variants: list[Executable]
    origin: Origin


class ModelEntry:
    """The cache's place for one file and one set of options."""

    def __init__(self, path: Path, request: Request, files: ObjectCache) -> None:
        self._path, self._records, self._cache = path, request.records, files
        self._digest = _digest_of(path)
        options = replace(request.options, memory_limit=None)
        settings = replace(request, records=request.records is False, options=options)
        self._key = files.key(
            source_digest("."),
            [metadata.version(package) for package in ("numpy", "onnx")],
            [str(path.parent.resolve()), str(path.resolve()), repr(host_target()), repr(settings)],
        )

    @staticmethod
    def of(model: Any, request: Request) -> ModelEntry | None:
        """None where the result depends on something that cannot be compared later."""
        files = ObjectCache.from_environment("models", MAX_BYTES)
        extended = OVERRIDES or SHAPE_FUNCTIONS or has_user_rules()
        on_gpu = not all(backend_of(target).is_host for target in request.targets)
        if files.folder is None or extended or on_gpu or request.options.executor != "vm":
            return None
        if isinstance(request.records, Store):  # the service: no copy may outlive a deleted upload
            return None
        try:
            json.dumps(request.dims)  # only plain values print in full
            return ModelEntry(Path(model), request, files) if Path(model).is_file() else None
        except (TypeError, ValueError, OSError, metadata.PackageNotFoundError):
            return None

    def get(self, recompile: Callable[[], Sequence[Program]]) -> Hit | None:
        """`recompile` is called only if the C export asks for LLVM text, which is not stored."""
        if (found := self._cache.get(self._key)) is None:
            return None
        stored, (header,) = found
        try:
            if not self._is_current(**stored):
                return None
            variants = executable.read(self._cache.file(self._name(stored)), header)
        except (OSError, RuntimeError, LoopwrightError):  # compiling names it, if it is the user's
            return None
        recompile = cache(recompile)
        variants = [Executable(_with_llvm(v.program, recompile), v.host_code) for v in variants]
        return Hit(variants, Origin.of_file(self._path, self._digest, stored["reads"]))

    def put(self, variants: Sequence[Executable], dependencies: Dependencies) -> None:
        size = sum(array.nbytes for variant in variants for array in variant.program.constants)
        if not dependencies.complete or size > self._cache.max_bytes * 3 // 4:
            return
        stored = {
            "digest": self._digest,
            "reads": dependencies.reads,
            "queries": dependencies.queries,
        }
        with contextlib.suppress(OSError):
            if _digest_of(self._path) != self._digest:  # it was written to meanwhile
                return
            if earlier := self._cache.get(self._key):
                self._cache.file(self._name(earlier[0])).unlink(missing_ok=True)
            chunks = executable.encode(variants)
            self._cache.write(self._name(stored), chunks)
            # The header holds the checksum, and so tells this executable from any other.
            self._cache.put(self._key, stored, chunks[:1])
            self._cache.prune()

    def _name(self, stored: Any) -> str:
        """The executable's file name hashes its dependencies, so no race can mismatch the two."""
        return f"{self._cache.key(self._key, stored)}.lwx"

    def _is_current(self, digest: str, reads: list[Any], queries: list[Any]) -> bool:
        if digest != self._digest:
            return False
        for named, found, offset, length, expected in reads:
            file = Path(named).resolve()
            if str(file) != found or _digest_of(file, offset, length) != expected:
                return False
        with open_records(self._records) as store:
            return all(
                [record.id for record in store.bests(keys, **filters)] == ids
                for keys, filters, ids in queries
            )


def _digest_of(path: Path, offset: int = 0, length: int | None = None) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        left = os.fstat(file.fileno()).st_size if length is None else length
        file.seek(offset)
        while chunk := file.read(min(left, _CHUNK_BYTES)):
            digest.update(chunk)
            left -= len(chunk)
    return digest.hexdigest()


def _with_llvm(program: Program, recompile: Callable[[], Sequence[Program]]) -> Program:
    """The program with kernels that can give their LLVM text, as freshly compiled ones can."""
    kernels = [replace(k, llvm=partial(_llvm, k.native.symbol, recompile)) for k in program.kernels]
    return replace(program, kernels=tuple(kernels))


def _llvm(symbol: str, recompile: Callable[[], Sequence[Program]]) -> str:
    for kernel in (kernel for program in recompile() for kernel in program.kernels):
        # A symbol is a hash of all that decides its code.
        if kernel.native.symbol == symbol and kernel.llvm:
            return kernel.llvm()
    raise InputError("the model's file or its records have changed since; compile it again")
