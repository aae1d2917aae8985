"""What the package exports, and what it says about a name that it does not know."""

import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright.target import resolve_threads


@pytest.mark.parametrize(
    ("name", "wrong", "right"),
    [
        ("tune", "second", "seconds"),
        ("compile", "record", "records"),
        ("build", "constant", "constants"),
        ("load", "memorylimit", "memory_limit"),
        ("measure", "dim", "dims"),
        ("placeholder", "dtyp", "dtype"),
        ("compute", "NAME", "name"),
    ],
)
def test_a_misspelt_option_gets_the_nearest_name(name, wrong, right):
    message = f"{name} has no option '{wrong}'; did you mean '{right}'"
    with pytest.raises(lw.InputError, match=message) as caught:
        getattr(lw, name)(None, **{wrong: 1})
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), TypeError)


@pytest.mark.parametrize("name", ["sum", "softmax", "cumsum"])
def test_so_does_an_option_of_an_operator(name):
    operator = getattr(lw.graph, name)
    with pytest.raises(lw.InputError, match=f"{name} has no option 'axes'; did you mean 'axis'"):
        lw.graph.trace(lambda x: operator(x, axes=0), lw.graph.TensorType((3,)))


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
