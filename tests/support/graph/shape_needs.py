"""What the shape of a value needs from other values: nothing, their shape or their data."""

from enum import Flag, auto

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.traversal import nodes_in
from loopwright.graph.ir.types import dims_in, dims_of


class Need(Flag):
    NOTHING = 0
    SHAPE = auto()
    DATA = auto()


def shape_needs(function: ir.Function, node: Node) -> dict[Node, Need]:
    """What the shape of a node, such as a fused kernel's call, needs from each value.

    The keys are the node's operands, and any other tensor that its sizes were read from.
    """
    binders = {dim: binder for binder in nodes_in(function.body) for dim in binder.binds}
    needs = dict.fromkeys(node.args, Need.NOTHING)
    dims = dims_of(node.type)
    for dim in dims:  # which grows
        match binders.get(dim):
            case ir.Define(value=value):
                dims += [found for found in dims_in([value]) if found not in dims]
            case ir.Measure(args=[tensor]):
                needs[tensor] = needs.get(tensor, Need.NOTHING) | Need.SHAPE
            case ir.Read(args=[ir.RoutineCall() | ir.Apply() as call]) if _is_shape_function(call):
                needs |= {arg: needs.get(arg, Need.NOTHING) | Need.DATA for arg in call.args}
                dims += [found for found in dims_in(call.exprs) if found not in dims]
            case ir.Read(args=[tensor]):
                needs[tensor] = needs.get(tensor, Need.NOTHING) | Need.DATA
    for arg in node.args:
        if not set(dims).isdisjoint(dims_of(arg.type)):
            needs[arg] |= Need.SHAPE
    return needs


def _is_shape_function(call: ir.Apply | ir.RoutineCall) -> bool:
    routine = call.computation.routine if isinstance(call, ir.Apply) else call.routine
    return routine is not None and routine.name.startswith("shape_of_")
