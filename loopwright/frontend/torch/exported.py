"""A `torch.export.ExportedProgram` as a graph module."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from loopwright.errors import UnsupportedError
from loopwright.frontend.torch.decompositions import export_decompositions
from loopwright.frontend.torch.importer import Importer, dim_name, traced
from loopwright.frontend.torch.registry import as_dtype
from loopwright.frontend.torch.sizes import expression_of
from loopwright.frontend.torch.tensors import copy_array, dtype_of
from loopwright.graph import ir, ops
from loopwright.graph.tracing import control
from loopwright.graph.tracing.builder import constant, require

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_STATE = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def import_program(program: ExportedProgram) -> ir.Module:
    """The module has a copy of the weights. A buffer that the program updates becomes state."""
    try:
        return _import(program)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"cannot compile the exported program: {error}. torch.compile(module, "
            'backend="loopwright") runs such parts in PyTorch'
        ) from None


def _import(exported: ExportedProgram) -> ir.Module:
    names = _dimension_names(exported)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about torch's own code
        program = exported.run_decompositions(export_decompositions())
    signature, importer = program.graph_signature, Importer()
    stored = {**program.state_dict, **program.constants}
    inputs, weights = {}, {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        if spec.kind in _WEIGHTS:
            dtype_of(stored[spec.target])
            weights[spec.target] = node
        elif spec.kind != InputKind.USER_INPUT:
            raise UnsupportedError(f"it has an input of the kind {spec.kind.name}")
        elif not isinstance(spec.arg, ConstantArgument):
            inputs[node.name] = node
    results = list(zip(program.graph.output_node().args[0], signature.output_specs, strict=True))
    for _, spec in results:
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            raise UnsupportedError(f"it writes to its input {spec.target!r}")
        if spec.kind not in (*_STATE, OutputKind.USER_OUTPUT):
            raise UnsupportedError(f"it has an output of the kind {spec.kind.name}")
    updates = {spec.target: value for value, spec in results if spec.kind in _STATE}
    returned = [value for value, spec in results if spec.kind == OutputKind.USER_OUTPUT]
    outputs = _named_outputs(program, returned)

    def body() -> Sequence[ir.Node]:
        _require_ranges(importer, program, names)
        states = {name: control.state(copy_array(stored[name]), name=name) for name in updates}
        arrays = {}  # tied weights have several names, and stay one constant
        for name, node in weights.items():
            if name in states:
                importer.values[node] = control.fetch(states[name])
            elif node.users:
                if id(stored[name]) not in arrays:
                    arrays[id(stored[name])] = constant(copy_array(stored[name]))
                importer.values[node] = arrays[id(stored[name])]
        _convert(importer, program.graph_module)
        for name, state in states.items():
            value = as_dtype(importer.tensor(updates[name]), state.type.dtype)
            control.assign(state, ops.broadcast_to(value, state.type.shape))
        return list(map(importer.tensor, outputs.values()))

    return importer.trace(inputs, body, list(outputs), names)


def _convert(importer: Importer, module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.cond:
            importer.values[node] = _cond(importer, module, *node.args)
        else:
            importer.convert(node)


def _cond(importer: Importer, module: fx.GraphModule, test: Any, *rest: Any) -> list[ir.Node]:
    then, otherwise, operands = rest

    def branch(attribute: fx.Node) -> tuple[ir.Node, ...]:
        inner = module.get_submodule(attribute.target)
        parameters = inner.graph.find_nodes(op="placeholder")
        values = fx.node.map_arg(operands, importer.value)
        importer.values.update(zip(parameters, values, strict=True))
        _convert(importer, inner)
        return tuple(map(importer.tensor, inner.graph.output_node().args[0]))

    condition = ops.cast(importer.tensor(test), "bool")
    return list(control.if_(condition, lambda: branch(then), lambda: branch(otherwise)))


def _dimension_names(program: ExportedProgram) -> dict[Any, str]:
    """For each symbol, the name of its `torch.export.Dim`, or else one such as `input_ids_1`."""
    names: dict[Any, str] = {}
    for node in program.graph.find_nodes(op="placeholder"):
        for axis, size in enumerate(getattr(traced(node), "shape", ())):
            if getattr(symbol := expression_of(size), "is_Symbol", False) and symbol not in names:
                shape_env = size.node.shape_env
                sources = [source.name for source in shape_env.var_to_sources.get(symbol, ())]
                given = filter(None, map(shape_env.source_name_to_debug_name.get, sources))
                names[symbol] = next(given, f"{node.name}_{axis}")
    return names


def _require_ranges(importer: Importer, program: ExportedProgram, names: dict[Any, str]) -> None:
    """The graph is right only for the sizes that it was exported for. Like PyTorch, we let a size
    of 0 or 1 pass where the lower bound is 2, which tracing assumes of every size."""
    for expression, limits in program.range_constraints.items():
        if expression in importer.sizes.bound:
            size, name = importer.sizes.bound[expression], dim_name(expression, names)
            message = "{} is {}, but the program was exported for sizes of {} {}"
            if limits.lower.is_Integer and limits.lower > 2:
                require(size >= int(limits.lower), message, name, size, "at least", limits.lower)
            if limits.upper.is_Integer:
                require(size <= int(limits.upper), message, name, size, "at most", limits.upper)


def _named_outputs(program: ExportedProgram, values: Sequence[Any]) -> dict[str, Any]:
    """The keys of a returned dict or named tuple, or else output0, output1, and so on."""
    spec = program.call_spec.out_spec
    paths = [path for path, _ in pytree.tree_leaves_with_path(spec.unflatten(range(len(values))))]
    names = [_output_name(path) for path in paths]
    if len(set(names)) != len(values):
        names = [f"output{place}" for place in range(len(values))]
    return {name: value for name, value in zip(names, values, strict=True) if value is not None}


def _output_name(path: Sequence[Any]) -> str:
    parts = [str(getattr(k, "key", getattr(k, "name", getattr(k, "idx", k)))) for k in path]
    name = ".".join(parts) or "0"
    return f"output{name}" if name[0].isdigit() else name
