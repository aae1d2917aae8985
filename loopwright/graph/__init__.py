"""Programs over tensors whose shapes, loops and branches may be known only at run time."""

from typing import Any

from loopwright.graph import ops
from loopwright.graph.ir import Module, Node
from loopwright.graph.ir.types import DataType, FunctionType, TensorType
from loopwright.graph.ops import *  # noqa: F403
from loopwright.graph.tracing.builder import constant, named, require
from loopwright.graph.tracing.control import (
    assign,
    device_copy,
    fetch,
    if_,
    let,
    match,
    on_device,
    state,
    while_loop,
)
from loopwright.graph.tracing.custom import register_op, register_shape_function, unregister
from loopwright.graph.tracing.functions import function, trace
from loopwright.graph.tracing.values import sizes_of
from loopwright.runtime.values import DataValue

__all__ = [
    "Any",
    "DataType",
    "DataValue",
    "FunctionType",
    "Module",
    "Node",
    "TensorType",
    "assign",
    "constant",
    "device_copy",
    "fetch",
    "function",
    "if_",
    "let",
    "match",
    "named",
    "on_device",
    "register_op",
    "register_shape_function",
    "require",
    "sizes_of",
    "state",
    "trace",
    "unregister",
    "while_loop",
]
__all__ += ops.__all__
