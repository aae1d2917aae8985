"""From a prepared graph to a program: placement, lifting, the memory plan, then bytecode."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from loopwright.compute_dag import Extent
from loopwright.errors import InputError, UnsupportedError
from loopwright.graph import ir
from loopwright.graph.ir.pytree import leaves
from loopwright.graph.ir.traversal import captures, nodes_in
from loopwright.graph.ir.types import DataType, TensorType, TupleType, Type
from loopwright.graph.memory.placement import place
from loopwright.loop_state.choice import Chooser
from loopwright.target import Target
from loopwright.vm import program
from loopwright.vm.bytecode import HOST
from loopwright.vm.compiler.functions import FunctionCompiler
from loopwright.vm.compiler.kernel_table import Builder, KernelTable
from loopwright.vm.compiler.object_cache import ObjectCache
from loopwright.vm.compiler.values import Unit
from loopwright.vm.program import Port, Program, Spec

if TYPE_CHECKING:
    from loopwright.cuda.vm.compiling import GpuPlan


def compile_program(
    module: ir.Module,
    target: Target,
    choose: Chooser,
    typical: Callable[[Extent], int],
    threads: int = 1,
    cache: ObjectCache | None = None,
    gpu: GpuPlan | None = None,
    build: Builder | None = None,
) -> Program:
    """`module` comes from `graph.pipeline.prepare`; `typical` estimates its sizes.

    `threads` is for packing constants now; the code runs on any number. A CUDA target comes with
    `gpu`, and `choose` is then only for the kernels on the GPU. `build` makes the code of many
    kernels at once; without it, each is made when the bytecode first calls it.
    """
    inputs, outputs, datatypes = signature_of(module)
    cache = cache or ObjectCache(None)
    table = (
        gpu.table(choose, threads, cache) if gpu else KernelTable(target, threads, choose, cache)
    )
    where = gpu.where if gpu else place(module)
    unit = Unit(table, where, captures(module), typical, has_gpu=gpu is not None)
    if build and not gpu:
        table.build_ahead(_kernel_calls(unit), build)
    functions = [FunctionCompiler(unit, function).run() for function in unit.functions]
    states = tuple(_state(state, unit) for state in unit.states)
    table.cache.prune()
    return Program(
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
    )


def _state(state: ir.State, unit: Unit) -> program.State:
    initial, device = unit.table.constant(state).number, unit.where.states.get(state, HOST)
    return program.State(state.name, state.type.dtype, initial, device)


def _kernel_calls(unit: Unit) -> Iterator[tuple[ir.Kernel, int]]:
    for function in unit.functions:
        for node in nodes_in(function.body):
            if isinstance(node, ir.KernelCall):
                yield node.kernel, next(iter(leaves(unit.where.of(node))))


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
