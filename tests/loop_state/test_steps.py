import json
import re

import numpy as np
import pytest

import loopwright as lw
from loopwright.loop_state.resolved import resolve
from tests.support.execution import run


def dense(m=13, k=5, n=20, names=("x", "w", "c", "y")):
    x, w = (
        lw.placeholder((m, k), name=names[0]),
        lw.placeholder((k, n), name=names[1], constant=True),
    )
    r = lw.reduce_axis(k, "k")
    c = lw.compute((m, n), lambda i, j: lw.sum(x[i, r] * w[r, j], r), names[2])
    return lw.ComputeDAG([x, w, lw.compute((m, n), lambda i, j: lw.maximum(c[i, j], 0), names[3])])


def tiled(dag):
    s = lw.Schedule(dag).split("y", "i", 4).parallel("y", "i.0").compute_at("c", "y", "i.0")
    s = s.split("c", "j", 8).reorder("c", "j.0", "k", "i", "j.1").vectorize("c", "j.1")
    return s.pack("c", "w", ["j", "k", ("j", 8)])


def test_a_schedule_prints_as_its_loop_nest():
    assert str(tiled(dense())).splitlines() == [
        "# w.packed is computed once, when the kernel is built",
        "for j0 in range(3):",
        "  for k in range(5):",
        "    for j1 in range(8):",
        "      w.packed[j0, k, j1] = where(j0 * 8 + j1 < 20, w[k, j0 * 8 + j1], 0.0)",
        "parallel for i.0 in range(4):",
        "  for c.j.0 in range(3):",
        "    for c.k in range(5):",
        "      for c.i in range(min(13 - i.0 * 4, 4)):",
        "        vector for c.j.1 in range(min(20 - c.j.0 * 8, 8)):",
        "          c[i.0 * 4 + c.i, c.j.0 * 8 + c.j.1] += x[i.0 * 4 + c.i, c.k] * w.packed[c.j.0, c.k, c.j.1]",  # noqa: E501
        "  for i.1 in range(min(13 - i.0 * 4, 4)):",
        "    for j in range(20):",
        "      y[i.0 * 4 + i.1, j] = max(c[i.0 * 4 + i.1, j], 0.0)",
    ]


def test_steps_leave_the_old_schedule_alone_and_replay_under_other_names():
    plain = lw.Schedule(dense())
    plain.split("y", "i", 2)
    assert plain.loops("y") == ["i", "j"] and plain.steps == ()
    stored = tiled(dense())
    assert lw.Schedule.from_json(dense(names="abcd"), stored.to_json()) == stored


def test_the_numeric_nest_follows_the_tiles():
    c = resolve(tiled(dense(m=lw.dim("m"))), {"m": 40})["c"]
    assert (c.region, c.runs, c.in_parallel) == ((4, 20, 5), 10, True)
    assert [loop.extent for loop in c.loops] == [3, 5, 4, 8]


ILLEGAL = {
    "apply rfactor to k first": lambda s: s.parallel("c", "k"),
    "must be the innermost": lambda s: s.vectorize("c", "i"),
    "did you mean 'i.0'": lambda s: s.split("y", "i", 2).unroll("y", "i0"),
    "must be an int from 1": lambda s: s.split("y", "i", 0),
    "adjacent loops": lambda s: s.fuse("c", "i", "k"),
    "a reduce loop of c with a spatial one": lambda s: s.fuse("c", "j", "k"),
    "it is a reduction": lambda s: s.inline("c"),
    "it is an output": lambda s: s.inline("y"),
    "x is an input": lambda s: s.split("x", "i", 2),
    "more than 256 copies": lambda s: s.unroll("y", "i").unroll("y", "j"),
    "c is in it": lambda s: s.compute_at("c", "y", "i").split("y", "i", 2),
    "inside a parallel loop": lambda s: (
        s.parallel("y", "i").compute_at("c", "y", "j").parallel("c", "i")
    ),
    "inside vector loop": lambda s: s.compute_at("c", "y", "j").vectorize("y", "j"),
    "reads it outside that loop": lambda s: s.pack("c", "x", ["i", "k"]).compute_at(
        "x.packed", "y", "i"
    ),
    "must also place axis k": lambda s: s.pack("c", "w", ["j"]),
    "would lose": lambda s: s.pack("c", "w", ["j", "k"], "float16"),
    "must come before": lambda s: s.split("c", "i", 2).cache_write("c"),
    "not a float 3x3 convolution": lambda s: s.winograd("c"),
    "narrow integers": lambda s: s.dot_product("c", "k", 2),
}


@pytest.mark.parametrize("message", ILLEGAL)
def test_illegal_steps_say_why(message):
    with pytest.raises(lw.ScheduleError, match=re.escape(message)):
        ILLEGAL[message](lw.Schedule(dense()))


@pytest.mark.parametrize(
    "step",
    [
        [],
        ["split"],
        ["split", 99, 0, 2],
        ["split", 2, -1, 2],
        ["split", 2, 0, 2.5],
        ["__init__", 2],
        ["parallel", 2, 2],
        ["pack", 2, 1, [[0]], None],
        ["store_as", 2, [0, 0], 0],
        [["split"], 2],
        "split",
    ],
)
def test_stored_steps_are_checked(step):
    with pytest.raises(lw.ScheduleError, match="step 1"):
        lw.Schedule.from_json(dense(), json.dumps({"format": 1, "steps": [step]}))


def test_a_producer_in_a_short_last_tile_stays_inside_its_input():
    x, k = lw.placeholder((101, 101)), lw.reduce_axis(101)
    sums = lw.compute((101,), lambda i: lw.sum(x[i, k], k), "sums")
    copy = lw.compute((101,), lambda i: sums[i], "copy")
    schedule = (
        lw.Schedule(lw.ComputeDAG([x, copy])).split(copy, "i", 100).compute_at(sums, copy, "i.0")
    )
    array = np.random.default_rng(0).integers(-9, 9, (101, 101)).astype("f")
    np.testing.assert_array_equal(run(schedule, array), array.sum(1))


def test_a_sum_factored_twice():
    x, k = lw.placeholder((129,), "int32"), lw.reduce_axis(129)
    s = lw.Schedule(lw.ComputeDAG([x, lw.compute((), lambda: lw.sum(x[k], k), "total")]))
    s = s.split("total", "k", 8).rfactor("total", "k.1")
    s = s.split("total.partial", "k_0", 2).rfactor("total.partial", "k_0.1")
    result = run(s, np.arange(129, dtype="int32"))
    assert result.shape == () and result == 8256


@pytest.mark.parametrize("depth", [0, lw.dim("depth")])
@pytest.mark.parametrize("outermost", [False, True])
def test_empty_reductions_give_the_identity(depth, outermost):
    x, k = lw.placeholder((4, depth)), lw.reduce_axis(depth)
    total, product = (
        lw.compute((4,), lambda i, f=f: f(x[i, k], k), f.__name__) for f in (lw.sum, lw.prod)
    )
    s = lw.Schedule(lw.ComputeDAG([x, total, product]))
    s = s.reorder(total, "k", "i").reorder(product, "k", "i") if outermost else s
    np.testing.assert_array_equal(run(s, np.zeros((4, 0), "f")), [[0] * 4, [1] * 4])
