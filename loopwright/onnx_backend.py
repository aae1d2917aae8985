"""Loopwright as a standard ONNX backend: `prepare(model).run(inputs)`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from loopwright.api.opening import compile
from loopwright.errors import InputError, LoopwrightError, UnsupportedError
from loopwright.frontend.onnx import import_model
from loopwright.frontend.onnx.specializing import NeedsValues

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class Prepared(base.BackendRep):
    def __init__(self, model: Any) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [port.name for port in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """From a list of arrays, a dict or one array, the outputs; index them by place or name."""
        feeds = [inputs] if isinstance(inputs, np.ndarray | np.generic) else inputs
        return self._outputs(*self.model.run(feeds))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            import_model(model)
        except LoopwrightError as error:
            if not isinstance(error, NeedsValues):
                return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        """Takes the options of `lw.compile`."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"device {device!r} is not supported; use 'CPU'")
        for tolerance in ("rtol", "atol"):  # ONNX's test runner passes its own options on
            kwargs.pop(tolerance, None)
        return Prepared(compile(model, **kwargs))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, in the newest opset or in `opset_version=`."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"the node has {len(names)} inputs, but got {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        feeds = {name: np.asarray(value) for name, value in inputs.items()}
        helper = onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        newest = 1 if node.domain else onnx.defs.onnx_opset_version()
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        graph = helper.make_graph([node], node.op_type, declared, results)
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(feeds)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
