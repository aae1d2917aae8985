"""IOBinding: a session's inputs and outputs, named ahead of a run and perhaps given memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.errors import suggest
from loopwright.onnxruntime import real
from loopwright.onnxruntime.errors import InvalidArgument
from loopwright.onnxruntime.values import (
    OrtValue,
    array_at,
    content_of,
    ort_value,
    require_cpu,
    write_into,
)


class IOBinding(real.base("IOBinding")):  # type: ignore[misc]
    """Inputs are read where they lie, at each run. Outputs are copied into their bound memory."""

    def __init__(self, session: Any) -> None:
        self.session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # an OrtValue, or None if each run is to allocate it
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_ortvalue_input(name, array_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        declared = [*self.session.get_inputs(), *self.session.get_overridable_initializers()]
        _require_among(name, declared, "input")
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            return self.bind_ortvalue_output(name, None)
        if element_type is None or shape is None:
            raise InvalidArgument(f"the memory for {name!r} needs an element_type and a shape")
        view = array_at(buffer_ptr, shape, element_type)
        return self.bind_ortvalue_output(name, OrtValue.ortvalue_from_numpy(view))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        _require_among(name, self.session.get_outputs(), "output")
        self._outputs[name] = ortvalue

    def run(self, run_options: Any) -> None:
        if not self._outputs:
            raise InvalidArgument("no output is bound; call bind_output first")
        feed = {name: content_of(value) for name, value in self._inputs.items()}
        # Not `session.run`, which a subclass may have overridden to call this.
        outputs = self.session._run_directly(list(self._outputs), feed, run_options)
        results = []
        for (name, bound), output in zip(self._outputs.items(), outputs, strict=True):
            if bound is not None:
                require_cpu(bound.device_name())
                buffer = array_at(bound.data_ptr(), bound.shape(), bound.element_type())
                write_into(buffer, output, f"the memory bound to {name!r}")
            results.append(ort_value(output) if bound is None else bound)
        self._results = results

    def get_outputs(self) -> list[Any]:
        """In the order in which they were bound."""
        return list(self._results or filter(None, self._outputs.values()))

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        contents = map(content_of, self.get_outputs())
        return [each.copy() if isinstance(each, np.ndarray) else each for each in contents]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """The host's memory is always up to date."""

    synchronize_outputs = synchronize_inputs


def _require_among(name: str, declared: Sequence[Any], role: str) -> None:
    if name not in (names := [each.name for each in declared]):
        raise InvalidArgument(f"the model has no {role} {name!r}; {suggest(name, names)}")
