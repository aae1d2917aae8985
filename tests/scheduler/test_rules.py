"""The sketch rules: whatever they decide, the result is right, and the defaults are sensible."""

import itertools
import random

import numpy as np
import pytest

import loopwright as lw
from loopwright.compute_dag.evaluate import evaluate, size_of
from loopwright.loop_state.resolved import resolve
from loopwright.scheduler.rules import space
from loopwright.target import resolve_target
from loopwright.tools.workloads import named_workload
from tests.support.execution import Runner

AVX2 = resolve_target("cpu:znver3")


def default(dag, **sizes):
    return space.Space(dag, AVX2, 2, sizes).realize({}).schedule


def steps(schedule, kind):
    return [step for step in schedule.steps if step[0] == kind]


def arrays_for(dag, **sizes):
    numbers = np.random.default_rng(0)
    return [
        numbers.uniform(-1, 1, [size_of(e, sizes) for e in t.shape]).astype(t.dtype)
        for t in dag.inputs
    ]


def check(dag, count, oracle=None, **sizes):
    arrays = arrays_for(dag, **sizes)
    want = evaluate(dag, arrays)[0] if oracle is None else oracle(*arrays)
    tolerance = 1e-4 * max(np.abs(want).max(initial=0), 1)
    for schedule in [*lw.sketches(dag)[:3], *lw.sample_schedules(dag, count)]:
        runner = Runner(schedule)
        (first,), (second,) = runner(*arrays), runner(*arrays)
        np.testing.assert_allclose(first, want, rtol=0, atol=tolerance, err_msg=str(schedule))
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_sampled_matmuls_overwrite_their_output(count):
    check(named_workload("matmul", {"m": 32, "n": 32, "k": 32}), count, np.matmul)


CONVOLUTIONS = {
    "plain": {"channels": 16, "filters": 20, "height": 9, "width": 14, "padding": 1},
    "strided": {"channels": 3, "filters": 9, "height": 19, "width": 37, "kernel": 5, "stride": 2},
    "dilated": {
        "channels": 4,
        "filters": 8,
        "height": 11,
        "width": 11,
        "dilation": 2,
        "padding": 2,
    },
    "grouped": {"channels": 8, "filters": 12, "height": 7, "width": 9, "groups": 4},
    "depthwise": {"channels": 9, "filters": 9, "height": 8, "width": 17, "groups": 9, "padding": 1},
    "one output": {"channels": 24, "filters": 1, "height": 5, "width": 5, "kernel": 1},
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_convolutions(kind):
    check(named_workload("conv2d", CONVOLUTIONS[kind] | {"batch": "n"}), 3, n=2)


@pytest.mark.parametrize("rank", [1, 3])
def test_convolutions_of_other_ranks(rank):
    x, w = lw.placeholder((*[7] * rank, 8)), lw.placeholder((*[3] * rank, 8, 10), constant=True)
    taps, c = [lw.reduce_axis(3) for _ in range(rank)], lw.reduce_axis(8)

    def convolve(*at):
        window = [i + tap for i, tap in zip(at, taps, strict=False)]
        return lw.sum(x[(*window, c)] * w[(*taps, c, at[-1])], [*taps, c])

    def oracle(image, filters):
        offsets = itertools.product(range(3), repeat=rank)
        return sum(image[tuple(slice(i, i + 5) for i in at)] @ filters[at] for at in offsets)

    check(lw.ComputeDAG([x, w, lw.compute((*[5] * rank, 10), convolve)]), 3, oracle)


@pytest.mark.parametrize(("tile", "bound"), [(2, 1e-6), (4, 2e-5)])
def test_winograd_keeps_its_documented_error(tile, bound):
    dag = named_workload("conv2d", {"channels": 64, "filters": 16, "height": 13, "width": 18})
    schedule = (
        space.Space(dag, resolve_target(), 2, {}).realize({"contraction0.winograd": tile}).schedule
    )
    x, w, bias = arrays = arrays_for(dag)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype("float64"), (3, 3), (2, 3))
    want = np.einsum("ncijrs,fcrs->nfij", windows, w) + bias[:, None, None]
    assert schedule.uses_winograd
    assert np.abs(Runner(schedule)(*arrays)[0] - want).max() <= bound * np.abs(want).max()
    assert not any(s.uses_winograd for s in lw.sketches(dag, winograd=False))


