"""A whole program in the graph IR."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from loopwright.graph.ir.nodes import Function, Parameter
from loopwright.graph.ir.printer import show_module


@dataclass(frozen=True, eq=False)
class Module:
    """A program: `main`, with the functions, constants and states that it reaches."""

    main: Function
    output_names: tuple[str, ...] = ()  # one for each field of the result, or for the result itself
    unknowns: int = 0  # the Dims from ?0 up to this number are taken
    #: JSON values by key. Passes keep them, and they become the compiled program's attributes.
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        return self.main.body.parameters

    def __str__(self) -> str:
        return show_module(self)
