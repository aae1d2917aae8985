"""Tensors in GPU memory, taken from and given to other libraries through DLPack."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.cuda.lowering.abi import ALIGNMENT
from loopwright.cuda.runtime.device import Block, Device, Pointer, the_device
from loopwright.cuda.runtime.driver import ORDINAL
from loopwright.errors import InputError
from loopwright.runtime import buffers
from loopwright.runtime.arrays import as_array

_CPU, _CUDA, _CUDA_MANAGED = 1, 2, 13  # DLDeviceType
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}  # DLDataTypeCode


class _DLTensor(ctypes.Structure):
    """The start of the DLManagedTensor in a capsule named "dltensor"."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: Any) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


@dataclass(frozen=True, eq=False, repr=False)
class DeviceArray:
    """A contiguous tensor on the GPU. `torch.from_dlpack(array)` shares its memory."""

    pointer: Pointer
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        device, array = the_device(), buffers.empty(self.shape, self.dtype)
        with device.locked():
            if self.pointer.block.lent:
                device.driver.wait_for_all_streams()
            device.driver.download(array, self.pointer.address)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on the GPU reaches NumPy only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, ORDINAL

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """No stream has to wait: the call that made this array returned only when it was done."""
        if dl_device is not None and dl_device[0] == _CPU and copy is not False:
            return self.numpy().__dlpack__(max_version=max_version)
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be shared where it is, or copied to the CPU")
        self.pointer.block.lent = True
        # NumPy makes the capsule, whose deleter is then C code that is safe in any thread.
        capsule = np.asarray(_Described(self)).__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on cuda:{ORDINAL}>"


class _Described:
    """Shows NumPy a device address, which it never reads, and keeps that memory alive."""

    def __init__(self, array: DeviceArray) -> None:
        self.array = array
        self.__array_interface__ = {
            "version": 3,
            "data": (array.pointer.address, False),
            "shape": array.shape,
            "typestr": array.dtype.str,
        }


def as_operand(value: Any, dtype: str, what: str) -> np.ndarray | DeviceArray:
    """`as_array`, but a tensor that is on the GPU stays there."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return as_array(value, dtype, what)
    kind, ordinal = value.__dlpack_device__()
    if kind not in (_CUDA, _CUDA_MANAGED):
        return as_array(value, dtype, what)
    if ordinal != ORDINAL:
        raise InputError(
            f"{what} is on cuda:{ordinal}, but Loopwright runs on cuda:{ORDINAL}; "
            "CUDA_VISIBLE_DEVICES chooses which GPU that is"
        )
    if not isinstance(value, DeviceArray):
        return _borrowed(value, dtype, what)
    _require_dtype(value.dtype.name, dtype, what)
    if value.pointer.block.lent:
        with (device := the_device()).locked():
            device.driver.wait_for_all_streams()
    return value


def _borrowed(value: Any, dtype: str, what: str) -> DeviceArray:
    device = the_device()
    with device.locked():  # the producer touches our stream, which must not be in mid-capture
        try:
            capsule = value.__dlpack__(stream=int(device.driver.stream))
            tensor = _tensor_in(capsule)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{what} cannot be shared through DLPack: {error}") from None
        kind = _KINDS.get(tensor.code, f"type {tensor.code} of width ")
        found = kind if kind == "bool" else f"{kind}{tensor.bits}"
        _require_dtype(found if tensor.lanes == 1 else f"{found}x{tensor.lanes}", dtype, what)
        shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
        if tensor.strides and not _is_contiguous(shape, tensor.strides):
            raise InputError(f"{what} is on the GPU, but not contiguous; pass tensor.contiguous()")
        address = tensor.data + tensor.byte_offset
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        # The capsule stays unconsumed, so dropping it is what calls the producer's deleter.
        block = Block(address, nbytes, owner=capsule)
        if address % ALIGNMENT or not nbytes:
            block = device.allocate(nbytes)
            device.driver.copy(block.address, address, nbytes)
            device.driver.wait()  # before the capsule goes, and its memory with it
    return DeviceArray(Pointer(block), shape, np.dtype(dtype))


def _require_dtype(found: str, dtype: str, what: str) -> None:
    if found != dtype:
        raise InputError(f"{what} must be {dtype}, but it is {found}; convert it on the GPU first")


def _is_contiguous(shape: tuple[int, ...], strides: Any) -> bool:
    return 0 in shape or all(
        size == 1 or strides[axis] == math.prod(shape[axis + 1 :])
        for axis, size in enumerate(shape)
    )


def on_device(device: Device, array: np.ndarray | DeviceArray) -> DeviceArray:
    if isinstance(array, DeviceArray):
        return array
    return DeviceArray(Pointer(device.upload(array)), array.shape, array.dtype)
