"""Every standard operator, in every type that its schema allows, on hard inputs."""

import random

import numpy as np
import pytest

import loopwright as lw
from loopwright.frontend.onnx.converters import find_converter
from loopwright.frontend.onnx.coverage import is_supported
from loopwright.frontend.onnx.schemas import OLDEST_OPSET, find_schema
from tests.support.hard_inputs import (
    HARD,
    NOT_FINITE,
    one_infinity,
    one_nan,
    small_integers,
    sparse,
)
from tests.support.onnx.every_type import Trial, cases_by_operator, opset_of

SHARDS = 8
#: The inputs on which the reference is no judge. test_hard_images.py has oracles for the pools,
#: the norms and Resize.
NO_ORACLE = {
    # It marks padding with NaN, and then drops every NaN.
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), (one_nan,)),
    # It takes the statistics in float32, and the variance as E[x^2] - E[x]^2.
    **dict.fromkeys(("GroupNormalization", "LayerNormalization"), HARD),
    # It multiplies the neighbours of the nearest pixel by 0.
    **dict.fromkeys(("Resize", "Upsample"), NOT_FINITE),
    # Which parts of a spectrum are NaN depends on the algorithm.
    **dict.fromkeys(("DFT", "STFT"), NOT_FINITE),
    # Beside an infinite score it gives -inf, where the standard's formula gives NaN.
    **dict.fromkeys(("LogSoftmax", "SoftmaxCrossEntropyLoss"), (one_infinity,)),
    # It converts them to integers before it saturates.
    **dict.fromkeys(("QuantizeLinear", "DynamicQuantizeLinear"), NOT_FINITE),
    # Their inputs are positions and bounds.
    "OneHot": [make for make in HARD if make is not sparse],
    "Range": [*HARD, small_integers],
}
#: The reference has no implementation, or the attributes decide the type.
LEFT_OUT = {"Scatter", "BitCast", "Unpack"}
#: The reference works in float32 on these, whatever their type.
NO_FLOAT64 = {"GroupNormalization", "LayerNormalization", "GridSample"}


def makers_for(operator, dtype):
    makers = [None, *HARD] if dtype.startswith("float") else [small_integers]
    return [make for make in makers if make not in NO_ORACLE.get(operator, ())]


def is_usable(trial, dtype):
    """Some attributes are only for numbers."""
    words = {a.s for a in trial.node.attribute}
    if dtype == "bool":
        return b"mean" not in words and trial.node.op_type not in ("Resize", "GridSample")
    return dtype != "float64" or trial.node.op_type not in NO_FLOAT64


def first_types(operator, rng):
    """The data in each type, each time in another of the operator's cases."""
    cases = cases_by_operator()[operator]
    for dtype in Trial(*cases[0][1:]).first.dtypes:
        name, *case = rng.choice(cases)
        if dtype in (trial := Trial(*case)).first.dtypes and is_usable(trial, dtype):
            yield (
                name,
                trial,
                trial.retyped(trial.first.variable, dtype),
                makers_for(operator, dtype),
            )


def other_types(operator, rng):
    """Positions, masks, exponents and scales in each type that holds their values."""
    name, *case = max(cases_by_operator()[operator], key=lambda c: (len(c[2]), rng.random()))
    trial = Trial(*case)
    for variable, dtypes in {f.variable: f.dtypes for f in trial.formals.values()}.items():
        for dtype in dtypes if variable != trial.first.variable else ():
            arrays = trial.retyped(variable, dtype)
            pairs = list(zip(arrays.values(), trial.arrays.values(), strict=True))
            if any(a.dtype != b.dtype for a, b in pairs) and all(np.array_equal(*p) for p in pairs):
                yield name, trial, arrays, [None]


def older_functions(operator, rng):
    """An expanded operator has other bodies in other opsets."""
    name, model, arrays = rng.choice(cases_by_operator()[operator])
    node, bodies = model.graph.node[0], {}
    if find_converter(node.domain, operator):
        return
    for opset in range(OLDEST_OPSET, opset_of(model)):
        if is_supported(node.domain, operator, opset):
            schema = find_schema(node.domain, operator, opset)
            native = schema.native
            versions = (
                native.function_opset_versions + native.context_dependent_function_opset_versions
            )
            fits = len(node.input) <= schema.most_inputs
            if fits and all(attribute.name in schema.kinds for attribute in node.attribute):
                bodies[native.since_version, sum(v <= opset for v in versions)] = opset
    for opset in bodies.values():
        trial = Trial(model, arrays, opset)
        for dtype in trial.first.dtypes:
            yield (
                name,
                trial,
                trial.retyped(trial.first.variable, dtype),
                makers_for(operator, dtype),
            )


def problems_of(name, trial, arrays, makers):
    where = f"{name} in opset {trial.opset} on {', '.join(x.dtype.name for x in arrays.values())}"
    try:
        found = list(trial.problems(arrays, makers, np.random.default_rng(0)))
    except lw.LoopwrightError as error:
        found = [f"refused: {error}"]
    except Exception as error:
        error.add_note(where)
        raise
    return [f"{where}: {problem}" for problem in found]


def trials_of(operators):
    for operator in operators:
        for vary in (first_types, other_types, older_functions) * (operator not in LEFT_OUT):
            yield from vary(operator, random.Random(operator))


def check(trials):
    problems = [problem for trial in trials for problem in problems_of(*trial)]
    assert not problems, "\n".join(problems)


def test_a_seeded_sample():
    check(random.Random(0).sample(list(trials_of(cases_by_operator())), 25))


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_operator(shard):
    check(trials_of(list(cases_by_operator())[shard::SHARDS]))


def test_the_sweep_reaches_most_operators():
    assert len(cases_by_operator()) >= 170
