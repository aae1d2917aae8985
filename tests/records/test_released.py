"""Each release leaves a database and its export, with real schedules and made-up times.

The files never change: every later version must open, replay and run them.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright.compute_dag.evaluate import evaluate, size_of
from loopwright.records import open_store

RELEASED = sorted(Path(__file__).with_name("released").glob("*.db"))


@pytest.fixture(params=RELEASED, ids=lambda file: file.stem)
def released(request):
    return request.param


def test_the_database_and_its_export_hold_the_same_lines(released, tmp_path):
    export = released.with_suffix(".jsonl")
    with open_store(False) as imported, export.open("rb") as lines:
        imported.import_lines(lines)
        with open_store(shutil.copy(released, tmp_path)) as store:
            assert [record.to_line() for record in store.find()] == export.read_text().splitlines()
            assert store.bests() == imported.bests()
            assert [record.latency_seconds for record in store.bests()] == [0.001] * 3


def test_its_best_schedules_are_found_and_run(released, tmp_path):
    with open_store(shutil.copy(released, tmp_path)) as store:
        for best in store.bests():
            dag, rng = store.workload(best.workload_key), np.random.default_rng(0)
            shapes = {t: [size_of(extent, best.dims) for extent in t.shape] for t in dag.inputs}
            arrays = {t: rng.standard_normal(shape, "float32") for t, shape in shapes.items()}
            constants = {t.name: array for t, array in arrays.items() if t.constant}
            there = {"target": best.target, "threads": best.threads}
            chosen = lw.build(dag, constants=constants, records=store, **there)
            assert (chosen.source, chosen.schedule) == ("tuned", best.replay(dag))
            kernel = lw.build(dag, chosen.schedule, constants=constants)
            found = kernel(*(array for t, array in arrays.items() if not t.constant))
            np.testing.assert_allclose(found, evaluate(dag, list(arrays.values()))[0], atol=2e-3)
