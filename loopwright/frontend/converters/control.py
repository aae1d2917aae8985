"""If, Loop and Scan, as the graph's branches and tail-recursive loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright.compute_dag import Expr, Extent, scalar
from loopwright.errors import InputError, ShapeError, UnsupportedError
from loopwright.frontend.history import History
from loopwright.frontend.node import Node
from loopwright.frontend.registry import converter
from loopwright.frontend.specializing import NeedsValues
from loopwright.graph import ir, ops
from loopwright.graph.builder import constant, fields, holds, require, same, shape_now
from loopwright.graph.control import if_, while_loop
from loopwright.graph.facts import negation
from loopwright.graph.ops.slicing import select
from loopwright.graph.types import TensorType
from loopwright.graph.values import as_condition, as_node, sizes_of, view

Values = Sequence[ir.Node]


@converter("If")
def branch(node: Node) -> Values:
    misfits: list[bool] = []

    def arm(taken: bool) -> Values:
        try:
            return node.subgraph("then_branch" if taken else "else_branch")
        except ShapeError:
            misfits.append(taken)
            raise

    try:
        return fields(if_(node[0], lambda: arm(True), lambda: arm(False)))
    except ShapeError as error:
        # The branches may differ in rank, or one may not fit the shapes for which it never runs.
        demand = node.frame.model.demand(f"{error}; so the condition", [node[0]])
        if isinstance(demand, NeedsValues):
            raise demand from None
        if not misfits:
            raise
        # So it is with a loop's first shapes, which a branch may see only after they have grown.
        test = as_condition(node[0])
        if holds(test if misfits[0] else negation(test)):
            raise
        require(negation(test) if misfits[0] else test, "{}", str(error))
    return arm(not misfits[0])


def _repeat(
    goes_on: Callable[[Expr, Values], Any], step: Callable[[Expr, Values], Values], initial: Values
) -> tuple[Values, Values]:
    """The final state, and the stacked results that `step` gives after each next state."""
    if not all(isinstance(value.type, TensorType) for value in initial):
        raise UnsupportedError("a loop can carry only tensors, not sequences")
    history = History()

    def advance(counter: ir.Node, past: ir.Node, *state: ir.Node) -> tuple[Any, ...]:
        turn = sizes_of(counter, signed=False)
        results = step(turn, state)
        if len(results) < len(state):
            raise InputError(f"its body has too few outputs for {len(state)} variables")
        return turn + 1, history.append(past, results[len(state) :]), *results[: len(state)]

    count, past, *final = while_loop(
        lambda counter, _, *state: goes_on(sizes_of(counter, signed=False), state),
        advance,
        (0, history.start(), *initial),
    )
    return final, history.stacked(past, count)


@converter("Loop")
def loop(node: Node) -> Values:
    limit = None if node.optional(0) is None else sizes_of(view(node[0], ()), signed=False)
    conditional = node.optional(1) is not None
    flags = [view(node[1], ())] if conditional else []
    declared = [value.type.tensor_type.shape.dim for value in node.attr("body").input[:2]]
    if len(declared) < 2:
        raise InputError("its body must take the iteration number and the condition")
    turn_shape, flag_shape = ((1,) * len(dims) for dims in declared)

    def goes_on(turn: Expr, state: Values) -> Expr:
        within = scalar.TRUE if limit is None else turn < limit
        return within & as_condition(state[0]) if conditional else within

    def step(turn: Expr, state: Values) -> Values:
        given = view(as_node(turn), turn_shape), constant(np.ones(flag_shape, bool))
        results = node.subgraph("body", *given, *state[len(flags) :])
        if not results or results[0].dtype != "bool":
            raise InputError("the first output of its body must be the condition")
        return (view(results[0], ()), *results[1:]) if conditional else results[1:]

    final, stacked = _repeat(goes_on, step, [*flags, *node.operands(2)])
    return [*final[len(flags) :], *stacked]


def _scan(
    body: Callable[..., Values], initial: Values, sequences: Values, axes: Sequence[int]
) -> tuple[Values, Values]:
    length: Extent = shape_now(sequences[0])[axes[0]]
    for sequence, axis in zip(sequences, axes, strict=True):
        other = sequence.shape[axis]
        length = same(length, other, "the scanned inputs have lengths {} and {}", length, other)

    def step(turn: Expr, state: Values) -> Values:
        return body(*state, *(select(x, turn, a) for x, a in zip(sequences, axes, strict=True)))

    final, stacked = _repeat(lambda turn, _: turn < length, step, initial)
    for result in stacked:
        same(result.shape[0], length, "a scan of {} steps gave {}", length, result.shape[0])
    return final, stacked


def _per_item(node: Node, name: str, count: int) -> list[int]:
    listed: list[int] = node.attr(name) or [0] * count
    if len(listed) != count:
        raise InputError(f"attribute {name!r} needs {count} entries, not {len(listed)}")
    return listed


@converter("Scan")
def scan(node: Node) -> Values:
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
    final, stacked = _scan(lambda *args: node.subgraph("body", *args), initial, sequences, axes)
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


def _batched_scan(node: Node, initial: Values, sequences: Values) -> Values:
    """In opset 8, every input and output has a batch axis in front."""
    if node.optional(0) is not None:
        raise UnsupportedError("sequence_lens is not supported; convert the model to opset 9")
    if any(x.ndim < 1 for x in initial) or any(x.ndim < 2 for x in sequences):
        raise ShapeError("an input lacks its batch axis or its sequence axis")
    directions, axes = _per_item(node, "directions", len(sequences)), [0] * len(sequences)

    def one(*items: ir.Node) -> Values:
        own = list(map(_directed, items[len(initial) :], axes, directions))
        start = items[: len(initial)]
        final, stacked = _scan(lambda *args: node.subgraph("body", *args), start, own, axes)
        return [*final, *stacked]

    return _scan(one, (), [*initial, *sequences], [0] * len(initial) + axes)[1]
