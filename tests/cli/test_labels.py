"""The command line, on models whose inputs and outputs are strings and maps."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

PETS = """<ir_version: 10, opset_import: ["ai.onnx.ml": 3]>
pets (string[n] sound) => (string[n] label, seq(map(string, float)) scores) {
    hot = ai.onnx.ml.OneHotEncoder <cats_strings = ["miaow", "woof"]> (sound)
    label, p = ai.onnx.ml.LinearClassifier <
        coefficients = [1.0, 0.0, 0.0, 1.0], intercepts = [0.0, 0.0],
        classlabels_strings = ["cat", "dog"]> (hot)
    scores = ai.onnx.ml.ZipMap <classlabels_strings = ["cat", "dog"]> (p)
}"""


@pytest.mark.slow
def test_run_saves_labels_and_bench_compares_maps(tmp_path):
    def command(*words):
        line = [sys.executable, "-m", "loopwright", *map(str, words)]
        return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout

    proto, path = onnx.parser.parse_model(PETS), tmp_path / "pets.onnx"
    onnx.save(proto, path)
    report = json.loads(
        command("bench", path, "--dim", "n=2", "--against=onnxruntime", "--seconds=0.1", "--json")
    )
    assert '"error": {"loopwright": 0.0}' in json.dumps(report)
    del proto.graph.output[1]
    onnx.save(proto, path)
    np.savez(tmp_path / "in.npz", sound=["woof", "miaow"])
    command("run", path, tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")["label"].tolist() == ["dog", "cat"]
