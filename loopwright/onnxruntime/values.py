"""OrtValue: a tensor, or another of ONNX's values, in the host's memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.onnxruntime import real
from loopwright.onnxruntime.errors import InvalidArgument, Unsupported

#: By NumPy's name: the number of each element type in ONNX, and its name in onnxruntime.
ELEMENT_TYPES = {
    "float32": (1, "float"),
    "uint8": (2, "uint8"),
    "int8": (3, "int8"),
    "uint16": (4, "uint16"),
    "int16": (5, "int16"),
    "int32": (6, "int32"),
    "int64": (7, "int64"),
    "object": (8, "string"),
    "bool": (9, "bool"),
    "float16": (10, "float16"),
    "float64": (11, "double"),
    "uint32": (12, "uint32"),
    "uint64": (13, "uint64"),
}


class HostValue:
    """The OrtValue without onnxruntime. With it, this holds only what the real one cannot be given
    from Python: strings, sequences, maps and empty optionals."""

    def __init__(self, content: Any) -> None:
        self.content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, array: np.ndarray, /, device_type: str = "cpu", device_id: int = 0
    ) -> HostValue:
        require_cpu(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> HostValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype_of(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> HostValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> np.ndarray:
        if not isinstance(self.content, np.ndarray):
            raise InvalidArgument("the OrtValue does not hold a tensor")
        return self.content

    def update_inplace(self, data: Any) -> None:
        write_into(self.numpy(), content_of(data), "the OrtValue")

    def data_ptr(self) -> int:
        return int(self.numpy().ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return f"tensor({ELEMENT_TYPES[self.numpy().dtype.name][1]})"

    def element_type(self) -> int:
        return ELEMENT_TYPES[self.numpy().dtype.name][0]

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self.content is not None

    def is_tensor(self) -> bool:
        return isinstance(self.content, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        items = self.content
        return isinstance(items, list) and all(isinstance(item, np.ndarray) for item in items)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.numpy().__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


OrtValue: Any = getattr(real.package, "OrtValue", HostValue)


def ort_value(content: Any) -> Any:
    """A real OrtValue gets a copy, since what its `numpy()` returns would not keep ours alive."""
    if real.package is None or not isinstance(content, np.ndarray) or content.dtype.kind in "OSU":
        return HostValue(content)
    value = OrtValue.ortvalue_from_shape_and_type(content.shape, content.dtype.type)
    array_at(value.data_ptr(), content.shape, content.dtype)[...] = content
    return value


def content_of(value: Any) -> Any:
    """What an OrtValue holds. Anything else is its own content."""
    if isinstance(value, HostValue):
        return value.content
    return value.numpy() if isinstance(value, OrtValue) else value


def array_at(address: int, shape: Sequence[int], element_type: Any) -> np.ndarray:
    """A view of the caller's memory, which the caller keeps alive."""
    dtype = _dtype_of(element_type)
    if dtype.kind in "OSU" or min(shape, default=0) < 0:
        raise InvalidArgument(f"memory cannot be bound as {dtype}{list(shape)}")
    if not (size := math.prod(shape) * dtype.itemsize):  # PyTorch gives such tensors no address
        return np.empty(shape, dtype)
    if not address:
        raise InvalidArgument(f"a null pointer cannot be bound as {dtype}{list(shape)}")
    memory = memoryview((ctypes.c_char * size).from_address(address))
    return np.frombuffer(memory, dtype).reshape(shape)


def write_into(buffer: np.ndarray, array: Any, what: str) -> None:
    array = np.asarray(array)
    if (buffer.dtype, buffer.shape) != (array.dtype, array.shape):
        raise InvalidArgument(
            f"{what} is {buffer.dtype}{list(buffer.shape)}, "
            f"so it cannot take {array.dtype}{list(array.shape)}"
        )
    buffer[...] = array


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise Unsupported(f"the session runs on the CPU, and cannot use memory on {device_type!r}")


def _dtype_of(element_type: Any) -> np.dtype:
    """From a NumPy type, or from ONNX's number for it."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)  # type: ignore[no-any-return]
    for name, (number, _) in ELEMENT_TYPES.items():
        if number == element_type:
            return np.dtype(name)
    raise Unsupported(f"ONNX's element type {element_type} cannot be bound")
