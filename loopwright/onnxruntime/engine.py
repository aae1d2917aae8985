"""The part of a session that is Loopwright's: a compiled model, called by onnxruntime's rules."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from loopwright.api.model_cache import digest_of
from loopwright.api.opening import open_onnx
from loopwright.api.request import Request
from loopwright.onnxruntime import sampling
from loopwright.onnxruntime.description import describe
from loopwright.onnxruntime.errors import InvalidArgument, NoSuchFile
from loopwright.onnxruntime.options import SessionOptions, fixed_dimensions, threads_of
from loopwright.onnxruntime.values import ELEMENT_TYPES, content_of
from loopwright.target import host_target

_DTYPES = {
    f"tensor({name})": np.dtype(dtype)
    for dtype, (_, name) in ELEMENT_TYPES.items()
    if name != "string"
}


def name_of(model: str | bytes) -> str:
    return f"the model of {len(model)} bytes" if isinstance(model, bytes) else model


class Engine:
    def __init__(self, model: str | bytes, options: SessionOptions) -> None:
        #: By its absolute path, since a later compile may follow a `chdir`.
        self.source = model if isinstance(model, bytes) else os.fspath(Path(model).absolute())
        self.name = name_of(model)
        self.threads = threads_of(options)
        try:
            self._digest = digest_of(self.source)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise NoSuchFile(f"cannot read the model {model!s}: {reason}") from None
        self.description = found = describe(self.source, self._digest, fixed_dimensions(options))
        inputs = (*found.inputs, *found.overridable_initializers)
        self._dtypes = {each.name: _DTYPES.get(each.type) for each in inputs}
        self.compile()

    def compile(self) -> None:
        """With the default records as they are now."""
        request = Request(None, (host_target(),), self.threads)
        self.model = open_onnx(self.source, request, self._digest)

    def is_unchanged(self) -> bool:
        """Whether the file still holds the model that was opened."""
        try:
            return digest_of(self.source) == self._digest
        except OSError:
            return False

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Any]:
        values = {}
        for name, value in feed.items():
            is_plain = type(value) is np.ndarray and value.dtype is self._dtypes.get(name)
            values[name] = value if is_plain else self._checked(name, content_of(value))
        started = time.perf_counter()
        outputs = self.model.run(values, names or None)
        for samples in sampling.ACTIVE:
            samples.add(self, values, time.perf_counter() - started)
        return outputs

    def _checked(self, name: str, value: Any) -> Any:
        """onnxruntime converts lists, and no array, not even to a wider type."""
        wanted = self._dtypes.get(name)
        if wanted is not None and isinstance(value, np.ndarray) and value.dtype != wanted:
            raise InvalidArgument(f"input {name!r} must be {wanted}, but it is {value.dtype}")
        return value
