"""From a model's declared inputs and outputs to a traced graph module."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from loopwright.errors import InputError, ShapeError, UnsupportedError, suggest
from loopwright.frontend.onnx import dimensions, ports
from loopwright.frontend.onnx.coverage import check_coverage, local_functions
from loopwright.frontend.onnx.dimensions import Declared
from loopwright.frontend.onnx.lists import Lists, MixedRanks
from loopwright.frontend.onnx.namespace import Model, Namespace
from loopwright.frontend.onnx.source import ModelSource, folder_of, opsets_of, read_model
from loopwright.frontend.onnx.specializing import NeedsValues
from loopwright.frontend.onnx.strings import Vocabulary
from loopwright.frontend.onnx.tensors import DTYPES, Folder
from loopwright.graph import ir
from loopwright.graph.ir.types import TensorType
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.functions import trace
from loopwright.vm import interface
from loopwright.vm.interface import ValueType


class Declaration(NamedTuple):
    """An input or output as the file states it. None stands for whatever the file leaves open."""

    name: str
    dtype: str | None  # the whole type, for a sequence, a map or an optional
    shape: tuple[Declared, ...] | None


def signature(source: ModelSource) -> tuple[list[Declaration], list[Declaration]]:
    """The inputs that every call must feed, and the outputs."""
    graph = read_model(source).graph
    preset = _initializer_types(graph)
    inputs = [_declaration(value, "input") for value in graph.input if value.name not in preset]
    seen = set()
    for name, dtype, _ in inputs:
        if name in seen or not name or not isinstance(name, str):
            raise InputError(f"the model's inputs need distinct names, but one is named {name!r}")
        if dtype is None:
            raise InputError(f"input {name!r} has no type")
        seen.add(name)
    return inputs, [_declaration(value, "output") for value in graph.output]


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    def text(value: str | bytes) -> str:  # protobuf gives bytes for what is not valid UTF-8
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {text(entry.key): text(entry.value) for entry in model.metadata_props}


def defaulted_inputs(model: onnx.ModelProto) -> list[Declaration]:
    """The inputs that have an initializer as their default, and a type that can be fed."""
    types = _initializer_types(model.graph)
    return [
        Declaration(value.name, DTYPES[types[value.name]], dimensions.declared_shape(value))
        for value in model.graph.input
        if types.get(value.name) in DTYPES
    ]


def _initializer_types(graph: onnx.GraphProto) -> dict[str, int]:
    tensors = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    return {tensor.name: tensor.data_type for tensor in tensors}


def _declaration(value: onnx.ValueInfoProto, role: str) -> Declaration:
    type_ = ports.value_type(value, role)
    if type_.kind != "tensor":
        return Declaration(value.name, str(type_), None)
    return Declaration(value.name, None if type_.dtype == "?" else type_.dtype, type_.shape)


def import_model(
    source: ModelSource,
    *,
    folder: str | os.PathLike[str] | Folder | None = None,
    values: Mapping[str, np.ndarray] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    fed: Collection[str] = (),
    unequal: Collection[str] = (),
) -> ir.Module:
    """The graph module for an ONNX file, its bytes or a ModelProto.

    External data is read only from inside `folder`, by default the file's own; so bytes and
    protos read no file unless it is given. `values` and `shapes` specialise the module on inputs,
    as a `NeedsValues` asks. It still takes those inputs, and the caller must pass the same values.
    The shape of a sequence or an optional is its `ports.layout_of`.

    An input with an initializer is a constant, unless `fed` names it; then it comes after the
    others. Axes with the same name have the same size, unless the name is in `unequal`.
    """
    model = read_model(source)
    home = Folder(Path(folder)) if isinstance(folder, str | os.PathLike) else folder
    home = home or folder_of(source)
    check_coverage(model)
    inputs, outputs = signature(model)
    inputs += [declared for declared in defaulted_inputs(model) if declared.name in fed]
    fixed = {name: np.asarray(array) for name, array in (values or {}).items()}
    sized = {name: array.shape for name, array in fixed.items()} | dict(shapes or {})
    special = ports.special_types(model.graph.input, "input")
    taken = {name: special[name] for name, _, _ in inputs if name in special}
    for name in taken.keys() & fixed.keys():
        raise UnsupportedError(f"an axis or a rank depends on the strings in input {name!r}")
    lists, strings = Lists(), Vocabulary()
    containers = {
        name: ports.Container(name, type_, sized.get(name), lists)
        for name, type_ in taken.items()
        if type_.kind != "tensor"
    }
    tensors = _input_types(
        [declared for declared in inputs if declared.name not in containers],
        {name: shape for name, shape in sized.items() if name not in containers},
        unequal,
    )
    for name, array in fixed.items():
        if array.dtype != tensors[name].dtype:
            raise InputError(f"input {name!r} must be {tensors[name].dtype}, not {array.dtype}")
    types = {name: tensors.get(name) or containers[name].parameter_type for name, _, _ in inputs}
    taken.update({name: container.value_type for name, container in containers.items()})
    given: dict[str, ValueType] = {}

    def main(*parameters: ir.Node) -> tuple[ir.Node, ...]:
        bound = {
            name: containers[name].value(x) if name in containers else ports.typed(x, dtype)
            for (name, dtype, _), x in zip(inputs, parameters, strict=True)
        }
        bound.update({name: builder.constant(array) for name, array in fixed.items()})
        functions, scope = local_functions(model), builder.current()
        shared = Model(home, functions, scope, frozenset(sized), lists=lists, strings=strings)
        results = Namespace(shared, opsets_of(model.opset_import)).run_graph(model.graph, bound)
        for place, declared in enumerate(model.graph.output):
            results[place], given[declared.name] = _output(declared, results[place])
        return tuple(results)

    try:
        module = trace(main, types, outputs=[output.name for output in outputs])
    except MixedRanks as error:  # exporters leave stale ranks on the elements of sequences
        if unknown := [name for name in containers if name not in sized]:
            reason = f"the ranks depend on those in {unknown[0]!r} ({error})"
            raise NeedsValues(reason, shapes=unknown) from None
        raise
    attributes = interface.describe(taken, given, list(strings.codes))
    return replace(module, attributes={"metadata": metadata_of(model), **attributes})


def _input_types(
    inputs: Sequence[Declaration], sized: Mapping[str, Sequence[int]], unequal: Collection[str]
) -> dict[str, TensorType]:
    shapes = dimensions.untied({name: shape for name, _, shape in inputs}, unequal)
    for name in sized.keys() - shapes.keys():
        raise InputError(f"the model has no input {name!r}; {suggest(name, shapes)}")
    if unranked := [name for name, shape in shapes.items() if shape is None and name not in sized]:
        raise NeedsValues(f"the model leaves the rank of {unranked[0]!r} open", shapes=unranked)
    named: dict[Declared, int] = {}
    for name, actual in sized.items():
        declared = shapes[name] if shapes[name] is not None else (None,) * len(actual)
        assert declared is not None
        expected = [
            named.setdefault(size, got) if isinstance(size, str) else got if size is None else size
            for size, got in zip(declared, actual, strict=False)
        ]
        if len(declared) != len(actual) or expected != list(actual):
            shown = tuple(named.get(size, size) for size in declared)
            raise ShapeError(f"input {name!r} must have the shape {shown}, not {tuple(actual)}")
        shapes[name] = tuple(actual)
    extents = dimensions.resolve(
        {name: [named.get(size, size) for size in shape or ()] for name, shape in shapes.items()}
    )
    return {name: TensorType(extents[name], ports.held_as(dtype)) for name, dtype, _ in inputs}


def _output(value: onnx.ValueInfoProto, result: ir.Node) -> tuple[ir.Node, ValueType]:
    declared = ports.value_type(value, "output")
    lowered, made = ports.lowered(result, declared)
    if not ports.fits(made, declared):
        maker = f"{result.name!r} makes" if result.name else "its value is"
        raise InputError(
            f"output {value.name!r} is {replace(declared, shape=None)}, but {maker} {made}"
        )
    return lowered, made
