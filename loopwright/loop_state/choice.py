"""The schedules with which one kernel is compiled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from loopwright.compute_dag import Expr
from loopwright.compute_dag.expr.scalar import TRUE

if TYPE_CHECKING:
    from loopwright.loop_state.schedule import Schedule

Source: TypeAlias = Literal["tuned", "borrowed", "default", "given"]


@dataclass(frozen=True, slots=True, eq=False)
class Variant:
    schedule: Schedule
    when: Expr = TRUE  # a condition on the DAG's dims


@dataclass(frozen=True, slots=True, eq=False)
class Choice:
    """The first variant whose condition holds runs; the last one takes whatever is left."""

    variants: tuple[Variant, ...]
    source: Source
