"""Build a wheel, install it in a new environment, and run the main job outside the checkout."""

import json
import os
import subprocess
import sys
import tempfile
import venv
import zipfile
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


def main(folder: Path) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["LOOPWRIGHT_RECORDS"] = str(folder / "records.db")
    environment["LOOPWRIGHT_CACHE"] = str(folder / "cache")

    def run(*command: object) -> str:
        arguments = list(map(str, command))
        return subprocess.check_output(arguments, cwd=folder, env=environment, text=True)

    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", CHECKOUT)
    (wheel,) = folder.glob("*.whl")
    check_contents(wheel)
    venv.create(folder / "venv", with_pip=True)
    python, loopwright = folder / "venv/bin/python", folder / "venv/bin/loopwright"
    run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", wheel)
    run(python, "-c", MAKE_MODEL)
    tuned = run(loopwright, "tune", "model.onnx", "--trials", 8, "--dim", "rows=16", "--json")
    if not json.loads(tuned)["trials"]:
        sys.exit("nothing was measured")
    run(loopwright, "compile", "model.onnx", "-o", "model.lwx", "--require", "tuned")
    run(loopwright, "run", "model.lwx", "inputs.npz", "-o", "outputs.npz")
    run(python, "-c", CHECK_OUTPUT)
    run(loopwright, "explain", "model.onnx", "--html", "report.html")
    print(f"{wheel.name} tunes, compiles, runs and explains a model")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
