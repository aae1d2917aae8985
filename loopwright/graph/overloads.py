"""Connects Python's operators on graph values to the functions that implement them."""

from loopwright.graph import ops
from loopwright.graph.ir.sugar import OVERLOADS
from loopwright.graph.ops.indexing import subscript
from loopwright.graph.tracing.builder import fields, open_scope
from loopwright.graph.tracing.control import construct
from loopwright.graph.tracing.functions import call

OVERLOADS.update({name: value for name, value in vars(ops).items() if callable(value)})
OVERLOADS.update({f.__name__: f for f in (subscript, fields, open_scope, construct, call)})
