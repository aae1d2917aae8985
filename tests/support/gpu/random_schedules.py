"""GPU schedules made of arbitrary legal steps, with no regard for speed."""

import contextlib
import math

import loopwright as lw
from loopwright.cuda.launch_plan import plan_launches
from loopwright.loop_state.resolved import resolve
from tests.support import random_schedules as cpu

MAX_SERIAL_STEPS = 8000  # the emulator takes them one at a time


def random_gpu_schedule(dag, random):
    """Of several tries, the first that is quick to emulate, or else the quickest."""
    tries = []
    while len(tries) < 6 and not (tries and serial_steps(tries[-1]) <= MAX_SERIAL_STEPS):
        tries.append(any_gpu_schedule(dag, random))
    return min(tries, key=serial_steps)


def serial_steps(schedule):
    nest = resolve(schedule, {d.name: 24 for d in schedule.dag.dims})

    def steps(name, last=None):
        own = nest[name]
        loops = own.loops if last is None else own.loops[: own.stage.place_of(last) + 1]
        count = math.prod(loop.extent for loop in loops if loop.kind not in ("block", "thread"))
        return count * (steps(*own.stage.attach_point) if own.stage.attach_point else 1)

    return sum(map(steps, nest))


def any_gpu_schedule(dag, random):
    schedule = lw.Schedule(dag)
    phases = (
        (cpu.REWRITES[:2] * 2 + cpu.REWRITES[3:], 2),
        ((fuse_epilogue, nothing), 1),
        (cpu.LOOP_STEPS, 7),
        ((cpu.compute_at, nothing), 3),
        ((bind_block, bind_thread, bind_thread), 5),
        ((cache_shared, cache_shared, double_buffer, cpu.unroll, cpu.MARKS[0]), 5),
        ((*cpu.LOOP_STEPS, cpu.compute_at, cpu.REWRITES[0], double_buffer), 1),
        ((keep_resident, nothing, nothing), 1),
    )
    for steps, rounds in phases:
        for _ in range(random.randint((rounds + 1) // 2, rounds)):
            for stage in reversed(schedule.stages):
                with contextlib.suppress(lw.ScheduleError):
                    if stage in schedule.stages and schedule.loops(stage):
                        changed = random.choice(steps)(schedule, stage, random)
                        plan_launches(changed)
                        schedule = changed
    return schedule


def nothing(s, stage, random):
    return s


def fuse_epilogue(s, stage, random):
    return s.fuse_epilogue(stage)


def bind_block(s, stage, random):
    free = [loop.name for loop in s._stage(stage).loops if loop.kind != "block"]
    return s.bind(stage, free[0], "block") if free else s


def bind_thread(s, stage, random):
    return s.bind(stage, random.choice(s.loops(stage)), "thread")


def cache_shared(s, stage, random):
    return s.cache_shared(stage, random.choice(s.loops(stage)))


def double_buffer(s, stage, random):
    return s.double_buffer(stage)


def keep_resident(s, stage, random):
    return s.keep_resident(stage, random.randint(1, 4))
