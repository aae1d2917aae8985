"""The stored form of a schedule: its steps, with stages and loops given by position.

A stage's position counts the DAG's inputs, then the stages present at that step. Replaying calls
the ordinary steps, so stored data can do nothing that a legal schedule cannot.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

from loopwright.errors import InputError, ScheduleError, UnsupportedError

if TYPE_CHECKING:
    from loopwright.loop_state.schedule import Schedule

FORMAT = 1
MAX_STEPS = 10_000

#: A step is its action, the position of its stage, and the arguments named here.
Step: TypeAlias = (
    tuple[Literal["inline", "cache_write", "make_unsigned", "double_buffer", "fuse_epilogue"], int]
    | tuple[Literal["parallel", "vectorize", "unroll", "rfactor", "cache_shared"], int, int]  # loop
    | tuple[Literal["split", "fuse", "reorder"], *tuple[int, ...]]  # a loop and factors, or loops
    | tuple[Literal["compute_at"], int, int, int]  # consumer, its loop
    | tuple[Literal["pack"], int, int, tuple[tuple[int, int], ...], str | None]  # source, layout
    | tuple[Literal["store_as"], int, tuple[int, ...], int]  # axes, padding
    | tuple[Literal["prefetch"], int, int, int, int]  # source, loop, bytes ahead
    | tuple[Literal["bind"], int, int, str]  # loop, "block" or "thread"
    | tuple[Literal["winograd", "keep_resident"], int, int]  # tile size; blocks
    | tuple[Literal["dot_product"], int, int, int]  # loop, width
)


def variadic_step(action: Literal["split", "fuse", "reorder"], *numbers: int) -> Step:
    return cast(Step, (action, *numbers))  # mypy cannot infer a tuple of open length


def encode(schedule: Schedule) -> str:
    data = {"format": FORMAT, "steps": schedule.steps, "origin": dict(schedule.origin)}
    return json.dumps(data, separators=(",", ":"), sort_keys=True)


def replay(schedule: Schedule, text: str | bytes | Mapping[str, Any]) -> Schedule:
    try:
        text = text.removeprefix("\ufeff") if isinstance(text, str) else text
        data = json.loads(text) if isinstance(text, str | bytes) else text
    except (ValueError, RecursionError) as error:
        raise InputError(f"a schedule must be JSON: {error}") from None
    if not isinstance(data, Mapping) or not isinstance(data.get("steps"), list | tuple):
        raise InputError('a schedule is an object with a "format" and a list of "steps"')
    if data.get("format") != FORMAT:
        raise UnsupportedError(
            f"the schedule has format {data.get('format')!r}; this version reads 1"
        )
    origin = data.get("origin", {})
    if not isinstance(origin, Mapping) or not all(
        isinstance(v, int | str) for v in origin.values()
    ):
        raise InputError('the "origin" of a schedule maps names to integers, strings or booleans')
    if len(data["steps"]) > MAX_STEPS:
        raise ScheduleError(f"a schedule can have at most {MAX_STEPS} steps")
    for number, step in enumerate(data["steps"], 1):
        try:
            schedule = _apply(schedule, step)
        except ScheduleError as error:
            raise ScheduleError(f"step {number}, {str(step)[:80]}: {error}") from None
    return schedule._with_origin(dict(origin))


def _at(names: Sequence[str], place: Any) -> str:
    if type(place) is not int or not 0 <= place < len(names):
        raise ScheduleError(f"position {place!r} is not among the {len(names)} that exist")
    return names[place]


def _apply(schedule: Schedule, step: Any) -> Schedule:
    if not isinstance(step, list | tuple) or len(step) < 2:
        raise ScheduleError("a step is a list: its name, a stage, then its arguments")
    action, place, *arguments = step
    names = [*schedule._inputs, *schedule._stages]
    stage = _at(names, place)
    loops, axes = schedule.loops(stage), list(schedule._stage(stage).definition.all_axes)
    result: Schedule
    match action, arguments:
        case "inline" | "cache_write" | "make_unsigned" | "double_buffer" | "fuse_epilogue", []:
            result = getattr(schedule, action)(stage)
        case "parallel" | "vectorize" | "unroll" | "rfactor" | "cache_shared", [loop]:
            result = getattr(schedule, action)(stage, _at(loops, loop))
        case "fuse" | "reorder", _:
            result = getattr(schedule, action)(stage, *(_at(loops, loop) for loop in arguments))
        case "split", [loop, *factors]:
            result = schedule.split(stage, _at(loops, loop), *factors)
        case "compute_at", [consumer, loop]:
            around = _at(names, consumer)
            result = schedule.compute_at(stage, around, _at(schedule.loops(around), loop))
        case "pack", [source, [*pieces], str() | None as dtype]:
            layout = [_piece(axes, piece) for piece in pieces]
            result = schedule.pack(stage, _at(names, source), layout, dtype)
        case "store_as", [[*order], padding]:
            result = schedule.store_as(stage, *(_at(axes, axis) for axis in order), padding=padding)
        case "prefetch", [source, loop, ahead]:
            result = schedule.prefetch(stage, _at(names, source), _at(loops, loop), ahead)
        case "bind", [loop, to]:
            result = schedule.bind(stage, _at(loops, loop), to)
        case "keep_resident", [blocks]:
            result = schedule.keep_resident(stage, blocks)
        case "winograd", [tile]:
            result = schedule.winograd(stage, tile)
        case "dot_product", [loop, width]:
            result = schedule.dot_product(stage, _at(loops, loop), width)
        case _:
            raise ScheduleError("there is no such step")
    return result


def _piece(axes: list[str], piece: Any) -> str | tuple[str, int]:
    match piece:
        case [axis, block]:
            return _at(axes, axis) if block == 0 else (_at(axes, axis), block)
    raise ScheduleError(f"{piece!r} is not an (axis, block size) pair")
