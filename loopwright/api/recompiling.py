"""Calls that a compiled ONNX model cannot take, though its file allows them.

The model has each unfed default as a constant, and takes equal dimension names to mean equal sizes.
That is what makes it fast. A call that feeds a default, or gives one name two sizes, is served by
another compile of the same file.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from loopwright.api.origin import Origin
from loopwright.errors import InputError, ShapeError
from loopwright.system.forking import Lock
from loopwright.vm.boundary import checked_inputs
from loopwright.vm.model import KernelTiming, Model

if TYPE_CHECKING:
    from loopwright.api.specializing import SpecializingModel
    from loopwright.graph import ir


class RecompilingModel(Model):
    """It neither reads the file again nor imports onnx until its own code refuses a call."""

    def __init__(
        self, origin: Origin, compile_module: Callable[[ir.Module], Model], *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self._origin, self._compile = origin, compile_module
        self._defaults: set[str] | None = None  # not known until the file has been read
        self._versions: SpecializingModel | None = None
        self._reading = Lock()

    def run(
        self, feeds: Mapping[str, Any] | Sequence[Any] = (), outputs: Sequence[str] | None = None
    ) -> list[Any]:
        try:
            return Model.run(self, feeds, outputs)
        except InputError as refusal:
            if (other := self._model_for(feeds, refusal)) is None:
                raise
        return other.run(feeds, outputs)

    def profile(
        self, feeds: Mapping[str, Any] | Sequence[Any], repeat: int = 10
    ) -> list[KernelTiming]:
        try:
            return super().profile(feeds, repeat)
        except InputError as refusal:
            if (other := self._model_for(feeds, refusal)) is None:
                raise
        return other.profile(feeds, repeat)

    def _model_for(self, feeds: Any, refusal: InputError) -> Model | None:
        extra = set(feeds).difference(self._names) if isinstance(feeds, Mapping) else set()
        with self._reading:
            if extra:
                if self._defaults is not None and not extra & self._defaults:
                    return None
            elif not (isinstance(refusal, ShapeError) and self._has_unequal_sizes(feeds)):
                return None
            versions = self._versions or self._read(refusal)
            self._defaults = {port.name for port in versions.defaults}
            if extra and not extra & self._defaults:
                return None
            self._versions = versions
            return versions

    def reset(self) -> None:
        super().reset()
        if self._versions is not None:
            self._versions.reset()

    def _has_unequal_sizes(self, feeds: Any) -> bool:
        from loopwright.frontend.onnx.dimensions import unequal_names

        try:
            pairs = zip(self.program.inputs, checked_inputs(self.program, feeds), strict=True)
        except InputError:
            return False
        return bool(unequal_names([(p.shape, value.shape) for p, value in pairs if p.shape]))

    def _read(self, refusal: InputError) -> SpecializingModel:
        from loopwright.api.specializing import OnnxSource, SpecializingModel

        try:
            source = OnnxSource.again(self._origin)
        except InputError as error:
            reason = (
                f"{refusal}. Only the model's file can say whether it allows this call: {error}"
            )
            raise type(refusal)(reason) from None
        return SpecializingModel(source, str(refusal), self._compile)
