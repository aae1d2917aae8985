"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from loopwright.compute_dag import Extent
from loopwright.errors import InputError, suggest
from loopwright.frontend.node import Node
from loopwright.frontend.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.builder import require, shape_now
from loopwright.graph.ops.recurrent import Activation, Cell, State, recur
from loopwright.graph.values import view

#: The number of gates, and the default activations.
_KINDS = {
    "RNN": (1, ["Tanh"]),
    "GRU": (3, ["Sigmoid", "Tanh"]),
    "LSTM": (4, ["Sigmoid", "Tanh", "Tanh"]),
}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
#: Each function, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., ir.Node], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (ops.softplus, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "affine": (lambda a, b, x: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda a, b, x: a * ops.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: ops.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda a, x: ops.where(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda a, x: ops.where(x > a, x, 0), (1.0,)),
    "elu": (lambda a, x: ops.where(x < 0, a * ops.expm1(x), x), (1.0,)),
}


def _activations(node: Node, directions: int) -> list[Activation]:
    defaults = _KINDS[node.op_type][1] * directions
    names = (node.attr("activations") or defaults)[: len(defaults)]
    if len(names) != len(defaults):
        raise InputError(f"expected {len(defaults)} activations, but got {names}")
    given: list[Iterator[float]] = [
        iter(node.attr(f"activation_{letter}") or ()) for letter in ("alpha", "beta")
    ]
    found: list[Activation] = []
    for name in map(str.lower, names):
        if name not in _ACTIVATIONS:
            raise InputError(f"unknown activation {name!r}; {suggest(name, _ACTIVATIONS)}")
        function, numbers = _ACTIVATIONS[name]
        found.append(partial(function, *map(next, given, numbers)))
    return found


def _shaped(x: ir.Node, what: str, *shape: Extent) -> ir.Node:
    message = f"{what} must have shape {{}}, not {{}}"
    require(x.ndim == len(shape), message, shape, x.shape)
    for extent, wanted in zip(x.shape, shape, strict=True):
        require(extent == wanted, message, shape, x.shape)
    return view(x, shape)


def _step(node: Node, cell: Cell, direction: int) -> Callable[[ir.Node, State], State]:
    if node.op_type == "GRU":
        return partial(cell.gru, reset_after=bool(node.attr("linear_before_reset")))
    if node.op_type == "LSTM":
        if (peepholes := node.optional(7)) is not None:
            peepholes = view(peepholes[direction], (3, cell.weight.shape[1]))
        return partial(cell.lstm, peepholes=peepholes, coupled=bool(node.attr("input_forget")))
    return cell.simple


@converter(*_KINDS)
def recurrent(node: Node) -> list[ir.Node]:
    direction = node.choice("direction", list(_DIRECTIONS))
    require(node[0].ndim == node[2].ndim == 3, "X and R must each have three axes")
    order = (1, 0, 2) if node.attr("layout") else (0, 1, 2)
    x, count = ops.transpose(node[0], order), len(_DIRECTIONS[direction])
    (_, batch, depth), size = shape_now(x), node.attr("hidden_size") or node[2].shape[2]
    width, activations = _KINDS[node.op_type][0] * size, _activations(node, count)

    def given(place: int, what: str, *shape: Extent) -> ir.Node:
        if (value := node.optional(place)) is None:
            return ops.zeros(shape, x.dtype)
        return _shaped(ops.transpose(value, order) if place > 4 else value, what, *shape)

    weights, recurrences = given(1, "W", count, width, depth), given(2, "R", count, width, size)
    biases = view(given(3, "B", count, 2 * width), (count, 2, width))
    places = (5, 6) if node.op_type == "LSTM" else (5,)
    initial = [given(place, "an initial state", count, batch, size) for place in places]
    if (lengths := node.optional(4)) is not None:
        lengths = _shaped(lengths, "sequence_lens", batch)
    outputs, states, each = [], [], len(activations) // count
    for d, reverse in enumerate(_DIRECTIONS[direction]):
        cell = Cell(recurrences[d], biases[d, 1], activations[d * each :][:each], node.attr("clip"))
        inputs = ops.matmul(x, weights[d], transpose_b=True) + biases[d, 0]
        y, last = recur(_step(node, cell, d), inputs, [s[d] for s in initial], lengths, reverse)
        outputs.append(y)
        if lengths is not None:
            last = [ops.where(lengths[:, None] > 0, part, 0) for part in last]
        states.append(last)
    y = ops.stack(outputs, 1)
    finals = [ops.transpose(ops.stack(parts), order) for parts in zip(*states, strict=True)]
    return [ops.transpose(y, (2, 0, 1, 3)) if node.attr("layout") else y, *finals]
