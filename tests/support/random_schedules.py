"""Schedules made of arbitrary legal steps, with no regard for speed."""

import contextlib
import math

import loopwright as lw
from loopwright.loop_state.resolved import resolve

FACTORS = (1, 2, 3, 4, 5, 6, 8, 11, 16, 24)


def random_schedule(dag, random):
    schedule = lw.Schedule(dag)
    for steps, rounds in ((REWRITES, 2), (LOOP_STEPS, 7), ((compute_at,), 4), (MARKS, 4), (ALL, 1)):
        for _ in range(random.randint(rounds // 2, rounds)):
            for stage in reversed(schedule.stages):
                with contextlib.suppress(lw.ScheduleError):
                    if stage in schedule.stages and schedule.loops(stage):
                        schedule = random.choice(steps)(schedule, stage, random)
    return schedule


def split(s, stage, random):
    return s.split(
        stage, random.choice(s.loops(stage)), *random.sample(FACTORS, random.choice([1, 1, 2]))
    )


def fuse(s, stage, random):
    start = random.randrange(len(s.loops(stage)))
    return s.fuse(stage, *s.loops(stage)[start : start + 2])


def reorder(s, stage, random):
    loops = s.loops(stage)
    return s.reorder(stage, *random.sample(loops, random.randint(1, len(loops))))


def compute_at(s, stage, random):
    reader = s._readers(stage)
    if not reader:
        return s
    host = (
        reader[-1].attach_point.stage
        if reader[-1].attach_point and random.random() < 0.5
        else reader[-1].name
    )
    moved = s.compute_at(stage, host, random.choice(s.loops(host) or ["none"]))
    nests = resolve(moved, {d.name: 33 for d in s.dag.dims}).values()
    # Nested recomputation multiplies, and would soon run for hours.
    return moved if sum(n.runs * math.prod(n.region) for n in nests) < 2e6 else s


def pack(s, stage, random):
    reads = s._stage(stage).definition.reads
    if not reads:
        return s
    source = random.choice(list(reads))
    names = sorted(v.name for v in reads[source][0].vars if hasattr(v, "extent"))
    random.shuffle(names)
    return s.pack(stage, source, names + [(n, random.choice(FACTORS)) for n in names[::2]])


def store_as(s, stage, random):
    names = [axis.name for axis in s._stage(stage).definition.axes]
    return s.store_as(stage, *random.sample(names, len(names)), padding=random.choice([0, 3]))


def rfactor(s, stage, random):
    s = split(s, stage, random)
    return s.rfactor(stage, random.choice(s.loops(stage)))


def prefetch(s, stage, random):
    source = random.choice(list(s._stage(stage).definition.reads) or ["none"])
    return s.prefetch(stage, source, random.choice(s.loops(stage)), random.choice([0, 256]))


def special(s, stage, random):
    with contextlib.suppress(lw.ScheduleError):
        return s.winograd(stage, random.choice([2, 4]))
    return s.dot_product(stage, s.loops(stage)[-1], random.choice([2, 4]))


def vectorize(s, stage, random):
    return s.vectorize(stage, s.loops(stage)[-1])


def unroll(s, stage, random):
    return s.unroll(stage, random.choice(s.loops(stage)[-3:]))


REWRITES = (
    lambda s, stage, random: s.inline(stage),
    lambda s, stage, random: s.cache_write(stage),
    *(special, special, pack, rfactor),
)
LOOP_STEPS = (split, split, fuse, reorder, reorder, store_as)
MARKS = (
    vectorize,
    lambda s, stage, random: s.parallel(stage, random.choice(s.loops(stage)[:2])),
    *(unroll, prefetch),
)
ALL = (*REWRITES, *LOOP_STEPS, compute_at, *MARKS)
