import json
import pickle
import re

import numpy as np
import pytest

import loopwright as lw
from loopwright.compute_dag.evaluate import evaluate
from loopwright.compute_dag.expr.nodes import is_op
from tests.support.random_dags import Case


def matmul(m, k, n, names="abc", dtype="float32", constant=False):
    a, b = (
        lw.placeholder((m, k), dtype, names[0]),
        lw.placeholder((k, n), dtype, names[1], constant),
    )
    r = lw.reduce_axis(k, names[2])
    return lw.ComputeDAG(
        [a, b, lw.compute((m, n), lambda i, j: lw.sum(a[i, r] * b[r, j], r), names[2])]
    )


def has_checks(dag):
    return any(is_op(node, "checked") for body in dag.bodies.values() for node in body.walk())


def test_flops_are_exact():
    assert matmul(8192, 14336, 8192).flops == 2 * 8192 * 14336 * 8192
    assert matmul(lw.dim("m"), 3, 5).flops is lw.dim("m") * 30


def test_the_key_ignores_names_and_nothing_else():
    key = matmul(lw.dim("m"), 3, 5).workload_key
    assert re.fullmatch(r"[0-9a-f]{24}", key)
    assert matmul(lw.dim("rows"), 3, 5, "xyz").workload_key == key
    m = lw.dim("m")
    others = [
        matmul(m, 3, 6),
        matmul(4, 3, 5),
        matmul(m, 3, 5, dtype="float64"),
        matmul(m, 3, 5, constant=True),
    ]
    assert len({key, *(dag.workload_key for dag in others)}) == 5


def test_the_key_of_integer_sums_ignores_names():
    def dag(first, second):
        x = lw.placeholder((4,), "int64")
        a, b = (
            lw.compute((4,), lambda i: x[i] * 2, first),
            lw.compute((4,), lambda i: x[i] % 3, second),
        )
        return lw.ComputeDAG([x, lw.compute((4,), lambda i: a[i] + b[i])])

    assert len({dag(f"a{n}", f"b{n}").workload_key for n in range(12)}) == 1


@pytest.mark.parametrize("seed", range(25))
def test_json_and_the_evaluator_agree_with_numpy(seed):
    case = Case(seed)
    copy = lw.ComputeDAG.from_json(case.dag.to_json())
    assert (
        copy.workload_key == pickle.loads(pickle.dumps(copy)).workload_key == case.dag.workload_key
    )
    arrays = case.sample()
    for got, want in zip(evaluate(copy, arrays), case.expected(arrays), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3, rtol=1e-4)


def test_the_evaluator_handles_many_points():
    x = lw.placeholder((200, 100))
    dag, array = (
        lw.ComputeDAG([x, lw.compute((100, 200), lambda i, j: x[j, i])]),
        np.random.rand(200, 100).astype("f"),
    )
    np.testing.assert_array_equal(evaluate(dag, [array])[0], array.T)


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"format": 1, "tensors": [3], "outputs": []}', "[" * 9999]
)
def test_malformed_json_is_an_input_error(text):
    with pytest.raises(lw.InputError, match="not a valid DAG"):
        lw.ComputeDAG.from_json(text)


def test_json_cannot_smuggle_in_a_stray_read():
    data = json.loads(matmul(4, 4, 4).to_json())
    data["tensors"][0]["shape"] = [4, 3]
    with pytest.raises(lw.ShapeError, match="outside a"):
        lw.ComputeDAG.from_json(data)


@pytest.mark.parametrize("n", [7, lw.dim("n"), 3_000_000])
@pytest.mark.parametrize(
    "read", [lambda i: i + 1, lambda i: i - 1, lambda i: 2 * i, lambda i: i * i]
)
def test_a_read_that_can_stray_is_refused(n, read):
    x = lw.placeholder((n,), name="x")
    with pytest.raises(lw.ShapeError, match=r"y reads x\[.*outside"):
        lw.ComputeDAG([x, lw.compute((n,), lambda i: x[read(i)], "y")])


def test_guarded_and_required_reads_need_no_check():
    n, m = lw.dim("n"), lw.dim("m")
    x, k = lw.placeholder((n,)), lw.reduce_axis((-2, 3))
    window = lw.compute(
        ((n + 1) // 2,),
        lambda i: lw.sum(lw.where((2 * i + k >= 0) & (2 * i + k < n), x[2 * i + k], 0), k),
    )
    clamped = lw.compute((n,), lambda i: x[lw.minimum(i + 3, n - 1)])
    prefix = lw.compute((m,), lambda i: x[i])
    assert not has_checks(lw.ComputeDAG([x, window, clamped, prefix], requires=[m <= n]))
    with pytest.raises(lw.ShapeError):
        lw.ComputeDAG([x, prefix])
    assert has_checks(lw.ComputeDAG([x, prefix], stray_reads="check"))


def test_a_nested_reduction_gets_its_own_tensor():
    x, k = lw.placeholder((3, 4)), lw.reduce_axis(4)
    dag = lw.ComputeDAG([x, lw.compute((3, 4), lambda i, j: x[i, j] - lw.sum(x[i, k], k) / 4)])
    array = np.arange(12, dtype="f").reshape(3, 4)
    assert [t.shape for t in dag.computed] == [(3,), (3, 4)]
    np.testing.assert_allclose(evaluate(dag, [array])[0], array - array.mean(1, keepdims=True))


X = lw.placeholder((4, 4), name="x")
MISTAKES = {
    "too large": lambda: lw.placeholder((2**32, 2**32)),
    "negative extent": lambda: lw.placeholder((-1, 3)),
    "did you mean 'float32'": lambda: lw.placeholder((1,), "flaot32"),
    "takes 2 indices": lambda: X[0],
    "must be an integer": lambda: X[0, X[0, 0]],
    "lw.where": lambda: lw.compute((4,), lambda i: 1.0 if i == 0 else 2.0),
    "cannot branch": lambda: lw.compute((4,), lambda i: max(X[i, i], 0)),
    "has 2 axes": lambda: lw.compute((4, 4), lambda i: X[i, i]),
    "nor reduced": lambda: lw.compute((4,), lambda i: X[i, lw.reduce_axis(4)]),
    "lw.reduce_axis": lambda: lw.compute((4,), lambda i: lw.sum(X[i, i], axis=i)),
    "not in the DAG's list": lambda: lw.ComputeDAG([lw.compute((4,), lambda i: X[i, i])]),
    "at least one computed": lambda: lw.ComputeDAG([X]),
    "does not fit in uint8": lambda: lw.placeholder((1,), "uint8")[0] + 300,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_their_cause(message):
    with pytest.raises(lw.LoopwrightError, match=re.escape(message)) as caught:
        MISTAKES[message]()
    assert type(pickle.loads(pickle.dumps(caught.value))) is type(caught.value)
