"""ONNX models that are compiled when they are called.

If an input's value or shape decides an axis or a rank, the model has no one graph, and is compiled
once for each such value. So it is for each set of defaults that is fed, and for each set of
dimension names whose sizes differ.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

from loopwright.api.model_cache import Dependencies
from loopwright.api.origin import Origin
from loopwright.errors import (
    InputError,
    InternalError,
    LoopwrightError,
    ShapeError,
    UnsupportedError,
)
from loopwright.frontend.onnx import Declaration, NeedsValues, dimensions, import_model, signature
from loopwright.frontend.onnx.importer import defaulted_inputs, metadata_of
from loopwright.frontend.onnx.ports import layout_of, special_types
from loopwright.frontend.onnx.source import external_tensors, folder_of, read_model
from loopwright.frontend.onnx.tensors import Folder, is_four_bit, read_four_bit, read_tensor
from loopwright.graph import ir
from loopwright.system.forking import Lock
from loopwright.vm.boundary import in_order
from loopwright.vm.interface import ValueType, normalized, with_absent
from loopwright.vm.model import KernelTiming, Model
from loopwright.vm.program import Port, TensorSpec

MAX_VERSIONS = 32

Feeds = Mapping[str, Any] | Sequence[Any]


class Form(NamedTuple):
    """What a call needs that the general module lacks."""

    fed: frozenset[str]  # inputs that have a default
    unequal: frozenset[str]  # dimension names


class OnnxSource:
    """A parsed model, and the inputs that it has so far turned out to be specialised on."""

    def __init__(self, model: Any, dependencies: Dependencies | None = None) -> None:
        """`dependencies` is told of the external data that is read."""
        self._given, self._dependencies, self._digest = model, dependencies or Dependencies(), ""
        self.proto, self._folder = read_model(model, self._saw_file), folder_of(model)
        self._watch: Callable[..., None] = self._dependencies.saw_data
        self._values: defaultdict[Form, list[str]] = defaultdict(list)
        self._shapes: defaultdict[Form, list[str]] = defaultdict(list)
        self._inputs, self._outputs = signature(self.proto)
        self._defaults = defaulted_inputs(self.proto)
        self._declared = {name: shape for name, _, shape in (*self._inputs, *self._defaults)}
        self._types = special_types(self.proto.graph.input, "input")
        types = self._types | special_types(self.proto.graph.output, "output")
        self.inputs, self.defaults, self.outputs = (
            [_port(declared, types) for declared in side]
            for side in (self._inputs, self._defaults, self._outputs)
        )

    @staticmethod
    def again(origin: Origin) -> OnnxSource:
        """Reads the model again. Raises InputError if it has changed."""
        source = OnnxSource(origin.model)
        origin.check_file(source._digest)
        source._watch = origin.check_part
        return source

    def _saw_file(self, data: bytes) -> None:
        self._digest = self._dependencies.digest = hashlib.sha256(data).hexdigest()

    @property
    def folder(self) -> Folder | None:
        return self._folder and self._folder._replace(watch=self._watch)

    @property
    def has_other_forms(self) -> bool:
        return bool(self._defaults) or dimensions.ties_sizes(self._declared.values())

    def origin(self) -> Origin:
        """What a later compile needs in order to see this very model."""
        if self._folder is not None:
            self._read_the_rest(self._folder)
            return Origin.of_file(self._given, self._digest, self._dependencies.reads)
        if isinstance(self._given, bytes):
            return Origin.of_bytes(self._given)
        try:
            return Origin.of_bytes(self.proto.SerializeToString())
        except (EncodeError, ValueError):  # protobuf writes no more than 2 GiB
            return Origin(copy.deepcopy(self.proto))

    def fingerprint(self) -> str:
        """A hash of the graph and its weights, wherever its files are."""
        digests = [self._digest]
        if self._folder is not None:
            digests += [digest for *_, digest in sorted(self.origin().parts)]
        else:
            try:
                digests = [hashlib.sha256(self.proto.SerializeToString()).hexdigest()]
            except (EncodeError, ValueError):
                raise UnsupportedError("a model of over 2 GiB has plans only as a file") from None
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:32]

    def freeze(self) -> None:
        """From now on, imports see the model as it is at present, or fail."""
        if self._folder is not None:
            self._watch = self.origin().check_part
        elif self.proto is self._given:
            self.proto = copy.deepcopy(self.proto)
        self._given = None

    def _read_the_rest(self, folder: Folder) -> None:
        """Another form of the model may need external data that no import has read so far."""
        seen = {(named, str(offset)) for named, _, offset, *_ in self._dependencies.reads}
        for tensor in external_tensors(self.proto):
            entries = {entry.key: entry.value for entry in tensor.external_data}
            named = folder.path / entries.get("location", "")
            if (str(named), entries.get("offset", "0")) not in seen:
                with contextlib.suppress(LoopwrightError):  # the import that needs it will fail
                    (read_four_bit if is_four_bit(tensor) else read_tensor)(tensor, self.folder)

    def general_module(self) -> ir.Module:
        """The module for calls that feed no default. Raises NeedsValues if there is none."""
        try:
            return import_model(self.proto, folder=self.folder)
        except ShapeError:
            # The graph may fit only sizes that differ where their names are the same.
            shapes = [declared.shape for declared in self._inputs]
            if dimensions.ties_sizes(shapes):
                with contextlib.suppress(ShapeError):
                    names = dimensions.names_in(shapes)
                    return import_model(self.proto, folder=self.folder, unequal=names)
            raise

    def arrays(self, feeds: Feeds) -> dict[str, np.ndarray]:
        named = feeds if isinstance(feeds, Mapping) else ()
        ports = [*self.inputs, *(port for port in self.defaults if port.name in named)]
        values = in_order(ports, with_absent(feeds, self._types))
        types = {port.name: ValueType("tensor", port.dtype or "") for port in ports} | self._types
        return {
            port.name: normalized(value, types[port.name], f"input {port.name!r}")
            for port, value in zip(ports, values, strict=True)
        }

    def _layouts(self, arrays: Mapping[str, Any], form: Form) -> dict[str, tuple[int, ...]]:
        return {name: layout_of(arrays[name], self._types.get(name)) for name in self._shapes[form]}

    def form(self, arrays: Mapping[str, np.ndarray]) -> Form:
        shapes = [
            (self._declared[k], array.shape) for k, array in arrays.items() if self._declared[k]
        ]
        fed = frozenset(port.name for port in self.defaults if port.name in arrays)
        return Form(fed, dimensions.unequal_names(shapes))

    def fixed_values(self, form: Form) -> Sequence[str]:
        """The inputs whose values the modules of this form hold as constants."""
        return self._values[form]

    def module(self, arrays: Mapping[str, np.ndarray], form: Form) -> ir.Module:
        while True:
            values = {name: arrays[name] for name in self._values[form]}
            shapes = self._layouts(arrays, form)
            try:
                return import_model(
                    self.proto, folder=self.folder, values=values, shapes=shapes, **form._asdict()
                )
            except NeedsValues as need:
                if {*need.names} <= {*values} and {*need.shapes} <= {*shapes}:
                    raise InternalError(f"the importer asks again: {need}") from None
                self._values[form] += [name for name in need.names if name not in values]
                self._shapes[form] += [name for name in need.shapes if name not in shapes]

    def key(self, arrays: Mapping[str, np.ndarray], form: Form) -> Hashable:
        values = tuple((arrays[name].shape, arrays[name].tobytes()) for name in self._values[form])
        return form, values, tuple(self._layouts(arrays, form).values())

    def module_for(self, samples: Sequence[Feeds] | None) -> ir.Module:
        """The module that serves the samples' calls, or with no samples the usual ones."""
        try:
            if not samples:
                return self.general_module()
            calls = list(map(self.arrays, samples))
            forms = list(map(self.form, calls))
            if len({form.fed for form in forms}) > 1:
                raise InputError(
                    "the samples must all feed the same inputs; tune each kind by itself"
                )
            unequal = frozenset(name for form in forms for name in form.unequal)
            return self.module(calls[0], Form(forms[0].fed, unequal))
        except NeedsValues as need:
            raise InputError(f"{need}, so tuning it needs sample inputs; pass inputs=") from None


