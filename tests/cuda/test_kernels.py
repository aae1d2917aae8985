"""Default GPU kernels: their results, their PTX, and what ptxas makes of it."""

import random
import re
import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import loopwright as lw
from loopwright.api.model_tasks import model_tasks
from loopwright.compute_dag.evaluate import evaluate, size_of
from loopwright.cuda.launch_plan import plan_launches
from loopwright.cuda.lowering.expressions import ThreadExpressions
from loopwright.cuda.lowering.math import why_not_on_gpu
from loopwright.loop_state import Choice, Variant
from loopwright.scheduler.cost_model import features
from loopwright.scheduler.rules.space import Space
from loopwright.target import resolve_target
from loopwright.target.backend import backend_of
from tests.graph.test_real_models import file_of
from tests.support import networks
from tests.support.gpu.emulator import Emulator
from tests.support.gpu.execution import (
    TARGET,
    GpuRunner,
    assemble,
    compiled,
    default_schedule,
    needs_ptxas,
    sampled_schedule,
)
from tests.support.gpu.threads import OnThreads
from tests.support.gpu.workloads import (
    attention,
    convolution,
    elementwise,
    layer_norm,
    product,
    row_reduction,
    softmax,
)

M, N, K = lw.dim("m"), lw.dim("n"), lw.dim("k")
on_both = pytest.mark.parametrize(
    "executor", [Emulator, OnThreads][: 1 + (sys.platform == "linux")]
)


def numbers(*shape, dtype="float32"):
    values = np.random.default_rng(0).uniform(-3, 3, shape)
    return values.astype(dtype) if dtype.startswith("float") else values.astype(int).astype(dtype)


@on_both
def test_the_largest_tiles_are_right_at_every_size(executor):
    run = GpuRunner(default_schedule(product(M, N, K), dict.fromkeys("mnk", 4096)), executor)
    for m, n, k in ((131, 5, 19), (1, 130, 8), (3, 4, 0), (0, 4, 4)):
        a, b = numbers(m, k), numbers(k, n)
        np.testing.assert_allclose(run(a, b)[0], a @ b, atol=1e-4)


@on_both
@pytest.mark.parametrize("channels", [3, 8])
def test_a_padded_convolution_and_its_activation_are_one_launch(executor, channels):
    dag = convolution(M, 5, channels, 12)
    schedule = default_schedule(dag, {"m": 1})
    assert len(compiled(schedule).launches) == 1
    x, w = numbers(2, 5, 5, channels), numbers(12, channels, 3, 3)
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    want = np.maximum(np.einsum("nijcrs,fcrs->nijf", windows, w), 0)
    np.testing.assert_allclose(GpuRunner(schedule, executor)(x, w)[0], want, atol=1e-4)


@on_both
def test_a_transposition_goes_through_shared_memory(executor):
    x = lw.placeholder((M, N), name="x")
    dag = lw.ComputeDAG([x, lw.compute((N, M), lambda i, j: x[j, i])])
    schedule, array = default_schedule(dag, {"m": 512, "n": 512}), numbers(35, 40)
    assert compiled(schedule).launches[0].shared_bytes == 32 * 33 * 4
    np.testing.assert_array_equal(GpuRunner(schedule, executor)(array)[0], array.T)


@on_both
def test_padding_does_not_spread_infinities(executor):
    a, b = np.ones((9, 11), np.float32), np.ones((11, 12), np.float32)
    a[2, 10] = b[0, 3] = np.inf
    (got,) = GpuRunner(default_schedule(product(9, 12, 11)), executor)(a, b)
    np.testing.assert_array_equal(got, (a[:, :, None] * b).sum(1))


@on_both
@pytest.mark.parametrize("length", [12, 384, 1000, N])
def test_softmax_and_layer_norm_are_one_launch(executor, length):
    x = numbers(3, 77 if length is N else length)
    e, centred = np.exp(x - x.max(1, keepdims=True)), x - x.mean(1, keepdims=True)
    wanted = e / e.sum(1, keepdims=True), centred / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    for make, want in zip((softmax, layer_norm), wanted, strict=True):
        schedule = default_schedule(make(M, length), {"m": 4096, "n": 256})
        assert len(compiled(schedule).launches) == 1
        np.testing.assert_allclose(GpuRunner(schedule, executor)(x)[0], want, rtol=1e-4, atol=1e-6)


