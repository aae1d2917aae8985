"""Recurrent layers, as loops of the graph around ordinary kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopwright.compute_dag import Extent
from loopwright.graph.ir import Node
from loopwright.graph.ops.creation import zeros
from loopwright.graph.ops.elementwise import clip, where
from loopwright.graph.ops.linear import matmul
from loopwright.graph.ops.movement import concatenate, stack
from loopwright.graph.ops.shapes import expand_dims
from loopwright.graph.ops.slicing import flip, select, split
from loopwright.graph.tracing.builder import require, shape_now
from loopwright.graph.tracing.control import while_loop
from loopwright.graph.tracing.values import as_node, view

State = Sequence[Node]  # the hidden state first
Activation = Callable[[Node], Node]

_UNROLLED = 4  # steps; a sequence this short needs no loop
_CHUNK = 32  # steps whose outputs are joined before they are added to the rest, which is copied


@dataclass(frozen=True)
class Cell:
    """The recurrent half of a layer. Its gates lie side by side, in ONNX's order."""

    weight: Node  # [gates * hidden, hidden]
    bias: Node  # [gates * hidden]
    activations: Sequence[Activation]
    limit: float | None = None

    def activate(self, which: int, x: Node) -> Node:
        return self.activations[which](
            x if self.limit is None else clip(x, -self.limit, self.limit)
        )

    def project(self, hidden: Node, rows: slice = slice(None)) -> Node:
        product: Node = matmul(hidden, self.weight[rows], transpose_b=True)
        return product + self.bias[rows]

    def simple(self, x: Node, state: State) -> State:
        return [self.activate(0, x + self.project(state[0]))]

    def gru(self, x: Node, state: State, reset_after: bool) -> State:
        (hidden,), size = state, state[0].shape[-1]
        given = split(x, 3, -1)
        if reset_after:
            *own, last = split(self.project(hidden), 3, -1)
        else:
            own = list(split(self.project(hidden, slice(0, 2 * size)), 2, -1))
        update, reset = (self.activate(0, given[gate] + own[gate]) for gate in (0, 1))
        last = reset * last if reset_after else self.project(reset * hidden, slice(2 * size, None))
        return [(1 - update) * self.activate(1, given[2] + last) + update * hidden]

    def lstm(self, x: Node, state: State, peepholes: Node | None, coupled: bool) -> State:
        hidden, memory = state
        gates = split(x + self.project(hidden), 4, -1)

        def gate(which: int, seen: Node) -> Node:
            total = gates[which]
            return self.activate(0, total if peepholes is None else total + peepholes[which] * seen)

        admit = gate(0, memory)
        keep = 1 - admit if coupled else gate(2, memory)
        memory = keep * memory + admit * self.activate(1, gates[3])
        return [gate(1, memory) * self.activations[2](memory), memory]


def recur(
    step: Callable[[Node, State], State],
    inputs: Node,
    state: State,
    lengths: Node | None = None,
    reverse: bool = False,
) -> tuple[Node, State]:
    """Each hidden state, and the last state, over `inputs[time, batch, ...]`.

    A sequence that `lengths` ends early keeps its state from there on, and gives zeros.
    """
    total = shape_now(inputs)[0]

    def advance(done: Extent, state: State) -> tuple[Node, State]:
        time = total - 1 - done if reverse else done
        after = step(select(inputs, time, 0), state)
        if lengths is None:
            return after[0], after
        running = expand_dims(as_node(time, lengths.dtype) < lengths, 1)
        kept = [where(running, new, old) for new, old in zip(after, state, strict=True)]
        return where(running, after[0], 0), kept

    if isinstance(total, int) and 0 < total <= _UNROLLED:
        rows = []
        for done in range(total):
            row, state = advance(done, state)
            rows.append(row)
        outputs = stack(rows)
    else:
        outputs, state = _loop(advance, total, state)
    return flip(outputs, 0) if reverse else outputs, state


def _loop(
    advance: Callable[[Extent, State], tuple[Node, State]], total: Extent, initial: State
) -> tuple[Node, State]:
    """The loop counts steps by the length of its outputs, so its condition never reads data."""
    shape = shape_now(initial[0])

    def nothing() -> Node:
        return zeros((0, *shape), initial[0].dtype)

    def run_chunk(outputs: Node, *state: Node) -> State:
        def run_step(chunk: Node, *state: Node) -> State:
            row, after = advance(outputs.shape[0] + chunk.shape[0], state)
            return [concatenate([chunk, expand_dims(row, 0)]), *after]

        def unfinished(chunk: Node, *_: Node) -> object:
            return (chunk.shape[0] < _CHUNK) & (outputs.shape[0] + chunk.shape[0] < total)

        chunk, *after = while_loop(unfinished, run_step, [nothing(), *state])
        return [concatenate([outputs, chunk]), *after]

    outputs, *state = while_loop(lambda y, *_: y.shape[0] < total, run_chunk, [nothing(), *initial])
    require(outputs.shape[0] == total, "the loop must take {} steps", total)
    return view(outputs, (total, *shape)), state
