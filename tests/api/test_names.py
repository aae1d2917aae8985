"""What the package exports, and what it says about a name that it does not know."""

import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright.records import open_records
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
        ("Schedule", "dg", "dag"),
        ("sum", "axes", "axis"),
        ("ComputeDAG", "require", "requires"),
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


@pytest.fixture(scope="module")
def owners(tmp_path_factory):
    x = lw.placeholder((4,), name="x")
    dag = lw.ComputeDAG([x, lw.compute((4,), lambda i: x[i] * 2, name="y")])
    module = lw.graph.trace(lambda x: x + 1, lw.graph.TensorType((4,)))
    file = tmp_path_factory.mktemp("names") / "records.db"
    with open_records(file, create=True) as stored, open_records(False) as kept:
        yield {
            "model": lw.compile(module, records=False),
            "kernel": lw.build(dag, lw.Schedule(dag)),
            "schedule": lw.Schedule(dag),
            "dag": dag,
            "access": dag.access,
            "stored": stored,
            "kept": kept,
            "graph": lw.graph,
            "records": lw.records,
        }


@pytest.mark.parametrize(
    ("owner", "method", "wrong", "right"),
    [
        ("model", "run", "feed", "feeds"),
        ("model", "profile", "repeats", "repeat"),
        ("model", "save", "paths", "path"),
        ("kernel", "__call__", "dim", "dims"),
        ("kernel", "text", "levl", "level"),
        ("schedule", "winograd", "tiles", "tile"),
        ("schedule", "keep_resident", "block", "blocks"),
        ("schedule", "from_json", "txt", "text"),
        ("dag", "from_json", "txt", "text"),
        ("access", "consumers", "inline", "inlined"),
        ("stored", "find", "thread", "threads"),
        ("stored", "best", "size", "sizes"),
        ("kept", "best", "size", "sizes"),
        ("kept", "delete", "orign", "origin"),
        ("graph", "TensorType", "dtyp", "dtype"),
        ("records", "open_records", "creat", "create"),
    ],
)
def test_so_does_an_option_of_a_method(owners, owner, method, wrong, right):
    with pytest.raises(lw.InputError, match=f"has no option '{wrong}'; did you mean '{right}'"):
        getattr(owners[owner], method)(**{wrong: 1})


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


def test_another_type_error_is_left_as_it_is(owners):
    with pytest.raises(TypeError, match="missing 1 required") as caught:
        owners["schedule"].winograd(tile=2)
    assert not isinstance(caught.value, lw.LoopwrightError)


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
