"""A schedule that wins alone and loses in its model is given up. The model's clock is scripted."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as g
from loopwright.api import model_check
from loopwright.api.request import Request
from loopwright.api.trial_models import TrialModel, timing_samples
from loopwright.api.tuning import work_of
from loopwright.options import Options
from loopwright.records import Record, open_store
from loopwright.target import host_target
from tests.support import decoders

W = np.random.default_rng(0).standard_normal((32, 48), "float32")
DIMS = {"rows": 12}


def schedule_of(model):
    return model.kernels[0].notes["variants"]


@pytest.mark.parametrize("tuned_seconds", [0.5e-3, 2e-3])
def test_the_tuned_model_is_kept_only_if_it_is_not_slower(monkeypatch, tuned_seconds):
    module, store = g.trace(lambda x: x @ W, g.TensorType(("rows", 32))), open_store(False)
    settings = {"dims": DIMS, "threads": 1}
    (task,) = work_of(module, DIMS).tasks
    sizes, where = task.named(task.points[0]), {"target": host_target().name, "threads": 1}
    untuned = schedule_of(lw.compile(module, records=False, **settings))
    store.add(
        Record.of(schedule, dims=sizes, latency_seconds=1e-5, status="confirmed", **where)
        for schedule in lw.sample_schedules(task.dag, 3, dims=sizes, threads=1, seed=1)
    )
    assert schedule_of(lw.compile(module, records=store, **settings)) != untuned

    def timed(model, sample, repeat):
        seconds = tuned_seconds if model.kernels[0].source == "tuned" else 1e-3
        return [timing._replace(seconds=seconds) for timing in model.profile(sample, 1)]

    monkeypatch.setattr(model_check, "_timed", timed)
    monkeypatch.setattr("loopwright.scheduler.tuner.Tuner._search", lambda *_: "seconds")
    result = lw.tune(module, seconds=3600, records=store, **settings)
    lost = tuned_seconds > 1e-3
    assert (schedule_of(lw.compile(module, records=store, **settings)) == untuned) == lost
    assert any("default schedule is faster" in note for note in result.notes) == lost


@pytest.mark.parametrize("make", [decoders.grouped_decoder, decoders.concatenating_decoder])
def test_a_decoder_that_carries_state_is_timed_on_made_up_steps(make):
    work = work_of(make(), {"past": 5, "new": [1, 3]}, options=Options(carry=True))
    model = TrialModel(work.prepared, work.dims, Request(False, (host_target(),), 1))
    samples = timing_samples(work)
    assert [sample["x"].shape[1] for sample in samples] == [1, 3]
    assert all(sample["past_key_values.0.key"].shape[2] == 5 for sample in samples)
    assert all(model.seconds(sample) > 0 for sample in samples)
