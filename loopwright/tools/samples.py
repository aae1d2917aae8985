"""Made-up inputs for a model, for timing it when the user gives none."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from loopwright.compute_dag import Dim, Expr, Extent
from loopwright.compute_dag.evaluate import size_of
from loopwright.errors import InputError, ResourceError, ShapeError
from loopwright.frontend.onnx.dimensions import resolve
from loopwright.scheduler.model_sizes import scenarios
from loopwright.scheduler.sizes import Dims
from loopwright.vm.program import Port


class Sample(NamedTuple):
    sizes: dict[str, int]  # of the model's dimensions
    feeds: Mapping[str, Any]
    made_up: bool


def samples_for(
    ports: Sequence[Port], dims: Dims, inputs: Mapping[str, Any] | None
) -> list[Sample]:
    """The user's inputs, or else made-up ones for each combination of `dims`."""
    if inputs is not None:
        if dims:
            raise InputError("give either sizes or sample inputs, not both")
        return [Sample(_sizes_in(ports, inputs), inputs, made_up=False)]
    if others := [port for port in ports if port.shape is None]:
        raise InputError(f"only tensors can be made up, and the input {others[0]} is not one")
    shapes = resolve({port.name: port.shape or () for port in ports})
    extents = [e for shape in shapes.values() for e in shape if isinstance(e, Expr)]
    names = [node.name for extent in extents for node in extent.walk() if isinstance(node, Dim)]
    return [
        Sample(sizes, {p.name: _array(p, shapes[p.name], sizes) for p in ports}, made_up=True)
        for sizes in scenarios(dims, names).combinations
    ]


@contextmanager
def blaming(sample: Sample) -> Iterator[None]:
    """Tell the user when a shape error may come from inputs that we made up."""
    try:
        yield
    except ShapeError as error:
        if not sample.made_up:
            raise
        raise ShapeError(
            f"{error} (with made-up inputs for {sample.sizes}; --dim or --inputs gives others)"
        ) from None


def _array(port: Port, extents: Sequence[Extent], sizes: Mapping[str, int]) -> np.ndarray:
    shape = [size_of(extent, sizes) for extent in extents]
    try:
        if port.dtype == "string":
            return np.full(shape, "", object)
        if np.dtype(port.dtype).kind == "f":
            return np.asarray(np.random.default_rng(0).standard_normal(shape), port.dtype)
        return np.ones(shape, port.dtype)  # a valid token, mask and length for nearly any model
    except (MemoryError, ValueError) as error:
        raise ResourceError(f"cannot make an input of shape {shape} for {port}: {error}") from None


def _sizes_in(ports: Sequence[Port], inputs: Mapping[str, Any]) -> dict[str, int]:
    return {
        extent: size
        for port in ports
        if port.shape
        for extent, size in zip(port.shape, np.shape(inputs.get(port.name, ())), strict=False)
        if isinstance(extent, str)
    }
