"""Code that comes from the cache, a helper process or an equal kernel takes its sizes in the order
in which its caller passes them, whatever else either process has built."""

import itertools
import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright.errors import InternalError
from loopwright.loop_state import Choice, Variant
from loopwright.target import host_target
from loopwright.vm.compiler.kernel_code import Job, notes_of
from tests.support.peer import assert_agrees, model_of, values

# In each, the dimensions stand only among operands that have no order of their own.
BODIES = {
    "signed steps": lambda i, a, b, c, d: (a - b) + (c - d) * i,
    "products": lambda i, a, b, c, d: a * c * i + b * d - a + b,
    "extrema": lambda i, a, b, c, d: lw.minimum(lw.minimum(a + i, b * 2), lw.maximum(c, d * i)),
    "told apart later": lambda i, a, b, c, d: lw.where(a + b + c + d > i, (a * 2 + b) // 3, c),
}
ALIKE = {
    "pairs": lambda i, a, b, c, d: a * c + b * d + i,
    "all": lambda i, a, b, c, d: (a + b + c + d) * i,
}


def dag_of(body, names="abcd"):
    return lw.ComputeDAG([lw.compute((5,), lambda i: body(i, *map(lw.dim, names)))])


@pytest.mark.parametrize("name", BODIES)
def test_a_place_means_the_same_under_any_names(name):
    roles = set()
    for names in itertools.permutations("abcd"):
        dag = dag_of(BODIES[name], names)
        roles.add((dag.workload_key, *(names.index(dim.name) for dim in dag.dims)))
    assert len(roles) == 1


@pytest.mark.parametrize("name", BODIES | ALIKE)
def test_the_key_and_the_order_survive_json(name):
    dags = [dag_of((BODIES | ALIKE)[name], names) for names in itertools.permutations("abcd")]
    assert len({dag.workload_key for dag in dags}) == 1
    for dag in dags:
        copy = lw.ComputeDAG.from_json(dag.to_json())
        assert (copy.dims, copy.workload_key) == (dag.dims, dag.workload_key)


def test_bounds_that_are_inputs_are_right_from_a_warm_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE", str(tmp_path))
    body = "y = Range(a, b, c)  z = Slice(x, start, end, axes, step)"
    inputs = (
        "int32 a, int32 b, int32 c, float[4, 10] x, int64[1] start, int64[1] end, int64[1] step"
    )
    model = model_of(body, inputs, "y z", axes=[1])
    feed = {name: np.array(v, "int32") for name, v in {"a": 10, "b": 6, "c": -3}.items()}
    feed |= {name: np.array([v]) for name, v in {"start": 1, "end": 1000, "step": 2}.items()}
    feed["x"] = values((4, 10))
    for _ in range(8):
        assert assert_agrees(model, feed).run(feed)[0].tolist() == [10, 7]


def test_a_helper_refuses_a_job_that_reads_back_as_another_workload():
    dag, other = dag_of(BODIES["products"]), dag_of(BODIES["extrema"])
    choice = Choice((Variant(lw.Schedule(dag)),), "given")
    job = Job("key", choice, notes_of(dag, choice), host_target())
    assert pickle.loads(pickle.dumps(job)).build() == job.build()
    with pytest.raises(InternalError, match="read back"):
        pickle.loads(pickle.dumps(Job("key", choice, notes_of(other, choice), host_target())))
