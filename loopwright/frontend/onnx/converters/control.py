"""If, Loop and Scan, as the graph's branches and tail-recursive loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from loopwright.compute_dag import Expr, Extent
from loopwright.compute_dag.expr import scalar
from loopwright.errors import InputError, ShapeError, UnsupportedError
from loopwright.frontend.onnx.lists import Lists, MixedRanks, covering, element_types, is_sequence
from loopwright.frontend.onnx.loops import Values, repeat
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.optionals import LoopVariables, across_branches
from loopwright.frontend.onnx.registry import converter
from loopwright.frontend.onnx.specializing import NeedsValues
from loopwright.frontend.onnx.tensors import DTYPES
from loopwright.graph import ir, ops
from loopwright.graph.ir.types import ANY, TensorType
from loopwright.graph.ops.slicing import select
from loopwright.graph.tracing.builder import (
    Scope,
    constant,
    current,
    fields,
    holds,
    make_tuple,
    require,
    same,
    shape_now,
)
from loopwright.graph.tracing.control import branches
from loopwright.graph.tracing.shape_environment import negation
from loopwright.graph.tracing.type_check import alike
from loopwright.graph.tracing.values import as_condition, as_node, sizes_of, view


@converter("If")
def branch(node: OnnxNode) -> Values:
    misfits: list[bool] = []

    def arm(taken: bool) -> Values:
        try:
            return node.subgraph("then_branch" if taken else "else_branch")
        except ShapeError:
            misfits.append(taken)
            raise

    reconcile = partial(across_branches, partial(_with_lists, node.namespace.model.lists))
    try:
        return fields(branches(node[0], lambda: arm(True), lambda: arm(False), reconcile))
    except (ShapeError, MixedRanks) as error:
        # The branches may differ in rank, or one may not fit the shapes for which it never runs.
        demand = node.namespace.model.demand(f"{error}; so the condition", [node[0]])
        if isinstance(demand, NeedsValues):
            raise demand from None
        if not misfits:
            raise
        # A branch may also fail on a loop's initial shapes, and run only after they have grown.
        test = as_condition(node[0])
        if holds(test if misfits[0] else negation(test)):
            raise
        require(negation(test) if misfits[0] else test, "{}", str(error))
    return arm(not misfits[0])


def _with_lists(lists: Lists, scopes: Sequence[Scope], results: Values) -> Values:
    """The branches' results, with a list for each sequence in whose type they differ."""
    outside, rows = current().shape_env, []
    for scope, result in zip(scopes, results, strict=True):
        with scope:
            rows.append(list(fields(result)))
    for place, (first, second) in enumerate(zip(*rows, strict=False)):
        if is_sequence(first) and is_sequence(second) and not alike(first.type, second.type):
            types = []
            for scope, row in zip(scopes, rows, strict=True):
                with scope:
                    types += element_types(row[place])
            for scope, row in zip(scopes, rows, strict=True):
                with scope:
                    row[place] = lists.as_list(row[place], covering(types, outside))
    made = []
    for scope, row in zip(scopes, rows, strict=True):
        with scope:
            made.append(make_tuple(row))
    return made


@converter("Loop")
def loop(node: OnnxNode) -> Values:
    """As in onnxruntime, the body can stop the loop even if the node has no condition input."""
    limit = None if node.optional(0) is None else sizes_of(view(node[0], ()), signed=False)
    flag = constant(True) if node.optional(1) is None else view(node[1], ())
    declared = [value.type.tensor_type.shape.dim for value in node.attr("body").input[:2]]
    if len(declared) < 2:
        raise InputError("its body must take the iteration number and the condition")
    turn_shape, flag_shape = ((1,) * len(dims) for dims in declared)
    variables = LoopVariables(node.attr("body"), node.operands(2))

    def goes_on(turn: Expr, state: Values) -> Expr:
        return (scalar.TRUE if limit is None else turn < limit) & as_condition(state[0])

    def step(turn: Expr, state: Values) -> Values:
        given = view(as_node(turn), turn_shape), constant(np.ones(flag_shape, bool))
        results = node.subgraph("body", *given, *variables.closed(state[1:]))
        if not results or results[0].dtype != "bool":
            raise InputError("the first output of its body must be the condition")
        return view(results[0], ()), *variables.opened(results[1:], state[1:])

    initial, lists = [flag, *variables.opened(node.operands(2))], node.namespace.model.lists
    stacks = len(node.outputs) > len(node.operands(2))
    final, stacked = repeat(goes_on, step, initial, lists, stacks, _declared_elements(node))
    return [*variables.results(final[1:]), *stacked]


