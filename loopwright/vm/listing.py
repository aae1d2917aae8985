"""A program as text: its signature, constants, kernels, bytecode and memory plan."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from loopwright.vm import bytecode as bc

if TYPE_CHECKING:
    from loopwright.vm.program import Program


def show_program(program: Program) -> str:
    lines = [f"target {program.target.full_name}"]
    lines += [f"input {port!r}" for port in program.inputs]
    lines += [f"output {port!r}" for port in program.outputs]
    for name, constructors in program.datatypes.items():
        cases = (f"{c.name}({', '.join(map(str, c.fields))})" for c in constructors)
        lines.append(f"data {name} = {' | '.join(cases)}")
    for place, array in enumerate(program.constants):
        spec = f"{array.dtype.name}[{', '.join(map(str, array.shape))}]"
        shown = f" = {array.tolist()}" if 0 < array.size <= 4 else f"  ; {array.nbytes} bytes"
        lines.append(f"constant c{place}: {spec}{shown}")
    for state in program.states:
        lines.append(f"state {state.name} = c{state.initial}{_on(program, state.device)}")
    for place, kernel in enumerate(program.kernels):
        origin = f"{kernel.source} {kernel.workload_key or ''}".rstrip()
        lines.append(f"kernel k{place}: {kernel.name}{_on(program, kernel.device)}  ; {origin}")
    for function in program.functions:
        lines += ["", show_function(program, function)]
    return "\n".join([*lines, "", show_memory_plan(program)])


def show_function(program: Program, function: bc.Function) -> str:
    parameters = _listed(map(bc.Reg, range(function.parameters)))
    lines = [f"function {function.name}({parameters}):"]
    for instruction in function.code:
        indent = " " if isinstance(instruction, bc.Label) else "    "
        lines.append(indent + _show(program, instruction))
    return "\n".join(lines)


def show_memory_plan(program: Program) -> str:
    """Each arena, with the distinct offsets at which tensors lie in it."""
    lines = ["memory plan:"]
    for function in program.functions:
        arenas: list[tuple[bc.Alloc, dict[str, None]]] = []
        offsets: dict[object, dict[str, None]] = {}
        others = 0
        for instruction in function.code:
            for place in _places(instruction):
                if isinstance(place, bc.At) and place.base in offsets:
                    offsets[place.base][str(place.offset)] = None
            if isinstance(instruction, bc.Alloc) and instruction.arena:
                arenas.append((instruction, {}))
                offsets[instruction.result] = arenas[-1][1]
            elif isinstance(instruction, bc.Alloc):
                offsets.pop(instruction.result, None)
                others += 1
        lines.append(f"  {function.name}: arenas {len(arenas)}, other allocations {others}")
        for alloc, found in arenas:
            lines += [f"    {_show(program, alloc)}", *(f"      at {offset}" for offset in found)]
    return "\n".join(lines)


def _places(instruction: bc.Instruction) -> Iterable[bc.Place | None]:
    if isinstance(instruction, bc.Invoke):
        return instruction.buffers
    return getattr(instruction, "target", None), getattr(instruction, "source", None)


def _name(operand: object) -> str:
    match operand:
        case bc.Reg(number):
            return f"%{number}"
        case bc.Constant(number):
            return f"c{number}"
        case bc.At(base, offset):
            return f"{_name(base)}[{offset}:]"
    return "_" if operand is None else str(operand)


def _listed(operands: Iterable[object]) -> str:
    return ", ".join(map(_name, operands))


def _on(program: Program, device: int) -> str:
    return "" if device == bc.HOST else f" on {program.devices[device]}"


def _callee(program: Program, callee: int | bc.Reg, arguments: Iterable[bc.Reg]) -> str:
    name = _name(callee) if isinstance(callee, bc.Reg) else program.functions[callee].name
    return f"{name}({_listed(arguments)})"


def _show(program: Program, instruction: bc.Instruction) -> str:
    match instruction:
        case bc.Let(var, value):
            return f"{var} = {value}"
        case bc.Size(var, tensor, axis):
            return f"{var} = size {_name(tensor)}, {axis}"
        case bc.Read(var, source, dtype):
            return f"{var} = read {dtype} {_name(source)}"
        case bc.Write(target, dtype, values):
            return f"write {dtype} {_name(target)}, [{_listed(values)}]"
        case bc.Guard(condition, message, values):
            return (
                f"guard {condition}  ; else {message!r}{' with ' * bool(values)}{_listed(values)}"
            )
        case bc.Alloc(result, dtype, shape, device, arena):
            kind = "arena" if arena else "alloc"
            return f"{_name(result)} = {kind} {dtype}[{_listed(shape)}]{_on(program, device)}"
        case bc.View(result, source, dtype, shape):
            return f"{_name(result)} = view {_name(source)} as {dtype}[{_listed(shape)}]"
        case bc.Copy(target, source, nbytes, to, origin):
            ends = f"{_name(target)}{_on(program, to)} from {_name(source)}{_on(program, origin)}"
            return f"copy {ends}, {nbytes} bytes"
        case bc.Invoke(kernel, buffers, sizes):
            operands = _listed(buffers) + (f"; {_listed(sizes)}" if sizes else "")
            return f"invoke k{kernel}({operands})  ; {program.kernels[kernel].name}"
        case bc.Pack(result, tag, fields):
            return f"{_name(result)} = pack {tag}({_listed(fields)})"
        case bc.Field(result, record, place):
            return f"{_name(result)} = field {_name(record)}, {place}"
        case bc.Tag(var, record):
            return f"{var} = tag {_name(record)}"
        case bc.Move(results, sources):
            return f"{_listed(results)} = {_listed(sources)}"
        case bc.Drop(registers):
            return f"drop {_listed(registers)}"
        case bc.LoadState(result, state, writable):
            return f"{_name(result)} = {'writable ' * writable}state {program.states[state].name}"
        case bc.StoreState(state, tensor):
            return f"state {program.states[state].name} = {_name(tensor)}"
        case bc.Label(number):
            return f"L{number}:"
        case bc.Jump(label, when):
            return f"jump L{label}" + ("" if when is None else f" if {when}")
        case bc.Call(results, callee, arguments):
            return f"{_listed(results) or '()'} = call {_callee(program, callee, arguments)}"
        case bc.TailCall(callee, arguments):
            return f"tail call {_callee(program, callee, arguments)}"
        case bc.Return(values):
            return f"return {_listed(values)}"
