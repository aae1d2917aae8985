"""--tolerance, from tuning to a saved executable on another machine's records."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import loopwright as lw
from loopwright.cli import main
from loopwright.tools.explain.plans import plan_section
from tests.support.peer import model_of, values
from tests.support.plans import a_plan, script_the_clock


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOOPWRIGHT_THREADS", "1")
    onnx.save(model_of("y = MatMul(x, w)", "float[rows, 32] x", "y", w=values((32, 24))), "m.onnx")
    for seed, name in enumerate("ab"):
        np.savez(name, x=np.random.default_rng(seed).standard_normal((5, 32), "float32"))

    def run(command, fails=False):
        assert bool(main(command.split())) == fails, capsys.readouterr()
        return "".join(capsys.readouterr()[: 1 + fails])

    return run


def test_from_tuning_to_an_executable(run, monkeypatch):
    script_the_clock(monkeypatch)
    tune = "tune m.onnx --inputs a.npz --inputs b.npz --tolerance 2e-3 --trials 3 --records r.db"
    plan = json.loads(run(f"{tune} --json"))["plan"]
    assert [site["form"] for site in plan["sites"]] == ["int16"]
    run("records export all.jsonl --best --records r.db")
    run("records import all.jsonl --records other.db")
    assert "1 int16" in run("compile m.onnx --tolerance 2e-3 --records other.db")
    assert lw.load("m.lwx").plan.to_json() == plan
    assert "larger tolerance" in run("bench m.lwx --tolerance 1e-3", fails=True)
    timed = run("bench m.lwx --tolerance 2e-3 --inputs a.npz --inputs b.npz --seconds 0 --json")
    assert len(json.loads(timed)["cases"]) == 2
    assert "int16" in run("explain m.onnx --tolerance 2e-3 --records r.db --html page.html")
    assert "Speed against error" in Path("page.html").read_text()


def test_mistakes(run):
    assert "at least two" in run("tune m.onnx --inputs a.npz --tolerance 2e-3", fails=True)
    assert "tolerance must be" in run("compile m.onnx --tolerance nan", fails=True)
    assert "loopwright tune" in run("compile m.onnx --tolerance 2e-3 --records none", fails=True)
    assert "for models" in run("explain matmul m=4 n=4 k=4 --tolerance 1e-3", fails=True)


def test_a_sites_name_stays_text_in_the_page():
    assert "&lt;b&gt;" in (page := plan_section(a_plan(metric="<i>()"))) and "<b>" not in page
    assert "<i>" not in page
