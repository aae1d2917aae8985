"""The correctness check accepts every legal way to round, and little else."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.compute_dag.evaluate import evaluate
from loopwright.compute_dag.expr.scalar import bitcast
from loopwright.scheduler.measure.inputs import random_inputs
from loopwright.scheduler.measure.reference import Reference
from tests.support.random_dags import Case
from tests.support.workloads import attention, convolution, dense, elementwise


def checker(dag, sizes=None, **options):
    inputs = random_inputs(dag, sizes or {}, **options)
    return inputs, Reference(dag, inputs, sizes or {})


@pytest.fixture(scope="module")
def terms():
    """The 4,608 terms of each output of a convolution, in float32, and its check."""
    (x, w), reference = checker(convolution(5, 512, 8))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(1, 1), (1, 1), (0, 0)]), (3, 3), (0, 1)
    )
    return np.einsum("hvcab,abcf->hvfabc", windows, w).reshape(5, 5, 8, -1), reference


def test_any_order_of_summation_passes(terms):
    products, reference = terms
    shuffled = np.random.default_rng(0).permutation(products, axis=-1)
    for order in (products, products[..., ::-1], shuffled):
        assert reference.mismatch([np.cumsum(order, -1, np.float32)[..., -1]]) is None
    assert reference.mismatch([products.sum(-1)]) is None


@pytest.mark.parametrize("winograd", [False, True])
@pytest.mark.parametrize("dropped", [0, 2000, 4607])
def test_one_dropped_term_fails(terms, dropped, winograd):
    products, reference = terms
    wrong = np.delete(products, dropped, -1).sum(-1)
    assert "checked points differ" in reference.mismatch([wrong], winograd=winograd)


def test_winograd_alone_gets_its_allowance():
    (x, w), reference = checker(dense(8, 27, 8))
    rough = x @ w + np.float32(3e-5)
    assert reference.mismatch([rough]) is not None
    assert reference.mismatch([rough], winograd=True) is None


def test_one_bad_element_of_many_is_found():
    (x, w), reference = checker(dense(300, 16, 300))
    unwritten = x @ w
    unwritten[123, 77] = np.nan
    assert "y[123, 77] is nan" in reference.mismatch([unwritten])
    assert reference.mismatch([x @ w]) is None
    wrong = x @ w
    wrong[200, 31] += 0.01
    assert "y[200, 31]" in reference.mismatch([wrong])


def test_a_chain_of_reductions():
    (q, k, v), reference = checker(attention(12, 128, 64))
    scores = q @ k.transpose(0, 2, 1)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    total = powers.sum(-1, keepdims=True)
    assert reference.mismatch([powers @ v / total]) is None
    assert reference.mismatch([(powers / total) @ v]) is None
    assert reference.mismatch([powers[..., :-1] @ v[:, :-1] / total]) is not None


def test_rounding_before_a_step_may_fall_either_way():
    dag = elementwise((300,), lambda x: lw.floor(x * 0.1 * 10.0))
    x = np.arange(300, dtype=np.float32)
    reference = Reference(dag, [x], {})
    assert reference.mismatch([np.floor(x * np.float32(0.1) * np.float32(10))]) is None
    assert reference.mismatch([x]) is None
    assert reference.mismatch([x + 2]) is not None


def test_integers_must_be_exact():
    dag = elementwise((50,), lambda x: x + 2**60, "int64")
    (x,), reference = checker(dag)
    assert reference.mismatch([x + 2**60]) is None
    assert reference.mismatch([x + 2**60 + 1]) is not None


def test_infinities_and_nan_must_match():
    dag = elementwise((40,), lambda x: lw.where(x > 0.5, float("-inf"), lw.sqrt(x)))
    inputs, reference = checker(dag)
    (right,) = evaluate(dag, inputs)
    assert np.isnan(right).any()
    assert reference.mismatch([right]) is None
    assert reference.mismatch([np.nan_to_num(right, neginf=-np.inf)]) is not None
    assert reference.mismatch([np.where(np.isinf(right), np.float32(0), right)]) is not None


def test_made_up_indices_are_in_range():
    table = lw.placeholder((7, 4), name="table")
    doubled = lw.compute((7, 4), lambda i, j: table[i, j] * 2.0, "doubled")
    ids = lw.placeholder((lw.dim("n"),), "int64", name="ids")
    y = lw.compute((lw.dim("n"), 4), lambda i, j: doubled[ids[i], j], "y")
    (values, picked), reference = checker(lw.ComputeDAG([table, ids, y]), {"n": 200})
    assert set(picked) == set(range(7))
    assert reference.mismatch([values[picked] * 2]) is None
    assert reference.mismatch([values[picked[::-1]] * 2]) is not None


@pytest.mark.parametrize("shape", [(4, 0, 4), (0, 3, 4), (1, 1, 1)])
def test_empty_and_tiny_extents(shape):
    (x, w), reference = checker(dense(*shape))
    assert reference.mismatch([x @ w]) is None


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_each_float_type_gets_its_own_precision(dtype):
    dag = elementwise((64,), lambda x: lw.tanh(x * x + x), dtype)
    inputs, reference = checker(dag)
    (right,) = evaluate(dag, inputs)
    assert reference.mismatch([right]) is None
    assert reference.mismatch([right * (1 + 100 * np.finfo(dtype).eps)]) is not None


@pytest.mark.parametrize("seed", range(60))
def test_random_dags_pass_in_float32_and_fail_when_shifted(seed):
    case = Case(seed)
    inputs = case.sample()
    sizes = case.dag.bind_sizes({t: a.shape for t, a in zip(case.dag.inputs, inputs, strict=True)})
    reference, outputs = Reference(case.dag, inputs, sizes), evaluate(case.dag, inputs)
    assert reference.mismatch(outputs) is None
    assert reference.mismatch([2 * output + 1 for output in outputs]) is not None


def test_the_bits_of_a_nan_may_be_any():
    dag = elementwise((2,), lambda x: bitcast(x, "int32"))
    x = np.float32([np.nan, 1])
    reference, bits = Reference(dag, [x], {}), x.view("int32")
    assert reference.mismatch([bits + np.int32([1, 0])]) is None
    assert reference.mismatch([bits + np.int32([0, 1])]) is not None
