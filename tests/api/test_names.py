"""What the package exports, and what it says about a name that it does not know."""

import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright.target import resolve_threads


@pytest.mark.parametrize("name", ["tune", "compile", "build", "load", "measure", "Schedule"])
def test_a_misspelt_option_is_named(name):
    with pytest.raises(TypeError, match="unexpected keyword argument 'thred'"):
        getattr(lw, name)(None, thred=1)


@pytest.fixture(scope="module")
def owners():
    x = lw.placeholder((4,), name="x")
    dag = lw.ComputeDAG([x, lw.compute((4,), lambda i: x[i] * 2, name="y")])
    return {"kernel": lw.build(dag, lw.Schedule(dag)), "schedule": lw.Schedule(dag), "dag": dag}


@pytest.mark.parametrize("name", ["build", "tune", "sketches", "compile"])
def test_a_switch_takes_no_text(owners, name):
    with pytest.raises(lw.InputError, match="winograd must be True or False, not 'no'"):
        getattr(lw, name)(owners["dag"], winograd="no")


def test_dims_are_checked_beside_a_given_schedule(owners):
    with pytest.raises(lw.InputError, match="unknown dimension 'm'"):
        lw.build(owners["dag"], owners["schedule"], dims={"m": 3})


def test_a_kernel_says_why_it_cannot_be_pickled(owners):
    with pytest.raises(lw.UnsupportedError, match="send its DAG and schedule"):
        pickle.dumps(owners["kernel"])


def test_state_variables_of_one_name_are_all_shown():
    g = lw.graph
    first, second = g.state(np.float32([1])), g.state(np.float32([2]))
    module = g.trace(lambda x: g.assign(first, g.fetch(second) + x), g.TensorType((1,)))
    state = lw.compile(module, records=False).state
    assert sorted(value.item() for value in state.values()) == [1, 2]


def test_functions_can_be_sent_to_other_processes():
    for function in (lw.load, lw.compile, lw.tune):
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize(
    ("target", "message"),
    [("CPU", "did you mean 'cpu'"), ("avx2", "target --list"), (["cpu"], "takes one name")],
)
def test_a_wrong_target_is_explained(target, message):
    with pytest.raises(lw.InputError, match=message):
        lw.tune("model.onnx", target=target)


def test_a_numpy_integer_counts_threads():
    assert repr(resolve_threads(np.int64(3))) == "3"
