"""Programs over tensors whose shapes, loops and branches may be known only at run time."""

from typing import Any

from loopwright.graph.builder import constant, named, require
from loopwright.graph.control import (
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
from loopwright.graph.functions import function, trace
from loopwright.graph.ir import Module, Node
from loopwright.graph.operator import Pattern
from loopwright.graph.types import Data, DataType, FunctionType, TensorType
from loopwright.graph.values import sizes_of

__all__ = [
    "Any",
    "Data",
    "DataType",
    "FunctionType",
    "Module",
    "Node",
    "Pattern",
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
    "require",
    "sizes_of",
    "state",
    "trace",
    "while_loop",
]
