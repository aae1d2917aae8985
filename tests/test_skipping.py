"""In CI a skip is a failure, however it is written. Tests for absent hardware are deselected."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = """
import pytest

@pytest.fixture
def tool():
    pytest.skip("the tool is missing")

def test_that_passes(): assert True
def test_whose_fixture_skips(tool): ...
def test_that_skips(): pytest.skip("not today")

@pytest.mark.skipif(True, reason="never")
def test_marked_to_skip(): ...

@pytest.mark.gpu
def test_for_a_gpu(): assert False
"""


@pytest.mark.parametrize(
    ("ci", "status", "summary"),
    [
        ("", 0, "1 passed, 4 skipped, 1 deselected"),
        ("1", 1, "1 failed, 1 passed, 1 deselected, 3 errors"),
    ],
)
def test_skips_fail_only_in_ci(ci, status, summary, tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('not_there')")
    environment = {
        "CI": ci,
        "LOOPWRIGHT_TEST_GPU": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--continue-on-collection-errors"],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert summary in done.stdout
