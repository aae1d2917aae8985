"""Any legal GPU schedule of any DAG gives NumPy's result, with no race and no stray access.

LOOPWRIGHT_SCHEDULES=10000 runs the long mode.
"""

import itertools
import os
import random
import sys
from functools import partial

import numpy as np
import pytest

import loopwright as lw
from loopwright.cuda.launch_plan import plan_launches
from loopwright.scheduler.rules.space import Space
from tests.support.gpu.execution import (
    TARGET,
    GpuRunner,
    assemble,
    compiled,
    needs_ptxas,
    sampled_schedule,
)
from tests.support.gpu.random_schedules import random_gpu_schedule
from tests.support.gpu.threads import OnThreads
from tests.support.random_dags import Case

COUNT = int(os.environ.get("LOOPWRIGHT_SCHEDULES", "120"))
BATCH = 10
BATCHES = [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(BATCH, COUNT // 3, BATCH))]


def by_steps(dag, seed):
    return random_gpu_schedule(dag, random.Random(seed))


def by_default(dag, seed):
    sizes = {d.name: random.Random(seed).choice([1, 20, 128, 5000]) for d in dag.dims}
    return Space(dag, TARGET, 1, sizes).realize({}).schedule


def by_rules(dag, seed):
    return sampled_schedule(dag, {d.name: 64 for d in dag.dims}, random.Random(seed))


MAKERS = [by_steps, by_default, by_rules]


def check(seed, make, runner_for=GpuRunner):
    case = Case(seed)
    schedule = make(case.dag, seed)
    replayed = lw.Schedule.from_json(case.dag, schedule.to_json())
    assert str(replayed) == str(schedule)
    runner = runner_for(replayed)
    for _ in range(2 if case.dims else 1):
        arrays = case.sample()
        for got, want in zip(runner(*arrays), case.expected(arrays), strict=True):
            scale = max(np.abs(want[np.isfinite(want)]).max(initial=0), 1)
            np.testing.assert_allclose(
                got, want, rtol=0, atol=1e-4 * scale, err_msg=f"seed {seed}\n{schedule}"
            )


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("first", BATCHES)
def test_random_schedules_match_numpy_in_the_emulator(first, make):
    for seed in range(first, first + BATCH):
        check(seed, make)


@pytest.mark.skipif(sys.platform != "linux", reason="needs pthread barriers")
@pytest.mark.parametrize("make", MAKERS)
def test_the_emitted_code_matches_numpy_on_threads(make):
    def is_light(seed):
        return all(plan.threads <= 256 for plan in plan_launches(make(Case(seed).dag, seed)))

    for seed in itertools.islice(filter(is_light, itertools.count(1000)), COUNT // 30):
        check(seed, make, partial(GpuRunner, executor=OnThreads))


@needs_ptxas
@pytest.mark.slow
@pytest.mark.parametrize("make", MAKERS)
def test_random_schedules_assemble_within_what_they_declare(make):
    for seed in range(COUNT // 8):
        function = compiled(make(Case(seed).dag, seed))
        reports = assemble(function.ptx)
        for launch in function.launches:
            assert reports[launch.entry]["shared"] <= launch.shared_bytes <= 48 * 1024
            assert reports[launch.entry]["registers"] * launch.threads <= 64 * 1024
