"""The graph IR: functions made of blocks, which list typed nodes in the order in which they run.

A node is the value that it computes, and may use the nodes before it in its own block and in the
blocks around that. Constants and functions belong to no block. Sizes are scalars named by Dims:
Measure, Read and Define bind them, with the same scopes as nodes, and Check guards them. Together
those four are the shape functions of all operators, composed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.compute_dag import ComputeDAG, Dim, Expr, Extent
from loopwright.errors import InputError
from loopwright.graph.ir.sugar import Sugar
from loopwright.graph.ir.types import NOTHING, Constructor, Shape, TensorType, Type

if TYPE_CHECKING:
    from loopwright.graph.tracing.base_operator import BaseOperator, Computation
    from loopwright.lowering import ir as loop_ir


@dataclass(eq=False, repr=False, kw_only=True)
class Node(Sugar):
    """A value in a graph. Python's operators, indexing and calls work on it."""

    type: Type = NOTHING
    args: tuple[Node, ...] = ()
    name: str = ""  # the user's or the exporter's, for messages and printing
    home: object = None  # identifies the node's block; None for constants and functions

    @property
    def tensor_type(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise InputError(f"expected a tensor, but got a value of type {self.type}")
        return self.type

    @property
    def shape(self) -> Shape:
        return self.tensor_type.shape

    @property
    def dtype(self) -> str:
        return self.tensor_type.dtype

    @property
    def ndim(self) -> int:
        return len(self.tensor_type.shape)

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The node's branches, of which one runs."""
        return ()

    @property
    def binds(self) -> tuple[Dim, ...]:
        return ()

    @property
    def exprs(self) -> tuple[Extent, ...]:
        """The scalars that running this node evaluates."""
        return ()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name and self.name + ': '}{self.type}>"


@dataclass(frozen=True, eq=False)
class Block:
    parameters: tuple[Parameter, ...]  # a function's, or the fields that a case of a match binds
    nodes: tuple[Node, ...]
    result: Node
    home: object = None


@dataclass(eq=False, repr=False, kw_only=True)
class Parameter(Node):
    """The caller checks its rank, dtype and fixed extents, and the block its symbolic extents."""


@dataclass(eq=False, repr=False, kw_only=True)
class Constant(Node):
    array: np.ndarray  # read-only, and perhaps a strided view of another constant


@dataclass(eq=False, repr=False, kw_only=True)
class Apply(Node):
    """An operator applied to the tensors `args`. With several results, its type is a tuple."""

    op: BaseOperator
    attrs: Mapping[str, Any]
    computation: Computation
    elements: np.ndarray | None = None  # an Expr each, for a small tensor of sizes

    @property
    def exprs(self) -> tuple[Extent, ...]:
        return self.computation.dims


@dataclass(eq=False, repr=False, kw_only=True)
class Check(Node):
    """Ends the call with a ShapeError unless the condition holds. Each `{}` shows a value."""

    condition: Expr
    message: str
    values: tuple[Expr, ...]

    @property
    def exprs(self) -> tuple[Extent, ...]:
        return (self.condition, *self.values)


@dataclass(eq=False, repr=False, kw_only=True)
class Define(Node):
    """dim = value, which is not negative."""

    dim: Dim
    value: Expr

    @property
    def binds(self) -> tuple[Dim, ...]:
        return (self.dim,)

    @property
    def exprs(self) -> tuple[Extent, ...]:
        return (self.value,)


@dataclass(eq=False, repr=False, kw_only=True)
class Measure(Node):
    """dim = args[0].shape[axis], from the tensor as it is at run time."""

    dim: Dim
    axis: int

    @property
    def binds(self) -> tuple[Dim, ...]:
        return (self.dim,)


@dataclass(eq=False, repr=False, kw_only=True)
class Read(Node):
    """dim = max(sign * args[0].flat[position], 0), at most 2**63 - 1, of an int or bool tensor.

    This is the only way in which data reaches a size or a branch. Dims are never negative, so a
    signed element is the difference of two reads.
    """

    dim: Dim
    position: int
    sign: int

    @property
    def binds(self) -> tuple[Dim, ...]:
        return (self.dim,)


@dataclass(eq=False, repr=False, kw_only=True)
class Tuple(Node):
    pass


@dataclass(eq=False, repr=False, kw_only=True)
class Field(Node):
    position: int


@dataclass(eq=False, repr=False, kw_only=True)
class If(Node):
    condition: Expr
    then: Block
    otherwise: Block

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.then, self.otherwise

    @property
    def exprs(self) -> tuple[Extent, ...]:
        return (self.condition,)


@dataclass(eq=False, repr=False, kw_only=True)
class Function(Node):
    """A function. It is a closure if its body uses nodes or Dims from outside.

    Its type shows fixed extents only; `signature` and `returns` have the named ones too.
    """

    signature: tuple[Type, ...]
    returns: Type | None  # None while a function that declares none is being traced
    generic: frozenset[Dim] = frozenset()  # the Dims of the signature that each call binds anew
    outer: object = None  # the home of the block in which it was defined
    body: Block = field(init=False)  # set late, since it may refer to this function


@dataclass(eq=False, repr=False, kw_only=True)
class Call(Node):
    """args[0](*args[1:]); args[0] is a Function, or any other value of a function type."""


@dataclass(eq=False, repr=False, kw_only=True)
class Construct(Node):
    constructor: Constructor


@dataclass(eq=False, repr=False, kw_only=True)
class Match(Node):
    cases: tuple[Block, ...]  # by the tag of args[0]

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.cases


@dataclass(frozen=True, eq=False)
class State:
    """A variable of a model, which keeps its value from one call to the next."""

    name: str
    type: TensorType  # fixed extents or ANY
    initial: np.ndarray


@dataclass(eq=False, repr=False, kw_only=True)
class Fetch(Node):
    """The state's present value. A later Assign does not change what was fetched."""

    state: State


@dataclass(eq=False, repr=False, kw_only=True)
class Assign(Node):
    state: State


@dataclass(eq=False, repr=False, kw_only=True)
class OnDevice(Node):
    """args[0], with the claim that it lives on a device."""

    device: str


@dataclass(eq=False, repr=False, kw_only=True)
class DeviceCopy(Node):
    source: str | None  # None leaves it to placement
    target: str


@dataclass(frozen=True, eq=False)
class Kernel:
    """A fused group. Equal groups share one Kernel."""

    name: str
    dag: ComputeDAG


@dataclass(eq=False, repr=False, kw_only=True)
class KernelCall(Node):
    """Runs a kernel: `args` are its DAG's inputs, and the results its outputs, in order.

    They agree in dtype and number of elements but not in shape, since DAGs are normalised. Each
    constant input is given a Constant. The Checks before the call imply the DAG's preconditions.
    """

    kernel: Kernel
    sizes: tuple[Extent, ...]  # one for each of the DAG's dims

    @property
    def exprs(self) -> tuple[Extent, ...]:
        return self.sizes


@dataclass(eq=False, repr=False, kw_only=True)
class RoutineCall(Node):
    """Runs a function of the loop IR, whose buffers are `args` and then the results."""

    routine: loop_ir.Function
    sizes: tuple[Extent, ...]  # one for each of the routine's dims

    @property
    def exprs(self) -> tuple[Extent, ...]:
        return self.sizes


@dataclass(eq=False, repr=False, kw_only=True)
class View(Node):
    """The memory of args[0] under another shape."""
