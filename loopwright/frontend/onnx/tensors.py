"""ONNX tensors as NumPy arrays, with external data read from one folder and nowhere else."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeGuard

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from loopwright.compute_dag.expr import dtypes
from loopwright.errors import InputError, ResourceError, UnsupportedError

DTYPES: dict[int, str] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): name for name in dtypes.ALL
}

#: The dtype that holds each type of four bits, and its least and greatest values.
FOUR_BIT: dict[int, tuple[str, int, int]] = {
    TensorProto.INT4: ("int8", -8, 7),
    TensorProto.UINT4: ("uint8", 0, 15),
}
_MAX_DENSE_BYTES = 2**32  # a few bytes of a sparse tensor can ask for any amount of memory


class Folder(NamedTuple):
    """Where a model's external data may lie."""

    path: Path
    #: Where the model's own file really is. A download cache links all of a model's files there.
    store: Path | None = None
    #: Told of each read: the file as named and as found, the offset, and the data.
    watch: Callable[[Path, Path, int, np.ndarray], None] | None = None


def dtype_of(code: int) -> str:
    """The dtype for one of ONNX's element type numbers."""
    if code in DTYPES:
        return DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise InputError(f"{code} is not an ONNX element type")
    raise UnsupportedError(
        f"element type {TensorProto.DataType.Name(code).lower()} is not supported"
    )


def read_tensor(tensor: TensorProto, folder: Folder | None) -> np.ndarray:
    what = f"tensor {tensor.name!r}" if tensor.name else "the tensor"
    try:
        dtype = np.dtype(dtype_of(tensor.data_type))
    except (InputError, UnsupportedError) as error:
        raise type(error)(f"{what}: {error}") from None
    shape = tuple(tensor.dims)
    if any(size < 0 for size in shape):
        raise InputError(f"{what} has the negative shape {shape}")
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            array = _read_external(tensor, what, dtype, folder).reshape(shape)
        else:
            array = numpy_helper.to_array(tensor)
    except InputError:
        raise
    except (ValueError, TypeError, OverflowError, onnx.checker.ValidationError) as error:
        raise InputError(f"{what} does not hold {dtype}{list(shape)}: {error}") from None
    # Kernels take a bool to be the byte 0 or 1, which raw data need not respect.
    return np.asarray(array.view(np.uint8) != 0) if dtype.kind == "b" else array


def unpacked(array: np.ndarray, bits: int) -> np.ndarray:
    """The `bits`-bit fields of the bytes along the last axis, each byte's lowest first."""
    fields = [(array >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*array.shape[:-1], array.shape[-1] * len(fields))


def is_four_bit(tensor: object) -> TypeGuard[TensorProto]:
    return isinstance(tensor, TensorProto) and tensor.data_type in FOUR_BIT


def read_four_bit(tensor: TensorProto, folder: Folder | None) -> np.ndarray:
    """An int4 or uint4 tensor, with a byte for each element."""
    if any(size < 0 for size in tensor.dims):
        raise InputError(f"tensor {tensor.name!r} has the negative shape {tuple(tensor.dims)}")
    count, stored = math.prod(tensor.dims), TensorProto()
    stored.CopyFrom(tensor)
    stored.data_type, stored.dims[:] = TensorProto.UINT8, [min((count + 1) // 2, 2**62)]
    array = unpacked(read_tensor(stored, folder), 4)[:count].reshape(tuple(tensor.dims))
    return array if tensor.data_type == TensorProto.UINT4 else (array << 4).view(np.int8) >> 4


def read_sparse(sparse: onnx.SparseTensorProto, folder: Folder | None) -> np.ndarray:
    values, indices = read_tensor(sparse.values, folder), read_tensor(sparse.indices, folder)
    what, shape = f"sparse tensor {sparse.values.name!r}", tuple(sparse.dims)
    if math.prod(shape) * values.itemsize > _MAX_DENSE_BYTES:
        raise ResourceError(f"{what} is too large to make dense: its shape is {shape}")
    try:
        dense = np.zeros(shape, values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
        if (flat < 0).any():
            raise IndexError("an index is negative")
        dense.reshape(-1)[flat] = values
    except (ValueError, IndexError, TypeError) as error:
        raise InputError(f"{what} is malformed: {error}") from None
    return dense


def _read_external(
    tensor: TensorProto, what: str, dtype: np.dtype, folder: Folder | None
) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"{what} keeps its data in the file {location!r}"
    if folder is None:
        raise InputError(
            f"{what}, but the model was not read from a folder; "
            "give the model's path, or save it with its weights inside"
        )
    count = math.prod(tensor.dims)
    needed = count * dtype.itemsize
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
    if offset < 0 or length != needed:
        raise InputError(f"{what}, at offset {offset} and {length} bytes long; it needs {needed}")
    try:
        path = external_file(folder, location, what)
        if (size := path.stat().st_size) < offset + needed:
            raise InputError(f"{what}, which is truncated: {size} bytes of {offset + needed}")
        data = np.fromfile(path, dtype.newbyteorder("<"), count, offset=offset)
        if folder.watch:
            folder.watch(folder.path / location, path, offset, data)
        return data.astype(dtype, copy=False)
    except (OSError, RuntimeError) as error:  # a loop of links is a RuntimeError before 3.13
        raise InputError(f"{what}, which cannot be read: {error}") from None


def external_file(folder: Folder, location: str, what: str) -> Path:
    """The file, with links resolved, since one could lead out of the folder."""
    path, named = (folder.path / location).resolve(), Path(location)
    stored = path.parent == folder.store and ".." not in named.parts
    if named.is_absolute() or not (stored or path.is_relative_to(folder.path.resolve())):
        raise InputError(
            f"{what}, which lies outside the model's folder; copy the file itself beside the model"
        )
    if not path.is_file():
        raise InputError(f"{what}, which is missing from the model's folder")
    return path
