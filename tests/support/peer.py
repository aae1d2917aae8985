"""Small ONNX models written as text, and their comparison with onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

import loopwright as lw


def values(shape, dtype="float32", seed=0):
    random = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind == "f":
        return random.standard_normal(shape).astype(dtype)
    if dtype == "bool":
        return random.random(shape) < 0.6
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def model_of(body, inputs, outputs="y", opset=21, **constants):
    """`inputs` are declared as in ONNX's text form; shapes of the outputs are left open."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    model = parser.parse_model(f"{header} model ({inputs}) => (float y) {{ {body} }}")
    del model.graph.output[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs.split()))
    for name, value in constants.items():
        array = np.asarray(value)
        if array.dtype == np.float64 and not hasattr(value, "dtype"):
            array = array.astype("float32")
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    model = onnx.shape_inference.infer_shapes(model)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    return model


def feeds_for(model, **sizes):
    feeds = {}
    for seed, declared in enumerate(model.graph.input):
        tensor = declared.type.tensor_type
        shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in tensor.shape.dim]
        feeds[declared.name] = values(
            shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, seed + 100
        )
    return feeds


def session_of(model, optimize=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def assert_close(actual, expected, tolerance=1e-5):
    """Equal to a fraction of the largest finite value, with NaNs and infinities in place."""
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted)
        else:
            largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest)


def assert_agrees(model, *feeds, tolerance=1e-5):
    """The compiled model gives onnxruntime's outputs for each feed."""
    compiled, peer = lw.compile(model, records=False), session_of(model)
    for feed in feeds or [feeds_for(model)]:
        assert_close(compiled.run(feed), peer.run(None, feed), tolerance)
    return compiled
