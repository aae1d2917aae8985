"""Dot products read their words in place where they can, and give the same sums either way."""

import random

import numpy as np
import pytest

import loopwright as lw
from loopwright.compute_dag.expr.scalar import from_bfloat16
from loopwright.scheduler.rules.space import Space
from loopwright.target import host_target, resolve_target
from tests.support.execution import Runner
from tests.support.peer import values
from tests.support.random_schedules import random_schedule


def product(kinds, depth, read=lambda e: e.astype("int32"), start=0):
    m = lw.dim("m")
    x = lw.placeholder((m, start + depth), kinds[0], "x")
    w = lw.placeholder((depth, 19), kinds[1], "w", constant=True)
    k = lw.reduce_axis(depth, "k")
    y = lw.compute((m, 19), lambda i, j: lw.sum(read(x[i, start + k]) * read(w[k, j]), k), "y")
    return lw.ComputeDAG([x, w, y])


@pytest.mark.parametrize(
    ("kinds", "width", "depth", "start", "in_place"),
    [
        (("uint8", "int8"), 4, 24, 0, True),
        (("int16", "int8"), 2, 10, 0, True),
        (("uint8", "int8"), 2, 24, 0, False),  # the bytes are widened
        (("uint8", "int8"), 4, 22, 0, False),  # a row ends within a word
        (("uint8", "int8"), 4, 24, 4, False),  # whole words, but not all of them
        (("uint8", "int8"), 4, 23, 1, False),
    ],
)
def test_words_are_an_inputs_own_only_if_they_lie_whole(kinds, width, depth, start, in_place):
    dag = product(kinds, depth, start=start)
    schedule = lw.Schedule(dag).dot_product("y", "k", width)
    assert ("y.left is read in place" in str(schedule)) == in_place
    x, w = values((7, start + depth), kinds[0]), values((depth, 19), kinds[1])
    want = x[:, start:].astype("int64") @ w
    attached = schedule.compute_at("y.left", "y", "i")
    for each in (schedule, attached, schedule.store_as("y.left", "k", "i")):
        np.testing.assert_array_equal(Runner(each)(x, w)[0], want)


@pytest.mark.parametrize("depth", [2, 37, 64])
def test_products_of_bfloat16_with_and_without_the_instruction(depth):
    dag, rng = product(("uint16", "uint16"), depth, from_bfloat16), random.Random(depth)
    floats = [values(shape, "float32") for shape in ((11, depth), (depth, 19))]
    bits = [(array.view("uint32") >> 16).astype("uint16") for array in floats]
    x, w = ((array.astype("uint32") << 16).view("float32").astype("float64") for array in bits)
    paired = lw.Schedule(dag).dot_product("y", "k", 2)
    searched = Space(dag, host_target(), 2, {"m": 11}).realize({}, rng).schedule
    for schedule in (paired, searched, random_schedule(dag, rng)):
        np.testing.assert_allclose(Runner(schedule)(*bits)[0], x @ w, atol=1e-5 * abs(x @ w).max())
    constants = {"w": bits[1]}
    plain = lw.build(dag, schedule=paired, constants=constants, target=_plainest())
    np.testing.assert_allclose(plain(bits[0]), x @ w, atol=1e-5 * abs(x @ w).max())


def _plainest():
    return "cpu:x86-64" if host_target().architecture == "x86_64" else "cpu:armv8-a"


@pytest.mark.parametrize(("cpu", "paired"), [("znver4", True), ("icelake-server", False)])
def test_bfloat16_is_paired_where_the_target_multiplies_pairs(cpu, paired):
    dag = product(("uint16", "uint16"), 64, from_bfloat16)
    target = resolve_target(f"cpu:{cpu}@x86_64-unknown-linux-gnu")
    assert Space(dag, target, 2, {"m": 32}).realize({}).schedule.multiplies_bfloat16 == paired
