"""The demo and the benchmarks still work, with budgets too small to say anything about speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


def run(script, *arguments, **environment):
    command = [sys.executable, ROOT / script, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=900, env=os.environ | environment
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_says_so_when_it_is_offline(tmp_path):
    printed = run("examples/demo.py", "--seconds=3", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "may be offline" in printed
    assert [line.split()[0] for line in printed.splitlines() if "x  " in line] == [
        "16",
        "50",
        "128",
    ]


def test_the_operator_suite_agrees_with_onnxruntime(tmp_path):
    quick = ["--seconds=0", "--rounds=1", "--turn=0", "--peers", "onnxruntime"]
    run("benchmarks/operators.py", *quick, "--json", saved := tmp_path / "results.json")
    cases, _ = json.loads(saved.read_text())["tables"].values()
    assert len(cases) == 14
    assert max(case["outcome"]["error"]["untuned"] for case in cases) < 1e-4


def test_the_records_benchmark_gets_right_answers():
    sizes = ["--count=500", "--workloads=5", "--lookups=20", "--clients=4", "--seconds=0.5"]
    assert run("benchmarks/records.py", "--databases=sqlite", *sizes).endswith("| 0 |\n")


def test_an_executable_is_about_as_large_as_its_4_bit_weights():
    assert run("benchmarks/narrow_weights.py", "--millions", "1").endswith("| 1.2x met |\n")


def test_a_quantised_models_difference_is_traced(tmp_path):
    run("benchmarks/quantize_models.py", "minilm_int8", "--models", tmp_path)
    flags = ["--models", tmp_path, "--json", saved := tmp_path / "results.json"]
    run("benchmarks/trace_difference.py", "minilm_int8", "--sizes", "4,128", *flags)
    (difference,), (ours, _) = json.loads(saved.read_text())["tables"].values()
    assert ours["first layer at fault"] == "none"
    assert abs(float(difference["float64"]) - int(difference["ours"])) <= 0.501


def test_the_chat_example_remembers_the_conversation():
    questions = "What is the capital of France?", "And of Italy?"
    printed = run("examples/chat.py", "--temperature=0", "--tokens=16", *questions)
    assert "Paris" in printed
    assert "Rome" in printed
    assert printed.count("tokens a second") == 2