def _declared_elements(node: OnnxNode) -> dict[int, TensorType]:
    """The rank and dtype that a Loop's body states for the elements of its sequences."""
    found = {}
    for place, value in enumerate(node.attr("body").input[1:]):
        tensor = value.type.sequence_type.elem_type.tensor_type
        if tensor.elem_type in DTYPES and tensor.HasField("shape"):
            found[place] = TensorType([ANY] * len(tensor.shape.dim), DTYPES[tensor.elem_type])
    return found


def _scan(
    node: OnnxNode,
    body: Callable[..., Values],
    initial: Values,
    sequences: Values,
    axes: Sequence[int],
) -> tuple[Values, Values]:
    length: Extent = shape_now(sequences[0])[axes[0]]
    for sequence, axis in zip(sequences, axes, strict=True):
        other = sequence.shape[axis]
        length = same(length, other, "the scanned inputs have lengths {} and {}", length, other)

    def step(turn: Expr, state: Values) -> Values:
        return body(*state, *(select(x, turn, a) for x, a in zip(sequences, axes, strict=True)))

    lists = node.namespace.model.lists
    final, stacked = repeat(lambda turn, _: turn < length, step, initial, lists, stacks=True)
    for result in stacked:
        same(result.shape[0], length, "a scan of {} steps gave {}", length, result.shape[0])
    return final, stacked


def _per_item(node: OnnxNode, name: str, count: int) -> list[int]:
    listed: list[int] = node.attr(name) or [0] * count
    if len(listed) != count:
        raise InputError(f"attribute {name!r} needs {count} entries, not {len(listed)}")
    return listed


@converter("Scan")
def scan(node: OnnxNode) -> Values:
    operands, count = node.operands(int(node.opset < 9)), node.attr("num_scan_inputs")
    if not 1 <= count <= len(operands):
        raise InputError(f"it cannot scan {count} of its {len(operands)} inputs")
    initial, sequences = operands[:-count], operands[-count:]
    if node.opset < 9:
        return _batched_scan(node, initial, sequences)
    listed = _per_item(node, "scan_input_axes", count)
    axes = [node.axis(axis, x.ndim) for axis, x in zip(listed, sequences, strict=True)]
    directions = _per_item(node, "scan_input_directions", count)
    sequences = list(map(_directed, sequences, axes, directions))
    final, stacked = _scan(node, partial(node.subgraph, "body"), initial, sequences, axes)
    directions = _per_item(node, "scan_output_directions", len(stacked))
    places = _per_item(node, "scan_output_axes", len(stacked))
    results = list(final)
    for x, direction, place in zip(stacked, directions, places, strict=True):
        order = list(range(1, x.ndim))
        order.insert(node.axis(place, x.ndim), 0)
        results.append(ops.transpose(_directed(x, 0, direction), order))
    return results


def _directed(x: ir.Node, axis: int, backwards: int) -> ir.Node:
    return ops.flip(x, axis) if backwards else x


def _batched_scan(node: OnnxNode, initial: Values, sequences: Values) -> Values:
    """In opset 8, every input and output has a batch axis in front."""
    if node.optional(0) is not None:
        raise UnsupportedError("sequence_lens is not supported; convert the model to opset 9")
    if any(x.ndim < 1 for x in initial) or any(x.ndim < 2 for x in sequences):
        raise ShapeError("an input lacks its batch axis or its sequence axis")
    directions, axes = _per_item(node, "directions", len(sequences)), [0] * len(sequences)

    def one(*items: ir.Node) -> Values:
        own = list(map(_directed, items[len(initial) :], axes, directions))
        start = items[: len(initial)]
        final, stacked = _scan(node, partial(node.subgraph, "body"), start, own, axes)
        return [*final, *stacked]

    return _scan(node, one, (), [*initial, *sequences], [0] * len(initial) + axes)[1]
