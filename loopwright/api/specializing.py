"""ONNX models in which an input's value or shape decides an axis or a rank.

Such a model has no one graph, so it is compiled when it is called, once for each such value.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Never, NoReturn

import numpy as np

from loopwright.errors import InputError, InternalError, UnsupportedError
from loopwright.frontend import Declaration, NeedsValues, import_model, signature
from loopwright.frontend.source import folder_of, read_model
from loopwright.graph import ir
from loopwright.keywords import checking_keywords, require_known
from loopwright.runtime.arrays import as_array
from loopwright.vm.boundary import in_order
from loopwright.vm.model import KernelTiming, Model
from loopwright.vm.program import Port, TensorSpec

MAX_VERSIONS = 32

Feeds = Mapping[str, Any] | Sequence[Any]


class OnnxSource:
    """A parsed model, and the inputs that it has so far turned out to be specialised on."""

    def __init__(self, model: Any) -> None:
        self.proto, self.folder = read_model(model), folder_of(model)
        self.values: list[str] = []
        self.shapes: list[str] = []

    def ports(self) -> tuple[list[Port], list[Port]]:
        inputs, outputs = signature(self.proto)
        return list(map(_port, inputs)), list(map(_port, outputs))

    def general_module(self, watch: Callable[..., None] | None = None) -> ir.Module:
        """The one that serves every call, or else NeedsValues. `watch` is that of `Folder`."""
        return import_model(self.proto, folder=self.folder and self.folder._replace(watch=watch))

    def module(self, arrays: Mapping[str, np.ndarray]) -> ir.Module:
        while True:
            values = {name: arrays[name] for name in self.values}
            shapes = {name: arrays[name].shape for name in self.shapes}
            try:
                return import_model(self.proto, folder=self.folder, values=values, shapes=shapes)
            except NeedsValues as need:
                if {*need.names} <= {*values} and {*need.shapes} <= {*shapes}:
                    raise InternalError(f"the importer asks again: {need}") from None
                self.values += [name for name in need.names if name not in values]
                self.shapes += [name for name in need.shapes if name not in shapes]

    def key(self, arrays: Mapping[str, np.ndarray]) -> Hashable:
        values = tuple((arrays[name].shape, arrays[name].tobytes()) for name in self.values)
        return values, tuple(arrays[name].shape for name in self.shapes)


def arrays_of(inputs: Sequence[Port], feeds: Feeds) -> dict[str, np.ndarray]:
    return {
        port.name: as_array(value, port.dtype or "", f"input {port.name!r}")
        for port, value in zip(inputs, in_order(inputs, feeds), strict=True)
    }


def import_for(model: Any, sample: Feeds | None) -> ir.Module:
    """The module that serves a sample's call, or with no sample every call."""
    source = OnnxSource(model)
    try:
        if sample is None:
            return source.general_module()
        return source.module(arrays_of(source.ports()[0], sample))
    except NeedsValues as need:
        raise InputError(f"{need}, so tuning it needs sample inputs; pass inputs=") from None


@checking_keywords
class SpecializingModel(Model):
    """Holds a model for each of the most recent specialisations. What is asked about code, such as
    `kernels`, is answered for the one that ran last."""

    def __init__(
        self, source: OnnxSource, reason: str, compile_module: Callable[[ir.Module], Model]
    ) -> None:
        self.inputs, self.outputs = source.ports()
        self.kernels = []
        self._source, self._reason, self._compile = source, reason, compile_module
        self._versions: OrderedDict[Hashable, Model] = OrderedDict()
        self._compiling = threading.Lock()

    def _version(self, feeds: Feeds) -> tuple[Model, dict[str, np.ndarray]]:
        source, arrays = self._source, arrays_of(self.inputs, feeds)
        with self._compiling:
            # Copies, so that what was compiled is what runs, whatever the caller does meanwhile.
            arrays.update({name: arrays[name].copy() for name in source.values})
            if (model := self._versions.pop(source.key(arrays), None)) is None:
                model = self._compile(source.module(arrays))
            self._versions[source.key(arrays)] = model
            if len(self._versions) > MAX_VERSIONS:
                self._versions.popitem(last=False)
            self.kernels = model.kernels
        return model, arrays

    def run(self, feeds: Feeds = (), **unknown: Never) -> list[Any]:
        require_known("Model.run", ["feeds"], unknown)
        model, arrays = self._version(feeds)
        return model.run(arrays)

    def profile(self, feeds: Feeds, repeat: int = 10) -> list[KernelTiming]:
        model, arrays = self._version(feeds)
        return model.profile(arrays, repeat)

    def reset(self) -> None:
        with self._compiling:
            for model in self._versions.values():
                model.reset()

    def __getattr__(self, name: str) -> Any:
        if name not in ("program", "threads", "memory_limit", "_variants", "_executor", "_turn"):
            raise AttributeError(name)
        if not self._versions:
            raise UnsupportedError(f"{self._reason}, so it has no code before its first call")
        return getattr(next(reversed(self._versions.values())), name)

    def to_bytes(self) -> NoReturn:
        raise UnsupportedError(
            f"{self._reason}, so the model is compiled when it is called and cannot be saved; "
            "export it with that input as a constant"
        )

    def save(self, path: Any) -> NoReturn:
        self.to_bytes()

    def __repr__(self) -> str:
        return f"<Model {self.inputs} -> {self.outputs}, compiled when called: {self._reason}>"

    __str__ = __repr__


def _port(declared: Declaration) -> Port:
    name, dtype, shape = declared
    extents = [e if e is None or isinstance(e, int) else str(e) for e in shape or ()]
    return Port(name, TensorSpec(dtype or "?", tuple(None if e == "?" else e for e in extents)))
