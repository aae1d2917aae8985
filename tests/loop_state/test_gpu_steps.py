"""GPU steps are checked, printed and replayed like the others."""

import pytest

import loopwright as lw
from loopwright.cuda.launch_plan import plan_launches
from loopwright.lowering import lower
from loopwright.target import CudaTarget, host_target, resolve_target
from loopwright.target.backend import backend_of
from loopwright.target.cuda import target_for_capability


def layer(m=256, n=256, depth=256):
    a, b = lw.placeholder((m, depth), name="a"), lw.placeholder((depth, n), name="b")
    k = lw.reduce_axis(depth, "k")
    c = lw.compute((m, n), lambda i, j: lw.sum(a[i, k] * b[k, j], k), "c")
    d = lw.compute((m, n), lambda i, j: lw.maximum(c[i, j], 0), "d")
    return lw.Schedule(lw.ComputeDAG([a, b, d]))


def tiled(threads=16, each=2, depth=8):
    s = layer().split("c", "i", threads, each).split("c", "j", threads, each).split("c", "k", depth)
    s = s.reorder("c", "i.0", "j.0", "i.1", "j.1", "k.0", "k.1", "i.2", "j.2")
    for loop, to in (("i.0", "block"), ("j.0", "block"), ("i.1", "thread"), ("j.1", "thread")):
        s = s.bind("c", loop, to)
    return s.cache_shared("c", "k.0").double_buffer("c").fuse_epilogue("c")


def test_a_tiled_product_is_one_launch_that_prints_and_replays():
    schedule = tiled().keep_resident("c", 2)
    (plan,) = plan_launches(schedule)
    assert plan.threads == 256 and [tile.elements for tile in plan.tiles] == [256, 256]
    for words in ("block for i.0", "thread for j.1", "into shared memory, double buffered"):
        assert words in str(schedule)
    assert lw.Schedule.from_json(schedule.dag, schedule.to_json()) == schedule


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda: layer().bind("c", "i", "warp"), '"block" or "thread"'),
        (lambda: layer().bind("c", "j", "block"), "must be the outermost"),
        (lambda: layer().reorder("c", "k", "i").bind("c", "k", "block"), "rfactor it first"),
        (lambda: layer(lw.dim("m")).bind("c", "i", "thread"), "split it by at most 1024"),
        (lambda: layer().parallel("d", "i").bind("c", "i", "block"), "bind it instead"),
        (lambda: layer().bind("c", "i", "block").compute_at("c", "d", "i"), "inside d"),
        (lambda: layer().double_buffer("c"), "after cache_shared"),
        (lambda: layer().fuse_epilogue("d"), "intermediate with one reader"),
        (lambda: layer(depth=lw.dim("n")).cache_shared("c", "j"), "run-time extent"),
        (lambda: tiled().bind("c", "i.1", "thread"), "it is thread"),
        (lambda: tiled().split("c", "k.0", 2), "must stay"),
        (lambda: tiled().split("d", "i", 2), "also be scheduled otherwise"),
        (lambda: tiled().reorder("c", "i.1", "j.0"), "must be the outermost"),
        (lambda: tiled().unroll("c", "k.0"), "unrolled or vector loop"),
        (lambda: tiled().keep_resident("c", 0), "positive number of blocks"),
        (lambda: plan_launches(tiled().keep_resident("c", 5)), "1280 threads on a multiprocessor"),
        (lambda: plan_launches(tiled(each=8).keep_resident("c", 3)), "registers for each of 768"),
    ],
)
def test_an_illegal_step_says_why(steps, message):
    with pytest.raises(lw.ScheduleError, match=message):
        steps()


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"threads": 64}, "4096 threads in a block"),
        ({"each": 8, "depth": 64}, "bytes of shared memory"),
        ({"threads": 32, "each": 8, "depth": 2}, "registers for each of 1024 threads"),
    ],
)
def test_a_schedule_over_the_limits_is_refused_before_it_is_compiled(sizes, message):
    with pytest.raises(lw.ScheduleError, match=message):
        backend_of(resolve_target("cuda:sm_90")).lower(tiled(**sizes))


def test_a_schedule_fits_one_kind_of_machine():
    with pytest.raises(lw.ScheduleError, match="steps for a GPU"):
        lower(tiled(), host_target())
    with pytest.raises(lw.ScheduleError, match="parallel loop"):
        backend_of(resolve_target("cuda:sm_90")).lower(layer().parallel("c", "i"))


def test_targets_are_named_by_compute_capability():
    target = resolve_target("cuda:sm_90")
    assert (target.name, target.capability) == ("cuda:sm_90", 90)
    assert resolve_target(target.full_name) == target
    assert isinstance(resolve_target("cuda"), CudaTarget)
    assert target_for_capability(87).name == "cuda:sm_86"
    with pytest.raises(lw.UnsupportedError, match="sm_61"):
        target_for_capability(61)
    with pytest.raises(lw.InputError, match="did you mean 'cuda:sm_90'"):
        resolve_target("cuda:sm90")
