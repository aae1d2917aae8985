"""The cost model's own search, which measures nothing."""

import random

import numpy as np

from loopwright.scheduler.cost_model.model import CostModel
from loopwright.scheduler.rules.mutation import departures, neighbours
from loopwright.scheduler.search.policy import SearchPolicy
from loopwright.scheduler.search.task_state import Setting, TaskState, Trial
from loopwright.scheduler.task import Task
from tests.support.simulation import TARGET
from tests.support.workloads import dense

FAR = {"contraction0.registers": "4x3", "contraction0.unroll": 2, "contraction0.prefetch": "4096"}


class Oracle:
    """A model that likes a schedule the more, the more of its features are those of one goal."""

    def __init__(self, goal):
        self.goal, self.asked = goal, 0

    def predict(self, rows):
        self.asked += len(rows)
        return (np.stack(rows) == self.goal).mean(1)


def test_it_reaches_several_changes_at_once_and_is_seldom_repeated():
    state = TaskState(Task.of(dense(96, 128, 160), [{}]), Setting(TARGET, 2), CostModel())
    (size,) = state.size_states
    goal = size.space.realize(FAR).schedule
    assert FAR.items() <= departures(goal.origin, size.defaults).items()
    oracle, policy = Oracle(size.features(goal)), SearchPolicy(state, random.Random(0), [], list)

    def batch(count):
        oracle.asked = 0
        schedules = policy.propose(count, oracle)
        for schedule in schedules:  # each is slower than the last, so timing points nowhere
            state.count(Trial(schedule, [1.0 + state.trials], checked=True))
        return oracle.asked, likeness(schedules)

    def likeness(schedules):
        return max(oracle.predict(list(map(size.features, schedules))))

    _, (surveyed, found), (later, _) = batch(8), batch(8), batch(8)
    steps = neighbours(size.space.realize({}), adjacent_only=False)
    assert found > likeness(size.space.realize(step).schedule for step in steps)
    assert later < surveyed / 2
