"""Choices across kernels. The models are real, and the clock that compares them is scripted."""

import numpy as np
import onnx
import pytest

import loopwright as lw
from loopwright import graph as g
from loopwright.api import graph_choices
from loopwright.graph.passes.rewrites import possible_choices
from loopwright.plan import Plan
from loopwright.records import open_store
from tests.support.peer import model_of
from tests.support.plans import a_plan, with_choices

RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((2, 32, 32), "float32")
X = RNG.standard_normal((8, 32), "float32")


def keys_of(result):
    return {kernel.workload_key for kernel in result.kernels}


def tune(monkeypatch, model, ratios, **settings):
    monkeypatch.setattr(graph_choices, "speedups", lambda *_: [ratios])
    monkeypatch.setattr("loopwright.scheduler.tuner.Tuner._search", lambda *_: "seconds")
    return lw.tune(model, seconds=3600, threads=1, **settings)


@pytest.fixture
def file(tmp_path):
    body = "p = MatMul(x, a)  q = MatMul(x, b)  y = Concat<axis = 0>(p, q)"
    onnx.save(model_of(body, "float[rows, 32] x", a=A, b=B), tmp_path / "siblings.onnx")
    return tmp_path / "siblings.onnx"


def test_a_choice_that_wins_is_stored_tuned_and_compiled(file, tmp_path, monkeypatch):
    records = tmp_path / "records.db"
    open_store(records, create=True).close()
    usual = lw.compile(file, records=records, threads=1)  # which the cache now holds
    result = tune(monkeypatch, file, [1.2] * 5, records=records)
    assert "the model is 1.20x as fast with separate_siblings" in result.notes
    model = lw.compile(file, records=records, threads=1)
    assert keys_of(model) == keys_of(result) != keys_of(usual) and model.plan is None
    np.testing.assert_allclose(model.run([X])[0], np.vstack([X @ A, X @ B]), atol=1e-5)
    # It holds for the settings that it was timed with, and tuning again keeps to it.
    assert keys_of(lw.compile(file, records=records, threads=2)) == keys_of(usual)
    assert keys_of(lw.compile(file, records=False, threads=1)) == keys_of(usual)
    assert keys_of(tune(monkeypatch, file, [0.5] * 5, records=records)) == keys_of(model)
    with pytest.raises(lw.InputError, match="no plan for this model"):
        lw.compile(file, records=records, threads=1, tolerance=1e-3)


@pytest.mark.parametrize("ratios", [[0.9] * 5, [1.01] * 5, [1.3, 1.3, 0.99, 1.3, 1.3]])
def test_a_choice_must_win_clearly_and_in_every_round(file, monkeypatch, ratios):
    store = open_store(False)
    result = tune(monkeypatch, file, ratios, records=store)
    assert not store.plans() and keys_of(result) == keys_of(lw.compile(file, records=False))


@pytest.mark.parametrize(("length", "chosen"), [(64, []), (2048, [("online_softmax",)])])
def test_online_softmax_is_timed_for_long_sequences(monkeypatch, length, chosen):
    def attend(x):
        return g.softmax(x @ g.transpose(x, (1, 0))) @ x

    store, module = open_store(False), g.trace(attend, g.TensorType(("length", 8)))
    tune(monkeypatch, module, [1.2] * 5, records=store, dims={"length": length})
    assert [plan.choices for plan in store.plans()] == chosen


def test_no_choice_changes_the_result():
    first, second = RNG.standard_normal((2, 8, 8, 3, 3), "float32") / 8

    def network(x):
        y = g.conv(x, first, pads=(1,) * 4)
        y = g.reshape(y + g.conv(g.relu(y), second, pads=(1,) * 4), (8, 32))
        return g.softmax((y @ A) @ g.transpose(y @ B, (1, 0)) / 100) @ y

    module, x = g.trace(network, g.TensorType((1, 8, 4, 8))), X.reshape(1, 8, 4, 8)
    usual = with_choices(module)
    for choice in set(possible_choices(module)) - {"online_softmax"}:
        model = with_choices(module, choice)
        assert keys_of(model) != keys_of(usual), choice
        np.testing.assert_allclose(model.run([x])[0], usual.run([x])[0], atol=1e-4)


def test_choices_are_part_of_a_plans_line_only_if_there_are_any():
    plan = a_plan(tolerance=0.0, error=0.0, sites=(), choices=("channels_first",))
    assert Plan.from_line(plan.to_line()) == plan and "choices" not in a_plan().to_line()
    with pytest.raises(lw.InputError, match="choices of a plan"):
        Plan.from_json(plan.to_json() | {"choices": "channels_first"})
