import pytest

from loopwright.graph.pipeline import prepare
from tests.support.graph.random_graphs import random_program
from tests.support.graph.reference import Reference
from tests.support.graph.running import assert_same, compiled


def seeds(quick, total):
    return [*range(quick), *(pytest.param(s, marks=pytest.mark.slow) for s in range(quick, total))]


def check(run, cases):
    for inputs, expected in cases:
        for actual, wanted in zip(run(*inputs), expected, strict=True):
            assert_same(actual, wanted, 2e-4)


@pytest.mark.parametrize("seed", seeds(30, 200))
def test_the_passes_keep_the_meaning(seed):
    module, cases = random_program(1000 + seed, steps=14)
    for level in (0, 1, 2):
        check(Reference(prepare(module, level)), cases)


@pytest.mark.parametrize("seed", seeds(4, 40))
def test_executors_levels_and_numpy_agree(seed):
    module, cases = random_program(seed)
    for executor, level in [("vm", 0), ("vm", 1), ("vm", 2), ("debug", 0), ("debug", 2)]:
        check(compiled(module, executor, opt_level=level), cases)
