import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "tree_lstm"])
def test_an_example_tunes_and_agrees_with_numpy(name):
    command = [sys.executable, EXAMPLES / f"{name}.py", "--seconds", "5"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("agrees with NumPy") == 4
