"""From a prepared graph to a program: lambda lifting, the memory plan, then bytecode."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from loopwright.compute_dag import Extent
from loopwright.errors import InputError, UnsupportedError
from loopwright.graph import ir
from loopwright.graph.estimates import Estimates
from loopwright.graph.ir.pytree import leaves
from loopwright.graph.ir.traversal import captures, nodes_in
from loopwright.graph.ir.types import DataType, TensorType, TupleType, Type
from loopwright.graph.memory.placement import Placement
from loopwright.system import dump
from loopwright.target import Target
from loopwright.target.backend import backend_of
from loopwright.vm import program
from loopwright.vm.bytecode import HOST
from loopwright.vm.compiler.functions import FunctionCompiler
from loopwright.vm.compiler.kernel_table import KernelTable
from loopwright.vm.compiler.values import Unit
from loopwright.vm.program import Port, Program, Spec


def compile_program(
    module: ir.Module,
    target: Target,
    where: Placement,
    table: KernelTable,
    estimates: Sequence[Estimates],
) -> Program:
    """`module` comes from `graph.pipeline.prepare`. Memory is planned for the largest estimate."""
    inputs, outputs, datatypes = signature_of(module)
    gpu = not backend_of(target).is_host

    def typical(extent: Extent) -> int:
        return max(estimate(extent) for estimate in estimates)

    unit = Unit(table, where, captures(module), typical, has_gpu=gpu)
    functions = [FunctionCompiler(unit, function).run() for function in unit.functions]
    states = tuple(_state(state, unit) for state in unit.states)
    table.cache.prune()
    compiled = Program(
        target,
        inputs,
        outputs,
        tuple(functions),
        tuple(table.entries),
        tuple(table.constants),
        states,
        datatypes,
        tuple(where.devices),
        tuple(map(where.of, module.inputs)) if gpu else (),
        table.target if gpu and any(entry.device == HOST for entry in table.entries) else None,
        module.attributes,
    )
    dump.write("bytecode", str(target), compiled.__str__)
    return compiled


def _state(state: ir.State, unit: Unit) -> program.State:
    initial, device = unit.table.constant(state).number, unit.where.states.get(state, HOST)
    return program.State(state.name, state.type.dtype, initial, device)


def kernel_calls(module: ir.Module, where: Placement) -> Iterator[tuple[ir.Kernel, int]]:
    """Each call of a kernel, with the device that it runs on."""
    for function in captures(module):
        for node in nodes_in(function.body):
            if isinstance(node, ir.KernelCall):
                yield node.kernel, where.calls.get(node, next(iter(leaves(where.of(node)))))


def signature_of(module: ir.Module) -> tuple[tuple[Port, ...], tuple[Port, ...], dict[str, Any]]:
    """The inputs, the outputs, and the data types in them."""
    seen: list[DataType] = []

    def spec(type_: Type) -> Spec:
        if isinstance(type_, TensorType):
            return program.TensorSpec(type_.dtype, tuple(map(_shown, type_.shape)))
        if isinstance(type_, TupleType):
            return program.TupleSpec(tuple(map(spec, type_.fields)))
        if not isinstance(type_, DataType):
            raise UnsupportedError(f"a model cannot take or return a function, such as {type_}")
        if type_ not in seen:
            if any(other.name == type_.name for other in seen):
                raise InputError(f"the model has two different data types named {type_.name!r}")
            seen.append(type_)
        return program.DataSpec(type_.name)

    result = module.main.returns or module.main.body.result.type
    results = result.fields if isinstance(result, TupleType) else (result,)
    names = module.output_names or [f"output{place}" for place in range(len(results))]
    inputs = tuple(Port(node.name, spec(node.type)) for node in module.inputs)
    outputs = tuple(map(Port, names, map(spec, results)))
    datatypes = {
        data.name: tuple(
            program.Constructor(case.name, tuple(map(spec, case.fields)))
            for case in data.constructors
        )
        for data in seen  # grows as the fields are visited
    }
    return inputs, outputs, datatypes


def _shown(extent: Extent) -> int | str | None:
    if isinstance(extent, int):
        return extent
    return None if any(var.name.startswith("?") for var in extent.vars) else str(extent)
