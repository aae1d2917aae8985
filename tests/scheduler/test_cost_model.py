import numpy as np
import pytest

import loopwright as lw
from loopwright.scheduler.cost_model import features
from loopwright.scheduler.cost_model import model as cost_model
from loopwright.scheduler.rules.space import Space
from tests.support.simulation import TARGET
from tests.support.workloads import attention, convolution, dense, elementwise

DAGS = {
    "dense": dense(lw.dim("m"), 70, 33),
    "empty": dense(4, 0, 4),
    "convolution": convolution(12, 16, 16),
    "attention": attention(2, 20, 8),
    "scalar": elementwise((), lambda x: x * 2.0),
}


@pytest.mark.parametrize("name", DAGS)
def test_every_schedule_has_a_full_row_of_finite_features(name):
    for schedule in [lw.Schedule(DAGS[name]), *lw.sample_schedules(DAGS[name], 25)]:
        for rows in (0, 1, 100):
            row = features.extract(schedule, {"m": rows}, TARGET, 2)
            assert row.shape == (features.WIDTH,)
            assert np.isfinite(row).all()


def test_costs_are_learned_within_each_group():
    rng, model = np.random.default_rng(0), cost_model.CostModel(pretrained=False)
    rows = rng.random((400, features.WIDTH), np.float32)
    for place, row in enumerate(rows[:300]):
        model.observe(place % 2, row, (1 + 3 * row[5]) * 1000 ** (place % 2))
    assert np.corrcoef(model.predict(list(rows[300:])), rows[300:, 5])[0, 1] < -0.9


def test_the_order_within_a_group_is_learned_and_not_the_levels_of_the_groups():
    """Between the groups the feature goes with speed, and within each against it."""
    groups, within = np.arange(200) % 2, np.random.default_rng(0).random(200)
    rows = np.stack([within + groups / 2], axis=1)
    scores = cost_model.train(rows, groups - 0.3 * within, groups, 30).inplace_predict(rows)
    for group in (0, 1):
        assert np.corrcoef(scores[groups == group], within[groups == group])[0, 1] < -0.9


def test_the_features_see_cold_weights_and_registers():
    def described(**changes):
        values = {f"contraction0.{name}": value for name, value in changes.items()}
        schedule = Space(dense(96, 512, 480), TARGET, 2, {}).realize(values).schedule
        return features.describe(schedule, {}, TARGET, 2)

    tall, short = described(registers="6x2", prefetch="panel"), described(registers="4x3")
    assert len(tall) <= features.WIDTH
    assert (tall["stage0.register_pressure"], short["stage0.register_pressure"]) == (15 / 16, 1)
    assert tall["stage0.log_weight_passes"] == pytest.approx(np.log2(1 + 96 / 6))
    assert short["stage0.log_weight_passes"] == pytest.approx(np.log2(1 + 96 / 4))
    assert tall["weights_prefetched"] > 0.99
    assert described(prefetch="none")["weights_prefetched"] == 0


def test_a_saved_model_is_used_only_with_the_features_that_it_knows(tmp_path, monkeypatch):
    rows = np.random.default_rng(0).random((50, features.MODEL_WIDTH), np.float32)
    booster = cost_model.train(rows, rows[:, 0], np.zeros(50), 5)
    for name in ("current", "outdated"):
        cost_model.save_pretrained(booster, tmp_path / name)
    loaded = cost_model.load_pretrained(tmp_path / "current")
    assert (loaded.inplace_predict(rows) == booster.inplace_predict(rows)).all()
    monkeypatch.setattr(features, "VERSION", features.VERSION + 1)
    assert cost_model.load_pretrained(tmp_path / "outdated") is None
    assert cost_model.load_pretrained(tmp_path / "missing") is None


def test_the_shipped_model_is_not_outdated():
    assert cost_model.load_pretrained() is not None
