"""Timing, on kernels whose true speed is known."""

import random

import pytest

from loopwright.scheduler.measure.timing import TimingLimits, interleave
from loopwright.scheduler.search.variant_selection import Entry, select_variants


class Machine:
    """Its speed wanders between 1x and 2x, and a share of the runs is interrupted."""

    def __init__(self, seed, busy=0.1):
        self.rng, self.slowness, self.busy = random.Random(seed), 1.5, busy

    def run(self, seconds):
        self.slowness = min(max(self.slowness * self.rng.uniform(0.99, 1.01), 1), 2)
        return (
            seconds
            * self.slowness
            * (self.rng.uniform(2, 9) if self.rng.random() < self.busy else 1)
        )


class Kernel:
    def __init__(self, machine, seconds):
        self.machine, self.seconds, self.calls = machine, seconds, 0

    def time(self, number):
        self.calls += 1
        return self.machine.run(self.seconds * number)


@pytest.mark.parametrize("seed", range(10))
def test_a_small_lead_shows_through_drift_and_interruptions(seed):
    machine = Machine(seed)
    kernels = [Kernel(machine, 5e-3 * share) for share in (1, 1.02, 0.97, 1.1, 0.99)]
    timings = interleave(kernels, TimingLimits(seconds=60, max_rounds=60))
    assert min(range(5), key=timings.ratio) == 2
    assert timings.ratio(2) == pytest.approx(0.97, abs=0.01)


def test_a_busy_machine_seldom_makes_an_equal_candidate_look_faster():
    machine = Machine(0, busy=0.5)
    runs = (interleave([Kernel(machine, 5e-3) for _ in "ab"], TimingLimits(0)) for _ in range(200))
    assert sum(timings.ratio(1) < 0.67 for timings in runs) < 20


def test_a_candidate_that_is_far_off_is_dropped_at_once():
    machine = Machine(1)
    slow = Kernel(machine, 0.05)
    timings = interleave([Kernel(machine, 5e-3), slow], TimingLimits(seconds=60))
    assert slow.calls == 2
    assert timings.ratio(1) > 3


def test_a_second_packing_is_kept_only_where_it_is_clearly_faster():
    large = [Entry("wide", 100, "16 columns"), Entry("tall", 130, "64 columns")]

    def winners(cost):
        return select_variants(
            [[Entry("wide", 10, "16 columns"), Entry("tall", cost, "64 columns")], large], [1, 1]
        )

    assert winners(9.7) == ["wide", "wide"]
    assert winners(8.0) == ["tall", "wide"]


def test_a_tie_leaves_the_stored_best_in_place():
    assert select_variants([[Entry("new", 0.998, ()), Entry("old", 1, (), True)]], [1]) == ["old"]
    assert select_variants([[Entry("new", 0.98, ()), Entry("old", 1, (), True)]], [1]) == ["new"]


def test_a_lead_within_the_error_of_the_timing_changes_nothing():
    incumbent = Entry("stored", 1.0, (), is_incumbent=True)
    assert select_variants([[incumbent, Entry("lucky", 0.97, (), standard_error=0.04)]], [1]) == [
        "stored"
    ]
    assert select_variants([[incumbent, Entry("faster", 0.97, (), standard_error=0.01)]], [1]) == [
        "faster"
    ]


def test_a_hopeless_kernel_runs_once_and_the_others_go_on():
    machine = Machine(2, busy=0)
    kernels = [Kernel(machine, seconds) for seconds in (5e-3, 1.0, 4e-3)]
    timings = interleave(kernels, TimingLimits(seconds=60, max_rounds=10))
    assert (kernels[1].calls, kernels[2].calls) == (1, 11)
    assert timings.ratio(1) > 100
    assert timings.ratio(2) == pytest.approx(0.8, abs=0.02)