@pytest.mark.parametrize(
    ("op", "params"),
    [
        ("softmax", {"m": "m", "n": "n"}),
        ("layer_norm", {"m": "m", "n": 100}),
        ("attention", {"heads": 3, "length": "n", "depth": 20}),
    ],
)
def test_chains_keep_their_intermediates_in_blocks(op, params):
    dag = named_workload(op, params)
    *early, last = default(dag, m=512, n=128)._stages.values()
    assert all(stage.attach_point is not None for stage in early) and last.attach_point is None
    check(dag, 3, m=21, n=37)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 64), (5, 1, 64), (16, 16, 16), (4, 4, 0), (0, 4, 4)]
)
def test_constants_are_packed_at_most_once(m, n, k, transposed):
    x, w = lw.placeholder((m, k)), lw.placeholder((n, k) if transposed else (k, n), constant=True)
    r = lw.reduce_axis(k)
    y = lw.compute((m, n), lambda i, j: lw.sum(x[i, r] * (w[j, r] if transposed else w[r, j]), r))
    dag = lw.ComputeDAG([x, w, y])
    assert len(Runner(default(dag), target=resolve_target()).lowered.prepared) <= 1
    check(dag, 2, lambda a, b: a @ (b.T if transposed else b))


def test_a_long_sum_is_shared_between_threads():
    x, k = lw.placeholder((300_001,)), lw.reduce_axis(300_001)
    dag = lw.ComputeDAG([x, lw.compute((), lambda: lw.sum(x[k], k))])
    assert steps(default(dag), "rfactor") and steps(default(dag), "parallel")
    check(dag, 3, lambda a: a.sum(dtype="float64"))


def test_decisions_reproduce_their_schedule_and_carry_over_to_other_shapes():
    small, large = (
        space.Space(named_workload("dense", {"m": m, "n": 96, "k": 64}), AVX2, 2, {})
        for m in (48, 96)
    )
    for seed in range(20):
        schedule = small.realize({}, random.Random(seed)).schedule
        assert small.realize(schedule.origin).schedule == schedule
    borrowed = large.realize({"contraction0.registers": "4x3", "contraction0.unroll": 4, "junk": 1})
    assert {
        "contraction0.registers": "4x3",
        "contraction0.unroll": 4,
    }.items() <= borrowed.values.items()


def test_a_users_rule_joins_the_search(monkeypatch):
    monkeypatch.setattr(space, "_user_rules", {})

    @lw.register_rule
    def by_rows(schedule, stage, choose):
        if "k" in schedule.loops(stage):
            return schedule.split(stage, "i", choose("rows", [7, 11])).parallel(stage, "i.0")
        return None

    dag = named_workload("matmul", {"m": 30, "n": 9, "k": 5})
    splits = {step[3] for s in lw.sample_schedules(dag, 12) for step in steps(s, "split")}
    assert {7, 11} <= splits and default(dag).origin["by_rows0.apply"] is False
    check(dag, 6, np.matmul)


def swept(dag, subject):
    schedule = space.Space(dag, AVX2, 2, {}).realize({f"{subject}.sweep": True}).schedule
    assert f"{subject}.swept" in schedule.origin
    return schedule


@pytest.mark.parametrize("rows", [1, 3])
def test_a_large_operand_that_is_read_once_is_swept_a_few_rows_at_a_time(rows):
    large = named_workload("matmul", {"m": rows, "n": 4096, "k": 4096})
    assert default(large).origin["contraction0.sweep"]
    dag = named_workload("matmul", {"m": rows, "n": 523, "k": 301})
    a, b = arrays_for(dag)
    np.testing.assert_allclose(Runner(swept(dag, "contraction0"))(a, b)[0], a @ b, atol=1e-4)


def test_rows_that_may_be_many_are_never_swept():
    dag = named_workload("matmul", {"m": "m", "n": 523, "k": 301})
    assert "contraction0.sweep" not in default(dag, m=1).origin


def test_column_maxima_are_swept():
    x, k = lw.placeholder((301, 523)), lw.reduce_axis(301)
    dag = lw.ComputeDAG([x, lw.compute((523,), lambda j: lw.max(x[k, j], k))])
    (a,) = arrays_for(dag)
    np.testing.assert_array_equal(Runner(swept(dag, "reduction0"))(a)[0], a.max(0))


def test_a_row_of_winograd_tiles_is_not_estimated_to_reach_into_the_next():
    sizes = {"channels": 32, "filters": 32, "height": 56, "width": 56, "padding": 1}
    dag = named_workload("conv2d", sizes)
    values = {"contraction0.winograd": 4, "map1.tiles0": 1, "map1.tiles1": 14}
    schedule = space.Space(dag, AVX2, 2, {}).realize(values).schedule
    outputs = resolve(schedule, {})["conv.outputs"]
    assert (outputs.runs, outputs.region) == (14, (14, 4, 4, 32))


def test_rows_that_share_their_cache_sets_are_streamed_a_few_at_a_time():
    dag = named_workload("matmul", {"m": 100, "n": 1, "k": 1024})
    assert int(default(dag).origin["contraction0.registers"].partition("x")[0]) <= 6
    check(dag, 2, np.matmul)
