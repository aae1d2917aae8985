"""A stage: a definition, its loops, and where it is computed."""

from __future__ import annotations

import math
from typing import NamedTuple

from loopwright.errors import ScheduleError, suggest
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.loops import Fuse, Loop, LoopKind, Split


class AttachPoint(NamedTuple):
    """The start of a loop's body."""

    stage: str
    loop: str


class Prefetching(NamedTuple):
    source: str
    loop: str
    ahead: int  # in bytes; 0 fetches the next panel while the present one is reused


class Staging(NamedTuple):
    """A GPU stage's operands pass through shared memory, a tile for each iteration of `loop`."""

    loop: str
    copies: int = 1  # 2: double buffered


class Stage(NamedTuple):
    definition: Definition
    loops: tuple[Loop, ...]  # outermost first
    relations: tuple[Split | Fuse, ...] = ()  # in the order in which they were made
    attach_point: AttachPoint | None = None  # None: computed whole, at the top level
    layout: tuple[int, ...] | None = None  # the order of its axes in memory
    padding: int = 0  # unused elements after each innermost row
    prefetches: tuple[Prefetching, ...] = ()
    staging: Staging | None = None
    epilogue: str | None = None  # on a GPU, the reader that it computes along with its results
    resident: int = 1  # on a GPU, the blocks that must fit in the registers of one multiprocessor

    @staticmethod
    def plain(definition: Definition) -> Stage:
        axes = definition.all_axes.values()
        return Stage(definition, tuple([Loop(axis.name, axis.reduces) for axis in axes]))

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def storage_order(self) -> tuple[int, ...]:
        return self.layout or tuple(range(len(self.definition.axes)))

    def place_of(self, loop: str) -> int:
        for place, candidate in enumerate(self.loops):
            if candidate.name == loop:
                return place
        names = [candidate.name for candidate in self.loops]
        raise ScheduleError(f"{self.name} has no loop {loop!r}; {suggest(loop, names)}")

    def first(self, kind: LoopKind) -> int | None:
        return next((place for place, loop in enumerate(self.loops) if loop.kind is kind), None)

    def bounds(self) -> dict[str, float]:
        """The most iterations of each loop, wherever the stage is computed; maybe infinite."""
        most = {name: axis.extent.hi for name, axis in self.definition.all_axes.items()}
        for relation in self.relations:
            if isinstance(relation, Split):
                whole, factor = most[relation.parent], relation.factor
                most[relation.outer] = whole if math.isinf(whole) else -(-whole // factor)
                most[relation.inner] = min(whole, factor)
            else:
                most[relation.fused] = max(most[relation.outer], 1) * max(most[relation.inner], 1)
        return most


Stages = dict[str, Stage]  # producers before their consumers


def enclosing(stages: Stages, stage: Stage) -> list[AttachPoint]:
    """The attach points around a stage, innermost first."""
    attach_points = []
    while stage.attach_point is not None:
        attach_points.append(stage.attach_point)
        stage = stages[stage.attach_point.stage]
    return attach_points


def readers_of(stages: Stages, name: str) -> list[Stage]:
    return [stage for stage in stages.values() if name in stage.definition.reads]
