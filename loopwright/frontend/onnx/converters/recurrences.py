"""RNN, GRU and LSTM, and onnxruntime's LSTM with weights of 8 bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from loopwright.compute_dag import Extent
from loopwright.errors import InputError, suggest
from loopwright.frontend.onnx.converters.quantized import dynamic_product
from loopwright.frontend.onnx.extensions import MICROSOFT
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.ops.recurrent import Activation, Cell, State, recur
from loopwright.graph.tracing.builder import require, shape_now
from loopwright.graph.tracing.values import view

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


def _kind(node: OnnxNode) -> str:
    return node.op_type.removeprefix("DynamicQuantize")


def _activations(node: OnnxNode, directions: int) -> list[Activation]:
    defaults = _KINDS[_kind(node)][1] * directions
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


def _step(node: OnnxNode, cell: Cell, direction: int) -> Callable[[ir.Node, State], State]:
    if node.op_type == "GRU":
        return partial(cell.gru, reset_after=bool(node.attr("linear_before_reset")))
    if _kind(node) == "LSTM":
        if (peepholes := node.optional(7)) is not None:
            peepholes = view(peepholes[direction], (3, cell.weight.shape[1]))
        return partial(cell.lstm, peepholes=peepholes, coupled=bool(node.attr("input_forget")))
    return cell.simple


@converter(*_KINDS)
@converter("DynamicQuantizeLSTM", domain=MICROSOFT)
def recurrent(node: OnnxNode) -> list[ir.Node]:
    direction, quantized = node.choice("direction", list(_DIRECTIONS)), node.domain == MICROSOFT
    require(node[0].ndim == node[2].ndim == 3, "X and R must each have three axes")
    order = (1, 0, 2) if node.attr("layout") else (0, 1, 2)
    x, count = ops.transpose(node[0], order), len(_DIRECTIONS[direction])
    _, batch, depth = shape_now(x)
    size = node.attr("hidden_size") or node[2].shape[1 if quantized else 2]
    width, activations = _KINDS[_kind(node)][0] * size, _activations(node, count)

    def given(place: int, what: str, *shape: Extent) -> ir.Node:
        if (value := node.optional(place)) is None:
            return ops.zeros(shape, x.dtype)
        return _shaped(ops.transpose(value, order) if place > 4 else value, what, *shape)

    def matrices(place: int, what: str, columns: Extent) -> ir.Node:
        """Quantised weights are stored transposed."""
        if quantized:
            return ops.transpose(given(place, what, count, columns, width), (0, 2, 1))
        return given(place, what, count, width, columns)

    weights, recurrences = matrices(1, "W", depth), matrices(2, "R", size)
    biases = view(given(3, "B", count, 2 * width), (count, 2, width))
    places = (5, 6) if _kind(node) == "LSTM" else (5,)
    initial = [given(place, "an initial state", count, batch, size) for place in places]
    if (lengths := node.optional(4)) is not None:
        lengths = _shaped(lengths, "sequence_lens", batch)
    outputs, states, each = [], [], len(activations) // count
    for d, reverse in enumerate(_DIRECTIONS[direction]):
        cell = Cell(recurrences[d], biases[d, 1], activations[d * each :][:each], node.attr("clip"))
        state = [s[d] for s in initial]
        if quantized:
            y, last = _recur_quantized(node, cell, d, biases[d, 0], state, reverse)
        else:
            inputs = ops.matmul(x, weights[d], transpose_b=True) + biases[d, 0]
            y, last = recur(_step(node, cell, d), inputs, state, lengths, reverse)
        outputs.append(y)
        if lengths is not None:
            last = [ops.where(lengths[:, None] > 0, part, 0) for part in last]
        states.append(last)
    y = ops.stack(outputs, 1)
    finals = [ops.transpose(ops.stack(parts), order) for parts in zip(*states, strict=True)]
    return [ops.transpose(y, (2, 0, 1, 3)) if node.attr("layout") else y, *finals]


@dataclass(frozen=True, kw_only=True)
class _QuantizedCell(Cell):
    """Quantises the hidden state of the whole batch afresh at each step."""

    product: Callable[[ir.Node], ir.Node]

    def project(self, hidden: ir.Node, rows: slice = slice(None)) -> ir.Node:
        return (self.product(hidden) + self.bias)[:, rows]


def _recur_quantized(
    node: OnnxNode, cell: Cell, direction: int, bias: ir.Node, state: State, reverse: bool
) -> tuple[ir.Node, State]:
    """One direction of DynamicQuantizeLSTM.

    The sequences of a batch share a scale, so it matters which of their steps run together. As in
    onnxruntime, they all start at once in either direction, and one that has ended counts as zeros.
    """

    def times(place: int) -> Callable[[ir.Node], ir.Node]:
        weight, scale, zero = (node[p][direction] for p in (place, 6 + 2 * place, 7 + 2 * place))
        return partial(dynamic_product, weight=weight, scale=scale, zero=zero)

    cell = _QuantizedCell(cell.weight, cell.bias, cell.activations, cell.limit, product=times(2))
    x, lengths, step = node[0], node.optional(4), _step(node, cell, direction)
    if lengths is None:
        return recur(step, times(1)(x) + bias, state, None, reverse)
    time, ends = ops.expand_dims(ops.arange(x.shape[0]), (1, 2)), ops.expand_dims(lengths, 1)

    def in_order(rows: ir.Node) -> ir.Node:
        sources = ops.broadcast_to(ops.where(time < ends, ends - 1 - time, time), rows.shape)
        return ops.take_along_axis(rows, sources, 0) if reverse else rows

    inputs = times(1)(ops.where(time < ops.max(lengths), in_order(x), 0)) + bias
    # One more column tells each step which states count. Without the output Y, they all do.
    counted = ((time <= ends) | (not node.wants(0))).astype(x.dtype)

    def masked_step(row: ir.Node, state: State) -> State:
        return step(row[:, :-1], [ops.where(row[:, -1:] > 0, state[0], 0), state[1]])

    y, last = recur(masked_step, ops.concatenate([inputs, counted], 2), state, lengths)
    return in_order(y), last
