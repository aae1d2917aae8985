"""A compiled model for one target: its signature, bytecode, kernels, constants and state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from loopwright.lowering.native import NativeFunction
from loopwright.plan import Plan
from loopwright.target import Target
from loopwright.target.backend import CompiledFunction
from loopwright.target.description import BFLOAT16
from loopwright.vm.bytecode import HOST, Function
from loopwright.vm.listing import show_program


@dataclass(frozen=True, slots=True)
class TensorSpec:
    dtype: str
    shape: tuple[int | str | None, ...]  # a size, a dimension's name or formula, or unknown

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if e is None else str(e) for e in self.shape)}]"


@dataclass(frozen=True, slots=True)
class TupleSpec:
    """A Python tuple; a record with tag 0."""

    fields: tuple[Spec, ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.fields))})"


@dataclass(frozen=True, slots=True)
class DataSpec:
    """A `DataValue` of one of the program's data types; a record tagged with its constructor."""

    name: str

    def __str__(self) -> str:
        return self.name


Spec: TypeAlias = TensorSpec | TupleSpec | DataSpec


@dataclass(frozen=True, slots=True)
class Constructor:
    name: str
    fields: tuple[Spec, ...]


@dataclass(frozen=True, slots=True)
class Port:
    """An input or an output of a model. `dtype` and `shape` are None unless it is a tensor."""

    name: str
    spec: Spec

    @property
    def dtype(self) -> str | None:
        return self.spec.dtype if isinstance(self.spec, TensorSpec) else None

    @property
    def shape(self) -> tuple[int | str | None, ...] | None:
        return self.spec.shape if isinstance(self.spec, TensorSpec) else None

    def __repr__(self) -> str:
        return f"{self.name}: {self.spec}"


@dataclass(frozen=True, slots=True)
class State:
    """A tensor that lives across calls."""

    name: str
    dtype: str
    initial: int  # the place of a constant, which also gives the rank and the first shape
    device: int = HOST


@dataclass(frozen=True, slots=True, eq=False)
class KernelEntry:
    """One compiled function. A routine, written in the loop IR, has no key and no schedule."""

    name: str
    native: CompiledFunction = field(repr=False)  # its symbol is unique in the program
    workload_key: str | None = None
    source: str = "routine"  # or where its schedule came from: "tuned", "borrowed", "default"
    device: int = HOST
    #: Stored with it, for people and tools: "dag" and "schedule" as JSON, for instance.
    notes: Mapping[str, str] = field(default_factory=dict, repr=False)
    #: Makes the LLVM text that defines the same symbol, for the C export. It is not stored.
    llvm: Callable[[], str] | None = field(default=None, repr=False)

    @property
    def machine_code(self) -> NativeFunction:
        """`native`, for what handles only programs for a CPU."""
        assert isinstance(self.native, NativeFunction)
        return self.native


@dataclass(frozen=True, slots=True, eq=False)
class Program:
    """`functions[0]` takes one object for each input and returns one for each output.

    Executors check the inputs' names, structure, dtypes, ranks and fixed sizes. The bytecode binds
    and guards the other sizes. It never writes to an input or a constant.
    """

    target: Target
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    functions: tuple[Function, ...]
    kernels: tuple[KernelEntry, ...] = ()
    constants: tuple[np.ndarray, ...] = ()
    states: tuple[State, ...] = ()
    datatypes: Mapping[str, tuple[Constructor, ...]] = field(default_factory=dict)
    devices: tuple[str, ...] = ("cpu",)  # "cpu:1" is a second CPU device with memory of its own
    #: Only with a GPU: where each input is to be put (a nest of devices, for a tuple), and the CPU
    #: that the kernels on the host are built for, if any. Outputs are left where they are.
    input_devices: tuple[Any, ...] = ()
    host: Target | None = None
    #: Facts that no executor needs, each a JSON value under a key of its own, such as "metadata".
    #: They come from the module's attributes, and are saved. A new key needs no new file format.
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def plan(self) -> Plan | None:
        return Plan.from_json(self.attributes["plan"]) if "plan" in self.attributes else None

    def needs(self, target: Target) -> Target:
        """Its target or its host. Few models multiply bfloat16, so the others run without that."""
        if any(kernel.notes.get("needs") == BFLOAT16 for kernel in self.kernels):
            return target
        return replace(target, features=tuple(f for f in target.features if f != BFLOAT16))

    def __str__(self) -> str:
        return show_program(self)
