"""Any legal schedule of any DAG gives NumPy's result, and touches nothing outside its buffers.

LOOPWRIGHT_SCHEDULES=10000 runs the long mode.
"""

import os
import random

import numpy as np
import pytest

import loopwright as lw
from loopwright.lowering import nests
from tests.execution import Runner
from tests.random_dags import Case
from tests.random_schedules import random_schedule

COUNT = int(os.environ.get("LOOPWRIGHT_SCHEDULES", "160"))
BATCH = 20


def by_steps(dag, seed):
    return random_schedule(dag, random.Random(seed))


def by_rules(dag, seed):
    return lw.sample_schedules(dag, 1, seed=seed)[0]


def check(seed, make):
    case = Case(seed)
    schedule = make(case.dag, seed)
    replayed = lw.Schedule.from_json(case.dag, schedule.to_json())
    nest = str(replayed)
    assert nest == str(schedule)
    runner = Runner(replayed)
    for _ in range(3 if case.dims else 1):
        arrays = case.sample()
        for got, want in zip(runner(*arrays), case.expected(arrays), strict=True):
            scale = max(np.abs(want[np.isfinite(want)]).max(initial=0), 1)
            np.testing.assert_allclose(
                got, want, rtol=0, atol=1e-4 * scale, err_msg=f"seed {seed}\n{nest}"
            )


@pytest.mark.parametrize("make", [by_steps, by_rules])
@pytest.mark.parametrize("first", range(0, COUNT // 2, BATCH))
def test_random_schedules_match_numpy(first, make):
    for seed in range(first, first + BATCH):
        check(seed, make)


@pytest.mark.parametrize("seed", [194, 5377], ids=["a view that is read twice", "a deep proof"])
def test_rare_cases_of_the_long_mode(seed):
    check(seed, by_rules)


@pytest.mark.parametrize("make", [by_steps, by_rules])
def test_stages_keep_their_memory_for_as_long_as_they_are_read(make, monkeypatch):
    monkeypatch.setattr(nests, "_NESTED", 1)  # as if every kernel were a very long chain
    for seed in range(10):
        check(seed, make)
