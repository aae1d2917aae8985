"""How much memory compiling a model of 4-bit weights takes, and how large its executable is.

python benchmarks/narrow_weights.py                    # a billion random weights
python benchmarks/narrow_weights.py --millions 100     # only to see that it works
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper
from report import Report, parser_for, verdict

WIDTH, HIDDEN, BLOCK = 2048, 8192, 32
COMPILE = """
import resource, sys
import numpy as np
import loopwright as lw
model = lw.compile(sys.argv[1], records=False)
model.save(sys.argv[2])
assert np.isfinite(model.run({"x0": np.ones((1, int(sys.argv[3])), "float32")})[0]).all()
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)
"""


def write_model(folder: Path, weights: int) -> Path:
    """The dense layers of a decoder, with their weights in a file beside the model."""
    rng, nodes, tensors = np.random.default_rng(0), [], []

    def store(name: str, array: np.ndarray) -> str:
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=kind, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        with (folder / "model.data").open("ab") as data:
            place = {"location": "model.data", "offset": data.tell(), "length": array.nbytes}
            array.tofile(data)
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        tensors.append(tensor)
        return name

    def node(op: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op, inputs, [f"x{len(nodes) + 1}"], **attributes))
        return f"x{len(nodes)}"

    def dense(x: str, depth: int, columns: int) -> str:
        blocks = columns, depth // BLOCK
        codes = store(f"w{len(nodes)}", rng.integers(256, size=(*blocks, BLOCK // 2), dtype="u1"))
        scales = store(f"s{len(nodes)}", (rng.random(blocks, "f4") - 0.5) / depth)
        form = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        return node("MatMulNBits", x, codes, scales, domain="com.microsoft", **form)

    x = "x0"
    for _ in range(-(-weights // (4 * WIDTH * WIDTH + 3 * WIDTH * HIDDEN))):
        mixed = node("Concat", *(dense(x, WIDTH, WIDTH) for _ in range(3)), axis=0)
        x = node("Add", x, dense(node("ReduceMax", mixed, axes=[0]), WIDTH, WIDTH))
        gated = node("Mul", node("Sigmoid", dense(x, WIDTH, HIDDEN)), dense(x, WIDTH, HIDDEN))
        x = node("Add", x, dense(gated, HIDDEN, WIDTH))
    ends = [helper.make_tensor_value_info(n, TensorProto.FLOAT, ["rows", WIDTH]) for n in ("x0", x)]
    graph = helper.make_graph(nodes, "decoder", ends[:1], ends[1:], tensors)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")
    return folder / "model.onnx"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--millions", type=int, default=1000, help="of weights")
    parser.add_argument("--embedded", action="store_true", help="keep the weights in the .onnx")
    args = parser.parse_args()
    report = Report(args)
    with tempfile.TemporaryDirectory(prefix="loopwright-benchmark-") as name:
        folder = Path(name)
        model, saved = write_model(folder, args.millions * 10**6), folder / "model.lwx"
        if args.embedded:
            embed = "import onnx, sys; onnx.save(onnx.load(sys.argv[1]), sys.argv[1])"
            subprocess.run([sys.executable, "-c", embed, model], check=True)
            (folder / "model.data").unlink()
        size = sum(file.stat().st_size for file in folder.iterdir())
        command = [sys.executable, "-c", COMPILE, model, saved, str(WIDTH)]
        cold = os.environ | {"LOOPWRIGHT_CACHE": str(folder / "cache")}
        peak = int(subprocess.run(command, env=cold, stdout=subprocess.PIPE, check=True).stdout)
        report.table(f"A file of {size / 1e6:.0f} MB")
        for what, used, bar in (("peak memory", peak, 2.5), ("saved", saved.stat().st_size, 1.2)):
            cells = {"MB": f"{used / 1e6:.0f}", "of the file": f"{used / size:.2f}x"}
            report.row({"what": what, **cells, "bar": f"{bar}x {verdict(used <= bar * size)}"})


if __name__ == "__main__":
    main()
