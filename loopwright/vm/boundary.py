"""Checking what a user feeds to a model, and converting between Python values and VM objects."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from loopwright.errors import InputError, ShapeError, suggest
from loopwright.runtime.arrays import as_array
from loopwright.runtime.values import DataValue
from loopwright.target.backend import backend_of
from loopwright.vm.interface import Interface, with_absent
from loopwright.vm.program import DataSpec, Port, Program, Spec, TensorSpec, TupleSpec

_T = TypeVar("_T")

#: A recursive function that yields its inner calls, so that data of any depth needs no stack.
Nested: TypeAlias = Generator[Any, _T, _T]

_Reader: TypeAlias = Callable[[Any, str, str], Any]
_Packer: TypeAlias = Callable[[int, tuple[_T, ...]], _T]

_LONGEST_PATH = 120


def unnest(call: Nested[_T]) -> _T:
    stack = [call]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as done:
            stack.pop()
            result = done.value
    return result  # type: ignore[no-any-return]


def checked_inputs(program: Program, feeds: Any) -> list[Any]:
    """The values in the order of the inputs, in the forms that an executor takes."""
    return checked_ports(
        program, program.inputs, encoded(program, Interface.of(program), feeds, {})
    )


def encoded(
    program: Program, interface: Interface | None, feeds: Any, unseen: dict[str, int]
) -> Sequence[Any]:
    """The values in the order of the inputs, with strings, maps and the like as numbers."""
    if interface is None:
        return in_order(program.inputs, feeds)
    return interface.encode(in_order(interface.inputs, with_absent(feeds, interface.types)), unseen)


def checked_ports(program: Program, ports: Sequence[Port], values: Sequence[Any]) -> list[Any]:
    """As `checked_inputs`, for a value for each of some of the program's inputs."""
    read, pairs = backend_of(program.target).as_operand, zip(values, ports, strict=True)
    return [unnest(_check(program, v, p.spec, f"input {p.name!r}", read)) for v, p in pairs]


def build_object(
    program: Program, value: Any, spec: Spec, tensor: Callable[[Any], _T], record: _Packer[_T]
) -> _T:
    """A checked input as a VM object, made by `tensor(array)` and `record(tag, fields)`."""

    def visit(value: Any, spec: Spec) -> Nested[_T]:
        if isinstance(spec, TensorSpec):
            return tensor(value)
        if isinstance(spec, DataSpec):
            cases = program.datatypes[spec.name]
            tag = [case.name for case in cases].index(value.constructor)
            items, specs = value.fields, cases[tag].fields
        else:
            tag, items, specs = 0, value, spec.fields
        fields = []
        for item, field in zip(items, specs, strict=True):
            fields.append((yield visit(item, field)))
        return record(tag, tuple(fields))

    return unnest(visit(value, spec))


def read_object(
    program: Program,
    item: _T,
    spec: Spec,
    array: Callable[[_T, TensorSpec], Any],
    record: Callable[[_T], tuple[int, Sequence[_T]]],
) -> Any:
    """An executor's object as a Python value. `record` gives a record's tag and fields."""

    def visit(item: _T, spec: Spec) -> Nested[Any]:
        if isinstance(spec, TensorSpec):
            return array(item, spec)
        (tag, fields), values = record(item), []
        form = program.datatypes[spec.name][tag] if isinstance(spec, DataSpec) else spec
        for field, field_spec in zip(fields, form.fields, strict=True):
            values.append((yield visit(field, field_spec)))
        return tuple(values) if isinstance(form, TupleSpec) else DataValue(form.name, tuple(values))

    return unnest(visit(item, spec))


def in_order(ports: Sequence[Port], feeds: Any) -> Sequence[Any]:
    names = [port.name for port in ports]
    if isinstance(feeds, list | tuple):
        if len(feeds) != len(ports):
            raise InputError(f"the model takes {list(ports)}, but got {len(feeds)} values")
        return feeds
    if not isinstance(feeds, Mapping):
        example = ", ".join(f"{name!r}: ..." for name in names)
        raise InputError(f"run takes a dict such as {{{example}}}, not {type(feeds).__name__}")
    for name in feeds:
        if name not in names:
            raise InputError(f"the model has no input {name!r}; {suggest(name, names)}")
    missing = [p for p in ports if p.name not in feeds]
    if missing:
        listed = ", ".join(f"{port.name!r} ({port.spec})" for port in missing)
        raise InputError(f"missing input{'s' * (len(missing) > 1)} {listed}")
    return [feeds[name] for name in names]


def output_places(ports: Sequence[Port], wanted: Any) -> list[int]:
    """Where each of the wanted names is among the outputs."""
    names = [port.name for port in ports]
    if not isinstance(wanted, list | tuple):
        raise InputError(f"outputs= takes a list of names, such as {names[:1]}, not {wanted!r}")
    for name in wanted:
        if not isinstance(name, str) or name not in names:
            raise InputError(f"the model has no output {name!r}; {suggest(name, names)}")
    return [names.index(name) for name in wanted]


def _check(program: Program, value: Any, spec: Spec, what: str, read: _Reader) -> Nested[Any]:
    if len(what) > _LONGEST_PATH:
        what = f"{what[: _LONGEST_PATH // 2]}...{what[-_LONGEST_PATH // 3 :]}"
    match spec:
        case TensorSpec():
            return _check_shape(read(value, spec.dtype, what), spec, what)
        case DataSpec():
            specs = _fields_of(program, value, spec, what)
            items, what = value.fields, f"{what}.{value.constructor}"
            read = as_array  # the inside of a list or a tree is on the host
        case _:
            if not isinstance(value, list | tuple):
                raise InputError(f"{what} must be {spec}, not {type(value).__name__}")
            items = value
            specs = spec.fields
    if len(items) != len(specs):
        raise InputError(f"{what} must have {len(specs)} fields, but it has {len(items)}")
    checked = []
    for place, (item, field) in enumerate(zip(items, specs, strict=True)):
        checked.append((yield _check(program, item, field, f"{what}[{place}]", read)))
    if isinstance(spec, DataSpec):
        return DataValue(value.constructor, tuple(checked))
    return tuple(checked)


def _fields_of(program: Program, value: Any, spec: DataSpec, what: str) -> tuple[Spec, ...]:
    if not isinstance(value, DataValue) or not isinstance(value.fields, list | tuple):
        raise InputError(f"{what} must be a value of data type {spec}, not {type(value).__name__}")
    constructors = program.datatypes[spec.name]
    for constructor in constructors:
        if constructor.name == value.constructor:
            return constructor.fields
    nearest = suggest(value.constructor, [constructor.name for constructor in constructors])
    raise InputError(f"{what}: {spec} has no constructor {value.constructor!r}; {nearest}")


def _check_shape(array: Any, spec: TensorSpec, what: str) -> Any:
    if array.ndim != len(spec.shape):
        raise ShapeError(
            f"{what} must be {spec}, of rank {len(spec.shape)}, but it has shape {array.shape}"
        )
    for axis, (extent, size) in enumerate(zip(spec.shape, array.shape, strict=True)):
        if isinstance(extent, int) and extent != size:
            raise ShapeError(
                f"{what} must be {spec}, with size {extent} on axis {axis}, "
                f"but it has shape {array.shape}"
            )
    return array
