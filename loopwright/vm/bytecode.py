"""The instruction set: the printable, stored form of a model's host program.

A function has two kinds of variables, and both may be assigned more than once.

*Sizes* are int64 `Var`s and `Dim`s, which expressions combine with integer arithmetic,
comparisons, logic and `where`. Arithmetic on a plain `Var` wraps around. Arithmetic on `Dim`s
alone saturates, so a shape that overflows is refused by `Alloc` and never taken for a small one.

*Registers* hold counted references to objects. An object is a tensor (its memory and its shape;
dtype and rank are the compiler's knowledge) or a record (a tag and objects: a tuple, a value of a
data type, or a closure). Counting is automatic: writing a register releases what it held, and
leaving a function releases them all. `Drop` only releases sooner.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from loopwright.compute_dag import Expr, Extent, Var

HOST = 0  # the place of the host in a program's devices


@dataclass(frozen=True, slots=True)
class Reg:
    number: int


@dataclass(frozen=True, slots=True)
class Constant:
    """The read-only memory of one of the program's constants."""

    number: int


@dataclass(frozen=True, slots=True)
class At:
    """Memory that begins `offset` bytes into a tensor or a constant. It costs nothing."""

    base: Reg | Constant
    offset: Extent


Place: TypeAlias = Reg | Constant | At


@dataclass(frozen=True, slots=True)
class Let:
    """A condition is stored as 0 or 1."""

    var: Var
    value: Extent


@dataclass(frozen=True, slots=True)
class Size:
    var: Var
    tensor: Reg
    axis: int


@dataclass(frozen=True, slots=True)
class Read:
    """One integer or bool element of host memory, widened to int64."""

    var: Var
    source: Place
    dtype: str


@dataclass(frozen=True, slots=True)
class Write:
    """Consecutive integer or bool elements of host memory."""

    target: Place
    dtype: str
    values: tuple[Extent, ...]


@dataclass(frozen=True, slots=True)
class Guard:
    """Unless the condition holds, a ShapeError. Each `{}` shows the next of at most 11 values."""

    condition: Expr
    message: str
    values: tuple[Extent, ...] = ()


@dataclass(frozen=True, slots=True)
class Alloc:
    """A tensor with new, uninitialised, 64-byte-aligned memory. A negative extent is a ShapeError.

    The memory of an `arena` is kept for later calls, so a result that lies in one is copied out.
    """

    result: Reg
    dtype: str
    shape: tuple[Extent, ...]
    device: int = HOST
    arena: bool = False


@dataclass(frozen=True, slots=True)
class View:
    """A tensor over memory that exists already, which it keeps alive."""

    result: Reg
    source: Place
    dtype: str
    shape: tuple[Extent, ...]


@dataclass(frozen=True, slots=True)
class Copy:
    """Bytes, within a device or between two. The ranges may overlap."""

    target: Place
    source: Place
    nbytes: Extent
    target_device: int = HOST
    source_device: int = HOST


@dataclass(frozen=True, slots=True)
class Invoke:
    """Run a kernel; the executor provides its workspace. None stands for an unused buffer."""

    kernel: int
    buffers: tuple[Place | None, ...]
    sizes: tuple[Extent, ...] = ()  # one for each of the kernel's dims


@dataclass(frozen=True, slots=True)
class Pack:
    """A record. A tuple's tag is 0, a data value's is its constructor's place, and a closure's is
    its function's place, with what it captures as the fields."""

    result: Reg
    tag: int
    fields: tuple[Reg, ...]


@dataclass(frozen=True, slots=True)
class Field:
    result: Reg
    record: Reg
    place: int


@dataclass(frozen=True, slots=True)
class Tag:
    var: Var
    record: Reg


@dataclass(frozen=True, slots=True)
class Move:
    """Assigns all at once, as a Python tuple assignment does. The sources keep their objects."""

    results: tuple[Reg, ...]
    sources: tuple[Reg, ...]


@dataclass(frozen=True, slots=True)
class Drop:
    registers: tuple[Reg, ...]


@dataclass(frozen=True, slots=True)
class LoadState:
    """The tensor in a state variable. If `writable`, whatever else refers to that tensor keeps the
    old one and the variable gets a copy, so the result can always be updated in place."""

    result: Reg
    state: int
    writable: bool = False


@dataclass(frozen=True, slots=True)
class StoreState:
    """A tensor that `Alloc` made is kept as it is; a view or an input is copied."""

    state: int
    tensor: Reg


@dataclass(frozen=True, slots=True)
class Label:
    number: int


@dataclass(frozen=True, slots=True)
class Jump:
    """Forwards or backwards, within the function; always, or only `when` a condition holds."""

    label: int
    when: Expr | None = None


@dataclass(frozen=True, slots=True)
class Call:
    """Call a function by its place, or a closure: its function gets the arguments, then the
    captured objects. Sizes travel only as the shapes or elements of tensors."""

    results: tuple[Reg, ...]
    callee: int | Reg
    arguments: tuple[Reg, ...]


@dataclass(frozen=True, slots=True)
class TailCall:
    """The callee takes over this function's frame, so recursion runs in constant memory."""

    callee: int | Reg
    arguments: tuple[Reg, ...]


@dataclass(frozen=True, slots=True)
class Return:
    values: tuple[Reg, ...]


Instruction: TypeAlias = (
    Let
    | Size
    | Read
    | Write
    | Guard
    | Alloc
    | View
    | Copy
    | Invoke
    | Pack
    | Field
    | Tag
    | Move
    | Drop
    | LoadState
    | StoreState
    | Label
    | Jump
    | Call
    | TailCall
    | Return
)


@dataclass(frozen=True, slots=True, eq=False)
class Function:
    """Its parameters arrive in registers 0, 1, ... Control never runs off the end of `code`."""

    name: str
    parameters: int
    registers: int
    code: tuple[Instruction, ...]
