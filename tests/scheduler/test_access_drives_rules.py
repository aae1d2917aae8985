"""The rules decide from the access analysis: another answer gives another schedule."""

import pytest

import loopwright as lw
from loopwright.compute_dag import AccessAnalyzer
from loopwright.scheduler.cost_model import features
from loopwright.scheduler.rules.derivation import explain_rules
from loopwright.scheduler.rules.space import Space
from loopwright.target import description, resolve_target
from loopwright.target.machine import MachineModel
from tests.support.workloads import attention, convolution, dense

CPU, GPU = resolve_target("cpu:znver3"), resolve_target("cuda:sm_90")
on_both = pytest.mark.parametrize("target", [CPU, GPU], ids=str)


def default(dag, target):
    return Space(dag, target, 2, {}).realize({}).schedule


def actions(dag, target):
    return {step[0] for step in default(dag, target).steps}


def answer(monkeypatch, question, value):
    monkeypatch.setattr(AccessAnalyzer, question, lambda *_, **__: value)


def dense_relu():
    dag = dense(256, 256, 256)
    (y,) = dag.outputs
    relu = lw.compute(y.shape, lambda i, j: lw.maximum(y[i, j], 0), "relu")
    return lw.ComputeDAG([*dag.inputs, relu])


def fired(dag, target):
    return {(firing.stage, firing.rule) for firing in default(dag, target).firings}


@pytest.mark.parametrize(("target", "step"), [(CPU, "pack"), (GPU, "cache_shared")])
def test_only_what_needs_multi_level_tiling_gets_it(monkeypatch, target, step):
    assert step in actions(dense(256, 256, 256), target)
    answer(monkeypatch, "needs_multi_level_tiling", False)
    assert step not in actions(dense(256, 256, 256), target)


@on_both
def test_an_epilogue_is_fused_only_on_an_elementwise_match(monkeypatch, target):
    before = default(dense_relu(), target)
    assert ("relu", "fuse epilogue") in fired(dense_relu(), target)
    answer(monkeypatch, "elementwise_match", False)
    assert ("relu", "fuse epilogue") not in fired(dense_relu(), target)
    assert default(dense_relu(), target) != before


@on_both
def test_a_chain_needs_common_iterators(monkeypatch, target):
    before = default(attention(2, 64, 32), target)
    assert ("y", "row chain") in fired(before.dag, target)
    answer(monkeypatch, "num_common_outer_iterators", 0)
    assert ("y", "row chain") not in fired(before.dag, target)
    assert default(before.dag, target) != before


@on_both
def test_a_strictly_inlineable_stage_is_inlined_at_several_reads(monkeypatch, target):
    x = lw.placeholder((4096,), name="x")
    # One costly call is too much to repeat on a CPU, and three are on a GPU.
    costly = lw.exp if target is CPU else lambda value: lw.exp(lw.sin(lw.tanh(value)))
    t = lw.compute(x.shape, lambda i: costly(x[i]), "t")
    dag = lw.ComputeDAG([x, lw.compute((4095,), lambda i: t[i] + t[i + 1], "y")])
    assert "t" in default(dag, target).stages
    answer(monkeypatch, "is_strictly_inlineable", True)
    assert "t" not in default(dag, target).stages


@on_both
def test_a_stage_is_attached_only_to_its_consumers(monkeypatch, target):
    x, k = lw.placeholder((512, 512), name="x"), lw.reduce_axis(512)
    total = lw.compute((512,), lambda i: lw.sum(x[i, k], k), "total")
    dag = lw.ComputeDAG([x, lw.compute(x.shape, lambda i, j: x[i, j] / total[i], "y")])
    assert "compute_at" in actions(dag, target)
    answer(monkeypatch, "consumers", set())
    assert "compute_at" not in actions(dag, target)


def test_the_analysis_follows_the_steps():
    plain = lw.Schedule(attention(2, 8, 4))
    assert plain.access.consumers("score") == {"top", "power"}
    assert plain.inline("power").access.consumers("score") == {"top", "total", "mixed"}
    common = plain.access.common_iterators("score", "y")
    assert {own.name: at.name for own, at in common.items()} == {"h": "h", "i": "i"}


def test_a_scalar_between_two_tensors_leaves_no_iterator_in_common():
    x, k = lw.placeholder((8,)), lw.reduce_axis(8)
    total = lw.compute((), lambda: lw.sum(x[k], k))
    y = lw.compute((8,), lambda i: x[i] / total[()])
    assert lw.ComputeDAG([x, y]).access.common_iterators(x, y) == {}


def test_a_product_with_itself_is_a_contraction_and_a_transpose_matches_in_any_order():
    x, k = lw.placeholder((8, 8)), lw.reduce_axis(8)
    gram = lw.compute((8, 8), lambda i, j: lw.sum(x[i, k] * x[j, k], k))
    flipped = lw.compute((8, 8), lambda i, j: gram[j, i])
    access = lw.ComputeDAG([x, flipped]).access
    assert access.needs_multi_level_tiling(gram) and access.is_contraction(gram)
    assert access.elementwise_match(gram, flipped, any_order=True)
    assert not access.elementwise_match(gram, flipped)


@on_both
def test_every_stage_of_a_stored_schedule_is_explained(target):
    for dag in (dense_relu(), attention(2, 64, 32)):
        stored = lw.Schedule.from_json(dag, default(dag, target).to_json())
        text = explain_rules(stored, target, 2, {})
        named = {line.partition(":")[0] for line in text.splitlines()}
        assert named >= {*stored.stages, *lw.Schedule(dag).stages}
        assert "facts: needs multi-level tiling, contraction, read by" in text
    assert "made by hand" in explain_rules(lw.Schedule(dag), target, 2, {})


def test_a_row_of_the_table_sets_the_machine_model(monkeypatch):
    dag = convolution(14, 256, 256)
    before = default(dag, CPU)
    cycles = features.describe(before, {}, CPU, 2)["log_cycles"]
    slow = MachineModel(l2_bandwidth=4, memory_bandwidth=1)
    row = description.MICROARCHITECTURES["znver3"]._replace(machine=slow)
    monkeypatch.setitem(description.MICROARCHITECTURES, "znver3", row)
    assert features.describe(before, {}, CPU, 2)["log_cycles"] > cycles
    assert before.uses_winograd and not default(dag, CPU).uses_winograd
