"""Run the main job outside the checkout: installed from a wheel, and then from a git URL."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from functools import partial
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent

MAKE_MODEL = """
import numpy as np, onnx, onnx.parser, onnx.numpy_helper
model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
layer (float[rows, 64] x) => (float[rows, 48] y) { product = MatMul(x, w)  y = Relu(product) }''')
rng = np.random.default_rng(0)
w, x = (rng.standard_normal(shape, "float32") for shape in [(64, 48), (13, 64)])
model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
onnx.save(model, "model.onnx")
np.savez("inputs.npz", x=x)
np.save("expected.npy", np.maximum(x @ w, 0))
"""
CHECK_OUTPUT = """
import numpy as np
np.testing.assert_allclose(np.load("outputs.npz")["y"], np.load("expected.npy"), atol=1e-4)
"""


def check_contents(wheel: Path) -> None:
    """Templates, migrations and the cost model must ship too, not only the modules."""
    files = [path for path in (CHECKOUT / "loopwright").rglob("*") if path.is_file()]
    names = {p.relative_to(CHECKOUT).as_posix() for p in files if "__pycache__" not in p.parts}
    with zipfile.ZipFile(wheel) as archive:
        if missing := names - set(archive.namelist()):
            sys.exit(f"the wheel lacks {sorted(missing)}")


def run(folder: Path, *command: object) -> str:
    """In the folder, with records and a cache of its own."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["LOOPWRIGHT_RECORDS"] = str(folder / "records.db")
    environment["LOOPWRIGHT_CACHE"] = str(folder / "cache")
    return subprocess.check_output(list(map(str, command)), cwd=folder, env=environment, text=True)


def check_main_job(python: Path, folder: Path) -> None:
    folder.mkdir()
    loopwright = partial(run, folder, python.with_name("loopwright"))
    run(folder, python, "-c", MAKE_MODEL)
    tuned = loopwright("tune", "model.onnx", "--trials", 4, "--dim", "rows=16", "--json")
    if not json.loads(tuned)["trials"]:
        sys.exit("nothing was measured")
    loopwright("compile", "model.onnx", "-o", "model.lwx", "--require", "tuned")
    loopwright("run", "model.lwx", "inputs.npz", "-o", "outputs.npz")
    run(folder, python, "-c", CHECK_OUTPUT)
    loopwright("explain", "model.onnx", "--html", "report.html")
    print(f"Installed from {folder.name}, it tunes, compiles, runs and explains a model")


def is_a_clone() -> bool:
    if not (CHECKOUT / ".git").exists() or not shutil.which("git"):
        return False
    command = ["git", "ls-remote", "--exit-code", CHECKOUT.as_uri(), "HEAD"]
    return subprocess.run(command, capture_output=True).returncode == 0


def main(folder: Path) -> None:
    run(folder, sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", CHECKOUT)
    (wheel,) = folder.glob("*.whl")
    check_contents(wheel)
    venv.create(folder / "venv", with_pip=True)
    python = folder / "venv/bin/python"
    pip = partial(run, folder, python, "-m", "pip", "--quiet", "--disable-pip-version-check")
    pip("install", wheel)
    check_main_job(python, folder / "wheel")
    if not is_a_clone():
        print("git cannot clone this checkout, so installing from its URL was not checked")
        return
    # This takes the last commit, so it finds a file that was never added.
    pip("uninstall", "--yes", "loopwright")
    pip("install", f"git+{CHECKOUT.as_uri()}")
    check_main_job(python, folder / "git")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
