"""A ComputeDAG that is compiled for a GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from loopwright.compute_dag import Dim
from loopwright.cuda.lowering import ptx
from loopwright.cuda.runtime.arrays import DeviceArray, as_operand, on_device
from loopwright.cuda.runtime.device import Block, Pointer, the_device
from loopwright.cuda.runtime.function import LoadedGpuFunction
from loopwright.errors import InputError
from loopwright.runtime.kernel import Kernel, given_sizes
from loopwright.target.cuda import CudaTarget


class GpuKernel(Kernel):
    """The driver is first needed by the first call. Calls from several threads take turns."""

    target: CudaTarget

    def _compile(self) -> tuple[Dim, ...]:
        self._code = ptx.compile_gpu(self._lowered.main, self.target)
        self._loaded: tuple[LoadedGpuFunction, list[Block | None]] | None = None
        return self._code.dims

    def _load(self) -> tuple[LoadedGpuFunction, list[Block | None]]:
        self._require_runnable()
        with (device := the_device()).locked():
            fixed = [None if array is None else device.upload(array) for array in self._fixed]
            self._loaded = LoadedGpuFunction(device, self._code), fixed
        return self._loaded

    def __call__(self, *inputs: Any, dims: Mapping[str, int] | None = None) -> Any:
        """The results stay on the GPU if any input is there, and are NumPy arrays otherwise."""
        function, fixed = self._loaded or self._load()
        if len(inputs) != len(self._parameters):
            raise InputError(self._wrong_count(len(inputs)))
        with (device := function.device).locked():
            pairs = zip(inputs, self._parameters, strict=True)
            given = [as_operand(value, dtype, what) for value, (_, dtype, what) in pairs]
            shapes = tuple([array.shape for array in given])
            key = shapes, () if dims is None else given_sizes(self.dag, dims)
            plan = self._plans.get(key) or self._plan(key)
            held = [on_device(device, array) for array in given]
            addresses = [block.address if block else 0 for block in fixed]
            for array, (place, _, _) in zip(held, self._parameters, strict=True):
                addresses[place] = array.pointer.address
            outputs: list[Any] = []
            for shape, tensor in zip(plan.output_shapes, self.dag.outputs, strict=True):
                dtype = np.dtype(tensor.dtype)
                block = device.allocate(math.prod(shape) * dtype.itemsize)
                outputs.append(DeviceArray(Pointer(block), shape, dtype))
                addresses.append(block.address)
            grids = function.grids(plan.sizes)
            workspace = device.allocate(grids.workspace)
            function.launch(grids, [*addresses, workspace.address])
            if not any(isinstance(array, DeviceArray) for array in given):
                outputs = [output.numpy() for output in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
