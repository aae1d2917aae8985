"""The schedule that a Winograd kernel falls back to when a value is not finite, or is huge.

Winograd's transforms mix all the inputs of a tile, so such a value would spoil outputs whose
window does not hold it. This schedule runs rarely and is compiled with every Winograd kernel, so
it is made to compile quickly: one row of vectors along the filters, and plain loops elsewhere.
"""

from __future__ import annotations

from loopwright.compute_dag import ComputeDAG
from loopwright.loop_state.algorithms.winograd import Convolution, match_convolution
from loopwright.loop_state.definition import Definition, definitions_of
from loopwright.loop_state.schedule import Schedule

_FILTERS_AT_ONCE = 64


def direct_schedule(dag: ComputeDAG) -> Schedule:
    schedule = Schedule(dag)
    for definition in definitions_of(dag):
        if (found := match_convolution(definition)) is not None:
            schedule = _convolution(schedule, definition, found)
    return schedule


def _convolution(schedule: Schedule, definition: Definition, found: Convolution) -> Schedule:
    name, filters = definition.name, found.filters
    of_filters = [axis for axis in definition.axes if axis in filters.vars]
    schedule = schedule.parallel(name, found.positions[0].name)
    if not of_filters:
        return schedule
    vector = of_filters[-1]
    width = int(max(min(vector.extent.hi, _FILTERS_AT_ONCE), 1))
    summed = [axis.name for axis in definition.reduce_axes]
    read = [axis.name for axis in (*of_filters, *definition.reduce_axes) if axis in filters.vars]
    schedule = schedule.pack(name, filters.source.name, [*read, (vector.name, width)])
    others = [axis.name for axis in definition.axes if axis is not vector]
    outer, inner = f"{vector.name}.0", f"{vector.name}.1"
    schedule = schedule.split(name, vector.name, width)
    return schedule.reorder(name, outer, *others, *summed, inner).vectorize(name, inner)
