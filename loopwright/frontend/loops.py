"""The loop behind Loop, Scan and the operators that walk over a sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from loopwright.compute_dag import Expr
from loopwright.errors import InputError
from loopwright.frontend.history import History
from loopwright.frontend.lists import Lists, covering, element_types, is_list, is_sequence
from loopwright.graph import ir
from loopwright.graph.builder import current, label
from loopwright.graph.conform import alike
from loopwright.graph.control import while_loop
from loopwright.graph.retracing import LoopSite
from loopwright.graph.types import TensorType
from loopwright.graph.values import sizes_of

Values = Sequence[ir.Node]


class _WiderElements(Exception):
    """A sequence must enter the loop as a list, or as one of a wider type of element."""


def repeat(
    goes_on: Callable[[Expr, Values], Any],
    step: Callable[[Expr, Values], Values],
    initial: Values,
    lists: Lists,
) -> tuple[Values, Values]:
    """The final state, and the stacked results that `step` gives after each next state.

    A sequence in the state stays a tuple for as long as `step` keeps its length.
    """
    outside, site = current().known, LoopSite.find(label())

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
        return final, history.stacked(past, count)
