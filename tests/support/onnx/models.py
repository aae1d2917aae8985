"""Small models from ONNX's text syntax, run by Loopwright and by onnxruntime."""

import numpy as np
import onnx.parser

import loopwright as lw
from loopwright.frontend.onnx.extensions import MICROSOFT
from tests.support.onnx_cases import assert_same
from tests.support.peer import model_of, session_of


def parse(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(header + text)


def extended(body, inputs, outputs="y", **constants):
    """A model in which `ms.` stands for onnxruntime's domain."""
    model = model_of("y = Identity(x)", inputs, outputs, **constants)
    parsed = onnx.parser.parse_graph(f"g () => () {{ {body.replace('ms.', f'{MICROSOFT}.')} }}")
    model.graph.ClearField("node")
    model.graph.node.extend(parsed.node)
    for output in model.graph.output:
        output.ClearField("type")
    model.opset_import.add(domain=MICROSOFT, version=1)
    return model


def ints(value):
    return np.array(value, "int64")


def assert_agrees(model, *calls, **options):
    """Compiles once, and compares each call's outputs with onnxruntime's."""
    session = session_of(model, optimize=True)
    compiled = lw.compile(model, records=False, threads=1, **options)
    for inputs in calls:
        feeds = {i.name: np.asarray(x) for i, x in zip(session.get_inputs(), inputs, strict=True)}
        for got, want in zip(compiled.run(feeds), session.run(None, feeds), strict=True):
            assert_same(got, want, rtol=1e-4, atol=1e-5)
    return compiled
