"""Models of ai.onnx.ml, from the real exporters or by hand, and their check against onnxruntime."""

import warnings

import numpy as np
import onnxruntime
from onnx import helper

import loopwright as lw


def exported(estimator, inputs, **options):
    """`inputs` has a sample of each input by name."""
    import onnxmltools
    import skl2onnx

    library = type(estimator).__module__.partition(".")[0]
    kinds = (skl2onnx if library == "sklearn" else onnxmltools.convert).common.data_types
    named = {"float32": "Float", "float64": "Double", "int64": "Int64", "object": "String"}
    types = [
        (name, getattr(kinds, f"{named[x.dtype.name]}TensorType")([None, x.shape[1]]))
        for name, x in inputs.items()
    ]
    with warnings.catch_warnings(action="ignore"):
        if library == "sklearn":
            return skl2onnx.convert_sklearn(estimator, initial_types=types, **options)
        convert = getattr(onnxmltools, f"convert_{library}")
        return convert(estimator, initial_types=types, **options)


def model_of(nodes, inputs, outputs, ml=3, initializers=()):
    """`inputs` has a type or a sample of each input by name."""

    def declared(name, x):
        if isinstance(x, np.ndarray):
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            x = helper.make_tensor_type_proto(code, [None, *x.shape[1:]][: x.ndim])
        return helper.make_value_info(name, x)

    results = list(map(helper.make_empty_tensor_value_info, outputs))
    graph = helper.make_graph(nodes, "g", [declared(*item) for item in inputs.items()], results)
    graph.initializer.extend(initializers)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", ml)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def ml_model(op_type, x, ml=3, **attributes):
    outputs = ["label", "y"] if "Classifier" in op_type else ["y"]
    node = helper.make_node(op_type, ["x"], outputs, domain="ai.onnx.ml", **attributes)
    return model_of([node], {"x": x}, outputs, ml)


def assert_equal_values(got, want, tolerance=2e-5):
    assert type(got) is type(want)
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_equal_values(*pair, tolerance)
    elif isinstance(want, dict):
        assert list(got) == list(want)
        assert_equal_values(list(got.values()), list(want.values()), tolerance)
    elif isinstance(want, np.ndarray):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            scale = np.abs(want[np.isfinite(want)]).max(initial=1)
            np.testing.assert_allclose(got, want, 0, tolerance * scale)
        else:
            np.testing.assert_array_equal(got, want)
    elif isinstance(want, float):
        assert abs(got - want) <= tolerance * max(abs(want), 1)
    else:
        assert got == want


def assert_agrees(proto, *calls, tolerance=2e-5, **options):
    """The compiled model, after it has given onnxruntime's results for each call."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), settings)
    model = lw.compile(proto, records=False, **options)
    for feeds in calls:
        assert_equal_values(model.run(feeds), session.run(None, feeds), tolerance)
    return model
