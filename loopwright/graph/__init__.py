"""Programs over tensors whose shapes, loops and branches may be known only at run time."""

from typing import TYPE_CHECKING
from typing import Any as Any

from loopwright.graph import overloads  # noqa: F401
from loopwright.graph.ir import Module as Module
from loopwright.graph.ir import Node as Node
from loopwright.graph.ir.types import DataType as DataType
from loopwright.graph.ir.types import FunctionType as FunctionType
from loopwright.graph.ir.types import TensorType as TensorType
from loopwright.graph.ops import *  # noqa: F403
from loopwright.graph.ops.custom import register_op as register_op
from loopwright.graph.ops.custom import register_shape_function as register_shape_function
from loopwright.graph.ops.custom import unregister as unregister
from loopwright.graph.tracing.builder import constant as constant
from loopwright.graph.tracing.builder import named as named
from loopwright.graph.tracing.builder import require as require
from loopwright.graph.tracing.control import assign as assign
from loopwright.graph.tracing.control import device_copy as device_copy
from loopwright.graph.tracing.control import fetch as fetch
from loopwright.graph.tracing.control import if_ as if_
from loopwright.graph.tracing.control import let as let
from loopwright.graph.tracing.control import match as match
from loopwright.graph.tracing.control import on_device as on_device
from loopwright.graph.tracing.control import state as state
from loopwright.graph.tracing.control import while_loop as while_loop
from loopwright.graph.tracing.functions import function as function
from loopwright.graph.tracing.functions import trace as trace
from loopwright.graph.tracing.values import sizes_of as sizes_of
from loopwright.runtime.values import DataValue as DataValue

if not TYPE_CHECKING:  # a type checker goes by the `as` above
    __all__ = [name for name, value in list(globals().items()) if callable(value)]
