"""InferenceSession, which compiles its model or else becomes a session of the real onnxruntime."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loopwright.errors import InternalError, LoopwrightError, UnsupportedError
from loopwright.onnxruntime import errors, real
from loopwright.onnxruntime.binding import IOBinding
from loopwright.onnxruntime.description import ModelMetadata, NodeArg
from loopwright.onnxruntime.engine import Engine, name_of
from loopwright.onnxruntime.options import (
    CPU,
    RunOptions,
    SessionOptions,
    has_adapters,
    why_unsupported,
)
from loopwright.onnxruntime.values import OrtValue, content_of, ort_value
from loopwright.system.forking import Lock

_Real = real.base("InferenceSession")
#: The real class's methods, as they are before `install` replaces them.
_REAL = {name: getattr(_Real, name) for name in dir(_Real)}

_falling_back = Lock()


class InferenceSession(_Real):  # type: ignore[misc,valid-type]
    """onnxruntime's session, run by Loopwright.

    `install` copies these methods onto the real class, so none of them uses `super()`, and each
    also serves a real session: one that has no engine. The private attributes are the real
    session's, because libraries read them.
    """

    _stand_in: Engine | None = None

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            kind = type(path_or_bytes).__name__
            raise TypeError(f"a session takes a model's path or its bytes, not {kind}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options takes SessionOptions, not {type(sess_options).__name__}")
        model = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        options = sess_options or SessionOptions()
        self._real_arguments = (sess_options, providers, provider_options), kwargs
        try:
            if reason := why_unsupported(options, providers):
                raise UnsupportedError(reason)
            engine = Engine(model, options)
        except Exception as error:  # even a bug in the compiler need not stop the program
            if real.package is None:
                raise _without_fallback(error, errors.InvalidGraph) from error
            refusal = error
        else:
            if options.optimized_model_filepath:  # a real session writes that file as it opens
                self._open_real(model)
            self._adopt(engine, model, options)
            return
        self._fall_back(model, refusal)

    def _adopt(self, engine: Engine, model: str | bytes, options: SessionOptions) -> None:
        self._stand_in, self._sess, self._enable_fallback = engine, None, True
        self._model_path = None if isinstance(model, bytes) else model
        self._model_bytes = model if isinstance(model, bytes) else None
        self._sess_options = self._sess_options_initial = options
        self._inputs_meta = engine.description.inputs
        self._outputs_meta = engine.description.outputs
        self._overridable_initializers = engine.description.overridable_initializers
        self._model_meta = engine.description.metadata
        self._providers, self._fallback_providers = [CPU], [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}
        self._from_model_package, self._profiling_start_time_ns = False, 0

    def _open_real(self, model: str | bytes) -> Any:
        session, (arguments, keywords) = object.__new__(_Real), self._real_arguments
        _REAL["__init__"](session, model, *arguments, **keywords)
        return session

    def _fall_back(self, model: str | bytes, refusal: Exception) -> None:
        """If the real onnxruntime refuses the model too, its error is raised, with no warning."""
        session = self._open_real(model)
        reason = refusal if isinstance(refusal, LoopwrightError) else repr(refusal)
        message = f"{name_of(model)} runs in onnxruntime, and not in Loopwright: {reason}"
        warnings.warn(message, errors.FallbackWarning, stacklevel=3)
        self.__dict__.update(vars(session), _stand_in=None)

    def _leave(self, engine: Engine, refusal: Exception) -> None:
        """Falls back after the session was made: some models are compiled when they are called."""
        if real.package is None:
            raise _without_fallback(refusal, errors.InvalidArgument) from refusal
        with _falling_back:
            if self._stand_in is engine:
                if not engine.is_unchanged():
                    raise errors.Fail(f"{refusal}; the file has changed, so there is no fallback")
                self._fall_back(engine.source, refusal)

    @property
    def loopwright_model(self) -> Any:
        """The compiled `lw.Model`, or None if the session runs in the real onnxruntime."""
        return self._stand_in and self._stand_in.model

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        if (engine := self._stand_in) is None:
            _REAL["set_providers"](self, providers, provider_options)
        elif reason := why_unsupported(SessionOptions(), providers):
            (options, *_), keywords = self._real_arguments
            self._real_arguments = (options, providers, provider_options), keywords
            self._leave(engine, UnsupportedError(reason))

    def disable_fallback(self) -> None:
        """This is about onnxruntime's own fallback, from one provider to another."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def end_profiling(self) -> str:
        return "" if self._stand_in else str(_REAL["end_profiling"](self))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or with no names all of them."""
        if (engine := self._stand_in) is not None:
            try:
                if run_options is not None:
                    _check_run_options(run_options)
                return engine.run(output_names, input_feed)
            except (UnsupportedError, InternalError) as error:
                self._leave(engine, error)
            except LoopwrightError as error:
                raise errors.translated(error, errors.InvalidArgument) from None
        return _REAL["run"](self, output_names, input_feed, run_options)  # type: ignore[no-any-return]

    _run_directly = run  # for the other ways to run, which a subclass does not intercept

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        arguments = output_names, input_dict_ort_values, run_options
        if self._stand_in is None:
            return list(_REAL["run_with_ort_values"](self, *arguments))
        return list(map(ort_value, self._run_directly(*arguments)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(outputs, user_data, error)`; the error is "" if none."""
        if self._stand_in is None:
            _REAL["run_async"](self, output_names, input_feed, callback, user_data, run_options)
            return
        feed = {name: content_of(value) for name, value in input_feed.items()}

        def work() -> None:
            try:
                outputs, message = self._run_directly(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or repr(error)
            callback(outputs, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> Any:
        return IOBinding(self) if self._stand_in else _REAL["io_binding"](self)

    def run_with_iobinding(self, iobinding: Any, run_options: RunOptions | None = None) -> None:
        if self._stand_in is None and not isinstance(iobinding, IOBinding):
            _REAL["run_with_iobinding"](self, iobinding, run_options)
        elif getattr(iobinding, "session", None) is self:
            iobinding.run(run_options)
        else:
            raise errors.InvalidArgument("the binding was made for another session")

    def create_ortvalue_from_shape_and_type(self, *arguments: Any, **keywords: Any) -> Any:
        if self._stand_in is None:
            return _REAL["create_ortvalue_from_shape_and_type"](self, *arguments, **keywords)
        return OrtValue.ortvalue_from_shape_and_type(*arguments, **keywords)


def _check_run_options(options: RunOptions) -> None:
    if options.terminate:
        raise errors.Fail("the run was stopped, since the terminate flag of its options is set")
    if has_adapters(options):
        raise UnsupportedError("the run's options have a LoRA adapter")


def _without_fallback(error: Exception, bad_input: type[Exception]) -> Exception:
    if isinstance(error, UnsupportedError):
        return errors.Unsupported(f"{error}. With onnxruntime installed, the session would use it")
    return errors.translated(error, bad_input)
