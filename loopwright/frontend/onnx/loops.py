"""The loop behind Loop, Scan and the operators that walk over a sequence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from loopwright.compute_dag import Expr
from loopwright.errors import InputError, ShapeError
from loopwright.frontend.onnx.history import History
from loopwright.frontend.onnx.lists import (
    Lists,
    MixedRanks,
    covering,
    element_types,
    is_list,
    is_sequence,
)
from loopwright.graph import ir
from loopwright.graph.ir.types import TensorType
from loopwright.graph.tracing.builder import Scope, current, fresh_dim, label
from loopwright.graph.tracing.control import while_loop
from loopwright.graph.tracing.retracing import LoopSite
from loopwright.graph.tracing.type_check import alike
from loopwright.graph.tracing.values import sizes_of

Values = Sequence[ir.Node]


class _WiderElements(Exception):
    """A sequence must enter the loop as a list, or as one of a wider type of element."""


def repeat(
    goes_on: Callable[[Expr, Values], Any],
    step: Callable[[Expr, Values], Values],
    initial: Values,
    lists: Lists,
    stacks: bool = False,
    declared: Mapping[int, TensorType] | None = None,
) -> tuple[Values, Values]:
    """The final state, and the stacked results that `step` gives after each next state.

    `stacks` says that there are such results. `declared` has the types of the elements of the
    sequences in the state, by their place, where the model states them.

    A sequence in the state stays a tuple for as long as `step` keeps its length.
    """
    outside, site = current().shape_env, LoopSite.find(label())

    def entering(place: int, value: ir.Node) -> ir.Node:
        guess = site.types.get(place)
        if not is_sequence(value) or not isinstance(guess, TensorType):
            return value
        return lists.as_list(value, covering([*element_types(value), guess], outside))

    def carried(before: Values, after: Values) -> Values:
        values, wider = list(after), {}
        for place, (old, new) in enumerate(zip(before, after, strict=True)):
            if is_sequence(old) and is_sequence(new) and not alike(new.type, old.type):
                element = covering([*element_types(old), *element_types(new)], outside)
                if is_list(old) and element_types(old) == [element]:
                    values[place] = lists.as_list(new, element)
                else:
                    wider[place] = element
        if wider:
            site.types.update(wider)
            raise _WiderElements
        return values

    def advance(counter: ir.Node, past: ir.Node, *state: ir.Node) -> tuple[Any, ...]:
        turn = sizes_of(counter, signed=False)
        results = step(turn, state)
        if len(results) < len(state):
            raise InputError(f"its body has too few outputs for {len(state)} variables")
        following = carried(state, results[: len(state)])
        return turn + 1, history.append(past, results[len(state) :]), *following

    def as_lists() -> dict[int, TensorType]:
        """The types of element of the sequences that have so far entered as tuples."""
        found = {}
        for place, value in enumerate(initial):
            if is_sequence(value) and not is_list(value) and place not in site.types:
                stated = [declared[place]] if declared and place in declared else []
                if types := element_types(value) or stated:
                    with suppress(MixedRanks):
                        found[place] = covering(types, outside)
        return found

    while True:
        history = History()
        try:
            with site.tracing():
                count, past, *final = while_loop(
                    lambda counter, _, *state: goes_on(sizes_of(counter, signed=False), state),
                    advance,
                    (0, history.start(), *(entering(*item) for item in enumerate(initial))),
                )
        except _WiderElements:
            continue
        except ShapeError:
            # The body may read a position that exists only once the sequence has grown.
            if not (more := as_lists()):
                raise
            site.types.update(more)
            continue
        if stacks and not history.has_types:  # the loop never runs, so its body was not traced
            with Scope(current()) as unused:
                unused.shape_env.bind(turn := fresh_dim())
                history.append(past, step(turn, final)[len(final) :])
        return final, history.stacked(past, count)