class SpecializingModel(Model):
    """Holds a model for each of the most recent specialisations. What is asked about code, such as
    `kernels`, is answered for the one that ran last."""

    def __init__(
        self, source: OnnxSource, reason: str, compile_module: Callable[[ir.Module], Model]
    ) -> None:
        self.inputs, self.outputs, self.defaults = source.inputs, source.outputs, source.defaults
        self.kernels, self.metadata = [], metadata_of(source.proto)
        self._source, self._reason, self._compile = source, reason, compile_module
        self._versions: OrderedDict[Hashable, Model] = OrderedDict()
        self._compiling = Lock()

    def _version(self, feeds: Feeds) -> tuple[Model, dict[str, np.ndarray]]:
        source, arrays = self._source, self._source.arrays(feeds)
        form = source.form(arrays)
        with self._compiling:
            # Copies, so that what was compiled is what runs, whatever the caller does meanwhile.
            arrays.update({name: arrays[name].copy() for name in source.fixed_values(form)})
            if (model := self._versions.pop(source.key(arrays, form), None)) is None:
                model = self._compile(source.module(arrays, form))
            self._versions[source.key(arrays, form)] = model
            if len(self._versions) > MAX_VERSIONS:
                self._versions.popitem(last=False)
            self.kernels = model.kernels
        return model, arrays

    def run(self, feeds: Feeds = (), outputs: Sequence[str] | None = None) -> list[Any]:
        model, arrays = self._version(feeds)
        return model.run(arrays, outputs)

    def profile(self, feeds: Feeds, repeat: int = 10) -> list[KernelTiming]:
        model, arrays = self._version(feeds)
        return model.profile(arrays, repeat)

    def reset(self) -> None:
        with self._compiling:
            for model in self._versions.values():
                model.reset()

    def __getattr__(self, name: str) -> Any:
        if name not in ("program", "threads", "memory_limit", "variants", "_executor", "_turn"):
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


def _port(declared: Declaration, special: Mapping[str, ValueType]) -> Port:
    name, dtype, shape = declared
    if name in special:
        return Port(name, special[name].spec)
    extents = [e if e is None or isinstance(e, int) else str(e) for e in shape or ()]
    return Port(name, TensorSpec(dtype or "?", tuple(None if e == "?" else e for e in extents)))
