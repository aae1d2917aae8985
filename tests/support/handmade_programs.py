"""Programs written directly in bytecode, so that the executor is tested without the compiler."""

from functools import cache

import numpy as np

from loopwright.compute_dag import Var, dim
from loopwright.target import host_target
from loopwright.vm import bytecode as bc
from loopwright.vm.program import (
    Constructor,
    DataSpec,
    KernelEntry,
    Port,
    Program,
    State,
    TensorSpec,
)
from tests.support.handmade_functions import DOUBLE, native

r0, r1, r2, r3, r4, r5 = map(bc.Reg, range(6))
n, i, j = dim("n"), Var("i"), Var("j")
VECTOR, SCALAR = TensorSpec("int64", ("n",)), TensorSpec("int64", ())


@cache
def double():
    code = native("twice", DOUBLE, n * 8)
    return KernelEntry("double", code, "key", "default", notes={"a": "b"}, llvm=lambda: DOUBLE)


def program(inputs, outputs, code, *functions, **others):
    main = bc.Function("main", len(inputs), 6, tuple(code))
    ports = (tuple(Port(*item) for item in side.items()) for side in (inputs, outputs))
    return Program(host_target(), *ports, (main, *functions), **{"kernels": (double(),), **others})


def scalar(result, value):
    return bc.Alloc(result, "int64", ()), bc.Write(result, "int64", (value,))


def quadruple():
    """4 * x by way of an arena, and twice a constant."""
    code = [
        bc.Size(n, r0, 0),
        bc.Guard(n < 1_000_000, "x has {} elements, {} too many", (n, n - 999_999)),
        bc.Alloc(r1, "uint8", (64 + n * 8,), arena=True),
        bc.Invoke(0, (r0, bc.At(r1, 64)), (n,)),
        bc.Alloc(r2, "int64", (n,)),
        bc.Invoke(0, (bc.At(r1, 64), r2), (n,)),
        bc.Alloc(r3, "int64", (2,)),
        bc.Invoke(0, (bc.At(bc.Constant(0), 8), r3), (2,)),
        bc.Return((r2, r3)),
    ]
    outputs = {"y": VECTOR, "z": TensorSpec("int64", (2,))}
    return program({"x": VECTOR}, outputs, code, constants=(np.array([1, 2, 3]),))


def countdown(tail):
    """Counts `steps` down to 0 by recursion; a negative count never ends."""
    again = [bc.TailCall(1, (r1,))] if tail else [bc.Call((r2,), 1, (r1,)), bc.Return((r2,))]
    body = [bc.Read(i, r0, "int64"), bc.Jump(0, i == 0), *scalar(r1, i - 1), *again]
    step = bc.Function("step", 1, 3, (*body, bc.Label(0), bc.Return((r0,))))
    return program({"steps": SCALAR}, {"zero": SCALAR}, [bc.TailCall(1, (r0,))], step)


def mirror():
    """Swaps the children of a tree at every level."""
    tree = DataSpec("Tree")
    code = [
        bc.Tag(i, r0),
        bc.Jump(1, i == 1),
        bc.Return((r0,)),
        bc.Label(1),
        bc.Field(r1, r0, 0),
        bc.Call((r1,), 0, (r1,)),
        bc.Field(r2, r0, 1),
        bc.Call((r2,), 0, (r2,)),
        bc.Pack(r3, 1, (r2, r1)),
        bc.Return((r3,)),
    ]
    constructors = Constructor("Leaf", (VECTOR,)), Constructor("Node", (tree, tree))
    return program({"tree": tree}, {"out": tree}, code, datatypes={"Tree": constructors})


def accumulator():
    """Adds to a state variable in place, and returns it as it was and as it is."""
    code = [
        bc.LoadState(r1, 0),
        bc.LoadState(r2, 0, writable=True),
        bc.Read(i, r0, "int64"),
        bc.Read(j, r2, "int64"),
        bc.Write(r2, "int64", (i + j,)),
        bc.Return((r1, r2)),
    ]
    others = {"constants": (np.array(10),), "states": (State("total", "int64", 0),)}
    return program({"x": SCALAR}, {"old": SCALAR, "new": SCALAR}, code, **others)
