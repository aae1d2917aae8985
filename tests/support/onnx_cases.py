"""The node cases of ONNX's backend test suite, and a judge of one of them."""

import functools
import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from loopwright import onnx_backend
from loopwright.errors import LoopwrightError
from loopwright.frontend.onnx.source import subgraphs

# Their expected outputs come from one particular random generator.
RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomUniform"}
RANDOM |= {"RandomNormalLike", "RandomUniformLike"}


class Case(NamedTuple):
    model: onnx.ModelProto
    examples: list  # of (inputs, expected outputs)
    rtol: float
    atol: float


def operators_of(graph):
    inner = [operators_of(sub) for node in graph.node for sub in subgraphs(node)]
    return {node.op_type for node in graph.node}.union(*inner)


def _arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


@functools.cache
def all_cases():
    """Every deterministic case by name. The onnx package makes them from NumPy's global seed."""
    from onnx.backend.test.loader import load_model_tests

    state = np.random.get_state()
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        generated = load_model_tests(kind="node")
    np.random.set_state(state)
    return {
        case.name: Case(
            case.model, [(_arrays(x), _arrays(y)) for x, y in case.data_sets], case.rtol, case.atol
        )
        for case in sorted(generated, key=lambda case: case.name)
        if RANDOM.isdisjoint(operators_of(case.model.graph))
    }


def refusal_of(case):
    """None if the case passes, or the error that refused it. A wrong answer is an exception."""
    try:
        prepared = onnx_backend.prepare(case.model)
        answers = [prepared.run(inputs) for inputs, _ in case.examples]
    except LoopwrightError as error:
        return error
    for outputs, (_, expected) in zip(answers, case.examples, strict=True):
        for got, want in zip(outputs, expected, strict=True):
            assert_same(got, want, case.rtol, case.atol)
    return None


def assert_same(got, want, rtol=1e-5, atol=1e-6):
    if want is None or isinstance(want, list):  # an empty optional, or a sequence
        assert type(got) is type(want)
        for pair in zip(got or (), want or (), strict=True):
            assert_same(*pair, rtol, atol)
        return
    want = np.asarray(want)
    want = want.astype(object) if want.dtype.kind == "U" else want
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind == "f":
        np.testing.assert_allclose(got.astype("float64"), want.astype("float64"), rtol, atol)
    else:
        np.testing.assert_array_equal(got, want)
