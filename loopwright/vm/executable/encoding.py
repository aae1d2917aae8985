"""A program as JSON. Its bulk, object code and arrays, is stored elsewhere and referred to.

A tuple is a list. Anything else that JSON lacks is an object with one key, which names its kind:
a node class with its fields in order, "map", "bytes", "array", "json" around a program's
attributes, or "expr" with a place in a table of expression nodes, each of which names its operands
by their earlier places. Fields that a node lacks at its end have their defaults.
"""

from __future__ import annotations

import dataclasses
import math
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from loopwright.compute_dag import Const, Dim, Expr, Op, Sum, Var
from loopwright.compute_dag.expr.dtypes import FLOATS, as_dtype
from loopwright.errors import InternalError
from loopwright.target.backend import BACKENDS, backend_class
from loopwright.vm import bytecode as bc
from loopwright.vm import program as pg

_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *typing.get_args(bc.Instruction),
        *typing.get_args(bc.Place),
        *typing.get_args(pg.Spec),
        *(bc.Function, pg.Constructor, pg.Port, pg.State, pg.KernelEntry, pg.Program),
    )
}


@cache
def _class_named(name: str) -> Any:
    """A backend's classes are looked at last, so that a file for a CPU imports no GPU code."""
    stored = (kind for backend in BACKENDS for kind in backend_class(backend).stored_classes)
    return _CLASSES.get(name) or next((kind for kind in stored if kind.__name__ == name), None)


def encode(value: Any, store: Callable[[np.ndarray], int]) -> dict[str, Any]:
    """`store` keeps an array of bytes, and returns its offset."""
    places: dict[Expr, int] = {}
    nodes: list[Any] = []

    def visit(item: Any) -> Any:
        if item is None or isinstance(item, bool | int | str):
            return item
        if isinstance(item, tuple | list):
            return [visit(element) for element in item]
        if isinstance(item, Expr):
            for node in () if item in places else item.walk():
                if node not in places:
                    places[node] = len(nodes)
                    nodes.append(_encode_node(node, [places[arg] for arg in node.args]))
            return {"expr": places[item]}
        if isinstance(item, Mapping):
            return {"map": [[key, visit(item[key])] for key in sorted(item)]}
        if isinstance(item, bytes):
            return {"bytes": [store(np.frombuffer(item, np.uint8)), len(item)]}
        if isinstance(item, np.ndarray):
            offset = store(item.reshape(-1).view(np.uint8))
            return {"array": [offset, item.dtype.name, list(item.shape)]}
        if isinstance(item, np.integer):
            return int(item)
        if _class_named(type(item).__name__) is type(item):
            names = [field.name for field in dataclasses.fields(item) if field.name != "llvm"]
            return {type(item).__name__: [visit_field(item, name) for name in names]}
        raise InternalError(f"a program holds a {type(item).__name__}, which cannot be stored")

    def visit_field(node: Any, name: str) -> Any:
        if isinstance(node, pg.Program) and name == "attributes":
            return {"json": dict(node.attributes)}
        return visit(getattr(node, name))

    return {"value": visit(value), "expressions": nodes}


def decode(data: Mapping[str, Any], memory: np.ndarray) -> Any:
    """Arrays are views of `memory`, the bytes that offsets refer to."""
    nodes: list[Expr] = []
    for item in data["expressions"]:
        nodes.append(_decode_node(item, nodes))

    def visit(item: Any) -> Any:
        if type(item) is list:
            return tuple([visit(element) for element in item])
        if type(item) is not dict:
            return item
        ((kind, body),) = item.items()
        if kind == "expr":
            return nodes[body]
        if kind == "json":
            return body
        if kind == "map":
            return dict(visit(body))
        if kind == "bytes":
            return memory[body[0] : body[0] + body[1]].tobytes()
        if kind == "array":
            offset, dtype, shape = body
            end = offset + math.prod(shape) * np.dtype(as_dtype(dtype)).itemsize
            return memory[offset:end].view(dtype).reshape(shape)
        return _class_named(kind)(*visit(body))

    return visit(data["value"])


def _encode_node(node: Expr, args: list[int]) -> list[Any]:
    if isinstance(node, Const):
        return ["const", node.dtype, node.value.hex() if node.dtype in FLOATS else node.value]
    if isinstance(node, Var):
        return ["dim" if isinstance(node, Dim) else "var", node.dtype, node.name]
    if isinstance(node, Sum):
        return ["sum", args, list(node.coefficients), node.constant]
    assert isinstance(node, Op)
    return [node.op, node.dtype, args]


def _decode_node(item: list[Any], nodes: list[Expr]) -> Expr:
    """Exactly as it was stored: simplifying it again could change the text of a program."""
    match item:
        case ["const", dtype, value]:
            return Const(float.fromhex(value) if dtype in FLOATS else value, dtype)
        case ["dim" | "var" as kind, dtype, name]:
            return Dim(name, dtype) if kind == "dim" else Var(name, dtype)
        case ["sum", args, coefficients, constant]:
            return Sum(tuple([nodes[arg] for arg in args]), tuple(coefficients), constant)
    op, dtype, args = item
    return Op(op, tuple([nodes[arg] for arg in args]), dtype)