@on_both
@pytest.mark.parametrize(("length", "width", "launches"), [(13, 8, 1), (3, 5, 1), (N, 8, 2)])
def test_attention_keeps_its_rows_on_the_chip(executor, length, width, launches):
    """But for the scores, when their number is known only at run time."""
    schedule = default_schedule(attention(M, length, 2, width), {"m": 1, "n": 64})
    assert len(compiled(schedule).launches) == launches
    q, k, v = numbers(3, 1, 2, 7 if length is N else length, width)
    e = np.exp(q @ k.swapaxes(2, 3) * 0.25)
    want = (e / e.sum(3, keepdims=True) @ v).swapaxes(1, 2)
    np.testing.assert_allclose(GpuRunner(schedule, executor)(q, k, v)[0], want, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_any_candidate_for_attention_is_right(seed):
    dag, rng = attention(1, (9, N)[seed % 2], 3, 12), random.Random(seed)
    arrays = list(numbers(3, 1, 3, 9, 12))
    wanted = [f"map{n}.chain" for n in range(3)]
    schedule = sampled_schedule(dag, {"n": 64}, rng, **dict.fromkeys(wanted, True))
    assert len(plan_launches(schedule)[-1].members) >= 3
    np.testing.assert_allclose(GpuRunner(schedule)(*arrays), evaluate(dag, arrays), atol=1e-4)


@on_both
@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "uint16", "int64", "bool"])
def test_threads_combine_results_of_every_type(executor, dtype):
    x = numbers(2, 600, dtype=dtype)
    for ours, theirs in ((lw.max, np.max), (lw.sum, np.sum))[: 1 + (dtype != "bool")]:
        dag = row_reduction(2, 600, ours, dtype)
        (got,) = GpuRunner(default_schedule(dag, **{"reduction0.team": 64}), executor)(x)
        want = theirs(x.astype("float64") if dtype == "float16" else x, 1).astype(got.dtype)
        np.testing.assert_allclose(got, want, rtol=1e-3 if dtype == "float16" else 1e-12)


@on_both
def test_a_maximum_keeps_nan(executor):
    x = numbers(2, 100)
    x[1, 57] = np.nan
    (got,) = GpuRunner(default_schedule(row_reduction(2, 100, lw.max, "float32")), executor)(x)
    np.testing.assert_array_equal(got, x.max(1))


def test_a_long_sum_is_divided_between_blocks():
    schedule = default_schedule(row_reduction(1, N, lw.sum, "int64"), {"n": 1 << 24})
    x = numbers(1, 100_003, dtype="int64")
    assert [blocks > 1 for _, blocks in compiled(schedule).plan([x.size])] == [True, False]
    assert GpuRunner(schedule)(x)[0] == x.sum()


@on_both
def test_an_index_out_of_range_is_reported_and_not_followed(executor):
    table, at = lw.placeholder((5, 8), name="table"), lw.placeholder((3,), "int64", "at")
    dag = lw.ComputeDAG([table, at, lw.compute((3, 8), lambda i, j: table[at[i], j])])
    run, x = GpuRunner(default_schedule(dag), executor), numbers(5, 8)
    assert compiled(default_schedule(dag)).checks
    np.testing.assert_array_equal(run(x, np.array([4, 0, 2]))[0], x[[4, 0, 2]])
    with pytest.raises(lw.ShapeError, match=f"index {1 << 40} is out of range .* size 5"):
        run(x, np.array([4, 1 << 40, 2]))


def test_variants_are_chosen_by_size():
    dag = softmax(M, N)
    short, long = (default_schedule(dag, {"m": 64, "n": n}) for n in (16, 4096))
    choice = Choice((Variant(short, N <= 32), Variant(long)), "given")
    function, run = compiled(choice), GpuRunner(choice)
    for n, entry in ((32, "kernel_0"), (33, "kernel_1")):
        assert [launch.entry for launch, _ in function.plan([2, n])] == [entry]
        np.testing.assert_allclose(run(numbers(2, n))[0].sum(1), 1, rtol=1e-5)


def test_the_default_product_moves_only_vectors_from_device_memory():
    ptx = compiled(default_schedule(product(4096, 4096, 4096))).ptx
    accesses = re.findall(r"\b(?:ld\.global|st\.global|ld\.shared)\S*", ptx)
    assert accesses and all(".v4." in access for access in accesses)
    hot = [block for block in re.split(r"\$L__", ptx) if "fma.rn.f32" in block]
    assert ptx.count("fma.rn.f32") == 8 * 8 * 8 and not any(".local" in block for block in hot)
    # Only a sum that is long enough to be added up in blocks keeps anything in local memory.
    assert ".local" not in compiled(default_schedule(product(1024, 1024, 1024))).ptx
    assert ".minnctapersm 2" in ptx


