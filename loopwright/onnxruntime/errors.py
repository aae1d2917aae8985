"""onnxruntime's exceptions. Each error of a session is both one of these and a LoopwrightError."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from loopwright.errors import InputError, LoopwrightError, ShapeError, UnsupportedError
from loopwright.onnxruntime import real

_NAMES = (
    *("Fail", "InvalidArgument", "NoSuchFile", "NoModel", "EngineError", "RuntimeException"),
    *("InvalidProtobuf", "ModelLoaded", "NotImplemented", "InvalidGraph", "EPFail"),
)
EXCEPTIONS: dict[str, Any] = {
    name: getattr(real.extension, name, None) or type(name, (Exception,), {}) for name in _NAMES
}
_bases: Any = SimpleNamespace(**EXCEPTIONS)


class FallbackWarning(RuntimeWarning):
    """A session runs in the real onnxruntime, and not in Loopwright."""


class Fail(_bases.Fail, LoopwrightError):  # type: ignore[misc]
    pass


class InvalidArgument(_bases.InvalidArgument, InputError):  # type: ignore[misc]
    pass


class NoSuchFile(_bases.NoSuchFile, InputError):  # type: ignore[misc]
    pass


class InvalidProtobuf(_bases.InvalidProtobuf, InputError):  # type: ignore[misc]
    pass


class InvalidGraph(_bases.InvalidGraph, Fail, InputError):  # type: ignore[misc]
    pass


class Unsupported(_bases.NotImplemented, Fail, UnsupportedError):  # type: ignore[misc]
    pass


class InvalidShape(InvalidArgument, Fail, _bases.RuntimeException, ShapeError):  # type: ignore[misc]
    """onnxruntime raises any of the three for sizes that do not fit, depending on the operator."""


def translated(error: Exception, bad_input: type[Exception]) -> Exception:
    """`bad_input` is the class for an InputError, which may be about a model or about a call."""
    if isinstance(error, tuple(EXCEPTIONS.values())) or not isinstance(error, LoopwrightError):
        return error
    if isinstance(error, UnsupportedError):
        return Unsupported(str(error))
    if isinstance(error, ShapeError) and bad_input is InvalidArgument:
        return InvalidShape(str(error))
    return (bad_input if isinstance(error, InputError) else Fail)(str(error))
