"""Whole executables on disk, so that compiling an unchanged ONNX file again costs only a load.

Object code alone spares neither importing onnx, nor the graph passes, nor packing the weights. An
entry is found by the options, and by the file's place or the digest of the bytes given. It lists
all else that the compile looked at (the bytes of each file, and each answer of the records), and is
used only if all that is the same.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loopwright.api.origin import Origin
from loopwright.api.request import Request
from loopwright.errors import InputError, LoopwrightError
from loopwright.plan import Plan
from loopwright.records import Record, Store, open_records
from loopwright.records.stamps import lasting_stamp_of, stamp_of
from loopwright.target import host_target
from loopwright.target.backend import backend_of
from loopwright.vm.compiler.object_cache import ObjectCache, source_digest
from loopwright.vm.executable import file as executable
from loopwright.vm.executable.file import Executable
from loopwright.vm.program import Program

MAX_BYTES = 1 << 30

_CHUNK_BYTES = 256 << 10


class Dependencies:
    """What one compile read from outside."""

    def __init__(self) -> None:
        self.digest = ""  # of the model's own file
        self.reads: list[tuple[str, str, int, int, str]] = []
        self.queries: list[tuple[list[str] | None, dict[str, Any], list[str]]] = []
        self.plans: dict[str, list[str]] = {}  # the ids of each model's
        self.complete = True

    def saw_data(self, named: Path, found: Path, offset: int, data: np.ndarray) -> None:
        digest = hashlib.sha256(data.data).hexdigest()
        self.reads.append((str(named.absolute()), str(found), offset, data.nbytes, digest))


class WatchedStore:
    """A store that adds each answer of `bests` and `plans` to the dependencies. Any other query,
    such as the search for a replacement when a record does not replay, prevents caching."""

    def __init__(self, store: Store, dependencies: Dependencies) -> None:
        self._store, self._dependencies = store, dependencies

    def bests(self, keys: Iterable[str] | None = None, **filters: Any) -> list[Record]:
        listed = None if keys is None else list(keys)
        found = self._store.bests(listed, **filters)
        self._dependencies.queries.append((listed, filters, [record.id for record in found]))
        return found

    def plans(self, model: str) -> list[Plan]:
        found = self._store.plans(model)
        self._dependencies.plans[model] = [plan.id for plan in found]
        return found

    def __getattr__(self, name: str) -> Any:
        self._dependencies.complete = False
        return getattr(self._store, name)


class Hit(NamedTuple):
    variants: list[Executable]
    origin: Origin | None  # for a model whose file allows calls that its code cannot take


def model_shelf() -> ObjectCache:
    return ObjectCache.from_environment("models", MAX_BYTES)


class ModelEntry:
    """The cache's place for one model and one set of options."""

    def __init__(
        self, model: Path | bytes, digest: str, request: Request, files: ObjectCache
    ) -> None:
        self._model, self._digest, self._cache = model, digest, files
        self._records = request.records
        options = replace(request.options, memory_limit=None)
        settings = replace(request, records=request.records is False, options=options)
        place = [model.parent.resolve(), model.resolve()] if isinstance(model, Path) else [digest]
        self._key = files.key(
            source_digest("."),
            [np.__version__, _onnx_installation()],
            [*map(str, place), repr(host_target()), repr(settings)],
        )

    @staticmethod
    def of(model: Any, request: Request, digest: str | None = None) -> ModelEntry | None:
        """None where the result depends on something that cannot be compared later."""
        files = model_shelf()
        on_gpu = not all(backend_of(target).is_host for target in request.targets)
        if files.folder is None or _is_extended() or on_gpu or request.options.executor != "vm":
            return None
        if isinstance(request.records, Store):  # the service: no copy may outlive a deleted upload
            return None
        try:
            json.dumps(request.dims)  # only plain values print in full
            if not isinstance(model, bytes) and not (model := Path(model).absolute()).is_file():
                return None
            return ModelEntry(model, digest or digest_of(model), request, files)
        except (TypeError, ValueError, OSError):
            return None

    def get(self, recompile: Callable[[Origin], Sequence[Program]]) -> Hit | None:
        """`recompile` is called only if the C export asks for LLVM text, which is not stored."""
        if (found := self._cache.get(self._key)) is None:
            return None
        (facts, stamp), (header,) = found
        try:
            if facts["digest"] != self._digest or not all(map(_is_unchanged, facts["reads"])):
                return None
            is_stamped = stamp is not None and stamp == stamp_of(self._records)
            if not is_stamped and not self._confirm(facts, header, stamp):
                return None
            variants = executable.read(self._cache.file(self._name(facts)), header)
        except (OSError, RuntimeError, LoopwrightError):  # compiling names it, if it is the user's
            return None
        if isinstance(self._model, bytes):
            origin = Origin.of_bytes(self._model)
        else:
            origin = Origin.of_file(self._model, self._digest, facts["reads"])
        again = cache(partial(recompile, origin))
        variants = [Executable(_with_llvm(v.program, again), v.host_code) for v in variants]
        return Hit(variants, origin if facts["has_other_forms"] else None)

    def put(
        self, variants: Sequence[Executable], dependencies: Dependencies, has_other_forms: bool
    ) -> None:
        size = sum(array.nbytes for variant in variants for array in variant.program.constants)
        if not dependencies.complete or size > self._cache.max_bytes * 3 // 4:
            return
        if isinstance(self._model, Path) and dependencies.digest != self._digest:
            return  # the file was written to meanwhile
        facts = {
            "digest": self._digest,
            "reads": dependencies.reads,
            "queries": dependencies.queries,
            "plans": dependencies.plans,
            "has_other_forms": has_other_forms,
        }
        with contextlib.suppress(OSError, LoopwrightError):
            if earlier := self._cache.get(self._key):
                self._cache.file(self._name(earlier[0][0])).unlink(missing_ok=True)
            chunks = executable.encode(variants)
            self._cache.write(self._name(facts), chunks)
            # The header holds the checksum, and so tells this executable from any other.
            self._cache.put(self._key, [facts, None], chunks[:1])
            self._cache.prune()
            self._confirm(facts, chunks[0], None)

    def _name(self, facts: Any) -> str:
        """The executable's file name hashes its dependencies, so no race can mismatch the two."""
        return f"{self._cache.key(self._key, facts)}.lwx"

    def _confirm(self, facts: Any, header: bytes, stored_stamp: Any) -> bool:
        """Whether the records give the same answers. If so, the entry gets their stamp, which
        spares later processes these questions."""
        stamp = lasting_stamp_of(self._records)
        with open_records(self._records) as store:
            for keys, filters, ids in facts["queries"]:
                if [record.id for record in store.bests(keys, **filters)] != ids:
                    return False
            for model, ids in facts["plans"].items():
                if [plan.id for plan in store.plans(model)] != ids:
                    return False
        if stamp not in (None, stored_stamp):
            self._cache.put(self._key, [facts, stamp], [header])
        return True


def _is_extended() -> bool:
    """Whether a user has registered an operator, a shape function or a sketch rule. None can be
    registered in a module that was never imported."""
    operators = sys.modules.get("loopwright.graph.tracing.operator")
    rules = sys.modules.get("loopwright.scheduler.rules.space")
    tables = [getattr(operators, name, None) for name in ("OVERRIDES", "SHAPE_FUNCTIONS")]
    return any(tables) or bool(getattr(rules, "has_user_rules", bool)())


@cache
def _onnx_installation() -> list[object]:
    """Stands for the version of onnx, which takes longer to look up than a small model to load."""
    spec = find_spec("onnx")
    file = Path((spec and spec.origin) or __file__)
    return [str(file), file.stat().st_mtime_ns]


def _is_unchanged(read: Sequence[Any]) -> bool:
    named, found, offset, length, expected = read
    file = Path(named).resolve()
    return bool(str(file) == found and digest_of(file, offset, length) == expected)


def digest_of(source: str | Path | bytes, offset: int = 0, length: int | None = None) -> str:
    """Of the bytes, or of a part of the file."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    digest = hashlib.sha256()
    with Path(source).open("rb") as file:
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
