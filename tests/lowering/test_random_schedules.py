"""Any legal schedule of any DAG gives NumPy's result, and touches nothing outside its buffers.

LOOPWRIGHT_SCHEDULES=10000 runs the long mode.
"""

import os
import random

import numpy as np
import pytest

import loopwright as lw
from loopwright.lowering import stages
from loopwright.lowering.llvm import functions
from loopwright.scheduler.measure.inputs import HARD_INPUTS, random_inputs
from loopwright.scheduler.measure.reference import Reference
from tests.support.execution import Runner, run
from tests.support.random_dags import Case
from tests.support.random_schedules import random_schedule
from tests.support.workloads import convolution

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


@pytest.mark.parametrize("first", range(0, COUNT // 4, BATCH))
def test_hard_inputs_stay_within_the_bounds_of_float64(first):
    for seed in range(first, first + BATCH):
        case = Case(seed)
        dag, arrays = case.dag, case.sample()
        runner = Runner((by_steps, by_rules)[seed % 2](dag, seed + 1))
        sizes = dag.bind_sizes({t: a.shape for t, a in zip(dag.inputs, arrays, strict=True)})
        for name, harden in HARD_INPUTS.items():
            hard = [harden(a) if a.dtype.kind == "f" else a for a in arrays]
            problem = Reference(dag, hard, sizes).mismatch(runner(*hard), winograd=runner.winograd)
            assert problem is None, f"seed {seed}, {name}: {problem}"


@pytest.mark.parametrize("seed", range(6))
def test_rolling_loops_up_changes_no_result(seed, monkeypatch):
    monkeypatch.setattr(functions, "MAX_INSTRUCTIONS", 30)
    check(seed, by_steps)
    check(seed, by_rules)


def test_code_stays_small_whatever_is_unrolled():
    dag = convolution(24, 16, 16)
    s = lw.Schedule(dag).winograd("y").inline("padded")
    tile, a, b, c = s.loops("y.inputs")
    s = s.split("y.inputs", c, 7).reorder("y.inputs", f"{c}.0", a, b, f"{c}.1", tile)
    for loop in (a, b, f"{c}.1"):
        s = s.unroll("y.inputs", loop)
    x, w = random_inputs(dag, {})
    kernel = lw.build(dag, s.vectorize("y.inputs", tile), constants={"w": w})
    assert kernel.text("llvm").count("\n") < 30_000
    np.testing.assert_allclose(kernel(x), run(lw.Schedule(dag), x, w), atol=1e-4)


@pytest.mark.parametrize("seed", [194, 5377], ids=["a view that is read twice", "a deep proof"])
def test_rare_cases_of_the_long_mode(seed):
    check(seed, by_rules)


@pytest.mark.parametrize("make", [by_steps, by_rules])
def test_stages_keep_their_memory_for_as_long_as_they_are_read(make, monkeypatch):
    monkeypatch.setattr(stages, "_NESTED", 1)  # as if every kernel were a very long chain
    for seed in range(10):
        check(seed, make)
