"""PyTorch's tensors, real and traced, in NumPy's terms."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from loopwright.compute_dag.expr import dtypes
from loopwright.errors import UnsupportedError

DTYPES = {getattr(torch, name): name for name in dtypes.ALL}


def dtype_of(tensor: torch.Tensor) -> str:
    """The dtype's NumPy name. A tensor that generated code cannot read is an UnsupportedError."""
    if tensor.device.type != "cpu":
        raise UnsupportedError(f"a tensor is on the device {tensor.device.type}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError("a tensor is not dense")
    if tensor.dtype not in DTYPES:
        raise UnsupportedError(f"a tensor is {tensor.dtype}")
    return DTYPES[tensor.dtype]


class _Memory:
    """Shows a tensor's memory to NumPy, and keeps the tensor alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.const_data_ptr(), False),
            "shape": tuple(tensor.shape),
            "typestr": np.dtype(DTYPES[tensor.dtype]).str,
        }


def borrow_array(tensor: torch.Tensor) -> np.ndarray:
    """The elements as a contiguous array, which is for reading only.

    `Tensor.numpy` would count as a write to a copy-on-write storage, and would forbid the caller to
    resize the tensor ever again.
    """
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), DTYPES[tensor.dtype])
    if tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().resolve_neg().contiguous()
    return np.asarray(_Memory(tensor))


def copy_array(tensor: torch.Tensor) -> np.ndarray:
    """The elements as they are now, as a read-only array."""
    array = borrow_array(tensor).copy()
    array.flags.writeable = False
    return array


def example_size(size: Any) -> int:
    """What a size was while PyTorch traced, or a guess if data decides it. It adds no guard."""
    return int(optimization_hint(size, fallback=64))


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes of a traced tensor, from the outermost in memory to the innermost."""
    axes = tuple(range(tensor.ndim))
    strides = [example_size(stride) for stride in tensor.stride()]
    order = sorted(axes, key=lambda axis: -strides[axis])
    longer = [axis for axis in order if example_size(tensor.shape[axis]) != 1]
    return axes if longer == sorted(longer) else tuple(order)
