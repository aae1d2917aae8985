"""A tall register tile serves every number of rows with a few versions."""

import pytest
from numpy.testing import assert_allclose

import loopwright as lw
from loopwright import lowering
from loopwright.lowering import ir
from loopwright.target import host_target
from tests.support.peer import values

ROWS = 14


@pytest.mark.parametrize(
    ("terms", "order"),
    [
        (12, ("i.0", "j.0", "k.0", "k.1", "i.1", "j.1")),
        (12, ("k.0", "i.0", "j.0", "k.1", "i.1", "j.1")),  # partial results in memory
        (40_000, ("i.0", "j.0", "k.0", "k.1", "i.1", "j.1")),  # a sum in blocks
    ],
)
def test_every_height_of_tail(terms, order):
    x = lw.placeholder((lw.dim("m"), terms), name="x")
    w, k = lw.placeholder((terms, 11), name="w"), lw.reduce_axis(terms, "k")
    y = lw.compute((x.shape[0], 11), lambda i, j: lw.sum(x[i, k] * w[k, j], axis=k), name="y")
    dag = lw.ComputeDAG([x, w, y])
    schedule = lw.Schedule(dag).split(y, "i", ROWS).split(y, "j", 8).split(y, "k", 4)
    schedule = schedule.reorder(y, *order).unroll(y, "i.1").vectorize(y, "j.1")
    body = lowering.lower(schedule, host_target()).main.body
    assert sum(isinstance(s, ir.Allocate) and s.in_registers for s in ir.walk(body)) < ROWS
    kernel, a, b = lw.build(dag, schedule, threads=1), values((30, terms)), values((terms, 11))
    expected = a.astype("float64") @ b
    for rows in range(len(a) + 1):
        assert_allclose(kernel(a[:rows], b), expected[:rows], atol=1e-5 * terms**0.5)
