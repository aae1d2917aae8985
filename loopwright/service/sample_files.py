"""Reading an uploaded .npz file, and checking that it fits a model. No model is run here."""

import zipfile
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.errors import InputError, ShapeError, suggest
from loopwright.service.settings import LimitError, Limits
from loopwright.vm.interface import STRING, ValueType, normalized

Json = Mapping[str, Any]
Arrays = dict[str, np.ndarray]


def read_sample(path: Path, limits: Limits) -> Arrays:
    if not zipfile.is_zipfile(path):
        raise InputError("the sample is not an .npz file; numpy.savez(file, name=array) makes one")
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            total = sum(member.file_size for member in members)
            limits.check("sample_bytes", total, "the sample unpacks to {} bytes")
            return {_name_of(member): _read(archive, member) for member in members}
    except (InputError, LimitError):
        raise
    except Exception as error:  # damage reaches the unpackers and NumPy's parser, with many kinds
        raise InputError(f"cannot read the arrays in the .npz file: {error}") from None


def _name_of(member: zipfile.ZipInfo) -> str:
    if not member.filename.endswith(".npy"):
        raise InputError(f"the sample is not an .npz file: it holds {member.filename!r:.80}")
    return member.filename.removesuffix(".npy")


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def check_fit(arrays: Arrays, inputs: Sequence[Json], optional: Container[str]) -> dict[str, int]:
    """Compare with the inputs as the model declares them. Returns the sizes of its dimensions."""
    ports = {port["name"]: port for port in inputs}
    if unknown := [name for name in arrays if name not in ports]:
        name = unknown[0][:80]
        raise InputError(f"the model has no input {name!r}; {suggest(name, ports)}")
    if missing := [name for name in ports if name not in arrays and name not in optional]:
        raise InputError(f"the sample lacks the input {', '.join(map(repr, missing))}")
    sizes: dict[str, int] = {}
    for name, port in ports.items():
        if name not in arrays:
            continue
        if port["dtype"] not in (*ITEM_BYTES, STRING):
            raise InputError(f"input {name!r} is {port['dtype']}, which an .npz file cannot hold")
        normalized(arrays[name], ValueType("tensor", port["dtype"]), f"input {name!r}")
        declared, shape = port["shape"], arrays[name].shape
        if declared is None:
            continue
        pairs = list(zip(declared, shape, strict=False))
        if len(declared) != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
            wanted = ", ".join("?" if size is None else str(size) for size in declared)
            raise ShapeError(f"input {name!r} must have the shape [{wanted}], not {list(shape)}")
        for axis, (extent, size) in enumerate(pairs):
            if not isinstance(extent, int):
                sizes.setdefault(extent or f"{name}_dim{axis}", size)
    return sizes
