"""Running graph modules in tests."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.graph.ir.traversal import functions_of, nodes_in
from loopwright.graph.pipeline import kernels_of, prepare

on_both_executors = pytest.mark.parametrize("executor", ["vm", "debug"])


def compiled(module, executor="vm", **options):
    """The module as a function of positional inputs, which returns one output or a list."""
    model = lw.compile(module, records=False, threads=1, executor=executor, **options)
    names = [parameter.name for parameter in module.inputs]

    def run(*inputs):
        outputs = model.run(dict(zip(names, inputs, strict=True)))
        return outputs[0] if len(outputs) == 1 else outputs

    return run


def floats(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


def nodes(module, kind):
    found = (node for function in functions_of(module) for node in nodes_in(function.body))
    return [node for node in found if isinstance(node, kind)]


def dags(module, opt_level=1):
    return [use.kernel.dag for use in kernels_of(prepare(module, opt_level))]


def assert_same(actual, expected, tolerance=1e-5):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
