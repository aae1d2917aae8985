"""Small models and records for the service's tests."""

import io
import itertools
import zipfile

import numpy as np
import onnx
from onnx import helper, numpy_helper

import loopwright as lw
from loopwright.records import Record
from loopwright.target import host_target


def perceptron(widths=(24, 40, 10), seed=0):
    """Dense layers with ReLU and a softmax, over a batch of any size."""
    rng = np.random.default_rng(seed)
    nodes, weights, last = [], [], "x"
    for layer, shape in enumerate(itertools.pairwise(widths)):
        weight = rng.standard_normal(shape).astype("float32") / shape[0] ** 0.5
        weights.append(numpy_helper.from_array(weight, f"w{layer}"))
        nodes.append(helper.make_node("MatMul", [last, f"w{layer}"], [f"p{layer}"]))
        nodes.append(helper.make_node("Relu", [f"p{layer}"], [last := f"h{layer}"]))
    nodes.append(helper.make_node("Softmax", [last], ["y"]))
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", widths[0]])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", widths[-1]])
    graph = helper.make_graph(nodes, "perceptron", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def doubling(width, name="y"):
    x = lw.placeholder((lw.dim("m"), width), "float32", name="x")
    return lw.ComputeDAG([x, lw.compute(x.shape, lambda i, j: x[i, j] * 2, name=name)])


def record(dag, milliseconds, *, schedule=None, target=None, threads=1, **dims):
    return Record.of(
        schedule or lw.Schedule(dag),
        target=target or host_target().name,
        threads=threads,
        dims=dims,
        latency_seconds=milliseconds / 1000,
        status="checked",
    )


def lines(*records):
    return "".join(each.to_line() + "\n" for each in records).encode()


def refusal(response, status):
    """The problem's detail, once its form has been checked."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()["detail"]


def wide_perceptron():
    """Its layers are large enough for narrow forms to be faster."""
    return perceptron((256, 512, 512, 16))


def npz(compress=False, **arrays):
    data = io.BytesIO()
    (np.savez_compressed if compress else np.savez)(data, **arrays)
    return data.getvalue()


def rows(count, width=24, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width), "float32")