@pytest.mark.skipif(sys.platform != "linux", reason="needs pthread barriers")
def test_a_false_claim_of_alignment_is_caught(monkeypatch):
    monkeypatch.setattr(ThreadExpressions, "_grain", lambda *_: 0)
    run = GpuRunner(default_schedule(elementwise(7, lambda x: x * 2)), OnThreads)
    with pytest.raises(AssertionError, match="misaligned"):
        run(numbers(7))


def test_a_row_is_loaded_once():
    ptx = compiled(default_schedule(softmax(8192, 1024))).ptx
    assert ptx.count("ld.global") == ptx.count("st.global.v4") == 8 and "bar.sync" not in ptx


def test_candidates_have_finite_features_that_tell_them_apart():
    space = Space(product(M, 512, 512), TARGET, 1, {"m": 100})
    rows = [backend_of(TARGET).features(c.schedule, {"m": 100}, 1) for c in space.constructed()]
    assert np.isfinite(rows).all() and np.shape(rows)[1] == features.WIDTH
    assert len({row.tobytes() for row in rows}) == len(rows) > 5


def test_the_rules_reject_candidates_over_the_limits():
    space, rng = Space(product(512, 512, 512), TARGET, 1, {}), random.Random(0)
    with pytest.raises(lw.ScheduleError, match="and a GPU has"):
        for _ in range(50):
            space.realize({}, rng)


@needs_ptxas
@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90, 100, 120])
def test_every_target_assembles(capability):
    target = resolve_target(f"cuda:sm_{capability}")
    for dag in (
        softmax(M, N),
        product(64, 64, 64, "float16"),
        row_reduction(4, 4096, lw.min, "float64"),
        elementwise(N, lambda x: lw.erf(x) + lw.log(x) * lw.tanh(x) ** -1 + lw.rint(x)),
        elementwise(N, lambda x: x**x // x, "int32"),
    ):
        assert why_not_on_gpu(dag) is None
        assert assemble(
            compiled(default_schedule(dag, {"m": 9, "n": 99}, target), target).ptx, target
        )


def assert_fits(dag, sizes, target):
    schedule = default_schedule(dag, sizes, target)
    function = compiled(schedule, target)
    reports = assemble(function.ptx, target)
    assert set(reports) == {launch.entry for launch in function.launches}
    assert all(report["spills"] == 0 for report in reports.values()), str(dag)
    # The totals of a long sum are all that may live on the stack.
    has_totals = ".totals" in str(backend_of(target).lower(schedule).main)
    assert has_totals or all(report["stack"] == 0 for report in reports.values()), str(dag)
    return list(reports.values())


@needs_ptxas
@pytest.mark.slow
@pytest.mark.parametrize("name", ["cuda:sm_80", "cuda:sm_90"])
def test_large_defaults_do_not_spill(name):
    target = resolve_target(name)
    for dag in (product(4096, 4096, 4096), product(M, N, K), convolution(64, 56, 128, 128)):
        (report,) = assert_fits(dag, dict.fromkeys("mnk", 4096), target)
        assert report["registers"] <= 128  # two blocks fit a multiprocessor
    assert_fits(attention(1, 64, 12, 64), {}, target)
    for length in (1024, 4096, 16384):
        assert_fits(softmax(4096, length), {}, target)
        assert_fits(layer_norm(4096, length), {}, target)


@needs_ptxas
@pytest.mark.slow
@pytest.mark.parametrize("model", ["minilm", "resnet18"])
def test_a_models_kernels_assemble_without_spills(model):
    tasks = model_tasks(file_of(model) if model == "minilm" else networks.resnet18()).tasks
    assert len(tasks) > 5
    for task in tasks:
        sizes = {d.name: size for d, size in zip(task.dag.dims, task.uses[0].sizes, strict=True)}
        for name in ("cuda:sm_80", "cuda:sm_90"):
            assert_fits(task.dag, sizes, resolve_target(name))


@pytest.mark.slow
def test_minilms_kernels_are_right_in_the_emulator():
    for task in model_tasks(file_of("minilm")).tasks:
        dag = task.dag
        aimed = {d.name: size for d, size in zip(dag.dims, task.uses[0].sizes, strict=True)}
        sizes = dict(zip(reversed(aimed), (7, 2), strict=False))
        arrays = [numbers(*(size_of(e, sizes) for e in t.shape), dtype=t.dtype) for t in dag.inputs]
        arrays = [a / 4 if a.dtype.kind == "f" else a % 2 for a in arrays]
        results = GpuRunner(default_schedule(dag, aimed))(*arrays)
        for got, want in zip(results, evaluate(dag, arrays), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3, err_msg=task.name)
