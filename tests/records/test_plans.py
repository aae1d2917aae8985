"""Plans as stored data. What every store does with them is in test_contract.py."""

import io
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from loopwright.errors import LoopwrightError
from loopwright.plan import Plan, fastest
from loopwright.records import database, open_store
from tests.support.plans import a_plan

RELEASED = Path(__file__).with_name("released") / "0.1.0.db"


def test_the_fastest_plan_whose_tolerance_is_no_larger():
    tight, loose = a_plan(), a_plan(tolerance=3e-2, speedup=2.5)
    elsewhere = a_plan(target="cpu:znver5", speedup=9.0)
    plans = [tight, loose, elsewhere]
    assert fastest(plans, 1e-3, "cpu:znver3", 2) is None
    assert fastest(plans, 1e-2, "cpu:znver3", 2) == tight
    assert fastest(plans, 3e-2, "cpu:znver3", 2) == loose
    assert fastest([elsewhere], 3e-2, "cpu:znver3", 2) == elsewhere
    again = a_plan(speedup=1.1, created=2.0)
    assert fastest([tight, again], 2e-3, "cpu:znver3", 2) == again
    by_labels = a_plan(metric="top1()", speedup=4.0, created=0.0)
    assert fastest([by_labels, tight], 2e-3, "cpu:znver3", 2) == tight


def test_a_line_that_another_tool_has_rewritten_is_the_same_plan():
    text = json.dumps(a_plan().to_json(), sort_keys=True).replace(".0,", ",")
    assert Plan.from_line(text).id == a_plan().id


@pytest.mark.parametrize(
    "change",
    [
        *({name: None} for name in a_plan().to_json()),
        {"plan": 2},
        {"error": 1.0},
        {"speedup": float("nan")},
        {"sites": [{"name": "a"}]},
        {"points": [[1, 2]]},
        {"extra": 1},
    ],
    ids=str,
)
def test_a_bad_line_is_refused_with_its_number_and_nothing_is_stored(change):
    text = f"{a_plan().to_line()}\n{json.dumps(a_plan().to_json() | change)}\n"
    store = open_store(False)
    with pytest.raises(LoopwrightError, match="line 2"):
        store.import_lines(io.BytesIO(text.encode()))
    assert store.plans() == []


def test_a_released_database_takes_plans_and_keeps_its_records(tmp_path):
    with open_store(shutil.copy(RELEASED, tmp_path)) as store:
        store.add_plans([a_plan()])
        assert store.plans() == [a_plan()] and len(store.bests()) == 3


def test_a_released_database_that_is_read_only_still_serves(tmp_path, monkeypatch):
    def read_only(file):
        return sqlite3.connect(f"file:{file}?mode=ro", uri=True, check_same_thread=False)

    monkeypatch.setattr(database, "_open_file", read_only)
    with open_store(shutil.copy(RELEASED, tmp_path)) as store:
        assert len(store.bests()) == 3 and store.plans() == [] and store.origins()
        with pytest.raises(LoopwrightError, match="readonly"):
            store.add_plans([a_plan()])
